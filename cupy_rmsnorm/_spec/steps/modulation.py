"""norm(x) · (1 + gain) + shift. Users call the gain `scale`, which among the operands is FP8's name."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, ClassVar

from ..dtypes import promoted
from ..options import Options
from ..roles import Operand, Role, always, never
from .base import Costs, FusedStep

if TYPE_CHECKING:
    from ..formula import Formula, Values


class Modulation(FusedStep):
    operands: ClassVar = {
        "gain": Operand(Role.PARAMETER, saved=always, argument="scale"),
        "shift": Operand(Role.PARAMETER, saved=always, read=never),
        "dgain": Operand(Role.PARAMETER, ("gain",), gradient_of="gain", argument="dscale"),
        "dshift": Operand(Role.PARAMETER, ("shift",), gradient_of="shift"),
    }
    rounded = ("factor", "gained", "shifted")  # 1 + gain, the norm times that, and that plus the shift
    costs = Costs(wide_backward_registers=16, slows_forward=True)
    is_exclusive = True

    def brought_by(self, options: Options, names: Collection[str]) -> str | None:
        return next((name for name in ("gain", "shift") if name in names), None)

    def costs_in(self, names: Collection[str]) -> Costs:
        return self.costs if "gain" in names else self.costs._replace(wide_backward_registers=0)

    def rereads_norm(self, options: Options, names: Collection[str]) -> bool:
        return "dgain" in names

    def roundings(self, options: Options, dtypes: Mapping[str, str], x: str, norm: str) -> dict[str, str]:
        formats = {}
        if "gain" in dtypes:
            formats = {"factor": dtypes["gain"], "gained": promoted(norm, dtypes["gain"])}
        if "shift" in dtypes:
            formats["shifted"] = promoted(formats.get("gained", norm), dtypes["shift"])
        return formats

    def after_norm(self, formula: Formula[Values], norm: Values) -> Values:
        gained = formula.rounded(norm * _factor(formula), "gained") if "gain" in formula else norm
        return formula.rounded(gained + formula.operand("shift"), "shifted") if "shift" in formula else gained

    def after_norm_backward(self, formula: Formula[Values], dy: Values, xhat: Values) -> Values:
        return dy * _factor(formula) if "gain" in formula else dy

    def after_norm_tangent(
        self, formula: Formula[Values], dnorm: Values, xhat: Values, tangents: Mapping[str, Values]
    ) -> Values:
        dy = self.after_norm_backward(formula, dnorm, xhat)
        dy = dy + tangents["shift"] if "shift" in tangents else dy
        return dy + formula.affine(xhat) * tangents["gain"] if "gain" in formula else dy

    def gradient(self, formula: Formula[Values], name: str, dvalues: Values, xhat: Values | None) -> Values:
        dy = formula.dy()
        return dy if name == "dshift" or xhat is None else dy * formula.affine(xhat)


def _factor(formula: Formula[Values]) -> Values:
    return formula.rounded(1 + formula.operand("gain"), "factor")
