"""What a rewritten graph calls. Run eagerly these reach a prepared launch, and traced they leave the operators."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._spec.options import from_text
from .._dispatch.activation import Activation, activated
from .._dispatch.cached_heads import cache_heads as _cache_heads
from .._dispatch.eager import norm_beside_residual
from .._dispatch.internals import direct_apply, is_watched
from .._dispatch.norm import NormSettings
from .._dispatch.operators import compute_or_show
from .._dispatch.projection import project
from .._dispatch.request import Request, present
from .._dispatch.route import normalize


def fused_norm(options: str, axis: int, size: int, **tensors: Tensor) -> Sequence[Tensor]:
    """`axis` is one of those that are normalised, and `size` is x's along it."""
    return normalize(NormSettings((size,), options, axis), **tensors)


def joined_norms(
    along: int, settings: Sequence[tuple[str, int, int]], operands: Sequence[Mapping[str, Tensor]]
) -> list[Tensor]:
    """The concatenation of several norms' y, then their totals. Each has `fused_norm`'s arguments, and no gradient."""
    first, lengths = operands[0]["x"], [each["x"].size(along) for each in operands]
    shape = list(first.shape)
    shape[along] = sum(lengths)
    joined = first.new_empty(shape, dtype=getattr(torch, str(from_text(settings[0][0]).out_dtype)))
    places = joined.split_with_sizes(lengths, along)
    results = [
        fused_norm(options, axis, size, **tensors, y=y)
        for (options, axis, size), tensors, y in zip(settings, operands, places, strict=True)
    ]
    return [joined, *[total for each in results for total in each[1:]]]


def cache_heads(
    settings: tuple[str, int, int],
    queries: Mapping[str, Tensor],
    keys: Mapping[str, Tensor],
    values: Tensor,
    cache: Mapping[str, Tensor],
) -> Tensor:
    """The queries' y. Both norms have these first arguments of `fused_norm`."""
    options, axis, size = settings
    return _cache_heads(NormSettings((size,), options, axis), queries, keys, values, cache)


def summed(options: str, **terms: Tensor) -> Tensor:
    """x + shift, or x alone, in the dtype and the layout that the options give y."""
    return (_SumFunction.apply if is_watched() else _apply_sum)(options, *terms.values())  # type: ignore[no-any-return]


class _SumFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: str, *terms: Tensor) -> Tensor:
        return compute_or_show(Request(from_text(options), present(("x", "shift"), terms), ("y",)))["y"]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return None, *[dy if is_needed else None for is_needed in ctx.needs_input_grad[1:]]


def activation(curve: str, *inputs: Tensor) -> Tensor:
    """curve(a), or curve(a) · b, with eager code's roundings."""
    return activated(Activation(curve, gated=len(inputs) == 2, stepwise=True), *inputs)


_apply_sum = direct_apply(_SumFunction)
ALL = fused_norm, norm_beside_residual, joined_norms, summed, activation, project, cache_heads
