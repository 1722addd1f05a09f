"""GroupNorm's launches. kernels_cu/groups/patch.cuh says how a block's patch lies in each layout.

No choice that orders a sum for y or dx depends on the number of samples, so a sample has the same bits in any batch.

x is read twice, the second time from L2 where it fits. Holding a whole group in a cluster's registers would read it
once, but leaves SMs idle: forward takes 29 µs against 21 at 2 x 320 x 128 x 128. That wins only on small groups with
channels first, by 2 µs at 2 x 1280 x 32 x 32 (H200), which is too little for a second path.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping

from .._spec.dtypes import ITEMSIZE
from .._spec.operands import OPERANDS, Role
from .._spec.problem import Problem
from .._spec.strides import Spec
from .addresses import Addresses
from .copies import copy_step, dense_placement, densest_axis
from .layout import Layout, Placement, RowCount, merged_axes
from .sizes import Integer, ceil_div, example
from .tile import GpuLimits, Tile
from .tiling.workload import ceil_power_of_two, elements_per_vector
from .variant import Slot, Step

_WARPS = 8
_MOST_LANES_ALONG_CHANNELS = 16  # with more, a block has fewer positions, and its sums weigh more beside them
# A thread's steps through its chunk. Few make many blocks, and many spread the cost of a block's start and end.
_LEAST_STEPS, _MOST_SUMMING_STEPS = 8, 32
_MOST_WRITING_STEPS = {False: 8, True: 16}  # by whether channels come last
_WARPS_FOR_EACH_SM = 64  # that one sample should give, before its threads take more steps
_BYTES_IN_FLIGHT = 128  # for each thread
_MOST_TERMS_OF_A_WARP = 256  # where the chunks' sums are added up
_LEAST_COPIED = 1 << 18  # elements of a sample


def has_positions(problem: Problem) -> bool:
    """Whether a channel of a sample is anything but one element."""
    return any(problem["x"].shape[axis] != 1 for axis in _position_axes(problem))


def _position_axes(problem: Problem) -> list[int]:
    return [axis for axis in problem.whole_axes if axis not in problem.axes]


def as_rows(problem: Problem) -> Problem:
    """Without positions it is a LayerNorm of (samples, groups, channels of a group), whose weight varies by group."""
    groups, channel, operands = problem.options.groups or 1, problem.axes[0], []
    for name, spec in problem.operands:
        if OPERANDS[name].role is not Role.STATISTIC:
            shape, strides, dtype = problem.along_x(name)
            width, step = shape[channel] // groups, strides[channel]
            spec = Spec((shape[0], groups, width), (strides[0], width * step, step), dtype)
        operands.append((name, spec))
    options, has_parameters = problem.options._replace(groups=None), "weight" in problem or "bias" in problem
    group_axes = (1,) if has_parameters and groups > 1 else ()
    return dataclasses.replace(problem, options=options, axes=(2,), group_axes=group_axes, operands=tuple(operands))


def _is_channels_last(problem: Problem) -> bool:
    x = problem["x"]
    steps = {axis: abs(example(x.strides[axis])) or math.inf for axis in problem.whole_axes if x.shape[axis] > 1}
    return bool(steps) and min(reversed(steps), key=steps.__getitem__) in problem.axes


def _folded(problem: Problem, is_channels_last: bool) -> Layout:
    """Its first axis of rows is the samples. It places only the operands of x's shape."""
    shape, channel = problem["x"].shape, problem.axes[0]
    streamed = {name: problem.along_x(name) for name, _ in problem.operands if OPERANDS[name].role is Role.ELEMENTS}
    positions = merged_axes(shape, _position_axes(problem), [spec.strides for spec in streamed.values()])
    channels = [(shape[channel], channel)]
    inner_rows, cols = (positions, channels) if is_channels_last else (channels, positions)
    rows = [(shape[0], 0), *inner_rows]

    def place(spec: Spec) -> Placement:
        row, col = (tuple(spec.strides[axis] * ITEMSIZE[spec.dtype] for _, axis in runs) for runs in (rows, cols))
        return Placement(spec.dtype, row, col)

    row_shape, col_shape = (tuple(size for size, _ in runs) for runs in (rows, cols))
    placements = {name: place(spec) for name, spec in streamed.items()}
    return Layout(row_shape, col_shape, problem.options.groups or 1, shape[0], math.prod(col_shape), placements)


