"""A decoder layer's MLP for a few rows, with the norm, the activation and the add inside the projections."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import cupy_rmsnorm.torch as ours
from cupy_rmsnorm._spec.projection import Projection, named_operands
from cupy_rmsnorm.torch._dispatch.projection import project

from ..harness import timing
from ..harness.race import OURS, STREAM
from ..harness.section import Bar, Rows, Section, Table
from ..harness.workloads import EPS

APART, INDUCTOR = "our norm with cuBLAS", "Inductor, tuned"
Mlp = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]  # of x, the norm's weight, and the three matrices


class Sizes(NamedTuple):
    rows: int
    width: int
    inner: int

    def __str__(self) -> str:
        return f"{self.rows} × {self.width}, inner width {self.inner}"


_SMALL, _LARGE = (1024, 3072), (4096, 14336)
SIZES = {str(each): each for widths in (_SMALL, _LARGE) for each in (Sizes(rows, *widths) for rows in (1, 2, 4, 8, 16))}


def _folded(x: Tensor, weight: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """The two calls that a replayed step makes."""
    hidden: Any = ours.norm_linear(x, weight, [gate, up], glu="silu", eps=EPS, rounding="before_weight")
    return project(Projection().text, named_operands(hidden, None, None, [down], None) | {"addend": x})[0]


def _apart(x: Tensor, weight: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    y = ours.rms_norm(x, x.shape[-1:], weight, EPS, rounding="before_weight")
    return x + F.linear(F.silu(F.linear(y, gate)) * F.linear(y, up), down)


def _formula(x: Tensor, weight: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    wide = x.float()
    y = weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS)).to(x.dtype)
    return x + F.linear(F.silu(F.linear(y, gate)) * F.linear(y, up), down)


def _layer(sizes: Sizes) -> list[Tensor]:
    def draw(*shape: int, scale: float = 1.0) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device="cuda") * scale

    rows, width, inner = sizes
    matrices = [draw(*shape, scale=shape[1] ** -0.5) for shape in ((inner, width), (inner, width), (width, inner))]
    return [draw(rows, width), draw(width), *matrices]


@torch.no_grad()
def _race(sizes: Sizes) -> dict[str, Any]:
    torch.compiler.reset()
    options: dict[str, Any] = {"coordinate_descent_tuning": True, "autotune_local_cache": False}
    compiled = torch.compile(_formula, fullgraph=True, dynamic=False, options=options)
    contestants: dict[str, Mlp] = {OURS: _folded, APART: _apart, INDUCTOR: compiled}
    layers = [_layer(sizes)]
    matrix_bytes = sum(each.nbytes for each in layers[0][2:])
    layers += [_layer(sizes) for _ in range(timing.set_count(matrix_bytes) - 1)]
    wanted = _formula(*layers[0]).float()
    for name, mlp in contestants.items():
        if name == INDUCTOR and sizes.rows == 1:
            timing.wait_for_turn()  # for one row it tunes its own products, and that needs an idle GPU
        assert (mlp(*layers[0]) - wanted).norm() < 0.02 * wanted.norm(), f"{name} is wrong"
    calls = {name: [functools.partial(mlp, *each) for each in layers] for name, mlp in contestants.items()}
    return {"µs": timing.device_turns(calls) | {STREAM: timing.streaming_microseconds(matrix_bytes)}}


def _bars(rows: Rows) -> Iterator[Bar]:
    for row in rows:
        name, sizes, times = row["name"], SIZES[row["name"]], row["µs"]
        least_speeds = {APART: 1.0, INDUCTOR: 1.0}
        if sizes.rows == 1:
            least_speeds = {APART: 2.0 if sizes[1:] == _SMALL else 1.0, INDUCTOR: 1.2}
        for other, least in least_speeds.items():
            yield Bar(f"an MLP of {name}, speed over {other}", times[other] / times[OURS], least, at_least=True)
        if sizes == (1, *_LARGE):
            yield Bar(f"an MLP of {name}, over streaming", times[OURS] / times[STREAM], 1.1)


def _table(rows: Rows) -> Table:
    names = (STREAM, OURS, APART, INDUCTOR)
    yield ["µs", *names]
    for row in rows:
        yield [row["name"], *(f"{row['µs'][name]:.1f}" for name in names)]


SECTION = Section({name: functools.partial(_race, each) for name, each in SIZES.items()}, _table, _bars)
