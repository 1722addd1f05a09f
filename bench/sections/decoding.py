"""`generate` with cuda_graphs=True, beside stock and beside the static cache with its automatic compilation."""

import contextlib
import copy
import functools
import importlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

import cupy_rmsnorm
import cupy_rmsnorm.torch as ours

from ..harness.section import Bar, Rows, Section, Table
from ..harness.timing import besides_compiling, elapsed_turns, median_ratio, streaming_microseconds, wait_for_turn
from ..harness.variants import FUSED, STOCK
from ..models.hub import built, generate, token_ids

REPLAYED, STOCKS_BEST, WHOLE = (
    "cuda_graphs=True",
    "stock, cuDNN's attention off",
    "the same, with the prompt and the recording",
)
WEIGHTS = "streaming its weights"
TOKENS, _STOCKS_TOKENS, _STATIC_TOKENS, _TURNS = 256, 12, 48, 3
STATIC = "Qwen3-0.6B, static cache, compiled"
_SHORT_CALLS = (1, 2, 3, 4, 8)


class Request(NamedTuple):
    """One row's calls. A bar that is None does not apply."""

    model: str
    batch: int = 1
    length: int = 128
    samples: bool = False
    has_lora: bool = False
    most_ms: float | None = None
    least_speed: float | None = None  # over stock at its best


_REQUESTS = {
    "Qwen3-0.6B": Request("Qwen3-0.6B", most_ms=1.6),
    "Qwen3-0.6B, a prompt of 4096": Request("Qwen3-0.6B", length=4096, most_ms=1.9),
    "Qwen3-0.6B, 16 padded prompts, sampling": Request("Qwen3-0.6B", batch=16, samples=True, most_ms=3.5),
    "Gemma3-1B, past its window": Request("Gemma3-1B", length=600, most_ms=2.4, least_speed=8),
    "Llama-3.2-1B": Request("Llama-3.2-1B", most_ms=1.6, least_speed=6),
    "Qwen3-8B": Request("Qwen3-8B", most_ms=6.5, least_speed=4.5),
    "a small Qwen3-MoE": Request("Qwen3-MoE", least_speed=1),
    "Qwen3-0.6B with an unmerged LoRA": Request("Qwen3-0.6B", has_lora=True, least_speed=1),
}


class Clock:
    """A streamer that notes when the call began, and when each token reached the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass

    def milliseconds_a_token(self, after: int) -> float:
        """Of the tokens that follow the first `after`."""
        return 1000 * (self.times[-1] - self.times[after]) / (len(self.times) - 1 - after)


class Caller:
    """Each call has a prompt of a new length, and none of its steps has a length that an earlier stock call had."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._lengths = itertools.count(request.length)

    def call(self, model: Any, tokens: int, **settings: Any) -> tuple[float, Clock]:
        """The milliseconds of the whole call, and its tokens' times."""
        batch, length, clock = self._request.batch, next(self._lengths), Clock()
        prompt = token_ids(batch, length)
        padding = torch.arange(batch, device="cuda")[:, None] * length // (2 * batch)
        mask = (torch.arange(length, device="cuda") >= padding).long()
        torch.cuda.synchronize()
        start = time.perf_counter()
        generate(
            model, prompt, tokens, attention_mask=mask, do_sample=self._request.samples, streamer=clock, **settings
        )
        torch.cuda.synchronize()
        return 1000 * (time.perf_counter() - start), clock

    def skip(self, lengths: int) -> None:
        for _ in range(lengths):
            next(self._lengths)


@contextlib.contextmanager
def _without_cudnns_attention() -> Iterator[None]:
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def _twins(name: str, has_lora: bool = False) -> tuple[Any, Any, ours.PatchReport]:
    """The patched model, the stock one whose weights it shares, and the report."""
    stock = built(name)
    if has_lora:
        peft = importlib.import_module("peft")
        stock = peft.get_peft_model(stock, peft.LoraConfig(target_modules="all-linear", r=16)).eval()
    replayed = copy.deepcopy(stock, {id(each): each for each in stock.parameters()})
    return replayed, stock, ours.patch(replayed, cuda_graphs=True)


