"""Which kernels run, in what order, on what scratch memory."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from .._spec.dtypes import ITEMSIZE
from .._spec.operands import OPERANDS, Role, is_column_sum
from .._spec.problem import Problem
from .addresses import Addresses
from .copies import copy_step, dense_placement, densest_axis, only_transposes
from .finish import Partials, finishing_steps
from .groups import GroupPlanner, as_rows, has_positions
from .layout import Placement, RowCount, RowMultiple, fold
from .passes import passes
from .rotation import RotaryLayout
from .sizes import Integer, ceil_div, derived, example
from .tile import GpuLimits, Tile
from .tiling.backward import backward_tile, most_walkers, owns_groups
from .tiling.forward import forward_tile
from .tiling.others import row_totals_tile, short_backward_tiles, staged_tile
from .tiling.workload import Workload, elements_per_vector, fits_l2
from .variant import Launch, Slot, Step, launch_of

# Indices have 32 bits below this. The margin is for the rows past the end that a walker looks ahead to.
_NARROW_INDEX = 2**30
_MORE_THAN_A_GPU_HOLDS = 2**38  # bytes of x
# A wider LayerNorm takes its statistics in one read, about the mean of its first columns. A narrower one could be
# fused in another batch or on another GPU, and so must have the bits of the fused path's two sums.
_WIDEST_FUSED, _ESTIMATED_FROM = 2**19, 256
_REFINING_BLOCKS = 64  # for each deal of rows. Most find nothing to do
Slots = Mapping[str, Slot]


class Plan(NamedTuple):
    """Every launch takes the operands' addresses, then those of the scratch arrays in the workspace."""

    launches: tuple[Launch, ...]
    scratch_offsets: tuple[Integer, ...]
    workspace_bytes: Integer
    # It is the plan for these counts of rows in each group.
    least_rows: int
    most_rows: float