class GroupPlanner:
    def __init__(
        self, problem: Problem, gpu: GpuLimits, misaligned: Collection[str], rows: RowCount, addresses: Addresses
    ) -> None:
        self.problem, self.gpu, self.rows, self.addresses = problem, gpu, rows, addresses
        self.is_channels_last = _is_channels_last(problem)
        self.layout = _folded(problem, self.is_channels_last)
        self.channels: int = problem["x"].shape[problem.axes[0]]
        self.positions: int = math.prod(problem["x"].shape[axis] for axis in _position_axes(problem))
        # Where a thread's 8 channels share few statistics, it holds less with 4: 70 against 75 at 2 x 320 x 128 x 128.
        is_uneven = self.channels // self.layout.groups % 4 != 0
        self.has_half_vectors = self.is_channels_last and is_uneven and elements_per_vector(problem) == 8
        self.tile = self._tile()
        self.steps: list[Step] = []
        self.steps_after: list[Step] = []
        self.slots = {name: self._slot(name, name not in misaligned) for name, _ in problem.operands}

    def forward(self) -> None:
        statistics = {name: self.slots.get(name) or self._for_each_group(1) for name in ("mean", "rstd", "refinement")}
        x = {"x": self.slots["x"]}
        sums, chunks = self._sum("group_moments", x, "float64")
        self._total("rstd", x | sums | statistics, chunks)
        self._walk("group_forward", self.slots | statistics, _MOST_WRITING_STEPS[self.is_channels_last])

    def backward(self) -> None:
        known = {name: slot for name, slot in self.slots.items() if name not in self.problem.results}
        sums, chunks = self._sum("group_gradient_sums", known, self.problem.accumulator)
        gradients = self._only("dweight", "dbias")
        if "dx" in self.slots:
            means = {"row_sums": self._for_each_group(2)}
            slots = self._only("weight") | sums | means
            if self._has_few_terms(chunks, self._totals_tile(self._terms_of_group(chunks))):
                slots, gradients = slots | gradients, {}  # which saves a launch
            self._total("gradient", slots, chunks)
            most_steps = _MOST_WRITING_STEPS[self.is_channels_last]
            self._walk("group_backward", known | self._only("dx") | means, most_steps)
        if gradients:
            tile = self._totals_tile(_MOST_TERMS_OF_A_WARP)
            tile = tile if self._has_few_terms(chunks, tile) else self._totals_tile(_MOST_TERMS_OF_A_WARP * _WARPS)
            self._add(
                "group_totals", ceil_div(self.channels, tile.rows), tile, sums | gradients, 1, chunks, "parameters"
            )

    # ---- Launches.

    def _sum(self, kernel: str, slots: Mapping[str, Slot], dtype: str) -> tuple[dict[str, Slot], int]:
        """Returns where the sums go, and how many chunks a channel has."""
        chunks = self._chunks(_MOST_SUMMING_STEPS)[0]
        size = self.layout.rows * self.channels * chunks * 2 * ITEMSIZE[dtype]
        sums = {"span_sums": Slot(self.addresses.add_scratch(size), self._table(dtype, 0, 0))}
        self._walk(kernel, {**slots, **sums}, _MOST_SUMMING_STEPS)
        return sums, chunks

    def _walk(self, kernel: str, slots: Mapping[str, Slot], most_steps: int) -> None:
        (chunks, steps), tile = self._chunks(most_steps), self.tile
        read = [slots[name] for name in ("x", "dy") if name in slots]
        size = sum(tile.elements * ITEMSIZE[slot.placement.dtype] for slot in read)
        size *= 1 if all(slot.access == "aligned" for slot in read) else 2  # those take more registers
        batch = min(steps, max(1, _BYTES_IN_FLIGHT // ceil_power_of_two(size)))
        # The more registers a thread needs, the fewer blocks fit.
        if self.problem.accumulator == "float64" or (self.is_channels_last and self.problem.backward):
            blocks_per_sm = 2
        elif self.is_channels_last:
            blocks_per_sm = 3
        else:
            blocks_per_sm = 4
        if self.has_half_vectors:
            batch, blocks_per_sm = min(batch, 8), blocks_per_sm + 1
        tile = tile._replace(batch=batch, blocks_per_sm=blocks_per_sm)
        strips = ceil_div(self.channels, tile.span if self.is_channels_last else tile.rows)
        self._add(kernel, self.layout.rows * strips * chunks, tile, slots, steps, chunks)

    def _total(self, stage: str, slots: Mapping[str, Slot], chunks: int) -> None:
        tile = self._totals_tile(self._terms_of_group(chunks))
        blocks = ceil_div(self.layout.rows * self.layout.groups, tile.rows)
        if "dweight" in slots or "dbias" in slots:
            blocks += ceil_div(self.channels, tile.rows)
        self._add("group_totals", blocks, tile, slots, 1, chunks, stage)

    def _add(
        self, kernel: str, blocks: Integer, tile: Tile, slots: Mapping[str, Slot], steps: int, chunks: int,
        stage: str = "none",
    ) -> None:  # fmt: skip
        step = Step(kernel, blocks, {"RowTile": tile}, slots, self.layout, steps, chunks, stage)
        self.steps.append(step._replace(is_channels_last=self.is_channels_last))

    # ---- Shares of work.

    def _tile(self) -> Tile:
        elements = 4 if self.has_half_vectors else elements_per_vector(self.problem)
        vectors = ceil_div(max(self.layout.cols, 1), elements)
        if self.is_channels_last:
            # Fewer lanes, if that leaves fewer of them idle in the last strip.
            choices = {min(lanes, ceil_power_of_two(vectors)) for lanes in (8, _MOST_LANES_ALONG_CHANNELS)}
            lanes = min(choices, key=lambda lanes: (ceil_div(vectors, lanes) * lanes, -lanes))
            return Tile(elements, 1, lanes, teams=_WARPS)
        lanes = min(32, ceil_power_of_two(vectors))
        return Tile(elements, 1, lanes, teams=min(_WARPS, ceil_div(self.channels * lanes, 32)))

    def _chunks(self, most_steps: int) -> tuple[int, int]:
        """How many a channel's positions are cut into, and a thread's steps through one, which are a power of two."""
        tile = self.tile
        all_steps = ceil_div(self.positions, tile.rows if self.is_channels_last else tile.span)
        for_each_warp = self.channels * self.positions // (32 * tile.elements * _WARPS_FOR_EACH_SM * self.gpu.sm_count)
        least, most = (2 * steps if self.has_half_vectors else steps for steps in (_LEAST_STEPS, most_steps))
        steps = min(max(ceil_power_of_two(for_each_warp), least), most, ceil_power_of_two(all_steps))
        return ceil_div(all_steps, steps), steps

    def _terms_of_group(self, chunks: int) -> int:
        return chunks * self.channels // self.layout.groups

    @staticmethod
    def _totals_tile(terms: int) -> Tile:
        """Each of its rows adds up that many of the chunks' sums."""
        if terms > _MOST_TERMS_OF_A_WARP:
            return Tile(4, 1, 32, warps=_WARPS, batch=8)
        return Tile(4, 1, 32 if terms > 32 else 4, teams=4, batch=8)

    def _has_few_terms(self, chunks: int, tile: Tile) -> bool:
        """Whether a row of the tile loads at once what a channel has in all samples."""
        return self.rows.at_most(tile.lanes * tile.warps * tile.batch // max(chunks, 1) * self.positions)

    # ---- Slots.

    def _only(self, *names: str) -> dict[str, Slot]:
        return {name: self.slots[name] for name in names if name in self.slots}

    def _slot(self, name: str, is_aligned: bool) -> Slot:
        number, spec, layout = self.addresses.operands[name], self.problem[name], self.layout
        if OPERANDS[name].role is not Role.ELEMENTS:
            along_samples = spec.strides[0] if OPERANDS[name].role is Role.STATISTIC else 0  # they share a parameter
            return Slot(number, self._table(spec.dtype, along_samples, spec.strides[-1]))
        slot, last_axis = Slot(number, layout.placements[name]), len(layout.row_shape + layout.col_shape) - 1
        if densest_axis(slot.placement) != last_axis and self.channels * self.positions >= _LEAST_COPIED:
            slot, is_aligned = self._copy_of(name, slot), True
        return slot._replace(access=layout.access(slot.placement, self.tile.elements, is_aligned))

    def _copy_of(self, name: str, given: Slot) -> Slot:
        """In the layout that the kernels follow."""
        layout, dtype = self.layout, given.placement.dtype
        size = layout.rows * self.channels * self.positions * ITEMSIZE[dtype]
        copy = Slot(self.addresses.add_scratch(size), dense_placement(layout, dtype))
        many = RowCount(1 << 30)  # the copy's tile does not follow the number of samples
        if name in self.problem.results:
            self.steps_after.append(copy_step(layout, many, copy, given))
        else:
            self.steps.append(copy_step(layout, many, given, copy))
        return copy

    def _for_each_group(self, count: int) -> Slot:
        """Scratch, with `count` values for each group of each sample."""
        dtype, width = self.problem.accumulator, count * self.layout.groups
        return Slot(
            self.addresses.add_scratch(self.layout.rows * width * ITEMSIZE[dtype]), self._table(dtype, width, 1)
        )

    def _table(self, dtype: str, along_samples: Integer, along_entries: Integer) -> Placement:
        """Of a statistic or a parameter, from its two strides in elements."""
        unused = (0,) * (len(self.layout.row_shape) - 2)
        strides = along_samples * ITEMSIZE[dtype], along_entries * ITEMSIZE[dtype], *unused
        return Placement(dtype, strides, (0,) * len(self.layout.col_shape))
