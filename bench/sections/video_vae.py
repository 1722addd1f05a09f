"""Wan's VAE, decoding 9 frames of 480p."""

import copy
import functools
import importlib
from collections.abc import Iterator
from typing import Any

import torch

import cupy_rmsnorm.torch as ours

from ..harness.section import Bar, Rows, Section, Table
from ..harness.timing import busy_microseconds
from ..harness.variants import FUSED, PATCH, STOCK

_NAMES = (STOCK, PATCH, FUSED)


@torch.no_grad()
def _decoding() -> dict[str, Any]:
    with torch.device("cuda"):
        stock = importlib.import_module("diffusers").AutoencoderKLWan().bfloat16().eval()
        latents = torch.randn(1, 16, 3, 60, 104, dtype=torch.bfloat16)
    models = {STOCK: stock, PATCH: copy.deepcopy(stock), FUSED: copy.deepcopy(stock)}
    exact = copy.deepcopy(stock).float().decode(latents.float()).sample
    for name in (PATCH, FUSED):
        ours.patch(models[name], fuse=name == FUSED)
    errors = {name: (each.decode(latents).sample - exact).norm() for name, each in models.items()}
    assert all(error < 1.5 * errors[STOCK] for error in errors.values()), f"the errors are {errors}"
    times = busy_microseconds({name: functools.partial(each.decode, latents) for name, each in models.items()}, 3)
    return {"ms": {name: each["all"] / 1000 for name, each in times.items()}}


def _bars(rows: Rows) -> Iterator[Bar]:
    for row in rows:
        yield Bar(f"{row['name']}, speed over stock", row["ms"][STOCK] / row["ms"][FUSED], 1.3, at_least=True)


def _table(rows: Rows) -> Table:
    yield ["ms", *_NAMES]
    for row in rows:
        yield [row["name"], *(f"{row['ms'][name]:.0f}" for name in _NAMES)]


SECTION = Section({"Wan's VAE, 9 frames of 480p": _decoding}, _table, _bars)
