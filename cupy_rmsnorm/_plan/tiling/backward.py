"""The tile of a backward's walkers. There is about one block an SM, as each block costs a row of partial sums."""

from collections.abc import Iterator

from ..._spec.dtypes import ITEMSIZE
from ..sizes import ceil_div
from ..tile import Tile
from .workload import Workload

# A stack of teams adds its column sums through shared memory, of which a block has 48 KB.
_MOST_STACKED_WARPS = 20


def backward_tile(work: Workload) -> Tile | None:
    """None if no tile holds a row."""
    fitting = [fitted for tile in _candidates(work) if (fitted := _fit(work, tile))]
    best = min(fitting, key=lambda tile: _rank(work, tile), default=None)
    return None if best is None else _with_hints(work, best)


def _candidates(work: Workload) -> Iterator[Tile]:
    """Among tiles of one rank, the first is the best: least padding, then most teams."""
    # Realigning a prefetched row would wait for it, and groups take 135 through L2 against 144.
    may_prefetch = not (work.is_irregular or work.held.costs.spills_in_backward or work.layout.groups > 1)
    vectors = 4 if _is_wide_and_light(work) or work.is_transposed else 2
    for prefetches in (False, True) if may_prefetch else (False,):
        for cluster in work.clusters:
            for tile in work.covers(cluster, vectors):
                for teams in range(_wanted_teams(work, tile), 0, -1):
                    yield tile._replace(teams=teams, prefetches_to_registers=prefetches)


def _fit(work: Workload, tile: Tile) -> Tile | None:
    registers = work.held.registers(tile, copies=2 if tile.prefetches_to_registers else 1)
    if _works_hard(work):
        teams = min(tile.teams, max(1, 4 // tile.warps))
        tile = tile._replace(teams=teams, blocks_per_sm=tile.teams // teams)
    if registers > tile.most_registers:
        return None
    is_tight = registers + 3 * tile.held // 2 > tile.most_registers
    # With little held and nothing prefetched, unpacking again only lengthens the live ranges.
    holds_much = tile.prefetches_to_registers or tile.held > 16 or work.problem.options.gates_after
    return tile._replace(stays_packed=is_tight and holds_much)


def _rank(work: Workload, tile: Tile) -> tuple[int, ...]:
    """Lower is better."""
    if _works_hard(work):
        has_few_warps = tile.warps * tile.teams * tile.blocks_per_sm < 12
        # 1024 channels first take 93 in two blocks an SM, with a cluster, and 99 in one without (H200).
        is_alone = work.is_transposed and tile.lanes > 1 and tile.blocks_per_sm == 1
        return has_few_warps, work.is_transposed and tile.vectors < 4, is_alone, tile.cluster
    enough_teams = max(round(0.75 * _wanted_teams(work, tile)), ceil_div(8, tile.warps))
    is_too_wide = work.layout.cols / tile.cluster > 1.5 * _enough_columns(work)
    leaves_sm_idle = tile.teams < enough_teams or is_too_wide
    # All the warps that fit may hold too little: 2048 x 32768 takes 109 with 16, and 100 with 12 wider (H200).
    is_wasteful = _is_starved(work, tile, 0.7) or (_is_wide_and_light(work) and tile.span > 1.1 * work.layout.cols)
    # Two blocks that share a row halve the partial sums: 8192 x 8192 takes 135.8 against 138.2.
    wants_pairs = _is_wide_and_light(work) and not work.is_irregular and not work.stays_in_l2()
    is_unpaired = wants_pairs and tile.cluster != 2
    return leaves_sm_idle, not tile.prefetches_to_registers, is_wasteful, is_unpaired, tile.cluster


def _with_hints(work: Workload, tile: Tile) -> Tile:
    # 8192 x 7168 takes 87 with it and 93 without, where a tile that holds enough loses 4% (H200).
    looks_ahead = tile.prefetches_to_registers and _is_starved(work, tile, 0.8)
    return tile._replace(looks_ahead=looks_ahead, is_last_use=work.stays_in_l2() and not work.fits_l2(8))


def _enough_columns(work: Workload) -> int:
    """How many columns of x and dy an SM should have in flight."""
    return work.gpu.bytes_in_flight // (2 * ITEMSIZE[work.problem["x"].dtype])


def _is_wide_and_light(work: Workload) -> bool:
    is_heavy = work.held.costs.slows_backward or work.problem.options.centered or "dtotal" in work.problem
    return not is_heavy and work.layout.cols >= 512 * work.elements


def _is_starved(work: Workload, tile: Tile, share: float) -> bool:
    """Whether it has less than this share of enough columns in flight."""
    return _is_wide_and_light(work) and work.layout.cols / tile.cluster * tile.rows < share * _enough_columns(work)


def _works_hard(work: Workload) -> bool:
    """Realigning or striding is long work between barriers. It takes all the warps that fit, in separate blocks."""
    # Slower memory is kept busy by fewer warps with more registers: 256 channels first take 79 against 93.
    is_short = work.layout.cols <= 64 * work.elements and not work.gpu.has_fast_memory
    return (work.is_transposed and not is_short) or work.is_shifted


def _wanted_teams(work: Workload, tile: Tile) -> int:
    if _works_hard(work):
        # Width 65 takes 88 with 16 warps, 76 with 20 and 70 with 24 (H200).
        warps = 24 if tile.lanes < 32 and not work.is_transposed else _MOST_STACKED_WARPS
        return max(1, warps // tile.warps)
    in_flight = work.layout.cols * (32 // tile.lanes) / tile.cluster
    wanted = max(round(_enough_columns(work) / in_flight), 8 if tile.warps == 1 else 1)
    return max(1, min(wanted, _MOST_STACKED_WARPS // tile.warps))


def owns_groups(work: Workload, tile: Tile, has_shared_gradient: bool) -> bool:
    """Whether groups are so many and so short that a block's sum down its rows would cost more than the rows."""
    if work.layout.groups == 1:
        return False
    if 2 * work.layout.groups >= work.gpu.sm_count * tile.rows:
        return work.rows.at_most(max(16, 2 * tile.rows))
    return has_shared_gradient and work.rows.at_most(8)  # partial sums for each group would be as large as x


def most_walkers(work: Workload, tile: Tile, spans: int) -> int:
    sms = work.gpu.cluster_sms[tile.cluster.bit_length() - 2] if tile.cluster > 1 else work.gpu.sm_count
    resident = sms // tile.cluster * tile.blocks_per_sm
    shares = spans if tile.owns_groups else spans * work.layout.groups
    # Where the shares do not divide the GPU, a few full waves beat one that leaves SMs idle.
    counts = [max(1, waves * resident // shares) for waves in (1, 2, 3, 4)]
    return next((n for n in counts if n * shares >= 0.9 * resident * ceil_div(n * shares, resident)), counts[-1])
