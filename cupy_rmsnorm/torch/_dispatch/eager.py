"""Training on plain tensors, where host time matters: one guard, the allocations and the launch, each way."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, is_grad_enabled

from ..._spec.operands import forward_results
from ..._spec.options import from_text
from . import prepared
from .autograd import REPEATS_OF_Y, ForwardContext, saved_tensors, wide_sum
from .internals import direct_apply, guards_suffice, is_plain, is_watched
from .kernels import kernel_call, picker
from .operators import dispatch
from .prepared import Run
from .request import Request, present

_T = TypeVar("_T")


def differentiable_call(request: Request) -> Run:
    """A forward call that autograd records."""
    call = _DifferentiableCall(request, kernel_call)
    if not request.options.memory_efficient:
        return functools.partial(_apply, call)
    return lambda *tensors: _apply(call, *tensors)[:-1]


def norm_beside_residual(options: str, adds: bool, forks: bool, readers: int, **tensors: Tensor) -> Sequence[Tensor]:
    """A norm that spares backward a pass over the residual stream, or that several layers read.

    With `adds`, the shift is that stream, and its gradient is y's own. With `forks`, x is returned after y, and the
    gradient that arrives there is added to dx inside the kernel. For each of the `readers` after the first, y is
    returned once more at the end, in `copy_dtype` if the options have one. Their gradients are summed in float32.
    """
    given, key = [*tensors.values()], (options, adds, forks, readers, *tensors)
    if guards_suffice() and (known := prepared.find(key, given)):
        return known.run(*given)
    request = Request(from_text(options), tensors, forward_results(from_text(options), tensors))
    function, apply = (CupyNorm, _apply) if readers == 1 else (_SharedNorm, _apply_shared)
    if is_watched() or not all(map(is_plain, given)):
        return function.apply(_DifferentiableCall(request, _operator_call, adds, forks, readers), *given)  # type: ignore[no-any-return]
    run = functools.partial(apply, _DifferentiableCall(request, kernel_call, adds, forks, readers))
    return prepared.remember(key, request, run)(*given)


def _operator_call(request: Request) -> Run:
    options, names, results = request.options, tuple(request.tensors), request.results
    return lambda *given: tuple(dispatch(Request(options, dict(zip(names, given, strict=True)), results)).values())


class _DifferentiableCall:
    def __init__(
        self,
        request: Request,
        prepare: Callable[[Request], Run],
        adds: bool = False,
        forks: bool = False,
        readers: int = 1,
    ) -> None:
        options, tensors, results = request
        self.inputs = tuple(tensors)
        self.context = context = ForwardContext.of(
            options, {name: t for name, t in tensors.items() if not (adds and name == "shift")}
        )
        self.launch = prepare(request._replace(results=context.outputs))
        # Backward then multiplies by rstd, so a second derivative must flow through it.
        results = (*results, "rstd") if options.memory_efficient else results
        others = [name for name in results if name != "copy"]
        repeated = "copy" if options.copy_dtype else "y"
        self.repeats = max(readers - 1, results.count("copy"))
        returned = (*others, *(["x"] if forks else []), *[repeated] * self.repeats)
        self.returned = picker([*tensors, *context.outputs], returned)
        # The gradient that arrives at a forked x is added to dx, as a total's is.
        self.returned_names = (*others, *(["total"] if forks else []), *REPEATS_OF_Y[: self.repeats])
        # How many of y's gradients the kernels can add up. That of a shift is their sum, which must then exist.
        self.most_gradients = 1 if adds or options.groups or "cos" in tensors else 1 + len(REPEATS_OF_Y)
        self.saved = picker([*tensors, *context.outputs], [*context.saved.values()])
        self.has_several = len(self.returned_names) > 1

    def slow_backward(
        self, saved: Sequence[Tensor], gradients: Sequence[Tensor | None], wanted: Sequence[bool], key: Hashable
    ) -> tuple[Tensor | None, ...]:
        """Also prepares the kernels for the next call like this one, if they can serve it directly."""
        context, is_needed = self.context, dict(zip(self.inputs, wanted, strict=True))
        needs = [is_needed[name] for name in context.inputs]

        incoming = present(self.returned_names, gradients)
        tensors = {f"d{name}": gradient for name, gradient in incoming.items()} | context.operands(saved)
        is_direct = not (is_watched() or is_grad_enabled()) and all(map(is_plain, tensors.values()))
        if not (is_direct and any(needs)) or "y" not in incoming or "rstd" in incoming:
            return self._in_order(
                is_needed, gradients[0], context.backward(saved, incoming, needs) if any(needs) else ()
            )
        return self._prepared_backward(context.request(tensors, needs), is_needed, key)(*tensors.values())

    def _prepared_backward(self, request: Request, is_needed: Mapping[str, bool], key: Hashable) -> Run:
        context, launch = self.context, kernel_call(request)
        needs = [is_needed[name] for name in context.inputs]
        placed = picker([None, "dy", *request.results], self._in_order(is_needed, "dy", context.gradient_names(needs)))

        def run(*given: Tensor) -> tuple[Tensor, ...]:
            return placed((None, given[0], *launch(*given)))

        return prepared.remember(key, request, run)

    def _in_order(self, is_needed: Mapping[str, bool], dy: _T, computed: Sequence[_T]) -> tuple[_T | None, ...]:
        """Lays the gradients out as autograd wants them: one for each argument of forward, and None where unwanted.

        `computed` has one for each of the context's inputs. A shift that is really the residual stream is not among
        those, since its gradient is dy itself.
        """
        found = {"shift": dy} | dict(zip(self.context.inputs, computed, strict=False))
        return None, *[found.get(name) if need else None for name, need in is_needed.items()]


class CupyNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _DifferentiableCall, *tensors: Tensor) -> tuple[Tensor, ...]:
        tensors += call.launch(*tensors)
        ctx.to_save = call.saved(tensors)  # setting it is all that save_for_backward does
        ctx.call = call
        if call.has_several:
            ctx.set_materialize_grads(False)
        return call.returned(tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        call, saved = ctx.call, saved_tensors(ctx)
        key: tuple[Hashable, ...] = (call, ctx.needs_input_grad)
        # Saved tensors are checked too: hooks, and assigning to .data, can change their layout.
        tensors = gradients + saved
        if call.has_several:
            key += tuple([gradient is None for gradient in gradients])
            tensors = tuple([tensor for tensor in tensors if tensor is not None])
        if guards_suffice() and not is_grad_enabled() and (known := prepared.find(key, tensors)):
            return known.run(*tensors)
        return call.slow_backward(saved, gradients, ctx.needs_input_grad[1:], key)


class _SharedNorm(torch.autograd.Function):
    """Its 16-bit results stand for a float32 y that each reader would cast, so their gradients meet in float32."""

    @staticmethod
    def forward(ctx: Any, call: _DifferentiableCall, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = CupyNorm.forward(ctx, call, *tensors)
        return (*results[: -call.repeats], *[each.detach() for each in results[-call.repeats :]])

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        repeats, most = ctx.call.repeats, ctx.call.most_gradients
        of_y = [each for each in (gradients[0], *gradients[-repeats:]) if each is not None]
        if len(of_y) > most:
            of_y[most - 1 :] = [wide_sum(of_y[most - 1 :])]
        first, *further = of_y or [None]
        return CupyNorm.backward(ctx, first, *gradients[1:-repeats], *further)


_apply, _apply_shared = direct_apply(CupyNorm), direct_apply(_SharedNorm)
