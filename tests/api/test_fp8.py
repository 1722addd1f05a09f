"""The norm quantised to FP8."""

import ml_dtypes
import numpy as np
import pytest

from cupy_rmsnorm import reference, rms_norm_fp8
from cupy_rmsnorm.testing import assert_close

from ..support.fp8 import FORMATS, check_layer_norm_with_powers_of_two, check_quantised
from ..support.oracle import BF16, Case


@pytest.mark.parametrize("fp8", FORMATS)
@pytest.mark.parametrize(
    "scaling", [{}, {"block_size": 128}, {"scale": np.float32([0.004])}], ids=["row", "block", "given"]
)
def test_scalings(backend, fp8, scaling):
    check_quantised(backend, Case((3, 7, 1152)), fp8, **scaling)


@pytest.mark.parametrize(
    ("case", "block_size"),
    [
        (Case((9, 64), "add", other="float32", bias="same"), 64),
        (Case((9, 331), "add", bias="same", options={"rounding": "before_weight", "weight_offset": 1.0}), None),
        (Case((9, 256), dtype="float32", layouts={"all": "transposed"}), 128),
        (Case((9, 256), dtype="float64", layouts={"all": "offset"}), None),
        (Case((9, 3, 128), dtype="float16", parameter_shape=(3, 128)), 64),
        (Case((2, 40, 6), axis=(1,)), None),
        (Case((2, 32768)), None),
        (Case((4, 256), dtype="float32", magnitude=np.array([[0], [1e25], [1e-25], [1]])), None),
    ],
    ids=str,
)
def test_options_and_layouts(backend, case, block_size):
    check_quantised(backend, case, block_size=block_size)


@pytest.mark.parametrize(("fp8", "wanted"), [("e4m3", 448), ("e5m2", 1024)])
def test_it_saturates(backend, fp8, wanted):
    x, weight = backend.put(np.ones((2, 8), BF16)), backend.put(np.full(8, 1024, BF16))
    data = rms_norm_fp8(x, weight, scale=backend.put(np.float32([1])), fp8=fp8).data
    assert backend.get(data).view(FORMATS[fp8]).astype(float).tolist() == [[wanted] * 8] * 2


@pytest.mark.parametrize("scale", [None, 0.0, 1e-44])
def test_only_nan_becomes_nan(backend, scale):
    x = np.float16([[0] * 8, [1, 0, -1, 0, 1, 1, 1, 1], [np.nan] * 8])
    weight, scale = np.float16([65504] * 8), None if scale is None else np.float32([scale])  # y overflows float16
    data, scales, _ = map(backend.get, rms_norm_fp8(backend.put(x), backend.put(weight), scale=backend.put(scale)))
    data = data.view(FORMATS["e4m3"]).astype(float)
    assert data[:2].tolist() == [[0] * 8, [448, 0, -448, 0, 448, 448, 448, 448]] and np.isnan(data[2]).all()
    assert np.isfinite(scales).all() and (scale is not None or scales[0, 0] == 1)


@pytest.mark.parametrize("scaling", [{}, {"block_size": 64}, {"scale": np.float32([0.5])}], ids=str)
@pytest.mark.parametrize("poison", [np.inf, -np.inf, np.nan])
def test_a_value_that_is_not_finite_stays_so(backend, scaling, poison):
    x, bias = np.ones((2, 128), BF16), np.zeros(128, BF16)
    bias[70] = poison
    scaling = {name: backend.put(value) if name == "scale" else value for name, value in scaling.items()}
    data, scales, _ = map(backend.get, rms_norm_fp8(backend.put(x), None, backend.put(bias), **scaling))
    restored = data.view(FORMATS["e4m3"]).astype(float) * np.repeat(scales, 128 // scales.shape[-1], -1)
    assert np.isnan(restored[:, 70]).all() and np.delete(restored, 70, 1) == pytest.approx(1)


@pytest.mark.parametrize("fp8", FORMATS)
def test_every_bfloat16_converts_as_ml_dtypes_does(fused, fp8):
    values = np.arange(1 << 16, dtype=np.uint16).view(BF16)
    values = np.where(np.isfinite(values.astype(np.float32)), values, BF16(0))
    zeros, one = fused.put(np.zeros((1, 1 << 16), BF16)), fused.put(np.float32([1]))
    data = fused.get(rms_norm_fp8(zeros, None, fused.put(values), scale=one, fp8=fp8).data)[0].view(FORMATS[fp8])
    limit = float(ml_dtypes.finfo(FORMATS[fp8]).max)
    assert (data == np.clip(values.astype(np.float32), -limit, limit).astype(FORMATS[fp8])).all()


@pytest.mark.parametrize(("fp8", "block_size"), [("e4m3", None), ("e5m2", 64)])
def test_a_layer_norm_with_scales_that_are_powers_of_two_and_y_beside_it(backend, fp8, block_size):
    check_layer_norm_with_powers_of_two(backend, fp8, block_size)


def test_a_scale_that_is_a_power_of_two_already_stays(backend):
    largest = np.float32([448, np.nextafter(np.float32(448), 500), 7, 0, 1e-40, 3.4e38, np.nextafter(np.float32(7), 0)])
    bias = backend.put(np.repeat(largest[:, None], 8, axis=1))
    scales = rms_norm_fp8(backend.put(np.zeros((7, 8), np.float32)), None, bias, power_of_two=True).scale
    assert np.log2(backend.get(scales)[:, 0]).tolist() == [0, 1, -6, 0, -126, 120, -6]


def test_it_writes_into_given_arrays_and_restores_the_reference(backend):
    arrays = Case((5, 128), "add").arrays()
    x, residual = backend.put(arrays["x"]), backend.put(arrays["residual"])
    out, scale_out = backend.put(np.zeros((5, 128), np.uint8), "offset"), backend.put(np.zeros((5, 2), np.float32))
    found = rms_norm_fp8(x, residual=residual, block_size=64, out=out, scale_out=scale_out, residual_out=residual)
    assert found.data is out and found.scale is scale_out and found.total is residual
    exact = reference.rms_norm_fp8(arrays["x"], residual=arrays["residual"], block_size=64)
    assert_close(backend.get(out).view(FORMATS["e4m3"]), exact.data, ulps=0.7)
    assert_close(backend.get(scale_out), exact.scale, atol=exact.scale / 128)
    assert rms_norm_fp8(backend.put(np.zeros((0, 128), BF16))).scale.shape == (0, 1)
