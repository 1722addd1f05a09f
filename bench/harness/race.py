"""Timing contestants on one workload, after checking what each computes."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from . import timing
from .contestants import Contestant, Unavailable, by_autograd
from .section import Bar, Rows, Table
from .workloads import MOST_ERROR, Workload

OURS, NO_PDL, STREAM = "ours", "ours without PDL", "stream"
Row = dict[str, Any]


def admitted(workload: Workload, rivals: Mapping[str, Contestant]) -> tuple[dict[str, Contestant], dict[str, str]]:
    """Ours and the rivals that compute the formula, and for each other rival the reason that it is left out."""
    inputs = workload.leaves()
    outputs, backward = by_autograd(workload.formula)(*inputs)
    gradients = [workload.lay_out_gradient(torch.randn_like(y)) for y in outputs] if backward else []
    expected = [tensor.detach() for tensor in (*outputs, *(backward(gradients) if backward else ()))]
    entrants, left_out = {**rivals, OURS: by_autograd(workload.ours)}, {}
    for name, contestant in entrants.items():
        try:
            _check(name, contestant, inputs, gradients, expected, MOST_ERROR if name == OURS else workload.peers_error)
        except (Unavailable, NotImplementedError, AssertionError) as error:
            if name == OURS:
                raise
            left_out[name] = str(error)
    return {name: each for name, each in entrants.items() if name not in left_out}, left_out


def race(workload: Workload, rivals: Mapping[str, Contestant], without_pdl: bool = False) -> Row:
    """Microseconds by direction and contestant, and the bytes that each direction must move."""
    entrants, left_out = admitted(workload, rivals)
    sets = [workload.leaves()]
    sets += [workload.leaves() for _ in range(timing.set_count(_bytes(sets[0])) - 1)]
    outputs, backward = by_autograd(workload.formula)(*sets[0])
    gradients = [[workload.lay_out_gradient(torch.randn_like(y)) for y in outputs] for _ in sets] if backward else []
    row: Row = _streaming(workload, sets, outputs, gradients) | {"left_out": left_out}
    del outputs, backward

    for name, contestant in (entrants | ({NO_PDL: entrants[OURS]} if without_pdl else {})).items():
        with timing.no_dependent_launch() if name == NO_PDL else contextlib.nullcontext():
            row["forward"][name] = timing.device_microseconds([functools.partial(contestant, *each) for each in sets])
            backwards = [contestant(*inputs)[1] for inputs in sets]
            calls = [functools.partial(call, dy) for call, dy in zip(backwards, gradients, strict=False) if call]
            if calls:
                row["backward"][name] = timing.device_microseconds(calls)
    return row


def _bytes(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors)


def _least(calls: Sequence[Callable[[], object]]) -> float:
    """The ceiling is timed straight after the last workload's memory is freed, and a slow reading would flatter us."""
    return min(timing.device_microseconds(calls) for _ in range(3))


def _streaming(workload: Workload, sets: Sequence[Sequence[Tensor]], outputs: Sequence[Tensor], gradients: Any) -> Row:
    """`x * 2` and `x + dy` on dense tensors, scaled to the bytes of activations that the workload must move."""
    dense = [[torch.randn(workload.shape, dtype=workload.dtype, device="cuda") for _ in range(2)] for _ in sets]
    one, read = _bytes(dense[0][:1]), _bytes(sets[0][: 1 + workload.others])
    row: Row = {
        "name": workload.name,
        "shape": workload.shape,
        "bytes": {},
        "forward": {},
        "backward": {},
    }
    weights = _bytes(sets[0][1 + workload.others :]) * workload.counts_parameters
    row["bytes"]["forward"] = moved = read + weights + _bytes(outputs)
    doubling = _least([functools.partial(torch.mul, x, 2) for x, _ in dense])
    row["forward"][STREAM] = doubling * moved / (2 * one)
    if gradients:
        # With two outputs it is the fused add, which reads only the total and writes one gradient for both inputs.
        moved = _bytes(outputs) + 2 * (one if len(outputs) == 2 else read) + 2 * weights
        row["bytes"]["backward"] = moved = one * (workload.backward_passes or 0) or moved
        adding = _least([functools.partial(torch.add, x, dy) for x, dy in dense])
        row["backward"][STREAM] = adding * moved / (3 * one)
    return row


def _check(
    name: str, contestant: Contestant, inputs: Sequence[Tensor], gradients: Any, expected: Sequence[Tensor], most: float
) -> None:
    # Some contestants work in place, and only where there is no gradient.
    outputs, backward = contestant(*(inputs if gradients else [tensor.clone() for tensor in inputs]))
    for found, wanted in zip(
        [*outputs, *(backward(gradients) if backward and gradients else ())], expected, strict=False
    ):
        error = float((found.detach().float() - wanted.float()).norm() / wanted.float().norm())
        assert found.shape == wanted.shape and error < most, f"{name} is wrong: its relative error is {error:.3g}"


# ---- For sections that judge forward, and forward plus backward.


def _totals(row: Row, name: str) -> tuple[float, float]:
    return row["forward"][name], row["forward"][name] + row["backward"][name]


def totals_bars(label: str, row: Row, name: str, limits: Mapping[str, Sequence[float]]) -> Iterator[Bar]:
    """`limits` has the two for each contestant that `name` is held against."""
    for other, most in limits.items():
        for part, what in enumerate(("forward", "forward plus backward")):
            yield Bar(
                f"{label}, {what}, over {other}", _totals(row, name)[part] / _totals(row, other)[part], most[part]
            )


def totals_table(rows: Rows, names: Sequence[str]) -> Table:
    yield ["forward / forward plus backward", *names]
    for row in rows:
        yield [row["name"], *("{:.1f} / {:.1f}".format(*_totals(row, n)) if n in row["forward"] else "" for n in names)]
