"""The rule for E8M0 scales, written out value by value, and the cases that are checked against it."""

import math

import ml_dtypes
import numpy as np

import cupy_rmsnorm
from cupy_rmsnorm import rms_norm_fp8

from .fp8 import FORMATS
from .oracle import Case, same_bits


def quantised(y, fp8="e4m3", size=32):
    """The values as float64, and the scales' bytes."""
    limit, blocks = float(ml_dtypes.finfo(FORMATS[fp8]).max), y.astype(np.float32).astype(np.float64).reshape(-1, size)
    data, scales = [], []
    for block in blocks:
        largest = np.abs(block).max()
        if math.isfinite(largest):
            byte = next(byte for byte in range(255) if largest <= limit * 2.0 ** (byte - 127))
        else:
            byte = 255 if math.isnan(largest) else 254
        scales.append(byte)
        data.append(block * (math.nan if byte == 255 else 2.0 ** (127 - byte)))
    data = np.clip(data, -limit, limit).astype(FORMATS[fp8]).astype(np.float64).reshape(y.shape)
    return data, np.uint8(scales).reshape(*y.shape[:-1], y.shape[-1] // size)


def in_tiles(scales):
    scales = scales.reshape(-1, scales.shape[-1])
    rows, cols = -(-len(scales) // 128) * 128, -(-scales.shape[1] // 4) * 4
    tiles = np.zeros(rows * cols, np.uint8)
    for (r, c), byte in np.ndenumerate(scales):
        tiles[(r // 128 * cols // 4 + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4] = byte
    return tiles


def check(backend, case, scale_format, fp8="e4m3", size=32):
    arrays = case.arrays()
    x, weight = (backend.put(arrays[name], case.layouts.get("all", "dense")) for name in ("x", "weight"))
    data, scales = quantised(backend.get(cupy_rmsnorm.rms_norm(x, weight)), fp8, size)
    scales = in_tiles(scales) if scale_format == "e8m0_tiled" else scales
    # The padding must be written, too.
    for scale_out in (None, backend.put(np.full_like(scales, 77))):
        found = rms_norm_fp8(x, weight, block_size=size, scale_format=scale_format, fp8=fp8, scale_out=scale_out)
        assert same_bits(backend.get(found.scale), scales) and (scale_out is None or found.scale is scale_out)
        assert (backend.get(found.data).view(FORMATS[fp8]).astype(np.float64) == data).all()


CASES = [
    (Case((3, 7, 160)), "e8m0", "e4m3", 32),
    *((Case((rows, 160)), "e8m0_tiled", "e4m3", 32) for rows in (1, 50, 128, 131)),
    (Case((3, 5, 256), dtype="float16", layouts={"all": "transposed"}), "e8m0_tiled", "e5m2", 32),
    (Case((9, 256), dtype="float32", layouts={"all": "offset"}), "e8m0", "e5m2", 128),
    (Case((2, 4128), dtype="float64"), "e8m0_tiled", "e4m3", 32),
]


def edges():
    """A block for each: on a power of two and just above, zeros, the least and largest numbers, and none."""
    above = np.nextafter(np.float32(448), np.float32(500))
    largest = [448, above, 7, 0, 1e-40, 448 * 2.0**-127, above * 2.0**-127, 3.4e38, -np.inf, np.nan]
    y = np.float32(largest)[:, None] * np.linspace(1, 0.01, 32, dtype=np.float32)
    y[-2:, 1:] = 3
    return y
