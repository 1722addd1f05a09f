"""The census's families with cuda_graphs=True: whose steps are replayed, and whether any goes wrong.

`python -m bench.sections.replay_census llama qwen3` shows single families with their reports.
"""

import collections
import copy
import sys
from collections.abc import Iterator
from typing import Any

import torch

import cupy_rmsnorm.torch as ours

from ..harness.section import Bar, Rows, Section, Table
from . import census

_TOKENS = 10
# Every kind of window fills during a call.
_WINDOWS = {"sliding_window window_size attention_chunk_size sliding_window_size attention_window_size": 8}


def _logits(model: Any) -> torch.Tensor:
    """Of a padded batch and of a plain one. The tokens are forced, so that a tie cannot part two models."""
    tokens = torch.arange(12, device=model.device).view(2, 6) * 7 % 120 + 3
    settings = {"max_new_tokens": _TOKENS, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    logits = []
    for padding in (2, 0):
        mask = torch.ones_like(tokens)
        mask[0, :padding] = 0
        output = model.generate(
            tokens, attention_mask=mask, **settings, prefix_allowed_tokens_fn=lambda _, so_far: [5 + len(so_far)]
        )
        logits += output.logits
    return torch.stack(logits)


def examine(family: str, device: str = "cuda", dtype: torch.dtype = torch.bfloat16) -> dict[str, Any]:
    """A result is right if it is about as near to float32's as stock's is."""
    census.keep_quiet()
    try:
        stock = census.small_model(family, _WINDOWS).to(device, dtype).eval()
        exact = _logits(copy.deepcopy(stock).float())
        allowed = max(2 * (_logits(stock) - exact).norm().item(), 1e-5 * exact.norm().item())
    except Exception as error:  # its own code refuses these sizes, in any way it likes
        return {"skipped": f"{type(error).__name__}: {error}"[:100]}
    report = ours.patch(stock, cuda_graphs=True)
    try:
        is_right = (_logits(stock) - exact).norm().item() <= allowed
    except Exception as error:
        return {"is_right": False, "is_replayed": False, "why": repr(error)[:200], "report": str(report)}
    why = next((line.partition("not: ")[2] for line in str(report).splitlines()[1:2]), "")
    return {"is_right": is_right, "is_replayed": report.share_replayed > 0.85, "why": why, "report": str(report)}


def _measure() -> dict[str, Any]:
    built = {family: row for family, row in census.of_every_family(examine).items() if "skipped" not in row}
    others = collections.defaultdict(list)
    for family, row in built.items():
        if not row["is_replayed"]:
            others[row["why"]].append(family)
    return {
        "families": len(built),
        "replayed": sum(row["is_replayed"] for row in built.values()),
        "wrong": [family for family, row in built.items() if not row["is_right"]],
        "not replayed": others,
    }


def _bars(rows: Rows) -> Iterator[Bar]:
    for row in rows:
        yield Bar("census, families whose steps are replayed", row["replayed"], 100, at_least=True)
        yield Bar("census, families that are wrong with cuda_graphs=True", len(row["wrong"]), 0)


def _table(rows: Rows) -> Table:
    yield ["families", "replayed", "wrong", "not replayed"]
    for row in rows:
        others = sorted(family for families in row["not replayed"].values() for family in families)
        yield [str(row["families"]), str(row["replayed"]), str(len(row["wrong"])), ", ".join(others)]


SECTION = Section({"transformers": _measure}, _table, _bars)

if __name__ == "__main__":
    for each in sys.argv[1:]:
        result = examine(each)
        print(each, result.pop("report", ""), result, sep="\n")
