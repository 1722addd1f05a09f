"""GroupNorm."""

import operator
from typing import Any

from .._arrays.request import ArrayRequest, answered, backward, forward
from .._help.arrays import ARRAYS, BACKWARD, GROUPS
from .._help.docstrings import documented
from .._spec.options import PostActivation
from .._spec.results import Array, Gradients
from .annotations import AnyArray, DType


def _one_axis(channel_axis: Any) -> int:
    if isinstance(channel_axis, bool) or not hasattr(type(channel_axis), "__index__"):
        raise TypeError(f"channel_axis is {channel_axis!r}; it must be an int")
    return operator.index(channel_axis)


# fmt: off
@documented(ARRAYS | GROUPS)
@answered
def group_norm(
    x: Array, groups: int, weight: AnyArray = None, bias: AnyArray = None, *, channel_axis: int = 1, eps: float = 1e-6,
    post_activation: PostActivation | None = None, out_dtype: DType = None, out: AnyArray = None,
) -> ArrayRequest[Array]:
    """GroupNorm.

        y = (x - mean) / sqrt(var + eps) · weight + bias
        where mean and var are over one sample's group of channels, at all their positions

    Returns:
        y, with x's shape.

    Example:
        >>> import cupy as cp, cupy_rmsnorm
        >>> x = cp.asarray([[1.0, 7.0, 30.0, 10.0]])
        >>> cupy_rmsnorm.group_norm(x, groups=2).round(3).tolist()
        [[-1.0, 1.0, 1.0, -1.0]]
    """
    return forward(
        ("y",), {"x": x, "weight": weight, "bias": bias, "y": out},
        groups=groups, axis=_one_axis(channel_axis), eps=eps, centered=True, post_activation=post_activation,
        out_dtype=out_dtype,
    )


@documented(ARRAYS | GROUPS)
@answered
def group_norm_forward(
    x: Array, groups: int, weight: AnyArray = None, bias: AnyArray = None, *, channel_axis: int = 1, eps: float = 1e-6,
    post_activation: PostActivation | None = None, out_dtype: DType = None, out: AnyArray = None,
) -> ArrayRequest[tuple[Array, Array, Array]]:
    """`group_norm`, which also returns what `group_norm_backward` needs.

        y = (x - mean) / sqrt(var + eps) · weight + bias
        where mean and var are over one sample's group of channels, at all their positions

    Returns:
        (y, mean, rstd). rstd is the reciprocal of the root in the formula, in float32, or in float64 for a
        float64 x. It has the shape (samples, groups), and so has the mean.
    """
    return forward(
        ("y", "mean", "rstd"), {"x": x, "weight": weight, "bias": bias, "y": out},
        groups=groups, axis=_one_axis(channel_axis), eps=eps, centered=True, post_activation=post_activation,
        out_dtype=out_dtype,
    )


@documented(ARRAYS | BACKWARD | GROUPS)
@answered
def group_norm_backward(
    dy: AnyArray, x: Array, groups: int, mean: AnyArray, rstd: AnyArray, weight: AnyArray = None, bias: AnyArray = None,
    *, channel_axis: int = 1, post_activation: PostActivation | None = None, out: AnyArray = None,
    eps: float = 1e-6, out_dtype: DType = None,
) -> ArrayRequest[Gradients[Array]]:
    """The gradients of `group_norm`. Pass it the arrays and the options that `group_norm_forward` had.

        y = (x - mean) / sqrt(var + eps) · weight + bias
        where mean and var are over one sample's group of channels, at all their positions

    Returns:
        Gradients(dx, dweight, dbias). Each gradient has its operand's shape. It is None for an operand that was
        not given.
    """
    return backward(
        Gradients, {"x": x, "dy": dy, "mean": mean, "rstd": rstd, "weight": weight, "bias": bias},
        groups=groups, axis=_one_axis(channel_axis), centered=True, post_activation=post_activation, out=out,
        eps=eps, out_dtype=out_dtype,
    )
# fmt: on
