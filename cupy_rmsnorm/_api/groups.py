"""GroupNorm."""

import operator
from typing import Any

from .._arrays.request import ArrayRequest, answered, backward, forward
from .._spec.options import PostActivation
from .._spec.results import Array, Gradients
from .annotations import AnyArray, DType


def _one_axis(channel_axis: Any) -> int:
    if isinstance(channel_axis, bool) or not hasattr(type(channel_axis), "__index__"):
        raise TypeError(f"channel_axis is {channel_axis!r}; it must be an int")
    return operator.index(channel_axis)


# fmt: off
@answered
def group_norm(
    x: Array, groups: int, weight: AnyArray = None, bias: AnyArray = None, *, channel_axis: int = 1, eps: float = 1e-6,
    post_activation: PostActivation | None = None, out_dtype: DType = None, out: AnyArray = None,
) -> ArrayRequest[Array]:
    """`layer_norm` of each sample's groups of channels, over all their positions, with a weight for each channel.

    Args:
        x: samples on the first axis, channels on `channel_axis`, and any further axes. y keeps its layout.
        groups: how many the channels are divided into.
        weight, bias: one value for each channel.
        post_activation: "silu" applies that to the result, before it is rounded.
    """
    return forward(
        ("y",), {"x": x, "weight": weight, "bias": bias, "y": out},
        groups=groups, axis=_one_axis(channel_axis), eps=eps, centered=True, post_activation=post_activation,
        out_dtype=out_dtype,
    )


@answered
def group_norm_forward(
    x: Array, groups: int, weight: AnyArray = None, bias: AnyArray = None, *, channel_axis: int = 1, eps: float = 1e-6,
    post_activation: PostActivation | None = None, out_dtype: DType = None, out: AnyArray = None,
) -> ArrayRequest[tuple[Array, Array, Array]]:
    """`group_norm`, returning (y, mean, rstd). Each statistic has the shape (samples, groups)."""
    return forward(
        ("y", "mean", "rstd"), {"x": x, "weight": weight, "bias": bias, "y": out},
        groups=groups, axis=_one_axis(channel_axis), eps=eps, centered=True, post_activation=post_activation,
        out_dtype=out_dtype,
    )


@answered
def group_norm_backward(
    dy: AnyArray, x: Array, groups: int, mean: AnyArray, rstd: AnyArray, weight: AnyArray = None, bias: AnyArray = None,
    *, channel_axis: int = 1, post_activation: PostActivation | None = None, out: AnyArray = None,
    eps: float = 1e-6, out_dtype: DType = None,
) -> ArrayRequest[Gradients[Array]]:
    """The gradients of `group_norm`."""
    return backward(
        Gradients, {"x": x, "dy": dy, "mean": mean, "rstd": rstd, "weight": weight, "bias": bias},
        groups=groups, axis=_one_axis(channel_axis), centered=True, post_activation=post_activation, out=out,
        eps=eps, out_dtype=out_dtype,
    )
# fmt: on
