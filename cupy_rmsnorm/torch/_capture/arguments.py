"""Which arguments a graph can serve, and which of their sizes it should start with as symbols."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence

from torch import Tensor

from .._dispatch.internals import PLAIN_TYPES
from .._recognise.reads import is_plain_value
from .refusal import Refusal


def tensors_in(values: Iterable[object]) -> Iterator[Tensor]:
    """The tensors among the values, at any depth.

    Raises a Refusal for an object in which a block could keep state, since each step would then need a new graph.
    """
    for each in values:
        if isinstance(each, Tensor):
            if type(each) not in PLAIN_TYPES or each.is_nested:
                raise Refusal(
                    f"an argument is a nested tensor or a subclass ({type(each).__name__})", tries_parts=False
                )
            yield each
        elif isinstance(each, tuple) or (isinstance(each, list) and not any(item is None for item in each)):
            yield from tensors_in(each)
        elif isinstance(each, Mapping):
            yield from tensors_in(each.values())
        elif _is_frozen_dataclass(each):
            yield from tensors_in(getattr(each, field.name) for field in dataclasses.fields(each))  # type: ignore[arg-type]
        elif not is_plain_value(each):
            raise Refusal(f"an argument is a {type(each).__name__}, which may hold state that a graph cannot follow")


def _is_frozen_dataclass(value: object) -> bool:
    return bool(dataclasses.is_dataclass(value) and getattr(value, "__dataclass_params__").frozen)  # noqa: B009


def varying_axes(tensor: Tensor, lengths: Sequence[int]) -> range:
    """The axes that start as symbols: all but a last one that is a width, which our kernels need fixed.

    `lengths` are the first argument's sizes without its width. An axis that this misses becomes a symbol once it
    has changed, at the cost of one more graph.
    """
    is_mask = tensor.ndim == 4 and tensor.shape[1] == 1 and tensor.shape[-1] >= max(lengths, default=0)
    is_mask = is_mask and tensor.shape[2] in (1, *lengths)
    return range(tensor.ndim if is_mask or not _holds_reals(tensor) else tensor.ndim - 1)


def _holds_reals(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
