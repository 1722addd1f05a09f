"""cuda_graphs=True beside stock's default `generate`, and the static cache with its automatic compilation."""

import copy
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

import cupy_rmsnorm.torch as ours

from .hub_models import built, generate, token_ids
from .section import Bar, Rows, Section, Table
from .timing import besides_compiling, elapsed_turns, median_milliseconds, median_ratio, wait_for_turn
from .variants import FUSED, PATCH, STOCK

REPLAYED, TOKENS = "cuda_graphs=True", 48
COSTS, STATIC, BERT = "Qwen3-0.6B, costs", "Qwen3-0.6B, batch 1, static cache, compiled", "BERT, inference, 2 × 128"


def _variants(stock: Any) -> dict[str, Any]:
    models = {STOCK: stock, PATCH: copy.deepcopy(stock), REPLAYED: copy.deepcopy(stock)}
    ours.patch(models[PATCH])
    ours.patch(models[REPLAYED], cuda_graphs=True)
    return models


def _raced(calls: dict[str, Callable[[], object]], turns: int, per: int) -> dict[str, Any]:
    times = elapsed_turns(calls, turns)
    speeds = {other: median_ratio(times, other, REPLAYED) for other in (STOCK, PATCH)}
    return {"ms": {name: each / per for name, each in median_milliseconds(times).items()}, "speed": speeds}


def _logits(model: Any, prompt: torch.Tensor) -> torch.Tensor:
    """Of a late step. The tokens are forced, so that a tie cannot send two models different ways."""
    settings = {"output_logits": True, "return_dict_in_generate": True, "prefix_allowed_tokens_fn": lambda *_: [2000]}
    return generate(model, prompt, 8, **settings).logits[-1]  # type: ignore[attr-defined, no-any-return]


def _generating(name: str, batch: int, length: int = 32, has_lora: bool = False) -> dict[str, Any]:
    stock, prompt = built(name), token_ids(batch, length)
    if has_lora:
        peft = importlib.import_module("peft")
        stock = peft.get_peft_model(stock, peft.LoraConfig(target_modules="all-linear", r=16)).eval()
    models = _variants(stock)
    found, wanted = (_logits(models[each], prompt) for each in (REPLAYED, PATCH))
    assert (found - wanted).norm() < 0.05 * wanted.norm(), f"{REPLAYED} is wrong"
    return _raced(
        {each: functools.partial(generate, model, prompt, TOKENS) for each, model in models.items()}, 3, TOKENS
    )


@torch.no_grad()
def _encoding() -> dict[str, Any]:
    models, tokens = _variants(built("BERT")), token_ids(2, 128)
    for _ in range(5):
        found, wanted = (models[each](tokens).logits.float() for each in (REPLAYED, STOCK))
    assert (found - wanted).norm() < 0.05 * wanted.norm(), f"{REPLAYED} is wrong"
    return _raced({each: functools.partial(model, tokens) for each, model in models.items()}, 50, 1)


def _seconds(model: Any, batch: int, length: int, **settings: Any) -> float:
    return besides_compiling(lambda: generate(model, token_ids(batch, length), 16, **settings).tolist())[1]


def _costs() -> dict[str, Any]:
    """Each is over stock's time for the same call. What torch's libraries prepare for a new size is paid beforehand."""
    stock, seconds = built("Qwen3-0.6B"), {}
    ours.patch(model := copy.deepcopy(stock), cuda_graphs=True)
    wait_for_turn()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for what, sizes in {"first generate": (1, 32), "new batch size": (16, 32), "new prompt length": (16, 45)}.items():
        _seconds(stock, *sizes)
        seconds[what] = _seconds(model, *sizes) - _seconds(stock, *sizes)
    torch.cuda.empty_cache()
    return {"seconds": seconds, "megabytes": (torch.cuda.memory_reserved() - before) / 1e6}


def _compiled() -> dict[str, Any]:
    torch.compiler.reset()
    stock, prompt = built("Qwen3-0.6B"), token_ids(1, 32)
    ours.patch(fused := copy.deepcopy(stock), fuse=True)
    models = {STOCK: stock, FUSED: fused}
    calls = {
        name: functools.partial(generate, each, prompt, TOKENS, cache_implementation="static")
        for name, each in models.items()
    }
    first = {name: besides_compiling(call)[1] for name, call in calls.items()}
    times = elapsed_turns(calls, 21)
    per_token = {name: each / TOKENS for name, each in median_milliseconds(times).items()}
    return {"ms": per_token, "first": first, "over": median_ratio(times, FUSED, STOCK)}


# Each row's job, whose speed it must beat, and by how much.
_RACES: dict[str, tuple[Callable[[], dict[str, Any]], str, float]] = {
    "Qwen3-0.6B, batch 1": (functools.partial(_generating, "Qwen3-0.6B", 1), STOCK, 3),
    "Qwen3-0.6B, batch 16": (functools.partial(_generating, "Qwen3-0.6B", 16), STOCK, 3),
    "Gemma3-1B, past its window": (functools.partial(_generating, "Gemma3-1B", 1, length=600), STOCK, 3),
    "Llama-3.2-1B": (functools.partial(_generating, "Llama-3.2-1B", 1), STOCK, 2.2),
    "a small Qwen3-MoE": (functools.partial(_generating, "Qwen3-MoE", 1), PATCH, 1),
    "Qwen3-0.6B with an unmerged LoRA": (functools.partial(_generating, "Qwen3-0.6B", 1, has_lora=True), PATCH, 1),
    BERT: (_encoding, STOCK, 1.5),
}
_MOST_SECONDS = {"first generate": 6, "new batch size": 2, "new prompt length": 0}


def _bars(rows: Rows) -> Iterator[Bar]:
    for row in rows:
        if (name := row["name"]) == COSTS:
            for what, limit in _MOST_SECONDS.items():
                yield Bar(f"{REPLAYED}, seconds that a {what} adds", row["seconds"][what], limit)
            yield Bar(f"{REPLAYED}, megabytes held at batch 1 and 16", row["megabytes"], 200)
        elif name == STATIC:
            yield Bar(f"{STATIC}, {FUSED} over stock", row["over"], 1.01)
        else:
            _, other, speed = _RACES[name]
            yield Bar(f"{name}, speed of {REPLAYED} over {other}", row["speed"][other], speed, at_least=True)


def _table(rows: Rows) -> Table:
    names = (STOCK, PATCH, FUSED, REPLAYED)
    yield ["ms a token, or a call", *names, f"speed of {REPLAYED} over stock"]

    def cells(found: dict[str, float]) -> list[str]:
        return [f"{found[name]:.1f}" if name in found else "" for name in names]

    for row in rows:
        if row["name"] == COSTS:
            for what, seconds in row["seconds"].items():
                yield [f"Qwen3-0.6B, seconds that a {what} adds", *cells({REPLAYED: seconds}), ""]
            yield ["Qwen3-0.6B, MB held at batch 1 and 16", *cells({REPLAYED: row["megabytes"]}), ""]
        elif row["name"] == STATIC:
            yield [STATIC, *cells(row["ms"]), ""]
            yield ["the same, seconds of its first call", *cells(row["first"]), ""]
        else:
            yield [row["name"], *cells(row["ms"]), f"{row['speed'][STOCK]:.2f}"]


SECTION = Section({COSTS: _costs, **{name: race[0] for name, race in _RACES.items()}, STATIC: _compiled}, _table, _bars)
