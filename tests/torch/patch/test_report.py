"""The report names each cause once and in the user's terms, and its advice works when it is followed."""

import copy
import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import cupy_rmsnorm.torch as ours

from ...support.backends import installed
from ...support.fusing import Model, assert_as_stock, needs_fusing, pair, run, uneven, whole
from ...support.models import small_model

pytestmark = needs_fusing


def causes(report):
    return re.findall(r"calls? ran (?:un)?fused[^:.]*: (.*)", str(report))


def test_a_hook_in_every_block_is_named_once_with_its_owner(kernel_device):
    model, _, report = pair(whole, kernel_device, layers=3)

    def count_outputs(module, args, output):
        pass

    for block in model.layers:
        block.a.register_forward_hook(count_outputs)
    run(model)
    assert causes(report) == [f"a has a hook, `count_outputs` of {__name__}, that a graph would skip."]


def test_blocks_that_ran_by_parts_are_counted(kernel_device):
    model = small_model("Qwen3").to(kernel_device)
    report = ours.patch(model, fuse="always")
    for block in model.model.layers:
        block.mlp.register_forward_hook(lambda *_: None)
    model(torch.ones(2, 3, dtype=torch.long, device=kernel_device))
    assert report.share_fused == 1 and "100% of 2 block calls ran fused, 2 of them by parts." in str(report)
    assert "2 calls ran fused by parts: mlp has a hook" in str(report) and "unfused" not in str(report)


def with_numpy(m, x, *_):
    return m.norm(x) * float(np.random.rand())


def test_code_that_cannot_be_traced_is_named_by_its_line(kernel_device):
    model, _, report = pair(with_numpy, kernel_device)
    run(model)
    (cause,) = causes(report)
    assert f"line {with_numpy.__code__.co_firstlineno + 1} of test_report.py" in cause


def test_a_fusion_that_was_found_and_never_ran_is_not_shown(kernel_device, monkeypatch):
    monkeypatch.setattr("cupy_rmsnorm.torch._capture.sizes.WORTH_TRACING", (0, 0))
    model = uneven(Model(lambda m, x, *_: m.b(m.norm(x + m.a(x))), layers=2), kernel_device)
    report = ours.patch(model, fuse=True)
    run(model)
    assert "too small to gain" in str(report) and "fused in" not in str(report) and not report.fused


def test_replicas_of_data_parallel(kernel_device):
    model, _, report = pair(whole, kernel_device)
    for block in model.layers:
        block._replicate_for_data_parallel()
    (cause,) = causes(report)
    assert cause.startswith("DataParallel ran a new copy") and "No block has run" not in str(report)


# ---- Following the advice.


@pytest.mark.parametrize("place", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_model_on_the_cpu_is_moved_and_a_small_call_is_fused_all_the_same(place):
    fused = copy.deepcopy(stock := uneven(Model(whole, layers=2), "cpu"))
    report = ours.patch(fused, fuse=True)
    run(fused)
    assert causes(report) == ["it ran on the CPU. Move the model to an NVIDIA GPU to fuse it."]

    with installed(place):
        for model in (fused, stock):
            model.to("cuda" if place == "gpu" else "cpu")
        run(fused)
        assert 'Pass fuse="always"' in causes(report)[1]
        report = ours.patch(fused, fuse="always")
        assert_as_stock(fused, stock, run)
    assert report.share_fused == 1


@pytest.mark.skipif(torch.__version__ < "2.8", reason="nothing is fused inside a checkpoint")
def test_a_cache_inside_a_checkpoint_is_turned_off(kernel_device):
    fused = copy.deepcopy(stock := uneven(small_model("Qwen3"), kernel_device, torch.float32))
    report, tokens = ours.patch(fused, fuse="always"), torch.arange(6, device=kernel_device)[None]

    def logits(model, **options):
        return checkpoint(lambda: model(tokens, **options).logits, use_reentrant=False)

    logits(fused)
    assert "Pass use_cache=False" in causes(report)[0] and report.share_fused == 0
    assert_as_stock(fused, stock, lambda model: logits(model, use_cache=False))
    assert report.share_fused == 0.5


class InSixteenBits(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(32) + 0.5)

    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * self.weight


@pytest.mark.parametrize(("norm", "option"), [(nn.LayerNorm(32), "layer_norms=True"), (InSixteenBits(), "exact=False")])
def test_a_norm_that_was_left_is_taken_with_the_option_that_is_named(kernel_device, norm, option):
    model, x = nn.Sequential(copy.deepcopy(norm)).to(kernel_device), torch.randn(3, 32, device=kernel_device)
    wanted, (left,) = model(x), ours.patch(model).left
    assert option in left.note
    assert ours.patch(model, **eval(f"dict({option})")).patched
    torch.testing.assert_close(model(x), wanted)
