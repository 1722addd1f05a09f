"""A prepared call: options, dtypes and ranks are fixed, and any sizes and strides may come.

The first call of a family is checked and planned, and the first on each side of a planning threshold is planned too.
Every other new geometry only has a few integers worked out, and a repeated one is looked up.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import chain
from math import gcd
from typing import Any, NamedTuple

from .._plan.family import Family
from .._plan.layout import ALIGNMENT, fold
from .._plan.sizes import Integer, evaluator
from .._spec.checks import checked_problem
from .._spec.dtypes import ITEMSIZE
from .._spec.options import Options
from .._spec.overlap import OverlapCheck
from .._spec.problem import Problem
from .._spec.strides import Spec
from . import devices
from .plans import Launcher, Plans, Workspace

MOST_GEOMETRIES, _MOST_FAMILIES = 256, 32  # that a call remembers

Geometry = tuple[Sequence[int], ...]  # each given operand's shape, then its strides


class ResultLayout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any  # in the front end's own form


class SizedCall(NamedTuple):
    """What a call needs for one geometry."""

    launcher: Launcher  # for aligned addresses
    results: tuple[ResultLayout, ...]  # of those that the front end allocates


class Given(NamedTuple):
    name: str
    dtype: str
    unit: int = 1  # its stride for a step of one element: 1, or its item size


class Signature(NamedTuple):
    """A call without its geometry."""

    options: Options
    given: tuple[Given, ...]
    results: tuple[str, ...]
    labels: Mapping[str, str]

    def specs(self, geometry: Geometry) -> dict[str, Spec]:
        specs = {}
        for (name, dtype, unit), shape, strides in zip(self.given, geometry[::2], geometry[1::2], strict=True):
            if any(stride % unit and n > 1 for n, stride in zip(shape, strides, strict=True)):
                label = self.labels.get(name, name)
                raise ValueError(f"{label} has strides {strides}, which are not multiples of its item size")
            specs[name] = Spec(tuple(shape), tuple(stride // unit for stride in strides), dtype)
        return specs

    def problem(self, geometry: Geometry) -> Problem:
        return checked_problem(self.options, self.specs(geometry), self.results, self.labels)


class PreparedCall:
    """`fresh` names the results that the front end allocates, and `dtype_of` gives its own form of their dtypes."""

    def __init__(
        self,
        signature: Signature,
        fresh: Sequence[str],
        index: int,
        dtype_of: Callable[[str], Any],
        workspace: Workspace,
    ) -> None:
        self.signature, self.fresh, self.dtype_of, self.workspace = signature, fresh, dtype_of, workspace
        self.device = devices.device(index)
        self.writes_given = any(given.name in signature.results for given in signature.given)
        self.known: dict[Hashable, SizedCall] = {}  # by geometry
        self._families: list[_LoadedFamily] = []

    def size(self, geometry: Geometry, misaligned: frozenset[str] = frozenset()) -> SizedCall:
        """For a geometry that is not in `known`. Raises if the call is not valid."""
        integers = [*chain.from_iterable(geometry)]
        for family in self._families:
            values = family.evaluate(integers)
            if values[family.left] == values[family.right]:
                break
        else:
            units = [given.unit for given in self.signature.given]
            family = _LoadedFamily(Family(self.signature.problem(geometry), units), self)
            self._families = [family, *self._families[: _MOST_FAMILIES - 1]]
            values = family.evaluate(integers)

        launcher = family.plans.launcher(integers, values[0], misaligned)
        if self.writes_given:
            signature = self.signature
            check = OverlapCheck([*signature.specs(geometry).items()], signature.results, signature.labels)
            launcher = partial(_checked, check, launcher)
        results = tuple([ResultLayout(values[shape], values[strides], dtype) for shape, strides, dtype in family.fresh])
        if len(self.known) >= MOST_GEOMETRIES:
            self.known.clear()
        self.known[(geometry, misaligned) if misaligned else geometry] = found = SizedCall(launcher, results)
        return found

    def for_addresses(self, aligned: Launcher, geometry: Geometry, addresses: Sequence[int]) -> Launcher:
        """The geometry's launcher for these addresses, however they are aligned."""
        if gcd(ALIGNMENT, *addresses) == ALIGNMENT:
            return aligned
        for (name, dtype, _), address in zip(self.signature.given, addresses, strict=False):
            if address % ITEMSIZE[dtype]:
                label = self.signature.labels.get(name, name)
                raise ValueError(f"{label} starts at an address that is not a multiple of its item size")
        every_name = [*(given.name for given in self.signature.given), *self.fresh]
        misaligned = frozenset(name for name, at in zip(every_name, addresses, strict=True) if at % ALIGNMENT)
        return (self.known.get((geometry, misaligned)) or self.size(geometry, misaligned)).launcher


class _LoadedFamily:
    """`evaluate` returns the row count, the two sides of each size check, and the layout of each result.

    They come in one flat tuple. `left`, `right` and the entries of `fresh` are slices of it.
    """

    def __init__(self, family: Family, call: PreparedCall) -> None:
        values: list[Integer] = [fold(family.problem).rows, 0]

        def appended(more: Sequence[Integer]) -> slice:
            values.extend(more)
            return slice(len(values) - len(more), len(values))

        self.left, self.right = (appended([pair[side] for pair in family.conditions]) for side in (0, 1))
        self.fresh = [(appended(s.shape), appended(s.strides), call.dtype_of(s.dtype)) for _, s in family.problem.fresh]
        self.evaluate = evaluator(values, family.inputs)
        self.plans = Plans(family.problem, family.inputs, call.device, call.workspace, family.with_sizes_of_one)


def _checked(check_overlap: OverlapCheck, launcher: Launcher, addresses: Sequence[int], stream: int) -> None:
    check_overlap(addresses)
    launcher(addresses, stream)
