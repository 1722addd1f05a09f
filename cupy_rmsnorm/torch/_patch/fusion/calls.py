"""What a rewritten graph calls. Run eagerly these reach a prepared launch, and traced they leave the operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._dispatch.activation import Activation
from ..._dispatch.autograd import dense
from ..._dispatch.eager import norm_beside_residual
from ..._dispatch.internals import direct_apply, is_transformed, is_watched
from ..._dispatch.norm import NormSettings
from ..._dispatch.route import normalize


def fused_norm(options: str, axis: int, size: int, **tensors: Tensor) -> Sequence[Tensor]:
    """`axis` is one of those that are normalised, and `size` is x's along it."""
    return normalize(NormSettings((size,), options, axis), **tensors)


def gated_activation(curve: str, a: Tensor, b: Tensor) -> Tensor:
    """curve(a) · b, with eager code's roundings. It saves a and b, and not the curve's values."""
    apply = _GatedActivation.apply if is_watched() else _apply
    return apply(Activation(curve, gated=True, stepwise=True), a, b)  # type: ignore[no-any-return]


class _GatedActivation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: Activation, a: Tensor, b: Tensor) -> Any:
        ctx.activation = activation
        ctx.save_for_backward(a, b)
        return activation.forward(a, b)

    @staticmethod
    def backward(ctx: Any, doutput: Tensor) -> Any:
        halves, doutput = ctx.saved_tensors, dense(doutput)
        # The kernel has no derivative of its own, and cannot read a batch of gradients.
        if torch.is_grad_enabled() or is_transformed(doutput):
            return None, *ctx.activation.gradients_by_formula(halves, doutput)
        return None, *ctx.activation.backward(halves, doutput)


_apply = direct_apply(_GatedActivation)
ALL = fused_norm, norm_beside_residual, gated_activation
