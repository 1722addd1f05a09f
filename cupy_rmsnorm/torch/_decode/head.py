"""The final norm inside the head. Neither belongs to a block, so no graph has both.

In a step that is rehearsed or captured, the final norm computes nothing and returns a `DeferredNorm`. If `linear` is
the first to read that, one launch does both. Any other reader gets the norm's real output, computed at that moment.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from ..._spec.options import from_text
from ..._spec.projection import Projection, named_operands
from .._dispatch.internals import PLAIN_TYPES, WriteCounter
from .._dispatch.norm import NormSettings
from .._dispatch.projection import project
from .._dispatch.route import normalize
from . import internals
from .reasons import NotReplayed


class FinalNorms:
    """Those of one step. `is_past_the_layers` says whether every layer has added its token to the cache."""

    def __init__(self, model: Any, is_past_the_layers: Callable[[], bool]) -> None:
        self._candidates, self._is_past_the_layers = set(model.get_decoder().children()), is_past_the_layers
        self._deferred: list[weakref.ref[DeferredNorm]] = []

    def has(self, module: Module) -> bool:
        return module in self._candidates and self._is_past_the_layers()

    def normalize(
        self, norm: NormSettings, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, **others: Tensor
    ) -> Sequence[Tensor]:
        """Stands in for `route.normalize`."""
        options, given = from_text(norm.options), [each for each in (weight, bias) if each is not None]
        is_along_rows = options.axis == (-1,) and all(each.shape == x.shape[-1:] for each in given)
        is_plain = all(type(each) in PLAIN_TYPES for each in (x, *given)) and x.is_contiguous()
        if others or options.groups or not (is_along_rows and is_plain):
            return normalize(norm, x, weight, bias, **others)
        deferred = DeferredNorm(norm, x, weight, bias)
        self._deferred.append(weakref.ref(deferred))
        return [deferred]

    def compute_those_that_are_kept(self) -> None:
        """For the end of the step. What it returns, as with `output_hidden_states`, must be written by each replay."""
        for reference in self._deferred:
            if (deferred := reference()) is not None:
                deferred.computed()


class DeferredNorm(Tensor):
    """A norm's output that has no memory yet."""

    def __new__(cls, norm: NormSettings, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> "DeferredNorm":
        out_dtype = from_text(norm.options).out_dtype
        return internals.tensor_without_memory(cls, x, getattr(torch, out_dtype) if out_dtype else x.dtype)

    def __init__(self, norm: NormSettings, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> None:
        self._norm, self._operands = norm, (x, weight, bias)
        self._y: Tensor | None = None
        self._writes = None if x.is_inference() else WriteCounter(x)
        if self._writes is None:  # nothing would tell of a write into x
            self.computed()

    def computed(self) -> Tensor:
        if self._y is None:
            self._y = normalize(self._norm, *self._unchanged_operands())[0]
        return self._y

    def _unchanged_operands(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        if self._writes is not None and self._writes.has_advanced():
            raise NotReplayed("the step writes into the final norm's input after that norm")
        return self._operands

    def _through_head(self, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._y is not None:
            return project(Projection().text, named_operands(self._y, None, None, [matrix], [bias]))[0]
        settings = Projection(from_text(self._norm.options)._replace(memory_efficient=False))
        return project(settings.text, named_operands(*self._unchanged_operands(), [matrix], [bias]))[0]

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if args and type(args[0]) is cls and not kwargs:
            deferred, *rest = args
            if function is Tensor.__getitem__ and _keeps_everything(rest[0], deferred._operands[0].shape):
                return deferred
            if function is F.linear and _is_a_layer(*rest):
                return deferred._through_head(*rest)
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        args, kwargs = internals.replace_each(cls, cls.computed, (args, kwargs or {}))
        return function(*args, **kwargs)


def _keeps_everything(index: object, shape: Sequence[int]) -> bool:
    """As `hidden_states[:, -1:, :]` does where there is one token."""
    parts = index if isinstance(index, tuple) else (index,)
    return len(parts) <= len(shape) and all(
        isinstance(part, slice) and range(size)[part] == range(size) for part, size in zip(parts, shape, strict=False)
    )


def _is_a_layer(matrix: object, bias: object = None) -> bool:
    if type(matrix) not in PLAIN_TYPES or not isinstance(matrix, Tensor) or matrix.ndim != 2:
        return False
    return bias is None or (type(bias) in PLAIN_TYPES and isinstance(bias, Tensor) and bias.shape == matrix.shape[:1])
