"""`norm` and `norm_backward`, which translate to `run`. Programs exported by version 0.1 and TorchScript name them.

Their schemas never change. A result that a call does not have is an empty tensor.
"""

from typing import Any

import torch
from torch import Tensor

from ..._spec.operands import forward_results
from ..._spec.options import Options, checked_options
from .operators import TAGS, dispatch, library
from .request import Request, present

_SETTINGS = (
    'int dims, float? eps=None, float weight_offset=0., str rounding="once", ScalarType? out_dtype=None, '
    "bool memory_efficient=False, bool centered=False, str? activation=None, bool gate_first=False, "
    "ScalarType? residual_dtype=None, str? fp8=None, int? block_size=None"
)
_OPTIONS = [setting.split()[1].partition("=")[0] for setting in _SETTINGS.split(", ")[1:]]
_FORWARD_INPUTS = ("x", "weight", "bias", "residual", "gate", "scale")
_FORWARD_RESULTS = ("y", "total", "rstd", "mean", "scale_out")
_BACKWARD_INPUTS = ("dy", "dtotal", "x", "rstd", "mean", "weight", "bias", "gate")
_BACKWARD_RESULTS = ("dx", "dresidual", "dgate", "dweight", "dbias")
_FIVE = "(Tensor, Tensor, Tensor, Tensor, Tensor)"

library.define(
    f"norm(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? gate, Tensor? scale, {_SETTINGS})"
    f" -> {_FIVE}",
    tags=TAGS,
)
library.define(
    "norm_backward(Tensor dy, Tensor? dtotal, Tensor x, Tensor rstd, Tensor? mean, Tensor? weight, Tensor? bias, "
    f"Tensor? gate, int wanted, ScalarType? dx_dtype, ScalarType? dresidual_dtype, {_SETTINGS}) -> {_FIVE}",
    tags=TAGS,
)


def _options(dims: int, *settings: object, **more: object) -> Options:
    given = dict(zip(_OPTIONS, settings, strict=False)) | more
    return checked_options(axis=tuple(range(-dims, 0)), **{name: v for name, v in given.items() if v is not None})


def _padded(request: Request, names: tuple[str, ...]) -> tuple[Tensor, ...]:
    found, x = dispatch(request), request.tensors["x"]
    return tuple(found[name] if name in found else x.new_empty(0).detach() for name in names)


def _norm(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, options = present(_FORWARD_INPUTS, arguments), _options(*arguments[len(_FORWARD_INPUTS) :])
    return _padded(Request(options, tensors, forward_results(options, tensors, statistics=True)), _FORWARD_RESULTS)


def _norm_backward(*arguments: Any) -> tuple[Tensor, ...]:
    tensors = present(_BACKWARD_INPUTS, arguments)
    wanted, dx_dtype, dresidual_dtype, *settings = arguments[len(_BACKWARD_INPUTS) :]
    options = _options(*settings, dx_dtype=dx_dtype, dresidual_dtype=dresidual_dtype or tensors["x"].dtype)
    results = tuple(name for bit, name in enumerate(_BACKWARD_RESULTS) if wanted >> bit & 1)
    return _padded(Request(options, tensors, results), _BACKWARD_RESULTS)


TRANSLATORS = {torch.ops.cupy_rmsnorm.norm.default: _norm, torch.ops.cupy_rmsnorm.norm_backward.default: _norm_backward}
for _operator, _translator in TRANSLATORS.items():
    for _key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
        library.impl(_operator, _translator, _key)
