"""apex's names, defaults, rounding and dtypes."""

import importlib
import inspect

import pytest
import torch
from torch.testing import assert_close as close

from cupy_rmsnorm.torch import apex

from ..support.torch_operations import HAS_TORCHSCRIPT, WRITTEN_OUT, inputs, results

BF16, F32 = torch.bfloat16, torch.float32


def as_apex_computes(x, weight, bias, eps, dtype, centered):
    """Its kernels round xhat to the output's dtype, and do the rest in that dtype."""
    wide = x.float() - (x.float().mean(-1, keepdim=True) if centered else 0)
    y = (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(dtype) * weight.to(dtype)
    return y + bias.to(dtype) if centered else y


@pytest.mark.parametrize(
    ("name", "x_dtype", "weight_dtype", "autocast", "wanted"),
    [
        ("FusedRMSNorm", BF16, BF16, False, BF16),
        ("FusedRMSNorm", F32, F32, True, BF16),
        ("MixedFusedRMSNorm", BF16, F32, False, F32),
        ("MixedFusedRMSNorm", F32, BF16, False, BF16),
        ("MixedFusedRMSNorm", F32, F32, True, BF16),
        ("FusedLayerNorm", BF16, BF16, False, BF16),
        ("MixedFusedLayerNorm", BF16, F32, False, F32),
    ],
)
def test_modules(device, name, x_dtype, weight_dtype, autocast, wanted):
    is_cast = autocast and device == "cuda"  # apex ignores the CPU's autocast
    wanted = F32 if autocast and not is_cast else wanted
    centered, module = "Layer" in name, getattr(apex, name)(256).to(device, weight_dtype)
    assert module.weight.eq(1).all() and (not centered or module.bias.eq(0).all())
    module.load_state_dict({key: torch.randn(256) for key in ("weight", "bias")[: 1 + centered]})
    x = (0.01 * torch.randn(256, 9, device=device)).to(x_dtype).t()
    with torch.autocast(device, BF16, enabled=autocast):
        y = module(x)
    exact = as_apex_computes(
        x.to(BF16) if is_cast else x, module.weight, getattr(module, "bias", None), 1e-5, wanted, centered
    )
    assert y.dtype == wanted and y.is_contiguous()
    if HAS_TORCHSCRIPT and not is_cast:
        assert torch.equal(torch.jit.script(module)(x), y)
    assert torch.isclose(y, exact, rtol=1e-5, atol=1e-6).float().mean() > 0.995


def test_functions_and_their_gradients(device):
    x, _, weight, bias = inputs(device)
    for operation, calls in {
        "plain": [
            lambda x, w, b: apex.fused_rms_norm(x, (8,)) * w + b,
            lambda x, w, b: apex.fused_rms_norm_affine(x, w, (8,), memory_efficient=True) + b,
            lambda x, w, b: apex.mixed_dtype_fused_rms_norm_affine(x, w, (8,)) + b,
            lambda x, w, b: apex.manual_rms_norm(x, (8,), w, 1e-6) + b,
            lambda x, w, b: apex.FusedRMSNormFunction.apply(x, (8,), 1e-6) * w + b,
            lambda x, w, b: apex.FusedRMSNormAffineFunction.apply(x, w, (8,), 1e-6, True) + b,
            lambda x, w, b: apex.FusedRMSNormAffineMixedDtypesFunction.apply(x, w, (8,), 1e-6) + b,
        ],
        "layer": [
            lambda x, w, b: apex.fused_layer_norm(x, (8,)) * w + b,
            lambda x, w, b: apex.fused_layer_norm_affine(x, w, b, (8,)),
            lambda x, w, b: apex.mixed_dtype_fused_layer_norm_affine(x, w, b, (8,)),
            lambda x, w, b: apex.FusedLayerNormFunction.apply(x, (8,), 1e-6) * w + b,
            lambda x, w, b: apex.FusedLayerNormAffineFunction.apply(x, w, b, (8,), 1e-6, False),
            lambda x, w, b: apex.FusedLayerNormAffineMixedDtypesFunction.apply(x, w, b, (8,), 1e-6),
        ],
    }.items():
        wanted = results(lambda x, w, b: WRITTEN_OUT[operation](x, None, w, b), (x, weight, bias))  # noqa: B023
        for call in calls:
            close(results(call, (x, weight, bias)), wanted)


def test_elementwise_affine():
    assert not apex.FusedRMSNorm((2, 4), elementwise_affine=False).state_dict()
    with pytest.warns(UserWarning, match="ignores elementwise_affine"):
        assert isinstance(apex.MixedFusedRMSNorm(4, elementwise_affine=True), apex.FusedRMSNorm)
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match="elementwise_affine is False"):
        apex.MixedFusedLayerNorm(4, elementwise_affine=False)


@pytest.mark.parametrize("path", ["apex.normalization", "apex.normalization.fused_layer_norm", "apex.fused_layer_norm"])
def test_apexs_import_paths(path):
    module = importlib.import_module(f"cupy_rmsnorm.torch.{path}")
    assert module.FusedRMSNorm is apex.FusedRMSNorm and module.fused_rms_norm_affine is apex.fused_rms_norm_affine
    assert inspect.isfunction(apex.fused_layer_norm)


def test_megatron_finds_memory_efficient_in_forward():
    function, x = apex.FusedLayerNormAffineFunction, torch.randn(3, 8)
    arguments = ["ctx", "input", "weight", "bias", "normalized_shape", "eps", "memory_efficient"]
    assert inspect.getfullargspec(function.forward).args == arguments
    close(function.forward(None, x, x[0], x[1], (8,), 1e-5), torch.nn.functional.layer_norm(x, (8,), x[0], x[1]))
