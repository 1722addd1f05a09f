"""The public array functions, in a file for each kind of fused step. Each only says what it asks for."""

from .fp8 import rms_norm_fp8
from .gate import gated_rms_norm, gated_rms_norm_backward, gated_rms_norm_forward
from .groups import group_norm, group_norm_backward, group_norm_forward
from .l2 import l2_norm, l2_norm_backward, l2_norm_forward
from .modulation import (
    add_modulated_norm,
    add_modulated_norm_backward,
    add_modulated_norm_forward,
    modulated_norm,
    modulated_norm_backward,
    modulated_norm_forward,
)
from .plain import layer_norm, layer_norm_backward, layer_norm_forward, rms_norm, rms_norm_backward, rms_norm_forward
from .projection import norm_linear
from .residual import (
    add_layer_norm,
    add_layer_norm_backward,
    add_layer_norm_forward,
    add_rms_norm,
    add_rms_norm_backward,
    add_rms_norm_forward,
)
from .rotation import rotary_rms_norm, rotary_rms_norm_backward, rotary_rms_norm_forward

__all__ = [
    "add_layer_norm",
    "add_layer_norm_backward",
    "add_layer_norm_forward",
    "add_modulated_norm",
    "add_modulated_norm_backward",
    "add_modulated_norm_forward",
    "add_rms_norm",
    "add_rms_norm_backward",
    "add_rms_norm_forward",
    "gated_rms_norm",
    "gated_rms_norm_backward",
    "gated_rms_norm_forward",
    "group_norm",
    "group_norm_backward",
    "group_norm_forward",
    "l2_norm",
    "l2_norm_backward",
    "l2_norm_forward",
    "layer_norm",
    "layer_norm_backward",
    "layer_norm_forward",
    "modulated_norm",
    "modulated_norm_backward",
    "modulated_norm_forward",
    "norm_linear",
    "rms_norm",
    "rms_norm_backward",
    "rms_norm_forward",
    "rms_norm_fp8",
    "rotary_rms_norm",
    "rotary_rms_norm_backward",
    "rotary_rms_norm_forward",
]
