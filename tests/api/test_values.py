"""Every operation against float64, across dtypes, options, widths, axes and layouts."""

import dataclasses

import numpy as np
import pytest

import cupy_rmsnorm
from cupy_rmsnorm import reference
from cupy_rmsnorm._spec.dtypes import FLOATS
from cupy_rmsnorm.testing import assert_close

from ..support.backends import LAYOUTS
from ..support.oracle import BF16, OPERATIONS, Case, check, compute, same_bits

every_operation = pytest.mark.parametrize("operation", OPERATIONS)


@every_operation
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.sampled(3)
def test_dtypes(backend, operation, dtype):
    check(backend, Case((3, 7, 328), operation, dtype, bias="same"))


@pytest.mark.parametrize(
    "changes",
    [
        {"weight": None},
        {"weight": None, "bias": "float32"},
        {"weight": "float32"},
        {"dtype": "float16", "weight": "bfloat16", "bias": "float64", "options": {"rounding": "before_weight"}},
        {"dtype": "float64", "weight": "float16", "options": {"out_dtype": "bfloat16"}},
        {"options": {"rounding": "before_weight"}},
        {"weight": "float32", "options": {"rounding": "before_weight", "out_dtype": "float32"}},
        {"dtype": "float32", "weight": "float16", "options": {"rounding": "before_weight", "out_dtype": "float16"}},
        {"options": {"weight_offset": 1.0, "eps": 0.25}},
    ],
    ids=str,
)
def test_options(backend, changes):
    check(backend, Case((21, 328), **changes))


@pytest.mark.parametrize("operation", OPERATIONS[1:])
def test_every_option_combines_with_a_fusion(backend, operation):
    options = {"rounding": "before_weight", "weight_offset": 1.0}
    options |= {"activation": "sigmoid"} if operation.startswith("gate") else {}
    case = Case((21, 331), operation, bias="float32", other="float32", options=options, layouts={"all": "ragged"})
    check(backend, case)


def test_a_bfloat16_residual_may_become_float32(backend):
    check(backend, Case((21, 328), "add", options={"residual_dtype": "float32"}))


