"""The norms of a sum."""

from .._arrays.request import ArrayRequest, answered, backward, forward
from .._help.arrays import ARRAYS, BACKWARD
from .._help.docstrings import documented
from .._spec.options import Rounding
from .._spec.results import (
    AddGradients,
    Array,
)
from .annotations import AnyArray, Axis, DType


# fmt: off
@documented(ARRAYS)
@answered
def add_rms_norm(
    x: Array, residual: AnyArray, weight: AnyArray = None, bias: AnyArray = None, *, axis: Axis = -1, eps: float = 1e-6,
    weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: DType = None, residual_dtype: DType = None,
    out: AnyArray = None, residual_out: AnyArray = None,
) -> ArrayRequest[tuple[Array, Array]]:
    """A residual add and the RMSNorm of its sum, in one pass.

        total = x + residual
        y = total / sqrt(mean(total², axis) + eps) · (weight + weight_offset) + bias

    Returns:
        (y, total), each with x's shape.

    Example:
        >>> import cupy as cp, cupy_rmsnorm
        >>> x, residual = cp.asarray([[1.0, 3.0]]), cp.asarray([[0.0, 4.0]])
        >>> y, total = cupy_rmsnorm.add_rms_norm(x, residual)
        >>> y.round(3).tolist(), total.tolist()
        ([[0.2, 1.4]], [[1.0, 7.0]])
    """
    return forward(
        ("y", "total"), {"x": x, "residual": residual, "weight": weight, "bias": bias, "y": out, "total": residual_out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        residual_dtype=residual_dtype,
    )


@documented(ARRAYS)
@answered
def add_rms_norm_forward(
    x: Array, residual: AnyArray, weight: AnyArray = None, bias: AnyArray = None, *, axis: Axis = -1, eps: float = 1e-6,
    weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: DType = None, residual_dtype: DType = None,
    out: AnyArray = None, residual_out: AnyArray = None,
) -> ArrayRequest[tuple[Array, Array, Array]]:
    """`add_rms_norm`, which also returns what `add_rms_norm_backward` needs.

        total = x + residual
        y = total / sqrt(mean(total², axis) + eps) · (weight + weight_offset) + bias

    Returns:
        (y, total, rstd). rstd is the reciprocal of the root in the formula, in float32, or in float64 for a
        float64 x. It has x's shape without the reduced axes.
    """
    return forward(
        ("y", "total", "rstd"),
        {"x": x, "residual": residual, "weight": weight, "bias": bias, "y": out, "total": residual_out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        residual_dtype=residual_dtype,
    )


@documented(ARRAYS | BACKWARD)
@answered
def add_rms_norm_backward(
    dy: AnyArray, dtotal: AnyArray, total: Array, rstd: AnyArray, weight: AnyArray = None, bias: AnyArray = None, *,
    axis: Axis = -1, weight_offset: float = 0.0, rounding: Rounding = "once", dx_dtype: DType = None,
    out: AnyArray = None,
    eps: float = 1e-6, out_dtype: DType = None, residual_dtype: DType = None,
) -> ArrayRequest[AddGradients[Array]]:
    """The gradients of `add_rms_norm`. Pass it the arrays and the options that `add_rms_norm_forward` had.

        total = x + residual
        y = total / sqrt(mean(total², axis) + eps) · (weight + weight_offset) + bias

    Returns:
        AddGradients(dx, dresidual, dweight, dbias). Each gradient has its operand's shape. It is None for an
        operand that was not given. dx and dresidual are one array if their dtypes agree.
    """
    return backward(
        AddGradients, {"x": total, "dy": dy, "dtotal": dtotal, "rstd": rstd, "weight": weight, "bias": bias}, "total",
        axis=axis, weight_offset=weight_offset, rounding=rounding, dx_dtype=dx_dtype, out=out,
        eps=eps, out_dtype=out_dtype, residual_dtype=residual_dtype,
    )


@documented(ARRAYS)
@answered
def add_layer_norm(
    x: Array, residual: AnyArray, weight: AnyArray = None, bias: AnyArray = None, *, axis: Axis = -1, eps: float = 1e-6,
    weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: DType = None, residual_dtype: DType = None,
    out: AnyArray = None, residual_out: AnyArray = None,
) -> ArrayRequest[tuple[Array, Array]]:
    """A residual add and the LayerNorm of its sum, in one pass.

        total = x + residual
        y = (total - mean(total, axis)) / sqrt(var(total, axis) + eps) · (weight + weight_offset) + bias

    Returns:
        (y, total), each with x's shape.
    """
    return forward(
        ("y", "total"), {"x": x, "residual": residual, "weight": weight, "bias": bias, "y": out, "total": residual_out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        residual_dtype=residual_dtype, centered=True,
    )


@documented(ARRAYS)
@answered
def add_layer_norm_forward(
    x: Array, residual: AnyArray, weight: AnyArray = None, bias: AnyArray = None, *, axis: Axis = -1, eps: float = 1e-6,
    weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: DType = None, residual_dtype: DType = None,
    out: AnyArray = None, residual_out: AnyArray = None,
) -> ArrayRequest[tuple[Array, Array, Array, Array]]:
    """`add_layer_norm`, which also returns what `add_layer_norm_backward` needs.

        total = x + residual
        y = (total - mean(total, axis)) / sqrt(var(total, axis) + eps) · (weight + weight_offset) + bias

    Returns:
        (y, total, mean, rstd). rstd is the reciprocal of the root in the formula, in float32, or in float64
        for a float64 x. It has x's shape without the reduced axes, and so has the mean.
    """
    return forward(
        ("y", "total", "mean", "rstd"),
        {"x": x, "residual": residual, "weight": weight, "bias": bias, "y": out, "total": residual_out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        residual_dtype=residual_dtype, centered=True,
    )


@documented(ARRAYS | BACKWARD)
@answered
def add_layer_norm_backward(
    dy: AnyArray, dtotal: AnyArray, total: Array, mean: AnyArray, rstd: AnyArray, weight: AnyArray = None,
    bias: AnyArray = None, *, axis: Axis = -1, weight_offset: float = 0.0, rounding: Rounding = "once",
    dx_dtype: DType = None, out: AnyArray = None,
    eps: float = 1e-6, out_dtype: DType = None, residual_dtype: DType = None,
) -> ArrayRequest[AddGradients[Array]]:
    """The gradients of `add_layer_norm`. Pass it the arrays and the options that `add_layer_norm_forward` had.

        total = x + residual
        y = (total - mean(total, axis)) / sqrt(var(total, axis) + eps) · (weight + weight_offset) + bias

    Returns:
        AddGradients(dx, dresidual, dweight, dbias). Each gradient has its operand's shape. It is None for an
        operand that was not given. dx and dresidual are one array if their dtypes agree.
    """
    return backward(
        AddGradients,
        {"x": total, "dy": dy, "dtotal": dtotal, "mean": mean, "rstd": rstd, "weight": weight, "bias": bias}, "total",
        axis=axis, weight_offset=weight_offset, rounding=rounding, dx_dtype=dx_dtype, centered=True, out=out,
        eps=eps, out_dtype=out_dtype, residual_dtype=residual_dtype,
    )
# fmt: on
