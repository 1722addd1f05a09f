"""A problem folded to rows and columns, with as few axes of each as the strides allow."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._spec.dtypes import ITEMSIZE
from .._spec.operands import is_column_sum
from .._spec.problem import Problem
from .._spec.strides import dense
from .sizes import Integer, example, is_multiple

ALIGNMENT = 16  # of the widest load


class Placement(NamedTuple):
    """Where an operand's elements lie. Strides are in bytes."""

    dtype: str
    row_strides: tuple[Integer, ...]
    col_strides: tuple[Integer, ...]


@dataclasses.dataclass(frozen=True)
class Layout:
    row_shape: tuple[Integer, ...]  # the groups' axes come last
    col_shape: tuple[int, ...]
    groups: int
    rows: Integer  # in each group
    cols: int
    placements: dict[str, Placement]

    def is_adjacent(self, placement: Placement) -> bool:
        """Whether a row's elements follow each other in memory."""
        steps = dense(self.col_shape, placement.dtype).strides
        return self.cols <= 1 or placement.col_strides == tuple(step * ITEMSIZE[placement.dtype] for step in steps)

    def access(self, placement: Placement, elements: int, is_aligned: bool = True, may_overhang: bool = False) -> str:
        """See Access in kernels_cu/tile/operand.cuh."""
        if not self.is_adjacent(placement):
            return "strided"
        piece = min(ALIGNMENT, elements * ITEMSIZE[placement.dtype])
        starts_aligned = is_aligned and all(is_multiple(stride, piece) for stride in placement.row_strides)
        return "aligned" if starts_aligned and (may_overhang or self.cols % elements == 0) else "shifted"

    @property
    def is_transposed(self) -> bool:
        """Whether x's next row lies nearer than its next column, as in channels-first data."""
        x = self.placements["x"]
        return self.groups == 1 and 0 < abs(example(x.row_strides[-1])) < abs(example(x.col_strides[-1]))

    def by_group(self, dtype: str, pitch: int) -> Placement:
        """Column sums: a row of `pitch` elements for each walker and group. Kernels use only the first row stride."""
        col_steps = dense(self.col_shape, dtype).strides
        size = ITEMSIZE[dtype]
        return Placement(dtype, (pitch * size,) * len(self.row_shape), tuple(step * size for step in col_steps))

    def by_row(self, dtype: str, per_row: int) -> Placement:
        """A dense array with `per_row` values for each row."""
        *steps, step = (n * ITEMSIZE[dtype] for n in dense((*self.row_shape, per_row), dtype).strides)
        return Placement(dtype, tuple(steps), (step,) * len(self.col_shape))


def fold(problem: Problem) -> Layout:
    shape = problem["x"].shape
    strides = {name: problem.along_x(name).strides for name, _ in problem.operands}
    # Going forward a parameter is one more strided operand; only its gradient needs groups kept apart.
    group_axes = problem.group_axes if problem.backward else ()
    row_axes = [axis for axis in range(len(shape)) if axis not in problem.axes + group_axes]
    row_axes.sort(key=lambda axis: -abs(example(strides["x"][axis])))

    walked = [steps for name, steps in strides.items() if not is_column_sum(name)]
    row_runs = merged_axes(shape, row_axes, walked) + merged_axes(shape, group_axes, walked)
    # Columns keep their logical order, which fixes the order of a row's sum.
    # A head that rotates stays an axis of its own.
    apart = len(problem.axes) - 1 if "cos" in problem else len(problem.axes)
    col_runs = merged_axes(shape, problem.axes[:apart], walked) + merged_axes(shape, problem.axes[apart:], walked)

    def place(name: str, dtype: str) -> Placement:
        row, col = (
            tuple(strides[name][axis] * ITEMSIZE[dtype] for _, axis in runs) or (0,) for runs in (row_runs, col_runs)
        )
        if name == "scale_out" and problem.options.block_size:
            col = (strides[name][problem.axes[0]] * ITEMSIZE[dtype],)
        return Placement(dtype, row, col)

    return Layout(
        row_shape=tuple(size for size, _ in row_runs) or (1,),
        col_shape=tuple(size for size, _ in col_runs) or (1,),
        groups=math.prod(shape[axis] for axis in group_axes),
        rows=math.prod(shape[axis] for axis in row_axes),
        cols=math.prod(shape[axis] for axis in problem.axes),
        placements={name: place(name, spec.dtype) for name, spec in problem.operands},
    )


def merged_axes(shape: Sequence[Any], axes: Sequence[int], operands: Sequence[Sequence[Any]]) -> list[tuple[Any, int]]:
    """Runs of axes that every operand steps through evenly: each run's size and innermost axis."""
    runs: list[tuple[Any, int]] = []
    for axis in axes:
        if shape[axis] == 1:
            continue
        if runs and all(steps[runs[-1][1]] == steps[axis] * shape[axis] for steps in operands):
            runs[-1] = (runs[-1][0] * shape[axis], axis)
        else:
            runs.append((shape[axis], axis))
    return runs


class RowCount:
    """The row count that a plan is made for. It notes each question, and so the counts that give the same plan."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self.least, self.most = 0, math.inf

    def at_most(self, limit: int) -> bool:
        if self._rows <= limit:
            self.most = min(self.most, limit)
        else:
            self.least = max(self.least, limit + 1)
        return self._rows <= limit


class RowMultiple(RowCount):
    """The count in a group that is `factor` of another count's groups. That one notes the questions."""

    def __init__(self, other: RowCount, factor: int) -> None:
        self._other, self._factor = other, factor

    def at_most(self, limit: int) -> bool:
        return self._other.at_most(limit // self._factor)
