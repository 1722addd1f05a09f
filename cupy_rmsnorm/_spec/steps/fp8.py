"""y in FP8, by a scale that is given, or by one for each row or each block of it. It has no gradient."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, ClassVar

from ..dtypes import FP8_LARGEST
from ..options import Options
from ..roles import Operand, Role
from ..strides import Spec, dense
from .base import FusedStep

if TYPE_CHECKING:
    from ..checks import Checker
    from ..formula import Formula, Values

_SMALLEST_NORMAL = 2.0**-126  # of float32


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
        """The scales of blocks have the rows innermost, as the GEMMs read them."""
        shape = [1 if axis in call.axes else size for axis, size in enumerate(call.shape)]
        if not (block_size := call.options.block_size):
            return dense(shape, "float32")
        shape[call.axes[0]] = call.cols // block_size
        return dense(shape, "float32", sorted(range(len(shape)), key=lambda axis: axis not in call.axes))

    def results(self, formula: Formula[Values], y: Values) -> dict[str, Values]:
        options, axes, limit = formula.options, formula.axes, FP8_LARGEST[formula.options.fp8_dtype or ""]
        # An infinity would saturate, so it becomes NaN. A finite y that overflows its dtype still saturates.
        blocks = formula.for_fp8(formula.stored(y, formula.out_dtype)) + formula.for_fp8(y * 0)
        if size := options.block_size:
            axis = axes[0] % len(y.shape)
            blocks = blocks.reshape((*y.shape[:axis], y.shape[axis] // size, size, *y.shape[axis + 1 :]))
            axes = (axis + 1,)
        largest = formula.largest(blocks, axes)
        if "scale" in formula:
            scale = formula.operand("scale", "float32").reshape(())
        else:
            scale = formula.power_of_two_above(largest, limit) if options.power_of_two else largest / limit
            scale = formula.clip(formula.converted(scale, "float32"), _SMALLEST_NORMAL)
            scale = formula.where(formula.is_zero(largest), 1, scale)
        data = formula.clip(formula.divided(blocks, scale), -limit, limit).reshape(y.shape)
        scales = scale.reshape((*scale.shape[: axes[0]], *scale.shape[axes[0] + 1 :])) if size else scale
        return {"y": data, "normalized": y, "scale_out": scales, "amax": largest}
