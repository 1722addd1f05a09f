"""The tile of a fused forward."""

from collections.abc import Iterator

from ..tile import Tile
from .workload import Workload


def forward_tile(work: Workload) -> Tile | None:
    """None if no tile holds a row."""
    fitting = [fitted for tile in _candidates(work) if (fitted := _fit(work, tile))]
    best = min(fitting, key=lambda tile: _rank(work, tile), default=None)
    return None if best is None else _with_hints(work, best)


def _is_small(work: Workload) -> bool:
    """Few rows want the shortest chain of work in each thread; many want bytes in flight."""
    return work.fits_l2(12)


def _is_plain(work: Workload) -> bool:
    """Whether it streams just a 16-bit x, beside at most a 16-bit weight."""
    options, held = work.problem.options, work.held
    return (
        held.streamed == 2 and held.resident <= 2 and not (options.centered or options.fp8 or held.costs.slows_forward)
    )


def _finds_scales(work: Workload) -> bool:
    """Whether it is a plain norm but for its FP8 result, whose scales it works out."""
    options, held = work.problem.options, work.held
    is_plain = held.streamed == 2 and held.resident <= 2 and not options.centered
    return is_plain and "scale_out" in work.problem.results


def _candidates(work: Workload) -> Iterator[Tile]:
    """Among tiles of one rank, the first is the best: the smallest cluster, then the least padding."""
    vectors = 2 if _is_small(work) or work.held.tables else 4
    for cluster in work.clusters:
        yield from work.covers(cluster, vectors)


def _fit(work: Workload, tile: Tile) -> Tile | None:
    registers = work.held.registers(tile)
    if tile.warps * tile.cluster == 1:  # a GPU starts under one block a nanosecond, so teams are stacked
        is_heavy = work.is_shifted or (work.held.costs.slows_forward and registers > 64)
        tile = tile._replace(teams=4 if _is_small(work) or is_heavy else 8)
    if _is_plain(work) and tile.vectors == 4:
        if work.is_shifted:
            registers -= 24
        elif tile.cluster > 1 and not (work.is_irregular or work.held.shifted):
            # A cluster waits for its slowest block, so a fifth block an SM pays, although the weight is then loaded
            # late: 1024 x 65536 takes 66 against 71 (H200).
            registers -= 16
    if _finds_scales(work) and tile.vectors == 4 and not work.is_irregular:
        registers -= 8  # for a fifth block on each SM: 47.2 against 49.3 for MXFP8 at 8192 x 7168 (H200)
    return None if work.may_overwrite_partners(tile) else work.filling_an_sm(tile, registers)


def _rank(work: Workload, tile: Tile) -> bool:
    """Lower is better. Small blocks overlap better, even with a cluster: width 16384 takes 65 against 67 (H200)."""
    if work.is_transposed and tile.cluster == 1:
        return tile.threads > 512
    return tile.threads > (576 if work.is_shifted else 512 if _is_small(work) else 320)


def _with_hints(work: Workload, tile: Tile) -> Tile:
    is_large = not _is_small(work)
    # A step after the norm leaves too few rows in flight. Looking ahead turns RoPE's 37.1 into 34.7 (H200).
    looks_ahead = (work.held.costs.slows_forward and is_large) or (_is_plain(work) and _realigns_slowly(work, tile))
    # So does finding scales, where memory is fast: 45.1 against 48.0 with one for each row of 8192 x 7168 (H200).
    looks_ahead |= _finds_scales(work) and is_large and work.gpu.has_fast_memory
    return tile._replace(
        stays_packed=tile.held > 16, looks_ahead=looks_ahead, is_last_use=is_large and work.stays_in_l2()
    )


def _realigns_slowly(work: Workload, tile: Tile) -> bool:
    """Looking ahead turns 41.7 into 38.4 at width 16385, but costs 3% where a warp has a row to itself (H200)."""
    return work.is_shifted and tile.warps > 1 and work.gpu.has_fast_memory and not work.stays_in_l2()
