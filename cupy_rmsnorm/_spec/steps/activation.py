"""silu(norm(x)), or relu(norm(x))."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from ..options import Options
from .base import Costs, FusedStep

if TYPE_CHECKING:
    from ..formula import Formula, Values


class ActivationAfter(FusedStep):
    costs = Costs(
        forward_registers=8,
        backward_registers=24,
        slows_forward=True,
        slows_backward=True,
        spills_in_backward=True,
        holds_gradient=True,
    )
    is_exclusive = True

    def brought_by(self, options: Options, names: Collection[str]) -> str | None:
        return "post_activation" if options.post_activation else None

    def rereads_norm(self, options: Options, names: Collection[str]) -> bool:
        return True

    def after_norm(self, formula: Formula[Values], norm: Values) -> Values:
        if formula.options.post_activation == "relu":
            return formula.where(_is_cut_off(norm), 0, norm)
        return formula.curve(norm, formula.options.post_activation)

    def after_norm_backward(self, formula: Formula[Values], dy: Values, xhat: Values) -> Values:
        if formula.options.post_activation == "relu":
            return formula.where(_is_cut_off(formula.affine(xhat)), 0, dy)
        return dy * formula.slope(formula.affine(xhat), formula.options.post_activation)


def _is_cut_off(norm: Any) -> object:
    """By ReLU, which passes a NaN on."""
    return norm <= 0
