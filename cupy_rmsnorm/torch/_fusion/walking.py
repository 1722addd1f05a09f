"""Small questions about a node and its neighbours, which the rules are written in."""

from collections.abc import Callable
from typing import TypeGuard

import torch
from torch.fx import Node
from torch.fx.node import Argument

from .internals import example_of
from .operations import NodeKind, argument, kind_of, name_of
from .values import is_tensor, value


def source_of(node: Node) -> Node:
    """The tensor that a view, a cast or an activation reads."""
    return node.all_input_nodes[0]


def sole_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def operand_pairs(node: object, name: str) -> list[tuple[Argument, Argument]]:
    """For a sum or a product of this name, its two arguments in both orders. For any other node, nothing."""
    if not isinstance(node, Node) or name_of(node) != name or len(node.args) != 2 or node.kwargs:
        return []
    first, second = node.args
    return [(first, second), (second, first)]


def other_operand(node: object, name: str, known: Node) -> Argument:
    """What `known` is added to or multiplied by, or None if the node is no such sum or product."""
    return next((b for a, b in operand_pairs(node, name) if a is known and b is not known), None)


def operands_of(node: object, *names: str) -> tuple[Argument, Argument]:
    """The two arguments of an operation of one of these names, in their order. For any other node, None twice."""
    return next((pair for name in names for pair in operand_pairs(node, name)), (None, None))


def is_number(given: object, number: float | None = None) -> TypeGuard[float]:
    """Whether it is a constant, or this constant."""
    return type(given) in (int, float) and number in (None, given)


def squared_by(node: object) -> Node | None:
    """The tensor that it is the square of."""
    (base, exponent), (first, second) = operands_of(node, "pow"), operands_of(node, "mul")
    if isinstance(node, Node) and name_of(node) == "square":
        base = source_of(node)
    elif not is_number(exponent, 2):
        base = first if first is second else None
    return base if is_tensor(base) else None


def joined_axis(node: Node) -> int | None:
    """From the end, if it is a concatenation."""
    if name_of(node) not in ("cat", "concat") or not node.args or "out" in node.kwargs or not is_tensor(node):
        return None
    axis, rank = argument(node, 1, "dim", node.kwargs.get("axis", 0)), len(value(node).shape)
    return axis % rank - rank if isinstance(axis, int) and isinstance(node.args[0], (list, tuple)) else None


def has_shape_of(node: object, other: Node) -> bool:
    return is_tensor(node) and value(node).shape == value(other).shape


def _passes_on_a_tensor(node: Node) -> bool:
    if not (node.args and is_tensor(node) and is_tensor(node.args[0])):
        return False
    return value(node).device == value(node.args[0]).device


def is_cast(node: Node) -> bool:
    """To a float dtype. A change of layout counts only where it is predicted to do nothing."""
    if kind_of(node) is not NodeKind.CAST or not _passes_on_a_tensor(node) or not value(node).dtype.is_floating_point:
        return False
    return not sets_layout(node) or example_of(node) is example_of(source_of(node))


def sets_layout(node: Node) -> bool:
    return name_of(node) == "contiguous" or "memory_format" in node.kwargs


def is_reshape(node: Node) -> bool:
    return kind_of(node) is NodeKind.RESHAPE and is_view(node)


def is_view(node: Node) -> bool:
    if kind_of(node) not in (NodeKind.RESHAPE, NodeKind.PERMUTE) or not _passes_on_a_tensor(node):
        return False
    return value(node).dtype == value(source_of(node)).dtype


def is_view_or_cast(node: Node) -> bool:
    return is_view(node) or is_cast(node)


def trail(start: Node, passes: Callable[[Node], bool]) -> list[Node]:
    """The start, then each node that alone reads the one before it and passes the test."""
    nodes = [start]
    while (user := sole_user(nodes[-1])) and passes(user) and source_of(user) is nodes[-1]:
        nodes.append(user)
    return nodes


def trail_to(end: Node, passes: Callable[[Node], bool]) -> list[Node]:
    """The longest `trail` that ends there."""
    nodes = [end]
    while passes(nodes[0]) and sole_user(source_of(nodes[0])):
        nodes.insert(0, source_of(nodes[0]))
    return nodes


def before_reshapes(node: Node) -> tuple[Node, list[Node]]:
    """The tensor that it is a reshape of, and the reshapes, each of which has one reader."""
    reshapes: list[Node] = []
    while is_reshape(node) and sole_user(node):
        reshapes.insert(0, node)
        node = source_of(node)
    return node, reshapes


def unwidened(node: Node) -> tuple[Node, list[Node]]:
    """The 16-bit tensor that it is a float32 copy of, with that cast. Or else the node itself, with nothing."""
    is_to_float32 = is_cast(node) and value(node).dtype == torch.float32
    if is_to_float32 and value(source_of(node)).dtype in (torch.float16, torch.bfloat16):
        return source_of(node), [node]
    return node, []