@pytest.mark.parametrize("cols", [1, 3, 8, 33, 96, 128, 150, 771, 1152, 4099, 8192, 18432, 65536, 131080])
def test_widths(fused, cols):
    check(fused, Case((max(19, 30_000 // cols), cols)))


@pytest.mark.parametrize("operation", OPERATIONS[1:])
@pytest.mark.parametrize("cols", [12288, 16384, 131072])
@pytest.mark.sampled(5)
def test_fusions_on_wide_rows(fused, operation, cols):
    check(fused, Case((3, cols), operation))


@every_operation
@pytest.mark.sampled(2)
def test_many_rows(fused, operation):
    check(fused, Case((1500, 520), operation, bias="same"))


def test_rows_of_many_spans(backend):
    check(backend, Case((2, 600_004), "layer", "float32"))


@pytest.mark.parametrize("axis", [(0,), (1,), (1, 2), (0, 2), (3, 1), (0, 1, 2, 3), ()])
def test_axes(backend, axis):
    check(backend, Case((3, 37, 5, 8), dtype="float32", axis=axis, bias="same"))


@every_operation
def test_channels_first(backend, operation):
    check(backend, Case((2, 72, 6, 7), operation, axis=(1,), parameter_shape=(72, 1, 1)))


@pytest.mark.parametrize("channels", [776, 2048])
def test_many_channels_first(fused, channels):
    check(fused, Case((3, channels, 5, 7), axis=(1,)))


@every_operation
@pytest.mark.parametrize("rows", [2, 700])
@pytest.mark.sampled(3)
def test_per_head_weights(backend, operation, rows):
    check(backend, Case((rows, 3, 64), operation, bias="same", parameter_shape=(3, 64)))


@pytest.mark.parametrize(
    ("axis", "weight_shape", "bias_shape"),
    [((3,), (5, 8), (8,)), ((3,), (8,), (6, 1, 8)), ((1,), (6, 5, 1), (6, 5, 1)), ((3,), (4, 6, 5, 8), (1, 1, 8))],
)
def test_parameters_broadcast_apart(backend, axis, weight_shape, bias_shape):
    case = Case((4, 6, 5, 8), dtype="float32", axis=axis, parameter_shape=weight_shape)
    check(backend, case, case.arrays() | {"bias": np.random.default_rng(1).normal(size=bias_shape).astype(np.float32)})


@pytest.mark.parametrize(
    ("shape", "bias"), [((700, 1, 72), (700, 1, 72)), ((300, 4, 131), (131,)), ((40, 3, 4104), (4104,))]
)
@pytest.mark.parametrize("operation", ["plain", "layer"])
@pytest.mark.sampled(3)
def test_a_weight_for_each_few_tokens(backend, operation, shape, bias):
    case = Case(shape, operation, parameter_shape=(shape[0], 1, shape[2]))
    arrays = case.arrays() | {"bias": np.random.default_rng(1).normal(size=bias).astype(np.float32)}
    check(backend, case, arrays)
    check(backend, case, arrays | {"weight": arrays["bias"], "bias": arrays["weight"]})


@pytest.mark.parametrize(
    ("case", "copies"),
    [
        (Case((700, 72), layouts={"dy": "transposed"}), 1),
        (Case((3, 250, 67), "add", "float32", layouts={"residual": "transposed", "out": "transposed"}), 2),
        (Case((2, 30001), layouts={"all": "transposed"}), 5),
        (Case((2, 70, 9, 40), dtype="float64", axis=(1, 2, 3), layouts={"all": "channels_last"}), 5),
        (Case((300, 3, 64), parameter_shape=(3, 64), layouts={"all": "transposed"}), 3),
    ],
    ids=str,
)
def test_scattered_operands_go_through_a_copy_and_keep_their_bits(fused, case, copies, monkeypatch):
    monkeypatch.setattr(fused.device, "limits", dataclasses.replace(fused.device.limits, l2_bytes=1 << 20))
    found, dense = check(fused, case), compute(fused, dataclasses.replace(case, layouts={}))
    assert same_bits(found["y"], dense["y"]) and same_bits(found["dx"], dense["dx"])
    assert fused.on_gpu or fused.device.launched.count("tiled_copy") == copies


@pytest.mark.parametrize("layout", list(LAYOUTS)[1:])
@pytest.mark.parametrize("operation", ["plain", "add"])
def test_a_layout_gives_the_bits_of_a_dense_copy(backend, operation, layout):
    dense = compute(backend, Case((5, 2, 128), operation))
    found = check(backend, Case((5, 2, 128), operation, layouts={"all": layout, "out": layout}))
    assert same_bits(found["y"], dense["y"]) and same_bits(found["dx"], dense["dx"])


@pytest.mark.parametrize("operand", ["x", "weight", "bias", "dy", "residual", "dtotal", "out"])
def test_one_misaligned_operand(fused, operand):
    aligned = compute(fused, Case((5, 1024), "add", bias="same"))
    found = compute(fused, Case((5, 1024), "add", bias="same", layouts={operand: "offset"}))
    assert all(same_bits(found[name], aligned[name]) for name in aligned)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_odd_widths_of_wider_dtypes(backend, dtype):
    check(backend, Case((9, 263), dtype=dtype, layouts={"all": "ragged", "out": "offset"}))


@pytest.mark.parametrize("layout", ["dense", "ragged", "stepped", "transposed"])
def test_in_place(backend, layout):
    arrays = Case((9, 520), "add").arrays()
    weight = backend.put(arrays["weight"])
    wanted = cupy_rmsnorm.add_rms_norm(backend.put(arrays["x"]), backend.put(arrays["residual"]), weight)
    x, residual = backend.put(arrays["x"], layout), backend.put(arrays["residual"], layout)
    y, total = cupy_rmsnorm.add_rms_norm(x, residual, weight, out=x, residual_out=residual)
    assert y is x and total is residual
    assert same_bits(backend.get(y), backend.get(wanted[0])) and same_bits(backend.get(total), backend.get(wanted[1]))
    assert cupy_rmsnorm.rms_norm(total, weight, out=total) is total
    assert same_bits(backend.get(total), backend.get(y))


@pytest.mark.parametrize("residual_dtype", ["bfloat16", "float32"])
def test_the_fused_add_has_the_bits_of_the_add_and_then_the_norm(backend, residual_dtype):
    arrays = Case((21, 1032), "add", other=residual_dtype).arrays()
    x, residual, weight = (backend.put(arrays[name]) for name in ("x", "residual", "weight"))
    y, total = cupy_rmsnorm.add_rms_norm(x, residual, weight)
    added = (arrays["x"].astype(np.float32) + arrays["residual"].astype(np.float32)).astype(arrays["residual"].dtype)
    assert same_bits(backend.get(total), added)
    assert same_bits(backend.get(y), backend.get(cupy_rmsnorm.rms_norm(backend.put(added), weight, out_dtype=BF16)))


def test_either_output_of_the_fused_add_may_go_unused(backend):
    arrays = Case((5, 64), "add", "float32").arrays()
    x, residual, weight, dy, dtotal = (backend.put(arrays[n]) for n in ("x", "residual", "weight", "dy", "dtotal"))
    _, total, rstd = cupy_rmsnorm.add_rms_norm_forward(x, residual, weight)
    only_y = cupy_rmsnorm.add_rms_norm_backward(dy, None, total, rstd, weight)
    assert only_y.dx is only_y.dresidual
    assert same_bits(backend.get(only_y.dx), backend.get(cupy_rmsnorm.rms_norm_backward(dy, total, rstd, weight).dx))
    only_total = cupy_rmsnorm.add_rms_norm_backward(None, dtotal, total, rstd, weight)
    assert same_bits(backend.get(only_total.dx), arrays["dtotal"])
    assert backend.get(only_total.dweight).tolist() == [0] * 64


def test_the_roundings_differ_and_before_weight_is_llamas(backend):
    arrays = Case((16, 1024)).arrays()
    wide = arrays["x"].astype(np.float32)
    llama = arrays["weight"] * (wide / np.sqrt(np.mean(wide**2, -1, keepdims=True) + np.float32(1e-6))).astype(BF16)
    x, weight = backend.put(arrays["x"]), backend.put(arrays["weight"])
    assert np.mean(backend.get(cupy_rmsnorm.rms_norm(x, weight, rounding="before_weight")) == llama) > 0.999
    assert 0.6 < np.mean(backend.get(cupy_rmsnorm.rms_norm(x, weight)) == llama) < 0.85


def test_results_keep_a_dense_stride_order(backend):
    values = Case((3, 4, 8), dtype="float32").arrays()["x"]
    assert cupy_rmsnorm.rms_norm(backend.put(values, "transposed")).strides == (4, 12, 48)
    y = cupy_rmsnorm.rms_norm(backend.put(values, "stepped"))
    assert y.strides == (128, 32, 4)
    assert_close(backend.get(y), reference.rms_norm(values), ulps=4)
