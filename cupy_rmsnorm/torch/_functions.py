"""The public torch functions. Each only says what it asks for."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._help.arrays import FP8, L2, PROJECTION
from .._help.docstrings import documented
from .._help.tensors import TENSORS
from .._spec.curves import Glu
from .._spec.e8m0 import as_bytes, as_e8m0
from .._spec.options import Fp8Format, GateActivation, PostActivation, Rounding, ScaleFormat
from .._spec.results import Quantized
from ._dispatch import operators, projection, scripting
from ._dispatch.norm import CENTERED, RMS, added_norm, norm_settings, plain_norm, settings_along
from ._dispatch.route import normalize

Shape = int | Sequence[int]


def decompositions() -> dict[Any, Callable[..., Sequence[Tensor]]]:
    """For running an exported program without this package.

    Returns:
        A table for `ExportedProgram.run_decompositions`, which puts torch's own operations in place of
        ours.
    """
    return {
        operators.run: operators.decomposition,
        projection.operator: projection.decomposition,
        **scripting.TRANSLATORS,
    }


def _require(name: str, tensor: Tensor | None) -> None:
    if tensor is None:
        raise TypeError(f"{name} is None; it must be a tensor")


# fmt: off
@documented(TENSORS)
def rms_norm(
    input: Tensor, normalized_shape: Shape, weight: Tensor | None = None, eps: float | None = None, *,
    bias: Tensor | None = None, weight_offset: float = 0.0, rounding: Rounding = "once",
    out_dtype: torch.dtype | None = None, memory_efficient: bool = False, axis: int | None = None,
    out: Tensor | None = None, post_activation: PostActivation | None = None,
) -> Tensor:
    """RMSNorm, with the arguments of `torch.nn.functional.rms_norm` and more. Autocast casts nothing.

        y = input / sqrt(mean(input²) + eps) · (weight + weight_offset) + bias

    Returns:
        y, with the input's shape.

    Example:
        >>> import torch, cupy_rmsnorm.torch as ours
        >>> x = torch.tensor([[1.0, 7.0]])
        >>> ours.rms_norm(x, (2,), torch.tensor([2.0, 2.0]), eps=1e-6)
        tensor([[0.4000, 2.8000]])
    """
    norm = plain_norm(
        normalized_shape, eps, weight_offset, rounding, out_dtype, memory_efficient, RMS, axis, post_activation
    )
    return (normalize(norm, input, weight, bias) if out is None else normalize(norm, input, weight, bias, y=out))[0]


@documented(TENSORS)
def layer_norm(
    input: Tensor, normalized_shape: Shape, weight: Tensor | None = None, bias: Tensor | None = None,
    eps: float = 1e-5, *, weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: torch.dtype | None = None,
    memory_efficient: bool = False, axis: int | None = None, out: Tensor | None = None,
    post_activation: PostActivation | None = None,
) -> Tensor:
    """LayerNorm, with the arguments of `torch.nn.functional.layer_norm` and more.

        y = (input - mean(input)) / sqrt(var(input) + eps) · (weight + weight_offset) + bias

    Returns:
        y, with the input's shape.

    Example:
        >>> import torch, cupy_rmsnorm.torch as ours
        >>> x = torch.tensor([[1.0, 7.0]])
        >>> ours.layer_norm(x, (2,))
        tensor([[-1.0000,  1.0000]])
    """
    norm = plain_norm(
        normalized_shape, eps, weight_offset, rounding, out_dtype, memory_efficient, CENTERED, axis, post_activation
    )
    return (normalize(norm, input, weight, bias) if out is None else normalize(norm, input, weight, bias, y=out))[0]


@documented(
    TENSORS,
    input="a floating tensor of the shape (N, C, ...).",
    weight="has the shape (C,), or is None.",
)
def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5, *,
    post_activation: PostActivation | None = None,
) -> Tensor:
    """GroupNorm, with the arguments of `torch.nn.functional.group_norm`, and an activation after it if asked for.

        y = (input - mean) / sqrt(var + eps) · weight + bias
        where mean and var are over one sample's group of channels, at all their positions

    Returns:
        y, with the input's shape. A channels-last input keeps its layout.
    """
    if not isinstance(input, (Tensor, torch.fx.Proxy)):
        raise TypeError(f"input is a {type(input).__name__}; it must be a tensor")
    if isinstance(input, Tensor) and (input.is_nested or input.ndim < 2):
        raise ValueError("input is nested, or has fewer than two axes; it must have samples, channels and any others")
    norm = norm_settings(
        input.shape[1], axis=1, groups=num_groups, eps=eps, centered=True, post_activation=post_activation
    )
    return normalize(norm, input, weight, bias)[0]


@documented(TENSORS)
def add_rms_norm(
    input: Tensor, residual: Tensor | None, normalized_shape: Shape, weight: Tensor | None = None,
    eps: float | None = None, *, bias: Tensor | None = None, weight_offset: float = 0.0, rounding: Rounding = "once",
    out_dtype: torch.dtype | None = None, memory_efficient: bool = False, residual_dtype: torch.dtype | None = None,
    out: Tensor | None = None, residual_out: Tensor | None = None, axis: int | None = None,
) -> tuple[Tensor, Tensor]:
    """A residual add and the RMSNorm of its sum, in one pass.

        total = input + residual
        y = total / sqrt(mean(total²) + eps) · (weight + weight_offset) + bias

    Returns:
        (y, total), each with the input's shape.

    Example:
        >>> import torch, cupy_rmsnorm.torch as ours
        >>> y, total = ours.add_rms_norm(torch.tensor([[1.0, 3.0]]), torch.tensor([[0.0, 4.0]]), (2,))
        >>> y, total
        (tensor([[0.2000, 1.4000]]), tensor([[1., 7.]]))
    """
    norm = added_norm(
        normalized_shape, eps, weight_offset, rounding, out_dtype, memory_efficient, RMS, axis, residual_dtype,
        residual is None,
    )
    y, total = normalize(norm, input, weight, bias, residual=residual, y=out, total=residual_out)
    return y, total


@documented(TENSORS)
def add_layer_norm(
    input: Tensor, residual: Tensor | None, normalized_shape: Shape, weight: Tensor | None = None,
    bias: Tensor | None = None, eps: float = 1e-5, *, weight_offset: float = 0.0, rounding: Rounding = "once",
    out_dtype: torch.dtype | None = None, memory_efficient: bool = False, residual_dtype: torch.dtype | None = None,
    out: Tensor | None = None, residual_out: Tensor | None = None, axis: int | None = None,
) -> tuple[Tensor, Tensor]:
    """A residual add and the LayerNorm of its sum, in one pass.

        total = input + residual
        y = (total - mean(total)) / sqrt(var(total) + eps) · (weight + weight_offset) + bias

    Returns:
        (y, total), each with the input's shape.
    """
    norm = added_norm(
        normalized_shape, eps, weight_offset, rounding, out_dtype, memory_efficient, CENTERED, axis, residual_dtype,
        residual is None,
    )
    y, total = normalize(norm, input, weight, bias, residual=residual, y=out, total=residual_out)
    return y, total


@documented(TENSORS, memory_efficient="must be False here.")
def rotary_rms_norm(
    input: Tensor, cos: Tensor, sin: Tensor, normalized_shape: Shape, weight: Tensor | None = None,
    eps: float | None = None, *, bias: Tensor | None = None, interleaved: bool = False, rotary_dim: int | None = None,
    stepwise: bool = False, weight_offset: float = 0.0, rounding: Rounding = "once",
    out_dtype: torch.dtype | None = None, memory_efficient: bool = False, axis: int | None = None,
    out: Tensor | None = None, rotate_first: bool = False,
) -> Tensor:
    """RMSNorm, and then the rotary embedding along the last axis, which must be reduced.

        n = input / sqrt(mean(input²) + eps) · (weight + weight_offset) + bias
        each pair (a, b) of n's columns becomes (a, b) · cos + (-b, a) · sin

    It refuses a table that needs a gradient.

    Returns:
        y, with the input's shape.
    """
    _require("cos", cos)
    _require("sin", sin)
    norm = norm_settings(
        normalized_shape, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        memory_efficient=memory_efficient, axis=axis, stepwise=stepwise, interleaved=interleaved, rotary_dim=rotary_dim,
        rotate_first=rotate_first,
    )
    return normalize(norm, input, weight, bias, cos=cos, sin=sin, y=out)[0]


@documented(TENSORS, memory_efficient="must be False if there is a scale or a shift.")
def modulated_norm(
    input: Tensor, scale: Tensor | None, shift: Tensor | None, normalized_shape: Shape, weight: Tensor | None = None,
    eps: float | None = None, *, bias: Tensor | None = None, centered: bool = False, stepwise: bool = False,
    weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: torch.dtype | None = None,
    memory_efficient: bool = False, axis: int | None = None, out: Tensor | None = None,
) -> Tensor:
    """A norm with a scale and a shift, as in AdaLN.

        y = rms_norm(input, weight, bias) · (1 + scale) + shift

    Returns:
        y, with the input's shape.
    """
    norm = norm_settings(
        normalized_shape, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        memory_efficient=memory_efficient, centered=centered, axis=axis, stepwise=stepwise,
    )
    return normalize(norm, input, weight, bias, gain=scale, shift=shift, y=out)[0]


@documented(TENSORS, memory_efficient="must be False if there is a scale, a shift or an x_scale.")
def add_modulated_norm(
    input: Tensor, residual: Tensor | None, scale: Tensor | None, shift: Tensor | None, normalized_shape: Shape,
    weight: Tensor | None = None, eps: float | None = None, *, bias: Tensor | None = None,
    x_scale: Tensor | None = None, centered: bool = False, stepwise: bool = False, weight_offset: float = 0.0,
    rounding: Rounding = "once", out_dtype: torch.dtype | None = None, memory_efficient: bool = False,
    residual_dtype: torch.dtype | None = None, axis: int | None = None, out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """A residual add and the modulated norm of its sum, in one pass.

        total = residual + x_scale · input
        y = rms_norm(total, weight, bias) · (1 + scale) + shift

    Returns:
        (y, total), each with the input's shape.
    """
    norm = norm_settings(
        normalized_shape, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        memory_efficient=memory_efficient, centered=centered, axis=axis, stepwise=stepwise,
        residual_dtype=residual_dtype, starts_stream=residual is None,
    )
    y, total = normalize(
        norm, input, weight, bias, residual=residual, gain=scale, shift=shift, x_scale=x_scale, y=out,
        total=residual_out,
    )
    return y, total


@documented(TENSORS, memory_efficient="must be False here.")
def gated_rms_norm(
    input: Tensor, gate: Tensor, normalized_shape: Shape, weight: Tensor | None = None, eps: float | None = None, *,
    bias: Tensor | None = None, weight_offset: float = 0.0, rounding: Rounding = "once",
    out_dtype: torch.dtype | None = None, memory_efficient: bool = False, activation: GateActivation = "silu",
    gate_first: bool = False, centered: bool = False,
) -> Tensor:
    """RMSNorm with a gate, as in Mamba.

        y = rms_norm(input, weight, bias) · act(gate)
        y = rms_norm(input · act(gate), weight, bias)      with gate_first

    Returns:
        y, with the input's shape.
    """
    _require("gate", gate)
    norm = norm_settings(
        normalized_shape, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        memory_efficient=memory_efficient, activation=activation, gate_first=gate_first, centered=centered,
    )
    return normalize(norm, input, weight, bias, gate=gate)[0]


@documented(
    TENSORS | L2,
    input="a floating tensor on any device.",
    axis="the axis along which each row lies, or a tuple of axes.",
)
def l2_norm(
    input: Tensor, *, axis: int | tuple[int, ...] = -1, eps: float = 1e-6, clamp: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """L2 normalisation, in either spelling of eps. It rounds once.

        y = input / sqrt(sum(input², axis) + eps)
        y = input / max(sqrt(sum(input², axis)), eps)      with clamp, as in `torch.nn.functional.normalize`

    Returns:
        y, with the input's shape.

    Example:
        >>> import torch, cupy_rmsnorm.torch as ours
        >>> ours.l2_norm(torch.tensor([[3.0, 4.0]]))
        tensor([[0.6000, 0.8000]])
    """
    if not isinstance(input, (Tensor, torch.fx.Proxy)):
        raise TypeError(f"input is a {type(input).__name__}; it must be a tensor")
    norm = settings_along(input, axis, eps=eps, clamp=clamp, out_dtype=out_dtype, sums_squares=True)
    return normalize(norm, input)[0]


@documented(TENSORS | FP8)
def rms_norm_fp8(
    input: Tensor, normalized_shape: Shape, weight: Tensor | None = None, eps: float | None = None, *,
    bias: Tensor | None = None, residual: Tensor | None = None, scale: Tensor | None = None,
    block_size: int | None = None, fp8: Fp8Format = "e4m3", weight_offset: float = 0.0, rounding: Rounding = "once",
    out_dtype: torch.dtype | None = None, residual_dtype: torch.dtype | None = None, out: Tensor | None = None,
    scale_out: Tensor | None = None, residual_out: Tensor | None = None, centered: bool = False,
    power_of_two: bool = False, normalized_out: Tensor | None = None, scale_format: ScaleFormat = "float32",
) -> Quantized[Tensor]:
    """RMSNorm with its result in FP8, ready for `torch._scaled_mm`. It has no gradient.

        y = rms_norm(input, weight, bias), or that of total = input + residual
        data = y / scale, rounded to FP8

    Returns:
        Quantized(data, scale, total). data has the input's shape, and total is None without a residual.
    """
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


@documented(TENSORS | PROJECTION, input="a floating tensor on any device. Its last axis is normalised.")
def norm_linear(
    input: Tensor, weight: Tensor | None, matrices: Tensor | Sequence[Tensor], *, bias: Tensor | None = None,
    matrix_biases: Tensor | Sequence[Tensor | None] | None = None, glu: Glu | None = None, centered: bool = False,
    eps: float | None = None, weight_offset: float = 0.0, rounding: Rounding = "once",
) -> Tensor | tuple[Tensor, ...]:
    """A norm over the last axis, and the linear layers that read it. For up to 16 rows that is one launch.

        y = rms_norm(input, weight, bias), or with `centered` layer_norm(input, weight, bias)
        output = F.linear(y, matrix, matrix_bias), for each matrix
        with `glu`: output = act(first output) · second output

    Each step rounds as those calls do. More rows take those very calls, and so does a call that needs a gradient, or
    whose matrices autocast has to cast.

    Returns:
        One tensor of the shape (..., outputs) for one matrix or with `glu`, and otherwise a tuple with one for each
        matrix.

    Example:
        >>> import torch, cupy_rmsnorm.torch as ours
        >>> x, matrix = torch.tensor([[1.0, 7.0]]), torch.tensor([[10.0, 0.0], [5.0, 5.0]])
        >>> ours.norm_linear(x, None, matrix)
        tensor([[2., 8.]])
    """
    norm = norm_settings(1, eps=eps, weight_offset=weight_offset, rounding=rounding, centered=centered)
    tensors = projection.named_tensors(input, weight, bias, matrices, matrix_biases)
    outputs = projection.project(projection.settings_text(norm.options, glu), tensors)
    return outputs[0] if isinstance(matrices, Tensor) or glu is not None else tuple(outputs)
# fmt: on
