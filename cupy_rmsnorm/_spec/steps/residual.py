"""total = residual + x_scale · x, or residual + x + x1, and then the norm of the total.

Backward is given the total as its x.
"""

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


def has_total(options: Options, names: Collection[str]) -> bool:
    """Whether a call with these inputs works out a total. A backward, which is given rstd, never does."""
    return "residual" in names or (options.starts_stream and "rstd" not in names)


class Residual(FusedStep):
    operands: ClassVar = {
        "residual": Operand(Role.ELEMENTS),
        "total": Operand(
            Role.ELEMENTS, ("residual_dtype", "residual", "x"), returned=has_total, argument="residual_out"
        ),
        "x1": Operand(Role.ELEMENTS),  # a parallel block's second branch. Its gradient is x's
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
        otherwise = "starts_stream" if options.starts_stream else None
        return next((name for name in self.operands if name in names), otherwise)

    def check(self, call: Checker) -> None:
        if "rstd" not in call.given and not call.options.starts_stream:  # backward has no residual
            call.need_with("total", "residual")
            call.need_with("x_scale", "residual")
        if has_total(call.options, call.given) and call.options.gate_first:
            call.refuse_together("residual", "gate_first")
        if "x_scale" in call.given:
            call.refuse_memory_efficient("x_scale")
        if "x1" in call.given:
            call.need_with("x1", "residual")
            if "x_scale" in call.given:
                call.refuse_together("x1", "x_scale")

    def roundings(self, options: Options, dtypes: Mapping[str, str], x: str, norm: str) -> dict[str, str]:
        return {"branch": promoted(x, dtypes["x_scale"])} if "x_scale" in dtypes else {}

    def before_norm(self, formula: Formula[Values], values: Values) -> Values:
        """By default the total is rounded before it is normalised, so it has the bits of a separate add."""
        if not has_total(formula.options, formula.dtypes):
            return values
        total = _sum(formula) if formula.options.keeps_total_wide else self.results(formula, values)["total"]
        return formula.converted(total, formula.accumulator)

    def results(self, formula: Formula[Values], y: Values) -> dict[str, Values]:
        if not has_total(formula.options, formula.dtypes):
            return {}
        if "total" not in formula.known:
            formula.known["total"] = formula.stored(_sum(formula), formula.normalised_dtype)
        return {"total": formula.known["total"]}

    def before_norm_backward(self, formula: Formula[Values], dvalues: Values) -> Values:
        return dvalues * formula.operand("x_scale") if "x_scale" in formula else dvalues

    def before_norm_tangent(self, formula: Formula[Values], dvalues: Values, tangents: Mapping[str, Values]) -> Values:
        if "x_scale" in formula:
            dvalues = dvalues * formula.operand("x_scale") + formula.operand("branch") * tangents["x_scale"]
        return sum((tangents[name] for name in ("x1", "residual") if name in tangents), start=dvalues)

    def gradient(self, formula: Formula[Values], name: str, dvalues: Values, xhat: Values | None) -> Values:
        return dvalues if name == "dresidual" else dvalues * formula.operand("branch")


def _sum(formula: Formula[Values]) -> Values:
    """The total, before it is rounded to its own dtype."""
    if "sum" not in formula.known:
        wide = formula.widest("x", "x1", "residual", "x_scale")
        branch = formula.operand("x", wide)
        if "x_scale" in formula:
            branch = formula.rounded(formula.converted(branch * formula.operand("x_scale", wide), wide), "branch")
        if "x1" in formula:
            branch = formula.converted(branch + formula.operand("x1", wide), wide)
        # Adding -0.0 changes no value, and gives an array that is not x itself.
        residual = formula.operand("residual", wide) if "residual" in formula else -0.0
        formula.known["sum"] = formula.converted(branch + residual, wide)
    return formula.known["sum"]
