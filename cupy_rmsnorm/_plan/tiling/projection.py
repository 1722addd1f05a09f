"""The tile of a projection. The figures are microseconds in bfloat16 on an H200, and widths are inputs -> outputs."""

from typing import NamedTuple

from ..._spec.dtypes import ITEMSIZE
from ..layout import ALIGNMENT
from ..sizes import ceil_div
from ..tile import GpuLimits, Tile
from .workload import ceil_power_of_two

_PANEL_ROWS, _PANEL_LANES = 8, 4  # as in kernels_cu/decode/products.cuh
# This leaves each thread 128 registers. A second wave of blocks costs much: 4096 -> 4096 takes 10.6 with one wave, and
# 12.5 with twice the warps for each panel.
_WARPS_PER_SM = 16
# Threads that hold only one panel need fewer registers, so more of them fit. 5120 -> 5120 takes 14 with this many, and
# 18 with 16.
_LIGHT_WARPS_PER_SM = 24
_MOST_SHARED_BYTES = 44 << 10  # of the 48 KB that a kernel may declare. The norm's sums take the rest
_SMALL_NORM = 4096  # elements, in all its rows
_MOST_HELD = 32  # of the norm's elements, by a thread


class ProjectionWork(NamedTuple):
    rows: int
    width: int
    outputs: tuple[int, ...]  # of each result
    is_gated: bool
    dtype: str
    norm_elements: int  # in a vector of the norm's; 0 without a norm
    gpu: GpuLimits

    @property
    def most_rows(self) -> int:
        return ceil_power_of_two(self.rows)

    @property
    def elements(self) -> int:
        """In a vector of a matrix."""
        return ALIGNMENT // ITEMSIZE[self.dtype]

    @property
    def has_tensor_cores(self) -> bool:
        return self.dtype == "float16" or (self.dtype == "bfloat16" and self.gpu.arch >= 80)


class ProjectionTile(NamedTuple):
    """A block has `teams` teams of `warps` warps, and each team has `panels` panels of each matrix that it reads."""

    vectors: int  # that a thread loads of a panel at once
    warps: int
    teams: int
    panels: int

    @property
    def outputs(self) -> int:
        return self.teams * self.panels * _PANEL_ROWS

    @property
    def blocks_per_sm(self) -> int:
        return _WARPS_PER_SM // (self.warps * self.teams)

    def blocks(self, work: ProjectionWork) -> int:
        return sum(ceil_div(count, self.outputs) for count in work.outputs)

    def early_blocks(self, work: ProjectionWork) -> int:
        """The first wave prefetches its first span while the kernel before it ends.

        With that, 1024 -> 151936 takes 69, and 75 if every block prefetches. Prefetching more spans costs up to 60%.
        """
        return work.gpu.sm_count * self.blocks_per_sm if work.gpu.dependent_launch else 0

    def claims_registers(self, work: ProjectionWork) -> bool:
        """Whether it takes more registers than it needs, so that an SM holds only `blocks_per_sm` blocks.

        The next kernel's blocks would otherwise start wherever there is room, and so be dealt out unevenly. An MLP of
        4096 -> 14336 with 8 rows takes 85 with the claim and 105 without. Many waves even out by themselves, and
        the claim then only costs: a head takes 82 with it and 69 without.
        """
        is_one_wave = self.blocks(work) <= work.gpu.sm_count * self.blocks_per_sm
        return work.gpu.dependent_launch and (is_one_wave or work.is_gated)

    def panel_tile(self, work: ProjectionWork) -> Tile:
        """L2 may drop a matrix at once, which saves up to 8%."""
        shape = work.elements, self.vectors, _PANEL_LANES, self.warps, self.teams
        return Tile(*shape, blocks_per_sm=self.blocks_per_sm, is_last_use=True)

    def row_tile(self, work: ProjectionWork) -> Tile:
        """The norm's. It holds all the rows at once, each spread over every warp."""
        elements, lanes, warps = work.norm_elements or 4, 32 // work.most_rows, self.warps * self.teams
        vectors = ceil_power_of_two(ceil_div(work.width, elements * lanes * warps)) if work.norm_elements else 1
        return Tile(elements, vectors, lanes, warps)

    def shared_bytes(self, work: ProjectionWork) -> int:
        """The size of `Shared` in kernels_cu/decode/projection.cu."""
        y = ceil_div(work.width * ITEMSIZE[work.dtype], 128) * 128 + 64 if work.norm_elements else 0
        sums = self.warps * (1 + work.is_gated) * self.outputs * 4
        return work.most_rows * max(y, sums)


