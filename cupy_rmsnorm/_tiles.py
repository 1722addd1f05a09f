"""Which tile suits a width on a GPU. No tile changes the bits of y or dx, so these rules are about speed alone.

Figures are microseconds for bfloat16 on an H100, unless they say otherwise.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ._dtypes import ITEMSIZE
from ._layout import Layout
from ._operands import OPERANDS, Role
from ._problem import Problem

# What an SM should have on its way from memory. Backward at 16384 x 4096 takes 138 with this and 146 with twice it.
BYTES_IN_FLIGHT = 32 << 10
# A stack of teams adds its column sums through shared memory, of which a block has 48 KB.
_MOST_STACKED_WARPS = 20


@dataclasses.dataclass(frozen=True)
class GpuLimits:
    arch: int  # compute capability, as in 90
    sm_count: int
    threads_per_sm: int
    l2_bytes: int
    cluster_sms: tuple[int, ...] = ()  # how many SMs whole clusters of 2, 4 and 8 blocks can fill
    dependent_launch: bool = False
    threads_per_block: int = 1024  # a row that needs more takes a cluster, or the staged path


class Tile(NamedTuple):
    """The first six are explained in kernels_cu/tile.cuh."""

    elements: int
    vectors: int
    lanes: int
    warps: int = 1
    teams: int = 1
    cluster: int = 1
    blocks_per_sm: int = 1  # caps the registers
    stays_packed: bool = False  # unpack twice, to save registers
    prefetches_to_registers: bool = False
    batch: int = 1  # rows in flight for each thread of a column sum

    @property
    def threads(self) -> int:
        return 32 * self.warps * self.teams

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


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two_above(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


class Tiler:
    """`access` says how each operand in rows is reached: "aligned", "shifted" or "strided"."""

    def __init__(self, problem: Problem, layout: Layout, gpu: GpuLimits, access: dict[str, str]) -> None:
        self.problem, self.layout, self.gpu = problem, layout, gpu
        self.elements = elements_per_vector(problem)
        self.transposed = layout.is_transposed and not problem.options.block_size
        self.clusters = (1,) if self.transposed else (1, 2, 4, 8)[: 1 + len(gpu.cluster_sms)]
        self.x_bytes = layout.rows * layout.groups * layout.cols * ITEMSIZE[problem["x"].dtype]

        # Bytes of registers for each element that a thread holds.
        sizes = {name: ITEMSIZE[problem[name].dtype] for name in access}
        self._wide = wide = ITEMSIZE[problem.accumulator]
        self._streamed = sum(sizes.get(name, 0) for name in ("x", "residual", "gate", "dy", "dtotal"))
        self._resident = sizes.get("weight", 0) + sizes.get("bias", 0) + wide * len({"dweight", "dbias"} & set(sizes))
        self._irregular = {how for name, how in access.items() if OPERANDS[name].role is Role.ELEMENTS} - {"aligned"}
        self._shifted = "shifted" in access.values()

    def _registers(self, tile: Tile, copies: int = 1) -> int:
        """An estimate, which tests/test_compilation.py holds against the compiler's count."""
        options, held = self.problem.options, tile.elements * tile.vectors
        data = held * (self._resident + copies * self._streamed) // 4
        if self.problem.backward:
            working = (
                40 + 24 * bool(options.activation) + 16 * options.from_output + 8 * (len(self.layout.row_shape) > 1)
            )
        else:
            working = 24 + 8 * (bool(options.activation) or options.centered)
            data = max(data, held * 5 // 4 if held > 16 else 16)  # what unpacking and packing take
        return (
            data
            + working * self._wide // 4
            + self._shifted * (16 if self.problem.backward or held > 16 else 0)
            + 32 * (len(self.layout.col_shape) > 1)
        )

    def _fill_sm(self, tile: Tile, registers: int) -> Tile | None:
        """As many blocks as fit an SM, or None if not even one does."""
        warps_per_sm = min(4 * (512 // (ceil_div(registers, 8) * 8)), self.gpu.threads_per_sm // 32)
        blocks = min(16, warps_per_sm * 32 // tile.threads)
        return tile._replace(blocks_per_sm=blocks) if blocks and registers <= 255 else None

    def _covers(self, cluster: int, preferred: int) -> Iterator[Tile]:
        """Tiles that hold a whole row: least padding first, then `preferred` vectors a thread."""
        needed, tiles = ceil_div(self.layout.cols, self.elements), []
        if cluster > 1 and needed < 64 * cluster:  # each block of a cluster should have a warp's worth at least
            return iter(())
        # Fewer than four lanes a row make short runs: width 64 takes 40 with two and 34 with four (H200).
        least_lanes = max(min(4, power_of_two_above(needed)), (self.problem.options.block_size or 0) // self.elements)
        for vectors in (preferred, 6 - preferred, 8):
            lanes = 1 if self.transposed else min(32, max(least_lanes, power_of_two_above(ceil_div(needed, vectors))))
            warps = ceil_div(needed, lanes * vectors * cluster)
            # Only a warp that has the row to itself may hold a number of vectors that is no power of two.
            vectors = ceil_div(needed, lanes) if warps * cluster == 1 else vectors
            if vectors * self.elements <= 40 and 32 * warps <= self.gpu.threads_per_block:
                tiles.append(Tile(self.elements, vectors, lanes, warps, cluster=cluster))
        return iter(sorted(dict.fromkeys(tiles), key=lambda tile: tile.span))

    def forward(self) -> Tile | None:
        # Few rows want the shortest chain of work in each thread; many want bytes in flight.
        is_small = self.x_bytes <= self.gpu.l2_bytes // 12
        # Small blocks overlap better, even at the price of a cluster: width 16384 takes 65 against 67 (H200).
        for most_threads in (512 if is_small else 320, 1024):
            for cluster in self.clusters:
                for tile in self._covers(cluster, 2 if is_small else 4):
                    if tile.warps * cluster == 1:  # a GPU starts under one block a nanosecond
                        tile = tile._replace(teams=4 if is_small else 8)
                    if tile.threads <= most_threads and (fitted := self._fill_sm(tile, self._registers(tile))):
                        return fitted._replace(stays_packed=tile.elements * tile.vectors > 16)
        return None

    def backward(self) -> Tile | None:
        """One block an SM: each block costs a row of partial sums."""
        cols, enough = self.layout.cols, BYTES_IN_FLIGHT // (2 * ITEMSIZE[self.problem["x"].dtype])
        options = self.problem.options
        is_light = not (options.activation or options.centered or "dtotal" in self.problem)
        is_wide = cols >= 512 * self.elements and is_light
        preferred = 4 if is_wide or self.transposed else 2
        # Two blocks that share a row halve the partial sums: 8192 x 8192 takes 135.8 against 138.2.
        wants_pairs = is_wide and not self._irregular and self.x_bytes > self.gpu.l2_bytes // 2
        clusters = sorted(self.clusters, key=lambda size: wants_pairs and size != 2)
        # Realigning a prefetched row would wait for it, a gate spills, and groups take 135 through L2 against 144.
        prefetches = (False,) if self._irregular or options.activation or self.layout.groups > 1 else (True, False)
        # The first round insists on a tile that keeps the SM busy; the second takes any that fits.
        for is_choosy in (True, False):
            for to_registers, cluster in itertools.product(prefetches, clusters):
                if is_choosy and cols / cluster > 1.5 * enough:
                    continue
                for tile in self._covers(cluster, preferred):
                    wanted = max(round(enough * cluster / (cols * tile.rows)), 8 if tile.warps == 1 else 1)
                    wanted = max(1, min(wanted, _MOST_STACKED_WARPS // tile.warps))
                    least = max(round(0.75 * wanted), ceil_div(8, tile.warps)) if is_choosy else 1
                    for teams in range(wanted, least - 1, -1):
                        if fitted := self._fit_walker(tile._replace(teams=teams, prefetches_to_registers=to_registers)):
                            return fitted
        return None

    def _fit_walker(self, tile: Tile) -> Tile | None:
        held, registers = tile.elements * tile.vectors, self._registers(tile, 1 + tile.prefetches_to_registers)
        # Realigning is long work between barriers, which separate blocks overlap: 70 against 76 at 4099 (H200).
        if "shifted" in self._irregular and tile.warps >= 8:
            tile = tile._replace(teams=1, blocks_per_sm=tile.teams)
        if registers > tile.most_registers:
            return None
        is_tight = registers + 3 * held // 2 > tile.most_registers
        # With little held and nothing prefetched, unpacking again only lengthens the live ranges.
        holds_much = tile.prefetches_to_registers or held > 16 or self.problem.options.gates_after
        return tile._replace(stays_packed=is_tight and holds_much)

    def short_backward(self, sums_columns: bool) -> tuple[Tile, Tile] | None:
        """The row tile and the column tile, where reading x and dy twice costs less than a second launch."""
        if sums_columns and (self.transposed or self.x_bytes > self.gpu.l2_bytes // 8):
            return None
        for tile in self._covers(1, 2):
            tile = tile._replace(teams=max(1, 8 // tile.warps))
            # Wide strips make long runs, but all the rows must be in flight at once.
            for lanes, batch in ((32, 1), (8, 1), (8, 4), (4, 4), (2, 4)):
                column = Tile(self.elements, 1, lanes, teams=tile.threads // 32, batch=batch)
                if not sums_columns or self.layout.rows <= column.rows * batch:
                    registers = max(self._registers(tile), self._registers(column, batch) - 24) - 16
                    if tile.threads <= 512 and (fitted := self._fill_sm(tile, max(registers, 64))):
                        return fitted._replace(stays_packed=tile.elements * tile.vectors > 16), column
                    break
        return None

    def staged(self) -> Tile:
        warps = max(1, min(8, self.gpu.threads_per_block // 32))
        tile = Tile(self.elements, 4, 1 if self.transposed else 32, warps)
        # Strided elements arrive in a register each.
        return self._fill_sm(
            tile, self._registers(tile) + (64 if "strided" in self._irregular else 8)
        ) or tile._replace(vectors=2)

    def row_totals(self, spans: int) -> Tile:
        return Tile(4, 1, 32, warps=8) if spans > 128 else Tile(4, 1, min(32, power_of_two_above(spans)), teams=4)

    def finish(self, cols: int) -> Tile:
        """Strips narrow enough to give most SMs one."""
        return Tile(4, 1, 32 if cols >= 16384 else 8 if cols >= 2048 else 2, teams=16, batch=3)

    def walkers(self, tile: Tile, spans: int) -> int:
        gpu, layout = self.gpu, self.layout
        sms = gpu.cluster_sms[tile.cluster.bit_length() - 2] if tile.cluster > 1 else gpu.sm_count
        resident, shares = sms // tile.cluster * tile.blocks_per_sm, layout.groups * spans
        # Where the shares do not divide the GPU, a few full waves beat one that leaves SMs idle.
        counts = [max(1, waves * resident // shares) for waves in (1, 2, 3, 4)]
        best = next((n for n in counts if n * shares >= 0.9 * resident * ceil_div(n * shares, resident)), counts[-1])
        # An idle block would still write a row of partial sums.
        return min(best, ceil_div(layout.rows, tile.rows))

    def early_blocks(self, tile: Tile) -> int:
        """How many blocks prefetch while the previous kernel ends. More only add L2 requests: 6.1 against 6.7."""
        block_bytes = tile.rows * tile.span // tile.cluster * self._streamed
        # A long kernel's tail has room for a whole wave: 45.6 against 46.2 at 262144 x 128.
        early_bytes = BYTES_IN_FLIGHT * (2 if self.x_bytes > self.gpu.l2_bytes // 2 else 1)
        return self.gpu.dependent_launch * ceil_div(early_bytes, block_bytes) * self.gpu.sm_count


def elements_per_vector(problem: Problem) -> int:
    """As many as make the widest streamed operand's loads 16 bytes, and at least the four that a sum starts with."""
    streamed = [ITEMSIZE[spec.dtype] for name, spec in problem.operands if OPERANDS[name].role is Role.ELEMENTS]
    return 8 if max(streamed) == 2 and problem.accumulator == "float32" else 4
