"""The norm with its neighbours, as attention and diffusion blocks have it, beside Inductor's compiled formula."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import cupy_rmsnorm.torch as ours

from ..harness import contestants
from ..harness.race import OURS, STREAM, Row, race, totals_bars, totals_table
from ..harness.section import Bar, Rows, Section, Table
from ..harness.workloads import EPS, Workload, llama

STEPWISE, INDUCTOR = "ours, stepwise", "Inductor"


def _rotary(q: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, stepwise: bool = False) -> Tensor:
    rounding: Any = "before_weight" if stepwise else "once"
    return ours.rotary_rms_norm(q, cos, sin, q.shape[-1], weight, EPS, rounding=rounding, stepwise=stepwise)


def _rotary_formula(q: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = (norm := llama(q, weight)).chunk(2, -1)
    return norm * cos + torch.cat([-b, a], -1) * sin


def _modulated(x: Tensor, scale: Tensor, shift: Tensor, stepwise: bool = False) -> Tensor:
    return ours.modulated_norm(x, scale, shift, x.shape[-1], eps=EPS, centered=True, stepwise=stepwise)


def _modulated_formula(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=EPS) * (1 + scale) + shift


def _gated(x: Tensor, residual: Tensor, gate: Tensor, scale: Tensor, shift: Tensor, stepwise: bool = False) -> Any:
    return ours.add_modulated_norm(
        x, residual, scale, shift, x.shape[-1], eps=EPS, x_scale=gate, centered=True, stepwise=stepwise
    )


def _gated_formula(x: Tensor, residual: Tensor, gate: Tensor, scale: Tensor, shift: Tensor) -> Any:
    total = residual + gate * x
    return _modulated_formula(total, scale, shift), total


def _silu(x: Tensor, weight: Tensor) -> Tensor:
    return ours.rms_norm(x, x.shape[1], weight, EPS, axis=1, post_activation="silu")


def _silu_formula(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return F.silu(wide * torch.rsqrt(wide.pow(2).mean(1, keepdim=True) + EPS) * weight.view(-1, 1, 1, 1)).to(x.dtype)


def _named(what: str, shape: tuple[int, ...], limits: tuple[float, float] = (1.12, 1.30), **rest: Any) -> Workload:
    return Workload(f"{what}, {' × '.join(map(str, shape))}", shape, limits=limits, **rest)


def _attention(*shape: int) -> Workload:
    tables = [(shape[1], 1, shape[-1])] * 2
    return _named("RoPE", shape, ours=_rotary, formula=_rotary_formula, parameters=(shape[-1:], *tables), constants=2)


def _adaln(*shape: int) -> Workload:
    parameters = ((shape[0], 1, shape[-1]),) * 2
    return _named("modulated", shape, ours=_modulated, formula=_modulated_formula, parameters=parameters)


def _gated_adaln(*shape: int) -> Workload:
    what, parameters = "gated residual, modulated", ((shape[0], 1, shape[-1]),) * 3
    return _named(what, shape, ours=_gated, formula=_gated_formula, others=1, parameters=parameters, backward_passes=6)


def _vae(*shape: int) -> Workload:
    return _named(
        "channels first, SiLU", shape, (1.35, 1.5), ours=_silu, formula=_silu_formula, parameters=(shape[1:2],)
    )


LARGE = [
    _attention(8, 2048, 16, 128),
    _adaln(2, 4096, 3072),
    _adaln(128, 256, 1152),
    _gated_adaln(2, 4096, 3072),
    _vae(1, 96, 4, 240, 416),
]
FEW_TOKENS = [
    _attention(1, 32, 16, 128),
    _adaln(2, 16, 3072),
    _adaln(4, 8, 1152),
    _gated_adaln(2, 16, 3072),
    _vae(1, 96, 1, 4, 8),
]


def rivals(workload: Workload) -> dict[str, contestants.Contestant]:
    stepwise = {STEPWISE: contestants.by_autograd(functools.partial(workload.ours, stepwise=True))}
    return {INDUCTOR: contestants.inductor(workload)} | ({} if workload.ours is _silu else stepwise)


def _bars(rows: Rows) -> Iterator[Bar]:
    limits = {workload.name: workload.limits for workload in LARGE}
    for row in rows:
        against = {INDUCTOR: (1.0, 1.0)} | ({STREAM: limits[row["name"]]} if row["name"] in limits else {})
        for name in (name for name in (OURS, STEPWISE) if name in row["forward"]):
            yield from totals_bars(f"{row['name']}, {name}", row, name, against)


def _table(rows: Rows) -> Table:
    return totals_table(rows, (STREAM, OURS, STEPWISE, INDUCTOR))


def _measure(workload: Workload) -> Row:
    row = race(workload, rivals(workload))
    assert not row["left_out"], row["left_out"]
    return row


SECTION = Section({each.name: functools.partial(_measure, each) for each in (*LARGE, *FEW_TOKENS)}, _table, _bars)
