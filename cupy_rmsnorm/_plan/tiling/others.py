"""The tiles of the short backward, of the staged path, and of the kernels that add up partial sums."""

from ..tile import Tile
from .workload import Workload, ceil_power_of_two

# The lanes of a strip, and the rows in flight for each thread. Wide strips make long runs, so they come first.
_STRIPS = ((32, 1), (8, 1), (8, 4), (4, 4), (2, 4))


def short_backward_tiles(work: Workload, sums_columns: bool) -> tuple[Tile, Tile] | None:
    """The row tile and the column tile, where reading x and dy twice costs less than a second launch."""
    if sums_columns and (work.is_transposed or not work.fits_l2(8)):
        return None
    for cover in work.covers(cluster=1, preferred=2):
        tile = cover._replace(teams=max(1, 8 // cover.warps))
        columns = (Tile(work.elements, 1, lanes, teams=tile.threads // 32, batch=batch) for lanes, batch in _STRIPS)
        # All the rows must be in flight at once.
        column = next((each for each in columns if not sums_columns or work.rows.at_most(each.rows * each.batch)), None)
        if column is None or tile.threads > 512:
            continue
        registers = max(work.held.registers(tile), work.held.registers(column, copies=column.batch) - 24) - 16
        if fitted := work.filling_an_sm(tile, max(registers, 64)):
            return fitted._replace(stays_packed=tile.held > 16), column
    return None


def staged_tile(work: Workload) -> Tile:
    warps = max(1, min(8, work.gpu.threads_per_block // 32))
    tile = Tile(work.elements, 4, 1 if work.is_transposed else 32, warps)
    registers = work.held.registers(tile) + (64 if work.is_strided else 8)  # strided elements take a register each
    return work.filling_an_sm(tile, registers) or tile._replace(vectors=2)


def row_totals_tile(spans: int) -> Tile:
    return Tile(4, 1, 32, warps=8) if spans > 128 else Tile(4, 1, min(32, ceil_power_of_two(spans)), teams=4)


def finishing_tile(cols: int) -> Tile:
    """Strips narrow enough to give most SMs one."""
    return Tile(4, 1, 32 if cols >= 16384 else 8 if cols >= 2048 else 2, teams=16, batch=3)
