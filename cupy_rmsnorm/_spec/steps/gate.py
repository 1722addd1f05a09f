"""norm(x) · act(gate), or with `gate_first` norm(x · act(gate))."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, ClassVar

from ..dtypes import promoted
from ..options import Options
from ..roles import Operand, Role, always
from .base import Costs, FusedStep

if TYPE_CHECKING:
    from ..formula import Formula, Values


class Gate(FusedStep):
    operands: ClassVar = {
        "gate": Operand(Role.ELEMENTS, saved=always),
        "dgate": Operand(Role.ELEMENTS, ("gate",), gradient_of="gate"),
    }
    rounded = ("curve", "gated")  # act(gate), and its product with x or with the norm
    costs = Costs(forward_registers=8, backward_registers=24, slows_backward=True, spills_in_backward=True)
    is_exclusive = True

    def brought_by(self, options: Options, names: Collection[str]) -> str | None:
        return "gate" if "gate" in names else None

    def follows_norm(self, options: Options) -> bool:
        return not options.gate_first

    def rereads_norm(self, options: Options, names: Collection[str]) -> bool:
        return not options.gate_first

    def roundings(self, options: Options, dtypes: Mapping[str, str], x: str, norm: str) -> dict[str, str]:
        return {"curve": dtypes["gate"], "gated": promoted(x if options.gate_first else norm, dtypes["gate"])}

    def before_norm(self, formula: Formula[Values], values: Values) -> Values:
        return formula.rounded(values * _factor(formula), "gated") if formula.options.gate_first else values

    def after_norm(self, formula: Formula[Values], norm: Values) -> Values:
        return norm if formula.options.gate_first else formula.rounded(norm * _factor(formula), "gated")

    def before_norm_backward(self, formula: Formula[Values], dvalues: Values) -> Values:
        return dvalues * _factor(formula) if formula.options.gate_first else dvalues

    def after_norm_backward(self, formula: Formula[Values], dy: Values, xhat: Values) -> Values:
        return dy if formula.options.gate_first else dy * _factor(formula)

    def before_norm_tangent(self, formula: Formula[Values], dvalues: Values, tangents: Mapping[str, Values]) -> Values:
        if not formula.options.gate_first:
            return dvalues
        return dvalues * _factor(formula) + formula.operand("x") * _slope(formula) * tangents["gate"]

    def after_norm_tangent(
        self, formula: Formula[Values], dnorm: Values, xhat: Values, tangents: Mapping[str, Values]
    ) -> Values:
        if formula.options.gate_first:
            return dnorm
        return dnorm * _factor(formula) + formula.affine(xhat) * _slope(formula) * tangents["gate"]

    def gradient(self, formula: Formula[Values], name: str, dvalues: Values, xhat: Values | None) -> Values:
        if formula.options.gate_first or xhat is None:
            return dvalues * formula.operand("x") * _slope(formula)
        return formula.dy() * formula.affine(xhat) * _slope(formula)


def _factor(formula: Formula[Values]) -> Values:
    return formula.rounded(formula.curve(formula.operand("gate"), formula.options.activation), "curve")


def _slope(formula: Formula[Values]) -> Values:
    return formula.slope(formula.operand("gate"), formula.options.activation)
