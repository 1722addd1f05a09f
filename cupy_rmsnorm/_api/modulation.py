"""The modulated norms, as in AdaLN."""

from typing import Any

from .._arrays.request import ArrayRequest, answered, backward, forward
from .._spec.options import Rounding
from .._spec.results import (
    AddModulatedGradients,
    Array,
    ModulatedGradients,
)
from .annotations import AnyArray, Axis, DType


# fmt: off
@answered
def modulated_norm(
    x: Array, scale: AnyArray, shift: AnyArray = None, weight: AnyArray = None, bias: AnyArray = None, *,
    centered: bool = False, stepwise: bool = False, axis: Axis = -1, eps: float = 1e-6, weight_offset: float = 0.0,
    rounding: Rounding = "once", out_dtype: DType = None, out: AnyArray = None,
) -> ArrayRequest[Array]:
    """rms_norm(x, weight, bias) · (1 + scale) + shift, or with `centered` the same of `layer_norm`.

    scale and shift broadcast against x as a weight does, for each sample or each token, and either may be None.
    `stepwise` rounds the norm and each later step as eager code does.
    """
    return forward(
        ("y",), {"x": x, "gain": scale, "shift": shift, "weight": weight, "bias": bias, "y": out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype, centered=centered,
        stepwise=stepwise,
    )


@answered
def modulated_norm_forward(
    x: Array, scale: AnyArray, shift: AnyArray = None, weight: AnyArray = None, bias: AnyArray = None, *,
    centered: bool = False, stepwise: bool = False, axis: Axis = -1, eps: float = 1e-6, weight_offset: float = 0.0,
    rounding: Rounding = "once", out_dtype: DType = None, out: AnyArray = None,
) -> ArrayRequest[tuple[Array, Any, Array]]:
    """`modulated_norm`, returning (y, mean, rstd). The mean is None unless `centered`."""
    return forward(
        ("y", "mean", "rstd"), {"x": x, "gain": scale, "shift": shift, "weight": weight, "bias": bias, "y": out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype, centered=centered,
        stepwise=stepwise,
    )


@answered
def modulated_norm_backward(
    dy: AnyArray, x: Array, mean: AnyArray, rstd: AnyArray, scale: AnyArray, shift: AnyArray = None,
    weight: AnyArray = None, bias: AnyArray = None, *, centered: bool = False, stepwise: bool = False, axis: Axis = -1,
    weight_offset: float = 0.0, rounding: Rounding = "once", out: AnyArray = None,
    eps: float = 1e-6, out_dtype: DType = None,
) -> ArrayRequest[ModulatedGradients[Array]]:
    """The gradients of `modulated_norm`."""
    return backward(
        ModulatedGradients,
        {"x": x, "dy": dy, "mean": mean, "rstd": rstd, "gain": scale, "shift": shift, "weight": weight, "bias": bias},
        axis=axis, weight_offset=weight_offset, rounding=rounding, centered=centered, stepwise=stepwise, out=out,
        eps=eps, out_dtype=out_dtype,
    )


@answered
def add_modulated_norm(
    x: Array, residual: AnyArray, scale: AnyArray = None, shift: AnyArray = None, weight: AnyArray = None,
    bias: AnyArray = None, *, x_scale: AnyArray = None, centered: bool = False, stepwise: bool = False, axis: Axis = -1,
    eps: float = 1e-6, weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: DType = None,
    residual_dtype: DType = None, out: AnyArray = None, residual_out: AnyArray = None,
) -> ArrayRequest[tuple[Array, Array]]:
    """(y, total), where total = residual + x_scale · x and y = modulated_norm(total), in one pass.

    x_scale broadcasts as the scale does. The dtypes and the outputs are those of `add_rms_norm`.
    """
    parameters = {"gain": scale, "shift": shift, "weight": weight, "bias": bias, "x_scale": x_scale}
    return forward(
        ("y", "total"), {"x": x, "residual": residual, **parameters, "y": out, "total": residual_out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        residual_dtype=residual_dtype, centered=centered, stepwise=stepwise,
    )


@answered
def add_modulated_norm_forward(
    x: Array, residual: AnyArray, scale: AnyArray = None, shift: AnyArray = None, weight: AnyArray = None,
    bias: AnyArray = None, *, x_scale: AnyArray = None, centered: bool = False, stepwise: bool = False, axis: Axis = -1,
    eps: float = 1e-6, weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: DType = None,
    residual_dtype: DType = None, out: AnyArray = None, residual_out: AnyArray = None,
) -> ArrayRequest[tuple[Array, Array, Any, Array]]:
    """`add_modulated_norm`, returning (y, total, mean, rstd). The mean is None unless `centered`."""
    parameters = {"gain": scale, "shift": shift, "weight": weight, "bias": bias, "x_scale": x_scale}
    return forward(
        ("y", "total", "mean", "rstd"), {"x": x, "residual": residual, **parameters, "y": out, "total": residual_out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        residual_dtype=residual_dtype, centered=centered, stepwise=stepwise,
    )


@answered
def add_modulated_norm_backward(
    dy: AnyArray, dtotal: AnyArray, total: Array, mean: AnyArray, rstd: AnyArray, scale: AnyArray = None,
    shift: AnyArray = None, weight: AnyArray = None, bias: AnyArray = None, *, x: AnyArray = None,
    x_scale: AnyArray = None, centered: bool = False, stepwise: bool = False, axis: Axis = -1,
    weight_offset: float = 0.0, rounding: Rounding = "once", dx_dtype: DType = None, out: AnyArray = None,
    eps: float = 1e-6, out_dtype: DType = None, residual_dtype: DType = None,
) -> ArrayRequest[AddModulatedGradients[Array]]:
    """The gradients of `add_modulated_norm`. Pass None as dy or dtotal for an output that went unused.

    With an x_scale it needs the forward's x too. dx has `dx_dtype` (default: that of x, of dy or of the total).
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
