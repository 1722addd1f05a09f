"""The PyTorch adapter: functions with autograd, modules, and patching of loaded models."""

from ._functions import add_rms_norm, gated_rms_norm, layer_norm, rms_norm, rms_norm_fp8
from ._modules import LayerNorm, RMSNorm

__all__ = ["LayerNorm", "RMSNorm", "add_rms_norm", "gated_rms_norm", "layer_norm", "rms_norm", "rms_norm_fp8"]
