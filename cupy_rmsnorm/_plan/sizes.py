"""Integers that differ from call to call, as expressions of a call's sizes and strides.

The planner computes with them as with ints, once. `evaluator` then gives their values for each later call.
"""

import dataclasses
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias, TypeVar

Integer: TypeAlias = "int | Size"
# A position in the call's list of integers, or a function and its two arguments.
Term: TypeAlias = "int | tuple[Callable[[int, int], int], Integer, Integer]"
_I = TypeVar("_I", int, "int | Size")


@dataclasses.dataclass(frozen=True)
class Size:
    """`factor` times the product of `terms`. Equal sizes are equal in every call. They have no order."""

    factor: int
    terms: frozenset[Term]
    example: int = dataclasses.field(compare=False)  # its value in the call that is being planned

    @classmethod
    def at(cls, position: int, example: int) -> "Size":
        return cls(1, frozenset([position]), example)

    def __mul__(self, other: Integer) -> Integer:
        if not isinstance(other, Size):
            return Size(self.factor * other, self.terms, self.example * other) if other else 0
        if self.terms & other.terms:
            return derived(operator.mul, self, other)
        return Size(self.factor * other.factor, self.terms | other.terms, self.example * other.example)

    def __add__(self, other: Integer) -> Integer:
        return derived(operator.add, self, other) if other else self

    def __floordiv__(self, other: int) -> Integer:
        if self.factor % other:
            return derived(operator.floordiv, self, other)
        return Size(self.factor // other, self.terms, self.example // other)

    __rmul__, __radd__ = __mul__, __add__


def derived(function: Callable[[int, int], int], a: Integer, b: Integer) -> Integer:
    value = function(example(a), example(b))
    return Size(1, frozenset([(function, a, b)]), value) if isinstance(a, Size) or isinstance(b, Size) else value


def example(value: Integer) -> int:
    """For choices that affect only speed."""
    return value.example if isinstance(value, Size) else value


def is_multiple(value: Integer, of: int) -> bool:
    """In every call."""
    return (value.factor if isinstance(value, Size) else value) % of == 0


def ceil_div(a: _I, b: int) -> _I:
    return (a + (b - 1)) // b  # type: ignore[no-any-return]


def evaluator(values: Sequence[Integer], inputs: int) -> Callable[[Sequence[int]], tuple[int, ...]]:
    """A function from a call's `inputs` integers to those of `values`, of which there must be two or more."""
    rest: list[int] = []  # constants, and room for what each step gives
    steps = []
    places: dict[Hashable, int] = {}

    def added(key: Hashable, constant: int = 0) -> int:
        rest.append(constant)
        return places.setdefault(key, inputs + len(rest) - 1)

    def step(function: Callable[[int, int], int], a: int, b: int) -> int:
        if (key := (function, a, b)) not in places:
            steps.append((added(key), *key))
        return places[key]

    def place(value: Integer) -> int:
        if not isinstance(value, Size):
            return places[value] if value in places else added(value, value)
        at, *others = sorted(t if isinstance(t, int) else step(t[0], place(t[1]), place(t[2])) for t in value.terms)
        if value.factor != 1:
            others.append(place(value.factor))
        for other in others:
            at = step(operator.mul, at, other)
        return at

    pick = operator.itemgetter(*map(place, values))

    def evaluate(integers: Sequence[int]) -> tuple[int, ...]:
        table = [*integers, *rest]
        for at, function, a, b in steps:
            table[at] = function(table[a], table[b])
        return pick(table)  # type: ignore[no-any-return]

    return evaluate
