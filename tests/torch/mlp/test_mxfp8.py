"""MXFP8 in torch: the norm's scales, the blocks' operands, and the call that Blackwell would get."""

import copy
import warnings

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close as close

import cupy_rmsnorm
import cupy_rmsnorm.torch as ours
from cupy_rmsnorm.torch import te
from cupy_rmsnorm.torch._mlp import _gemm, _precision
from cupy_rmsnorm.torch._mlp._quantize import Forms, quantize

from ...support.blocks import build, relative_errors
from ...support.mxfp8 import edges, in_tiles, quantised
from ...support.te import BF16, E4M3, linear, step
from ...support.torch_operations import scaled_mm

E8M0 = getattr(torch, "float8_e8m0fnu", torch.uint8)


def assert_quantised(data, scales, matrix, is_tiled=True):
    wanted_data, wanted_scales = quantised(matrix.float().cpu().numpy())
    np.testing.assert_array_equal(data.float().cpu().numpy(), wanted_data)
    np.testing.assert_array_equal(
        scales.view(torch.uint8).cpu(), in_tiles(wanted_scales) if is_tiled else wanted_scales
    )


@pytest.mark.parametrize("scale_format", ["e8m0", "e8m0_tiled"])
def test_the_norm(device, scale_format):
    options, y = {"block_size": 32, "scale_format": scale_format}, torch.tensor(edges(), device=device)
    data, scales, _ = ours.rms_norm_fp8(torch.zeros_like(y), 32, bias=y, **options)
    assert_quantised(data, scales, y, scale_format == "e8m0_tiled")

    def call(x, **more):
        found = ours.rms_norm_fp8(x, 160, eps=1e-6, **options, **more)
        return found.data, found.scale

    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    for rows in (3, 50, 70):
        x = torch.randn(rows, 3, 160, device=device, dtype=BF16)
        given = torch.ones_like(call(x)[1].view(torch.uint8)).view(E8M0)
        for data, scales in call(x), compiled(x), call(x, scale_out=given), cupy_rmsnorm.rms_norm_fp8(x, **options)[:2]:
            assert (data.dtype, scales.dtype) == (E4M3, E8M0) and scales.is_contiguous()
            assert_quantised(data, scales, ours.rms_norm(x, 160, eps=1e-6), scale_format == "e8m0_tiled")
        assert (
            call(x, scale_out=given)[1] is given
            and cupy_rmsnorm.rms_norm_fp8(x, scale_out=given, **options)[1] is given
        )


@pytest.mark.skipif(torch.__version__ < "2.13", reason="vmap cannot view a tensor as another dtype")
def test_tiles_are_refused_under_vmap():
    def call(x, scale_format):
        return ours.rms_norm_fp8(x, 32, block_size=32, scale_format=scale_format).data

    x = torch.randn(2, 3, 32)
    assert torch.vmap(call)(x, scale_format="e8m0").float().equal(call(x, "e8m0").float())
    with pytest.raises(NotImplementedError, match="e8m0_tiled"):
        torch.vmap(call)(x, scale_format="e8m0_tiled")


def test_an_operand_along_its_rows_and_along_its_columns(kernel_device):
    matrix = (torch.randn(160, 96) * torch.randn(160, 1).exp() * torch.randn(96).exp()).to(kernel_device, BF16)
    matrix[3, 5], matrix[40, 70], matrix[64:96, 32:64] = torch.inf, torch.nan, 0
    found = quantize(matrix, E4M3, Forms(True, True), "mx")[0]
    assert_quantised(found.by_rows, found.scale, matrix)
    assert_quantised(found.by_columns, found.column_scale, matrix.t())


def rounded(matrix):
    """Along its rows."""
    data, scales = map(torch.tensor, quantised(matrix.detach().float().cpu().numpy()))
    return (data * torch.exp2(scales.double() - 127).repeat_interleave(32, 1)).to(matrix.device)


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_each_gemm_has_operands_that_are_quantised_along_its_sum(kernel_device, dtype):
    block, x = linear(kernel_device, (64, 160), params_dtype=dtype, bias=False)
    x = x.detach().flatten(0, 1).requires_grad_()
    _precision._warn_of_dequantising.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        y, dx, *_, dweight = step(block, x, te.MXFP8BlockScaling())
    assert sum("dequantised operands" in str(each.message) for each in caught) == 1
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y)
    normalised = ours.layer_norm(x, 64, block.layer_norm_weight, block.layer_norm_bias, block.eps)
    close(y, (rounded(normalised) @ rounded(block.weight).t()).to(dtype))
    close(dweight, (rounded(dy.t()) @ rounded(normalised.t()).t()).to(dtype))
    close(dx, torch.autograd.grad(normalised, x, (rounded(dy) @ rounded(block.weight.t()).t()).to(dtype))[0])


@pytest.mark.skipif(torch.__version__ < "2.8", reason="torch has no GEMM with E8M0 scales")
@pytest.mark.parametrize("fp8_format", [te.Format.E4M3, te.Format.HYBRID], ids=lambda each: each.name)
def test_the_call_on_blackwell_passes_torchs_own_checks(kernel_device, monkeypatch, fp8_format):
    """Torch checks fake CUDA tensors as it would real ones. A stand-in then multiplies them."""
    calls, recipe = [], te.MXFP8BlockScaling(fp8_format=fp8_format)

    def checked(*operands, **options):
        with FakeTensorMode():
            fakes = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="cuda") for t in operands]
            calls.append(torch._scaled_mm(*fakes, **options).shape)
            with pytest.raises(RuntimeError):
                torch._scaled_mm(*fakes[:3], torch.empty(fakes[3].numel() - 512, dtype=E8M0, device="cuda"), **options)
        return scaled_mm(*operands, **options)

    block, x = build(kernel_device, 64, 160, 0.1, params_dtype=BF16)
    x = x.new_empty(96, 64).normal_().requires_grad_()
    wanted = step(block, x, recipe)
    monkeypatch.setattr(_precision, "has_mx_gemms", lambda arch: True)
    monkeypatch.setattr(_gemm, "scaled_mm", checked)
    monkeypatch.setattr("torch._meta_registrations.device_hint", lambda tensor: "cuda")
    assert max(relative_errors(step(block, x, recipe), wanted)) < 0.01
    assert calls == [(96, 160), (96, 64), (96, 160), (64, 160), (96, 64), (160, 64)]


def test_sizes_and_ignored_arguments(kernel_device):
    block, x = build(kernel_device, 64, 96, 0.1, params_dtype=BF16)
    other = copy.deepcopy(block)
    with te.autocast(recipe=te.MXFP8BlockScaling()):
        assert other(x, fp8_output=True, fp8_grad=True).equal(block(x))
        with pytest.raises(ValueError, match="number of tokens is 16; FP8 needs a multiple of 32"):
            block(x.flatten(0, -2)[:16])
        with torch.no_grad():
            assert block(x[:0]).shape == x[:0].shape
            close(block(x.flatten(0, -2)[:7]), block(x).flatten(0, -2)[:7])
