"""The time that a norm adds between two GEMMs, where its input is in L2 and no neighbour starts early.

Dependent launch loses 0.3 µs here at 2048 × 4096 (H100). It stays on, since it gains 0.6 at 8192 × 2048.
"""

import functools
import statistics
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..harness import contestants, timing, workloads
from ..harness.contestants import Contestant
from ..harness.race import OURS, Row, admitted
from ..harness.section import Bar, Rows, Section, Table

SHAPES = ((1, 4096), (32, 4096), (448, 1024), (2048, 4096), (4096, 3584), (8192, 2048), (16384, 1024))
INNER, BLOCK = 256, "forward, with a residual add"


def _dx(backward: Any, dy: Tensor) -> Any:
    return backward([dy])[0]


def added_times(workload: workloads.Workload, entrants: Mapping[str, Contestant]) -> Row:
    rows, cols = workload.shape
    thin, up, down = (
        torch.randn(s, dtype=workload.dtype, device="cuda") / 16 for s in ((rows, INNER), (INNER, cols), (cols, INNER))
    )
    # Backward reads an x that forward left long ago.
    sets = [workload.leaves() for _ in range(timing.set_count(rows * cols * 2))]
    weight = sets[0][1].detach()

    def between(norm: Callable[[Tensor], Tensor]) -> Tensor:
        return norm(thin @ up) @ down

    def in_block(norm: Callable[[Tensor], Tensor]) -> Tensor:
        x = thin @ up
        return (x + norm(x) @ down @ up) @ down

    def added(around: Any, norms: Mapping[str, list[Any]]) -> dict[str, float]:
        calls = {name: [functools.partial(around, norm) for norm in each] for name, each in norms.items()}
        times = timing.device_turns(calls | {"": [functools.partial(around, lambda x: x)]})
        return {name: times[name] - times[""] for name in norms}

    forwards = {name: [lambda x, run=run: run(x, weight)[0][0]] for name, run in entrants.items()}
    backwards = {
        name: [functools.partial(_dx, run(*inputs)[1]) for inputs in sets]
        for name, run in entrants.items()
        if name in (OURS, "cuDNN")
    }
    return {
        "forward": added(between, forwards),
        BLOCK: added(in_block, forwards),
        "backward": added(between, backwards),
    }


def _measure(workload: workloads.Workload) -> Row:
    entrants, left_out = admitted(workload, contestants.peers(workload))
    return added_times(workload, entrants) | {"left_out": left_out}


def _best(times: Mapping[str, float]) -> tuple[float, str]:
    return min(((time, name) for name, time in times.items() if name != OURS), default=(float("nan"), "none"))


def _ratio(row: Row, what: str) -> float:
    return float(row[what][OURS] / _best(row[what])[0])


def _bars(rows: Rows) -> Iterator[Bar]:
    for row in rows:
        yield Bar(f"{row['name']} forward between GEMMs, over the best peer", _ratio(row, "forward"), 1.04)
        if "cuDNN" in row["backward"]:
            yield Bar(f"{row['name']} backward between GEMMs, over cuDNN", _ratio(row, "backward"), 1.0)
    if len(rows) == len(SHAPES):
        mean = statistics.geometric_mean(_ratio(row, "forward") for row in rows)
        yield Bar("forward between GEMMs, over the best peer: geometric mean", mean, 0.98)


def _table(rows: Rows) -> Table:
    columns = ("forward", BLOCK, "backward")
    yield ["rows × cols", *(f"{what}: ours / best peer" for what in columns)]
    for row in rows:
        best = [(row[what][OURS], *_best(row[what])) for what in columns]
        yield [row["name"], *(f"{ours:.1f} / {time:.1f} {name.removesuffix(' PDL')}" for ours, time, name in best)]
    yield [
        "ratio, geometric mean",
        *(f"{statistics.geometric_mean(_ratio(r, what) for r in rows):.2f}" for what in columns),
    ]


SECTION = Section(
    {w.name: functools.partial(_measure, w) for w in (workloads.plain_rows(*shape) for shape in SHAPES)}, _table, _bars
)
