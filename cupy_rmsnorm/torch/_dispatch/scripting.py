"""The operator `norm`, which translates to `run`. TorchScript cannot write `run`'s options, so it calls this.

Saved programs name it, so its schema never changes. A result that a call does not have is an empty tensor.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._spec.operands import forward_results
from ..._spec.options import Options, checked_options
from .operators import TAGS, dispatch, library
from .request import Request, present

SETTINGS = (
    'int dims, float? eps=None, float weight_offset=0., str rounding="once", ScalarType? out_dtype=None, '
    "bool memory_efficient=False, bool centered=False, str? activation=None, bool gate_first=False, "
    "ScalarType? residual_dtype=None, str? fp8=None, int? block_size=None"
)
_OPTIONS = [setting.split()[1].partition("=")[0] for setting in SETTINGS.split(", ")[1:]]
_FORWARD_INPUTS = ("x", "weight", "bias", "residual", "gate", "scale")
_FORWARD_RESULTS = ("y", "total", "rstd", "mean", "scale_out")
FIVE_TENSORS = "(Tensor, Tensor, Tensor, Tensor, Tensor)"

library.define(
    f"norm(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? gate, Tensor? scale, {SETTINGS})"
    f" -> {FIVE_TENSORS}",
    tags=TAGS,
)


def options_from(dims: int, *settings: object, **more: object) -> Options:
    given = dict(zip(_OPTIONS, settings, strict=False)) | more
    return checked_options(axis=tuple(range(-dims, 0)), **{name: v for name, v in given.items() if v is not None})


def padded_results(request: Request, names: tuple[str, ...]) -> tuple[Tensor, ...]:
    found, x = dispatch(request), request.tensors["x"]
    return tuple(found[name] if name in found else x.new_empty(0).detach() for name in names)


def _norm(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, options = present(_FORWARD_INPUTS, arguments), options_from(*arguments[len(_FORWARD_INPUTS) :])
    return padded_results(
        Request(options, tensors, forward_results(options, tensors, statistics=True)), _FORWARD_RESULTS
    )


def translate(operator: Any, translator: Callable[..., tuple[Tensor, ...]]) -> None:
    TRANSLATORS[operator] = translator
    for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
        library.impl(operator, translator, key)


TRANSLATORS: dict[Any, Callable[..., tuple[Tensor, ...]]] = {}
translate(torch.ops.cupy_rmsnorm.norm.default, _norm)
