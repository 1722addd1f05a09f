"""The registered operators, for compilers, tracers and tensor subclasses: schemas, kernels and fakes.

Exported programs record these schemas, so they may only grow by trailing arguments with defaults.
A result that a call does not have is an empty tensor.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._operands import BACKWARD_RESULTS, FORWARD_RESULTS
from . import _kernels
from ._settings import SETTINGS_SCHEMA, Settings, Tensors, Wanted, allocate, forward_results, present, problem_of

FORWARD_INPUTS = ("x", "weight", "bias", "residual", "gate", "scale")
BACKWARD_INPUTS = ("dy", "dtotal", "x", "rstd", "mean", "weight", "bias", "gate")
_FIVE_RESULTS = "(Tensor, Tensor, Tensor, Tensor, Tensor)"

library = torch.library.Library("cupy_rmsnorm", "DEF")
# A result keeps x's stride order, so a compiler must hand over the strides that it traced.
_TAGS = (torch.Tag.pt2_compliant_tag, getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order))
library.define(
    f"norm(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? gate, Tensor? scale, {SETTINGS_SCHEMA})"
    f" -> {_FIVE_RESULTS}",
    tags=_TAGS,
)
library.define(
    "norm_backward(Tensor dy, Tensor? dtotal, Tensor x, Tensor rstd, Tensor? mean, Tensor? weight, Tensor? bias, "
    f"Tensor? gate, int wanted, ScalarType? dx_dtype, ScalarType? dresidual_dtype, {SETTINGS_SCHEMA})"
    f" -> {_FIVE_RESULTS}",
    tags=_TAGS,
)
norm = torch.ops.cupy_rmsnorm.norm.default
norm_backward = torch.ops.cupy_rmsnorm.norm_backward.default


class Request(NamedTuple):
    """An operator's arguments, by name."""

    settings: Settings
    tensors: dict[str, Any]
    wanted: Wanted

    @property
    def backward(self) -> bool:
        return "dy" in self.tensors

    @property
    def input_names(self) -> tuple[str, ...]:
        return BACKWARD_INPUTS if self.backward else FORWARD_INPUTS

    @property
    def result_names(self) -> tuple[str, ...]:
        return BACKWARD_RESULTS if self.backward else FORWARD_RESULTS

    def dispatch(self) -> dict[str, Tensor]:
        if not self.backward:
            return dispatch_forward(self.settings, self.tensors)
        mask = sum(1 << BACKWARD_RESULTS.index(name) for name in self.wanted.names)
        found = norm_backward(*map(self.tensors.get, BACKWARD_INPUTS), mask, *self.wanted[1:], *self.settings)
        return {name: found[BACKWARD_RESULTS.index(name)] for name in self.wanted.names}

    def padded(self, found: Tensors) -> tuple[Tensor, ...]:
        x = self.tensors["x"]
        return tuple(found[name] if name in found else x.new_empty(0).detach() for name in self.result_names)


def dispatch_forward(settings: Settings, tensors: Tensors) -> dict[str, Tensor]:
    """Dynamo traces this, and in torch 2.6 it cannot follow Request's properties."""
    found = norm(*[tensors.get(name) for name in FORWARD_INPUTS], *settings)
    return {name: found[FORWARD_RESULTS.index(name)] for name in forward_results(settings, tensors, statistics=True)}


def forward_request(settings: Settings, tensors: dict[str, Any]) -> Request:
    return Request(settings, tensors, Wanted(forward_results(settings, tensors, statistics=True)))


def _parse_forward(arguments: Sequence[Any]) -> Request:
    return forward_request(Settings(*arguments[len(FORWARD_INPUTS) :]), present(FORWARD_INPUTS, arguments))


def _parse_backward(arguments: Sequence[Any]) -> Request:
    mask, dx_dtype, dresidual_dtype, *settings = arguments[len(BACKWARD_INPUTS) :]
    names = tuple(name for bit, name in enumerate(BACKWARD_RESULTS) if mask >> bit & 1)
    return Request(Settings(*settings), present(BACKWARD_INPUTS, arguments), Wanted(names, dx_dtype, dresidual_dtype))


PARSERS: dict[Any, Callable[[Sequence[Any]], Request]] = {norm: _parse_forward, norm_backward: _parse_backward}


def _register(operator: Any) -> None:
    def kernel(*arguments: Any) -> tuple[Tensor, ...]:
        request = PARSERS[operator](arguments)
        return request.padded(_kernels.compute(*request))

    def fake(*arguments: Any) -> tuple[Tensor, ...]:
        request = PARSERS[operator](arguments)
        return request.padded(allocate(problem_of(*request), request.tensors["x"]))

    library.impl(operator, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, fake, lib=library)


_register(norm)
_register(norm_backward)
