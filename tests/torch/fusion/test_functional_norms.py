"""Calls of F.group_norm, F.instance_norm and F.normalize, and the image and video models that make them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cupy_rmsnorm.torch as ours

from ...support.fusing import BF16, assert_as_stock, assert_near, fusions, needs_fusing, pair, results, run, uneven
from ...support.models import timm

pytestmark = needs_fusing
GROUP, INSTANCE, NORMALIZE = (f"a call of F.{name}" for name in ("group_norm", "instance_norm", "normalize"))


def over_channels(norm):
    """A block's body that calls `norm(module, x)` on (batch, channels, positions)."""
    return lambda m, x, *_: norm(m, m.a(x).transpose(1, 2).contiguous()).transpose(1, 2)


def with_running_statistics(m, x):
    return F.instance_norm(x, torch.zeros_like(m.a.bias), torch.ones_like(m.a.bias))


def with_short_rows(x):
    """Some lie below the least length of 0.1."""
    return x * torch.exp2(-2 * torch.arange(x.shape[1], device=x.device)[:, None]).to(x.dtype)


BODIES = {
    "group_norm": (over_channels(lambda m, x: F.group_norm(x, 4, m.norm.weight, m.b.bias, 0.1)), {GROUP: 1}),
    "group_norm and SiLU": (over_channels(lambda m, x: F.silu(F.group_norm(x, 8))), {GROUP: 1, "SiLU": 1}),
    "group_norm and ReLU in place": (
        over_channels(lambda m, x: F.group_norm(x, 8, m.norm.weight, m.b.bias).relu_()),
        {GROUP: 1, "ReLU": 1},
    ),
    "instance_norm": (over_channels(lambda m, x: F.instance_norm(x, weight=m.norm.weight, eps=0.1)), {INSTANCE: 1}),
    "instance_norm with running statistics": (over_channels(with_running_statistics), {}),
    "normalize": (lambda m, x, *_: F.normalize(with_short_rows(m.a(x)), dim=-1, eps=0.1), {NORMALIZE: 1}),
    "normalize over channels": (over_channels(lambda m, x: F.normalize(x.float()).to(x.dtype)), {NORMALIZE: 1}),
    "normalize over tokens, whose number changes": (lambda m, x, *_: F.normalize(m.a(x)), {}),
}


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
@pytest.mark.parametrize("name", BODIES)
@pytest.mark.sampled(3)
def test_a_call_is_taken_or_left(kernel_device, name, dtype):
    body, expected = BODIES[name]
    fused, stock, report = pair(body, kernel_device, dtype, layers=1)
    for length in (6, 9):
        if dtype == BF16 and expected.keys() & {GROUP, INSTANCE}:  # on a GPU, torch rounds the statistics
            exact = results(copy.deepcopy(stock).float(), run, length)
            for found, stocks, right in zip(
                results(fused, run, length), results(stock, run, length), exact, strict=True
            ):
                assert (found - right).norm() <= 2 * (stocks - right).norm() + 0.01 * right.norm() + 1e-3
        else:
            assert_as_stock(fused, stock, run, length)
    assert fusions(report) == expected, str(report)


def _timms_blocks():
    layers = timm().layers
    return [nn.Sequential(nn.Conv2d(16, 16, 1), layers.GroupNormAct(16, 4)) for _ in range(2)]


def _instance_norms():
    return [nn.Sequential(nn.Conv2d(16, 16, 1), nn.InstanceNorm2d(16, affine=True), nn.ReLU(True)) for _ in range(2)]


@pytest.mark.parametrize(("make", "call"), [(_timms_blocks, GROUP), (_instance_norms, INSTANCE)])
def test_modules_that_patch_leaves_are_taken_with_their_relu(kernel_device, make, call):
    stock = uneven(nn.Sequential(*make()), kernel_device, torch.float32)
    report = ours.patch(fused := copy.deepcopy(stock), fuse="always")
    assert_as_stock(fused, stock, lambda model: model(torch.randn(2, 16, 5, 7).to(kernel_device)))
    assert fusions(report) == {call: 1, "ReLU": 1} and report.share_fused == 1, str(report)


@torch.no_grad()
def test_a_video_vae_fuses_its_silu_and_keeps_its_cache_of_frames(kernel_device):
    """Each latent frame is a call of its own, which reads what the one before has left."""
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.AutoencoderKLWan(
        base_dim=8, z_dim=4, dim_mult=[1, 1], num_res_blocks=1, temperal_downsample=[True]
    )
    stock = uneven(model.eval(), kernel_device)
    report = ours.patch(fused := copy.deepcopy(stock), fuse="always")
    latents = torch.randn(1, 4, 4, 3, 4).to(kernel_device, BF16)
    for _ in range(2):
        assert_near(fused.decode(latents).sample, stock.decode(latents).sample, 0.02)
    of_residual_blocks = str(report).partition("WanResidualBlock")[2].partition("×")[0]
    assert not report.left and fusions(report)["SiLU"] == 2 and "unfused" not in of_residual_blocks, str(report)
