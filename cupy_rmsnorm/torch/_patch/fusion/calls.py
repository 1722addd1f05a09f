"""What a rewritten graph calls. Run eagerly these reach a prepared launch, and traced they leave the operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...._spec.options import from_text
from ..._dispatch.activation import Activation
from ..._dispatch.autograd import Tape, dense
from ..._dispatch.internals import view_that_is_no_view
from ..._dispatch.norm import Norm
from ..._dispatch.operators import compute_or_show
from ..._dispatch.request import Request, present
from ..._dispatch.route import normalize


def fused_norm(options: str, axis: int, size: int, **tensors: Tensor) -> Sequence[Tensor]:
    """`axis` is one of those that are normalised, and `size` is x's along it."""
    return normalize(Norm((size,), options, axis), **tensors)


def norm_beside_residual(options: str, adds: bool, forks: bool, **tensors: Tensor) -> Sequence[Tensor]:
    """A norm that spares backward a pass over the residual stream.

    With `adds`, the shift is that stream, and its gradient is y's own. With `forks`, x is returned after y, and the
    gradient that arrives there is added to dx inside the kernel.
    """
    return _BesideResidual.apply(options, adds, forks, tuple(tensors), *tensors.values())  # type: ignore[no-any-return]


class _BesideResidual(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, text: str, adds: bool, forks: bool, names: tuple[str, ...], *given: Tensor) -> Any:
        options, tensors = from_text(text), dict(zip(names, given, strict=True))
        tape = Tape.of(options, {name: each for name, each in tensors.items() if not (adds and name == "shift")})
        tensors |= compute_or_show(Request(options, tensors, tape.outputs))
        ctx.tape, ctx.names = tape, names
        ctx.save_for_backward(*[tensors[name] for name in tape.saved.values()])
        ctx.set_materialize_grads(False)
        return (tensors["y"], tensors["x"])[: 1 + forks]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        tape, needs = ctx.tape, dict(zip(ctx.names, ctx.needs_input_grad[4:], strict=True))
        wanted, found = [needs[name] for name in tape.inputs], {"shift": gradients[0]}
        if any(wanted):
            results = tape.backward(ctx.saved_tensors, present(("y", "total"), gradients), wanted)
            found |= dict(zip(tape.inputs, results, strict=True))
        return *[None] * 4, *[found.get(name) if need else None for name, need in needs.items()]


def gated_activation(curve: str, a: Tensor, b: Tensor) -> Tensor:
    """curve(a) · b, with eager code's roundings. It saves a and b, and not the curve's values."""
    return _GatedActivation.apply(Activation(curve, gated=True, stepwise=True), a, b)  # type: ignore[no-any-return]


class _GatedActivation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: Activation, a: Tensor, b: Tensor) -> Any:
        ctx.activation = activation
        ctx.save_for_backward(a, b)
        return view_that_is_no_view(activation.forward(_matrix(a), _matrix(b)), a.shape)

    @staticmethod
    def backward(ctx: Any, doutput: Tensor) -> Any:
        halves, doutput = ctx.saved_tensors, dense(doutput)
        if torch.is_grad_enabled():
            return None, *torch.func.vjp(ctx.activation.formula, *halves)[1](doutput)
        found = ctx.activation.backward([*map(_matrix, halves)], _matrix(doutput))
        return None, *[each.view(doutput.shape) for each in found]


def _matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])
