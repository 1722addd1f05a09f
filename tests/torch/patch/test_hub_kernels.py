"""A model that transformers has loaded with its kernels from the Hub. A layer of the test's own stands in for those."""

import copy

import pytest
import torch

import cupy_rmsnorm.torch as ours

from ...support.backends import installed
from ...support.fusing import ADD, ROTATION, SWIGLU, fusions, needs_fusing
from ...support.models import small_model

transformers, kernels = pytest.importorskip("transformers"), pytest.importorskip("kernels")
pytestmark = [
    needs_fusing,
    pytest.mark.skipif(not hasattr(transformers.PreTrainedModel, "reset_kernels"), reason="it loads none by default"),
]
TOKENS = torch.arange(6)[None]


class HubNorm(torch.nn.Module):
    can_torch_compile = True

    def forward(self, hidden_states):
        return torch.nn.functional.rms_norm(hidden_states, self.weight.shape, self.weight, 1e-6)


class Repository:
    def load(self):
        return HubNorm


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    monkeypatch.setattr("transformers.integrations.hub_kernels.register_kernel_mapping_transformers", lambda: None)
    with kernels.use_kernel_mapping({"RMSNorm": {"cpu": Repository()}}, inherit_mapping=False), installed("emulator"):
        yield


def loaded(family="Qwen3"):
    model = small_model(family).eval()
    model.use_kernels = True
    return model


def has_the_hubs_norm(model):
    return getattr(model.model.norm.forward, "__func__", None) is HubNorm.forward


def test_fusing_switches_them_off_and_unpatch_on_again():
    stock = loaded()
    report = ours.patch(model := copy.deepcopy(stock), fuse="always")
    for mode in (True, False):
        torch.testing.assert_close(model.train(mode)(TOKENS).logits, stock.train(mode)(TOKENS).logits)
    assert has_the_hubs_norm(stock) and not has_the_hubs_norm(model)
    assert len(report.patched) == 9 and report.share_fused == 1 and {ADD, ROTATION, SWIGLU} <= fusions(report).keys()
    ours.unpatch(model)
    assert has_the_hubs_norm(model)


@pytest.mark.parametrize("options", [{}, {"fuse": True, "exclude": "model.norm"}], ids=["plain", "excluded"])
def test_they_stay_without_fusing_or_where_one_is_excluded(options):
    report = ours.patch(model := loaded(), **options)
    assert has_the_hubs_norm(model) and f"replaced by `forward` of {__name__}" in str(report)


def test_they_stay_in_a_model_that_has_heavier_ones():
    model = small_model("Qwen3Next", layer_types=["linear_attention", "full_attention"]).eval()
    model.use_kernels = True
    ours.patch(model, fuse=True)
    assert model.use_kernels
