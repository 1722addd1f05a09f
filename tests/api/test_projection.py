"""`norm_linear` on arrays."""

import math

import numpy as np
import pytest

import cupy_rmsnorm
from cupy_rmsnorm import reference

from ..support.backends import Backend
from ..support.oracle import BF16
from ..support.projection import CASES, Case, check, normalised

_erf = np.vectorize(math.erf)
CURVES = {
    "silu": lambda a: a / (1 + np.exp(-a)),
    "sigmoid": lambda a: 1 / (1 + np.exp(-a)),
    "relu": lambda a: np.maximum(a, 0),
    "srelu": lambda a: np.maximum(a, 0) ** 2,
    "gelu": lambda a: a / 2 * (1 + _erf(a / math.sqrt(2))),
    "gelu_tanh": lambda a: a / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (a + 0.044715 * a**3))),
    "qgelu": lambda a: a / (1 + np.exp(-1.702 * a)),
}


def draw(*shape, dtype=BF16, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


@pytest.mark.parametrize("name", CASES)
def test_values(fused, name):
    check(fused, CASES[name])


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 2, 3, 7, 16])
@pytest.mark.parametrize(("width", "outputs"), [(1024, (2048, 1024, 1024)), (1152, (50257,)), (14336, (1024,))])
def test_the_sizes_of_real_models(rows, width, outputs):
    with Backend("gpu") as backend:
        check(backend, Case((rows, width), outputs))


@pytest.mark.parametrize(
    "case",
    [
        Case((40, 72), (9, 16)),
        Case((3, 72), (9,), layouts={"matrices": "transposed"}),
        Case((3, 72), (9, 8, 7, 6), "float16"),
        Case((2, 3, 72), (9,), "float32", layouts={"x": "rows_swapped"}),
        Case((0, 72), (9,)),
        Case((3, 72), (0,)),
    ],
    ids=str,
)
def test_calls_that_the_kernel_does_not_take(native, case):
    check(native, case)


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((1, 1152), BF16, {"rounding": "before_weight"}),
        ((13, 257), np.float16, {"centered": True}),
        ((4, 520), np.float32, {"weight_offset": 1.0}),
    ],
)
def test_the_norm_inside_has_the_bits_of_our_norm(fused, shape, dtype, options):
    """Also for a row whose squares overflow. An identity matrix shows each element of y."""
    x = draw(*shape, dtype=np.float64)
    x[-1] *= 1e3 if dtype == np.float16 else 1e25
    weight, bias = (fused.put(draw(shape[-1], dtype=dtype, seed=seed)) for seed in (1, 2))
    x, identity = fused.put(x.astype(dtype)), fused.put(np.eye(shape[-1]).astype(dtype))
    found = cupy_rmsnorm.norm_linear(x, weight, identity, bias=bias, **options)
    assert np.array_equal(fused.get(found), fused.get(normalised(x, weight, bias, **options)))


@pytest.mark.parametrize("glu", CURVES)
@pytest.mark.parametrize("rows", [3, 20])
@pytest.mark.sampled(3)
def test_each_step_rounds_as_the_separate_calls_do(fused, glu, rows):
    """Each matrix picks elements of y and multiplies them by 3, so no sum has an order."""
    x, picks = fused.put(draw(rows, 64)), [np.arange(200) % 64, np.arange(200) * 5 % 64]
    biases = [draw(200, seed=seed) for seed in (1, 2)]
    matrices = [fused.put(3 * np.eye(64)[each].astype(BF16)) for each in picks]
    found = cupy_rmsnorm.norm_linear(x, None, matrices, matrix_biases=[*map(fused.put, biases)], glu=glu)
    y = fused.get(normalised(x, None))
    a, b = (y[:, pick] * BF16(3) + bias for pick, bias in zip(picks, biases, strict=True))
    wanted = (CURVES[glu](a.astype(np.float64)).astype(BF16) * b).astype(np.float64)
    error = abs(fused.get(found).astype(np.float64) - wanted)
    assert (error <= abs(wanted) / 64 + 1e-5).all() and (error > 1e-5).mean() < 0.01


def test_a_row_of_nan_reaches_no_other_row(fused):
    x, weight, (matrix,) = CASES["16 rows"].arrays()
    weight, matrix, options = fused.put(weight), fused.put(matrix), CASES["16 rows"].options
    clean = fused.get(cupy_rmsnorm.norm_linear(fused.put(x), weight, matrix, **options))
    x[2, 1, 7] = clean[2, 1] = np.nan
    found = fused.get(cupy_rmsnorm.norm_linear(fused.put(x), weight, matrix, **options))
    assert np.array_equal(found.astype(np.float32), clean.astype(np.float32), equal_nan=True)


@pytest.mark.parametrize("module", [cupy_rmsnorm, reference])
def test_float64_against_the_formula(module):
    x, weight, bias, first, second = (
        draw(*shape, dtype=np.float64, seed=seed) for seed, shape in enumerate([(3, 8), (8,), (5,), (5, 8), (5, 8)])
    )
    y = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight
    found = module.norm_linear(x, weight, [first, second], matrix_biases=[None, bias], glu="silu")
    np.testing.assert_allclose(found, CURVES["silu"](y @ first.T) * (y @ second.T + bias), rtol=1e-12)
    assert isinstance(module.norm_linear(x, weight, [first]), tuple)
    np.testing.assert_allclose(module.norm_linear(x, weight, first, matrix_biases=bias), y @ first.T + bias, rtol=1e-12)


MATRIX = draw(5, 8)


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"matrices": []}, ValueError, "matrices is empty"),
        ({"matrices": [MATRIX, None]}, TypeError, r"matrices\[1\] is None"),
        ({"matrices": MATRIX.T}, ValueError, r"matrices\[0\] has shape \(8, 5\).*needs \(outputs, 8\)"),
        ({"matrices": MATRIX.astype(np.float16)}, TypeError, "has dtype float16; it must be x's, bfloat16"),
        ({"matrix_biases": draw(8)}, ValueError, r"its matrix needs \(5,\)"),
        ({"matrix_biases": [None, None]}, ValueError, "matrix_biases has 2 entries"),
        ({"glu": "silu"}, ValueError, "glu needs two matrices"),
        ({"glu": "swiglu"}, ValueError, "glu"),
        ({"weight": draw(3, 8)}, ValueError, "weight has shape"),
    ],
)
@pytest.mark.parametrize("rows", [3, 30])
def test_bad_input_is_refused_before_any_launch(recorder, given, error, message, rows):
    with pytest.raises(error, match=message):
        cupy_rmsnorm.norm_linear(**{"x": draw(rows, 8), "weight": None, "matrices": MATRIX} | given)
    assert not recorder.launches
