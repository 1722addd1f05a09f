"""Splitting a backward whose gradients are summed over different rows."""

import collections
import math
from collections.abc import Collection

from .._spec.operands import is_column_sum
from .._spec.problem import Problem
from .layout import RowCount, RowMultiple


def passes(problem: Problem, rows: RowCount) -> list[tuple[Problem, RowCount]]:
    """Problems that share out the results, with their row counts. The one that writes dx is last, as dx may be dy.

    Beside a parameter for each token, a gradient for each sample would need partial sums for every token, which are
    larger than x. Reading x and dy again, with samples as the groups, moves fewer bytes.
    """
    coarser = collections.defaultdict(list)
    for name in filter(is_column_sum, problem.results):
        if (axes := problem.varying_axes(name)) not in ((), problem.group_axes):
            coarser[axes].append(name)
    if not coarser or 0 in (problem["x"].shape[axis] for axis in problem.group_axes) or not rows.at_most(16):
        return [(problem, rows)]
    rest = [name for name in problem.results if not any(name in names for names in coarser.values())]
    parts = (*coarser.items(), (problem.group_axes, rest))
    return [_part(problem, rows, names, axes) for axes, names in parts if names]


def _part(
    problem: Problem, rows: RowCount, results: Collection[str], group_axes: tuple[int, ...]
) -> tuple[Problem, RowCount]:
    others = set(problem.results) - set(results)
    operands = tuple((name, spec) for name, spec in problem.operands if name not in others)
    given = sum(name not in others for name, _ in problem.operands[: problem.given])
    merged = math.prod(problem["x"].shape[axis] for axis in problem.group_axes if axis not in group_axes)
    part = Problem(problem.options, problem.axes, group_axes, operands, given, tuple(results))
    return part, RowMultiple(rows, merged)
