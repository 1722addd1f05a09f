"""A norm is recognised in two ways: as a module, by watching its forward, and inline, in a captured graph.

Both must take every spelling here, and leave every lookalike.
"""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cupy_rmsnorm.torch as ours

from ...support.fusing import BF16, assert_as_stock, needs_fusing, pair, run

WIDTH, EPS = 32, 1e-3


def mean_square(x):
    return x.pow(2).mean(-1, keepdim=True)


def centred(x):
    return x - x.mean(-1, keepdim=True)


SPELLINGS = {
    "mean(-1).unsqueeze(-1)": lambda x: x * torch.rsqrt(x.pow(2).mean(-1).unsqueeze(-1) + EPS),
    "over its scaled length": lambda x: x / (x.norm(2, dim=-1, keepdim=True) * WIDTH**-0.5),
    "L2": lambda x: x * torch.rsqrt((x * x).sum(-1, keepdim=True) + EPS),
    "Llama's": lambda x: x * torch.rsqrt(mean_square(x) + EPS),
    "over a root": lambda x: x / torch.sqrt(EPS + torch.mean(x**2, dim=-1, keepdim=True)),
    "a reciprocal": lambda x: (mean_square(x) + EPS).sqrt().reciprocal() * x,
    "one over a root": lambda x: x * (1 / torch.sqrt(mean_square(x) + EPS)),
    "a power of a sum": lambda x: x * (EPS + x.square().sum(-1, True) / WIDTH) ** -0.5,
    "mean(-1)[..., None]": lambda x: x * torch.rsqrt(x.square().mean(-1)[..., None] + EPS),
    "its length over a root": lambda x: x / (torch.linalg.vector_norm(x, dim=-1, keepdim=True) / WIDTH**0.5),
    "over its length": lambda x: x / x.norm(dim=-1, keepdim=True),
    "over torch.linalg.norm": lambda x: x / torch.linalg.norm(x, dim=-1).unsqueeze(-1),
    "F.rms_norm": lambda x: F.rms_norm(x, (WIDTH,), eps=EPS),
    "F.normalize": lambda x: F.normalize(x, dim=-1, eps=0.01),
    "F.normalize, scaled": lambda x: F.normalize(x, dim=-1, eps=0.01) * WIDTH**0.5,
    "F.layer_norm": lambda x: F.layer_norm(x, (WIDTH,), eps=EPS),
    "centred, with var": lambda x: centred(x) / torch.sqrt(x.var(-1, keepdim=True, unbiased=False) + EPS),
    "centred, with squares": lambda x: centred(x) * torch.rsqrt(mean_square(centred(x)) + EPS),
}
LOOKALIKES = {
    "eps outside the root": lambda x: x / (mean_square(x).sqrt() + EPS),
    "another factor": lambda x: x / (x.norm(dim=-1, keepdim=True) * (WIDTH - 1) ** -0.5),
    "L1": lambda x: x / x.norm(1, dim=-1, keepdim=True),
    "F.normalize in L1": lambda x: F.normalize(x, 1, dim=-1),
    "a clamp": lambda x: x * mean_square(x).clamp(min=1e-12).rsqrt(),
    "a detached statistic": lambda x: x * torch.rsqrt(mean_square(x).detach() + EPS),
    "an unbiased variance": lambda x: centred(x) * x.var(-1, keepdim=True).rsqrt(),
}
FORMULAS = SPELLINGS | LOOKALIKES


def module_of(formula):
    class Norm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(1 + 0.2 * torch.randn(WIDTH))

        def forward(self, x):
            return self.weight * formula(x.float()).to(x.dtype)

    return Norm()


def with_small_rows(x):
    """Some are so small that eps decides them."""
    return x * torch.exp2(-3 * torch.arange(x.shape[1], device=x.device)[:, None]).to(x.dtype)


@pytest.mark.parametrize("name", FORMULAS)
def test_as_a_module(kernel_device, name):
    stock = nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), module_of(FORMULAS[name])).to(kernel_device, BF16)
    report = ours.patch(patched := copy.deepcopy(stock), layer_norms=True)
    assert len(report.patched) == (name in SPELLINGS), str(report)
    x = with_small_rows(torch.randn(3, 6, WIDTH, device=kernel_device, dtype=BF16))
    assert_as_stock(patched, stock, lambda model: model(x))


@needs_fusing
@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.sampled(3)
def test_inline(kernel_device, name):
    formula = FORMULAS[name]
    fused, stock, report = pair(
        lambda m, x, *_: m.a.bias * formula(with_small_rows(x).float()).to(x.dtype), kernel_device, layers=1
    )
    assert_as_stock(fused, stock, run)
    is_taken = any("norm written out" in each.note or "a call of F." in each.note for each in report.fused)
    assert is_taken == (name in SPELLINGS), str(report)
