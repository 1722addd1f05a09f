"""Whole models with fuse=True: Qwen3-0.6B's training step, with its real vocabulary, and Wan's VAE."""

import copy
import functools
import importlib
from collections.abc import Iterator
from typing import Any

import torch

import cupy_rmsnorm.torch as ours

from ..harness.section import Bar, Rows, Section, Table
from ..harness.timing import busy_microseconds
from ..harness.variants import FUSED, LIGER, NAMES, PATCH, STOCK, has_liger, variant
from . import model as qwen3

VOCABULARY, VAE = 151936, "Wan's VAE, 9 frames of 480p, exact=False"


def _training() -> dict[str, Any]:
    stock, times = qwen3.stock_model(VOCABULARY), {}
    tokens = torch.randint(VOCABULARY, (qwen3.BATCH, qwen3.TOKENS), device="cuda")
    for name in (name for name in NAMES if name != LIGER or has_liger()):
        torch.compiler.reset()
        torch.cuda.empty_cache()
        model, active = variant(name, stock, lambda model: model.model.layers)
        # Checked at the size that is timed, so that nothing is compiled twice. Liger gives no logits.
        wanted = _norms_gradients(stock, tokens)
        with active():
            assert (_norms_gradients(model, tokens) - wanted).norm() < 0.1 * wanted.norm(), f"{name} is wrong"
            times[name] = qwen3.train(model, tokens)["ms"]
    return {"ms": times} | ({} if has_liger() else {"left_out": {LIGER: "not installed"}})


def _norms_gradients(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    loss = model(tokens, labels=tokens, use_cache=False).loss
    return torch.cat(torch.autograd.grad(loss, [each for each in model.parameters() if each.ndim == 1])).float()


@torch.no_grad()
def _decoding() -> dict[str, Any]:
    with torch.device("cuda"):
        stock = importlib.import_module("diffusers").AutoencoderKLWan().bfloat16().eval()
        latents = torch.randn(1, 16, 3, 60, 104, dtype=torch.bfloat16)
    models = {STOCK: stock, PATCH: copy.deepcopy(stock), FUSED: copy.deepcopy(stock)}
    exact = copy.deepcopy(stock).float().decode(latents.float()).sample
    for name in (PATCH, FUSED):
        ours.patch(models[name], exact=False, fuse=name == FUSED)
    errors = {name: (each.decode(latents).sample - exact).norm() for name, each in models.items()}
    assert all(error < 1.5 * errors[STOCK] for error in errors.values()), f"the errors are {errors}"
    times = busy_microseconds({name: functools.partial(each.decode, latents) for name, each in models.items()}, 3)
    return {"ms": {name: each["all"] / 1000 for name, each in times.items()}}


def _bars(rows: Rows) -> Iterator[Bar]:
    for times in (row["ms"] for row in rows if row["name"] == VAE):
        yield Bar(f"{VAE}, speed over stock", times[STOCK] / times[FUSED], 1.3, at_least=True)


def _table(rows: Rows) -> Table:
    yield ["ms", *NAMES]
    for row in rows:
        yield [row["name"], *(f"{row['ms'][name]:.0f}" if name in row["ms"] else "" for name in NAMES)]


SECTION = Section({"Qwen3-0.6B, a training step": _training, VAE: _decoding}, _table, _bars)
