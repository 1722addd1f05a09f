"""A problem and a GPU's limits in, launches out. Pure: no CuPy and no GPU."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from ._dtypes import ITEMSIZE
from ._launch import Array, Launch, Step, launch_of
from ._layout import Layout, Placement, fold
from ._operands import OPERANDS, Role
from ._problem import Problem
from ._tiles import GpuLimits, Tile, Tiler, ceil_div, elements_per_vector

ALIGNMENT = 16  # of the widest load
Arrays = Mapping[str, Array]


class Plan(NamedTuple):
    """Every launch takes the operands' addresses, then those of the scratch arrays in the workspace."""

    launches: tuple[Launch, ...]
    slots: int
    scratch_offsets: tuple[int, ...]
    workspace_bytes: int


def plan(problem: Problem, gpu: GpuLimits, misaligned: Collection[str] = ()) -> Plan:
    planner = _Planner(problem, gpu, misaligned)
    if problem.backward:
        planner.backward()
    else:
        planner.forward()
    slots = len(problem.operands) + len(planner.scratch_offsets)
    launches = tuple(launch_of(step, problem, gpu, slots) for step in planner.steps if step.blocks)
    return Plan(launches, slots, tuple(planner.scratch_offsets), planner.workspace_bytes)


def _access(placement: Placement, layout: Layout, elements: int, is_aligned: bool, may_overhang: bool = False) -> str:
    """See Access in kernels_cu/operand.cuh."""
    if not layout.is_adjacent(placement):
        return "strided"
    piece = min(ALIGNMENT, elements * ITEMSIZE[placement.dtype])
    starts_aligned = is_aligned and all(stride % piece == 0 for stride in placement.row_strides)
    return "aligned" if starts_aligned and (may_overhang or layout.cols % elements == 0) else "shifted"


