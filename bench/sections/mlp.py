"""Transformer Engine's blocks beside the same in eager and compiled torch, and a short training run in each recipe."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cupy_rmsnorm.torch import te

from ..harness.section import Bar, Rows, Section, Table
from ..harness.timing import busy_microseconds, elapsed_milliseconds

TOKENS, HIDDEN, FFN, QKV = 8192, 4096, 14336, 6144
EAGER, INDUCTOR, BF16 = "eager torch, bfloat16", "Inductor, bfloat16", "ours, bfloat16"
FP8, DELAYED, BLOCKS = "ours, FP8", "ours, FP8, delayed scaling", "ours, FP8, block scaling"
_RECIPES: dict[str, Any] = {
    BF16: None,
    FP8: te.Float8CurrentScaling(),
    DELAYED: te.DelayedScaling(),
    BLOCKS: te.Float8BlockScaling(),
    "ours, MXFP8, dequantised on Hopper": te.MXFP8BlockScaling(),
}


def _in(name: str) -> Any:
    return te.autocast(name != BF16, recipe=_RECIPES[name])


def _mlp(hidden: int, ffn: int, dtype: torch.dtype) -> Any:
    return te.LayerNormMLP(hidden, ffn, normalization="RMSNorm", activation="swiglu", params_dtype=dtype)


def _eager(block: Any, x: Tensor) -> Tensor:
    normalised = F.rms_norm(x, x.shape[-1:], block.layer_norm_weight, block.eps)
    if isinstance(block, te.LayerNormLinear):
        return F.linear(normalised, block.weight, block.bias)  # type: ignore[arg-type]
    a, b = F.linear(normalised, block.fc1_weight, block.fc1_bias).chunk(2, -1)
    return F.linear(F.silu(a) * b, block.fc2_weight, block.fc2_bias)


def _saved_bytes(forward: Callable[[Tensor], Tensor], x: Tensor, block: Any) -> int:
    sizes = {}

    def count(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        forward(x)
    return sum(size for address, size in sizes.items() if address not in {p.data_ptr() for p in block.parameters()})


def _final_loss(name: str) -> float:
    """300 steps on a language whose next token depends jointly on the last two, which only the blocks can learn."""
    torch.manual_seed(0)
    words, width = 32, 256
    odds = (3 * torch.randn(words * words, words, device="cuda")).softmax(-1)
    embedding, head = torch.nn.Embedding(2 * words, width, device="cuda"), torch.nn.Linear(width, words, device="cuda")
    blocks = torch.nn.ModuleList(_mlp(width, 4 * width, torch.float32) for _ in range(2))
    optimizer = torch.optim.AdamW(torch.nn.ModuleList([embedding, blocks, head]).parameters(), lr=2e-3, fused=True)
    losses = []
    for _ in range(300):
        pairs = torch.randint(words * words, (4096,), device="cuda")
        with torch.autocast("cuda", torch.bfloat16), _in(name):
            hidden = embedding(pairs // words) + embedding(words + pairs % words)
            for block in blocks:
                hidden = hidden + block(hidden)
            loss = F.cross_entropy(head(hidden), torch.multinomial(odds[pairs], 1)[:, 0])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    final = float(torch.stack(losses[-20:]).mean())
    assert final < 0.6 * float(losses[0]), "the model did not learn, so its loss would show nothing"
    return final


def _measure(make: Callable[[], Any]) -> dict[str, Any]:
    torch.cuda.empty_cache()
    block, x = make(), torch.randn(TOKENS, HIDDEN, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    eager = functools.partial(_eager, block)
    dy = torch.randn_like(eager(x))
    forwards: dict[str, Any] = {EAGER: eager, INDUCTOR: torch.compile(eager, dynamic=False)}
    forwards |= {name: _in(name)(block.forward) for name in _RECIPES}

    def step(name: str) -> tuple[Tensor, ...]:
        y = forwards[name](x)
        return y, *torch.autograd.grad(y, [x, *block.parameters()], dy)

    step(DELAYED)  # its first has no scales
    for name in forwards.keys() - {EAGER}:
        tolerance = 0.15 if "FP8" in name else 0.02
        for found, wanted in zip(step(name), step(EAGER), strict=True):
            assert (found.float() - wanted).norm() < tolerance * wanted.float().norm(), f"{name} is wrong"
    # In turns, and by the median: these GEMMs run into the GPU's power limit, so the first turns are the quickest.
    turns = [[elapsed_milliseconds(functools.partial(step, name), repeats=5) for name in forwards] for _ in range(7)]
    busy = busy_microseconds({name: functools.partial(step, name) for name in forwards}, 3)
    return {
        "ms": dict(zip(forwards, torch.tensor(turns).median(0).values.tolist(), strict=True)),
        "busy_ms": {name: times["all"] / 1000 for name, times in busy.items()},
        "saved_bytes": {name: _saved_bytes(forward, x, block) for name, forward in forwards.items()},
        "loss": {name: _final_loss(name) for name in _RECIPES if isinstance(block, te.LayerNormMLP)},
    }


def _bars(rows: Rows) -> Iterator[Bar]:
    for row in rows:
        block, times, saved, loss = (row[key] for key in ("name", "ms", "saved_bytes", "loss"))
        yield Bar(f"{block} in bfloat16, time over Inductor's", times[BF16] / times[INDUCTOR], 1.02)
        yield Bar(f"{block}'s saved bytes, over Inductor's", saved[BF16] / saved[INDUCTOR], 0.999)
        if not loss:
            for name in (FP8, DELAYED):
                yield Bar(f"{block}: {name}, speed over bfloat16", times[BF16] / times[name], 1.15, at_least=True)
            continue
        yield Bar(f"{block} in bfloat16, time over eager torch's", times[BF16] / times[EAGER], 1.0)
        yield Bar(f"{block}'s saved bytes, over eager torch's", saved[BF16] / saved[EAGER], 0.6)
        yield Bar(f"{block} in FP8, speed over bfloat16", times[BF16] / times[FP8], 1.25, at_least=True)
        yield Bar(f"{block}, delayed scaling's speed over current", times[FP8] / times[DELAYED], 1.05, True)
        for name in (name for name in loss if name != BF16):
            yield Bar(f"{name}, the loss's distance from bfloat16's", abs(loss[name] / loss[BF16] - 1), 0.02)


def _table(rows: Rows) -> Table:
    yield ["block", "forward plus backward, ms", "kernels alone, ms", "saved activations, MB", "small model's loss"]
    for row in rows:
        for name, time in row["ms"].items():
            saved, loss = row["saved_bytes"][name], row["loss"].get(name)
            times = f"{time:.2f}", f"{row['busy_ms'][name]:.2f}"
            yield [f"{row['name']}: {name}", *times, f"{saved / 1e6:.0f}", f"{loss:.4f}" if loss else ""]


_BLOCKS = {
    "LayerNormMLP": functools.partial(_mlp, HIDDEN, FFN, torch.bfloat16),
    "LayerNormLinear": functools.partial(
        te.LayerNormLinear, HIDDEN, QKV, normalization="RMSNorm", params_dtype=torch.bfloat16
    ),
}
SECTION = Section({name: functools.partial(_measure, make) for name, make in _BLOCKS.items()}, _table, _bars)
