"""The norm with E8M0 scales, against the rule written out value by value."""

import numpy as np
import pytest

from cupy_rmsnorm import reference, rms_norm_fp8

from ..support.fp8 import FORMATS, check_quantised
from ..support.mxfp8 import CASES, check, edges, quantised
from ..support.oracle import BF16, Case


@pytest.mark.parametrize(("case", "scale_format", "fp8", "size"), CASES, ids=str)
def test_the_bytes(backend, case, scale_format, fp8, size):
    check(backend, case, scale_format, fp8, size)


def test_one_prepared_call_serves_any_number_of_rows(backend):
    for shape in (2, 3), (5, 40), (2, 129), (3, 2):
        check(backend, Case((*shape, 160)), "e8m0_tiled")
    assert rms_norm_fp8(backend.put(np.zeros((0, 64), BF16)), block_size=32, scale_format="e8m0_tiled").scale.size == 0


def test_the_ends_of_the_range(backend):
    y = edges()
    found = rms_norm_fp8(backend.put(np.zeros_like(y)), None, backend.put(y), block_size=32, scale_format="e8m0")
    assert backend.get(found.scale)[:, 0].tolist() == [127, 128, 121, 0, 0, 0, 1, 247, 254, 255]
    np.testing.assert_array_equal(backend.get(found.data).view(FORMATS["e4m3"]).astype(np.float64), quantised(y)[0])


def test_a_block_of_tiny_values_keeps_them(backend):
    y = 1e-36 * np.linspace(1, 0.1, 32, dtype=np.float32)[None]
    found = rms_norm_fp8(backend.put(np.zeros_like(y)), None, backend.put(y), block_size=32, scale_format="e8m0")
    assert backend.get(found.scale).tolist() == [[0]]
    np.testing.assert_allclose(backend.get(found.data).view(FORMATS["e4m3"]).astype(float) * 2.0**-127, y, rtol=1 / 16)


def test_blocks_of_32_with_float32_scales_and_the_reference(backend):
    check_quantised(backend, Case((9, 160)), block_size=32)
    x = Case((9, 160)).arrays()["x"]
    found = rms_norm_fp8(backend.put(x), block_size=32, scale_format="e8m0").scale
    assert (backend.get(found) == reference.rms_norm_fp8(x, block_size=32, scale_format="e8m0").scale).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale_format": "e8m0"}, "needs a block_size"),
        ({"scale_format": "e8m0_tiled", "block_size": 32, "axis": 0}, "needs the last axis"),
        ({"scale_format": "ue8m0", "block_size": 32}, "scale_format is 'ue8m0'"),
        ({"scale_format": "e8m0", "block_size": 32, "scale_out": np.zeros((64, 2), np.float32)}, "must be uint8"),
        ({"scale_format": "e8m0_tiled", "block_size": 32, "scale_out": np.zeros(128, np.uint8)}, r"needs \(512,\)"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rms_norm_fp8(np.ones((64, 64), np.float32), **options)
