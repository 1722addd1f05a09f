"""The sections that time kernels on the device, with their bars and their tables."""

import functools
import itertools
import math
import statistics
from collections.abc import Iterator, Sequence

from ..harness import contestants, workloads
from ..harness.race import NO_PDL, OURS, STREAM, Row, race
from ..harness.section import Bar, Section, Table
from ..harness.workloads import Workload
from . import layouts

DIRECTIONS = ("forward", "backward")
EAGER = "eager formula"
_LARGE = 30_000_000  # elements
_WIDEST_OF_A_MODEL = 32768


def _directions(row: Row) -> list[str]:
    return [direction for direction in DIRECTIONS if row[direction]]


def peers_of(row: Row, direction: str) -> dict[str, float]:
    return {name: time for name, time in row[direction].items() if name not in (OURS, NO_PDL, STREAM, EAGER)}


def _ratio(row: Row, direction: str, other: str) -> float:
    return float(row[direction][OURS] / row[direction][other])


def _both(row: Row, name: str) -> str:
    return " / ".join(f"{row[d][name]:.1f}" if name in row[d] else "none" for d in _directions(row))


def _near_stream(row: Row, limits: Sequence[float]) -> Iterator[Bar]:
    for direction, limit in zip(_directions(row), limits, strict=False):
        yield Bar(f"{row['name']} {direction}, over streaming", _ratio(row, direction, STREAM), limit)


def _near_peers(row: Row) -> Iterator[Bar]:
    for direction in _directions(row):
        yield Bar(
            f"{row['name']} {direction}, over the best peer", row[direction][OURS] / _best(row, direction)[1], 1.02
        )


def _best(row: Row, direction: str) -> tuple[str, float]:
    return min(peers_of(row, direction).items(), key=lambda item: item[1])


def _best_times(row: Row) -> str:
    best = [_best(row, direction) for direction in _directions(row)]
    return " / ".join(f"{time:.1f} {name.removesuffix(' PDL')}" for name, time in best)


def _over_best(row: Row) -> str:
    ratios = [row[direction][OURS] / _best(row, direction)[1] for direction in _directions(row)]
    return " / ".join(f"**{ratio:.2f}**" if round(ratio, 2) > 1 else f"{ratio:.2f}" for ratio in ratios)


def _over_stream(row: Row) -> str:
    return " / ".join(f"{_ratio(row, direction, STREAM):.2f}" for direction in _directions(row))


def speedup(rows: Sequence[Row], ours: str = OURS, over: str | None = None) -> float:
    """Forward plus backward, against `over` or each shape's best single peer: the geometric mean."""

    def total(row: Row, name: str) -> float:
        return float(row["forward"][name] + row["backward"][name])

    return statistics.geometric_mean(
        min(total(row, name) for name in ([over] if over else peers_of(row, "backward"))) / total(row, ours)
        for row in rows
    )


def _standard(workload: Workload) -> Row:
    rivals = contestants.peers(workload) | {EAGER: contestants.by_autograd(workloads.llama)}
    return race(workload, rivals, without_pdl=True)


def _standard_bars(rows: Sequence[Row]) -> Iterator[Bar]:
    for row in rows:
        yield from _near_peers(row)
        if math.prod(row["shape"]) >= 14_000_000 and row["shape"][1] <= 8192 and row["shape"][1] % 8 == 0:
            yield from _near_stream(row, (1.10, 1.25))
        if math.prod(row["shape"]) >= _LARGE and row["shape"][1] <= _WIDEST_OF_A_MODEL:
            yield from _near_stream(row, (1.15, 1.30) if row["shape"][1] % 8 else (1.05, 1.10))
    if len(rows) == len(workloads.STANDARD):
        yield Bar("forward plus backward, speed over the best single peer", speedup(rows), 1.15, at_least=True)


def _standard_table(rows: Sequence[Row]) -> Table:
    columns = (STREAM, OURS, NO_PDL, "F.rms_norm", EAGER)
    yield ["rows × cols", *columns, "best peer", "ours over best peer"]
    for row in rows:
        yield [row["name"], *(_both(row, name) for name in columns), _best_times(row), _over_best(row)]
    large = [row for row in rows if math.prod(row["shape"]) >= _LARGE]
    for label, chosen in (
        ("all", rows),
        ("the large", large),
        ("the smaller", [row for row in rows if row not in large]),
    ):
        if chosen:
            means = (f"{speedup(chosen, name):.2f}" for name in columns)
            yield [f"speed over the best single peer: {label} {len(chosen)}", *means, "1.00", ""]


