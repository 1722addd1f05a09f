"""Qwen3-0.6B's whole training step with fuse=True, with its real vocabulary."""

from typing import Any

import torch

from ..harness.section import Rows, Section, Table
from ..harness.variants import LIGER, NAMES, has_liger, variant
from . import model as qwen3

VOCABULARY = 151936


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


def _table(rows: Rows) -> Table:
    yield ["ms", *NAMES]
    for row in rows:
        yield [row["name"], *(f"{row['ms'][name]:.0f}" if name in row["ms"] else "" for name in NAMES)]


SECTION = Section({"Qwen3-0.6B, a training step": _training}, _table)
