"""Checking a norm whose result is in FP8."""

import ml_dtypes
import numpy as np

import cupy_rmsnorm
from cupy_rmsnorm import rms_norm_fp8
from cupy_rmsnorm.testing import assert_close

from .oracle import Case, same_bits

FORMATS = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}


def check_quantised(backend, case, fp8="e4m3", block_size=None, scale=None):
    """It must quantise exactly what the unquantised call stores, which other tests hold to the reference."""
    arrays = case.arrays()
    x, weight, bias, residual = (
        backend.put(arrays.get(name), case.layouts.get("all", "dense")) for name in ("x", "weight", "bias", "residual")
    )
    options = {"axis": case.axis, **case.options}
    found = rms_norm_fp8(
        x, weight, bias, residual=residual, scale=backend.put(scale), block_size=block_size, fp8=fp8, **options
    )
    if residual is None:
        y = cupy_rmsnorm.rms_norm(x, weight, bias, **options)
        assert found.total is None
    else:
        y, total = cupy_rmsnorm.add_rms_norm(x, residual, weight, bias, **options)
        assert same_bits(backend.get(found.total), backend.get(total))
    y, scales, limit = (
        backend.get(y).astype(np.float64),
        backend.get(found.scale),
        float(ml_dtypes.finfo(FORMATS[fp8]).max),
    )
    if block_size:
        largest = np.abs(y).reshape(*y.shape[:-1], -1, block_size).max(-1)
        assert found.scale.strides[-1] == 4 * y[..., 0].size or largest.shape[-1] == 1
    else:
        largest = np.abs(y).max(case.axis, keepdims=True)
    assert_close(scales, np.where(largest == 0, 1, largest / limit) if scale is None else scale, ulps=2)
    exact = np.clip(y / (np.repeat(scales, block_size, -1) if block_size else scales), -limit, limit)
    assert_close(backend.get(found.data).view(FORMATS[fp8]), exact, ulps=0.5 + 1e-5)


def check_layer_norm_with_powers_of_two(backend, fp8, block_size):
    arrays, limit = Case((9, 128), "add", bias="same").arrays(), float(ml_dtypes.finfo(FORMATS[fp8]).max)
    x, residual, weight, bias = (backend.put(arrays[name]) for name in ("x", "residual", "weight", "bias"))
    y = backend.get(cupy_rmsnorm.add_layer_norm(x, residual, weight, bias)[0])
    options = {"fp8": fp8, "block_size": block_size, "centered": True, "power_of_two": True}
    data, scales, _ = map(backend.get, rms_norm_fp8(x, weight, bias, residual=residual, normalized_out=x, **options))
    assert same_bits(backend.get(x), y)
    blocks = y.astype(np.float32).reshape(9, -1, block_size or 128)
    largest = np.abs(blocks).max(-1)
    assert (np.frexp(scales)[0] == 0.5).all() and ((largest <= scales * limit) & (2 * largest > scales * limit)).all()
    assert same_bits(data, (blocks / scales[..., None]).astype(FORMATS[fp8]).view(np.uint8).reshape(9, 128))