def _cliff_bars(rows: Sequence[Row]) -> Iterator[Bar]:
    limits = {workload.name: workload.limits for workload in (*_CLIFFS, *layouts.WORKLOADS)}
    for row in rows:
        yield from _near_stream(row, limits[row["name"]])


def _cliff_table(rows: Sequence[Row]) -> Table:
    yield ["input", "ours over stream"]
    yield from ([row["name"], _over_stream(row)] for row in rows)


def _fusion(workload: Workload) -> Row:
    if workload.ours is workloads.add_in_place:  # as FlashInfer's always is
        return race(
            workload, {"FlashInfer": contestants.flashinfer(False), "FlashInfer PDL": contestants.flashinfer(True)}
        )
    rivals = {"Inductor": contestants.inductor(workload)}
    if workload.ours is workloads.add:
        rivals |= {"QuACK": contestants.quack, "Liger": contestants.by_autograd(contestants.liger)}
    return race(workload, rivals)


def _fusion_bars(rows: Sequence[Row]) -> Iterator[Bar]:
    for row in rows:
        yield from _near_peers(row) if peers_of(row, "forward") else ()
        yield from _near_stream(row, (1 / 0.90, 1 / 0.85)) if row["shape"][0] > 32 else ()


def _mxfp8_bars(rows: Sequence[Row]) -> Iterator[Bar]:
    for row in rows:
        yield from _near_stream(row, (1.1,))
        yield Bar(f"{row['name']} forward, over Inductor", _ratio(row, "forward", "Inductor"), 1.0)


def _peer_table(rows: Sequence[Row]) -> Table:
    yield ["input", OURS, "over stream", "over the best peer"]
    for row in rows:
        peers = dict.fromkeys(_best(row, d)[0].removesuffix(" PDL") for d in _directions(row) if peers_of(row, d))
        over_peers = f"{_over_best(row)} ({', '.join(peers)})" if peers else ""
        yield [row["name"], _both(row, OURS), _over_stream(row), over_peers]


def _layer_norm(workload: Workload) -> Row:
    return race(workload, {"F.layer_norm": contestants.by_autograd(workloads.torch_layer_norm)})


def _layer_norm_bars(rows: Sequence[Row]) -> Iterator[Bar]:
    for row in rows:
        yield from _near_stream(row, (1.10, 1.25))
        yield from (
            Bar(f"{row['name']} {d}, over F.layer_norm", _ratio(row, d, "F.layer_norm"), 1.0) for d in DIRECTIONS
        )


def _scaling_bars(rows: Sequence[Row]) -> Iterator[Bar]:
    for usual, tenfold in itertools.pairwise(rows):
        yield from (Bar(f"ten times the rows, {d}", tenfold[d][OURS] / usual[d][OURS], 10.0) for d in DIRECTIONS)


def _jobs(measure: workloads.Function, chosen: Sequence[Workload]) -> dict[str, workloads.Function]:
    return {workload.name: functools.partial(measure, workload) for workload in chosen}


_CLIFFS = [*workloads.WIDTHS, *workloads.LAYOUTS, *workloads.AWKWARD]
SECTIONS = {
    "standard": Section(_jobs(_standard, workloads.STANDARD), _standard_table, _standard_bars),
    "cliffs": Section(_jobs(lambda workload: race(workload, {}), _CLIFFS), _cliff_table, _cliff_bars),
    "layouts": Section(_jobs(lambda workload: race(workload, {}), layouts.WORKLOADS), _cliff_table, _cliff_bars),
    "scaling": Section(_jobs(lambda workload: race(workload, {}), workloads.SCALING), _cliff_table, _scaling_bars),
    "fusions": Section(_jobs(_fusion, workloads.FUSIONS), _peer_table, _fusion_bars),
    "mxfp8": Section(_jobs(_fusion, workloads.MXFP8), _peer_table, _mxfp8_bars),
    "layer_norm": Section(_jobs(_layer_norm, workloads.LAYER_NORMS), _peer_table, _layer_norm_bars),
}
