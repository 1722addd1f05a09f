"""Eager calls on plain tensors, where host time matters: one guard, the allocations and the launch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from ._autograd import Tape
from ._kernels import kernel_call, layouts
from ._settings import Settings, Tensors, Wanted, forward_results, problem_of
from ._unrolled import Returned

# Layouts remembered for one shape and set of options.
_MOST_LAYOUTS = 8


def is_watched() -> bool:
    """Whether a compiler, a tracer or a transform needs to see an operator."""
    return bool(
        torch.compiler.is_compiling()
        or _len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._get_tracing_state()
    )


def guards_suffice() -> bool:
    """The part of `not is_watched()` that a guard does not test. It misses a mode on autograd's threads."""
    return not (is_dynamo_compiling() or _len_torch_dispatch_stack()) and forward_ad._current_level < 0


def is_plain(tensor: Any) -> bool:
    """Whether the tensor's values lie at its address. Lazy zeros and negations, and wrappers, do not."""
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        return False
    return torch._C._has_storage(tensor) and not (tensor.is_neg() or tensor._is_zerotensor())


def _guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test that later tensors are like these, and that no tracer or transform has begun since.

    Dynamo's guard does both in one C call, in a tenth of the time, but fails a tensor that is passed twice.
    """
    native = getattr(torch._C._dynamo.guards, "TensorGuards", None)
    if native and len(set(map(id, tensors))) == len(tensors):
        return native(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[no-any-return]

    def describe(*these: Tensor) -> Any:
        return all(map(is_plain, these)) and not is_watched() and (layouts(these), [t.requires_grad for t in these])

    seen = describe(*tensors)
    return lambda *these: describe(*these) == seen


def remember(known: list[Any], tensors: Sequence[Tensor], *prepared: Any) -> None:
    known[:] = [(_guard(tensors), *prepared), *known[: _MOST_LAYOUTS - 1]]


class EagerCall:
    """A forward call. `run` takes the tensors that are present, and returns y or a tuple of the public results."""

    def __init__(self, settings: Settings, tensors: Tensors, trains: bool) -> None:
        results = forward_results(settings, tensors, statistics=trains)
        problem, device = problem_of(settings, tensors, Wanted(results)), tensors["x"].device
        public = tuple(name for name in results if name not in ("rstd", "mean"))
        if trains and settings.memory_efficient:
            public += ("rstd",)  # backward then multiplies by it, so a second derivative must flow through it
        self.has_several = len(public) > 1
        returned: Returned = public if self.has_several else public[0]
        if not trains:
            self.run = kernel_call(problem, device, returned)
            return
        self.tape = Tape.of(settings, tensors)
        self.backwards: list[Any] = []
        self.launch = kernel_call(problem, device, (returned, self.tape.saved))
        self.run = self._train_hiding_rstd if settings.memory_efficient else functools.partial(_apply, self)

    def _train_hiding_rstd(self, *tensors: Tensor) -> Any:
        *results, _ = _apply(self, *tensors)
        return results[0] if len(results) == 1 else tuple(results)

    def slow_backward(self, saved: Sequence[Tensor], gradients: Sequence[Any], needs: tuple[bool, ...]) -> Any:
        """Also prepares the kernels for the next call like this one, if they can serve it directly."""
        tape = self.tape
        tensors = {f"d{name}": g for name, g in zip(tape.outputs, gradients, strict=False) if g is not None}
        tensors |= tape.operands(saved)
        is_direct = not (is_watched() or is_grad_enabled()) and all(map(is_plain, tensors.values()))
        if not is_direct or "dy" not in tensors or "drstd" in tensors:
            return None, *tape.backward(saved, gradients, needs[1:])
        problem = problem_of(tape.settings, tensors, tape.wanted(needs[1:]))
        run = kernel_call(problem, tensors["x"].device, (None, *tape.gradient_names(needs[1:])))
        remember(self.backwards, list(tensors.values()), run, (len(tensors), needs))
        return run(*tensors.values())


class CupyNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: EagerCall, *tensors: Tensor) -> Any:
        returned, ctx.to_save = call.launch(*tensors)  # setting it is all that save_for_backward does
        ctx.call = call
        if call.has_several:
            ctx.set_materialize_grads(False)
        return returned

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        call, saved = ctx.call, ctx.saved_tensors
        if guards_suffice() and not is_grad_enabled():
            # Saved tensors are checked too: hooks, and assigning to .data, can change their layout.
            tensors = gradients + saved
            if call.has_several:
                is_usual = gradients[0] is not None and (
                    gradients[-1] is None or not call.tape.settings.memory_efficient
                )
                tensors = tuple(tensor for tensor in tensors if tensor is not None and is_usual)
            kind = (len(tensors), ctx.needs_input_grad)
            for guard, run, known_kind in call.backwards:
                if known_kind == kind and guard(*tensors):
                    return run(*tensors)
        return call.slow_backward(saved, gradients, ctx.needs_input_grad)


# Function.apply is a Python wrapper that checks for torch.func, which the guard has already done.
_apply = super(torch.autograd.Function, CupyNorm).apply  # type: ignore[misc]
# The engine would otherwise reach backward through a Python wrapper that only looks it up.
CupyNorm._backward_cls.apply = CupyNorm.backward  # type: ignore[attr-defined]