class _Planner:
    def __init__(self, problem: Problem, gpu: GpuLimits, misaligned: Collection[str]) -> None:
        self.problem, self.layout = problem, fold(problem)
        self.scratch_offsets: list[int] = []
        self.workspace_bytes = 0
        self.steps: list[Step] = []

        options, layout, elements = problem.options, self.layout, elements_per_vector(problem)
        self.arrays: dict[str, Array] = {}
        access = {}
        for slot, (name, placement) in enumerate(layout.placements.items()):
            if name == "bias" and problem.backward and not (options.from_output or options.gates_after):
                continue  # its values are not needed
            if name == "y" and options.fp8:  # whatever the caller's array calls its bytes
                placement = placement._replace(dtype=options.fp8)
            if name in ("dweight", "dbias"):
                placement = layout.by_group(placement.dtype, layout.cols)
            if OPERANDS[name].role in (Role.ELEMENTS, Role.PARAMETER):
                access[name] = _access(placement, layout, elements, name not in misaligned, name in ("weight", "bias"))
            self.arrays[name] = Array(slot, placement, access.get(name, "strided"))
        self.tiler = Tiler(problem, layout, gpu, access)

    def forward(self) -> None:
        layout = self.layout
        if layout.cols and (tile := self.tiler.forward()):
            return self.step("fused_forward", tile, self.arrays, ceil_div(layout.rows, tile.rows))

        tile = self.tiler.staged()
        spans, deals = ceil_div(layout.cols, tile.span), ceil_div(layout.rows, tile.rows)
        sums = {"span_sums": self.row_scratch(3 * spans)}
        known = {name: array for name, array in self.arrays.items() if name not in self.problem.results}
        for stage in ("mean", "rstd") if self.problem.options.centered else ("rstd",):
            self.step("rms", tile, known | sums, deals, spans, stage)
            known[stage] = self.arrays.get(stage) or self.row_scratch(1)
            self.total_rows(sums | {stage: known[stage]}, spans, stage)
        if "scale_out" in self.arrays and not self.problem.options.block_size:
            self.step("forward", tile, known | sums, deals, spans, "scale")
            self.total_rows(sums | {"scale_out": self.arrays["scale_out"]}, spans, "scale")
            known["scale"] = self.arrays["scale_out"]
        self.step("forward", tile, self.arrays | known, deals, spans)

    def backward(self) -> None:
        layout = self.layout
        gradients: Arrays = {name: self.arrays[name] for name in ("dweight", "dbias") if name in self.arrays}
        # A parameter that all groups share needs their sums added, even from a single walker.
        whole = all(math.prod(self.problem[name].shape) == layout.groups * layout.cols for name in gradients)
        writes_rows = len(gradients) < len(self.problem.results)
        if layout.rows * layout.groups * layout.cols == 0:
            return self.add_partials(gradients, gradients, walkers=0)
        if whole and (tiles := self.tiler.short_backward(bool(gradients))):
            return self.short_backward(*tiles, bool(gradients), writes_rows)

        kernel, spans, arrays = "fused_backward", 1, dict(self.arrays)
        tile = self.tiler.backward()
        if tile is None:
            kernel, tile = "backward", self.tiler.staged()
            spans = ceil_div(layout.cols, tile.span)
            if writes_rows:
                count = 1 + self.problem.options.centered
                sums = {"span_sums": self.row_scratch(count * spans), "row_sums": self.row_scratch(count)}
                self.step("internal_gradient", tile, arrays | sums, ceil_div(layout.rows, tile.rows), spans)
                self.total_rows(sums, spans, "gradient")
                arrays["row_sums"] = sums["row_sums"]
        walkers = self.tiler.walkers(tile, spans)
        if walkers == 1 and whole:
            return self.step(kernel, tile, arrays, walkers, spans)
        # Padded to whole vectors, so that odd widths store and load them aligned.
        padded = ceil_div(layout.cols, tile.elements) * tile.elements
        placement = layout.by_group(self.problem.accumulator, padded)
        partials = {name: self.scratch(placement, walkers * layout.groups * padded, "aligned") for name in gradients}
        self.step(kernel, tile, arrays | partials, walkers, spans)
        self.add_partials(partials, gradients, walkers)

    def short_backward(self, tile: Tile, column_tile: Tile, sums_columns: bool, writes_rows: bool) -> None:
        layout = self.layout
        strips = ceil_div(layout.cols, column_tile.span) * sums_columns
        deals = ceil_div(layout.rows, tile.rows) * writes_rows
        tiles, blocks = {"RowTile": tile, "ColumnTile": column_tile}, (strips + deals) * layout.groups
        early_blocks = self.tiler.early_blocks(tile) * 4  # it runs on inputs that fit in L2
        self.steps.append(
            Step("short_backward", blocks, tiles, self.arrays, layout, deals, strips, "none", early_blocks)
        )

    def total_rows(self, arrays: Arrays, spans: int, stage: str) -> None:
        layout = dataclasses.replace(self.layout, rows=self.layout.rows * self.layout.groups, groups=1)
        tile = self.tiler.row_totals(spans)
        blocks = ceil_div(layout.rows, tile.rows)
        self.steps.append(Step("row_totals", blocks, {"RowTile": tile}, arrays, layout, blocks, spans, stage))

    def add_partials(self, partials: Arrays, gradients: Arrays, walkers: int) -> None:
        cols = self.layout.cols
        for name, gradient in gradients.items():
            if size := math.prod(self.problem[name].shape):
                groups = size // cols
                rows = walkers * self.layout.groups // groups
                layout = Layout((rows * groups,), (cols,), groups, rows, cols, {})
                tile, result = self.tiler.finish(size), layout.by_group(gradient.placement.dtype, cols)
                pitch = partials[name].placement.row_strides[0]
                source = layout.by_group(self.problem.accumulator, cols)._replace(row_strides=(pitch,))
                arrays = {
                    "partials": Array(partials[name].slot, source, "aligned"),
                    "gradient": Array(gradient.slot, result, _access(result, layout, tile.elements, True)),
                }
                strips = ceil_div(cols, tile.span)
                tiles = {"ColumnTile": tile}
                self.steps.append(Step("gamma_beta_backward", strips * groups, tiles, arrays, layout, 1, strips))

    def step(self, kernel: str, tile: Tile, arrays: Arrays, walkers: int, spans: int = 1, stage: str = "none") -> None:
        blocks = walkers * spans * self.layout.groups * tile.cluster
        early_blocks = self.tiler.early_blocks(tile) if kernel.startswith("fused") else 0
        tiles = {"RowTile": tile}
        self.steps.append(Step(kernel, blocks, tiles, dict(arrays), self.layout, walkers, spans, stage, early_blocks))

    def scratch(self, placement: Placement, count: int, access: str = "strided") -> Array:
        self.scratch_offsets.append(self.workspace_bytes)
        self.workspace_bytes += ceil_div(count * ITEMSIZE[placement.dtype], 256) * 256
        return Array(len(self.problem.operands) + len(self.scratch_offsets) - 1, placement, access)

    def row_scratch(self, per_row: int) -> Array:
        layout = self.layout
        return self.scratch(layout.by_row(self.problem.accumulator, per_row), layout.rows * layout.groups * per_row)
