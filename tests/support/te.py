"""What the tests of the FP8 recipes share."""

import pytest
import torch

from cupy_rmsnorm.torch import te

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn


needs_block_gemms = pytest.mark.skipif(torch.__version__ < "2.9", reason="torch has no GEMM with block scales")


def linear(device, sizes=(16, 48), **options):
    block = te.LayerNormLinear(*sizes, device=device, **{"params_dtype": torch.float64} | options)
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=0.1 if parameter.ndim == 2 else 1)
    return block, torch.randn(4, 8, sizes[0]).to(block.layer_norm_weight).requires_grad_()


def step(block, x, recipe, call=lambda block, x: block(x)):
    leaves = [x, *(parameter for parameter in block.parameters() if parameter.requires_grad)]
    for leaf in leaves:
        leaf.grad = None
    with te.autocast(recipe=recipe):
        y = call(block, x)
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y))
    return y, *(leaf.grad for leaf in leaves)


RECIPES = [te.Float8CurrentScaling(True, te.Format.E4M3), te.DelayedScaling(margin=1), te.MXFP8BlockScaling()]


RECIPES += [pytest.param(te.Float8BlockScaling(), marks=needs_block_gemms)]
