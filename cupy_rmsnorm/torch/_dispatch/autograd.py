"""Derivatives through the operators: what forward saves, the backward that all routes share, and tangents."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad

from ..._spec.dtypes import dtype_name
from ..._spec.operands import OPERANDS, Role, forward_results, gradient_names, saved_for_backward, through_total
from ..._spec.options import Options
from ..._spec.steps.sharing import FURTHER_GRADIENTS
from . import internals
from .formula import TorchFormula
from .internals import tangents_are_possible, transforms_are_active
from .operators import dispatch, library, run
from .request import Request, Tensors, present

NO_FP8_GRADIENT = "rms_norm_fp8 has no gradient; call it under torch.no_grad(), or detach its inputs"
_WRITTEN_IN_PLACE = (
    "cupy_rmsnorm's norm keeps its input for backward, so write `x = x + f(norm(x))` in place of `x += f(norm(x))`. A "
    "patched model keeps a copy if its first step makes such a write. If yours has only now begun to, patch it again."
)
# The results that hold y: itself, those whose gradients the kernels add to its own, and its copy in another dtype.
REPEATS_OF_Y = tuple(name.removeprefix("d") for name in FURTHER_GRADIENTS)
_FORMS_OF_Y = ("y", *REPEATS_OF_Y, "copy")


def needs_derivative(tensors: Tensors) -> bool:
    if is_grad_enabled() and any(tensor.requires_grad for tensor in tensors.values()):
        return True
    return tangents_are_possible() and any(forward_ad.unpack_dual(t).tangent is not None for t in tensors.values())


def saved_tensors(ctx: Any) -> tuple[Tensor, ...]:
    """Autograd's own error names no cause, and the model's own norm may not have needed the tensor."""
    try:
        return ctx.saved_tensors  # type: ignore[no-any-return]
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        raise RuntimeError(f"{error}\n{_WRITTEN_IN_PLACE}") from None


def refuse_tables_gradients(tensors: Tensors) -> None:
    for name, tensor in tensors.items():
        if OPERANDS[name].role is Role.TABLE and isinstance(tensor, Tensor) and needs_derivative({name: tensor}):
            raise RuntimeError(f"{name} needs a gradient, and the tables of a rotation get none; detach it")


class ForwardContext(NamedTuple):
    """What backward must know of a forward call, besides the saved tensors."""

    options: Options  # with the gradients' dtypes
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    saved: dict[str, str]  # backward's name for each, and forward's

    @classmethod
    def of(cls, options: Options, tensors: Tensors) -> "ForwardContext":
        if options.fp8:
            raise RuntimeError(NO_FP8_GRADIENT)
        dtypes = {name: dtype_name(tensor.dtype) for name, tensor in tensors.items()}
        options = options._replace(dx_dtype=dtypes["x"], dresidual_dtype=dtypes.get("residual"))
        outputs = forward_results(options, tensors, statistics=True)
        return cls(options, tuple(tensors), outputs, saved_for_backward(options, tensors))

    def operands(self, saved: Sequence[Tensor]) -> dict[str, Tensor]:
        return dict(zip(self.saved, saved, strict=True))

    def gradient_names(self, needs: Sequence[bool]) -> list[str | None]:
        return gradient_names(self.options, self.inputs, needs, self.inputs)

    def request(self, tensors: Tensors, needs: Sequence[bool]) -> Request:
        results = dict.fromkeys([name for name in self.gradient_names(needs) if name])
        return Request(self.options, tensors, tuple(results))

    def backward(self, saved: Sequence[Tensor], incoming: Tensors, needs: Sequence[bool]) -> list[Tensor | None]:
        """Each input's gradient, from those of the outputs that were used."""
        incoming = {name: dense(gradient) for name, gradient in incoming.items()}
        tensors, dtotal = self.operands(saved), incoming.get("total")
        if "rstd" in incoming and self.options.memory_efficient:  # only a second derivative comes this way
            formula = TorchFormula(self.options, tensors)
            xhat, rstd = formula.saved_xhat()
            through_rstd = xhat * (formula.by_row(incoming["rstd"]) * rstd * rstd / -formula.divisor)
            dtotal = through_rstd if dtotal is None else dtotal + through_rstd
        found: dict[str, Tensor] = {}
        if of_y := [incoming[name] for name in _FORMS_OF_Y if name in incoming]:
            found = _gradients(self.request(present(("dy", "dtotal"), (wide_sum(of_y), dtotal)) | tensors, needs))
        elif dtotal is not None:
            formula, reached = TorchFormula(self.options, tensors), through_total(self.request(tensors, needs).results)
            found = formula.as_gradients(reached, formula.through_values(reached, dtotal))
        return [found.get(name) if name else None for name in self.gradient_names(needs)]


def _gradients(request: Request) -> dict[str, Tensor]:
    # Forward mode over backward is a second derivative, and autograd's own vmap has no rule for operators.
    if not torch.compiler.is_compiling():
        if tangents_are_possible() or any(map(internals.is_legacy_batched, request.tensors.values())):
            return _by_formula(request)
        if transforms_are_active():
            return _apply(Backward, request)
    return dispatch(request)


class DenseGradient(torch.autograd.Function):
    """The formula's operators refuse a sparse gradient, which torch's own norms take."""

    @staticmethod
    def forward(ctx: Any, y: Tensor) -> Tensor:
        ctx.mark_dirty(y)  # otherwise the result would be a view
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return dense(dy)


