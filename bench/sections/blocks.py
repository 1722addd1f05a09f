"""The standard blocks: one layer of each of five models, eager and compiled, beside Liger."""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..harness.section import Bar, Rows, Section, Table
from ..harness.timing import besides_compiling, busy_microseconds, device_turns, host_turns, median_ratio
from ..harness.variants import (
    BOTH,
    COMPILED,
    FUSED,
    LIGER,
    NAMES,
    PATCH,
    STOCK,
    Variant,
    check_results,
    has_liger,
    variant,
)
from ..models.qwen import with_uneven_norms

TRAINING, INFERENCE, FIRST = "training", "inference", "first step, s"


class Block(NamedTuple):
    model: Any  # whose one block is timed
    arguments: dict[str, Any]
    decoding: dict[str, Any] | None = None  # those for one token of each of 16 sequences


def _randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, requires_grad=True)


def _language(family: str, batch: int, tokens: int, *sizes: int) -> Block:
    transformers = importlib.import_module("transformers")
    names = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
    config = getattr(transformers, f"{family}Config")(**dict(zip(names, sizes, strict=True)), num_hidden_layers=1)
    config.vocab_size = 128
    model = transformers.AutoModelForCausalLM.from_config(config)

    def arguments(batch: int, tokens: int) -> dict[str, Any]:
        angles = torch.randn(1, tokens, config.head_dim // 2).repeat(1, 1, 2)
        tables = angles.cos().bfloat16(), angles.sin().bfloat16()
        return {"hidden_states": _randn(batch, tokens, config.hidden_size), "position_embeddings": tables}

    return Block(model, arguments(batch, tokens), arguments(16, 1))


def _tables(*shape: int) -> tuple[Tensor, Tensor]:
    angles = torch.randn(*shape, 64).repeat_interleave(2, -1)
    return angles.cos(), angles.sin()


def _flux(tokens: int = 4096, text: int = 512, heads: int = 24) -> Block:
    kind, width = (
        importlib.import_module("diffusers.models.transformers.transformer_flux").FluxTransformerBlock,
        128 * heads,
    )
    states = {"hidden_states": _randn(1, tokens, width), "encoder_hidden_states": _randn(1, text, width)}
    return Block(
        kind(width, heads, 128), states | {"temb": _randn(1, width), "image_rotary_emb": _tables(text + tokens)}
    )


def _wan(tokens: int = 4096, text: int = 512, heads: int = 12) -> Block:
    kind, width = (
        importlib.import_module("diffusers.models.transformers.transformer_wan").WanTransformerBlock,
        128 * heads,
    )
    states = {"hidden_states": _randn(2, tokens, width), "encoder_hidden_states": _randn(2, text, width)}
    rest = {"temb": _randn(2, 6, width), "rotary_emb": _tables(1, tokens, 1)}
    return Block(kind(width, 8960, heads, cross_attn_norm=True), states | rest)


_BLOCKS: dict[str, Callable[[], Block]] = {
    "Qwen3-0.6B": functools.partial(_language, "Qwen3", 8, 2048, 1024, 3072, 16, 8, 128),
    "Llama-3-8B": functools.partial(_language, "Llama", 2, 2048, 4096, 14336, 32, 8, 128),
    "Gemma3-4B": functools.partial(_language, "Gemma3Text", 8, 1024, 2560, 10240, 8, 4, 256),
    "Flux": _flux,
    "Wan 1.3B": _wan,
}
_SPEEDS = {"Flux": 1.2, "Wan 1.3B": 1.35}


def _block_of(model: Any) -> Any:
    return model.model.layers[0] if hasattr(model, "config") else model


def _step(each: Variant, arguments: dict[str, Any], mode: str) -> list[Tensor]:
    """The outputs, and in training the gradients."""
    block = _block_of(each.model)
    with each.active(), torch.set_grad_enabled(mode == TRAINING):
        found = block(**arguments)
        outputs = [found] if isinstance(found, Tensor) else [*found]
        leaves = [arguments["hidden_states"], *block.parameters()]
        gradients = torch.autograd.grad(outputs, leaves, [y.detach() for y in outputs]) if mode == TRAINING else ()
        return [*outputs, *gradients]


def checked_variants(block: Block) -> tuple[dict[str, Variant], dict[str, float]]:
    """Each variant, and the seconds of its first training step, less those that our kernels took to compile."""
    stock, variants, seconds = with_uneven_norms(block.model).bfloat16(), {}, {}
    wanted = _step(Variant(stock), block.arguments, TRAINING)
    for name in (name for name in NAMES if name != LIGER or (block.decoding and has_liger())):
        # Decoding is timed in a CUDA graph, which is what "always" is for. It changes nothing at the other sizes.
        variants[name] = variant(name, stock, lambda model: [_block_of(model)], "always" if name == FUSED else True)
        found, seconds[name] = besides_compiling(functools.partial(_step, variants[name], block.arguments, TRAINING))
        check_results(name, found, wanted, leading=2, most_error=0.03)
    return variants, seconds


def _measure(make: Callable[[], Block]) -> dict[str, Any]:
    torch.compiler.reset()
    torch.cuda.empty_cache()
    with torch.device("cuda"):
        block = make()
    variants, first_step = checked_variants(block)
    row: dict[str, Any] = {FIRST: first_step}

    def steps(arguments: dict[str, Any], mode: str) -> dict[str, Callable[[], object]]:
        return {name: functools.partial(_step, each, arguments, mode) for name, each in variants.items()}

    for mode in (TRAINING,) if block.decoding else (TRAINING, INFERENCE):
        row[mode] = busy_microseconds(steps(block.arguments, mode))
    eager = {name: step for name, step in steps(block.arguments, TRAINING).items() if name in (PATCH, FUSED)}
    turns = host_turns(eager, repeats=1, turns=40)
    row["host, over patch"] = median_ratio(turns, FUSED, PATCH)
    if block.decoding:
        row["decoding"] = device_turns({name: [step] for name, step in steps(block.decoding, INFERENCE).items()})
    return row | ({"left_out": {LIGER: "not installed"}} if block.decoding and not has_liger() else {})


def _bars(rows: Rows) -> Iterator[Bar]:
    for row in rows:
        name, times = row["name"], row[TRAINING]
        for peer, limit in ((LIGER, 1.01), (COMPILED, 1.02)) if "decoding" in row else ():
            if peer in times:
                yield Bar(f"{name}, {FUSED} over {peer}", times[FUSED]["all"] / times[peer]["all"], limit)
        for mode in (TRAINING, INFERENCE) if name in _SPEEDS else ():
            speed = row[mode][STOCK]["all"] / row[mode][FUSED]["all"]
            yield Bar(f"{name}, {mode}, speed of {FUSED} over stock", speed, _SPEEDS[name], at_least=True)
        yield Bar(f"{name}, host time of {FUSED} over patch's", row["host, over patch"], 1.0)
        yield Bar(f"{name}, seconds that {FUSED} adds to the first step", row[FIRST][FUSED] - row[FIRST][STOCK], 5)
        glue = times[BOTH]["glue"] / times[COMPILED]["glue"]
        yield Bar(f"{name}, compiled, glue over stock's", glue, 1.0 if "Llama" in name else 0.9)
        if "decoding" in row:
            yield Bar(
                f"{name}, compiled, decoding over stock's", row["decoding"][BOTH] / row["decoding"][COMPILED], 1.01
            )


def _table(rows: Rows) -> Table:
    yield ["block", *NAMES]
    for row in rows:
        for mode in (mode for mode in (TRAINING, INFERENCE) if mode in row):
            cells = {name: f"{each['all']:.0f} ({each['glue']:.0f})" for name, each in row[mode].items()}
            yield [f"{row['name']}, {mode}", *(cells.get(name, "") for name in NAMES)]
        for what in (what for what in ("decoding", FIRST) if what in row):
            yield [f"{row['name']}, {what}", *(f"{row[what][name]:.1f}" if name in row[what] else "" for name in NAMES)]


SECTION = Section({name: functools.partial(_measure, make) for name, make in _BLOCKS.items()}, _table, _bars)
