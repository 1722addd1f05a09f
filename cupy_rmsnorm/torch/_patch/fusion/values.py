"""What each node of a captured graph gives, and where in the model it stands."""

import re
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.fx import Node

from ..._dispatch.internals import example_size, is_fixed_size, stands_for_plain_tensor
from ..._dispatch.kernels import has_kernels
from ..report import Place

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


def _value_of(tensor: Tensor) -> Value | None:
    """None if its sizes depend on data."""
    numbers = [example_size(each) for each in (*tensor.shape, *tensor.stride())]
    known = tuple(number for number in numbers if number is not None)
    if len(known) < len(numbers):
        return None
    shape, strides = known[: tensor.ndim], known[tensor.ndim :]
    return Value(shape, strides, tensor.dtype, tensor.device, tensor.requires_grad, has_kernels(tensor))


def example(node: Node) -> Any:
    """Dynamo's stand-in for what the node gives: a fake tensor, a symbolic number, a tuple of those, or None."""
    return node.meta.get("example_value")


def is_tensor(node: object) -> TypeGuard[Node]:
    """Whether it is a node that gives a plain tensor of known sizes."""
    if not isinstance(node, Node):
        return False
    if _VALUE not in node.meta:
        node.meta[_VALUE] = _value_of(example(node)) if stands_for_plain_tensor(example(node)) else None
    return node.meta[_VALUE] is not None


def value(node: object) -> Value:
    if not is_tensor(node):
        raise TypeError("an operand is no plain tensor, or its size depends on data")
    return node.meta[_VALUE]  # type: ignore[no-any-return]


def remember(node: Node, result: object) -> None:
    """A new node has no example, so its value is what a probe gave."""
    node.meta[_VALUE] = _value_of(result) if isinstance(result, Tensor) else None


def stand_in_for(node: Node, other: Node) -> None:
    """Describe a new node as the one whose readers it takes over."""
    for name in ("example_value", "nn_module_stack", _VALUE):
        if name in other.meta:
            node.meta[name] = other.meta[name]


def is_fixed(node: Node, axis: int) -> bool:
    """Whether every call of the graph has that size."""
    return isinstance(example(node), Tensor) and is_fixed_size(example(node).shape[axis])


def place_of(node: Node) -> Place:
    """The module in whose forward it is, below the one that was captured."""
    path, module_class = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", ""))
    # Dynamo writes a path as source code, such as L['module']._modules['mlp'].
    words = re.findall(r"\w+", re.sub(r"L\['\w+'\](\[\d+\])*", "", path))
    names = [word for word in words if word not in ("_modules", "getattr")]
    return Place(".".join(names), getattr(module_class, "__name__", module_class))