def _check_logits(replayed: Any, stock: Any, request: Request) -> None:
    """Of a late step. The tokens are forced, so that a tie cannot send two models different ways."""
    prompt = token_ids(request.batch, request.length - 16)
    settings = {"output_logits": True, "return_dict_in_generate": True, "prefix_allowed_tokens_fn": lambda *_: [2000]}
    found, wanted = (generate(each, prompt, 8, **settings).logits[-1] for each in (replayed, stock))  # type: ignore[attr-defined]
    error = (found - wanted).norm() / wanted.norm()
    assert error < 0.1, f"{REPLAYED} is {error:.0%} off"


def _race(request: Request) -> dict[str, Any]:
    """A token's time is that of the steps after a call's first few. `_costs` holds what those first ones take."""
    replayed, stock, report = _twins(request.model, request.has_lora)
    _check_logits(replayed, stock, request)
    caller = Caller(request)
    times: dict[str, list[float]] = {REPLAYED: [], WHOLE: [], STOCKS_BEST: [], STOCK: []}
    with cupy_rmsnorm.warm_up():
        caller.call(replayed, 8)
    wait_for_turn()
    for _ in range(_TURNS):
        whole, clock = caller.call(replayed, TOKENS)
        times[REPLAYED].append(clock.milliseconds_a_token(after=4))
        times[WHOLE].append(whole / TOKENS)
        with _without_cudnns_attention():
            times[STOCKS_BEST].append(caller.call(stock, _STOCKS_TOKENS)[1].milliseconds_a_token(after=1))
        times[STOCK].append(caller.call(stock, _STOCKS_TOKENS)[1].milliseconds_a_token(after=1))
        caller.skip(_STOCKS_TOKENS)
    assert report.share_replayed > 0.98, str(report)
    milliseconds = {name: statistics.median(each) for name, each in times.items()}
    milliseconds[WEIGHTS] = streaming_microseconds(_bytes_of_a_token(stock)) / 1000
    return {"ms": milliseconds, "speed": median_ratio(times, STOCKS_BEST, REPLAYED)}


def _bytes_of_a_token(model: Any) -> int:
    """Of the weights that it reads: no table of embeddings unless the head shares it, and only the chosen experts."""
    table, config = model.get_input_embeddings().weight, model.config
    total = 0 if table is model.get_output_embeddings().weight else -table.nbytes
    for name, weight in model.named_parameters():
        share = config.num_experts_per_tok / config.num_experts if ".experts." in name else 1
        total += weight.nbytes * share
    return int(total)


def _costs(name: str) -> dict[str, Any]:
    replayed, stock, _ = _twins(name)
    caller = Caller(Request(name))
    caller.call(stock, 8)  # torch's libraries load
    wait_for_turn()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    with _without_cudnns_attention():
        first, stocks = (besides_compiling(functools.partial(caller.call, each, 16))[1] for each in (replayed, stock))
        torch.cuda.empty_cache()
        megabytes = (torch.cuda.memory_reserved() - before) / (1 << 20)
        recording = statistics.median(_recording_in_tokens(caller, replayed, stock) for _ in range(5))
        short = {STOCKS_BEST: _short_calls(caller, replayed, stock)}
    short[STOCK] = _short_calls(caller, replayed, stock)
    return {"first call": first - stocks, "MiB": megabytes, "recording": recording, "short": short}


def _recording_in_tokens(caller: Caller, replayed: Any, stock: Any) -> float:
    """The rehearsed step and the captured one, in stock's tokens."""
    _prompt, first, _second, third, *_ = caller.call(replayed, 16)[1].times
    return 1000 * (third - first) / caller.call(stock, _STOCKS_TOKENS)[1].milliseconds_a_token(after=1)


def _short_calls(caller: Caller, replayed: Any, stock: Any) -> dict[str, float]:
    """Our time over stock's, for calls that may take many tokens and stop after a few, as at an end of text."""

    def milliseconds(model: Any, count: int) -> float:
        steps = itertools.count(1)

        def stop(tokens: torch.Tensor, scores: object) -> torch.Tensor:
            return torch.full_like(tokens[:, 0], next(steps) == count, dtype=torch.bool)

        whole = caller.call(model, TOKENS, stopping_criteria=[stop])[0]
        caller.skip(count)
        return whole

    ratios = {}
    for count in _SHORT_CALLS:
        turns = [milliseconds(replayed, count) / milliseconds(stock, count) for _ in range(_TURNS)]
        ratios[str(count)] = statistics.median(turns)
    return ratios


