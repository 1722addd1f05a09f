"""LayerNormMLP beside the same block in eager torch, and a short training run in FP8."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import cupy_rmsnorm.torch as ours

from .section import Bar, Rows, Section, Table
from .timing import elapsed_milliseconds

TOKENS, HIDDEN, FFN = 8192, 4096, 14336
EAGER, BF16, FP8 = "eager torch, bfloat16", "ours, bfloat16", "ours, FP8"


def _block(hidden: int, ffn: int, dtype: torch.dtype) -> Any:
    return ours.LayerNormMLP(hidden, ffn, normalization="RMSNorm", activation="swiglu", params_dtype=dtype)


def _eager(block: Any, x: Tensor) -> Tensor:
    normalised = F.rms_norm(x, x.shape[-1:], block.layer_norm_weight, block.eps)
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


def _final_loss(fp8: bool) -> float:
    """300 steps on a language whose next token depends jointly on the last two, which only the blocks can learn."""
    torch.manual_seed(0)
    words, width = 32, 256
    odds = (3 * torch.randn(words * words, words, device="cuda")).softmax(-1)
    embedding, head = torch.nn.Embedding(2 * words, width, device="cuda"), torch.nn.Linear(width, words, device="cuda")
    blocks = torch.nn.ModuleList(_block(width, 4 * width, torch.float32) for _ in range(2))
    optimizer = torch.optim.AdamW(torch.nn.ModuleList([embedding, blocks, head]).parameters(), lr=2e-3, fused=True)
    losses = []
    for _ in range(300):
        pairs = torch.randint(words * words, (4096,), device="cuda")
        with torch.autocast("cuda", torch.bfloat16), ours.fp8_autocast(fp8):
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


def _measure() -> dict[str, Any]:
    torch.cuda.empty_cache()
    block = _block(HIDDEN, FFN, torch.bfloat16)
    x = torch.randn(TOKENS, HIDDEN, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    dy = torch.randn_like(x)
    forwards = {EAGER: functools.partial(_eager, block), BF16: block, FP8: ours.fp8_autocast()(block.forward)}

    def step(name: str) -> tuple[Tensor, ...]:
        y = forwards[name](x)
        return y, *torch.autograd.grad(y, [x, *block.parameters()], dy)

    for name, tolerance in (BF16, 0.02), (FP8, 0.15):
        for found, wanted in zip(step(name), step(EAGER), strict=True):
            assert (found.float() - wanted).norm() < tolerance * wanted.float().norm(), f"{name} is wrong"
    # In turns, and by the median: these GEMMs run into the GPU's power limit, so the first turns are the quickest.
    turns = [[elapsed_milliseconds(functools.partial(step, name), repeats=5) for name in forwards] for _ in range(7)]
    return {
        "ms": dict(zip(forwards, torch.tensor(turns).median(0).values.tolist(), strict=True)),
        "saved_bytes": {name: _saved_bytes(forward, x, block) for name, forward in forwards.items()},
        "loss": {BF16: _final_loss(False), FP8: _final_loss(True)},
    }


def _bars(rows: Rows) -> Iterator[Bar]:
    times, saved, loss = (rows[0][key] for key in ("ms", "saved_bytes", "loss"))
    yield Bar("the block in bfloat16, time over eager torch's", times[BF16] / times[EAGER], 1.0)
    yield Bar("the block's saved bytes, over eager torch's", saved[BF16] / saved[EAGER], 0.6)
    yield Bar("the block in FP8, speed over bfloat16", times[BF16] / times[FP8], 1.25, at_least=True)
    yield Bar("the loss in FP8, distance from bfloat16's", abs(loss[FP8] / loss[BF16] - 1), 0.02)


def _table(rows: Rows) -> Table:
    yield ["block", "forward plus backward, ms", "saved activations, MB", "small model's loss"]
    for name, time in rows[0]["ms"].items():
        loss = rows[0]["loss"].get(name)
        yield [name, f"{time:.2f}", f"{rows[0]['saved_bytes'][name] / 1e6:.0f}", f"{loss:.4f}" if loss else ""]


SECTION = Section({"LayerNormMLP": _measure}, _table, _bars)
