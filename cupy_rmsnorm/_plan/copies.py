"""Operands that no tile can reach in whole sectors go through a dense copy. Such layouts are rare."""

import math

from .._spec.dtypes import ITEMSIZE
from .._spec.problem import Problem
from .._spec.strides import dense
from .layout import Layout, Placement, RowCount
from .sizes import Integer, ceil_div, example
from .tile import Tile
from .variant import Slot, Step

_TILE_BITS = 12  # as in kernels_cu/staged/tiled_copy.cu


def densest_axis(placement: Placement) -> int:
    """Counted through the row axes and then the column axes."""
    strides = [abs(example(stride)) or math.inf for stride in placement.row_strides + placement.col_strides]
    return min(reversed(range(len(strides))), key=strides.__getitem__)


def only_transposes(problem: Problem, layout: Layout) -> bool:
    """Whether y is just x in another layout, so that the copy is the whole call."""
    if not problem.options.skips_norm or problem.options.post_activation or layout.placements.keys() != {"x", "y"}:
        return False
    x, y = layout.placements["x"], layout.placements["y"]
    return x.dtype == y.dtype and densest_axis(x) != densest_axis(y)


def dense_placement(layout: Layout, dtype: str) -> Placement:
    strides = tuple(step * ITEMSIZE[dtype] for step in dense(layout.row_shape + layout.col_shape, dtype).strides)
    return Placement(dtype, strides[: len(layout.row_shape)], strides[len(layout.row_shape) :])


def copy_step(layout: Layout, rows: RowCount, source: Slot, target: Slot) -> Step:
    shape = layout.row_shape + layout.col_shape
    pair = [densest_axis(slot.placement) for slot in (source, target)]
    others = [axis for axis in range(len(shape)) if axis not in pair]

    def along_pair(slot: Slot) -> Slot:
        dtype, row_strides, col_strides = slot.placement
        strides = row_strides + col_strides
        rest, both = (tuple(strides[axis] for axis in axes) for axes in (others, pair))
        return Slot(slot.number, Placement(dtype, rest or (0,), both))

    def most(size: Integer) -> int:
        """As much of a length as the tile's shape depends on."""
        if isinstance(size, int):
            return size
        return next((n for n in (2, 4, 8, 16) if size == layout.rows and rows.at_most(n)), 1 << _TILE_BITS)

    a, b = (shape[axis] for axis in pair)
    # A square tile, unless an axis is too short for one.
    bits = min((most(a) - 1).bit_length(), max(_TILE_BITS // 2, _TILE_BITS - (most(b) - 1).bit_length()))
    count = math.prod(shape[axis] for axis in others)
    blocks = count * ceil_div(a, 1 << bits) * ceil_div(b, 1 << _TILE_BITS - bits)
    copied = Layout(tuple(shape[axis] for axis in others) or (1,), (a, b), 1, count, 1, {})  # type: ignore[arg-type]
    tiles = {"RowTile": Tile(4, 1, 32, warps=8, blocks_per_sm=4 if ITEMSIZE[source.placement.dtype] == 8 else 6)}
    slots = {"source": along_pair(source), "target": along_pair(target)}
    return Step("tiled_copy", blocks, tiles, slots, copied, 1, 1, first_axis_bits=bits)