def dense(gradient: Tensor) -> Tensor:
    return gradient if gradient.layout == torch.strided else gradient.to_dense()


def wide_sum(gradients: Sequence[Tensor]) -> Tensor:
    """Adds up, in float32, the gradients from y's readers. A single gradient is returned as it is."""
    first, *others = gradients
    return functools.reduce(torch.add, map(dense, others), dense(first).float()) if others else first


class _Names:
    """A request without its tensors. torch.func would look inside a tuple."""

    def __init__(self, request: Request) -> None:
        self.options, self.given, self.results = request.options, tuple(request.tensors), request.results

    def request(self, tensors: Sequence[Tensor]) -> Request:
        return Request(self.options, dict(zip(self.given, tensors, strict=True)), self.results)


def _apply(function: type[torch.autograd.Function], request: Request) -> dict[str, Tensor]:
    return dict(zip(request.results, function.apply(_Names(request), *request.tensors.values()), strict=True))


class _Dispatching(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(names: _Names, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(dispatch(names.request(tensors)).values())


class Backward(_Dispatching):
    """First derivatives on the kernels, differentiable through the formula."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        ctx.names = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        def formula(*tensors: Tensor) -> tuple[Tensor, ...]:
            return tuple(_by_formula(ctx.names.request(tensors)).values())

        return None, *torch.func.vjp(formula, *ctx.saved_tensors)[1](gradients)


class Forward(_Dispatching):
    """The style that torch.func needs. It costs three times the host time of the eager function."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        options, tensors, _ = inputs[0].request(inputs[1:])
        ctx.context = context = ForwardContext.of(options, tensors)
        tensors |= dict(zip(context.outputs, output, strict=True))
        ctx.save_for_backward(*[tensors[name] for name in context.saved.values()])
        ctx.save_for_forward(*[tensors[name] for name in context.saved.values()])
        # The vmap rule that torch 2.6 generates cannot take an absent gradient.
        ctx.set_materialize_grads(transforms_are_active())
        constants = ("mean",) if options.memory_efficient else ("rstd", "mean")
        ctx.mark_non_differentiable(*[tensors[name] for name in constants if name in tensors])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        incoming = present(ctx.context.outputs, gradients)
        return None, *ctx.context.backward(saved_tensors(ctx), incoming, ctx.needs_input_grad[1:])

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        found = _tangents(ctx.context, ctx.context.operands(ctx.saved_tensors), present(ctx.context.inputs, tangents))
        return tuple(found.get(name) for name in ctx.context.outputs)


def _tangents(context: ForwardContext, saved: dict[str, Tensor], given: Tensors) -> dict[str, Tensor]:
    formula = TorchFormula(
        context.options._replace(out_dtype=context.options.out_dtype or context.options.dx_dtype), saved
    )
    xhat, _ = formula.saved_xhat()
    tangent = {
        name: formula.aligned(name, given[name]) if name in given else xhat.new_zeros(()) for name in context.inputs
    }
    dvalues = formula.tangent_of_values(tangent).expand(xhat.shape)
    found = {"total": dvalues.to(saved["x"].dtype).contiguous()} if "total" in context.outputs else {}
    # xhat's Jacobian is symmetric, so the backward kernel applies it.
    statistics: Tensors = {name: saved[name] for name in ("rstd", "mean") if name in saved}
    jacobian = Request(context.options.bare, {"dy": dvalues, "x": formula.values(), **statistics}, ("dx",))
    dxhat = dvalues if context.options.skips_norm else _apply(Backward, jacobian)["dx"]
    found["y"] = formula.converted(formula.tangent_of_y(xhat, dxhat, tangent), formula.out_dtype)
    if copy_dtype := context.options.copy_dtype:
        found["copy"] = formula.converted(found["y"], copy_dtype)
    return found


def _differentiate(request: Request) -> dict[str, Tensor]:
    options, tensors, results = request
    if request.backward:
        return _by_formula(request) if tangents_are_possible() else _apply(Backward, request)
    if tangents_are_possible():  # tangents are found from x
        options = options._replace(memory_efficient=False)
    found = _apply(Forward, Request(options, tensors, forward_results(options, tensors, statistics=True)))
    return {name: found[name] for name in results}


def _by_formula(request: Request) -> dict[str, Tensor]:
    if request.options.fp8:
        raise RuntimeError(NO_FP8_GRADIENT)
    return TorchFormula(request.options, request.tensors).results(request.results)


def transformed(request: Request) -> dict[str, Tensor]:
    """A forward call under torch.func."""
    is_on_kernels = internals.is_first_order_transform() and not request.options.fp8
    return _differentiate(request) if is_on_kernels else dispatch(request)


def _autograd_kernel(
    keys: torch.DispatchKeySet, tensors: Sequence[Tensor], signature: str, options: str
) -> list[Tensor]:
    request = Request.of_operator(tensors, signature, options)
    refuse_tables_gradients(request.tensors)
    if needs_derivative(request.tensors):
        # An autograd.Function cannot be applied from inside a transform's dispatch.
        return [*(_by_formula(request) if transforms_are_active() else _differentiate(request)).values()]
    return list(internals.below_autograd(run, keys, tensors, signature, options))


library.impl(run, _autograd_kernel, "Autograd", with_keyset=True)
