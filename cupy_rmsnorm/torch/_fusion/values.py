"""What each node of a captured graph gives, and where in the model it stands."""

import math
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.fx import Node

from .._dispatch.kernels import has_kernels
from .internals import (
    describe_as,
    example_of,
    example_size,
    is_fixed_size,
    module_of,
    set_example,
    stands_for_plain_tensor,
)
from .log import Place

_VALUE = "cupy_rmsnorm_value"


class Value(NamedTuple):
    """A tensor, with the sizes of the call that was captured. Dynamo makes another graph where a size is 1.

    The dtype and the device hold for every call of the graph. The strides are only a prediction.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    has_kernels: bool

    @property
    def is_contiguous(self) -> bool:
        step = 1
        for size, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if size != 1 and stride != step:
                return False
            step *= size
        return True

    @property
    def order(self) -> tuple[int, ...]:
        """Of its axes in memory, outermost first."""
        axes = range(len(self.shape))
        return tuple(axes if self.is_contiguous else sorted(axes, key=lambda axis: -(self.strides[axis] or math.inf)))

    @property
    def is_transposed(self) -> bool:
        """Whether the elements of a row lie apart."""
        return bool(self.shape) and self.shape[-1] > 1 and self.strides[-1] > 1


def _value_of(tensor: Tensor) -> Value | None:
    """None if its sizes depend on data."""
    numbers = [example_size(each) for each in (*tensor.shape, *tensor.stride())]
    known = tuple(number for number in numbers if number is not None)
    if len(known) < len(numbers):
        return None
    shape, strides = known[: tensor.ndim], known[tensor.ndim :]
    return Value(shape, strides, tensor.dtype, tensor.device, tensor.requires_grad, has_kernels(tensor))


def is_tensor(node: object) -> TypeGuard[Node]:
    """Whether it is a node that gives a plain tensor of known sizes."""
    if not isinstance(node, Node):
        return False
    if _VALUE not in node.meta:
        node.meta[_VALUE] = _value_of(example_of(node)) if stands_for_plain_tensor(example_of(node)) else None
    return node.meta[_VALUE] is not None


def value(node: object) -> Value:
    if not is_tensor(node):
        raise TypeError("an operand is no plain tensor, or its size depends on data")
    return node.meta[_VALUE]  # type: ignore[no-any-return]


def remember(node: Node, result: object) -> None:
    """Notes the shape and the dtype that a probe gave for a new node, which has no example."""
    node.meta[_VALUE] = _value_of(result) if isinstance(result, Tensor) else None


def stand_in_for(node: Node, other: Node) -> None:
    """Describe a new node as the one whose readers it takes over."""
    describe_as(node, other)
    node.meta[_VALUE] = value(other)


def has_example(node: Node) -> bool:
    """Whether Dynamo has described its tensor. A new node has no example, unless it stands in for an old one."""
    return isinstance(example_of(node), Tensor)


def insert_method(source: Node, method: str, *arguments: object, before: Node) -> None:
    """Has `before` read `source.method(*arguments)` in place of the source. The new node gets an example of its own."""
    with source.graph.inserting_before(before):
        node = source.graph.call_method(method, (source, *arguments))  # type: ignore[arg-type]
    describe_as(node, before)
    with torch.set_grad_enabled(value(before).requires_grad):
        set_example(node, getattr(example_of(source), method)(*arguments))
    before.replace_input_with(source, node)


def is_fixed(node: Node, axis: int) -> bool:
    """Whether every call of the graph has that size."""
    return has_example(node) and is_fixed_size(example_of(node).shape[axis])


def place_of(node: Node) -> Place:
    """The module in whose forward it is, below the one that was captured."""
    path, module_class = module_of(node)
    return Place(path, getattr(module_class, "__name__", str(module_class)))
