"""Which tile suits a width on a GPU. No tile changes the bits of y or dx, so these rules are about speed alone.

Figures are microseconds for bfloat16 on an H100, unless they say otherwise.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from .._spec.dtypes import ITEMSIZE
from .._spec.operands import OPERANDS, Role
from .._spec.problem import Problem
from .footprint import Footprint
from .layout import Layout, RowCount
from .sizes import ceil_div
from .tile import GpuLimits, Tile

# A stack of teams adds its column sums through shared memory, of which a block has 48 KB.
_MOST_STACKED_WARPS = 20


def ceil_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def fits_l2(share: float, problem: Problem, layout: Layout, rows: RowCount, gpu: GpuLimits) -> bool:
    """Whether x takes at most 1 / `share` of L2."""
    row_bytes = layout.groups * layout.cols * ITEMSIZE[problem["x"].dtype]
    return rows.at_most(int(gpu.l2_bytes / share) // max(row_bytes, 1))


class Tiler:
    """`access` says how each operand in rows is reached: "aligned", "shifted" or "strided"."""

    def __init__(
        self, problem: Problem, layout: Layout, rows: RowCount, gpu: GpuLimits, access: dict[str, str]
    ) -> None:
        self.problem, self.layout, self.rows, self.gpu = problem, layout, rows, gpu
        self.elements = elements_per_vector(problem)
        self.transposed = layout.is_transposed and not problem.options.block_size
        self.clusters = (1, 2, 4, 8)[: 1 + min(len(gpu.cluster_sms), 2 if self.transposed else 3)]
        self._held = Footprint(problem, layout, access)
        self._irregular = {how for name, how in access.items() if OPERANDS[name].role is Role.ELEMENTS} - {"aligned"}

    def _fits_l2(self, share: float) -> bool:
        return fits_l2(share, self.problem, self.layout, self.rows, self.gpu)

    @property
    def _stays_in_l2(self) -> bool:
        """Whether the next kernel can find most of our result in L2, if what we read makes room for it.

        Between two GEMMs that turns 16.6 into 13.8 at 16384 x 1024. On larger inputs it costs 3 to 6% (H200).
        """
        return self._fits_l2(1.5)

    def may_overwrite_partners(self, tile: Tile, holds_row: bool = True) -> bool:
        """Whether y may be x, where a rotation reads x a second time and other blocks have parts of the row."""
        is_given = "y" not in dict(self.problem.fresh)
        is_shared = tile.cluster > 1 or not holds_row
        return is_given and is_shared and self._held.rotation.partner(tile, holds_row) == "in_memory"

    def _fill_sm(self, tile: Tile, registers: int) -> Tile | None:
        """As many blocks as fit an SM, or None if not even one does."""
        warps_per_sm = min(4 * (512 // (ceil_div(registers, 8) * 8)), self.gpu.threads_per_sm // 32)
        blocks = min(16, warps_per_sm * 32 // tile.threads)
        return tile._replace(blocks_per_sm=blocks) if blocks and registers <= 255 else None

    def _covers(self, cluster: int, preferred: int) -> Iterator[Tile]:
        """Tiles that hold a whole row: least padding first, then `preferred` vectors a thread."""
        needed, tiles, is_shifted = ceil_div(self.layout.cols, self.elements), [], "shifted" in self._irregular
        if cluster > 1 and needed < (32 if self.transposed else 64) * cluster:  # too little for each block
            return iter(())
        # Few lanes a row make short runs: width 64 takes 40 with two and 34 with four, and width 100 takes 51 with four
        # and 42 with eight (H200).
        least_lanes = min(8 if is_shifted and needed > 8 else 4, ceil_power_of_two(needed))
        least_lanes = max(least_lanes, (self.problem.options.block_size or 0) // self.elements)
        for vectors in (preferred, 6 - preferred, 8):
            lanes = min(32, max(least_lanes, ceil_power_of_two(ceil_div(needed, vectors))))
            if self.transposed:  # a warp's lanes are neighbouring rows; 16 of them still fill a sector
                lanes = 1 if needed <= 64 else 2
            warps = ceil_div(needed, lanes * vectors * cluster)
            # Only a warp that has the row to itself may hold a number of vectors that is no power of two.
            vectors = ceil_div(needed, lanes) if warps * cluster == 1 else vectors
            has_room = not self.transposed or warps * cluster <= 64  # in shared memory, for each row's sums
            if vectors * self.elements <= 40 and 32 * warps <= self.gpu.threads_per_block and has_room:
                tiles.append(Tile(self.elements, vectors, lanes, warps, cluster=cluster))
        # Realigning and striding are much work for each warp, whatever it holds.
        saving = 1.2 if self.transposed or (is_shifted and not self.problem.backward) else 1
        return iter(sorted(dict.fromkeys(tiles), key=lambda t: t.span / (saving if t.vectors >= preferred else 1)))

    def forward(self) -> Tile | None:
        # Few rows want the shortest chain of work in each thread; many want bytes in flight.
        is_small, options, held = self._fits_l2(12), self.problem.options, self._held
        has_neighbours = (
            bool(held.tables or options.post_activation) or "gain" in self.problem or "shift" in self.problem
        )
        is_plain = held.streamed == 2 >= held.resident and not (options.centered or options.fp8 or has_neighbours)
        # Small blocks overlap better, even at the price of a cluster: width 16384 takes 65 against 67 (H200).
        most_threads = 576 if "shifted" in self._irregular else 512 if is_small else 320
        for is_choosy, cluster in itertools.product((True, False), self.clusters):
            for tile in self._covers(cluster, 2 if is_small or held.tables else 4):
                registers = held.registers(tile)
                if tile.warps * cluster == 1:  # a GPU starts under one block a nanosecond
                    is_heavy = "shifted" in self._irregular or (has_neighbours and registers > 64)
                    tile = tile._replace(teams=4 if is_small or is_heavy else 8)
                if is_plain and tile.vectors == 4 and "shifted" in self._irregular:
                    registers -= 24
                elif is_plain and tile.vectors == 4 and cluster > 1 and not (self._irregular or self._held.shifted):
                    # A cluster waits for its slowest block, so a fifth block an SM pays, although the weight is then
                    # loaded late: 1024 x 65536 takes 66 against 71 (H200).
                    registers -= 16
                limit = 512 if self.transposed and cluster == 1 else most_threads
                is_refused = (is_choosy and tile.threads > limit) or self.may_overwrite_partners(tile)
                if not is_refused and (fitted := self._fill_sm(tile, registers)):
                    # Neighbours leave too few rows in flight. Looking ahead turns RoPE's 37.1 into 34.7 (H200).
                    looks_ahead = (has_neighbours and not is_small) or (is_plain and self._realigns_slowly(tile))
                    return fitted._replace(
                        stays_packed=tile.elements * tile.vectors > 16,
                        looks_ahead=looks_ahead,
                        is_last_use=not is_small and self._stays_in_l2,
                    )
        return None

    def _realigns_slowly(self, tile: Tile) -> bool:
        """Looking ahead turns 41.7 into 38.4 at width 16385, but costs 3% where a warp has a row to itself (H200)."""
        return "shifted" in self._irregular and tile.warps > 1 and self.gpu.has_fast_memory and not self._stays_in_l2

    def backward(self) -> Tile | None:
        """About one block an SM: each block costs a row of partial sums."""
        fitting = filter(None, map(self._fit_walker, self._walker_candidates()))
        if (best := min(fitting, key=self._walker_rank, default=None)) is None:
            return None
        # 8192 x 7168 takes 87 with it and 93 without, where a tile that holds enough loses 4% (H200).
        looks_ahead = best.prefetches_to_registers and self._is_starved(best, 0.8)
        return best._replace(looks_ahead=looks_ahead, is_last_use=self._stays_in_l2 and not self._fits_l2(8))

    @property
    def _enough_columns(self) -> int:
        """How many columns of x and dy an SM should have in flight."""
        return self.gpu.bytes_in_flight // (2 * ITEMSIZE[self.problem["x"].dtype])

    @property
    def _is_wide_and_light(self) -> bool:
        is_light = not (
            self._held.activates or self._held.tables or self.problem.options.centered or "dtotal" in self.problem
        )
        return is_light and self.layout.cols >= 512 * self.elements

    def _is_starved(self, tile: Tile, share: float = 0.7) -> bool:
        return self._is_wide_and_light and self.layout.cols / tile.cluster * tile.rows < share * self._enough_columns

    def _wanted_teams(self, tile: Tile) -> int:
        in_flight = self.layout.cols * (32 // tile.lanes) / tile.cluster
        wanted = max(round(self._enough_columns / in_flight), 8 if tile.warps == 1 else 1)
        if self._works_hard:
            # Width 65 takes 88 with 16 warps, 76 with 20 and 70 with 24 (H200).
            return max(1, (24 if tile.lanes < 32 and not self.transposed else _MOST_STACKED_WARPS) // tile.warps)
        return max(1, min(wanted, _MOST_STACKED_WARPS // tile.warps))

    @property
    def _works_hard(self) -> bool:
        """Realigning or striding is long work between barriers. It takes all the warps that fit, in separate blocks."""
        # Slower memory is kept busy by fewer warps with more registers: 256 channels first take 79 against 93.
        is_short = self.layout.cols <= 64 * self.elements and not self.gpu.has_fast_memory
        return (self.transposed and not is_short) or "shifted" in self._irregular

    def _walker_candidates(self) -> Iterator[Tile]:
        """Among tiles of one rank, the first is the best: least padding, then most teams."""
        # Realigning a prefetched row would wait for it, a gate spills, and groups take 135 through L2 against 144.
        is_plain = not (self._irregular or self._held.activates or self.layout.groups > 1)
        preferred = 4 if self._is_wide_and_light or self.transposed else 2
        for to_registers, cluster in itertools.product({False, is_plain}, self.clusters):
            for tile in self._covers(cluster, preferred):
                for teams in range(self._wanted_teams(tile), 0, -1):
                    yield tile._replace(teams=teams, prefetches_to_registers=to_registers)

    def _walker_rank(self, tile: Tile) -> Any:
        """Lower is better."""
        if self._works_hard:
            warps = tile.warps * tile.teams * tile.blocks_per_sm
            # 1024 channels first take 93 in two blocks an SM, with a cluster, and 99 in one without (H200).
            is_alone = self.transposed and tile.lanes > 1 and tile.blocks_per_sm == 1
            return warps < 12, self.transposed and tile.vectors < 4, is_alone, tile.cluster
        enough_teams = max(round(0.75 * self._wanted_teams(tile)), ceil_div(8, tile.warps))
        is_too_wide = self.layout.cols / tile.cluster > 1.5 * self._enough_columns
        keeps_sm_busy = tile.teams >= enough_teams and not is_too_wide
        # All the warps that fit may hold too little: 2048 x 32768 takes 109 with 16, and 100 with 12 wider (H200).
        is_wasteful = self._is_starved(tile) or (self._is_wide_and_light and tile.span > 1.1 * self.layout.cols)
        # Two blocks that share a row halve the partial sums: 8192 x 8192 takes 135.8 against 138.2.
        wants_pairs = self._is_wide_and_light and not self._irregular and not self._stays_in_l2
        is_unpaired = wants_pairs and tile.cluster != 2
        return not keeps_sm_busy, not tile.prefetches_to_registers, is_wasteful, is_unpaired, tile.cluster

    def _fit_walker(self, tile: Tile) -> Tile | None:
        held, registers = tile.elements * tile.vectors, self._held.registers(tile, 1 + tile.prefetches_to_registers)
        if self._works_hard:
            teams = min(tile.teams, max(1, 4 // tile.warps))
            tile = tile._replace(teams=teams, blocks_per_sm=tile.teams // teams)
        if registers > tile.most_registers:
            return None
        is_tight = registers + 3 * held // 2 > tile.most_registers
        # With little held and nothing prefetched, unpacking again only lengthens the live ranges.
        holds_much = tile.prefetches_to_registers or held > 16 or self.problem.options.gates_after
        return tile._replace(stays_packed=is_tight and holds_much)

    def short_backward(self, sums_columns: bool) -> tuple[Tile, Tile] | None:
        """The row tile and the column tile, where reading x and dy twice costs less than a second launch."""
        if sums_columns and (self.transposed or not self._fits_l2(8)):
            return None
        for tile in self._covers(1, 2):
            tile = tile._replace(teams=max(1, 8 // tile.warps))
            # Wide strips make long runs, but all the rows must be in flight at once.
            for lanes, batch in ((32, 1), (8, 1), (8, 4), (4, 4), (2, 4)):
                column = Tile(self.elements, 1, lanes, teams=tile.threads // 32, batch=batch)
                if not sums_columns or self.rows.at_most(column.rows * batch):
                    registers = max(self._held.registers(tile), self._held.registers(column, batch) - 24) - 16
                    if tile.threads <= 512 and (fitted := self._fill_sm(tile, max(registers, 64))):
                        return fitted._replace(stays_packed=tile.elements * tile.vectors > 16), column
                    break
        return None

    def staged(self) -> Tile:
        warps = max(1, min(8, self.gpu.threads_per_block // 32))
        tile = Tile(self.elements, 4, 1 if self.transposed else 32, warps)
        # Strided elements arrive in a register each.
        return self._fill_sm(
            tile, self._held.registers(tile) + (64 if "strided" in self._irregular else 8)
        ) or tile._replace(vectors=2)

    def row_totals(self, spans: int) -> Tile:
        return Tile(4, 1, 32, warps=8) if spans > 128 else Tile(4, 1, min(32, ceil_power_of_two(spans)), teams=4)

    def finish(self, cols: int) -> Tile:
        """Strips narrow enough to give most SMs one."""
        return Tile(4, 1, 32 if cols >= 16384 else 8 if cols >= 2048 else 2, teams=16, batch=3)

    def owns_groups(self, tile: Tile, has_shared_gradient: bool) -> bool:
        """Whether groups are so many and so short that a block's sum down its rows would cost more than the rows."""
        if self.layout.groups == 1:
            return False
        if 2 * self.layout.groups >= self.gpu.sm_count * tile.rows:
            return self.rows.at_most(max(16, 2 * tile.rows))
        return has_shared_gradient and self.rows.at_most(8)  # partial sums for each group would be as large as x

    def most_walkers(self, tile: Tile, spans: int) -> int:
        gpu, layout = self.gpu, self.layout
        sms = gpu.cluster_sms[tile.cluster.bit_length() - 2] if tile.cluster > 1 else gpu.sm_count
        resident, shares = sms // tile.cluster * tile.blocks_per_sm, spans * (1 if tile.owns_groups else layout.groups)
        # Where the shares do not divide the GPU, a few full waves beat one that leaves SMs idle.
        counts = [max(1, waves * resident // shares) for waves in (1, 2, 3, 4)]
        return next((n for n in counts if n * shares >= 0.9 * resident * ceil_div(n * shares, resident)), counts[-1])

    def early_blocks(self, tile: Tile) -> int:
        """How many blocks prefetch while the previous kernel ends. More only add L2 requests: 6.1 against 6.7."""
        block_bytes = tile.rows * tile.span // tile.cluster * self._held.streamed
        # A long kernel's tail has room for a whole wave: 45.6 against 46.2 at 262144 x 128.
        early_bytes = (32 << 10) * (1 if self._stays_in_l2 else 2)
        return self.gpu.dependent_launch * ceil_div(early_bytes, block_bytes) * self.gpu.sm_count


def elements_per_vector(problem: Problem) -> int:
    """As many as make the widest streamed operand's loads 16 bytes, and at least the four that a sum starts with."""
    streamed = [ITEMSIZE[spec.dtype] for name, spec in problem.operands if OPERANDS[name].role is Role.ELEMENTS]
    return 8 if max(streamed) == 2 and problem.accumulator == "float32" else 4