def projection_tile(work: ProjectionWork) -> ProjectionTile | None:
    """The smallest block that fits. None if it is faster to launch the norm apart, or to leave the rest to cuBLAS."""
    return next((tile for tile in _candidates(work) if _fits(tile, work)), None)


def _candidates(work: ProjectionWork) -> list[ProjectionTile]:
    """Blocks of 8 and of 16 warps."""
    # Two panels share each load of the rows, as a gate's two matrices do already. 14336 -> 4096 with 16 rows takes 30
    # with two panels, and 39 with one.
    has_many_rows = work.most_rows > (8 if work.has_tensor_cores else 2)
    panels = 2 if has_many_rows and not work.is_gated else 1
    warps = _warps_of_a_team(work, panels)
    vectors = _vectors(work, warps, panels)
    return [ProjectionTile(vectors, warps, total // warps, panels) for total in (8, 16) if total >= warps]


def _warps_of_a_team(work: ProjectionWork, panels: int) -> int:
    """As many as make one wave, if each then has two vectors for a lane. Few outputs need many, to keep memory busy."""
    has_large_norm = work.norm_elements and work.most_rows * work.width > _SMALL_NORM
    is_light = panels == 1 and not (work.is_gated or has_large_norm)
    in_a_wave = work.gpu.sm_count * (_LIGHT_WARPS_PER_SM if is_light else _WARPS_PER_SM)
    teams = ceil_div(sum(work.outputs), panels * _PANEL_ROWS)
    most = min(in_a_wave // teams, work.width // (2 * _PANEL_LANES * work.elements))
    return next((warps for warps in (16, 8, 4) if warps <= most), 2)


def _vectors(work: ProjectionWork, warps: int, panels: int) -> int:
    """The fewest that cover the width in the fewest spans, since each span waits for memory once."""
    needed = ceil_div(work.width, warps * _PANEL_LANES * work.elements)
    if not work.has_tensor_cores and work.most_rows > 4:  # each row has its own sums, in registers
        most = 2
    else:
        most = 6 if needed <= 6 and panels == 1 and not work.is_gated else 4
    return ceil_div(needed, ceil_div(needed, most))


def _fits(tile: ProjectionTile, work: ProjectionWork) -> bool:
    # cuBLAS splits long rows among its blocks. With 16 rows, 16384 -> 16 takes 6.8 there and 10.7 here.
    leaves_sms_idle = 4 * tile.blocks(work) < work.gpu.sm_count and work.width * ITEMSIZE[work.dtype] > 16 << 10
    if leaves_sms_idle or tile.shared_bytes(work) > _MOST_SHARED_BYTES:
        return False
    return not work.norm_elements or (tile.row_tile(work).held <= _MOST_HELD and _norm_is_cheap(tile, work))


def _norm_is_cheap(tile: ProjectionTile, work: ProjectionWork) -> bool:
    """Every block repeats the norm, so the more blocks there are, the less of it they can afford.

    4096 -> 6144 takes 14.4 with one row and 18.9 with 4. 1024 -> 151936 takes 81 with 4 rows and 92 with 8.
    """
    blocks, sm_count = tile.blocks(work), work.gpu.sm_count
    if blocks > 2 * sm_count * tile.blocks_per_sm:
        return work.most_rows * work.width <= _SMALL_NORM and work.width >= 256  # narrower rows hide no latency
    return work.most_rows * work.width <= (16384 if blocks <= sm_count else 8192)
