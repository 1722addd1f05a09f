"""The worst error of y, dx and dweight against float64, in units in the last place."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..harness import contestants, workloads
from ..harness.race import OURS
from ..harness.section import Bar, Rows, Section, Table

RESULTS = ("y", "dx", "dweight")


def _worst_ulps(found: Tensor, exact: Tensor, cancels: bool) -> float:
    """Where terms cancel, the unit is taken at the row's root mean square if the element is smaller."""
    info = torch.finfo(found.dtype)
    size = torch.maximum(exact.abs(), exact.square().mean(-1, keepdim=True).sqrt()) if cancels else exact.abs()
    unit = torch.exp2(size.clamp(min=info.smallest_normal).log2().floor()) * info.eps
    return float(((found.detach() - exact).abs() / unit).max())


def _measure(workload: workloads.Workload) -> dict[str, Any]:
    torch.manual_seed(0)
    inputs = [tensor.requires_grad_() for tensor in workload.inputs()]
    dy = torch.randn_like(inputs[0])
    x, weight = (tensor.detach().double().requires_grad_() for tensor in inputs)
    y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + workloads.EPS) * weight
    exact = (y.detach(), *torch.autograd.grad(y, (x, weight), dy.double()))
    errors = {}
    everyone = {OURS: contestants.by_autograd(workload.ours), **contestants.peers(workload)}
    for name, contestant in everyone.items():
        try:
            outputs, backward = contestant(*inputs)
        except (contestants.Unavailable, NotImplementedError):
            continue
        found = (*outputs, *(backward([dy]) if backward else ()))
        errors[name] = [_worst_ulps(each, exact[index], cancels=index > 0) for index, each in enumerate(found)]
    errors.pop("FlashInfer PDL", None)
    return {"ulps": errors}


def _bars(rows: Rows) -> Iterator[Bar]:
    for row in rows:
        for result, mine, theirs in zip(RESULTS, row["ulps"][OURS], row["ulps"]["F.rms_norm"], strict=True):
            yield Bar(f"{row['name']} {result}, ulps more than F.rms_norm", mine - theirs, 0.5)


def _table(rows: Rows) -> Table:
    yield ["y / dx / dweight", *(row["name"] for row in rows)]
    for name in dict.fromkeys(name for row in rows for name in row["ulps"]):
        yield [name, *(" / ".join(f"{ulps:.2f}" for ulps in row["ulps"].get(name, ())) or "not run" for row in rows)]


_DTYPES = ("bfloat16", "float16", "float32")
SECTION = Section(
    {
        name: functools.partial(_measure, workloads.Workload(name, (8192, 4096), getattr(torch, name)))
        for name in _DTYPES
    },
    _table,
    _bars,
)
