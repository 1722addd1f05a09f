"""The norms of a sum."""

from .._arrays.request import ArrayRequest, answered, backward, forward
from .._spec.options import Rounding
from .._spec.results import (
    AddGradients,
    Array,
)
from .annotations import AnyArray, Axis, DType


# fmt: off
@answered
def add_rms_norm(
    x: Array, residual: AnyArray, weight: AnyArray = None, bias: AnyArray = None, *, axis: Axis = -1, eps: float = 1e-6,
    weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: DType = None, residual_dtype: DType = None,
    out: AnyArray = None, residual_out: AnyArray = None,
) -> ArrayRequest[tuple[Array, Array]]:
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
    x: Array, residual: AnyArray, weight: AnyArray = None, bias: AnyArray = None, *, axis: Axis = -1, eps: float = 1e-6,
    weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: DType = None, residual_dtype: DType = None,
    out: AnyArray = None, residual_out: AnyArray = None,
) -> ArrayRequest[tuple[Array, Array, Array]]:
    """`add_rms_norm`, returning (y, total, rstd)."""
    return forward(
        ("y", "total", "rstd"),
        {"x": x, "residual": residual, "weight": weight, "bias": bias, "y": out, "total": residual_out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        residual_dtype=residual_dtype,
    )


@answered
def add_rms_norm_backward(
    dy: AnyArray, dtotal: AnyArray, total: Array, rstd: AnyArray, weight: AnyArray = None, bias: AnyArray = None, *,
    axis: Axis = -1, weight_offset: float = 0.0, rounding: Rounding = "once", dx_dtype: DType = None,
    out: AnyArray = None,
    eps: float = 1e-6, out_dtype: DType = None, residual_dtype: DType = None,
) -> ArrayRequest[AddGradients[Array]]:
    """The gradients of `add_rms_norm`. Pass None as dy or dtotal for an output that went unused.

    dresidual has total's dtype, and dx has `dx_dtype` (default: dy's, or total's without a dy).
    """
    return backward(
        AddGradients, {"x": total, "dy": dy, "dtotal": dtotal, "rstd": rstd, "weight": weight, "bias": bias}, "total",
        axis=axis, weight_offset=weight_offset, rounding=rounding, dx_dtype=dx_dtype, out=out,
        eps=eps, out_dtype=out_dtype, residual_dtype=residual_dtype,
    )


@answered
def add_layer_norm(
    x: Array, residual: AnyArray, weight: AnyArray = None, bias: AnyArray = None, *, axis: Axis = -1, eps: float = 1e-6,
    weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: DType = None, residual_dtype: DType = None,
    out: AnyArray = None, residual_out: AnyArray = None,
) -> ArrayRequest[tuple[Array, Array]]:
    """`add_rms_norm` with a `layer_norm`."""
    return forward(
        ("y", "total"), {"x": x, "residual": residual, "weight": weight, "bias": bias, "y": out, "total": residual_out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        residual_dtype=residual_dtype, centered=True,
    )


@answered
def add_layer_norm_forward(
    x: Array, residual: AnyArray, weight: AnyArray = None, bias: AnyArray = None, *, axis: Axis = -1, eps: float = 1e-6,
    weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: DType = None, residual_dtype: DType = None,
    out: AnyArray = None, residual_out: AnyArray = None,
) -> ArrayRequest[tuple[Array, Array, Array, Array]]:
    """`add_layer_norm`, returning (y, total, mean, rstd)."""
    return forward(
        ("y", "total", "mean", "rstd"),
        {"x": x, "residual": residual, "weight": weight, "bias": bias, "y": out, "total": residual_out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        residual_dtype=residual_dtype, centered=True,
    )


@answered
def add_layer_norm_backward(
    dy: AnyArray, dtotal: AnyArray, total: Array, mean: AnyArray, rstd: AnyArray, weight: AnyArray = None,
    bias: AnyArray = None, *, axis: Axis = -1, weight_offset: float = 0.0, rounding: Rounding = "once",
    dx_dtype: DType = None, out: AnyArray = None,
    eps: float = 1e-6, out_dtype: DType = None, residual_dtype: DType = None,
) -> ArrayRequest[AddGradients[Array]]:
    """The gradients of `add_layer_norm`, as `add_rms_norm_backward` gives them."""
    return backward(
        AddGradients,
        {"x": total, "dy": dy, "dtotal": dtotal, "mean": mean, "rstd": rstd, "weight": weight, "bias": bias}, "total",
        axis=axis, weight_offset=weight_offset, rounding=rounding, dx_dtype=dx_dtype, centered=True, out=out,
        eps=eps, out_dtype=out_dtype, residual_dtype=residual_dtype,
    )
# fmt: on
