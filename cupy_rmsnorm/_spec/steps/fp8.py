"""y in FP8, by a scale that is given, or by one for each row or each block of it. It has no gradient."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from ..dtypes import FP8_LARGEST
from ..options import Options
from ..roles import Operand, Role
from ..strides import Spec, dense
from .base import FusedStep

if TYPE_CHECKING:
    from ..checks import Checker
    from ..formula import Formula, Values

_SMALLEST_NORMAL = 2.0**-126  # of float32
_E8M0_BIAS, _E8M0_LARGEST, _E8M0_NAN = 127, 254, 255


def tile_counts(rows: Any, blocks: int) -> tuple[Any, int]:
    """Down and across. In the GEMM's layout, a tile has the scales of 128 rows and 4 blocks."""
    return (rows + 127) // 128, (blocks + 3) // 4


def size_in_tiles(rows: Any, blocks: int) -> Any:
    """The bytes of scales in the GEMM's layout."""
    down, across = tile_counts(rows, blocks)
    return down * (across * 512)


def shape_in_tiles(x_shape: Sequence[Any], block_size: int | None) -> tuple[Any]:
    """That of x's scales in the GEMM's layout. The sizes of x's rows may be symbolic."""
    *rows, cols = x_shape
    return (size_in_tiles(math.prod(rows), cols // (block_size or 1)),)


class Quantization(FusedStep):
    operands: ClassVar = {
        "scale": Operand(Role.SCALAR),
        # The unquantised y.
        "normalized": Operand(
            Role.ELEMENTS,
            ("out_dtype", "x"),
            returned=lambda _, names: "normalized" in names,
            argument="normalized_out",
        ),
        "scale_out": Operand(Role.SCALES, returned=lambda options, names: options.fp8 and "scale" not in names),
        "amax": Operand(Role.SCALES),  # beside a given scale, each row's largest finite magnitude
    }

    def brought_by(self, options: Options, names: Collection[str]) -> str | None:
        return "fp8" if options.fp8 else None

    def check(self, call: Checker) -> None:
        block_size = call.options.block_size
        if "scale" in call.given:
            if call.options.power_of_two:
                raise ValueError("power_of_two is True, but scale is given, and then no scales are computed")
            if block_size:
                raise ValueError(f"block_size is {block_size}, but scale is given; pass only one of them")
            if "scale_out" in call.given:
                raise ValueError("scale_out is given, but so is scale, and then no scales are computed")
        if (scale_format := call.options.scale_format) != "float32" and not block_size:
            raise ValueError(f"scale_format is {scale_format!r}, which needs a block_size; MXFP8's is 32")
        if call.options.tiles_scales and call.axes != (len(call.shape) - 1,):
            raise ValueError(
                f"scale_format is {scale_format!r}, which needs the last axis; the norm is over {call.axes}"
            )
        if block_size and (len(call.axes) != 1 or call.cols % block_size):
            raise ValueError(
                f"block_size is {block_size}; it must divide a single reduced axis, and {call.label('x')} of shape "
                f"{call.shape} is normalised over axes {call.axes}"
            )

    def check_input(self, call: Checker, name: str) -> None:
        call.need_dtype(name, ["float32"])
        if any(size != 1 for size in call.given[name].shape):
            raise ValueError(f"scale has shape {call.given[name].shape}; it must have one element")

    def result(self, call: Checker, name: str) -> Spec:
        """Float32 scales of blocks have the rows innermost, as the GEMMs read them."""
        shape = [1 if axis in call.axes else size for axis, size in enumerate(call.shape)]
        if not (block_size := call.options.block_size):
            return dense(shape, "float32")
        if call.options.tiles_scales:
            return dense(shape_in_tiles(call.shape, block_size), "uint8")
        shape[call.axes[0]] = call.cols // block_size
        if call.options.scale_format == "e8m0":
            return dense(shape, "uint8")
        return dense(shape, "float32", sorted(range(len(shape)), key=lambda axis: axis not in call.axes))

    def results(self, formula: Formula[Values], y: Values) -> dict[str, Values]:
        options, axes, limit = formula.options, formula.axes, FP8_LARGEST[formula.options.fp8_dtype or ""]
        blocks = formula.for_fp8(formula.stored(y, formula.out_dtype))
        if options.scale_format == "float32":
            # An infinity would saturate, so it becomes NaN. A finite y that overflows its dtype still saturates.
            blocks = blocks + formula.for_fp8(y * 0)
        if size := options.block_size:
            axis = axes[0] % len(y.shape)
            blocks = blocks.reshape((*y.shape[:axis], y.shape[axis] // size, size, *y.shape[axis + 1 :]))
            axes = (axis + 1,)
        if options.scale_format == "float32":
            largest = formula.largest(blocks, axes)
            scale = _float_scale(formula, largest, limit)
            data = formula.divided(blocks, scale)
        else:
            blocks = formula.converted(blocks, "float32")
            largest = formula.largest(blocks, axes, counts_all=True)
            data, scale = _by_e8m0(formula, blocks, largest, limit)
        scales = scale.reshape((*scale.shape[: axes[0]], *scale.shape[axes[0] + 1 :])) if size else scale
        return {
            "y": formula.clip(data, -limit, limit).reshape(y.shape),
            "normalized": y,
            "scale_out": _in_tiles(formula, scales) if options.tiles_scales else scales,
            "amax": largest,
        }


def _float_scale(formula: Formula[Values], largest: Values, limit: float) -> Values:
    if "scale" in formula:
        return formula.operand("scale", "float32").reshape(())
    is_rounded = formula.options.power_of_two
    scale = formula.power_of_two(formula.exponent_above(largest, limit)) if is_rounded else largest / limit
    scale = formula.clip(formula.converted(scale, "float32"), _SMALLEST_NORMAL)
    return formula.where(formula.is_zero(largest), 1, scale)


def _by_e8m0(formula: Formula[Values], blocks: Values, largest: Values, limit: float) -> tuple[Values, Values]:
    """The scaled values and the scales' bytes. See kernels_cu/device/e8m0.cuh."""
    is_nan, is_infinite = largest != largest, operator.eq(largest, math.inf)
    byte = formula.clip(formula.exponent_above(largest, limit) + _E8M0_BIAS, 0)
    byte = formula.where(formula.is_zero(largest), 0, formula.where(is_infinite, _E8M0_LARGEST, byte))
    # The largest scale's inverse is no normal number of float32, so it is applied as twice that, and a half.
    inverse = formula.power_of_two(-formula.clip(byte, 0, _E8M0_LARGEST - 1) + _E8M0_BIAS)
    halving = formula.where(operator.eq(byte, _E8M0_LARGEST), 0.5, formula.ones_like(inverse))
    return blocks * formula.where(is_nan, math.nan, inverse) * halving, formula.where(is_nan, _E8M0_NAN, byte)


def _in_tiles(formula: Formula[Values], scales: Values) -> Values:
    rows, blocks = math.prod(scales.shape[:-1]), scales.shape[-1]
    down, across = tile_counts(rows, blocks)
    padded = formula.padded(scales.reshape((rows, blocks)), 128 * down - rows, 4 * across - blocks)
    return padded.reshape((down, 4, 32, across, 4)).swapaxes(1, 3).reshape((size_in_tiles(rows, blocks),))
