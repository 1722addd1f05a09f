"""A GPU's limits, and a tile: which thread holds which columns of which row."""

import dataclasses
from typing import NamedTuple

from .sizes import ceil_div


@dataclasses.dataclass(frozen=True)
class GpuLimits:
    arch: int  # compute capability, as in 90
    sm_count: int
    threads_per_sm: int
    l2_bytes: int
    cluster_sms: tuple[int, ...] = ()  # how many SMs whole clusters of 2, 4 and 8 blocks can fill
    dependent_launch: bool = False
    threads_per_block: int = 1024  # a row that needs more takes a cluster, or the staged path
    bytes_per_second: float = 0.0  # of memory, at its peak

    @property
    def bytes_in_flight(self) -> int:
        """What an SM should have on its way from memory: its share of 1.3 microseconds, from 32 KB to 48 KB.

        Backward at 16384 x 4096 takes 138 with 32 KB and 146 with 64 on an H100; 102 with 32 and 98 with 48 on an H200.
        """
        return min(max(round(self.bytes_per_second * 1.3e-6 / self.sm_count / 8192), 4), 6) * 8192

    @property
    def has_fast_memory(self) -> bool:
        """Whether it outruns a kernel that realigns or strides, as an H200's does and an H100's does not."""
        return self.bytes_in_flight > 32 << 10


class Tile(NamedTuple):
    """The first six are explained in kernels_cu/tile/tile.cuh."""

    elements: int
    vectors: int
    lanes: int
    warps: int = 1
    teams: int = 1
    cluster: int = 1
    blocks_per_sm: int = 1  # caps the registers
    stays_packed: bool = False  # unpack twice, to save registers
    prefetches_to_registers: bool = False
    looks_ahead: bool = False  # prefetches into L2: backward the deal after next, and forward the next wave's rows
    owns_groups: bool = False  # each of its rows walks whole groups, and so needs no sums from the others
    is_last_use: bool = False  # L2 may drop what it has read
    batch: int = 1  # rows in flight for each thread of a column sum

    @property
    def threads(self) -> int:
        return 32 * self.warps * self.teams

    @property
    def held(self) -> int:
        """The elements of a row that each thread holds."""
        return self.elements * self.vectors

    @property
    def rows(self) -> int:
        return 32 // self.lanes * self.teams

    @property
    def span(self) -> int:
        return self.elements * self.vectors * self.lanes * self.warps * self.cluster

    @property
    def most_registers(self) -> int:
        """Each of an SM's four schedulers has 512 registers a lane, handed out in eights."""
        return min(255, 512 // ceil_div(self.threads // 32 * self.blocks_per_sm, 4) // 8 * 8)
