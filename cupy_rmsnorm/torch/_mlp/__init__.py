"""Transformer Engine's blocks: a norm and a linear layer, or those with an activation and a second layer."""

from ._context import autocast, fp8_autocast, fp8_model_init, quantized_model_init
from ._layers import LayerNormLinear, LayerNormMLP
from ._recipes import (
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
    Format,
    MMParams,
    MXFP8BlockScaling,
    get_default_recipe,
)
from ._support import is_fp8_available

__all__ = [
    "DelayedScaling",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Format",
    "LayerNormLinear",
    "LayerNormMLP",
    "MMParams",
    "MXFP8BlockScaling",
    "autocast",
    "fp8_autocast",
    "fp8_model_init",
    "get_default_recipe",
    "is_fp8_available",
    "quantized_model_init",
]
