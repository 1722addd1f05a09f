"""What a node of a captured graph does, and what it gives."""

import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..._dispatch.internals import example_size, is_fixed_size, stands_for_plain_tensor
from ..._dispatch.kernels import has_kernels
from . import calls

_VALUE = "cupy_rmsnorm_value"
RESHAPES = ("view", "reshape", "unflatten", "flatten", "squeeze", "unsqueeze")
VIEWS = (*RESHAPES, "transpose", "permute", "movedim")
CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16")
_ALIASES = (*VIEWS, "getitem", "chunk", "split", "unbind", "narrow", "select", "expand", "t", "view_as", "detach")
_WRITES = re.compile(r"[a-z]\w*_|i(add|sub|mul|truediv|floordiv|mod|pow|matmul|and|or|xor)|setitem")
# After one of the first, an example no longer shows the shape that earlier nodes saw.
_UNREADABLE = re.compile(r"((un)?squeeze|t|transpose|swapaxes|as_strided|resize|set)_|\w*(increment_nesting|dual\w*)")


class Value(NamedTuple):
    """A tensor, with the sizes of the call that was captured. Dynamo makes another graph where a size is 1."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    has_kernels: bool

    @classmethod
    def of(cls, tensor: Tensor) -> Any:
        """None if its sizes depend on data."""
        shape, strides = (tuple(map(example_size, each)) for each in (tensor.shape, tensor.stride()))
        facts: Any = shape, strides, tensor.dtype, tensor.device, tensor.requires_grad, has_kernels(tensor)
        return None if None in shape + strides else cls(*facts)


def example(node: Node) -> Any:
    return node.meta.get("example_value")


def value(node: Any) -> Any:
    """A Value, or None for anything but a plain tensor."""
    if not isinstance(node, Node):
        return None
    if _VALUE not in node.meta:
        node.meta[_VALUE] = Value.of(example(node)) if stands_for_plain_tensor(example(node)) else None
    return node.meta[_VALUE]


def is_fixed(node: Node, axis: int) -> bool:
    """Whether every call of the graph has that size."""
    return isinstance(example(node), Tensor) and is_fixed_size(example(node).shape[axis])


def remember(node: Node, result: Any) -> None:
    """A new node has no example, so its value is what a probe gave, or a Value."""
    node.meta[_VALUE] = (
        Value.of(result) if isinstance(result, Tensor) else result if isinstance(result, Value) else None
    )


def name_of(node: Any) -> str:
    """Of the method, or of torch's or Python's function, that it calls. Empty for any other node."""
    if not isinstance(node, Node) or node.op not in ("call_method", "call_function"):
        return ""
    home = (getattr(node.target, "__module__", None) or "torch").partition(".")[0]
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return re.sub(r"^__(\w+)__$", r"\1", name) if home in ("torch", "_operator", "builtins", "math") else ""


def operands(node: Any, name: str) -> Any:
    """The two arguments of such a call, or nothing."""
    return node.args if name_of(node) == name and len(node.args) == 2 and not node.kwargs else ()


def is_cast(node: Any) -> bool:
    return _keeps(node, CASTS) and value(node).dtype.is_floating_point


def is_view(node: Any, names: Collection[str] = VIEWS) -> bool:
    return _keeps(node, names) and value(node).dtype == value(node.args[0]).dtype


def _keeps(node: Any, names: Collection[str]) -> bool:
    if name_of(node) not in names or not (node.args and value(node) and value(node.args[0])):
        return False
    return bool(value(node).device == value(node.args[0]).device)


def is_view_or_cast(node: Any) -> bool:
    return is_view(node) or is_cast(node)


def sole_user(node: Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def trail(node: Node, passes: Callable[[Any], bool]) -> list[Node]:
    """The node, then each that alone reads the one before it and passes the test."""
    user = sole_user(node)
    return [node, *trail(user, passes)] if passes(user) and user.args[0] is node else [node]


def unwidened(node: Any) -> list[Node]:
    """The node, after the narrower one that it is a cast of, if there is one."""
    is_widening = is_cast(node) and value(node.args[0]).dtype.itemsize == 2 and value(node).dtype == torch.float32
    return [node.args[0], node] if is_widening and value(node.args[0]).dtype.is_floating_point else [node]


def is_readable(node: Node) -> bool:
    return not _UNREADABLE.fullmatch(name_of(node))


def has_effects(node: Node) -> bool:
    """Whether it may write into a tensor or change a mode, so that no work may move past it."""
    if not node.op.startswith("call") or any(node.target is each for each in calls.ALL):
        return False
    name, found = name_of(node), example(node)
    if getattr(node.target, "namespace", None) == "cupy_rmsnorm":
        return name.startswith("run_into")
    if not name or _WRITES.fullmatch(name) or "out" in node.kwargs or node.kwargs.get("inplace"):
        return True
    if isinstance(found, Tensor):
        return any(found is example(each) for each in node.all_input_nodes)
    return (found is None and not node.users) or "autocast" in name


def is_written(node: Node, ignored: Collection[Node]) -> bool:
    """Whether a node that is not ignored may write into it."""
    users = [user for user in node.users if user not in ignored]
    return any(has_effects(user) or (name_of(user) in _ALIASES and is_written(user, ignored)) for user in users)


def place_of(node: Node) -> tuple[str, str]:
    """The path and the class of the module in whose forward it is, below the one that was captured."""
    path, kind = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", ""))
    words = re.findall(r"\w+", re.sub(r"L\['\w+'\](\[\d+\])*", "", path))
    names = [word for word in words if word not in ("_modules", "getattr")]
    return ".".join(names), getattr(kind, "__name__", kind)
