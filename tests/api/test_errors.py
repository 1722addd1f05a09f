"""Bad input is refused by name before anything is written, and unusual input behaves as NumPy users expect."""

import subprocess
import sys

import numpy as np
import pytest

import cupy_rmsnorm
from cupy_rmsnorm import (
    add_modulated_norm,
    add_rms_norm,
    gated_rms_norm,
    modulated_norm,
    reference,
    rms_norm,
    rms_norm_backward,
    rms_norm_fp8,
    rotary_rms_norm,
)
from cupy_rmsnorm.testing import assert_close

from ..support.backends import Backend
from ..support.oracle import same_bits


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


X = np.arange(1.0, 25.0, dtype=np.float32).reshape(3, 8)
REFUSALS = [
    (rms_norm, {"weight": ones(7)}, ValueError, r"weight has shape \(7,\).*needs \(8,\)"),
    (rms_norm, {"weight": ones(3, 1)}, ValueError, "weight has shape"),
    (rms_norm, {"weight": ones(2, 8)}, ValueError, "weight has shape"),
    (rms_norm, {"weight": ones(1, 3, 8)}, ValueError, "weight has shape"),
    (rms_norm, {"bias": ones()}, ValueError, "bias has shape"),
    (rms_norm, {"weight": ones(8, dtype=np.int32)}, TypeError, "weight has dtype int32"),
    (rms_norm, {"x": ones(3, 8, dtype=np.int64)}, TypeError, "x has dtype int64"),
    (rms_norm, {"x": ones(3, 8, dtype=np.complex64)}, TypeError, "x has dtype complex64"),
    (rms_norm, {"x": None}, TypeError, "x is a NoneType"),
    (rms_norm, {"weight": 2.0}, TypeError, "weight is a float"),
    (rms_norm, {"axis": 2}, ValueError, "axis is 2, out of range"),
    (rms_norm, {"axis": (1, -1)}, ValueError, "axis.*twice"),
    (rms_norm, {"axis": 1.0}, TypeError, "axis is 1.0"),
    (rms_norm, {"axis": True}, TypeError, "axis is True"),
    (rms_norm, {"eps": -1e-6}, ValueError, "eps is -1e-06"),
    (rms_norm, {"eps": float("nan")}, ValueError, "eps is nan"),
    (rms_norm, {"eps": None}, TypeError, "eps is None"),
    (rms_norm, {"eps": "1e-6"}, TypeError, "eps is '1e-6'"),
    (rms_norm, {"weight_offset": float("inf")}, ValueError, "weight_offset is inf"),
    (rms_norm, {"rounding": "llama"}, ValueError, "rounding is 'llama'.*'before_weight'"),
    (rms_norm, {"out_dtype": np.int8}, TypeError, "out_dtype is"),
    (rms_norm, {"out": ones(3, 7)}, ValueError, "out has shape"),
    (rms_norm, {"out": ones(3, 8, dtype=np.float16)}, TypeError, "out has dtype float16.*out_dtype"),
    (rms_norm, {"x": ones(*[1] * 25)}, ValueError, "x has 25 axes; the limit is 24"),
    (add_rms_norm, {"residual": ones(8)}, ValueError, "residual has shape"),
    (add_rms_norm, {"residual": X, "residual_out": ones(3, 8, dtype=np.float64)}, TypeError, "residual_out has dtype"),
    (gated_rms_norm, {"gate": ones(3, 1)}, ValueError, "gate has shape"),
    (gated_rms_norm, {"gate": X, "activation": "relu"}, ValueError, "activation is 'relu'"),
    (rms_norm_fp8, {"scale": ones(3)}, ValueError, "scale has shape"),
    (rms_norm_fp8, {"scale": ones(1, dtype=np.float64)}, TypeError, "scale has dtype"),
    (rms_norm_fp8, {"scale": 1.0}, TypeError, "scale is a float"),
    (rms_norm_fp8, {"scale": ones(1), "block_size": 64}, ValueError, "block_size is 64, but scale is given"),
    (rms_norm_fp8, {"block_size": 64}, ValueError, "block_size is 64; it must divide"),
    (rms_norm_fp8, {"block_size": 32}, ValueError, "block_size is 32"),
    (rms_norm_fp8, {"fp8": "e3m4"}, ValueError, "fp8 is 'e3m4'"),
    (rms_norm_fp8, {"scale_out": ones(3)}, ValueError, "scale_out has shape"),
    (rms_norm_fp8, {"residual_out": ones(3, 8)}, ValueError, "residual_out is given, but residual is not"),
    (rms_norm_fp8, {"scale": ones(1), "power_of_two": True}, ValueError, "power_of_two is True, but scale is given"),
    (rms_norm_fp8, {"normalized_out": ones(3, 8, dtype=np.float16)}, TypeError, "normalized_out has dtype float16"),
    (rms_norm, {"post_activation": "gelu"}, ValueError, "post_activation is 'gelu'"),
    (modulated_norm, {"scale": ones(3, 1)}, ValueError, r"scale has shape \(3, 1\)"),
    (modulated_norm, {"scale": None, "shift": ones(2, 8)}, ValueError, r"shift has shape \(2, 8\)"),
    (add_modulated_norm, {"residual": X, "x_scale": ones(7)}, ValueError, r"x_scale has shape \(7,\)"),
    (rotary_rms_norm, {"cos": None, "sin": X}, TypeError, "cos is None"),
    (rotary_rms_norm, {"cos": ones(2, 8), "sin": X}, ValueError, r"cos has shape \(2, 8\); but for its last axis"),
    (rotary_rms_norm, {"cos": X, "sin": ones(1, 3, 8)}, ValueError, r"sin has shape \(1, 3, 8\)"),
    (rotary_rms_norm, {"cos": ones(), "sin": X}, ValueError, r"cos has shape \(\)"),
    (rotary_rms_norm, {"cos": ones(10), "sin": ones(10)}, ValueError, "so rotary_dim is 10"),
    (rotary_rms_norm, {"cos": ones(3), "sin": ones(3)}, ValueError, "so rotary_dim is 3"),
    (rotary_rms_norm, {"cos": X, "sin": ones(4)}, ValueError, "their widths must agree"),
    (rotary_rms_norm, {"cos": X, "sin": X, "rotary_dim": 7}, ValueError, "rotary_dim is 7; it must be even"),
    (rotary_rms_norm, {"cos": X, "sin": X, "rotary_dim": 16}, ValueError, "rotary_dim is 16.*at most 8"),
    (rotary_rms_norm, {"cos": X, "sin": X, "rotary_dim": 6}, ValueError, "must be rotary_dim, 6, or half"),
    (rotary_rms_norm, {"cos": X, "sin": X, "rotary_dim": 8.0}, TypeError, "rotary_dim is 8.0"),
    (rotary_rms_norm, {"cos": X, "sin": X, "axis": 0}, ValueError, "to rotate the last axis"),
    (rotary_rms_norm, {"cos": X.astype(np.complex64), "sin": X}, TypeError, "cos has dtype complex64"),
]


