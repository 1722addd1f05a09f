"""End to end: a training step, and eager decoding, of a model shaped like Qwen3-0.6B."""

import copy
import functools
import importlib
import importlib.util
import statistics
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F

import cupy_rmsnorm.torch as ours

from ..harness.section import Bar, Rows, Section, Table
from ..harness.timing import elapsed_milliseconds, host_turns
from ..models.qwen import BATCH, TOKENS, VOCABULARY, stock_model

PATCHED, LEAN = "patched", "patched, memory_efficient"


def check_against(stock: Any, variants: Mapping[str, Any], tokens: torch.Tensor) -> None:
    """Each variant's logits and gradients must be about as near to float32's as stock's are."""

    def results(model: Any) -> dict[str, torch.Tensor]:
        output, parameters = model(tokens, labels=tokens, use_cache=False), list(model.parameters())
        gradients = torch.autograd.grad(output.loss, parameters, allow_unused=True, materialize_grads=True)
        of_norms, others = ([g.flatten() for g in gradients if (g.ndim == 1) == is_norm] for is_norm in (True, False))
        return {"logits": output.logits, "norms' gradients": torch.cat(of_norms), "gradients": torch.cat(others)}

    exact = results(copy.deepcopy(stock).float())
    allowed = {what: 1.5 * (found - exact[what]).norm() for what, found in results(stock).items()}
    for name, model in variants.items():
        for what, found in results(model).items():
            assert (found - exact[what]).norm() < allowed[what], f"{name} computes other {what}"


def _replacing(forward: Callable[[Any, torch.Tensor], Any]) -> Callable[[Any], None]:
    def replace(model: Any) -> None:
        norm = type(model.model.norm)
        replacement = type(norm.__name__, (norm,), {"forward": forward})
        for module in (module for module in model.modules() if type(module) is norm):
            module.__class__ = replacement

    return replace


def _variants() -> dict[str, Callable[[Any], object]]:
    variants: dict[str, Callable[[Any], object]] = {
        "stock": lambda model: None,
        "F.rms_norm": _replacing(lambda m, x: F.rms_norm(x, x.shape[-1:], m.weight, m.variance_epsilon)),
    }
    if importlib.util.find_spec("liger_kernel"):
        liger = importlib.import_module("liger_kernel.ops").LigerRMSNormFunction
        variants["Liger"] = _replacing(lambda m, x: liger.apply(x, m.weight, m.variance_epsilon))
    return variants | {PATCHED: ours.patch, LEAN: functools.partial(ours.patch, memory_efficient=True)}


def train(model: Any, tokens: torch.Tensor) -> dict[str, float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)

    def step() -> None:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    torch.cuda.reset_peak_memory_stats()
    milliseconds = min(elapsed_milliseconds(step, repeats=2) for _ in range(2))
    return {"ms": milliseconds, "peak_bytes": torch.cuda.max_memory_allocated()}


def _measure() -> dict[str, Any]:
    torch.cuda.empty_cache()
    stock, tokens = stock_model(), torch.randint(VOCABULARY, (BATCH, TOKENS), device="cuda")

    def variant(change: Callable[[Any], object]) -> Any:
        change(model := copy.deepcopy(stock))
        return model

    training = {name: train(variant(change), tokens) for name, change in _variants().items()}

    def decode(model: Any, cache: Any) -> None:
        model(tokens[:1, :1], past_key_values=cache)
        cache.crop(-1)

    models = {name: variant(change).eval() for name, change in _variants().items()}
    check_against(stock, models, tokens[:2, :256])
    with torch.inference_mode():
        calls: dict[str, Any] = {
            name: functools.partial(decode, model, model(tokens[:1, :128]).past_key_values)
            for name, model in models.items()
        }
        turns = host_turns(calls, repeats=1, turns=150)
    # The least times of two copies of one model differ by up to 2%; the median ratio within a turn, by under 1%.
    ratios = {name: [a / b for a, b in zip(times, turns["F.rms_norm"], strict=True)] for name, times in turns.items()}
    decoding = {
        name: {"us": statistics.median(turns[name]), "ratio": statistics.median(ratios[name])} for name in turns
    }
    return {"training": training, "decoding": decoding}


def _bars(rows: Rows) -> Iterator[Bar]:
    training, decoding = rows[0]["training"], rows[0]["decoding"]
    yield Bar("training, speed over stock", training["stock"]["ms"] / training[PATCHED]["ms"], 1.6, at_least=True)
    for name in ("F.rms_norm", "Liger") if "Liger" in training else ("F.rms_norm",):
        yield Bar(f"training, time over {name}'s", training[PATCHED]["ms"] / training[name]["ms"], 1.0)
        yield Bar(
            f"memory_efficient, peak over {name}'s", training[LEAN]["peak_bytes"] / training[name]["peak_bytes"], 0.999
        )
    yield Bar("decoding, time over F.rms_norm's", decoding[PATCHED]["ratio"], 1.02)


def _table(rows: Rows) -> Table:
    yield ["norm", "training step, ms", "peak memory, GiB", "one token, ms", "one token, over F.rms_norm"]
    for name, found in rows[0]["training"].items():
        token = rows[0]["decoding"][name]
        yield [
            name,
            f"{found['ms']:.1f}",
            f"{found['peak_bytes'] / 2**30:.1f}",
            f"{token['us'] / 1000:.1f}",
            f"{token['ratio']:.3f}",
        ]


SECTION = Section({"Qwen3-0.6B": _measure}, _table, _bars)
