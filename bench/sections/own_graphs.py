"""fuse="always" inside the user's own CUDA graph: an encoder at a fixed shape, and a hand-written decoding loop."""

import copy
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

import cupy_rmsnorm.torch as ours

from ..harness.section import Bar, Rows, Section, Table
from ..harness.timing import elapsed_turns, median_milliseconds, median_ratio
from ..harness.variants import STOCK
from ..models.hub import built, token_ids

GRAPHED, STOCK_GRAPHED = 'fuse="always" in a graph', "stock in a graph"
_BERT, _LOOP = "BERT, 2 × 128", "Qwen3-0.6B, a token with a StaticCache"
# What version 0.3 gained on these models by replaying each block.
_LEAST_SPEEDS = {_BERT: 2.0, _LOOP: 3.0}
Step = Callable[[], torch.Tensor]


def _graphed(step: Step) -> Step:
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        result = step()

    def replay() -> torch.Tensor:
        graph.replay()
        return result

    return replay


@torch.no_grad()
def _race(name: str, step_of: Callable[[Any], Step]) -> dict[str, Any]:
    stock = built(name)
    ours.patch(fused := copy.deepcopy(stock), fuse="always")
    eager, steps = step_of(stock), {STOCK_GRAPHED: step_of(stock), GRAPHED: step_of(fused)}
    eager()  # as each of the others does before it is captured
    calls = {STOCK: eager, **{label: _graphed(step) for label, step in steps.items()}}
    found, wanted = calls[GRAPHED]().float(), calls[STOCK]().float()
    assert (found - wanted).norm() < 0.1 * wanted.norm(), f"{GRAPHED} is wrong"
    times = elapsed_turns(calls, 30)
    return {"ms": median_milliseconds(times), "speed": median_ratio(times, STOCK, GRAPHED)}


def _encoding() -> dict[str, Any]:
    tokens = token_ids(2, 128)
    return _race("BERT", lambda model: lambda: model(tokens).logits)


def _decoding() -> dict[str, Any]:
    prompt, token = token_ids(1, 128), token_ids(1, 1)

    def step_of(model: Any) -> Step:
        cache = importlib.import_module("transformers").StaticCache(model.config, max_cache_len=256)
        model(prompt, past_key_values=cache)
        return lambda: model(token, past_key_values=cache).logits

    return _race("Qwen3-0.6B", step_of)


def _bars(rows: Rows) -> Iterator[Bar]:
    for row in rows:
        yield Bar(
            f"{row['name']}, speed of {GRAPHED} over stock", row["speed"], _LEAST_SPEEDS[row["name"]], at_least=True
        )


def _table(rows: Rows) -> Table:
    names = (STOCK, STOCK_GRAPHED, GRAPHED)
    yield ["ms", *names, "speed over stock"]
    for row in rows:
        yield [row["name"], *(f"{row['ms'][name]:.2f}" for name in names), f"{row['speed']:.1f}"]


SECTION = Section({_BERT: _encoding, _LOOP: _decoding}, _table, _bars)
