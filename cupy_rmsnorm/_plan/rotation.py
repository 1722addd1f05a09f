"""How a tile reaches the other column of each rotated pair, and the tables. See kernels_cu/norm/rotation.cuh."""

import math
from typing import NamedTuple

from .._spec.dtypes import ITEMSIZE
from .._spec.problem import Problem
from .layout import ALIGNMENT, Layout, Placement
from .sizes import is_multiple
from .tile import Tile


class RotaryLayout(NamedTuple):
    cols: int = 0  # that rotate in each head; 0 without a rotation
    head_cols: int = 0
    has_heads: bool = False  # several in a row
    interleaved: bool = False
    has_half_tables: bool = False

    @classmethod
    def of(cls, problem: Problem, layout: Layout) -> "RotaryLayout":
        if "cos" not in problem:
            return cls()
        cols = problem.options.rotary_dim or problem["cos"].shape[-1]
        head_cols, is_half = problem["x"].shape[-1], problem["cos"].shape[-1] != cols
        return cls(cols, head_cols, len(layout.col_shape) > 1, problem.options.interleaved, is_half)

    def run(self, elements: int) -> int:
        """How many of a vector's columns always lie together, in one head and one half of it."""
        run = math.gcd(elements, self.cols if self.interleaved else self.cols // 2)
        return math.gcd(run, self.head_cols) if self.has_heads else run

    def partner(self, tile: Tile, holds_row: bool = True) -> str:
        """The nearest place that has every column's partner."""
        if not self.cols:
            return "none"
        if self.interleaved:
            return "in_vector" if self.run(tile.elements) > 1 else "in_memory"
        apart, rest = divmod(self.cols // 2, tile.elements)  # in vectors
        warp_has_row = holds_row and tile.warps * tile.cluster == 1
        if rest == 0 and apart % tile.lanes == 0 and warp_has_row and not self.has_heads:
            return "in_thread"
        is_regular = rest == 0 and not (self.has_heads and self.head_cols % self.cols)
        return "in_warp" if is_regular and tile.lanes % (2 * apart) == 0 else "in_memory"

    def table_access(self, table: Placement, elements: int, is_aligned: bool) -> str:
        run, size = self.run(elements), ITEMSIZE[table.dtype]
        entries = max(run // 2, 1) if self.interleaved and self.has_half_tables else run
        *outer, step = table.row_strides + table.col_strides
        is_even = all(is_multiple(stride, min(ALIGNMENT, entries * size)) for stride in outer)
        return "aligned" if is_aligned and step == size and is_even else "strided"
