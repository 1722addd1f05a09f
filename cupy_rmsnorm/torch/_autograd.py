"""Derivatives through the operators: what forward saves, the backward that all routes share, and tangents."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad

from ._formula import Formula
from ._operators import PARSERS, Request, forward_request, library
from ._settings import Settings, Tensors, Wanted, forward_results, present

NO_FP8_GRADIENT = "rms_norm_fp8 has no gradient; call it under torch.no_grad(), or detach its inputs"


def tangents_are_possible() -> bool:
    return forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled()


def needs_derivative(tensors: Tensors) -> bool:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors.values()):
        return True
    return tangents_are_possible() and any(forward_ad.unpack_dual(t).tangent is not None for t in tensors.values())


class Tape(NamedTuple):
    """What backward must know of a forward call, besides the saved tensors."""

    settings: Settings
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    saved: tuple[str, ...]  # the first is what backward takes as x
    x_dtype: torch.dtype
    residual_dtype: torch.dtype | None

    @classmethod
    def of(cls, settings: Settings, tensors: Tensors) -> "Tape":
        if settings.fp8:
            raise RuntimeError(NO_FP8_GRADIENT)
        outputs = forward_results(settings, tensors, statistics=True)
        source = "y" if settings.memory_efficient else "total" if "residual" in tensors else "x"
        saved = (source, *[name for name in ("rstd", "mean", "weight", "bias", "gate") if name in (*tensors, *outputs)])
        if settings.memory_efficient:
            saved = tuple(name for name in saved if name != "mean")
        residual_dtype = tensors["residual"].dtype if "residual" in tensors else None
        return cls(settings, tuple(tensors), outputs, saved, tensors["x"].dtype, residual_dtype)

    def operands(self, saved: Sequence[Tensor]) -> dict[str, Tensor]:
        return dict(zip(("x", *self.saved[1:]), saved, strict=True))

    def gradient_names(self, needs: Sequence[bool]) -> list[str | None]:
        """For each input, the result that is its gradient."""
        shared = {"residual": "dx"} if self.residual_dtype == self.x_dtype else {}
        return [shared.get(name, f"d{name}") if need else None for name, need in zip(self.inputs, needs, strict=True)]

    def wanted(self, needs: Sequence[bool]) -> Wanted:
        names = tuple(dict.fromkeys(name for name in self.gradient_names(needs) if name))
        return Wanted(names, self.x_dtype, self.residual_dtype)

    def backward(self, saved: Sequence[Tensor], gradients: Sequence[Any], needs: Sequence[bool]) -> list[Tensor | None]:
        """Each input's gradient, from those of the first outputs."""
        tensors, incoming, wanted = self.operands(saved), present(self.outputs, gradients), self.wanted(needs)
        dtotal = incoming.get("total")
        if "rstd" in incoming and self.settings.memory_efficient:  # only a second derivative comes this way
            formula = Formula(self.settings, tensors)
            xhat, rstd = formula.saved_xhat()
            through_rstd = xhat * (
                formula.by_row(incoming["rstd"]) * rstd * rstd / -xhat.shape[rstd.ndim - self.settings.dims :].numel()
            )
            dtotal = through_rstd if dtotal is None else dtotal + through_rstd
        found: dict[str | None, Tensor] = {}
        if "y" in incoming:
            found.update(
                _gradients(Request(self.settings, tensors | present(("dy", "dtotal"), (incoming["y"], dtotal)), wanted))
            )
        elif dtotal is not None:
            found.update(dx=dtotal.to(self.x_dtype), dresidual=dtotal.to(self.residual_dtype or self.x_dtype))
        return [found.get(name) for name in self.gradient_names(needs)]


def _gradients(request: Request) -> dict[str, Tensor]:
    # Forward mode over backward is a second derivative, and autograd's own vmap has no rule for operators.
    if not torch.compiler.is_compiling():
        if tangents_are_possible() or any(map(_functorch.is_legacy_batchedtensor, request.tensors.values())):
            return Formula(request.settings, request.tensors).backward(request.wanted)
        if torch._C._are_functorch_transforms_active():
            return _apply(Backward, request)
    return request.dispatch()


class _Shape:
    """A request without its tensors. torch.func would look inside a tuple."""

    def __init__(self, request: Request) -> None:
        self.settings, self.names, self.wanted = request.settings, tuple(request.tensors), request.wanted

    def request(self, tensors: Sequence[Tensor]) -> Request:
        return Request(self.settings, dict(zip(self.names, tensors, strict=True)), self.wanted)


def _apply(function: Any, request: Request) -> dict[str, Tensor]:
    return dict(zip(request.wanted.names, function.apply(_Shape(request), *request.tensors.values()), strict=True))


