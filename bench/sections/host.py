"""Time spent in Python and the driver, at width 1024, where the GPU waits for the host."""

import functools
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

import cupy_rmsnorm
import cupy_rmsnorm.torch as ours
from cupy_rmsnorm._arrays.run import run
from cupy_rmsnorm._runtime.compiler import cupy

from ..harness.section import Bar, Rows, Section, Table
from ..harness.timing import TURNS, elapsed_turns, host_microseconds
from ..harness.workloads import EPS

SHAPE, CHAIN = (8, 28, 1024), 20
_UNSEEN = 20  # row counts in each turn
_NORMS: dict[str, Any] = {"ours": ours.rms_norm, "other": F.rms_norm}
_FIRST_CALL = """
import time, cupy, torch, cupy_rmsnorm.torch as ours
x = torch.ones(8, 28, 1024, dtype=torch.bfloat16, device="cuda")
torch.cuda.synchronize()
start = time.perf_counter()
ours.rms_norm(x, (1024,), x[0, 0])
torch.cuda.synchronize()
print(time.perf_counter() - start)
"""


def _tensor(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda", requires_grad=True)


def _forward(records: bool) -> dict[str, Any]:
    x, weight = _tensor(*SHAPE), _tensor(SHAPE[-1])
    calls: dict[str, Any] = {name: functools.partial(norm, x, SHAPE[-1:], weight, EPS) for name, norm in _NORMS.items()}
    with torch.set_grad_enabled(records):
        return {"against": "F.rms_norm", "limit": None if records else 0.85, **host_microseconds(calls, 200)}


def _chain() -> dict[str, Any]:
    x, dy, weights = _tensor(*SHAPE), _tensor(*SHAPE).detach(), [_tensor(SHAPE[-1]) for _ in range(CHAIN)]

    def step(norm: Any) -> None:
        hidden = x
        for weight in weights:
            hidden = norm(hidden, SHAPE[-1:], weight, EPS)
        torch.autograd.grad(hidden, [x, *weights], dy)

    times = host_microseconds({name: functools.partial(step, norm) for name, norm in _NORMS.items()}, 10)
    return {"against": "F.rms_norm", "limit": 1.15, **{name: time / CHAIN for name, time in times.items()}}


def _unseen_rows(*arrays: Any) -> Callable[[], Any]:
    """A function that gives the arrays' first rows, and never the same number of them twice."""
    counts = random.Random(0).sample(range(2, 2 + TURNS * _UNSEEN), TURNS * _UNSEEN)
    return iter([[array[:rows] for array in arrays] for rows in counts]).__next__


def _unseen(trains: bool) -> dict[str, Any]:
    whole, weight = _tensor(2 + TURNS * _UNSEEN, SHAPE[-1]).detach(), _tensor(SHAPE[-1])

    def call(norm: Any, rows: Callable[[], Any]) -> None:
        x, dy = rows()
        if trains:
            torch.autograd.grad(norm(x.requires_grad_(), SHAPE[-1:], weight, EPS), (x, weight), dy)
        else:
            norm(x, SHAPE[-1:], weight, EPS)

    calls: dict[str, Any] = {
        name: functools.partial(call, norm, _unseen_rows(whole, whole.clone())) for name, norm in _NORMS.items()
    }
    with torch.set_grad_enabled(trains):
        with cupy_rmsnorm.warm_up():
            call(ours.rms_norm, lambda: (whole[:], whole.clone()))
        return {"against": "F.rms_norm", "limit": 1.5 if trains else 1.25, **host_microseconds(calls, _UNSEEN)}


def _unseen_from_cupy() -> dict[str, Any]:
    whole, weight = cupy().ones((2 + TURNS * _UNSEEN, SHAPE[-1]), "float32"), cupy().ones(SHAPE[-1], "float32")
    with cupy_rmsnorm.warm_up():
        cupy_rmsnorm.rms_norm(whole, weight)
    rows, same = _unseen_rows(whole), whole[:224]
    calls = {
        "ours": lambda: cupy_rmsnorm.rms_norm(rows()[0], weight),
        "other": lambda: cupy_rmsnorm.rms_norm(same, weight),
    }
    return {"against": "a repeated call", "limit": 1.5, **host_microseconds(calls, _UNSEEN)}


def _compiled(trains: bool) -> dict[str, Any]:
    x, dy = _tensor(224, SHAPE[-1]), _tensor(224, SHAPE[-1]).detach()
    weights = [_tensor(SHAPE[-1]) for _ in range(CHAIN)]
    matrices = [(_tensor(SHAPE[-1], SHAPE[-1]).detach() / 32).requires_grad_() for _ in range(CHAIN)]

    def chain(norm: Any, hidden: torch.Tensor) -> torch.Tensor:
        for weight, matrix in zip(weights, matrices, strict=True):
            hidden = norm(hidden, SHAPE[-1:], weight, EPS) @ matrix
        return hidden

    def step(compiled: Any) -> Any:
        return torch.autograd.grad(compiled(x), [x, *weights, *matrices], dy) if trains else compiled(x)

    torch.compiler.reset()
    compiled = {
        "ours": torch.compile(lambda x: chain(ours.rms_norm, x), fullgraph=True),
        "other": torch.compile(lambda x: chain(F.rms_norm, x), fullgraph=True),
    }
    with torch.set_grad_enabled(trains):
        times = host_microseconds({name: functools.partial(step, each) for name, each in compiled.items()}, 3)
    return {"against": "F.rms_norm", "limit": 1.25, **{name: time / CHAIN for name, time in times.items()}}


def _from_cupy() -> dict[str, Any]:
    xp = cupy()
    x, weight = xp.ones(SHAPE, "float32"), xp.ones(SHAPE[-1], "float32")
    calls = {
        "ours": lambda: cupy_rmsnorm.rms_norm(x, weight),
        "other": lambda: x / xp.sqrt(xp.mean(x * x, axis=-1, keepdims=True) + EPS) * weight,
    }
    return {"against": "the formula in CuPy", "limit": 1 / 3, **host_microseconds(calls, 100)}


def _checked_from_cupy(direction: str) -> dict[str, Any]:
    """What it costs that a forward is remembered, or that a backward is checked against it."""
    x, weight = cupy().ones(SHAPE, "float32"), cupy().ones(SHAPE[-1], "float32")
    function: Any = getattr(cupy_rmsnorm, f"rms_norm_{direction}")
    arrays = (x, weight) if direction == "forward" else (x, x, cupy_rmsnorm.rms_norm_forward(x, weight)[1], weight)

    def unchecked(*args: object, **kwargs: object) -> object:
        request = function.__wrapped__(*args, **kwargs)
        return request.returned(run(request.options, request.arrays, request.results, request.labels))

    calls: dict[str, Any] = {
        "ours": functools.partial(function, *arrays),
        "other": functools.partial(unchecked, *arrays),
    }
    return {"against": "the call without the check", "limit": 1.1, **host_microseconds(calls, 100)}


def _vjp_from_cupy(shape: tuple[int, ...]) -> dict[str, Any]:
    """Both directions, until the device has finished them."""
    x, weight = cupy().ones(shape, "float16"), cupy().ones(shape[-1], "float16")

    def steps(copy: bool) -> None:
        for _ in range(CHAIN):
            cupy_rmsnorm.vjp(cupy_rmsnorm.rms_norm, x, weight, copy=copy)[1](x)

    times = elapsed_turns({"ours": lambda: steps(copy=True), "other": lambda: steps(copy=False)}, TURNS)
    return {"against": "copy=False", "limit": None, **{name: min(each) / CHAIN for name, each in times.items()}}


def _first_call() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"CUPY_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
        seconds = float(subprocess.check_output([sys.executable, "-c", _FIRST_CALL], env=environment))
    return {"against": "one second", "limit": 1.0, "ours": seconds * 1e6, "other": 1e6}


def _bars(rows: Rows) -> Iterator[Bar]:
    for row in rows:
        if row["limit"]:
            yield Bar(f"host time, {row['name']}, over {row['against']}", row["ours"] / row["other"], row["limit"])


def _table(rows: Rows) -> Table:
    yield ["call", "ours", "against", "its time", "ratio"]
    for row in rows:
        ours, other = (f"{row[name]:.1f}" if row[name] < 1000 else f"{row[name]:,.0f}" for name in _NORMS)
        yield [row["name"], ours, row["against"], other, f"{row['ours'] / row['other']:.2f}"]


SECTION = Section(
    {
        "forward, no gradient": functools.partial(_forward, False),
        "forward, recorded for backward": functools.partial(_forward, True),
        f"forward plus backward, each of a chain of {CHAIN}": _chain,
        "forward, a new row count on every call": functools.partial(_unseen, False),
        "forward plus backward, a new row count on every call": functools.partial(_unseen, True),
        f"compiled forward, each of a chain of {CHAIN} with matmuls": functools.partial(_compiled, False),
        "compiled forward plus backward, each of that chain": functools.partial(_compiled, True),
        "forward from CuPy, float32": _from_cupy,
        "forward from CuPy, a new row count on every call": _unseen_from_cupy,
        "rms_norm_forward from CuPy": functools.partial(_checked_from_cupy, "forward"),
        "rms_norm_backward from CuPy": functools.partial(_checked_from_cupy, "backward"),
        "vjp and its backward from CuPy, float16": functools.partial(_vjp_from_cupy, SHAPE),
        "the same at 16384 × 4096, in elapsed time": functools.partial(_vjp_from_cupy, (16384, 4096)),
        "first call, with an empty kernel cache": _first_call,
    },
    _table,
    _bars,
)
