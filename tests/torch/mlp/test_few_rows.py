"""A block's call with few rows and no gradient runs the norm inside the projection, and gives what training does."""

import pytest
import torch

from cupy_rmsnorm.torch import te

from ...support.fusing import BF16, assert_near
from ...support.launches import launches

BLOCKS = {
    "linear": lambda **options: te.LayerNormLinear(64, 48, **options),
    "q, k and v": lambda **options: te.LayerNormLinear(64, 48, parameters_split=("q", "k", "v"), **options),
    "the norm returned": lambda **options: te.LayerNormLinear(64, 48, return_layernorm_output=True, **options),
    "the bias returned": lambda **options: te.LayerNormMLP(64, 48, return_bias=True, **options),
    "swiglu": lambda **options: te.LayerNormMLP(
        64, 48, activation="swiglu", normalization="RMSNorm", zero_centered_gamma=True, **options
    ),
    "clamped": lambda **options: te.LayerNormMLP(
        64, 48, activation="clamped_swiglu", activation_params={"limit": 0.5}, bias=False, **options
    ),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_it_gives_what_a_call_with_gradients_does(kernel_device, name):
    block = BLOCKS[name](device=kernel_device, params_dtype=BF16)
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=0.1 if parameter.ndim == 2 else 1)
    x = torch.randn(1, 3, 64).to(kernel_device, BF16)
    with launches() as in_training:
        wanted = block(x)
    with torch.no_grad(), launches() as launched:
        found = block(x)
    assert "projection" not in in_training and launched == ["projection"] * (1 + isinstance(block, te.LayerNormMLP))
    for pair in zip(found, wanted, strict=True) if isinstance(found, tuple) else [(found, wanted)]:
        assert_near(*pair, 0.008)
