"""A weight that is kept in FP8 and trains. To autograd and to an optimizer it is a tensor of the parameters' dtype."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._dispatch import internals
from ._quantize import E4M3, restored, stored

_aten = torch.ops.aten


class QuantizedWeight(Tensor):
    """Any operator reads it dequantised. One that writes into it, or into a view of it, quantises it all again.

    A view has the whole weight's FP8 values and scale, and its own sizes and strides say which part it shows. Both
    are changed in place, so that a captured graph sees an update.
    """

    __torch_function__ = internals.no_torch_function  # type: ignore[assignment]
    _fp8: Tensor  # as bytes, since `pickle` cannot load a tensor in FP8
    _scale: Tensor

    @classmethod
    def of(cls, weight: Tensor) -> "QuantizedWeight":
        values, scale = stored(weight.contiguous())
        return cls._showing(
            values.view(torch.uint8), scale, torch.empty(weight.shape, dtype=weight.dtype, device="meta")
        )

    @classmethod
    def _showing(cls, values: Tensor, scale: Tensor, geometry: Tensor) -> "QuantizedWeight":
        with torch.inference_mode(values.is_inference()):  # a view must be of its base's kind
            made = internals.new_wrapper(cls, geometry, values.device)
        made._fp8, made._scale = values, scale
        return made

    def parts(self) -> tuple[Tensor, Tensor]:
        """The FP8 values that it shows, and their scale."""
        return self._part_of(self._fp8).view(E4M3), self._scale

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """A plain tensor, which autograd does not connect to this one."""
        return restored(*self.parts(), dtype or self.dtype)

    def _part_of(self, whole: Tensor) -> Tensor:
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func.is_view or func is _aten.detach_.default:
            return args[0]._viewed(func, args[1:], kwargs)
        written = [each for each in internals.written_arguments(func, args, kwargs) if isinstance(each, cls)]
        if written and (func.namespace == "c10d" or torch.Tag.inplace_view in func.tags):
            raise NotImplementedError(
                f"{func} cannot change a weight that is kept in FP8; give it a clone, and copy_ that"
            )
        # Master weights are quantised as they are, without a rounding to the parameters' dtype in between.
        dtype = torch.float32 if func is _aten.copy_.default else None
        wholes = {id(each._fp8): restored(each._fp8.view(E4M3), each._scale, dtype or each.dtype) for each in written}
        stand_ins = {id(each): each._part_of(wholes[id(each._fp8)]) for each in written}

        def plain(weight: QuantizedWeight) -> Tensor:
            return stand_ins[id(weight)] if id(weight) in stand_ins else weight.dequantize()

        plain_args, plain_kwargs = internals.map_tensors(cls, plain, (args, kwargs))
        found = func(*plain_args, **plain_kwargs)
        for each in {id(each._fp8): each for each in written}.values():
            values, scale = stored(wholes[id(each._fp8)])
            each._fp8.copy_(values.view(torch.uint8))
            each._scale.copy_(scale)
        originals = {id(stand_ins[id(each)]): each for each in written}
        return internals.map_tensors(Tensor, lambda result: originals.get(id(result), result), found)

    def _viewed(self, func: Any, args: Sequence[object], kwargs: dict[str, object]) -> Any:
        def shown(geometry: Tensor) -> QuantizedWeight:
            if geometry.dtype != self.dtype:
                raise NotImplementedError(f"a weight that is kept in FP8 has no bits of {self.dtype} to view")
            return self._showing(self._fp8, self._scale, geometry)

        blank = self._part_of(torch.empty(self._fp8.shape, dtype=self.dtype, device="meta"))
        return internals.map_tensors(Tensor, shown, func(blank, *args, **kwargs))

    # ---- What copying, moving and printing a module need.

    def __tensor_flatten__(self) -> tuple[list[str], object]:
        return ["_fp8", "_scale"], (self.dtype, self.storage_offset())

    @classmethod
    def __tensor_unflatten__(cls, inner: dict[str, Tensor], extra: Any, shape: Any, strides: Any) -> "QuantizedWeight":
        blank = torch.empty(inner["_fp8"].shape, dtype=extra[0], device="meta")
        return cls._showing(inner["_fp8"], inner["_scale"], blank.as_strided(shape, strides, extra[1]))

    def __deepcopy__(self, memo: dict[int, object]) -> "QuantizedWeight":
        attributes = copy.deepcopy(vars(self), memo)
        made = self.__tensor_unflatten__(attributes, self.__tensor_flatten__()[1], self.shape, self.stride())
        vars(made).update(attributes)
        return made.requires_grad_(self.requires_grad)  # type: ignore[return-value]

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"QuantizedWeight({self.dequantize()!r}, requires_grad={self.requires_grad})"


class FirstValues:
    """A weight's, before they were quantised. They seed master weights."""

    def __init__(self, values: Tensor) -> None:
        self._values: Tensor | None = values.detach().to("cpu", copy=True)

    def attach_to(self, weight: Tensor) -> None:
        vars(weight).update(get_high_precision_init_val=self.get, clear_high_precision_init_val=self.clear)

    def get(self) -> Tensor | None:
        return self._values

    def clear(self) -> None:
        self._values = None
