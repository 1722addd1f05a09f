"""The rotary embedding: each pair (a, b) along x's last axis becomes (a, b) · cos + (-b, a) · sin.

It follows the norm, or with `rotate_first` precedes it.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, ClassVar

from ..dtypes import FLOATS, ITEMSIZE, promoted
from ..options import Options
from ..roles import Operand, Role, always
from ..strides import is_one
from .base import Costs, FusedStep
from .residual import has_total

if TYPE_CHECKING:
    from ..checks import Checker
    from ..formula import Formula, Values


class Rotation(FusedStep):
    operands: ClassVar = {"cos": Operand(Role.TABLE, saved=always), "sin": Operand(Role.TABLE, saved=always)}
    rounded = ("cos", "sin", "rotated")  # the two products, and their sum
    costs = Costs(forward_registers=8, slows_forward=True, slows_backward=True, holds_gradient=True)
    is_exclusive = True

    def brought_by(self, options: Options, names: Collection[str]) -> str | None:
        return "cos" if "cos" in names else None

    def follows_norm(self, options: Options) -> bool:
        return not options.rotate_first

    def check(self, call: Checker) -> None:
        call.need_with("cos", "sin")
        call.need_with("sin", "cos")
        if "cos" in call.given and has_total(call.options, call.given):
            call.refuse_together("cos", "residual")
        if call.options.skips_norm and "cos" in call.given and "y" in call.given:
            raise ValueError("skips_norm is True; a rotation alone writes only into a new array")

    def check_input(self, call: Checker, name: str) -> None:
        call.need_dtype(name, FLOATS)
        shape, x = call.given[name].shape, f"{call.label('x')} of shape {call.shape}"
        if len(call.shape) - 1 not in call.axes:
            raise ValueError(f"{x} is normalised over axes {call.axes}; to rotate the last axis, it must be among them")
        pairs = zip(shape[-2::-1], call.shape[-2::-1], strict=False)
        if not 0 < len(shape) <= len(call.shape) or not all(is_one(n) or n == size for n, size in pairs):
            raise ValueError(f"{name} has shape {shape}; but for its last axis, it must broadcast against {x}")
        width, rotary_dim, most = shape[-1], call.options.rotary_dim, call.shape[-1]
        if rotary_dim is None and (width % 2 or not 0 < width <= most):
            raise ValueError(
                f"{name} has shape {shape}, so rotary_dim is {width}; for {x} it must be even and from 2 to {most}"
            )
        if rotary_dim and rotary_dim > most:
            raise ValueError(f"rotary_dim is {rotary_dim}; for {x} it must be at most {most}")
        if rotary_dim and width != rotary_dim and 2 * width != rotary_dim:
            raise ValueError(f"{name} has shape {shape}; its width must be rotary_dim, {rotary_dim}, or half of it")
        if name == "sin" and (width,) != call.given["cos"].shape[-1:]:
            raise ValueError(f"sin has shape {shape} and cos {call.given['cos'].shape}; their widths must agree")

    def roundings(self, options: Options, dtypes: Mapping[str, str], x: str, norm: str) -> dict[str, str]:
        turned = x if options.rotate_first else norm
        cos, sin = promoted(turned, dtypes["cos"]), promoted(turned, dtypes["sin"])
        rotated = promoted(cos, sin)
        if options.rotate_first and ITEMSIZE[norm] < ITEMSIZE[rotated]:  # it is cast back before it is normalised
            rotated = norm
        return {"cos": cos, "sin": sin, "rotated": rotated}

    def before_norm(self, formula: Formula[Values], values: Values) -> Values:
        return _rotated(formula, values) if formula.options.rotate_first else values

    def after_norm(self, formula: Formula[Values], norm: Values) -> Values:
        return norm if formula.options.rotate_first else _rotated(formula, norm)

    def before_norm_backward(self, formula: Formula[Values], dvalues: Values) -> Values:
        return _rotated_back(formula, dvalues) if formula.options.rotate_first else dvalues

    def after_norm_backward(self, formula: Formula[Values], dy: Values, xhat: Values) -> Values:
        return dy if formula.options.rotate_first else _rotated_back(formula, dy)

    def before_norm_tangent(self, formula: Formula[Values], dvalues: Values, tangents: Mapping[str, Values]) -> Values:
        is_zero = not dvalues.shape  # where x has no tangent, it is a single zero
        return _rotated_tangent(formula, dvalues) if formula.options.rotate_first and not is_zero else dvalues

    def after_norm_tangent(
        self, formula: Formula[Values], dnorm: Values, xhat: Values, tangents: Mapping[str, Values]
    ) -> Values:
        return dnorm if formula.options.rotate_first else _rotated_tangent(formula, dnorm)


def _rotated(formula: Formula[Values], values: Values) -> Values:
    own, passed, cos, sin = _split(formula, values)
    turned = formula.rounded(own * cos, "cos") + formula.rounded(_quarter_turn(formula, own) * sin, "sin")
    return _joined(formula, formula.rounded(turned, "rotated"), own, passed)


def _rotated_back(formula: Formula[Values], gradient: Values) -> Values:
    own, passed, cos, sin = _split(formula, gradient)
    return _joined(formula, own * cos - _quarter_turn(formula, own * sin), own, passed)


def _rotated_tangent(formula: Formula[Values], tangent: Values) -> Values:
    own, passed, cos, sin = _split(formula, tangent)
    return _joined(formula, own * cos + _quarter_turn(formula, own) * sin, own, passed)


def _joined(formula: Formula[Values], turned: Values, own: Values, passed: Values) -> Values:
    if formula.options.skips_tokens:
        turned = formula.where(operator.eq(formula.operand("sin")[..., :1], math.inf), own, turned)
    return formula.concatenate([turned, passed])


def _split(formula: Formula[Values], values: Values) -> tuple[Values, Values, Values, Values]:
    """The columns that rotate, those that pass, and the tables with an entry for each of the first."""
    cos, sin = formula.operand("cos"), formula.operand("sin")
    if formula.options.skips_tokens:  # the infinity must not reach a gradient
        sin = formula.where(operator.eq(sin, math.inf), 0, sin)
    cols = formula.options.rotary_dim or cos.shape[-1]
    if cos.shape[-1] != cols:
        cos, sin = _paired(formula, cos, cos), _paired(formula, sin, sin)
    own = values if cols == values.shape[-1] else values[..., :cols]  # torch cannot batch a gradient's whole slice
    return own, values[..., cols:], cos, sin


def _paired(formula: Formula[Values], first: Values, second: Values) -> Values:
    pairs = formula.stack([first, second], -1 if formula.options.interleaved else -2)
    return pairs.reshape((*first.shape[:-1], 2 * first.shape[-1]))


def _quarter_turn(formula: Formula[Values], values: Values) -> Values:
    """(a, b) becomes (-b, a)."""
    half = values.shape[-1] // 2
    if formula.options.interleaved:
        return _paired(formula, -values[..., 1::2], values[..., ::2])
    return _paired(formula, -values[..., half:], values[..., :half])
