"""The public torch functions. Each only describes its problem."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._api import Quantized
from ._route import normalize

Shape = int | Sequence[int]


def _require(name: str, tensor: Tensor | None) -> None:
    if tensor is None:
        raise TypeError(f"{name} is None; it must be a tensor")


# fmt: off
def rms_norm(
    input: Tensor, normalized_shape: Shape, weight: Tensor | None = None, eps: float | None = None, *,
    bias: Tensor | None = None, weight_offset: float = 0.0, rounding: str = "once",
    out_dtype: torch.dtype | None = None, memory_efficient: bool = False,
) -> Tensor:
    """`torch.nn.functional.rms_norm`, with the options of `cupy_rmsnorm.rms_norm`.

    `eps=None` is float32's epsilon (float64's for float64). Autocast casts nothing. `memory_efficient` saves the
    output for backward in place of the input, which loses information where the weight is near zero.
    """
    y: Tensor = normalize(
        normalized_shape, (eps, weight_offset, rounding, out_dtype, memory_efficient), (input, weight, bias)
    )
    return y


def layer_norm(
    input: Tensor, normalized_shape: Shape, weight: Tensor | None = None, bias: Tensor | None = None,
    eps: float = 1e-5, *, weight_offset: float = 0.0, rounding: str = "once", out_dtype: torch.dtype | None = None,
    memory_efficient: bool = False,
) -> Tensor:
    """`torch.nn.functional.layer_norm`, with the options of `rms_norm`."""
    y: Tensor = normalize(
        normalized_shape, (eps, weight_offset, rounding, out_dtype, memory_efficient, True), (input, weight, bias)
    )
    return y


def add_rms_norm(
    input: Tensor, residual: Tensor, normalized_shape: Shape, weight: Tensor | None = None, eps: float | None = None,
    *, bias: Tensor | None = None, weight_offset: float = 0.0, rounding: str = "once",
    out_dtype: torch.dtype | None = None, memory_efficient: bool = False, residual_dtype: torch.dtype | None = None,
    out: Tensor | None = None, residual_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """(y, total), where total = input + residual and y = rms_norm(total), in one pass.

    total has `residual_dtype` (default: the residual's) and y has input's dtype by default. `out` and
    `residual_out` may be given where no gradient is needed, and may be the inputs themselves.
    """
    _require("residual", residual)
    y, total = normalize(
        normalized_shape,
        (eps, weight_offset, rounding, out_dtype, memory_efficient, False, None, False, residual_dtype),
        (input, weight, bias, residual, None, None, out, residual_out),
    )
    return y, total


def gated_rms_norm(
    input: Tensor, gate: Tensor, normalized_shape: Shape, weight: Tensor | None = None, eps: float | None = None, *,
    bias: Tensor | None = None, weight_offset: float = 0.0, rounding: str = "once",
    out_dtype: torch.dtype | None = None, memory_efficient: bool = False, activation: str = "silu",
    gate_first: bool = False,
) -> Tensor:
    """rms_norm(input) · act(gate), or with `gate_first` rms_norm(input · act(gate)). It refuses `memory_efficient`."""
    _require("gate", gate)
    y: Tensor = normalize(
        normalized_shape, (eps, weight_offset, rounding, out_dtype, memory_efficient, False, activation, gate_first),
        (input, weight, bias, None, gate),
    )
    return y


def rms_norm_fp8(
    input: Tensor, normalized_shape: Shape, weight: Tensor | None = None, eps: float | None = None, *,
    bias: Tensor | None = None, residual: Tensor | None = None, scale: Tensor | None = None,
    block_size: int | None = None, fp8: str = "e4m3", weight_offset: float = 0.0, rounding: str = "once",
    out_dtype: torch.dtype | None = None, residual_dtype: torch.dtype | None = None, out: Tensor | None = None,
    scale_out: Tensor | None = None, residual_out: Tensor | None = None,
) -> Quantized:
    """`cupy_rmsnorm.rms_norm_fp8` on tensors, ready for `torch._scaled_mm`. It has no gradient."""
    if fp8 is None:
        raise ValueError("fp8 is None; it must be one of 'e4m3', 'e5m2'")
    found = normalize(
        normalized_shape,
        (eps, weight_offset, rounding, out_dtype, False, False, None, False, residual_dtype, fp8, block_size),
        (input, weight, bias, residual, None, scale, out, residual_out, scale_out),
    )
    found = found if isinstance(found, tuple) else (found,)
    return Quantized(found[0], found[-1] if scale is None else scale, None if residual is None else found[1])
# fmt: on
