"""What every search knows of a call, and the tiles that can hold its rows."""

from collections.abc import Mapping

from ..._spec.dtypes import ITEMSIZE
from ..._spec.operands import OPERANDS, Role
from ..._spec.problem import Problem
from ..layout import Layout, RowCount
from ..sizes import ceil_div
from ..tile import GpuLimits, Tile
from .footprint import Footprint

_MOST_ELEMENTS_HELD = 40  # by a thread


def ceil_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def elements_per_vector(problem: Problem) -> int:
    """As many as make the widest streamed operand's loads 16 bytes, and at least the four that a sum starts with."""
    streamed = [ITEMSIZE[spec.dtype] for name, spec in problem.operands if OPERANDS[name].role is Role.ELEMENTS]
    return 8 if max(streamed) == 2 and problem.accumulator == "float32" else 4


def fits_l2(share: float, problem: Problem, layout: Layout, rows: RowCount, gpu: GpuLimits) -> bool:
    """Whether x takes at most 1 / `share` of L2."""
    row_bytes = layout.groups * layout.cols * ITEMSIZE[problem["x"].dtype]
    return rows.at_most(int(gpu.l2_bytes / share) // max(row_bytes, 1))


class Workload:
    """`access` says how each operand in rows is reached: "aligned", "shifted" or "strided".

    A question about the row count narrows the range of counts that the plan serves, so each is asked only when needed.
    """

    def __init__(
        self, problem: Problem, layout: Layout, rows: RowCount, gpu: GpuLimits, access: Mapping[str, str]
    ) -> None:
        self.problem, self.layout, self.rows, self.gpu = problem, layout, rows, gpu
        self.elements = elements_per_vector(problem)
        self.is_transposed = layout.is_transposed and not problem.options.block_size
        self.clusters = (1, 2, 4, 8)[: 1 + min(len(gpu.cluster_sms), 2 if self.is_transposed else 3)]
        self.held = Footprint(problem, layout, access)
        streamed = {how for name, how in access.items() if OPERANDS[name].role is Role.ELEMENTS}
        self.is_shifted, self.is_strided = "shifted" in streamed, "strided" in streamed
        self.is_irregular = self.is_shifted or self.is_strided

    def fits_l2(self, share: float) -> bool:
        return fits_l2(share, self.problem, self.layout, self.rows, self.gpu)

    def stays_in_l2(self) -> bool:
        """Whether the next kernel can find most of our result in L2, if what we read makes room for it.

        Between two GEMMs that turns 16.6 into 13.8 at 16384 x 1024. On larger inputs it costs 3 to 6% (H200).
        """
        return self.fits_l2(1.5)

    def may_overwrite_partners(self, tile: Tile, holds_row: bool = True) -> bool:
        """Whether y may be x, where a rotation reads x a second time and other blocks have parts of the row."""
        is_given = "y" not in dict(self.problem.fresh)
        is_shared = tile.cluster > 1 or not holds_row
        return is_given and is_shared and self.held.rotation.partner(tile, holds_row) == "in_memory"

    def filling_an_sm(self, tile: Tile, registers: int) -> Tile | None:
        """With as many blocks as fit an SM, or None if not even one does."""
        warps_per_sm = min(4 * (512 // (ceil_div(registers, 8) * 8)), self.gpu.threads_per_sm // 32)
        blocks = min(16, warps_per_sm * 32 // tile.threads)
        return tile._replace(blocks_per_sm=blocks) if blocks and registers <= 255 else None

    def covers(self, cluster: int, preferred: int) -> list[Tile]:
        """Tiles that hold a whole row: least padding first, then `preferred` vectors a thread."""
        needed = ceil_div(self.layout.cols, self.elements)
        if cluster > 1 and needed < (32 if self.is_transposed else 64) * cluster:  # too little for each block
            return []
        tiles = [self._cover(needed, vectors, cluster) for vectors in (preferred, 6 - preferred, 8)]
        # Realigning and striding are much work for each warp, whatever it holds.
        saving = 1.2 if self.is_transposed or (self.is_shifted and not self.problem.backward) else 1
        possible = dict.fromkeys(filter(self._is_possible, tiles))
        return sorted(possible, key=lambda tile: tile.span / (saving if tile.vectors >= preferred else 1))

    def _cover(self, needed: int, vectors: int, cluster: int) -> Tile:
        """For a row of `needed` vectors."""
        if self.is_transposed:  # a warp's lanes are neighbouring rows; 16 of them still fill a sector
            lanes = 1 if needed <= 64 else 2
        else:
            # Few lanes a row make short runs: width 64 takes 40 with two and 34 with four, and width 100 takes 51 with
            # four and 42 with eight (H200).
            least = min(8 if self.is_shifted and needed > 8 else 4, ceil_power_of_two(needed))
            least = max(least, (self.problem.options.block_size or 0) // self.elements)
            lanes = min(32, max(least, ceil_power_of_two(ceil_div(needed, vectors))))
        warps = ceil_div(needed, lanes * vectors * cluster)
        if warps * cluster == 1:  # only a warp that has the row to itself may hold a count that is no power of two
            vectors = ceil_div(needed, lanes)
        return Tile(self.elements, vectors, lanes, warps, cluster=cluster)

    def _is_possible(self, tile: Tile) -> bool:
        has_room = not self.is_transposed or tile.warps * tile.cluster <= 64  # in shared memory, for each row's sums
        return has_room and tile.held <= _MOST_ELEMENTS_HELD and tile.threads <= self.gpu.threads_per_block

    def early_blocks(self, tile: Tile) -> int:
        """How many blocks prefetch while the previous kernel ends. More only add L2 requests: 6.1 against 6.7."""
        block_bytes = tile.rows * tile.span // tile.cluster * self.held.streamed
        # A long kernel's tail has room for a whole wave: 45.6 against 46.2 at 262144 x 128.
        early_bytes = 32 << 10 if self.stays_in_l2() else 64 << 10
        return ceil_div(early_bytes, block_bytes) * self.gpu.sm_count if self.gpu.dependent_launch else 0
