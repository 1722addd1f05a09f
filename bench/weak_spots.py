"""The missed bars that the project has accepted. Each has a reason, and a limit so that a regression still fails.

A limit is a little worse than the worst figure that has been measured. Where the host's noise decides a figure, the
limit lies beyond the whole range of that noise, which a comment gives. A miss that is not here fails the check.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .harness.section import Bar, Table
from .sections.every import SECTIONS


class WeakSpot(NamedTuple):
    what: str
    unit: str  # of its bars' figures
    reason: str  # the manual shows it
    limits: Mapping[str, float]  # by the bar's name
    gpu: str = ""  # the one model that misses these bars. On any other they hold as they are


_OVER_STREAM, _OVER_PEER = "times the stream", "times the peer's time"
_OVER_FASTEST = "fuse=True over the fastest other"

_OF_KERNELS = (
    WeakSpot(
        "GroupNorm",
        _OVER_STREAM,
        "each pass reads x twice, in three launches, and channels last takes many registers",
        # Only 16 to 24 warps then fit an SM in backward. Wider vectors, prefetching and larger chunks are all slower.
        {
            "GroupNorm, 2 × 320 × 128 × 128, forward, over stream": 1.86,
            "GroupNorm, 2 × 320 × 128 × 128, forward plus backward, over stream": 2.07,
            "GroupNorm, 1 × 128 × 1024 × 1024, channels last, forward plus backward, over stream": 1.93,
            "GroupNorm, 1 × 512 × 256 × 256, channels last, forward, over stream": 1.91,
            "GroupNorm, 1 × 512 × 256 × 256, channels last, forward plus backward, over stream": 2.12,
            "GroupNorm, 2 × 320 × 128 × 128, channels last, forward, over stream": 2.07,
            "GroupNorm, 2 × 320 × 128 × 128, channels last, forward plus backward, over stream": 2.33,
            "GroupNorm, 1 × 128 × 9 × 256 × 256, channels last, forward plus backward, over stream": 1.97,
        },
    ),
    WeakSpot(
        "over 1000 channels first",
        _OVER_STREAM,
        "a block holds whole rows, so few warps fit an SM",
        # Prefetching into L2, the staged path and a dense copy are all slower.
        {
            "channels first, 32 × 1024 × 32 × 32 forward, over streaming": 1.65,
            "channels first, 21 × 1536 × 32 × 32 forward, over streaming": 1.72,
            "channels first, 21 × 1536 × 32 × 32 backward, over streaming": 2.28,
            "channels first, 16 × 2048 × 32 × 32 forward, over streaming": 1.74,
            "channels first, 16 × 2048 × 32 × 32 backward, over streaming": 2.17,
        },
        gpu="H200",
    ),
    WeakSpot(
        "odd widths, backward",
        _OVER_STREAM,
        "realigning each row takes many instructions",
        # Loading element by element takes more than twice as long.
        {
            "8192 × 4099 backward, over streaming": 1.34,
            "8187 × 4099 backward, over streaming": 1.34,
            "32737 × 1025 backward, over streaming": 1.34,
            "1016801 × 33 backward, over streaming": 1.64,
        },
        gpu="H200",
    ),
    WeakSpot(
        "a few huge transposed rows",
        _OVER_STREAM,
        "each operand is copied, and then read twice",
        # No model has this shape. It guards the copies, without which it takes about twice as long.
        {
            "x transposed, 8 × 4194304 forward, over streaming": 4.17,
            "x transposed, 8 × 4194304 backward, over streaming": 4.52,
        },
        gpu="H200",
    ),
    WeakSpot(
        "modulation of many samples",
        _OVER_STREAM,
        "the scale and the shift take registers, and backward prefetches its next row late",
        # With one more block on each SM it is 5% faster, but registers spill.
        # In backward, the compiler moves the next row's prefetch down among this row's arithmetic. It leaves it in
        # place if Fragment::prefetch works out the row's address inside its `if`. That saves 5 µs here, but costs each
        # of the other modulated backward kernels 4 to 7 µs.
        {
            "modulated, 128 × 256 × 1152, ours, forward, over stream": 1.19,
            "modulated, 128 × 256 × 1152, ours, stepwise, forward, over stream": 1.19,
            "modulated, 128 × 256 × 1152, ours, forward plus backward, over stream": 1.35,
        },
        gpu="H200",
    ),
    WeakSpot(
        "FP8 at width 7168",
        _OVER_STREAM,
        "quantising takes more instructions for each byte",
        # These lie within about 1% of their bars, on either side.
        {
            "FP8, block scale, 16384 × 4096 forward, over streaming": 1.13,
            "FP8, block scale, 8192 × 7168 forward, over streaming": 1.14,
            "FP8, given scale, 8192 × 7168 forward, over streaming": 1.13,
            "MXFP8, e8m0, 8192 × 7168 forward, over streaming": 1.12,
            "MXFP8, e8m0_tiled, 8192 × 7168 forward, over streaming": 1.13,
        },
        gpu="H200",
    ),
    WeakSpot(
        "near ties",
        _OVER_PEER,
        "both run at the memory's speed, or at a launch's",
        # Each has fallen on both sides of its bar, or within 0.5% of it.
        {
            "4096 × 3584 forward, over the best peer": 1.035,
            "262144 × 128 forward, over the best peer": 1.035,
            "8192 × 4096 float32 forward, over the best peer": 1.035,
            "per head, 8192 × 7168 forward, over the best peer": 1.035,
            "fla, L2Norm, 16384 × 4096, over theirs": 1.015,
            "fla, L2Norm, 262144 × 128, over theirs": 1.02,
            "1 × 4096 forward between GEMMs, over the best peer": 1.08,
            "448 × 1024 forward between GEMMs, over the best peer": 1.07,
            "2048 × 4096 backward between GEMMs, over cuDNN": 1.02,
            "forward between GEMMs, over the best peer: geometric mean": 0.99,
            "Qwen3-0.6B, compiled, decoding over stock's": 1.03,
        },
    ),
    WeakSpot(
        "a large MLP of one row",
        "times Inductor's speed",
        "at its best tuning, Inductor is near the stream too",
        # Inductor has taken 91 to 112 µs, and ours 85 to 86. To be 1.2 times as fast as 91 µs we would have to take 76,
        # and just streaming the matrices takes 83.
        {"an MLP of 1 × 4096, inner width 14336, speed over Inductor, tuned": 1.04},
    ),
    WeakSpot(
        "JAX, forward plus backward",
        "times XLA's speed",
        "given dy beforehand, XLA reads x once for both",
        {
            "JAX, 16384 × 4096, forward plus backward, speed over XLA's": 1.16,
            "JAX, 65536 × 1024, forward plus backward, speed over XLA's": 1.16,
            "JAX, 524288 × 128, forward plus backward, speed over XLA's": 1.19,
            "JAX, 8192 × 7168, forward plus backward, speed over XLA's": 1.16,
        },
    ),
)

_OF_MODELS = (
    WeakSpot(
        "BERT under autocast",
        "times Inductor's glue",
        "the biases' gradients stay torch's sums",
        # Those take 0.8 ms, and 0.4 with Inductor. Inductor's glue varies by 4% from one compilation to the next.
        {"BERT, training under autocast, glue over compiled stock's": 1.16},
    ),
    WeakSpot(
        "Wan's VAE",
        "times stock's speed",
        "its convolutions and their copies take most of the time",
        {"Wan's VAE, 9 frames of 480p, speed over stock": 1.285},  # it lies within 0.5% of its bar
    ),
    WeakSpot(
        "`LayerNormMLP` in bfloat16",
        _OVER_PEER,
        "its GEMMs meet the GPU's power limit, so the ratio varies",
        {"LayerNormMLP in bfloat16, time over eager torch's": 1.06},  # 0.86 to 1.04
    ),
    WeakSpot(
        "experts with an unfused add",
        "families",
        "they have no plain add before a norm, or a cache of their own",
        # The first holds for Cohere2-MoE, Nemotron-H and Hy-V4, and the second for MiniMax and DeepSeek-V4. A sixth,
        # Aria, slices by a tensor's values, which not every torch can trace.
        {"census, families with experts whose residual add is not fused": 6},
    ),
)

_OF_THE_HOST = (
    WeakSpot(
        "`LayerNormLinear` alone in FP8",
        "times bfloat16's speed",
        "a slow host takes longer to launch its kernels than they run",
        # A step launches 17 kernels, and no one part of its host time dominates. On such a host bfloat16 waits too.
        {
            "LayerNormLinear: ours, FP8, speed over bfloat16": 0.65,  # 0.74 to 0.76
            "LayerNormLinear: ours, FP8, delayed scaling, speed over bfloat16": 0.65,  # 0.72 to 0.76
            "LayerNormLinear in bfloat16, time over Inductor's": 1.3,  # 0.97 to 1.26
        },
    ),
    WeakSpot(
        "host time with backward",
        "times torch's",
        "our autograd function is Python, and torch's is C++",
        # A Python function that only allocates already takes 0.78 of torch's time on the chain.
        {
            "host time, forward plus backward, each of a chain of 20, over F.rms_norm": 1.45,  # 0.98 to 1.40
            "host time, forward plus backward, a new row count on every call, over F.rms_norm": 2.05,  # 1.39 to 1.99
        },
    ),
    WeakSpot(
        "checking a backward's arguments",
        "times the host time",
        "each array and option is compared in Python",
        {
            "host time, rms_norm_forward from CuPy, over the call without the check": 1.2,  # 1.15 to 1.16
            "host time, rms_norm_backward from CuPy, over the call without the check": 1.2,  # 1.14 to 1.16
        },
    ),
    WeakSpot(
        "small calls with `fuse=True`",
        "times the best time",
        "each block takes a moment to find the call too small",
        # Each has ranged between 0.97 and 1.06.
        {
            f"Qwen3-0.6B, generate, batch 1, {_OVER_FASTEST}": 1.08,
            f"Qwen3-0.6B, generate, batch 16, {_OVER_FASTEST}": 1.08,
            f"BERT, inference, 2 × 128, {_OVER_FASTEST}": 1.08,
            f"ModernBERT, inference, 2 × 128, {_OVER_FASTEST}": 1.08,
            f"BERT, training, 2 × 512, {_OVER_FASTEST}": 1.08,
            f"DINOv2-B, one image, {_OVER_FASTEST}": 1.08,
        },
    ),
    WeakSpot(
        "`generate` that ends at once",
        "times stock's time",
        "it has paid for a recording that it never uses",
        # A recording runs the step's Python twice, since nothing may be traced or planned during the capture itself.
        {
            "Qwen3-0.6B, the slowest short call over stock": 1.1,  # 0.83 to 1.00
            "Qwen3-0.6B, the slowest short call over stock, cuDNN's attention off": 1.7,  # 1.25 to 1.63
            "GPT-2, the slowest short call over stock": 1.15,  # 0.99 to 1.07
            "GPT-2, the slowest short call over stock, cuDNN's attention off": 2.25,  # 1.92 to 2.06
        },
    ),
    WeakSpot(
        "recording GPT-2",
        "of stock's tokens",
        "its own token is short",
        {"GPT-2, a recording in stock's tokens": 6.5},  # 5.1 to 6.2
    ),
    WeakSpot(
        "a small model's token",
        "ms",
        "it waits for `generate`'s own Python",
        # The host moves these by a fifth or more, so no limit is nearer than that to its best figure.
        {
            "Qwen3-0.6B, ms a token with cuda_graphs=True": 1.75,  # 1.37 to 1.66
            "Qwen3-0.6B, a prompt of 4096, ms a token with cuda_graphs=True": 2.2,  # 1.64 to 1.85
            "Gemma3-1B, past its window, ms a token with cuda_graphs=True": 2.7,  # 1.94 to 2.67
            "Llama-3.2-1B, ms a token with cuda_graphs=True": 2.3,  # 1.51 to 2.19
        },
    ),
    WeakSpot(
        "ties that wait for the host",
        "times the other's time",
        "the host's noise is larger than the difference",
        {
            "host time, forward, no gradient, over F.rms_norm": 0.88,  # 0.79 to 0.85
            "host time, forward from CuPy, a new row count on every call, over a repeated call": 2.05,  # 1.38 to 1.99
            "decoding, time over F.rms_norm's": 1.05,  # 1.01 to 1.04
            f"Qwen3.5, training, 2 × 512, {_OVER_FASTEST}": 1.08,  # 0.96 to 1.06
            f"Qwen3-0.6B, training, 8 × 2048, {_OVER_FASTEST}": 1.08,  # 1.01 to 1.06
            "Qwen3-0.6B, static cache, compiled, fuse=True over stock": 1.08,  # 0.98 to 1.06
            # These three have ranged from 0.97 to 1.03, 1.06 and 1.10.
            "3 layers of Llama-3-8B, checkpointed, fuse=True over torch's checkpoint wrapper": 1.05,
            "8 layers of Qwen3-0.6B, checkpointed, fuse=True over torch's checkpoint wrapper": 1.08,
            "8 layers of Qwen3-0.6B, after hidden states, fuse=True over a model that never returned them": 1.12,
        },
    ),
)
WEAK_SPOTS = (*_OF_KERNELS, *_OF_MODELS, *_OF_THE_HOST)


def environment_of(results: Mapping[str, Any], section: str) -> dict[str, Any]:
    """The GPU and the versions. A section that was published from another run has its own."""
    return results.get("environments", {}).get(section, results["environment"])  # type: ignore[no-any-return]


def bars_of(results: Mapping[str, Any]) -> list[Bar]:
    """Those of every section in these results, each weak spot with its limit."""
    bars = []
    for name, rows in results["sections"].items():
        gpu = environment_of(results, name)["gpu"]
        limits = {bar: limit for spot in WEAK_SPOTS if spot.gpu in gpu for bar, limit in spot.limits.items()}
        bars += [bar._replace(accepted=limits.get(bar.what)) for bar in SECTIONS[name].bars(rows)]
    return bars


def _worst_misses(results: Mapping[str, Any]) -> Iterator[tuple[WeakSpot, Bar]]:
    """For each weak spot that misses a bar in these results, the bar that it misses by the most."""
    missed = [bar for bar in bars_of(results) if not bar.is_met]
    for spot in WEAK_SPOTS:
        if own := [bar for bar in missed if bar.what in spot.limits]:
            yield spot, max(own, key=lambda bar: abs(bar.value - bar.limit))


def table(results: Mapping[str, Any]) -> Table:
    yield ["weak spot", "at worst (the bar)", "reason"]
    for spot, bar in _worst_misses(results):
        yield [spot.what, f"{bar.value:.4g} ({bar.limit:.3g}) {spot.unit}", spot.reason]
