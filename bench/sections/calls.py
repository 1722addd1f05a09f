"""fuse=True on the calls that users make, with every argument at its default, in elapsed time."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

import cupy_rmsnorm.torch as ours

from ..harness.section import Bar, Rows, Section, Table
from ..harness.timing import elapsed_turns, median_milliseconds, median_ratio
from ..harness.variants import FUSED, PATCH, STOCK
from ..models.hub import built, generate, token_ids

NO_CACHE = "fuse=True, use_cache=False"
Step = Callable[[Any], torch.Tensor]


def _training(batch: int, length: int, **settings: Any) -> Step:
    tokens = token_ids(batch, length)

    def step(model: Any) -> torch.Tensor:
        loss = model(tokens, labels=tokens, **settings).loss
        loss.backward()
        model.zero_grad()
        return loss.detach()  # type: ignore[no-any-return]

    return step


def _inference(batch: int, length: int, **settings: Any) -> Step:
    tokens = token_ids(batch, length)
    return torch.no_grad()(lambda model: model(tokens, **settings).logits)


def _one_image() -> Step:
    image = torch.randn(1, 3, 224, 224, device="cuda", dtype=torch.bfloat16)
    return torch.no_grad()(lambda model: model(image).last_hidden_state)


def _generating(batch: int) -> Step:
    """It gives the first new token's logits, which no earlier choice of a token can change."""
    prompt, settings = token_ids(batch, 32), {"output_logits": True, "return_dict_in_generate": True}
    return lambda model: generate(model, prompt, 4, **settings).logits[0]  # type: ignore[attr-defined]


def _measure(name: str, make_step: Callable[[], Step], turns: int, trains: bool = False) -> dict[str, Any]:
    stock, step = built(name).train(trains), make_step()
    models = {STOCK: stock, PATCH: copy.deepcopy(stock), FUSED: copy.deepcopy(stock)}
    ours.patch(models[PATCH])
    report = ours.patch(models[FUSED], fuse=True)
    results = {}
    for variant, model in models.items():
        torch.manual_seed(0)
        results[variant] = step(model).float()
        assert (results[variant] - results[STOCK]).norm() < 0.05 * results[STOCK].norm(), f"{variant} is wrong"
    times = elapsed_turns({variant: functools.partial(step, model) for variant, model in models.items()}, turns)
    ratios = {other: median_ratio(times, FUSED, other) for other in (STOCK, PATCH)}
    return {"ms": median_milliseconds(times), "over": ratios, "share_fused": report.share_fused}


def _with_and_without_a_cache() -> dict[str, Any]:
    report = ours.patch(model := built("Qwen3-0.6B").train(), fuse=True)
    steps = {FUSED: _training(8, 2048), NO_CACHE: _training(8, 2048, use_cache=False)}
    times = elapsed_turns({name: functools.partial(step, model) for name, step in steps.items()}, 7)
    ratios = {NO_CACHE: median_ratio(times, FUSED, NO_CACHE)}
    return {"ms": median_milliseconds(times), "over": ratios, "share_fused": report.share_fused}


def _row(name: str, make_step: Callable[..., Step], *sizes: int, turns: int) -> Callable[[], dict[str, Any]]:
    return functools.partial(_measure, name, functools.partial(make_step, *sizes), turns, trains=make_step is _training)


PREFILL = "Qwen3-0.6B, prefill of 2 × 8192"
_JOBS = {
    "Qwen3-0.6B, generate, batch 1": _row("Qwen3-0.6B", _generating, 1, turns=31),
    "Qwen3-0.6B, generate, batch 16": _row("Qwen3-0.6B", _generating, 16, turns=31),
    "Qwen3-0.6B, training, 1 × 512": _row("Qwen3-0.6B", _training, 1, 512, turns=15),
    "Qwen3.5, training, 2 × 512": _row("Qwen3.5", _training, 2, 512, turns=15),
    "BERT, inference, 2 × 128": _row("BERT", _inference, 2, 128, turns=150),
    "ModernBERT, inference, 2 × 128": _row("ModernBERT", _inference, 2, 128, turns=80),
    "BERT, training, 2 × 512": _row("BERT", _training, 2, 512, turns=80),
    "DINOv2-B, one image": _row("DINOv2-B", _one_image, turns=150),
    "Qwen3-0.6B, training, 8 × 2048": _with_and_without_a_cache,
    PREFILL: _row("Qwen3-0.6B", functools.partial(_inference, logits_to_keep=1), 2, 8192, turns=5),
}


def _bars(rows: Rows) -> Iterator[Bar]:
    for row in rows:
        if row["name"] == PREFILL:
            yield Bar(f"{PREFILL}, speed over {PATCH}", 1 / row["over"][PATCH], 1.1, at_least=True)
        else:
            yield Bar(f"{row['name']}, {FUSED} over the fastest other", max(row["over"].values()), 1.03)


def _table(rows: Rows) -> Table:
    names = (STOCK, PATCH, FUSED, NO_CACHE)
    yield ["ms", *names, f"{FUSED} over the fastest other", "block calls fused"]
    for row in rows:
        cells = [f"{row['ms'][name]:.1f}" if name in row["ms"] else "" for name in names]
        yield [row["name"], *cells, f"{max(row['over'].values()):.3f}", f"{row['share_fused']:.0%}"]


SECTION = Section(_JOBS, _table, _bars)