def _compiled() -> dict[str, Any]:
    """One prompt serves every call, since a longer one would be compiled for anew."""
    torch.compiler.reset()
    stock, prompt = built("Qwen3-0.6B"), token_ids(1, 32)
    ours.patch(fused := copy.deepcopy(stock), fuse=True)
    models = {STOCK: stock, FUSED: fused}
    calls = {
        name: functools.partial(generate, each, prompt, _STATIC_TOKENS, cache_implementation="static")
        for name, each in models.items()
    }
    first = {name: besides_compiling(call)[1] for name, call in calls.items()}
    whole_calls = elapsed_turns(calls, 21)
    per_token: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(7):
        for name, call in calls.items():
            call(streamer=(clock := Clock()))
            per_token[name].append(clock.milliseconds_a_token(after=4))
    milliseconds = {name: statistics.median(each) for name, each in per_token.items()}
    return {"ms": milliseconds, "first": first, "over": median_ratio(whole_calls, FUSED, STOCK)}


def _bars(rows: Rows) -> Iterator[Bar]:
    for row in rows:
        if (name := row["name"]) == STATIC:
            yield Bar(f"{STATIC}, {FUSED} over stock", row["over"], 1.01)
            continue
        request = _REQUESTS[name]
        if request.most_ms is not None:
            yield Bar(f"{name}, ms a token with {REPLAYED}", row["ms"][REPLAYED], request.most_ms)
        if request.least_speed is not None:
            yield Bar(
                f"{name}, speed of {REPLAYED} over stock's best", row["speed"], request.least_speed, at_least=True
            )


def _table(rows: Rows) -> Table:
    names = (STOCK, STOCKS_BEST, REPLAYED, WHOLE, WEIGHTS)
    yield ["ms a token", *names, "speed over stock's best"]
    for row in rows:
        if row["name"] == STATIC:
            for name, label in ((STOCK, STATIC), (FUSED, f"the same with {FUSED}")):
                label += f", after {row['first'][name]:.0f} s"
                label += f"; whole calls take {row['over']:.2f} times as long" if name == FUSED else ""
                yield [label, f"{row['ms'][name]:.2f}", *[""] * len(names)]
        else:
            yield [row["name"], *(f"{row['ms'][name]:.2f}" for name in names), f"{row['speed']:.1f}"]


def _costs_bars(rows: Rows) -> Iterator[Bar]:
    for row in rows:
        name = row["name"]
        yield Bar(f"{name}, seconds that the first generate adds", row["first call"], 6)
        yield Bar(f"{name}, MiB that stay after generate", row["MiB"], 64)
        yield Bar(f"{name}, a recording in stock's tokens", row["recording"], 3)
        for flags, ratios in row["short"].items():
            yield Bar(f"{name}, the slowest short call over {flags}", max(ratios.values()), 1)


def _costs_table(rows: Rows) -> Table:
    counts = " / ".join(map(str, _SHORT_CALLS))
    yield [
        "model",
        "seconds that the first call adds",
        "MiB that stay",
        "a recording, in stock's tokens",
        f"calls of {counts} tokens, over stock",
        "the same with cuDNN's attention off",
    ]
    for row in rows:
        short = [" / ".join(f"{each:.2f}" for each in row["short"][flags].values()) for flags in (STOCK, STOCKS_BEST)]
        yield [row["name"], f"{row['first call']:.1f}", f"{row['MiB']:.0f}", f"{row['recording']:.1f}", *short]


_races: dict[str, Callable[[], dict[str, Any]]] = {
    name: functools.partial(_race, each) for name, each in _REQUESTS.items()
}
SECTION = Section({**_races, STATIC: _compiled}, _table, _bars)
COSTS_SECTION = Section(
    {name: functools.partial(_costs, name) for name in ("Qwen3-0.6B", "GPT-2")}, _costs_table, _costs_bars
)
