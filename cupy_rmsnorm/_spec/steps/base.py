"""What a fused step may state. A default does nothing."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from ..options import Options
from ..roles import Operand
from ..strides import Spec

if TYPE_CHECKING:
    from ..checks import Checker
    from ..formula import Formula, Values


class Costs(NamedTuple):
    """What the planner must know of a step. The registers are for its working values, beyond its operands'."""

    forward_registers: int = 0
    backward_registers: int = 0
    wide_backward_registers: int = 0  # more, where a thread holds over 16 elements
    slows_forward: bool = False  # it leaves too few rows in flight
    slows_backward: bool = False  # it is too much work for the widest tiles
    spills_in_backward: bool = False  # if the next row is prefetched into registers
    holds_gradient: bool = False  # backward keeps the norm's gradient, in float32, in dy's place


class FusedStep:
    operands: ClassVar[Mapping[str, Operand]] = {}
    rounded: ClassVar[tuple[str, ...]] = ()  # the values that it may round. The kernels get a format for each
    costs: ClassVar[Costs] = Costs()
    # The kernels take at most one such step, and with it the input cannot be recovered from y.
    is_exclusive: ClassVar[bool] = False

    def brought_by(self, options: Options, names: Collection[str]) -> str | None:
        """The operand or the option by which a call has this step, or None if it has not."""
        raise NotImplementedError

    def costs_in(self, names: Collection[str]) -> Costs:
        """In a call with these operands."""
        return self.costs

    def follows_norm(self, options: Options) -> bool:
        """Whether it goes on with the norm's unrounded result."""
        return self.is_exclusive

    def rereads_norm(self, options: Options, names: Collection[str]) -> bool:
        """Whether backward, with these operands and results, computes the norm's result again."""
        return False

    # ---- Checks. Each raises an error that names the argument.

    def check(self, call: Checker) -> None:
        """Of the combination of arguments. It is asked of every call, so it can refuse an operand that comes alone."""

    def check_input(self, call: Checker, name: str) -> None:
        """Of one of its own operands whose role does not settle its shape."""
        raise NotImplementedError

    def result(self, call: Checker, name: str) -> Spec:
        """One of its own results whose role does not settle its shape."""
        raise NotImplementedError

    # ---- Forward, in the terms of a `Formula`, which serves NumPy, torch and JAX alike.

    def roundings(self, options: Options, dtypes: Mapping[str, str], x: str, norm: str) -> dict[str, str]:
        """With `stepwise`, the format of each value in `rounded`. After the norm, its result comes last."""
        return {}

    def before_norm(self, formula: Formula[Values], values: Values) -> Values:
        return values

    def after_norm(self, formula: Formula[Values], norm: Values) -> Values:
        return norm

    def results(self, formula: Formula[Values], y: Values) -> dict[str, Values]:
        """Those that it adds, or replaces."""
        return {}

    # ---- Derivatives. JAX derives its own backward.

    def before_norm_backward(self, formula: Formula[Values], dvalues: Values) -> Values:
        return dvalues

    def after_norm_backward(self, formula: Formula[Values], dy: Values, xhat: Values) -> Values:
        return dy

    def before_norm_tangent(self, formula: Formula[Values], dvalues: Values, tangents: Mapping[str, Values]) -> Values:
        return dvalues

    def after_norm_tangent(
        self, formula: Formula[Values], dnorm: Values, xhat: Values, tangents: Mapping[str, Values]
    ) -> Values:
        return self.after_norm_backward(formula, dnorm, xhat)

    def gradient(self, formula: Formula[Values], name: str, dvalues: Values, xhat: Values | None) -> Values:
        """A term for each element of x, of one of its own gradients. There is no xhat if y has no gradient."""
        raise NotImplementedError
