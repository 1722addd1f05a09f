"""The tile of a projection."""

from typing import NamedTuple

from ..._spec.dtypes import ITEMSIZE
from ..layout import ALIGNMENT
from ..sizes import ceil_div
from ..tile import GpuLimits, Tile
from .workload import ceil_power_of_two

_PANEL_ROWS, _PANEL_LANES = 8, 4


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


class ProjectionTile(NamedTuple):
    vectors: int
    warps: int
    teams: int
    panels: int
    blocks_per_sm: int = 1
    early_blocks: int = 1 << 20
    early_spans: int = 1
    is_last_use: bool = True
    looks_ahead: bool = False
    early_load: bool = False
    late_trigger: bool = False

    @property
    def outputs(self) -> int:
        return self.teams * self.panels * _PANEL_ROWS

    def panel_tile(self, work: ProjectionWork) -> Tile:
        elements = ALIGNMENT // ITEMSIZE[work.dtype]
        return Tile(
            elements,
            self.vectors,
            _PANEL_LANES,
            self.warps,
            self.teams,
            blocks_per_sm=self.blocks_per_sm,
            is_last_use=self.is_last_use,
            looks_ahead=self.looks_ahead,
        )

    def row_tile(self, work: ProjectionWork) -> Tile:
        """The norm's. It holds all the rows at once, each spread over every warp."""
        elements, lanes, warps = work.norm_elements or 4, 32 // work.most_rows, self.warps * self.teams
        vectors = ceil_power_of_two(ceil_div(work.width, elements * lanes * warps)) if work.norm_elements else 1
        return Tile(elements, vectors, lanes, warps)

    def shared_bytes(self, work: ProjectionWork) -> int:
        y = ceil_div(work.width * ITEMSIZE[work.dtype], 128) * 128 + 64 if work.norm_elements else 0
        sums = self.warps * (1 + work.is_gated) * self.outputs * 4
        return work.most_rows * max(y, sums)


def projection_tile(work: ProjectionWork) -> ProjectionTile | None:
    tile = ProjectionTile(4, 4, 1, 1)
    return tile if tile.shared_bytes(work) < 44 << 10 else None
