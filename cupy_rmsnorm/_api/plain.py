"""The norms alone."""

from .._arrays.request import ArrayRequest, answered, backward, forward
from .._help.arrays import ARRAYS, BACKWARD
from .._help.docstrings import documented
from .._spec.options import PostActivation, Rounding
from .._spec.results import (
    Array,
    Gradients,
)
from .annotations import AnyArray, Axis, DType


# fmt: off
@documented(ARRAYS)
@answered
def rms_norm(
    x: Array, weight: AnyArray = None, bias: AnyArray = None, *, axis: Axis = -1, eps: float = 1e-6,
    weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: DType = None, out: AnyArray = None,
    post_activation: PostActivation | None = None,
) -> ArrayRequest[Array]:
    """RMSNorm.

        y = x / sqrt(mean(x², axis) + eps) · (weight + weight_offset) + bias

    Returns:
        y, with x's shape.

    Example:
        >>> import cupy as cp, cupy_rmsnorm
        >>> x = cp.asarray([[1.0, 7.0]])
        >>> cupy_rmsnorm.rms_norm(x, cp.asarray([10.0, 10.0])).round(3).tolist()
        [[2.0, 14.0]]
    """
    return forward(
        ("y",), {"x": x, "weight": weight, "bias": bias, "y": out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        post_activation=post_activation,
    )


@documented(ARRAYS)
@answered
def rms_norm_forward(
    x: Array, weight: AnyArray = None, bias: AnyArray = None, *, axis: Axis = -1, eps: float = 1e-6,
    weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: DType = None, out: AnyArray = None,
    post_activation: PostActivation | None = None,
) -> ArrayRequest[tuple[Array, Array]]:
    """`rms_norm`, which also returns what `rms_norm_backward` needs.

        y = x / sqrt(mean(x², axis) + eps) · (weight + weight_offset) + bias

    Returns:
        (y, rstd). rstd is the reciprocal of the root in the formula, in float32, or in float64 for a
        float64 x. It has x's shape without the reduced axes.
    """
    return forward(
        ("y", "rstd"), {"x": x, "weight": weight, "bias": bias, "y": out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        post_activation=post_activation,
    )


@documented(ARRAYS | BACKWARD)
@answered
def rms_norm_backward(
    dy: AnyArray, x: Array, rstd: AnyArray, weight: AnyArray = None, bias: AnyArray = None, *, axis: Axis = -1,
    weight_offset: float = 0.0, rounding: Rounding = "once", post_activation: PostActivation | None = None,
    out: AnyArray = None,
    eps: float = 1e-6, out_dtype: DType = None,
) -> ArrayRequest[Gradients[Array]]:
    """The gradients of `rms_norm`. Pass it the arrays and the options that `rms_norm_forward` had.

        y = x / sqrt(mean(x², axis) + eps) · (weight + weight_offset) + bias

    Returns:
        Gradients(dx, dweight, dbias). Each gradient has its operand's shape. It is None for an operand that was
        not given.

    Example:
        >>> import cupy as cp, cupy_rmsnorm
        >>> x, weight = cp.asarray([[1.0, 7.0]]), cp.ones(2)
        >>> y, rstd = cupy_rmsnorm.rms_norm_forward(x, weight)
        >>> cupy_rmsnorm.rms_norm_backward(cp.ones_like(y), x, rstd, weight).dweight.round(3).tolist()
        [0.2, 1.4]
    """
    return backward(
        Gradients, {"x": x, "dy": dy, "rstd": rstd, "weight": weight, "bias": bias},
        axis=axis, weight_offset=weight_offset, rounding=rounding,
        post_activation=post_activation, out=out,
        eps=eps, out_dtype=out_dtype,
    )


@documented(ARRAYS)
@answered
def layer_norm(
    x: Array, weight: AnyArray = None, bias: AnyArray = None, *, axis: Axis = -1, eps: float = 1e-6,
    weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: DType = None, out: AnyArray = None,
    post_activation: PostActivation | None = None,
) -> ArrayRequest[Array]:
    """LayerNorm.

        y = (x - mean(x, axis)) / sqrt(var(x, axis) + eps) · (weight + weight_offset) + bias

    Returns:
        y, with x's shape.

    Example:
        >>> import cupy as cp, cupy_rmsnorm
        >>> x = cp.asarray([[1.0, 7.0]])
        >>> cupy_rmsnorm.layer_norm(x).round(3).tolist()
        [[-1.0, 1.0]]
    """
    return forward(
        ("y",), {"x": x, "weight": weight, "bias": bias, "y": out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype, centered=True,
        post_activation=post_activation,
    )


@documented(ARRAYS)
@answered
def layer_norm_forward(
    x: Array, weight: AnyArray = None, bias: AnyArray = None, *, axis: Axis = -1, eps: float = 1e-6,
    weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: DType = None, out: AnyArray = None,
    post_activation: PostActivation | None = None,
) -> ArrayRequest[tuple[Array, Array, Array]]:
    """`layer_norm`, which also returns what `layer_norm_backward` needs.

        y = (x - mean(x, axis)) / sqrt(var(x, axis) + eps) · (weight + weight_offset) + bias

    Returns:
        (y, mean, rstd). rstd is the reciprocal of the root in the formula, in float32, or in float64 for a
        float64 x. It has x's shape without the reduced axes, and so has the mean.
    """
    return forward(
        ("y", "mean", "rstd"), {"x": x, "weight": weight, "bias": bias, "y": out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype, centered=True,
        post_activation=post_activation,
    )


@documented(ARRAYS | BACKWARD)
@answered
def layer_norm_backward(
    dy: AnyArray, x: Array, mean: AnyArray, rstd: AnyArray, weight: AnyArray = None, bias: AnyArray = None, *,
    axis: Axis = -1, weight_offset: float = 0.0, rounding: Rounding = "once",
    post_activation: PostActivation | None = None, out: AnyArray = None,
    eps: float = 1e-6, out_dtype: DType = None,
) -> ArrayRequest[Gradients[Array]]:
    """The gradients of `layer_norm`. Pass it the arrays and the options that `layer_norm_forward` had.

        y = (x - mean(x, axis)) / sqrt(var(x, axis) + eps) · (weight + weight_offset) + bias

    Returns:
        Gradients(dx, dweight, dbias). Each gradient has its operand's shape. It is None for an operand that was
        not given.
    """
    return backward(
        Gradients, {"x": x, "dy": dy, "mean": mean, "rstd": rstd, "weight": weight, "bias": bias},
        axis=axis, weight_offset=weight_offset, rounding=rounding, centered=True,
        post_activation=post_activation, out=out,
        eps=eps, out_dtype=out_dtype,
    )
# fmt: on
