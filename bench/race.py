"""Timing contestants on one workload, after checking what each computes."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from . import timing
from .contestants import Contestant, Unavailable, by_autograd
from .workloads import Workload

OURS, NO_PDL, STREAM = "ours", "ours without PDL", "stream"
Row = dict[str, Any]


def race(workload: Workload, rivals: Mapping[str, Contestant], without_pdl: bool = False) -> Row:
    """Microseconds by direction and contestant, and the bytes that each direction must move."""
    sets = [workload.inputs()]
    sets += [workload.inputs() for _ in range(timing.set_count(_bytes(sets[0])) - 1)]
    # Some contestants work in place, and only where there is no gradient.
    untouched = sets[0] if workload.has_gradient else [tensor.clone() for tensor in sets[0]]
    for tensor in (tensor for inputs in sets for tensor in inputs):
        tensor.requires_grad_(workload.has_gradient)
    outputs, backward = by_autograd(workload.formula)(*untouched)
    gradients = [[workload.lay_out_gradient(torch.randn_like(y)) for y in outputs] for _ in sets] if backward else []
    expected = [*outputs, *(backward(gradients[0]) if backward else ())]
    row = _streaming(workload, sets, outputs, gradients)
    del outputs, backward
    expected = [tensor.detach() for tensor in expected]

    ours = by_autograd(workload.ours)
    for name, contestant in {**rivals, OURS: ours, **({NO_PDL: ours} if without_pdl else {})}.items():
        with timing.no_dependent_launch() if name == NO_PDL else contextlib.nullcontext():
            try:
                _check(name, contestant, untouched, gradients, expected)
            except (Unavailable, NotImplementedError, AssertionError) as error:
                if contestant is ours:
                    raise
                row["left_out"][name] = str(error)
                continue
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
        "left_out": {},
    }
    row["bytes"]["forward"] = moved = read + _bytes(outputs)
    doubling = _least([functools.partial(torch.mul, x, 2) for x, _ in dense])
    row["forward"][STREAM] = doubling * moved / (2 * one)
    if gradients:
        # With two outputs it is the fused add, which reads only the total and writes one gradient for both inputs.
        row["bytes"]["backward"] = moved = _bytes(outputs) + 2 * (one if len(outputs) == 2 else read)
        adding = _least([functools.partial(torch.add, x, dy) for x, dy in dense])
        row["backward"][STREAM] = adding * moved / (3 * one)
    return row


def _check(
    name: str, contestant: Contestant, inputs: Sequence[Tensor], gradients: Any, expected: Sequence[Tensor]
) -> None:
    outputs, backward = contestant(*(inputs if gradients else [tensor.clone() for tensor in inputs]))
    for found, wanted in zip(
        [*outputs, *(backward(gradients[0]) if backward and gradients else ())], expected, strict=False
    ):
        error = float((found.detach().float() - wanted.float()).norm() / wanted.float().norm())
        assert found.shape == wanted.shape and error < 0.02, f"{name} is wrong: its relative error is {error:.3g}"
