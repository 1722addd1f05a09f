"""The public array functions. Each only says what it asks for."""

from typing import Any

from ._arrays.request import Request, answered, backward, forward
from ._spec.operands import ARGUMENTS, forward_results
from ._spec.options import Activation, Fp8Format, PostActivation, Rounding, checked_options
from ._spec.results import AddGradients, Array, GatedGradients, Gradients, Quantized

Axis = int | tuple[int, ...] | None


# fmt: off
@answered
def rms_norm(
    x: Array, weight: Any = None, bias: Any = None, *, axis: Axis = -1, eps: float = 1e-6,
    weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: Any = None, out: Any = None,
    post_activation: PostActivation | None = None,
) -> Request[Array]:
    """y = x / sqrt(mean(x², axis) + eps) · (weight + weight_offset) + bias.

    Args:
        x: float16, bfloat16, float32 or float64, with any strides.
        weight, bias: along the reduced axes, or of a higher rank that broadcasts against x; any float dtype.
        axis: the axes reduced, as in NumPy.
        rounding: "once" rounds only y. "before_weight" also rounds the normalised x, as Llama's code does.
        out_dtype: y's dtype; x's by default.
        out: where to write y. It may be x itself.
        post_activation: "silu" applies that to the result, before it is rounded.

    Returns:
        `out` if given, else x's kind of array.
    """
    return forward(
        ("y",), {"x": x, "weight": weight, "bias": bias, "y": out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        post_activation=post_activation,
    )


@answered
def rms_norm_forward(
    x: Array, weight: Any = None, bias: Any = None, *, axis: Axis = -1, eps: float = 1e-6,
    weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: Any = None, out: Any = None,
    post_activation: PostActivation | None = None,
) -> Request[tuple[Array, Array]]:
    """`rms_norm`, returning (y, rstd). rstd has x's shape without the reduced axes, and is what backward needs."""
    return forward(
        ("y", "rstd"), {"x": x, "weight": weight, "bias": bias, "y": out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        post_activation=post_activation,
    )


@answered
def rms_norm_backward(
    dy: Any, x: Array, rstd: Any, weight: Any = None, bias: Any = None, *, axis: Axis = -1,
    weight_offset: float = 0.0, rounding: Rounding = "once",
    post_activation: PostActivation | None = None, out: Any = None,
) -> Request[Gradients[Array]]:
    """The gradients of `rms_norm`, each with its argument's shape and dtype.

    `out` is where to write them: an earlier result, a tuple like one with None for any to allocate, or an array for dx.
    """
    return backward(
        Gradients, {"x": x, "dy": dy, "rstd": rstd, "weight": weight, "bias": bias},
        axis=axis, weight_offset=weight_offset, rounding=rounding,
        post_activation=post_activation, out=out,
    )


@answered
def add_rms_norm(
    x: Array, residual: Any, weight: Any = None, bias: Any = None, *, axis: Axis = -1,
    eps: float = 1e-6, weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: Any = None,
    residual_dtype: Any = None, out: Any = None, residual_out: Any = None,
) -> Request[tuple[Array, Array]]:
    """(y, total), where total = x + residual and y = rms_norm(total), in one pass.

    total is rounded to `residual_dtype` (default: the residual's) before it is normalised, and y has x's dtype by
    default. `out=x, residual_out=residual` works in place.
    """
    return forward(
        ("y", "total"), {"x": x, "residual": residual, "weight": weight, "bias": bias, "y": out, "total": residual_out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        residual_dtype=residual_dtype,
    )


@answered
def add_rms_norm_forward(
    x: Array, residual: Any, weight: Any = None, bias: Any = None, *, axis: Axis = -1,
    eps: float = 1e-6, weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: Any = None,
    residual_dtype: Any = None, out: Any = None, residual_out: Any = None,
) -> Request[tuple[Array, Array, Array]]:
    """`add_rms_norm`, returning (y, total, rstd)."""
    return forward(
        ("y", "total", "rstd"),
        {"x": x, "residual": residual, "weight": weight, "bias": bias, "y": out, "total": residual_out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        residual_dtype=residual_dtype,
    )


@answered
def add_rms_norm_backward(
    dy: Any, dtotal: Any, total: Array, rstd: Any, weight: Any = None,
    bias: Any = None, *, axis: Axis = -1, weight_offset: float = 0.0, rounding: Rounding = "once",
    dx_dtype: Any = None, out: Any = None,
) -> Request[AddGradients[Array]]:
    """The gradients of `add_rms_norm`. Pass None as dy or dtotal for an output that went unused.

    dresidual has total's dtype, and dx has `dx_dtype` (default: dy's, or total's without a dy).
    """
    return backward(
        AddGradients, {"x": total, "dy": dy, "dtotal": dtotal, "rstd": rstd, "weight": weight, "bias": bias}, "total",
        axis=axis, weight_offset=weight_offset, rounding=rounding, dx_dtype=dx_dtype, out=out,
    )


@answered
def gated_rms_norm(
    x: Array, gate: Any, weight: Any = None, bias: Any = None, *, axis: Axis = -1,
    eps: float = 1e-6, weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: Any = None,
    activation: Activation = "silu", gate_first: bool = False, out: Any = None,
) -> Request[Array]:
    """rms_norm(x) · act(gate), or with `gate_first` rms_norm(x · act(gate)). `activation` is "silu" or "sigmoid"."""
    return forward(
        ("y",), {"x": x, "gate": gate, "weight": weight, "bias": bias, "y": out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        activation=activation, gate_first=gate_first,
    )


@answered
def gated_rms_norm_forward(
    x: Array, gate: Any, weight: Any = None, bias: Any = None, *, axis: Axis = -1,
    eps: float = 1e-6, weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: Any = None,
    activation: Activation = "silu", gate_first: bool = False, out: Any = None,
) -> Request[tuple[Array, Array]]:
    """`gated_rms_norm`, returning (y, rstd)."""
    return forward(
        ("y", "rstd"), {"x": x, "gate": gate, "weight": weight, "bias": bias, "y": out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        activation=activation, gate_first=gate_first,
    )


@answered
def gated_rms_norm_backward(
    dy: Any, x: Array, gate: Any, rstd: Any, weight: Any = None, bias: Any = None, *,
    axis: Axis = -1, weight_offset: float = 0.0, rounding: Rounding = "once", activation: Activation = "silu",
    gate_first: bool = False, out: Any = None,
) -> Request[GatedGradients[Array]]:
    """The gradients of `gated_rms_norm`."""
    return backward(
        GatedGradients, {"x": x, "dy": dy, "gate": gate, "rstd": rstd, "weight": weight, "bias": bias},
        axis=axis, weight_offset=weight_offset, rounding=rounding, activation=activation, gate_first=gate_first,
        out=out,
    )


@answered
def rms_norm_fp8(
    x: Array, weight: Any = None, bias: Any = None, *, residual: Any = None,
    scale: Any = None, block_size: int | None = None, fp8: Fp8Format = "e4m3", axis: Axis = -1, eps: float = 1e-6,
    weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: Any = None, residual_dtype: Any = None,
    out: Any = None, scale_out: Any = None, residual_out: Any = None, centered: bool = False,
    power_of_two: bool = False, normalized_out: Any = None,
) -> Request[Quantized[Array]]:
    """`rms_norm` (or `add_rms_norm`, given a residual), quantised to "e4m3" or "e5m2". It has no gradient.

    y is rounded to `out_dtype` first, and saturates. `scale` is a one-element float32 array. Without it a scale is
    computed for each row, or for each block of `block_size` (64 or 128) columns. Only torch has FP8 tensors; other
    kinds hold the bytes as uint8. `centered` makes it a LayerNorm, `power_of_two` rounds each computed scale up to one,
    and `normalized_out` receives the unquantised y.
    """
    options = checked_options(
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        residual_dtype=residual_dtype, fp8=fp8, block_size=block_size, centered=centered, power_of_two=power_of_two,
    )
    arrays = {"x": x, "residual": residual, "weight": weight, "bias": bias, "scale": scale}
    arrays["normalized"] = normalized_out
    results = forward_results(options, [name for name, array in arrays.items() if array is not None])
    return Request(
        options, arrays | {"y": out, "scale_out": scale_out, "total": residual_out}, results, ARGUMENTS,
        lambda found: Quantized(found["y"], found.get("scale_out", scale), found.get("total")),
    )


@answered
def layer_norm(
    x: Array, weight: Any = None, bias: Any = None, *, axis: Axis = -1, eps: float = 1e-6,
    weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: Any = None, out: Any = None,
    post_activation: PostActivation | None = None,
) -> Request[Array]:
    """`rms_norm` of x minus its mean. The variance is taken about the mean, so a large mean does not cancel it."""
    return forward(
        ("y",), {"x": x, "weight": weight, "bias": bias, "y": out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype, centered=True,
        post_activation=post_activation,
    )


@answered
def layer_norm_forward(
    x: Array, weight: Any = None, bias: Any = None, *, axis: Axis = -1, eps: float = 1e-6,
    weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: Any = None, out: Any = None,
    post_activation: PostActivation | None = None,
) -> Request[tuple[Array, Array, Array]]:
    """`layer_norm`, returning (y, mean, rstd)."""
    return forward(
        ("y", "mean", "rstd"), {"x": x, "weight": weight, "bias": bias, "y": out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype, centered=True,
        post_activation=post_activation,
    )


@answered
def layer_norm_backward(
    dy: Any, x: Array, mean: Any, rstd: Any, weight: Any = None, bias: Any = None, *,
    axis: Axis = -1, weight_offset: float = 0.0, rounding: Rounding = "once",
    post_activation: PostActivation | None = None, out: Any = None,
) -> Request[Gradients[Array]]:
    """The gradients of `layer_norm`."""
    return backward(
        Gradients, {"x": x, "dy": dy, "mean": mean, "rstd": rstd, "weight": weight, "bias": bias},
        axis=axis, weight_offset=weight_offset, rounding=rounding, centered=True,
        post_activation=post_activation, out=out,
    )


@answered
def add_layer_norm(
    x: Array, residual: Any, weight: Any = None, bias: Any = None, *, axis: Axis = -1,
    eps: float = 1e-6, weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: Any = None,
    residual_dtype: Any = None, out: Any = None, residual_out: Any = None,
) -> Request[tuple[Array, Array]]:
    """`add_rms_norm` with a `layer_norm`."""
    return forward(
        ("y", "total"), {"x": x, "residual": residual, "weight": weight, "bias": bias, "y": out, "total": residual_out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        residual_dtype=residual_dtype, centered=True,
    )


@answered
def add_layer_norm_forward(
    x: Array, residual: Any, weight: Any = None, bias: Any = None, *, axis: Axis = -1,
    eps: float = 1e-6, weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: Any = None,
    residual_dtype: Any = None, out: Any = None, residual_out: Any = None,
) -> Request[tuple[Array, Array, Array, Array]]:
    """`add_layer_norm`, returning (y, total, mean, rstd)."""
    return forward(
        ("y", "total", "mean", "rstd"),
        {"x": x, "residual": residual, "weight": weight, "bias": bias, "y": out, "total": residual_out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        residual_dtype=residual_dtype, centered=True,
    )


@answered
def add_layer_norm_backward(
    dy: Any, dtotal: Any, total: Array, mean: Any, rstd: Any, weight: Any = None,
    bias: Any = None, *, axis: Axis = -1, weight_offset: float = 0.0, rounding: Rounding = "once",
    dx_dtype: Any = None, out: Any = None,
) -> Request[AddGradients[Array]]:
    """The gradients of `add_layer_norm`, as `add_rms_norm_backward` gives them."""
    return backward(
        AddGradients,
        {"x": total, "dy": dy, "dtotal": dtotal, "mean": mean, "rstd": rstd, "weight": weight, "bias": bias}, "total",
        axis=axis, weight_offset=weight_offset, rounding=rounding, dx_dtype=dx_dtype, centered=True, out=out,
    )
# fmt: on