@pytest.mark.parametrize(("function", "arguments", "error", "message"), REFUSALS, ids=[case[-1] for case in REFUSALS])
def test_refusals(native, function, arguments, error, message):
    out = np.full((3, 8), 7, np.uint8 if function is rms_norm_fp8 else np.float32)
    arguments = {"x": X, "out": out} | arguments
    placed = {name: native.put(a) if isinstance(a, np.ndarray) else a for name, a in arguments.items()}
    with pytest.raises(error, match=message):
        function(**placed)
    assert same_bits(native.get(placed["out"]), arguments["out"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dy": ones(3, 7)}, "dy has shape"),
        ({"dy": None}, "dy is None"),
        ({"rstd": ones(3, 1)}, r"rstd has shape \(3, 1\).*needs \(3,\)"),
        ({"rstd": ones(3, dtype=np.float64)}, "rstd has dtype float64; it must be float32"),
    ],
)
def test_backward_refusals(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rms_norm_backward(**{"dy": X, "x": X, "rstd": ones(3)} | changes)


def test_a_backward_must_be_told_what_its_forward_was():
    with pytest.raises(ValueError, match="mean is given, but centered is False"):
        cupy_rmsnorm.modulated_norm_backward(X, X, ones(3), ones(3), X)
    with pytest.raises(TypeError, match="mean is None"):
        cupy_rmsnorm.modulated_norm_backward(X, X, None, ones(3), X, centered=True)
    with pytest.raises(TypeError, match="x is None"):
        cupy_rmsnorm.add_modulated_norm_backward(X, X, X, None, ones(3), x_scale=X)


def test_a_row_past_the_limit_is_refused_before_anything_is_allocated():
    with pytest.raises(ValueError, match="x has rows of 8589934592 elements; the limit is 4294967296"):
        rms_norm(np.broadcast_to(np.float32(1), (1 << 20, 1 << 33)))


def test_outputs_may_not_partly_overlap(native):
    buffer = native.put(np.arange(64, dtype=np.float32).reshape(8, 8))
    for message, call in {
        "out overlaps x": lambda: rms_norm(buffer[:4], out=buffer[1:5]),
        "out overlaps x;": lambda: rms_norm(buffer, out=buffer.T),
        "out overlaps weight": lambda: rms_norm(buffer[:2], buffer[5], out=buffer[4:6]),
        "out overlaps residual_out": lambda: add_rms_norm(
            buffer[:2], buffer[2:4], out=buffer[6:], residual_out=buffer[6:]
        ),
        "out (has strides|is read-only)": lambda: rms_norm(buffer[:2], out=np.broadcast_to(buffer[7], (2, 8))),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert native.get(buffer).ravel().tolist() == list(range(64))


def test_interleaved_slices_do_not_overlap(backend):
    packed = backend.put(np.tile(X, (1, 2)))
    rms_norm(packed[:, :8], out=packed[:, 8:])
    assert same_bits(backend.get(packed[:, :8]), X)
    assert_close(backend.get(packed[:, 8:]), reference.rms_norm(X), ulps=2)


def test_read_only_arrays_are_read_but_not_written():
    frozen = X.copy()
    frozen.flags.writeable = False
    assert same_bits(rms_norm(frozen), rms_norm(X))
    for out in (frozen, X.tolist()):
        with pytest.raises(ValueError, match="out is read-only"):
            rms_norm(X, out=out)


def test_lists_and_numpy_scalars_behave_as_in_numpy():
    wanted = rms_norm(X.astype(np.float64), eps=0.5)
    assert same_bits(rms_norm(X.tolist(), [1.0] * 8, axis=[np.int64(1)], eps=np.float16(0.5)), wanted)
    assert same_bits(rms_norm(X.astype(">f8"), axis=np.array(1), eps=np.array(0.5), out_dtype=float), wanted)
    assert same_bits(rms_norm(X, axis=None), rms_norm(X, axis=(0, 1)))
    for x, message in (
        ([1, 2], "x has dtype int64"),
        ([[1.0], [1.0, 2.0]], "x cannot be"),
        (np.ma.array(X), "x is a masked"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            rms_norm(x)


@pytest.mark.gpu
def test_arguments_on_two_devices():
    with Backend("gpu") as gpu, pytest.raises(ValueError, match="weight is on the host, but x is on GPU 0"):
        rms_norm(gpu.put(X), ones(8))


def test_a_missing_cupy_gives_the_install_command():
    program = """
import sys
sys.modules["cupy"] = None
import cupy_rmsnorm
class OnGpu:
    __dlpack__ = None
    def __dlpack_device__(self): return 2, 0
cupy_rmsnorm.rms_norm(OnGpu())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ImportError: cupy_rmsnorm needs CuPy for arrays on a GPU: pip install 'cupy-cuda1" in done.stderr


def test_caffe2(backend):
    values = np.random.default_rng(0).normal(size=(4, 2, 3, 4)).astype(np.float32)
    x, dy, gamma, beta = values[0], values[1], values[2, 0].ravel(), values[3, 0].reshape(2, 6)
    y, rrms = cupy_rmsnorm.caffe2.rms_norm(*map(backend.put, (x, gamma, beta)))
    exact_y, rstd = reference.rms_norm_forward(x.reshape(2, 12), gamma, beta.ravel(), eps=0)
    found = [y, rrms, *cupy_rmsnorm.caffe2.rms_norm_gradient(*map(backend.put, (dy, x, gamma)), rrms)]
    dx, dgamma, dbeta = reference.rms_norm_backward(dy.reshape(2, 12), x.reshape(2, 12), rstd, gamma, gamma)
    for actual, exact in zip(found, [exact_y.reshape(x.shape), rstd, dx.reshape(x.shape), dgamma, dbeta], strict=True):
        assert_close(backend.get(actual), exact, ulps=2, atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((X[0], X[0], X[0]), "X has shape"), ((X, X, X[0]), "gamma has shape"), ((X, X[0], X[0], 2), "axis is 2")],
)
def test_caffe2_refusals(arguments, message):
    with pytest.raises(ValueError, match=message):
        cupy_rmsnorm.caffe2.rms_norm(*arguments)


def test_assert_close_counts_units_of_the_actual_dtype():
    one_up = np.float16([1 + 2**-10, np.inf, 0])
    assert_close(one_up, [1.0, 1e9, 2.0**-24])
    assert_close(one_up, [1.5, np.inf, 0.0], atol=np.array([0.5, 0, 0]))
    for exact, ulps in ([1.0, 1e9, 0.0], 0.9), ([1.0, 6e4, 0.0], 9), ([1.0, 1e9, 2.0**-22], 3), ([1.0, 1e9], 1):
        with pytest.raises(AssertionError, match=r"1 of 3 elements|has shape"):
            assert_close(one_up, exact, ulps=ulps)
    with pytest.raises(AssertionError, match="is nan"):
        assert_close(np.float32([np.nan]), [np.nan], ulps=1e9)
