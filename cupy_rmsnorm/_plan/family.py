"""The calls that differ from an example only in how many rows they have, and in the gaps between the rows.

A call's *geometry* is one flat list: each given operand's shape, then its strides. A family knows which of those
integers are free, and how every other size and stride follows from them.
"""

import dataclasses
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from .._spec.operands import OPERANDS, Role
from .._spec.problem import Problem
from .._spec.steps.fp8 import shape_in_tiles
from .._spec.strides import Spec, dense
from .sizes import Integer, Size, derived, example

# A free stride keeps its common divisor with this, in elements, since that decides how rows are aligned.
_ALIGNED_ELEMENTS = 16


class _Irregular(Exception):
    """An operand runs backwards or overlaps itself."""


class Family:
    """`units` has, for each given operand, the geometry's stride for a step of one element."""

    def __init__(self, problem: Problem, units: Sequence[int]) -> None:
        self.example, self._units = problem, units
        self.inputs = 2 * sum(len(spec.shape) for _, spec in problem.operands[: problem.given])
        try:
            self._generalise(varies=0 not in problem["x"].shape)
        except _Irregular:
            self._generalise(varies=False)

    def _generalise(self, varies: bool) -> None:
        problem = self.example
        ends = itertools.accumulate((2 * len(spec.shape) for _, spec in problem.operands), initial=0)
        starts = {name: start for (name, _), start in zip(problem.operands, ends, strict=False)}
        whole = problem.whole_axes if problem.options.groups else problem.axes
        fixed = whole + (problem.group_axes if problem.backward else ())
        # Sizes of 1 stay as they are: the strides of such axes mean nothing, so they fold differently.
        self._free = {
            axis: Size.at(starts["x"] + axis, size)
            for axis, size in enumerate(problem["x"].shape)
            if varies and size > 1 and axis not in fixed
        }
        # Pairs that are equal in every member.
        self.conditions: list[tuple[Integer, Integer]] = [(derived(operator.lt, 1, n), 1) for n in self._free.values()]
        operands = []
        for (name, spec), unit in zip(problem.operands, [*self._units, *[0] * len(problem.fresh)], strict=True):
            shape = self._shape_of(name)
            start = starts[name] + len(shape)
            strides = self._strides(spec, shape, start, unit) if varies else spec.strides
            operands.append((name, Spec(shape, strides, spec.dtype)))
            for axis, size in enumerate(shape if unit else ()):
                self._require(Size.at(starts[name] + axis, spec.shape[axis]), size)
                if size != 1:
                    self._require(Size.at(start + axis, spec.strides[axis] * unit), strides[axis] * unit)
        self.problem = dataclasses.replace(problem, operands=tuple(operands))

    def _shape_of(self, name: str) -> tuple[Any, ...]:
        """An operand's in any member, with the free sizes left open."""
        problem = self.example
        if problem.is_in_tiles(name):
            return shape_in_tiles(self._shape_of("x"), problem.options.block_size)
        pairs = zip(problem.axes_of(name), problem[name].shape, strict=True)
        return tuple(size if axis is None or size == 1 else self._free.get(axis, size) for axis, size in pairs)

    def _require(self, a: Integer, b: Integer) -> None:
        if a != b:
            self.conditions.append((a, b))

    def _strides(self, spec: Spec, shape: Sequence[Any], start: int, unit: int) -> tuple[Any, ...]:
        """From the inside out, a stride is what the axes within it span, or it leaves a gap and is free."""
        strides, span = list(spec.strides), 1
        for axis in sorted(range(len(shape)), key=lambda axis: (abs(spec.strides[axis]), shape[axis] != 1, -axis)):
            stride = spec.strides[axis]
            if shape[axis] == 1 or stride == example(span):
                strides[axis] = span
            elif stride > example(span):
                given, divisor = Size.at(start + axis, stride * unit), math.gcd(stride, _ALIGNED_ELEMENTS)
                strides[axis] = given // (divisor * unit) * divisor
                self._require(derived(math.gcd, given, _ALIGNED_ELEMENTS * unit), divisor * unit)
                self._require(derived(operator.lt, span, strides[axis]), 1)
            elif stride:
                raise _Irregular
            span = strides[axis] * shape[axis] or span
        return tuple(strides)

    def with_sizes_of_one(self) -> Iterator[Problem]:
        """The example with one or more of its free sizes set to 1. Those are not members."""
        for count in range(1, len(self._free) + 1):
            for ones in itertools.combinations(self._free.values(), count):
                operands = tuple(
                    (name, Spec(_at_one(spec.shape, ones), _at_one(spec.strides, ones), spec.dtype))
                    for name, spec in self.problem.operands
                )
                yield dataclasses.replace(self.problem, operands=operands)


def as_matrix(problem: Problem) -> Problem:
    """The problem for contiguous operands with trailing reduced axes. The one input of its sizes is the row count."""
    rows, operands = Size.at(0, 2), []
    for name, spec in problem.operands:
        if OPERANDS[name].role is not Role.PARAMETER:
            own = [size for axis, size in zip(problem.axes_of(name), spec.shape, strict=True) if axis in problem.axes]
            spec = dense((rows, *own), spec.dtype)
        operands.append((name, spec))
    return dataclasses.replace(problem, axes=tuple(range(1, 1 + len(problem.axes))), operands=tuple(operands))


def _at_one(values: Sequence[Integer], ones: Sequence[Size]) -> tuple[int, ...]:
    return tuple(
        example(value) // math.prod(one.example for one in ones if isinstance(value, Size) and one.terms <= value.terms)
        for value in values
    )
