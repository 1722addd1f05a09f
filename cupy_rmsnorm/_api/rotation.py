"""The norm with a rotary embedding."""

from .._arrays.request import ArrayRequest, answered, backward, forward
from .._help.arrays import ARRAYS, BACKWARD
from .._help.docstrings import documented
from .._spec.options import Rounding
from .._spec.results import (
    Array,
    Gradients,
)
from .annotations import AnyArray, Axis, DType


# fmt: off
@documented(ARRAYS)
@answered
def rotary_rms_norm(
    x: Array, cos: AnyArray, sin: AnyArray, weight: AnyArray = None, bias: AnyArray = None, *,
    interleaved: bool = False, rotary_dim: int | None = None, stepwise: bool = False, axis: Axis = -1,
    eps: float = 1e-6, weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: DType = None,
    out: AnyArray = None, rotate_first: bool = False,
) -> ArrayRequest[Array]:
    """RMSNorm, and then the rotary embedding along the last axis, which must be reduced.

        n = x / sqrt(mean(x², axis) + eps) · (weight + weight_offset) + bias
        each pair (a, b) of n's columns becomes (a, b) · cos + (-b, a) · sin

    Returns:
        y, with x's shape.

    Example:
        >>> import cupy as cp, cupy_rmsnorm
        >>> x = cp.asarray([[1.0, 7.0]])
        >>> cos, sin = cp.zeros(2), cp.ones(2)  # a quarter of a turn
        >>> cupy_rmsnorm.rotary_rms_norm(x, cos, sin).round(3).tolist()
        [[-1.4, 0.2]]
    """
    return forward(
        ("y",), {"x": x, "cos": cos, "sin": sin, "weight": weight, "bias": bias, "y": out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        interleaved=interleaved, rotary_dim=rotary_dim, stepwise=stepwise, rotate_first=rotate_first,
    )


@documented(ARRAYS)
@answered
def rotary_rms_norm_forward(
    x: Array, cos: AnyArray, sin: AnyArray, weight: AnyArray = None, bias: AnyArray = None, *,
    interleaved: bool = False, rotary_dim: int | None = None, stepwise: bool = False, axis: Axis = -1,
    eps: float = 1e-6, weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: DType = None,
    out: AnyArray = None, rotate_first: bool = False,
) -> ArrayRequest[tuple[Array, Array]]:
    """`rotary_rms_norm`, which also returns what `rotary_rms_norm_backward` needs.

        n = x / sqrt(mean(x², axis) + eps) · (weight + weight_offset) + bias
        each pair (a, b) of n's columns becomes (a, b) · cos + (-b, a) · sin

    Returns:
        (y, rstd). rstd is the reciprocal of the root in the formula, in float32, or in float64 for a
        float64 x. It has x's shape without the reduced axes.
    """
    return forward(
        ("y", "rstd"), {"x": x, "cos": cos, "sin": sin, "weight": weight, "bias": bias, "y": out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        interleaved=interleaved, rotary_dim=rotary_dim, stepwise=stepwise, rotate_first=rotate_first,
    )


@documented(ARRAYS | BACKWARD)
@answered
def rotary_rms_norm_backward(
    dy: AnyArray, x: Array, cos: AnyArray, sin: AnyArray, rstd: AnyArray, weight: AnyArray = None,
    bias: AnyArray = None, *, interleaved: bool = False, rotary_dim: int | None = None, stepwise: bool = False,
    axis: Axis = -1, weight_offset: float = 0.0, rounding: Rounding = "once", out: AnyArray = None,
    rotate_first: bool = False,
    eps: float = 1e-6, out_dtype: DType = None,
) -> ArrayRequest[Gradients[Array]]:
    """The gradients of `rotary_rms_norm`. Pass it the arrays and the options that its forward had.

        n = x / sqrt(mean(x², axis) + eps) · (weight + weight_offset) + bias
        each pair (a, b) of n's columns becomes (a, b) · cos + (-b, a) · sin

    Returns:
        Gradients(dx, dweight, dbias). Each gradient has its operand's shape. It is None for an operand that was
        not given. The tables have no gradient.
    """
    return backward(
        Gradients, {"x": x, "dy": dy, "cos": cos, "sin": sin, "rstd": rstd, "weight": weight, "bias": bias},
        axis=axis, weight_offset=weight_offset, rounding=rounding, interleaved=interleaved, rotary_dim=rotary_dim,
        stepwise=stepwise, out=out, rotate_first=rotate_first,
        eps=eps, out_dtype=out_dtype,
    )
# fmt: on
