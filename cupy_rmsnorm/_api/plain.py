"""The norms alone."""

from .._arrays.request import ArrayRequest, answered, backward, forward
from .._spec.options import PostActivation, Rounding
from .._spec.results import (
    Array,
    Gradients,
)
from .annotations import AnyArray, Axis, DType


# fmt: off
@answered
def rms_norm(
    x: Array, weight: AnyArray = None, bias: AnyArray = None, *, axis: Axis = -1, eps: float = 1e-6,
    weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: DType = None, out: AnyArray = None,
    post_activation: PostActivation | None = None,
) -> ArrayRequest[Array]:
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
    x: Array, weight: AnyArray = None, bias: AnyArray = None, *, axis: Axis = -1, eps: float = 1e-6,
    weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: DType = None, out: AnyArray = None,
    post_activation: PostActivation | None = None,
) -> ArrayRequest[tuple[Array, Array]]:
    """`rms_norm`, returning (y, rstd). rstd has x's shape without the reduced axes, and is what backward needs."""
    return forward(
        ("y", "rstd"), {"x": x, "weight": weight, "bias": bias, "y": out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        post_activation=post_activation,
    )


@answered
def rms_norm_backward(
    dy: AnyArray, x: Array, rstd: AnyArray, weight: AnyArray = None, bias: AnyArray = None, *, axis: Axis = -1,
    weight_offset: float = 0.0, rounding: Rounding = "once", post_activation: PostActivation | None = None,
    out: AnyArray = None,
    eps: float = 1e-6, out_dtype: DType = None,
) -> ArrayRequest[Gradients[Array]]:
    """The gradients of `rms_norm`, each with its argument's shape and dtype.

    `out` is where to write them: an earlier result, a tuple like one with None for any to allocate, or an array for dx.
    """
    return backward(
        Gradients, {"x": x, "dy": dy, "rstd": rstd, "weight": weight, "bias": bias},
        axis=axis, weight_offset=weight_offset, rounding=rounding,
        post_activation=post_activation, out=out,
        eps=eps, out_dtype=out_dtype,
    )


@answered
def layer_norm(
    x: Array, weight: AnyArray = None, bias: AnyArray = None, *, axis: Axis = -1, eps: float = 1e-6,
    weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: DType = None, out: AnyArray = None,
    post_activation: PostActivation | None = None,
) -> ArrayRequest[Array]:
    """`rms_norm` of x minus its mean. The variance is taken about the mean, so a large mean does not cancel it."""
    return forward(
        ("y",), {"x": x, "weight": weight, "bias": bias, "y": out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype, centered=True,
        post_activation=post_activation,
    )


@answered
def layer_norm_forward(
    x: Array, weight: AnyArray = None, bias: AnyArray = None, *, axis: Axis = -1, eps: float = 1e-6,
    weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: DType = None, out: AnyArray = None,
    post_activation: PostActivation | None = None,
) -> ArrayRequest[tuple[Array, Array, Array]]:
    """`layer_norm`, returning (y, mean, rstd)."""
    return forward(
        ("y", "mean", "rstd"), {"x": x, "weight": weight, "bias": bias, "y": out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype, centered=True,
        post_activation=post_activation,
    )


@answered
def layer_norm_backward(
    dy: AnyArray, x: Array, mean: AnyArray, rstd: AnyArray, weight: AnyArray = None, bias: AnyArray = None, *,
    axis: Axis = -1, weight_offset: float = 0.0, rounding: Rounding = "once",
    post_activation: PostActivation | None = None, out: AnyArray = None,
    eps: float = 1e-6, out_dtype: DType = None,
) -> ArrayRequest[Gradients[Array]]:
    """The gradients of `layer_norm`."""
    return backward(
        Gradients, {"x": x, "dy": dy, "mean": mean, "rstd": rstd, "weight": weight, "bias": bias},
        axis=axis, weight_offset=weight_offset, rounding=rounding, centered=True,
        post_activation=post_activation, out=out,
        eps=eps, out_dtype=out_dtype,
    )
# fmt: on
