"""A weight that is kept in FP8 and trains. To autograd and to an optimizer it is a tensor of the parameters' dtype."""

import copy
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex

import torch
import torch.distributed as dist
from torch import Tensor

from ..._plan.sizes import ceil_div
from . import _aliases, _internals
from ._quantize import E4M3, restored, stored

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_aten = torch.ops.aten


class QuantizedWeight(Tensor):
    """Any operator reads it dequantised. One that writes into it, or into a view of it, quantises it all again.

    A view has the whole weight's FP8 values and scale, and its own sizes and strides say which part it shows. Both
    are changed in place, so that a captured graph sees an update.
    """

    __torch_function__ = _internals.no_torch_function  # type: ignore[assignment]
    _fp8: Tensor  # as bytes, since `pickle` cannot load a tensor in FP8
    _scale: Tensor

    def __new__(cls, weight: Tensor, requires_grad: bool = False) -> "QuantizedWeight":
        """A parameter. Libraries such as accelerate make a new one by calling the old one's class."""
        return torch.nn.Parameter(cls.of(weight), requires_grad)  # type: ignore[return-value]

    @classmethod
    def of(cls, weight: Tensor) -> "QuantizedWeight":
        values, scale = stored(weight.contiguous())
        return cls.from_parts(values, scale, weight.dtype)

    @classmethod
    def from_parts(cls, values: Tensor, scale: Tensor, dtype: torch.dtype) -> "QuantizedWeight":
        """It keeps these tensors. The values are contiguous, and the scale is a power of two."""
        return cls._showing(values.view(torch.uint8), scale, torch.empty(values.shape, dtype=dtype, device="meta"))

    @classmethod
    def _showing(cls, values: Tensor, scale: Tensor, geometry: Tensor) -> "QuantizedWeight":
        with torch.inference_mode(values.is_inference()):  # a view must be of its base's kind
            made = _internals.new_wrapper(cls, geometry, values.device)
        made._fp8, made._scale = values, scale
        return made

    def refresh(self) -> None:
        """Takes in what has been written through an alias. `parts` alone does not."""
        _aliases.follow(self._fp8, self._scale)

    def parts(self) -> tuple[Tensor, Tensor]:
        """The FP8 values that it shows, and their scale."""
        return self._part_of(self._fp8).view(E4M3), self._scale

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """A plain copy, which autograd does not connect to this one."""
        self.refresh()
        return restored(*self.parts(), dtype or self.dtype)

    def plain_alias(self) -> Tensor:
        """A plain tensor of its values. What is written into either reaches the other."""
        whole = _aliases.alias_of(self._fp8, self._scale, self.dtype)
        return whole if self._is_whole() else self._part_of(whole)

    def _part_of(self, whole: Tensor) -> Tensor:
        return whole.as_strided(self.shape, self.stride(), whole.storage_offset() + self.storage_offset())

    def _is_whole(self) -> bool:
        return self.shape == self._fp8.shape and self.is_contiguous()

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, new: Tensor) -> None:
        if not isinstance(new, Tensor) or not new.is_floating_point():
            raise TypeError("the data of a weight that is kept in FP8 must be a tensor of floats")
        made = new if isinstance(new, QuantizedWeight) else QuantizedWeight.of(new)
        Tensor.data.__set__(self, made)  # type: ignore[attr-defined]
        self._fp8, self._scale = made._fp8, made._scale
        if made is not new:
            _aliases.adopt(self._fp8, new)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # In inference mode, operators such as `reshape` arrive whole, and call themselves views although they may copy.
        if func.is_view and (found := func.decompose(*args, **kwargs)) is not NotImplemented:
            return found
        if func.is_view or func is _aten.detach_.default:
            return args[0]._viewed(func, args[1:], kwargs)
        if func is _aten.is_pinned.default:
            return args[0]._fp8.is_pinned()
        if func in _KEPT_FOR_FSDP and _internals.is_called_by_fsdp():
            return _KEPT_FOR_FSDP[func](*args, **kwargs)
        if func is _aten.empty_like.default:
            # `to_empty` quantises the result, and a stray huge value would set the scale for what is written beside it.
            func = _aten.zeros_like.default
        return cls._on_plain_tensors(func, args, kwargs)

    @classmethod
    def _on_plain_tensors(cls, func: Any, args: Sequence[object], kwargs: dict[str, object]) -> Any:
        written = [each for each in _internals.written_arguments(func, args, kwargs) if isinstance(each, cls)]
        if written and (func.namespace == "c10d" or torch.Tag.inplace_view in func.tags):
            raise NotImplementedError(
                f"{func} cannot change a weight that is kept in FP8; give it a clone, and copy_ that"
            )
        weights = {id(each._fp8): each for each in written}
        for each in weights.values():
            each.refresh()
        # Master weights are quantised as they are, without a rounding to the parameters' dtype in between.
        dtype = torch.float32 if func is _aten.copy_.default else None
        wholes = {
            key: restored(each._fp8.view(E4M3), each._scale, dtype or each.dtype) for key, each in weights.items()
        }
        stand_ins = {id(each): each._part_of(wholes[id(each._fp8)]) for each in written}

        def plain(weight: QuantizedWeight) -> Tensor:
            return stand_ins[id(weight)] if id(weight) in stand_ins else weight.dequantize()

        plain_args, plain_kwargs = _internals.map_tensors(cls, plain, (args, kwargs))
        found = func(*plain_args, **plain_kwargs)
        for key, each in weights.items():
            _aliases.store(each._fp8, each._scale, wholes[key])
        originals = {id(stand_ins[id(each)]): each for each in written}
        return _internals.map_tensors(Tensor, lambda result: originals.get(id(result), result), found)

    def _viewed(self, func: Any, args: Sequence[object], kwargs: dict[str, object]) -> Any:
        def shown(geometry: Tensor) -> QuantizedWeight:
            if geometry.dtype != self.dtype:
                raise NotImplementedError(f"a weight that is kept in FP8 has no bits of {self.dtype} to view")
            return self._showing(self._fp8, self._scale, geometry)

        return _internals.map_tensors(Tensor, shown, func(self._geometry(), *args, **kwargs))

    def _geometry(self) -> Tensor:
        return self._part_of(torch.empty(self._fp8.shape, dtype=self.dtype, device="meta"))

    # ---- What FSDP2 needs. Each rank's shard has a scale of its own.

    def fsdp_pre_all_gather(
        self, mesh: "DeviceMesh", outer_size: torch.Size, outer_stride: object, module: object, mp_policy: object
    ) -> tuple[tuple[Tensor], Tensor]:
        """The shard's bytes, by the largest of the ranks' scales, and that scale."""
        self.refresh()
        values, scale = self.parts()
        dist.all_reduce(common := scale.clone(), dist.ReduceOp.MAX, mesh.get_group())
        data = (values.float() * (scale / common)).to(E4M3).view(torch.uint8)
        is_split_by_rows = self.shape[1:] == outer_size[1:]
        missing_rows = ceil_div(outer_size[0], mesh.size()) - len(self) if is_split_by_rows else 0
        return (torch.nn.functional.pad(data, (0, 0, 0, missing_rows)),), common

    def fsdp_post_all_gather(
        self, gathered: tuple[Tensor], scale: Tensor, dtype: torch.dtype, *, out: "QuantizedWeight | None" = None
    ) -> tuple["QuantizedWeight", tuple[()]] | None:
        """FSDP frees and refills the gathered bytes in place, so a later gather has only the scale to hand on."""
        if scale.is_cuda:
            scale.record_stream(torch.cuda.current_stream(scale.device))  # it was made on FSDP's own stream
        if out is None:
            return QuantizedWeight.from_parts(gathered[0], scale.clone(), dtype), ()
        out._scale.copy_(scale)
        return None

    def _zeros(self, shape: Sequence[int], **options: Any) -> "QuantizedWeight":
        return QuantizedWeight.of(torch.zeros(shape, dtype=self.dtype, device=self.device))

    def _moved(self, device: torch.device, non_blocking: bool = False, **options: Any) -> "QuantizedWeight":
        return self._with_parts(lambda part: part.to(device, non_blocking=non_blocking, copy=True))

    def _pinned(self, *options: object) -> "QuantizedWeight":
        return self._with_parts(Tensor.pin_memory)

    def _with_parts(self, change: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        self.refresh()
        return self._showing(change(self._fp8), change(self._scale), self._geometry())

    # ---- What copying, sharing and printing a module need.

    def share_memory_(self) -> "QuantizedWeight":
        self._fp8.share_memory_()  # type: ignore[no-untyped-call]
        self._scale.share_memory_()  # type: ignore[no-untyped-call]
        return self

    def __tensor_flatten__(self) -> tuple[list[str], object]:
        return ["_fp8", "_scale"], (self.dtype, self.storage_offset())

    @classmethod
    def __tensor_unflatten__(cls, inner: dict[str, Tensor], extra: Any, shape: Any, strides: Any) -> "QuantizedWeight":
        blank = torch.empty(inner["_fp8"].shape, dtype=extra[0], device="meta")
        return cls._showing(inner["_fp8"], inner["_scale"], blank.as_strided(shape, strides, extra[1]))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        self.refresh()
        return super().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, object]) -> "QuantizedWeight":
        self.refresh()
        attributes = copy.deepcopy(vars(self), memo)
        made = self.__tensor_unflatten__(attributes, self.__tensor_flatten__()[1], self.shape, self.stride())
        vars(made).update(attributes)
        return made.requires_grad_(self.requires_grad)  # type: ignore[return-value]

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"QuantizedWeight({self.dequantize()!r}, requires_grad={self.requires_grad})"


# FSDP makes and moves a shard with these. Anyone else gets a plain tensor, as an optimizer's state must be.
_KEPT_FOR_FSDP: dict[object, Callable[..., QuantizedWeight]] = {
    _aten.new_zeros.default: QuantizedWeight._zeros,
    _aten._to_copy.default: QuantizedWeight._moved,
    _aten._pin_memory.default: QuantizedWeight._pinned,
}


def is_quantized(tensor: Tensor) -> bool:
    """Whether it is such a weight, or a DTensor whose shard is one."""
    return isinstance(tensor.to_local() if _is_sharded(tensor) else tensor, QuantizedWeight)  # type: ignore[attr-defined]


def with_own_shard(tensor: Any, change: Callable[[Any], Tensor]) -> Tensor:
    """`change(tensor)`, or for a DTensor one like it whose shard is changed."""
    if not _is_sharded(tensor):
        return change(tensor)
    with torch.no_grad():
        shard, layout = change(tensor.to_local()), {"shape": tensor.shape, "stride": tensor.stride()}
        return type(tensor).from_local(shard, tensor.device_mesh, tensor.placements, **layout)  # type: ignore[no-any-return]


def _is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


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
