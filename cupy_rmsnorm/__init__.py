"""RMSNorm at the memory ceiling, for CuPy, NumPy and DLPack arrays. PyTorch's adapter is cupy_rmsnorm.torch."""

from . import caffe2, reference, testing
from ._api import (
    AddGradients,
    GatedGradients,
    Gradients,
    Quantized,
    add_rms_norm,
    add_rms_norm_backward,
    add_rms_norm_forward,
    gated_rms_norm,
    gated_rms_norm_backward,
    gated_rms_norm_forward,
    layer_norm,
    layer_norm_backward,
    layer_norm_forward,
    rms_norm,
    rms_norm_backward,
    rms_norm_forward,
    rms_norm_fp8,
)

__version__ = "0.1.0"
__all__ = [
    "AddGradients",
    "GatedGradients",
    "Gradients",
    "Quantized",
    "add_rms_norm",
    "add_rms_norm_backward",
    "add_rms_norm_forward",
    "caffe2",
    "gated_rms_norm",
    "gated_rms_norm_backward",
    "gated_rms_norm_forward",
    "layer_norm",
    "layer_norm_backward",
    "layer_norm_forward",
    "reference",
    "rms_norm",
    "rms_norm_backward",
    "rms_norm_forward",
    "rms_norm_fp8",
    "testing",
]
