"""A y that several layers read. Forward may write it in a second dtype, and backward adds up their gradients."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, ClassVar

from ..options import Options
from ..roles import Operand, Role
from .base import FusedStep

if TYPE_CHECKING:
    from ..checks import Checker
    from ..formula import Formula, Values

# With dy, these are enough for q, k and v and a LoRA beside each.
FURTHER_GRADIENTS = ("dy1", "dy2", "dy3", "dy4", "dy5")


class Sharing(FusedStep):
    operands: ClassVar = {
        "copy": Operand(Role.ELEMENTS, ("copy_dtype",), returned=lambda options, _: options.copy_dtype),
        **dict.fromkeys(FURTHER_GRADIENTS, Operand(Role.ELEMENTS)),
    }

    def brought_by(self, options: Options, names: Collection[str]) -> str | None:
        return "copy_dtype" if options.copy_dtype else next((name for name in self.operands if name in names), None)

    def check(self, call: Checker) -> None:
        if call.options.copy_dtype and call.options.fp8:
            call.refuse_together("copy_dtype", "fp8")
        for name in call.given.keys() & FURTHER_GRADIENTS:
            call.need_with(name, "dy")
            if "cos" in call.given:  # a rotation may read a column's partner from dy alone
                call.refuse_together(name, "cos")

    def results(self, formula: Formula[Values], y: Values) -> dict[str, Values]:
        return {"copy": formula.stored(y, formula.out_dtype)} if formula.options.copy_dtype else {}
