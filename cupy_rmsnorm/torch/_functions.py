"""The public torch functions. Each only says what it asks for."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._spec.e8m0 import as_bytes, as_e8m0
from .._spec.options import Activation, Fp8Format, PostActivation, Rounding, ScaleFormat
from .._spec.results import Quantized
from ._dispatch import operators, scripting
from ._dispatch.norm import CENTERED, RMS, added_norm, norm_settings, plain_norm
from ._dispatch.route import normalize

Shape = int | Sequence[int]


def decompositions() -> dict[Any, Callable[..., Sequence[Tensor]]]:
    """For `ExportedProgram.run_decompositions`: the result runs without this package."""
    return {operators.run: operators.decomposition, **scripting.TRANSLATORS}


def _require(name: str, tensor: Tensor | None) -> None:
    if tensor is None:
        raise TypeError(f"{name} is None; it must be a tensor")


# fmt: off
def rms_norm(
    input: Tensor, normalized_shape: Shape, weight: Tensor | None = None, eps: float | None = None, *,
    bias: Tensor | None = None, weight_offset: float = 0.0, rounding: Rounding = "once",
    out_dtype: torch.dtype | None = None, memory_efficient: bool = False, axis: int | None = None,
    out: Tensor | None = None, post_activation: PostActivation | None = None,
) -> Tensor:
    """`torch.nn.functional.rms_norm`, with the options of `cupy_rmsnorm.rms_norm`.

    `eps=None` is float32's epsilon (float64's for float64). Autocast casts nothing. `memory_efficient` saves the
    output for backward in place of the input, which loses information where the weight is near zero. `axis` is where
    `normalized_shape` starts: 1 for the channels of NCHW. `out` may be given where no gradient is needed.
    """
    norm = plain_norm(
        normalized_shape, eps, weight_offset, rounding, out_dtype, memory_efficient, RMS, axis, post_activation
    )
    return (normalize(norm, input, weight, bias) if out is None else normalize(norm, input, weight, bias, y=out))[0]


def layer_norm(
    input: Tensor, normalized_shape: Shape, weight: Tensor | None = None, bias: Tensor | None = None,
    eps: float = 1e-5, *, weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: torch.dtype | None = None,
    memory_efficient: bool = False, axis: int | None = None, out: Tensor | None = None,
    post_activation: PostActivation | None = None,
) -> Tensor:
    """`torch.nn.functional.layer_norm`, with the options of `rms_norm`."""
    norm = plain_norm(
        normalized_shape, eps, weight_offset, rounding, out_dtype, memory_efficient, CENTERED, axis, post_activation
    )
    return (normalize(norm, input, weight, bias) if out is None else normalize(norm, input, weight, bias, y=out))[0]


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5, *,
    post_activation: PostActivation | None = None,
) -> Tensor:
    """`torch.nn.functional.group_norm`, with SiLU after it if asked for. A channels-last input keeps its layout."""
    if not isinstance(input, (Tensor, torch.fx.Proxy)):
        raise TypeError(f"input is a {type(input).__name__}; it must be a tensor")
    if isinstance(input, Tensor) and (input.is_nested or input.ndim < 2):
        raise ValueError("input is nested, or has fewer than two axes; it must have samples, channels and any others")
    norm = norm_settings(
        input.shape[1], axis=1, groups=num_groups, eps=eps, centered=True, post_activation=post_activation
    )
    return normalize(norm, input, weight, bias)[0]


def add_rms_norm(
    input: Tensor, residual: Tensor, normalized_shape: Shape, weight: Tensor | None = None, eps: float | None = None,
    *, bias: Tensor | None = None, weight_offset: float = 0.0, rounding: Rounding = "once",
    out_dtype: torch.dtype | None = None, memory_efficient: bool = False, residual_dtype: torch.dtype | None = None,
    out: Tensor | None = None, residual_out: Tensor | None = None, axis: int | None = None,
) -> tuple[Tensor, Tensor]:
    """(y, total), where total = input + residual and y = rms_norm(total), in one pass.

    total has `residual_dtype` (default: the residual's) and y has input's dtype by default. `out` and
    `residual_out` may be given where no gradient is needed, and may be the inputs themselves.
    """
    _require("residual", residual)
    norm = added_norm(
        normalized_shape, eps, weight_offset, rounding, out_dtype, memory_efficient, RMS, axis, residual_dtype
    )
    y, total = normalize(norm, input, weight, bias, residual=residual, y=out, total=residual_out)
    return y, total


def add_layer_norm(
    input: Tensor, residual: Tensor, normalized_shape: Shape, weight: Tensor | None = None, bias: Tensor | None = None,
    eps: float = 1e-5, *, weight_offset: float = 0.0, rounding: Rounding = "once",
    out_dtype: torch.dtype | None = None, memory_efficient: bool = False, residual_dtype: torch.dtype | None = None,
    out: Tensor | None = None, residual_out: Tensor | None = None, axis: int | None = None,
) -> tuple[Tensor, Tensor]:
    """`add_rms_norm` with a `layer_norm`."""
    _require("residual", residual)
    norm = added_norm(
        normalized_shape, eps, weight_offset, rounding, out_dtype, memory_efficient, CENTERED, axis, residual_dtype
    )
    y, total = normalize(norm, input, weight, bias, residual=residual, y=out, total=residual_out)
    return y, total


def rotary_rms_norm(
    input: Tensor, cos: Tensor, sin: Tensor, normalized_shape: Shape, weight: Tensor | None = None,
    eps: float | None = None, *, bias: Tensor | None = None, interleaved: bool = False, rotary_dim: int | None = None,
    stepwise: bool = False, weight_offset: float = 0.0, rounding: Rounding = "once",
    out_dtype: torch.dtype | None = None, memory_efficient: bool = False, axis: int | None = None,
    out: Tensor | None = None, rotate_first: bool = False,
) -> Tensor:
    """`cupy_rmsnorm.rotary_rms_norm` on tensors. It refuses `memory_efficient`, and a table that needs a gradient."""
    _require("cos", cos)
    _require("sin", sin)
    norm = norm_settings(
        normalized_shape, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        memory_efficient=memory_efficient, axis=axis, stepwise=stepwise, interleaved=interleaved, rotary_dim=rotary_dim,
        rotate_first=rotate_first,
    )
    return normalize(norm, input, weight, bias, cos=cos, sin=sin, y=out)[0]


def modulated_norm(
    input: Tensor, scale: Tensor | None, shift: Tensor | None, normalized_shape: Shape, weight: Tensor | None = None,
    eps: float | None = None, *, bias: Tensor | None = None, centered: bool = False, stepwise: bool = False,
    weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: torch.dtype | None = None,
    memory_efficient: bool = False, axis: int | None = None, out: Tensor | None = None,
) -> Tensor:
    """`cupy_rmsnorm.modulated_norm` on tensors. With a scale or a shift it refuses `memory_efficient`."""
    norm = norm_settings(
        normalized_shape, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        memory_efficient=memory_efficient, centered=centered, axis=axis, stepwise=stepwise,
    )
    return normalize(norm, input, weight, bias, gain=scale, shift=shift, y=out)[0]


def add_modulated_norm(
    input: Tensor, residual: Tensor, scale: Tensor | None, shift: Tensor | None, normalized_shape: Shape,
    weight: Tensor | None = None, eps: float | None = None, *, bias: Tensor | None = None,
    x_scale: Tensor | None = None, centered: bool = False, stepwise: bool = False, weight_offset: float = 0.0,
    rounding: Rounding = "once", out_dtype: torch.dtype | None = None, memory_efficient: bool = False,
    residual_dtype: torch.dtype | None = None, axis: int | None = None, out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """(y, total), where total = residual + x_scale · input and y = modulated_norm(total), in one pass."""
    _require("residual", residual)
    norm = norm_settings(
        normalized_shape, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        memory_efficient=memory_efficient, centered=centered, axis=axis, stepwise=stepwise,
        residual_dtype=residual_dtype,
    )
    y, total = normalize(
        norm, input, weight, bias, residual=residual, gain=scale, shift=shift, x_scale=x_scale, y=out,
        total=residual_out,
    )
    return y, total


def gated_rms_norm(
    input: Tensor, gate: Tensor, normalized_shape: Shape, weight: Tensor | None = None, eps: float | None = None, *,
    bias: Tensor | None = None, weight_offset: float = 0.0, rounding: Rounding = "once",
    out_dtype: torch.dtype | None = None, memory_efficient: bool = False, activation: Activation = "silu",
    gate_first: bool = False,
) -> Tensor:
    """rms_norm(input) · act(gate), or with `gate_first` rms_norm(input · act(gate)). It refuses `memory_efficient`."""
    _require("gate", gate)
    norm = norm_settings(
        normalized_shape, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        memory_efficient=memory_efficient, activation=activation, gate_first=gate_first,
    )
    return normalize(norm, input, weight, bias, gate=gate)[0]


def rms_norm_fp8(
    input: Tensor, normalized_shape: Shape, weight: Tensor | None = None, eps: float | None = None, *,
    bias: Tensor | None = None, residual: Tensor | None = None, scale: Tensor | None = None,
    block_size: int | None = None, fp8: Fp8Format = "e4m3", weight_offset: float = 0.0, rounding: Rounding = "once",
    out_dtype: torch.dtype | None = None, residual_dtype: torch.dtype | None = None, out: Tensor | None = None,
    scale_out: Tensor | None = None, residual_out: Tensor | None = None, centered: bool = False,
    power_of_two: bool = False, normalized_out: Tensor | None = None, scale_format: ScaleFormat = "float32",
) -> Quantized[Tensor]:
    """`cupy_rmsnorm.rms_norm_fp8` on tensors, ready for `torch._scaled_mm`. It has no gradient."""
    norm = norm_settings(
        normalized_shape, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        residual_dtype=residual_dtype, fp8=fp8, block_size=block_size, centered=centered, power_of_two=power_of_two,
        scale_format=scale_format,
    )
    has_floats = scale_format == "float32"
    found = normalize(
        norm, input, weight, bias, residual=residual, scale=scale, y=out, total=residual_out, normalized=normalized_out,
        scale_out=scale_out if has_floats or scale_out is None else as_bytes(scale_out),
    )
    if has_floats:
        scales = found[-1]
    elif scale_out is None:
        scales = as_e8m0(found[-1])
    else:
        scales = scale_out
    return Quantized(found[0], scales if scale is None else scale, None if residual is None else found[1])
# fmt: on
