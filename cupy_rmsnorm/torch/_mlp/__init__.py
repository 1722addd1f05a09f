"""Transformer Engine's blocks: a norm and a linear layer, or those with an activation and a second layer."""

from ._context import autocast, fp8_autocast, fp8_model_init
from ._layers import LayerNormLinear, LayerNormMLP
from ._recipes import DelayedScaling, Float8BlockScaling, Float8CurrentScaling, Format

__all__ = [
    "DelayedScaling",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Format",
    "LayerNormLinear",
    "LayerNormMLP",
    "autocast",
    "fp8_autocast",
    "fp8_model_init",
]
