"""Training on plain tensors, where host time matters: one guard, the allocations and the launch, each way."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from .autograd import Tape
from .internals import direct_apply, guards_suffice, is_plain, is_watched
from .kernels import Run, kernel_call, picker, prepared, remember
from .request import Request, present


def recorded_call(request: Request) -> Run:
    """A forward call that autograd records."""
    call = _RecordedCall(request)
    if not request.options.memory_efficient:
        return functools.partial(_apply, call)
    return lambda *tensors: _apply(call, *tensors)[:-1]


class _RecordedCall:
    def __init__(self, request: Request) -> None:
        options, tensors, results = request
        self.tape = tape = Tape.of(options, tensors)
        self.launch = kernel_call(request._replace(results=tape.outputs))
        # Backward then multiplies by rstd, so a second derivative must flow through it.
        self.returned_names = (*results, "rstd") if options.memory_efficient else results
        self.returned = picker(tape.outputs, self.returned_names)
        self.saved = picker([*tensors, *tape.outputs], [*tape.saved.values()])
        self.has_several = len(self.returned_names) > 1

    def slow_backward(self, saved: Sequence[Tensor], gradients: Sequence[Any], key: Any) -> Any:
        """Also prepares the kernels for the next call like this one, if they can serve it directly."""
        tape, needs = self.tape, key[1][1:]
        incoming = present(self.returned_names, gradients)
        tensors = {f"d{name}": gradient for name, gradient in incoming.items()} | tape.operands(saved)
        is_direct = not (is_watched() or is_grad_enabled()) and all(map(is_plain, tensors.values()))
        if not is_direct or "y" not in incoming or "rstd" in incoming:
            return None, *tape.backward(saved, incoming, needs)
        request = tape.request(tensors, needs)
        run, placed = kernel_call(request), picker([None, *request.results], [None, *tape.gradient_names(needs)])
        remember(key, request, run, placed)
        return placed((None, *run(*tensors.values())))


class CupyNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _RecordedCall, *tensors: Tensor) -> Any:
        found = call.launch(*tensors)
        ctx.to_save = call.saved(tensors + found)  # setting it is all that save_for_backward does
        ctx.call = call
        if call.has_several:
            ctx.set_materialize_grads(False)
        return call.returned(found)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        call, saved = ctx.call, ctx.saved_tensors
        key: tuple[Any, ...] = (call, ctx.needs_input_grad)
        # Saved tensors are checked too: hooks, and assigning to .data, can change their layout.
        tensors = gradients + saved
        if call.has_several:
            key += tuple([gradient is None for gradient in gradients])
            tensors = tuple([tensor for tensor in tensors if tensor is not None])
        if guards_suffice() and not is_grad_enabled():
            for guard, run, placed in prepared.get(key, ()):
                if guard(*tensors):
                    return placed((None, *run(*tensors)))
        return call.slow_backward(saved, gradients, key)


_apply = direct_apply(CupyNorm)
