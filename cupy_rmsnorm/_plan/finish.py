"""The last launches of a backward, which add up the partial sums of the parameters' gradients."""

import collections
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from .._spec.problem import Problem
from .._spec.strides import dense
from .layout import Layout
from .sizes import Integer, ceil_div
from .tiling.others import finishing_tile
from .variant import Slot, Step


class Partials(NamedTuple):
    """Each of the `sets` has a row of sums for every group, or else one row."""

    name: str
    sums: Slot
    gradient: Slot
    sets: Integer
    by_group: bool = False


def finishing_steps(
    problem: Problem, cols: int, partials: Sequence[Partials], misaligned: Collection[str]
) -> list[Step]:
    """Gradients of one shape share a launch."""
    alike = collections.defaultdict(list)
    for each in partials:
        if 0 not in problem[each.name].shape:
            alike[problem.along_x(each.name).shape].append(each)
    return [_step(problem, cols, shape, together, misaligned) for shape, together in alike.items()]


def _step(
    problem: Problem, cols: int, shape: Sequence[int], together: Sequence[Partials], misaligned: Collection[str]
) -> Step:
    _, sums, _, sets, by_group = together[0]
    axes = problem.group_axes if by_group else ()
    groups, sizes = math.prod(shape) // cols, [sets, *(problem["x"].shape[axis] for axis in axes)]
    # The kernel adds up the leading axes, and keeps the gradient's own, which come last.
    order = sorted(range(len(sizes)), key=lambda i: i > 0 and shape[axes[i - 1]] > 1)
    rows, strides = math.prod(sizes[1:]) // groups * sets, dense(sizes, problem.accumulator).strides
    row_shape, steps = tuple(sizes[i] for i in order), tuple(strides[i] for i in order)
    if order == sorted(order):
        row_shape, steps = (rows * groups,), (1,)
    layout, tile, slots = Layout(row_shape, (cols,), groups, rows, cols, {}), finishing_tile(groups * cols), {}
    row_strides = tuple(step * sums.placement.row_strides[0] for step in steps)
    source = layout.by_group(problem.accumulator, cols)._replace(row_strides=row_strides)
    for name, sums, gradient, *_ in together:
        result = layout.by_group(gradient.placement.dtype, cols)
        slots[f"{name}_partials"] = Slot(sums.number, source, "aligned")
        slots[name] = Slot(gradient.number, result, layout.access(result, tile.elements, name not in misaligned))
    strips = ceil_div(cols, tile.span)
    return Step("gamma_beta_backward", strips * groups * len(together), {"ColumnTile": tile}, slots, layout, 1, strips)
