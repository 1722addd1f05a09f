"""The modulated norms, as in AdaLN."""

from typing import Any

from .._arrays.request import ArrayRequest, answered, backward, forward
from .._help.arrays import ARRAYS, BACKWARD
from .._help.docstrings import documented
from .._spec.options import Rounding
from .._spec.results import (
    AddModulatedGradients,
    Array,
    ModulatedGradients,
)
from .annotations import AnyArray, Axis, DType


# fmt: off
@documented(ARRAYS)
@answered
def modulated_norm(
    x: Array, scale: AnyArray, shift: AnyArray = None, weight: AnyArray = None, bias: AnyArray = None, *,
    centered: bool = False, stepwise: bool = False, axis: Axis = -1, eps: float = 1e-6, weight_offset: float = 0.0,
    rounding: Rounding = "once", out_dtype: DType = None, out: AnyArray = None,
) -> ArrayRequest[Array]:
    """A norm with a scale and a shift, as in AdaLN.

        y = rms_norm(x, weight, bias) · (1 + scale) + shift

    Returns:
        y, with x's shape.

    Example:
        >>> import cupy as cp, cupy_rmsnorm
        >>> x = cp.asarray([[1.0, 7.0]])
        >>> scale, shift = cp.ones(2), cp.full(2, 10.0)
        >>> cupy_rmsnorm.modulated_norm(x, scale, shift).round(3).tolist()
        [[10.4, 12.8]]
    """
    return forward(
        ("y",), {"x": x, "gain": scale, "shift": shift, "weight": weight, "bias": bias, "y": out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype, centered=centered,
        stepwise=stepwise,
    )


@documented(ARRAYS)
@answered
def modulated_norm_forward(
    x: Array, scale: AnyArray, shift: AnyArray = None, weight: AnyArray = None, bias: AnyArray = None, *,
    centered: bool = False, stepwise: bool = False, axis: Axis = -1, eps: float = 1e-6, weight_offset: float = 0.0,
    rounding: Rounding = "once", out_dtype: DType = None, out: AnyArray = None,
) -> ArrayRequest[tuple[Array, Any, Array]]:
    """`modulated_norm`, which also returns what `modulated_norm_backward` needs.

        y = rms_norm(x, weight, bias) · (1 + scale) + shift

    Returns:
        (y, mean, rstd). rstd is 1 / sqrt(mean square + eps), in float32, or in float64 for a float64 x. It
        has x's shape without the reduced axes, and so has the mean. The mean is None unless the norm is
        centred.
    """
    return forward(
        ("y", "mean", "rstd"), {"x": x, "gain": scale, "shift": shift, "weight": weight, "bias": bias, "y": out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype, centered=centered,
        stepwise=stepwise,
    )


@documented(ARRAYS | BACKWARD)
@answered
def modulated_norm_backward(
    dy: AnyArray, x: Array, mean: AnyArray, rstd: AnyArray, scale: AnyArray, shift: AnyArray = None,
    weight: AnyArray = None, bias: AnyArray = None, *, centered: bool = False, stepwise: bool = False, axis: Axis = -1,
    weight_offset: float = 0.0, rounding: Rounding = "once", out: AnyArray = None,
    eps: float = 1e-6, out_dtype: DType = None,
) -> ArrayRequest[ModulatedGradients[Array]]:
    """The gradients of `modulated_norm`. Pass it the arrays and the options that `modulated_norm_forward` had.

        y = rms_norm(x, weight, bias) · (1 + scale) + shift

    Returns:
        ModulatedGradients(dx, dscale, dshift, dweight, dbias). Each gradient has its operand's shape. It is
        None for an operand that was not given.
    """
    return backward(
        ModulatedGradients,
        {"x": x, "dy": dy, "mean": mean, "rstd": rstd, "gain": scale, "shift": shift, "weight": weight, "bias": bias},
        axis=axis, weight_offset=weight_offset, rounding=rounding, centered=centered, stepwise=stepwise, out=out,
        eps=eps, out_dtype=out_dtype,
    )


@documented(ARRAYS)
@answered
def add_modulated_norm(
    x: Array, residual: AnyArray, scale: AnyArray = None, shift: AnyArray = None, weight: AnyArray = None,
    bias: AnyArray = None, *, x_scale: AnyArray = None, centered: bool = False, stepwise: bool = False, axis: Axis = -1,
    eps: float = 1e-6, weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: DType = None,
    residual_dtype: DType = None, out: AnyArray = None, residual_out: AnyArray = None,
) -> ArrayRequest[tuple[Array, Array]]:
    """A residual add and the modulated norm of its sum, in one pass.

        total = residual + x_scale · x
        y = rms_norm(total, weight, bias) · (1 + scale) + shift

    Returns:
        (y, total), each with x's shape.
    """
    parameters = {"gain": scale, "shift": shift, "weight": weight, "bias": bias, "x_scale": x_scale}
    return forward(
        ("y", "total"), {"x": x, "residual": residual, **parameters, "y": out, "total": residual_out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        residual_dtype=residual_dtype, centered=centered, stepwise=stepwise,
    )


@documented(ARRAYS)
@answered
def add_modulated_norm_forward(
    x: Array, residual: AnyArray, scale: AnyArray = None, shift: AnyArray = None, weight: AnyArray = None,
    bias: AnyArray = None, *, x_scale: AnyArray = None, centered: bool = False, stepwise: bool = False, axis: Axis = -1,
    eps: float = 1e-6, weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: DType = None,
    residual_dtype: DType = None, out: AnyArray = None, residual_out: AnyArray = None,
) -> ArrayRequest[tuple[Array, Array, Any, Array]]:
    """`add_modulated_norm`, which also returns what `add_modulated_norm_backward` needs.

        total = residual + x_scale · x
        y = rms_norm(total, weight, bias) · (1 + scale) + shift

    Returns:
        (y, total, mean, rstd). rstd is 1 / sqrt(mean square + eps), in float32, or in float64 for a float64
        x. It has x's shape without the reduced axes, and so has the mean. The mean is None unless the norm
        is centred.
    """
    parameters = {"gain": scale, "shift": shift, "weight": weight, "bias": bias, "x_scale": x_scale}
    return forward(
        ("y", "total", "mean", "rstd"), {"x": x, "residual": residual, **parameters, "y": out, "total": residual_out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        residual_dtype=residual_dtype, centered=centered, stepwise=stepwise,
    )


@documented(ARRAYS | BACKWARD, x="the forward's x, which is needed only with an x_scale.")
@answered
def add_modulated_norm_backward(
    dy: AnyArray, dtotal: AnyArray, total: Array, mean: AnyArray, rstd: AnyArray, scale: AnyArray = None,
    shift: AnyArray = None, weight: AnyArray = None, bias: AnyArray = None, *, x: AnyArray = None,
    x_scale: AnyArray = None, centered: bool = False, stepwise: bool = False, axis: Axis = -1,
    weight_offset: float = 0.0, rounding: Rounding = "once", dx_dtype: DType = None, out: AnyArray = None,
    eps: float = 1e-6, out_dtype: DType = None, residual_dtype: DType = None,
) -> ArrayRequest[AddModulatedGradients[Array]]:
    """The gradients of `add_modulated_norm`. Pass it the arrays and the options that its forward had.

        total = residual + x_scale · x
        y = rms_norm(total, weight, bias) · (1 + scale) + shift

    Returns:
        AddModulatedGradients(dx, dresidual, dscale, dshift, dweight, dbias, dx_scale). Each gradient has its
        operand's shape. It is None for an operand that was not given. dx and dresidual are one array if their
        dtypes agree and there is no x_scale.
    """
    parameters = {"gain": scale, "shift": shift, "weight": weight, "bias": bias, "x_scale": x_scale}
    return backward(
        AddModulatedGradients,
        {"x": total, "dy": dy, "dtotal": dtotal, "branch": x, "mean": mean, "rstd": rstd, **parameters}, "total",
        axis=axis, weight_offset=weight_offset, rounding=rounding, dx_dtype=dx_dtype, centered=centered,
        stepwise=stepwise, out=out,
        eps=eps, out_dtype=out_dtype, residual_dtype=residual_dtype,
    )
# fmt: on