def plan(problem: Problem, gpu: GpuLimits, misaligned: Collection[str] = (), rows: int | None = None) -> Plan:
    """The plan that suits `rows` rows in each group (default: as many as the problem has)."""
    layout, addresses, steps = fold(problem), Addresses(problem), []
    count = RowCount(example(layout.rows) if rows is None else rows)
    for part, part_count in _parts(problem, count):
        kind = GroupPlanner if part.options.groups else _Planner
        planner = kind(part, gpu, misaligned, part_count, addresses)
        if problem.backward:
            planner.backward()
        else:
            planner.forward()
        steps += [(step, part) for step in planner.steps + planner.steps_after if step.blocks]
    is_narrow = layout.cols < _NARROW_INDEX and count.at_most((_NARROW_INDEX - 1) // max(layout.groups, 1))
    launches = tuple(launch_of(*each, gpu, len(addresses), "u32" if is_narrow else "u64") for each in steps)
    return Plan(launches, tuple(addresses.scratch_offsets), addresses.workspace_bytes, count.least, count.most)


def _parts(problem: Problem, count: RowCount) -> list[tuple[Problem, RowCount]]:
    groups = problem.options.groups
    if groups and not has_positions(problem):
        rows = as_rows(problem)
        return [(rows, count if problem.backward and rows.group_axes else RowMultiple(count, groups))]
    return passes(problem, count)


def every_plan(problem: Problem, gpu: GpuLimits, misaligned: Collection[str] = ()) -> Iterator[Plan]:
    """The plans for one row and up."""
    layout, rows = fold(problem), 1.0
    row_bytes = layout.groups * layout.cols * ITEMSIZE[problem["x"].dtype]
    while 0 < rows * row_bytes < _MORE_THAN_A_GPU_HOLDS:
        yield (found := plan(problem, gpu, misaligned, int(rows)))
        rows = found.most_rows + 1


class _Planner:
    def __init__(
        self, problem: Problem, gpu: GpuLimits, misaligned: Collection[str], rows: RowCount, addresses: Addresses
    ) -> None:
        self.problem, self.layout, self.misaligned = problem, fold(problem), misaligned
        self.rows, self.addresses = rows, addresses
        self.steps: list[Step] = []
        self.steps_after: list[Step] = []
        self.slots = {
            name: Slot(addresses.operands[name], self._as_kernels_see(name, placement))
            for name, placement in self.layout.placements.items()
            if not problem.backward or OPERANDS[name].read(problem.options, self.layout.placements)
        }
        self.only_transposes = only_transposes(problem, self.layout)
        copied = [] if self.only_transposes else self.copy_scattered(gpu)
        access = {}
        for name, slot in self.slots.items():
            if (role := OPERANDS[name].role) in (Role.ELEMENTS, Role.PARAMETER):
                may_overhang = role is Role.PARAMETER and name not in problem.results
                is_aligned = name in copied or name not in misaligned
                access[name] = self.layout.access(
                    slot.placement, elements_per_vector(problem), is_aligned, may_overhang
                )
            elif role is Role.TABLE:
                access[name] = RotaryLayout.of(problem, self.layout).table_access(
                    slot.placement, elements_per_vector(problem), name not in misaligned
                )
            self.slots[name] = slot._replace(access=access.get(name, slot.access))
        self.work = Workload(problem, self.layout, self.rows, gpu, access)

    def _as_kernels_see(self, name: str, placement: Placement) -> Placement:
        if name == "y" and (fp8 := self.problem.options.fp8_dtype):  # whatever the caller's array calls its bytes
            return placement._replace(dtype=fp8)
        return self.layout.by_group(placement.dtype, self.layout.cols) if is_column_sum(name) else placement

    def copy_scattered(self, gpu: GpuLimits) -> list[str]:
        """Puts a dense copy in the place of each large operand that is densest along an axis that no tile follows."""
        layout, problem = self.layout, self.problem
        last_row_axis = len(layout.row_shape) - 1
        streamed = [name for name in self.slots if OPERANDS[name].role is Role.ELEMENTS]
        axes = {name: densest_axis(self.slots[name].placement) for name in streamed}
        names = [
            name for name, axis in axes.items() if axis != last_row_axis + len(layout.col_shape) and layout.cols > 1
        ]
        names = [name for name in names if self.slots[name].placement.col_strides[-1] != 0]
        if not names or fits_l2(12, problem, layout, self.rows, gpu):
            return []
        has_few_rows = last_row_axis == 0 and self.rows.at_most(16)
        if layout.is_transposed and not (problem.options.block_size or has_few_rows):
            names = [name for name in names if axes[name] != last_row_axis]
        for name in names:
            given = self.slots[name]
            placement = dense_placement(layout, given.placement.dtype)
            self.slots[name] = copy = self.scratch(placement, layout.rows * layout.groups * layout.cols)
            if name in problem.results:
                self.steps_after.append(copy_step(layout, self.rows, copy, given))
            else:
                self.steps.append(copy_step(layout, self.rows, given, copy)._replace(pads_target=True))
        self.layout = dataclasses.replace(layout, placements={name: s.placement for name, s in self.slots.items()})
        return names

    def forward(self) -> None:
        layout = self.layout
        if self.only_transposes:
            return self.steps.append(copy_step(layout, self.rows, self.slots["x"], self.slots["y"]))
        is_centered = self.problem.options.centered
        reads_once = is_centered and layout.cols > _WIDEST_FUSED
        if layout.cols and not reads_once and (tile := forward_tile(self.work)):
            return self.step("fused_forward", tile, self.slots, ceil_div(layout.rows, tile.rows))

        tile = staged_tile(self.work)
        spans, deals = ceil_div(layout.cols, tile.span), ceil_div(layout.rows, tile.rows)
        sums = {"span_sums": self.row_scratch(3 * spans)}
        known = {name: slot for name, slot in self.slots.items() if name not in self.problem.results}
        names = ("rstd", "mean") if is_centered else ("rstd",)
        statistics = {name: self.slots.get(name) or self.row_scratch(1) for name in names}
        if is_centered:
            statistics["refinement"] = self.row_scratch(2)
        copy = {}
        if self.work.may_overwrite_partners(tile, holds_row=False):  # so the first pass keeps a copy of x
            placement = dense_placement(layout, self.problem["x"].dtype)
            copy["total"] = self.scratch(placement, layout.rows * layout.cols, layout.access(placement, tile.elements))
        if is_centered:
            self.find_mean(tile, known | copy | sums, sums | statistics, _ESTIMATED_FROM if reads_once else layout.cols)
        first = "moments" if reads_once else "rstd"
        for stage in (first, "refined_mean", "refined_rstd") if is_centered else (first,):
            self.step("rms", tile, known | copy | sums | statistics, deals, spans, stage)
            if stage != first:
                self.steps[-1] = self.steps[-1]._replace(blocks=deals * min(spans, _REFINING_BLOCKS))
            self.total_rows(sums | statistics, spans, stage)
        known |= statistics | ({"x": copy["total"]} if copy else {})
        largest = {name: self.slots[name] for name in ("scale_out", "amax") if name in self.slots}
        if largest and not self.problem.options.block_size:
            self.step("staged_forward", tile, known | sums, deals, spans, "scale")
            self.total_rows(sums | largest, spans, "scale")
            known["scale"] = largest.get("scale_out") or known["scale"]
        self.step("staged_forward", tile, self.slots | known, deals, spans)

    def find_mean(self, tile: Tile, read: Slots, written: Slots, cols: int) -> None:
        """Of each row's first `cols` columns."""
        whole, spans = self.layout, ceil_div(cols, tile.span)
        self.layout = dataclasses.replace(whole, cols=cols)
        self.step("rms", tile, read, ceil_div(whole.rows, tile.rows), spans, "mean")
        self.total_rows(written, spans, "mean")
        self.layout = whole

    def backward(self) -> None:
        layout, problem = self.layout, self.problem
        gradients: Slots = {name: slot for name, slot in self.slots.items() if is_column_sum(name)}
        # A parameter that several groups share needs their sums added, even from a single walker.
        shared = [name for name in gradients if math.prod(problem[name].shape) != layout.groups * layout.cols]
        needs_row_sums = len(gradients) < len(problem.results) or "dx_scale" in gradients
        if layout.groups * layout.cols == 0 or self.rows.at_most(0):
            nothing = [Partials(name, slot, slot, 0) for name, slot in gradients.items()]
            self.steps += finishing_steps(problem, layout.cols, nothing, self.misaligned)
            return None
        fused = backward_tile(self.work)
        tile = fused or staged_tile(self.work)
        tile = tile._replace(
            owns_groups=bool(gradients) and owns_groups(self.work, tile, has_shared_gradient=bool(shared))
        )
        may_be_short = not (shared or tile.owns_groups or "dx_scale" in gradients or problem.varies_within_groups)
        if may_be_short and (tiles := short_backward_tiles(self.work, sums_columns=bool(gradients))):
            return self.short_backward(*tiles, bool(gradients), needs_row_sums)

        kernel, spans, slots = "fused_backward", 1, dict(self.slots)
        if not fused:
            kernel, spans = "staged_backward", ceil_div(layout.cols, tile.span)
            if needs_row_sums:
                count, summing = 2 if problem.options.centered else 1, tile._replace(owns_groups=False)
                sums = {"span_sums": self.row_scratch(count * spans), "row_sums": self.row_scratch(count)}
                self.step("internal_gradient", summing, slots | sums, ceil_div(layout.rows, tile.rows), spans)
                self.total_rows(sums, spans, "gradient")
                slots["row_sums"] = sums["row_sums"]
        walker_limit = most_walkers(self.work, tile, spans)
        if not (tile.owns_groups or shared) and (walker_limit == 1 or self.rows.at_most(tile.rows)):
            return self.step(kernel, tile, slots, 1, spans)
        # An idle block would still write a row of partial sums.
        walkers = derived(min, walker_limit, ceil_div(layout.groups if tile.owns_groups else layout.rows, tile.rows))
        # Padded to whole vectors, so that odd widths store and load them aligned.
        padded = ceil_div(layout.cols, tile.elements) * tile.elements
        placement, partials = layout.by_group(problem.accumulator, padded), []
        for name in shared if tile.owns_groups else gradients:
            # A tile that owns groups writes a row for each group, or else one for each walker.
            by_group = not tile.owns_groups or problem.is_grouped(name)
            count_of_sets: tuple[int, Integer] = (1, 1) if tile.owns_groups and by_group else (walker_limit, walkers)
            most, sets = count_of_sets
            slots[name] = self.scratch(placement, most * (layout.groups if by_group else 1) * padded, "aligned")
            partials.append(Partials(name, slots[name], gradients[name], sets, by_group))
        self.step(kernel, tile, slots, walkers, spans)
        self.steps += finishing_steps(problem, layout.cols, partials, self.misaligned)

    def short_backward(self, tile: Tile, column_tile: Tile, sums_columns: bool, writes_rows: bool) -> None:
        layout = self.layout
        strips = ceil_div(layout.cols, column_tile.span) if sums_columns else 0
        deals = ceil_div(layout.rows, tile.rows) if writes_rows else 0
        tiles, blocks = {"RowTile": tile, "ColumnTile": column_tile}, (strips + deals) * layout.groups
        early_blocks = self.work.early_blocks(tile) * 4  # it runs on inputs that fit in L2
        step = Step("short_backward", blocks, tiles, self.slots, layout, deals, strips, early_blocks=early_blocks)
        self.steps.append(step)

    def total_rows(self, slots: Slots, spans: int, stage: str) -> None:
        layout = dataclasses.replace(self.layout, rows=self.layout.rows * self.layout.groups, groups=1)
        tile = row_totals_tile(spans)
        blocks = ceil_div(layout.rows, tile.rows)
        self.steps.append(Step("row_totals", blocks, {"RowTile": tile}, slots, layout, blocks, spans, stage))

    def step(
        self, kernel: str, tile: Tile, slots: Slots, walkers: Integer, spans: int = 1, stage: str = "none"
    ) -> None:
        blocks = walkers * spans * (1 if tile.owns_groups else self.layout.groups) * tile.cluster
        early_blocks = self.work.early_blocks(tile) if kernel.startswith("fused") else 0
        tiles = {"RowTile": tile}
        self.steps.append(Step(kernel, blocks, tiles, dict(slots), self.layout, walkers, spans, stage, early_blocks))

    def scratch(self, placement: Placement, count: Integer, access: str = "strided") -> Slot:
        return Slot(self.addresses.add_scratch(count * ITEMSIZE[placement.dtype]), placement, access)

    def row_scratch(self, per_row: int) -> Slot:
        layout = self.layout
        return self.scratch(layout.by_row(self.problem.accumulator, per_row), layout.rows * layout.groups * per_row)
