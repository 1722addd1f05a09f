"""The PyTorch adapter: functions with autograd, modules, and patching of loaded models."""

import importlib
from typing import TYPE_CHECKING, Any

from . import apex, fla, flash_attn, mamba
from ._functions import (
    add_layer_norm,
    add_modulated_norm,
    add_rms_norm,
    decompositions,
    gated_rms_norm,
    group_norm,
    l2_norm,
    layer_norm,
    modulated_norm,
    norm_linear,
    rms_norm,
    rms_norm_fp8,
    rotary_rms_norm,
)
from ._modules import GroupNorm, LayerNorm, RMSNorm
from ._patch import PatchReport, patch, unpatch

if TYPE_CHECKING:
    from . import megatron, te
    from ._mlp import LayerNormMLP, fp8_autocast

__all__ = [
    "GroupNorm",
    "LayerNorm",
    "LayerNormMLP",
    "PatchReport",
    "RMSNorm",
    "add_layer_norm",
    "add_modulated_norm",
    "add_rms_norm",
    "apex",
    "decompositions",
    "fla",
    "flash_attn",
    "fp8_autocast",
    "gated_rms_norm",
    "group_norm",
    "l2_norm",
    "layer_norm",
    "mamba",
    "megatron",
    "modulated_norm",
    "norm_linear",
    "patch",
    "rms_norm",
    "rms_norm_fp8",
    "rotary_rms_norm",
    "te",
    "unpatch",
]


def __getattr__(name: str) -> Any:
    """The blocks import Dynamo, so they are loaded only when they are asked for."""
    if name in ("megatron", "te"):
        return importlib.import_module(f".{name}", __name__)
    if name in ("LayerNormMLP", "fp8_autocast"):
        return getattr(importlib.import_module("._mlp", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
