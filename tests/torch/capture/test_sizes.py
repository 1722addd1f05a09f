"""fuse=True leaves a call that is too small to gain, and the report says what happened to every call."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close as close

import cupy_rmsnorm.torch as ours
from cupy_rmsnorm.torch._capture import sizes

from ...support.fusing import BF16, Model, assert_as_stock, needs_fusing, pair, run, uneven, whole

pytestmark = needs_fusing
BYTES_OF_A_STEP = 3 * 32 * 2  # of the test model's input, for each step of its length


@pytest.fixture
def small_limits(monkeypatch):
    """The rule's sizes, at lengths of 8 and 4, and of 16."""
    monkeypatch.setattr(sizes, "WORTH_TRACING", (8 * BYTES_OF_A_STEP, 4 * BYTES_OF_A_STEP))
    monkeypatch.setattr(sizes, "BOUND_BY_THE_DEVICE", 16 * BYTES_OF_A_STEP)


def is_fused(model, report, length):
    before = report.log.calls_by_class["Block"].fused
    run(model, length)
    return report.log.calls_by_class["Block"].fused > before


def just_an_add(m, x, *_):
    total = x + m.a(x)
    return total + m.b(m.norm(total))


@pytest.mark.parametrize(("body", "least_lengths"), [(whole, (8, 4)), (just_an_add, (16, 16))])
def test_the_route_depends_on_the_size_and_on_what_was_fused(kernel_device, small_limits, body, least_lengths):
    model = copy.deepcopy(stock := uneven(Model(body, 1), kernel_device))
    report = ours.patch(model, fuse=True)
    lengths = (3, 4, 7, 8, 15, 16)
    for needs_gradient, least in zip((False, True), least_lengths, strict=True):
        with torch.set_grad_enabled(needs_gradient):
            for length in (*lengths, *reversed(lengths)):
                assert is_fused(model, report, length) == (length >= least), (needs_gradient, length)
    assert_as_stock(model, stock, run, 3)
    assert 'too small to gain. Pass fuse="always"' in str(report)


def test_a_small_call_is_not_traced_and_has_the_bits_of_plain_patch(kernel_device, graphs):
    plain = copy.deepcopy(model := uneven(Model(whole, 2), kernel_device))
    ours.patch(plain)
    report = ours.patch(model, fuse=True)
    assert torch.equal(run(model), run(plain)) and not graphs and report.share_fused == 0


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"elementwise_affine": False}])
def test_a_small_layer_norm_is_torchs_own(kernel_device, small_limits, options):
    model = copy.deepcopy(stock := uneven(nn.Sequential(nn.LayerNorm(32, 1e-3, **options)), kernel_device))
    x = torch.randn(16, 3, 32, dtype=BF16, device=kernel_device, requires_grad=True)
    ours.patch(model, fuse=True)
    assert model(x).grad_fn.name() == "CupyNormBackward"
    assert model(x[:15]).grad_fn.name() != "CupyNormBackward" and torch.equal(model(x[:15]), stock(x[:15]))
    for others in ({"fuse": "always"}, {"layer_norms": True}):
        ours.patch(model, **others)
        assert model(x[:1]).grad_fn.name() == "CupyNormBackward"


def test_a_small_layer_norm_follows_a_replaced_function(kernel_device, monkeypatch):
    model, x = nn.Sequential(nn.LayerNorm(32)).to(kernel_device), torch.randn(3, 32, device=kernel_device)
    ours.patch(model, fuse=True)
    wanted, layer_norm = 2 * model(x), F.layer_norm
    monkeypatch.setattr(F, "layer_norm", lambda *given: 2 * layer_norm(*given))
    close(model(x), wanted)


def test_the_report_counts_calls_and_says_what_to_do(kernel_device):
    model, _, report = pair(whole, kernel_device, layers=4)
    assert "No block has run yet" in str(report) and report.share_fused == 0
    run(model)
    hook = model.layers[3].a.register_forward_hook(lambda *_: None)
    run(model)
    hook.remove()
    run(model)
    text = str(report)
    assert report.share_fused == 11 / 12 and "92% of 12 block calls ran fused" in text and "4 × Block" in text
    assert f"1 call ran unfused: a has a hook, `<lambda>` of {__name__}, that a graph would skip." in text
    assert "not fused" not in text


class Stage(nn.Module):
    """It has its own `__getattr__`, as diffusers' models do. Dynamo then reaches its children by `__dict__`."""

    def __init__(self):
        super().__init__()
        self.before_module, self.before_function = nn.LayerNorm(32), nn.LayerNorm(32)
        self.to_out = nn.Sequential(nn.Linear(32, 32))

    def __getattr__(self, name):
        return super().__getattr__(name)

    def forward(self, x):
        return torch.tanh(self.before_function(self.to_out(self.before_module(x))))


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.stage = Stage()

    def forward(self, x):
        return self.stage(x)


def test_the_report_names_modules_as_the_model_does(kernel_device):
    model = nn.Sequential(*(Outer() for _ in range(2))).to(kernel_device)
    report = ours.patch(model, fuse="always")
    model(torch.randn(3, 32, device=kernel_device))
    notes = {entry.name: entry.note for entry in report.unfused}
    assert "goes straight to to_out.0," in notes["Outer.stage.before_module"]
    assert "goes straight to tanh," in notes["Outer.stage.before_function"]


def test_a_wrapper_whose_norm_was_taken_is_not_left(kernel_device):
    from diffusers.models.normalization import AdaLayerNormZero

    report = ours.patch(nn.Sequential(AdaLayerNormZero(32)).to(kernel_device), fuse=True)
    assert [entry.name for entry in report.patched] == ["0.norm"] and not report.left
