"""The norm with a rotation, a modulation, a gated residual or SiLU."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

import cupy_rmsnorm
from cupy_rmsnorm import add_modulated_norm_backward, modulated_norm_backward, rotary_rms_norm
from cupy_rmsnorm.testing import assert_close

from ..support.backends import Backend
from ..support.exact import rotation_terms
from ..support.neighbours import (
    ACROSS,
    CASES,
    CENTERED,
    OTHERS,
    SILU,
    check_packed_q_and_k,
    rotary,
)
from ..support.oracle import BF16, Case, check, compute, modulation, run, same_bits


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(2)
def test_values(backend, name):
    check(backend, CASES[name])


@pytest.mark.parametrize("head", [64, 80, 96, 256])
def test_the_other_usual_heads(kernel_device, head):
    with Backend("gpu" if kernel_device == "cuda" else "emulator") as backend:
        check(backend, rotary((700, 2, head), (700, 1, head)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        rotary((2, 1024, 16, 128), (1024, 1, 128)),
        rotary((2048, 12, 128), (2048, 1, 64), ACROSS, "float32", interleaved=True, rotary_dim=128),
        rotary((300, 200, 96), (300, 1, 96), ACROSS),
        rotary((2, 1024, 10, 128), (1024, 1, 64), rotary_dim=128, rotate_first=True),
        rotary((30, 2000, 96), (30, 1, 96), ACROSS, rotate_first=True),
        Case((2, 1024, 3072), "add_modulated", neighbours=modulation(2, 1, 3072, gated=True), options=CENTERED),
        Case((1, 96, 4, 60, 208), axis=(1,), options=SILU),
    ],
    ids=lambda case: str(case.shape),
)
def test_sizes_that_fill_a_gpu(case):
    with Backend("gpu") as backend:
        check(backend, case)


@pytest.mark.parametrize("name", ["in the thread", "in memory", "rotated first, in memory", "gated"])
def test_rows_keep_their_bits_in_any_batch_and_gradients_from_run_to_run(kernel_device, name):
    case, place = CASES[name], "gpu" if kernel_device == "cuda" else "emulator"
    arrays, tokens = case.arrays(), max(case.shape[:-1])

    def first_tokens(array):
        axis = array is not None and tokens in array.shape[:-1] and array.shape.index(tokens)
        return array if axis is False else array.take(range(2), axis)

    with Backend(place, seed=1) as backend:
        whole, few = (
            compute(backend, case, arrays),
            compute(backend, case, {n: first_tokens(a) for n, a in arrays.items()}),
        )
    with Backend(place, seed=2) as backend:
        again = compute(backend, case, arrays)
    with Backend(f"{place}-staged") as backend:
        staged = compute(backend, case, arrays)
    assert all(same_bits(whole[name], again[name]) for name in whole)
    assert all(same_bits(first_tokens(whole[name]), few[name]) for name in ("y", "dx"))
    assert all(same_bits(whole[name], staged[name]) for name in ("y", "dx"))


@pytest.mark.parametrize(("shape", "axis"), [((40, 4, 72), -1), ((3, 300, 96), ACROSS)])
def test_q_and_k_of_a_packed_tensor_in_place(backend, shape, axis):
    check_packed_q_and_k(backend, shape, axis)


def test_columns_that_do_not_rotate_pass_whatever_the_others_hold(backend):
    x, weight, table = np.ones((2, 16), BF16), np.ones(16, BF16), np.full(8, np.nan, BF16)
    weight[8:] = [np.inf, -0.0, 3, -np.inf, 1, 1, 1, 1]
    y = backend.get(rotary_rms_norm(*map(backend.put, (x, table, table, weight)), eps=0))
    assert np.isnan(y[:, :8]).all() and same_bits(y[0, 8:], weight[8:])


@pytest.mark.parametrize("name", ["in memory", "gated"])
def test_no_rows(backend, name):
    case = CASES[name]
    tokens = max(case.shape[:-1])
    arrays = {n: a[tuple(slice(0 if size == tokens else None) for size in a.shape)] for n, a in case.arrays().items()}
    found = compute(backend, case, arrays)
    assert found["y"].size == 0 and not found["dweight"].any() and not found.get("dx_scale", np.zeros(1)).any()


def test_stepwise_gradients_take_the_values_that_forward_rounded(backend):
    arrays = OTHERS["few tokens"].arrays()
    dy, x, scale = (backend.put(arrays[name]) for name in ("dy", "x", "scale"))
    norm, rstd = cupy_rmsnorm.rms_norm_forward(x)
    rstd = backend.put(backend.get(rstd))  # a copy, which serves any backward
    found = modulated_norm_backward(dy, x, None, rstd, scale, stepwise=True)
    rounded = backend.put((arrays["scale"] + BF16(1)).astype(np.float32) - 1)
    assert same_bits(backend.get(found.dx), backend.get(modulated_norm_backward(dy, x, None, rstd, rounded).dx))
    terms = arrays["dy"].astype(float) * backend.get(norm).astype(float)
    assert_close(backend.get(found.dscale), terms.sum(1, keepdims=True), ulps=0.501, atol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "heads", "dim", "interleaved"),
    [("bfloat16", 8, 128, False), ("float16", 1, 72, False), ("float16", 1, 64, True)],
)
def test_stepwise_in_16_bits_from_subnormals_to_overflow(backend, dtype, heads, dim, interleaved):
    arrays = dataclasses.replace(rotary((50, heads, dim), (50, 1, dim), ACROSS), dtype=dtype).arrays()
    info, random = ml_dtypes.finfo(arrays["x"].dtype), np.random.default_rng(0)
    sizes = np.exp2(random.uniform(info.minexp - 8, info.maxexp - 3, (50, 1, 1)))
    cos, sin = ((arrays[name].astype(float) * sizes).astype(info.dtype) for name in ("cos", "sin"))
    x, weight, options = (
        backend.put(arrays["x"]),
        backend.put(arrays["weight"]),
        {"axis": ACROSS, "rounding": "before_weight"},
    )
    norm = backend.get(cupy_rmsnorm.rms_norm(x, weight, **options))
    found = rotary_rms_norm(
        x, backend.put(cos), backend.put(sin), weight, interleaved=interleaved, stepwise=True, **options
    )
    own, other, partners = rotation_terms(cos.astype(float), sin.astype(float), dim, interleaved)
    with np.errstate(all="ignore"):
        wanted = norm * own.astype(info.dtype) + norm[..., partners] * other.astype(info.dtype)
    np.testing.assert_array_equal(backend.get(found).astype(float), wanted.astype(float))


def test_a_gated_residual_whose_norm_went_unused(backend):
    arrays = {
        name: backend.put(a)
        for name, a in Case((9, 8), "add", "float32", neighbours={"x_scale": (8,)}).arrays().items()
    }
    found = run(cupy_rmsnorm, "add_modulated", arrays)
    x, x_scale, dtotal = (arrays[name] for name in ("x", "x_scale", "dtotal"))
    gradients = add_modulated_norm_backward(
        None, dtotal, found["total"], None, found["rstd"], x_scale, x=x, x_scale=x_scale
    )
    dx, dresidual, dscale, *_, dx_scale = map(backend.get, gradients)
    x, x_scale, dtotal = map(backend.get, (x, x_scale, dtotal))
    assert same_bits(dx, dtotal * x_scale) and same_bits(dresidual, dtotal) and not dscale.any()
    assert dx_scale == pytest.approx((dtotal * x).sum(0), abs=1e-5)
