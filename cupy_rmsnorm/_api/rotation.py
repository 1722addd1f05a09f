"""The norm with a rotary embedding."""

from .._arrays.request import ArrayRequest, answered, backward, forward
from .._spec.options import Rounding
from .._spec.results import (
    Array,
    Gradients,
)
from .annotations import AnyArray, Axis, DType


# fmt: off
@answered
def rotary_rms_norm(
    x: Array, cos: AnyArray, sin: AnyArray, weight: AnyArray = None, bias: AnyArray = None, *,
    interleaved: bool = False, rotary_dim: int | None = None, stepwise: bool = False, axis: Axis = -1,
    eps: float = 1e-6, weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: DType = None,
    out: AnyArray = None, rotate_first: bool = False,
) -> ArrayRequest[Array]:
    """`rms_norm`, then the rotary embedding along x's last axis: a pair (a, b) becomes (a, b) · cos + (-b, a) · sin.

    Args:
        cos, sin: of any float dtype and strides. But for their last axis they broadcast against x. Their width is
            `rotary_dim`, or half of it for one entry a pair.
        interleaved: whether pairs are neighbours, and not (i, i + rotary_dim / 2).
        rotary_dim: how many columns rotate; by default the tables' width. The rest pass.
        stepwise: round the norm and each later step as eager code does.
        axis: must include the last. (-2, -1) normalises across heads.
        rotate_first: rotate x, and then normalise it.
    """
    return forward(
        ("y",), {"x": x, "cos": cos, "sin": sin, "weight": weight, "bias": bias, "y": out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        interleaved=interleaved, rotary_dim=rotary_dim, stepwise=stepwise, rotate_first=rotate_first,
    )


@answered
def rotary_rms_norm_forward(
    x: Array, cos: AnyArray, sin: AnyArray, weight: AnyArray = None, bias: AnyArray = None, *,
    interleaved: bool = False, rotary_dim: int | None = None, stepwise: bool = False, axis: Axis = -1,
    eps: float = 1e-6, weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: DType = None,
    out: AnyArray = None, rotate_first: bool = False,
) -> ArrayRequest[tuple[Array, Array]]:
    """`rotary_rms_norm`, returning (y, rstd)."""
    return forward(
        ("y", "rstd"), {"x": x, "cos": cos, "sin": sin, "weight": weight, "bias": bias, "y": out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        interleaved=interleaved, rotary_dim=rotary_dim, stepwise=stepwise, rotate_first=rotate_first,
    )


@answered
def rotary_rms_norm_backward(
    dy: AnyArray, x: Array, cos: AnyArray, sin: AnyArray, rstd: AnyArray, weight: AnyArray = None,
    bias: AnyArray = None, *, interleaved: bool = False, rotary_dim: int | None = None, stepwise: bool = False,
    axis: Axis = -1, weight_offset: float = 0.0, rounding: Rounding = "once", out: AnyArray = None,
    rotate_first: bool = False,
    eps: float = 1e-6, out_dtype: DType = None,
) -> ArrayRequest[Gradients[Array]]:
    """The gradients of `rotary_rms_norm`. The tables have none."""
    return backward(
        Gradients, {"x": x, "dy": dy, "cos": cos, "sin": sin, "rstd": rstd, "weight": weight, "bias": bias},
        axis=axis, weight_offset=weight_offset, rounding=rounding, interleaved=interleaved, rotary_dim=rotary_dim,
        stepwise=stepwise, out=out, rotate_first=rotate_first,
        eps=eps, out_dtype=out_dtype,
    )
# fmt: on