class _Dispatching(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(shape: _Shape, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(shape.request(tensors).dispatch().values())


class Backward(_Dispatching):
    """First derivatives on the kernels, differentiable through the formula."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.shape = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        def formula(*tensors: Tensor) -> tuple[Tensor, ...]:
            settings, named, wanted = ctx.shape.request(tensors)
            return tuple(Formula(settings, named).backward(wanted).values())

        return None, *torch.func.vjp(formula, *ctx.saved_tensors)[1](gradients)


class Forward(_Dispatching):
    """The style that torch.func needs. It costs three times the host time of the eager function."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        settings, tensors, _ = inputs[0].request(inputs[1:])
        ctx.tape = tape = Tape.of(settings, tensors)
        tensors |= dict(zip(tape.outputs, output, strict=True))
        ctx.save_for_backward(*[tensors[name] for name in tape.saved])
        ctx.save_for_forward(*[tensors[name] for name in tape.saved])
        # The vmap rule that torch 2.6 generates cannot take an absent gradient.
        ctx.set_materialize_grads(torch._C._are_functorch_transforms_active())
        constants = ("mean",) if settings.memory_efficient else ("rstd", "mean")
        ctx.mark_non_differentiable(*[tensors[name] for name in constants if name in tensors])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.tape.backward(ctx.saved_tensors, gradients, ctx.needs_input_grad[1:])

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        found = _tangents(ctx.tape, ctx.tape.operands(ctx.saved_tensors), present(ctx.tape.inputs, tangents))
        return tuple(found.get(name) for name in ctx.tape.outputs)


def _tangents(tape: Tape, saved: dict[str, Tensor], given: Tensors) -> dict[str, Tensor]:
    formula = Formula(tape.settings._replace(out_dtype=tape.settings.out_dtype or tape.x_dtype), saved)
    xhat, _ = formula.saved_xhat()
    tangent = {name: given[name].to(formula.wide) if name in given else xhat.new_zeros(()) for name in tape.inputs}
    dvalues = (tangent["x"] + tangent.get("residual", 0)).expand(xhat.shape)
    found = {"total": dvalues.to(saved["x"].dtype).contiguous()}
    if formula.gate_before:
        dvalues = dvalues * formula.activation + formula.widened("x") * formula.slope * tangent["gate"]
    # xhat's Jacobian is symmetric, so the backward kernel applies it.
    bare = Settings(tape.settings.dims, tape.settings.eps, centered=tape.settings.centered)
    statistics: Tensors = {name: saved[name] for name in ("rstd", "mean") if name in saved}
    dxhat = _apply(Backward, Request(bare, {"dy": dvalues, "x": formula.values(), **statistics}, Wanted(("dx",))))["dx"]
    dy = (
        formula.scaled(dxhat)
        + formula.rounded(xhat, formula.xhat_dtype) * tangent.get("weight", 0)
        + tangent.get("bias", 0)
    )
    if formula.gate_after:
        dy = dy * formula.activation + formula.affine(xhat) * formula.slope * tangent["gate"]
    return found | {"y": dy.to(formula.out_dtype)}


def _differentiate(request: Request) -> dict[str, Tensor]:
    if request.backward:
        if tangents_are_possible():
            return Formula(request.settings, request.tensors).backward(request.wanted)
        return _apply(Backward, request)
    if tangents_are_possible():  # tangents are found from x
        request = request._replace(settings=request.settings._replace(memory_efficient=False))
    return _apply(Forward, request)


def _by_formula(request: Request) -> dict[str, Tensor]:
    if request.settings.fp8:
        raise RuntimeError(NO_FP8_GRADIENT)
    formula = Formula(request.settings, request.tensors)
    return formula.backward(request.wanted) if request.backward else formula.forward(request.wanted.names)


def transformed(settings: Settings, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A forward call under torch.func."""
    request = forward_request(settings, tensors)
    levels = [level.key() for level in _functorch.get_interpreter_stack()]
    orders = sum(key in (_functorch.TransformType.Grad, _functorch.TransformType.Jvp) for key in levels)
    if orders == 1 and not settings.fp8 and _functorch.TransformType.Functionalize not in levels:
        return _differentiate(request)
    return request.dispatch()


def _autograd_kernel(operator: Any, keys: Any, *arguments: Any) -> Any:
    request = PARSERS[operator](arguments)
    under_transform = torch._C._are_functorch_transforms_active()
    if needs_derivative(request.tensors):
        # An autograd.Function cannot be applied from inside a transform's dispatch.
        return request.padded(_by_formula(request) if under_transform else _differentiate(request))
    with torch._C._AutoDispatchBelowAutograd():
        return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


for _operator in PARSERS:
    library.impl(_operator, functools.partial(_autograd_kernel, _operator), "Autograd", with_keyset=True)
