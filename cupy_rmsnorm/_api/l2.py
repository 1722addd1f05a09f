"""Scaling each row to a length of 1."""

from .._arrays.request import ArrayRequest, answered, backward, forward
from .._help.arrays import ARRAYS, BACKWARD, L2
from .._help.docstrings import documented
from .._spec.results import Array, Gradients
from .annotations import AnyArray, Axis, DType


# fmt: off
@documented(ARRAYS | L2)
@answered
def l2_norm(
    x: Array, *, axis: Axis = -1, eps: float = 1e-6, clamp: bool = False, out_dtype: DType = None, out: AnyArray = None,
) -> ArrayRequest[Array]:
    """L2 normalisation, in either spelling of eps.

        y = x / sqrt(sum(x², axis) + eps)
        y = x / max(sqrt(sum(x², axis)), eps)      with clamp

    Returns:
        y, with x's shape.

    Example:
        >>> import cupy as cp, cupy_rmsnorm
        >>> cupy_rmsnorm.l2_norm(cp.asarray([[3.0, 4.0]])).round(3).tolist()
        [[0.6, 0.8]]
    """
    return forward(("y",), {"x": x, "y": out}, axis=axis, eps=eps, clamp=clamp, out_dtype=out_dtype, sums_squares=True)


@documented(ARRAYS | L2)
@answered
def l2_norm_forward(
    x: Array, *, axis: Axis = -1, eps: float = 1e-6, clamp: bool = False, out_dtype: DType = None, out: AnyArray = None,
) -> ArrayRequest[tuple[Array, Array]]:
    """`l2_norm`, which also returns what `l2_norm_backward` needs.

        y = x / sqrt(sum(x², axis) + eps)
        y = x / max(sqrt(sum(x², axis)), eps)      with clamp

    Returns:
        (y, rstd). rstd is the reciprocal of the divisor in the formula, in float32, or in float64 for a
        float64 x. It has x's shape without the reduced axes.
    """
    return forward(
        ("y", "rstd"), {"x": x, "y": out}, axis=axis, eps=eps, clamp=clamp, out_dtype=out_dtype, sums_squares=True
    )


@documented(ARRAYS | BACKWARD | L2)
@answered
def l2_norm_backward(
    dy: AnyArray, x: Array, rstd: AnyArray, *, axis: Axis = -1, eps: float = 1e-6, clamp: bool = False,
    out_dtype: DType = None, out: AnyArray = None,
) -> ArrayRequest[Gradients[Array]]:
    """The gradient of `l2_norm`. Pass it the array and the options that `l2_norm_forward` had.

        y = x / sqrt(sum(x², axis) + eps)
        y = x / max(sqrt(sum(x², axis)), eps)      with clamp

    Returns:
        Gradients(dx, None, None). dx has x's shape.
    """
    return backward(
        Gradients, {"x": x, "dy": dy, "rstd": rstd, "weight": None, "bias": None},
        axis=axis, eps=eps, clamp=clamp, out_dtype=out_dtype, sums_squares=True, out=out,
    )
# fmt: on
