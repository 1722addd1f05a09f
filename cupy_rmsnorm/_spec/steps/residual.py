"""total = residual + x_scale · x, and then the norm of the total. Backward is given the total as its x."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, ClassVar

from ..dtypes import promoted
from ..options import Options
from ..roles import Operand, Role, always
from .base import FusedStep

if TYPE_CHECKING:
    from ..checks import Checker
    from ..formula import Formula, Values


class Residual(FusedStep):
    operands: ClassVar = {
        "residual": Operand(Role.ELEMENTS),
        "total": Operand(
            Role.ELEMENTS,
            ("residual_dtype", "residual"),
            returned=lambda _, names: "residual" in names,
            argument="residual_out",
        ),
        "x_scale": Operand(Role.PARAMETER, saved=always),
        # Backward's name for the x that was added to the residual.
        "branch": Operand(
            Role.ELEMENTS,
            saved=lambda _, names: "x_scale" in names,
            read=lambda _, names: "dx_scale" in names,
            saved_from="x",
        ),
        "dtotal": Operand(Role.ELEMENTS),
        "dresidual": Operand(Role.ELEMENTS, ("dresidual_dtype", "x"), gradient_of="residual"),
        "dx_scale": Operand(Role.PARAMETER, ("x_scale",), gradient_of="x_scale"),
    }
    rounded = ("branch",)  # x · x_scale

    def brought_by(self, options: Options, names: Collection[str]) -> str | None:
        return next((name for name in self.operands if name in names), None)

    def check(self, call: Checker) -> None:
        if "rstd" not in call.given:  # backward has no residual
            call.need_with("total", "residual")
            call.need_with("x_scale", "residual")
        if "x_scale" in call.given:
            call.refuse_memory_efficient("x_scale")

    def roundings(self, options: Options, dtypes: Mapping[str, str], x: str, norm: str) -> dict[str, str]:
        return {"branch": promoted(x, dtypes["x_scale"])} if "x_scale" in dtypes else {}

    def before_norm(self, formula: Formula[Values], values: Values) -> Values:
        if "residual" not in formula:
            return values
        return formula.converted(self.results(formula, values)["total"], formula.accumulator)

    def results(self, formula: Formula[Values], y: Values) -> dict[str, Values]:
        """The total is rounded before it is normalised, so it has the bits of a separate add."""
        if "residual" not in formula:
            return {}
        if "total" not in formula.known:
            wide = formula.widest("x", "residual", "x_scale")
            branch = formula.operand("x", wide)
            if "x_scale" in formula:
                branch = formula.rounded(formula.converted(branch * formula.operand("x_scale", wide), wide), "branch")
            total = formula.converted(branch + formula.operand("residual", wide), wide)
            formula.known["total"] = formula.stored(total, formula.normalised_dtype)
        return {"total": formula.known["total"]}

    def before_norm_backward(self, formula: Formula[Values], dvalues: Values) -> Values:
        return dvalues * formula.operand("x_scale") if "x_scale" in formula else dvalues

    def before_norm_tangent(self, formula: Formula[Values], dvalues: Values, tangents: Mapping[str, Values]) -> Values:
        if "x_scale" in formula:
            dvalues = dvalues * formula.operand("x_scale") + formula.operand("branch") * tangents["x_scale"]
        return dvalues + tangents["residual"] if "residual" in tangents else dvalues

    def gradient(self, formula: Formula[Values], name: str, dvalues: Values, xhat: Values | None) -> Values:
        return dvalues if name == "dresidual" else dvalues * formula.operand("branch")
