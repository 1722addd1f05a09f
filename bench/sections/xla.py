"""The JAX adapter beside the formula that XLA compiles, each inside one jitted function."""

import functools
import importlib
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import torch

from ..harness.section import Bar, Rows, Section, Table
from ..harness.timing import host_turns

OURS, XLA, FORWARD, BOTH = "ours", "XLA", "forward", "forward plus backward"
APART = "the same with dy after y"
CHAIN, STEP = "a chain of 40, 32 × 4096", "a small transformer's training step"
_COPIES, _LINKS = 8, 40  # so that a call's dispatch does not count


def _formula(x: Any, weight: Any) -> Any:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6) * weight).astype(x.dtype)


def _randn(*shapes: tuple[int, ...]) -> list[Any]:
    return [jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16) for seed, shape in enumerate(shapes)]


def _race(program: Callable[..., Any], arrays: Any, calls: int = 1) -> dict[str, float]:
    """Microseconds for each of its `calls`. It takes a norm and the arrays."""
    norms = {OURS: importlib.import_module("cupy_rmsnorm.jax").rms_norm, XLA: _formula}
    compiled = {name: jax.jit(functools.partial(program, norm)) for name, norm in norms.items()}
    for a, b in zip(*(jax.tree.leaves(each(*arrays)) for each in compiled.values()), strict=True):
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
        assert jnp.linalg.norm(a - b) < 0.05 * jnp.linalg.norm(b), "the two compute different things"

    def queued(function: Any) -> None:
        for _ in range(9):
            function(*arrays)
        jax.block_until_ready(function(*arrays))

    turns = host_turns({name: functools.partial(queued, each) for name, each in compiled.items()}, repeats=1, turns=15)
    return {name: statistics.median(times) / 10 / calls for name, times in turns.items()}


def _separate(rows: int, cols: int) -> dict[str, Any]:
    def forward(norm: Any, xs: Any, weight: Any, _: Any) -> Any:
        return [norm(x, weight) for x in xs]

    def both(norm: Any, xs: Any, weight: Any, dys: Any) -> Any:
        pairs = [jax.vjp(norm, x, weight) for x in xs]
        return [(y, pull(dy)) for (y, pull), dy in zip(pairs, dys, strict=True)]

    def apart(norm: Any, xs: Any, weight: Any, dys: Any) -> Any:
        """As in training, dy is known only after y, so XLA cannot make one pass serve both directions."""
        ys, pulls = zip(*(jax.vjp(norm, x, weight) for x in xs), strict=True)
        ys, dys = jax.lax.optimization_barrier((ys, dys))
        return ys, [pull(dy) for pull, dy in zip(pulls, dys, strict=True)]

    torch.cuda.empty_cache()
    weight, *tensors = _randn((cols,), *[(rows, cols)] * 2 * _COPIES)
    arrays = tensors[:_COPIES], weight, tensors[_COPIES:]
    return {what: _race(each, arrays, _COPIES) for what, each in ((FORWARD, forward), (BOTH, both), (APART, apart))}


def _chain() -> dict[str, Any]:
    x, *weights = _randn((32, 4096), *[(4096,)] * _LINKS)
    arrays = x, [1 + weight / 16 for weight in weights]
    return {FORWARD: _race(lambda norm, x, weights: functools.reduce(norm, weights, x), arrays, _LINKS)}


def _training(batch: int = 8, tokens: int = 1024, width: int = 1024) -> dict[str, Any]:
    def loss(norm: Any, layers: Any, x: Any) -> Any:
        for first, second, qkv, out, up, down in layers:
            heads = (norm(x, first) @ qkv).reshape(batch, tokens, 3, -1, 64)
            x = x + jax.nn.dot_product_attention(*jnp.unstack(heads, axis=2), is_causal=True).reshape(x.shape) @ out
            a, b = jnp.split(norm(x, second) @ up, 2, -1)
            x = x + (jax.nn.silu(a) * b) @ down
        return jnp.mean(jnp.square(x.astype(jnp.float32)))

    def step(norm: Any, layers: Any, x: Any) -> Any:
        gradients = jax.grad(loss, 1)(norm, layers, x)
        return jax.tree.map(lambda weight, gradient: weight - 1e-3 * gradient, layers, gradients), gradients

    shapes = (width,), (width,), (width, 3 * width), (width, width), (width, 6 * width), (3 * width, width)
    x, *drawn = _randn((batch, tokens, width), *4 * shapes)
    weights = [1 + each / 16 if each.ndim == 1 else each / 64 for each in drawn]
    return {BOTH: _race(step, ([weights[at : at + 6] for at in range(0, 24, 6)], x))}


def _bars(rows: Rows) -> Iterator[Bar]:
    for row in (row for row in rows if row["name"] != STEP):
        name, forward = row["name"], row[FORWARD]
        yield Bar(
            f"JAX, {name}, forward, time over XLA's", forward[OURS] / forward[XLA], 1.3 if name == CHAIN else 1.05
        )
        if BOTH in row:
            yield Bar(f"JAX, {name}, {BOTH}, speed over XLA's", row[BOTH][XLA] / row[BOTH][OURS], 1.3, at_least=True)


def _table(rows: Rows) -> Table:
    columns = [(what, name) for what in (FORWARD, BOTH, APART) for name in (OURS, XLA)]
    yield ["case", *(f"{what}, {name}" for what, name in columns)]
    for row in rows:
        yield [row["name"], *(f"{row[what][name]:.1f}" if what in row else "" for what, name in columns)]


_SHAPES = (16384, 4096), (65536, 1024), (524288, 128), (8192, 7168)
_JOBS: dict[str, Any] = {f"{rows} × {cols}": functools.partial(_separate, rows, cols) for rows, cols in _SHAPES}
SECTION = Section(_JOBS | {CHAIN: _chain, STEP: _training}, _table, _bars)
