"""The public array functions that rotate or modulate the norm. Each only says what it asks for."""

from typing import Any

from ._api import Axis
from ._arrays.request import Request, answered, backward, forward
from ._spec.options import Rounding
from ._spec.results import AddModulatedGradients, Array, Gradients, ModulatedGradients


# fmt: off
@answered
def rotary_rms_norm(
    x: Array, cos: Any, sin: Any, weight: Any = None, bias: Any = None, *, interleaved: bool = False,
    rotary_dim: int | None = None, stepwise: bool = False, axis: Axis = -1, eps: float = 1e-6,
    weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: Any = None, out: Any = None,
) -> Request[Array]:
    """`rms_norm`, then the rotary embedding along x's last axis: a pair (a, b) becomes (a, b) · cos + (-b, a) · sin.

    Args:
        cos, sin: of any float dtype and strides. But for their last axis they broadcast against x. Their width is
            `rotary_dim`, or half of it for one entry a pair.
        interleaved: whether pairs are neighbours, and not (i, i + rotary_dim / 2).
        rotary_dim: how many columns rotate; by default the tables' width. The rest pass.
        stepwise: round the norm and each later step as eager code does.
        axis: must include the last. (-2, -1) normalises across heads.
    """
    return forward(
        ("y",), {"x": x, "cos": cos, "sin": sin, "weight": weight, "bias": bias, "y": out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        interleaved=interleaved, rotary_dim=rotary_dim, stepwise=stepwise,
    )


@answered
def rotary_rms_norm_forward(
    x: Array, cos: Any, sin: Any, weight: Any = None, bias: Any = None, *, interleaved: bool = False,
    rotary_dim: int | None = None, stepwise: bool = False, axis: Axis = -1, eps: float = 1e-6,
    weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: Any = None, out: Any = None,
) -> Request[tuple[Array, Array]]:
    """`rotary_rms_norm`, returning (y, rstd)."""
    return forward(
        ("y", "rstd"), {"x": x, "cos": cos, "sin": sin, "weight": weight, "bias": bias, "y": out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        interleaved=interleaved, rotary_dim=rotary_dim, stepwise=stepwise,
    )


@answered
def rotary_rms_norm_backward(
    dy: Any, x: Array, cos: Any, sin: Any, rstd: Any, weight: Any = None, bias: Any = None, *,
    interleaved: bool = False, rotary_dim: int | None = None, stepwise: bool = False, axis: Axis = -1,
    weight_offset: float = 0.0, rounding: Rounding = "once", out: Any = None,
) -> Request[Gradients[Array]]:
    """The gradients of `rotary_rms_norm`. The tables have none."""
    return backward(
        Gradients, {"x": x, "dy": dy, "cos": cos, "sin": sin, "rstd": rstd, "weight": weight, "bias": bias},
        axis=axis, weight_offset=weight_offset, rounding=rounding, interleaved=interleaved, rotary_dim=rotary_dim,
        stepwise=stepwise, out=out,
    )


@answered
def modulated_norm(
    x: Array, scale: Any, shift: Any = None, weight: Any = None, bias: Any = None, *, centered: bool = False,
    stepwise: bool = False, axis: Axis = -1, eps: float = 1e-6, weight_offset: float = 0.0,
    rounding: Rounding = "once", out_dtype: Any = None, out: Any = None,
) -> Request[Array]:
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
    x: Array, scale: Any, shift: Any = None, weight: Any = None, bias: Any = None, *, centered: bool = False,
    stepwise: bool = False, axis: Axis = -1, eps: float = 1e-6, weight_offset: float = 0.0,
    rounding: Rounding = "once", out_dtype: Any = None, out: Any = None,
) -> Request[tuple[Array, Any, Array]]:
    """`modulated_norm`, returning (y, mean, rstd). The mean is None unless `centered`."""
    return forward(
        ("y", "mean", "rstd"), {"x": x, "gain": scale, "shift": shift, "weight": weight, "bias": bias, "y": out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype, centered=centered,
        stepwise=stepwise,
    )


@answered
def modulated_norm_backward(
    dy: Any, x: Array, mean: Any, rstd: Any, scale: Any, shift: Any = None, weight: Any = None, bias: Any = None, *,
    centered: bool = False, stepwise: bool = False, axis: Axis = -1, weight_offset: float = 0.0,
    rounding: Rounding = "once", out: Any = None,
) -> Request[ModulatedGradients[Array]]:
    """The gradients of `modulated_norm`."""
    return backward(
        ModulatedGradients,
        {"x": x, "dy": dy, "mean": mean, "rstd": rstd, "gain": scale, "shift": shift, "weight": weight, "bias": bias},
        axis=axis, weight_offset=weight_offset, rounding=rounding, centered=centered, stepwise=stepwise, out=out,
    )


@answered
def add_modulated_norm(
    x: Array, residual: Any, scale: Any = None, shift: Any = None, weight: Any = None, bias: Any = None, *,
    x_scale: Any = None, centered: bool = False, stepwise: bool = False, axis: Axis = -1, eps: float = 1e-6,
    weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: Any = None, residual_dtype: Any = None,
    out: Any = None, residual_out: Any = None,
) -> Request[tuple[Array, Array]]:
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
    x: Array, residual: Any, scale: Any = None, shift: Any = None, weight: Any = None, bias: Any = None, *,
    x_scale: Any = None, centered: bool = False, stepwise: bool = False, axis: Axis = -1, eps: float = 1e-6,
    weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: Any = None, residual_dtype: Any = None,
    out: Any = None, residual_out: Any = None,
) -> Request[tuple[Array, Array, Any, Array]]:
    """`add_modulated_norm`, returning (y, total, mean, rstd). The mean is None unless `centered`."""
    parameters = {"gain": scale, "shift": shift, "weight": weight, "bias": bias, "x_scale": x_scale}
    return forward(
        ("y", "total", "mean", "rstd"), {"x": x, "residual": residual, **parameters, "y": out, "total": residual_out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        residual_dtype=residual_dtype, centered=centered, stepwise=stepwise,
    )


@answered
def add_modulated_norm_backward(
    dy: Any, dtotal: Any, total: Array, mean: Any, rstd: Any, scale: Any = None, shift: Any = None, weight: Any = None,
    bias: Any = None, *, x: Any = None, x_scale: Any = None, centered: bool = False, stepwise: bool = False,
    axis: Axis = -1, weight_offset: float = 0.0, rounding: Rounding = "once", dx_dtype: Any = None, out: Any = None,
) -> Request[AddModulatedGradients[Array]]:
    """The gradients of `add_modulated_norm`. Pass None as dy or dtotal for an output that went unused.

    With an x_scale it needs the forward's x too. dx has `dx_dtype` (default: that of x, of dy or of the total).
    """
    parameters = {"gain": scale, "shift": shift, "weight": weight, "bias": bias, "x_scale": x_scale}
    return backward(
        AddModulatedGradients,
        {"x": total, "dy": dy, "dtotal": dtotal, "branch": x, "mean": mean, "rstd": rstd, **parameters}, "total",
        axis=axis, weight_offset=weight_offset, rounding=rounding, dx_dtype=dx_dtype, centered=centered,
        stepwise=stepwise, out=out,
    )
# fmt: on
