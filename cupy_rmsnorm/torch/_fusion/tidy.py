"""Preparing a graph for the rules: nodes that do nothing go, and each plain norm becomes a site.

Nothing is dropped on the strength of an example's strides, which are only a prediction.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from ..._spec.options import Options, from_text
from .._dispatch import operators
from .internals import example_of, size_expression
from .memory import copies_by_layout, inputs_memory, memory_of, written_memory
from .operations import NodeKind, argument, kind_of, name_of, written_by
from .site import NormCall
from .values import is_fixed, is_tensor, place_of, value
from .walking import is_cast, is_number, operands_of, sets_layout, sole_user, source_of


def tidy(graph: Graph) -> None:
    """Removes the nodes that do nothing, and those that ask a tensor for a size that is known.

    The rules look for a tensor that has a single reader, and such a node would count as a second.
    """
    sizes: dict[Any, Node] = {}  # by their expressions
    for node in list(graph.nodes):
        if isinstance(example_of(node), torch.SymInt):
            _replace_if_known(node, sizes)
        elif isinstance(example_of(node), torch.Size):
            _spell_out_shape(node, sizes)
        elif _returns_its_input(node) or _divides_a_fresh_sum_by_one(node):
            _replace(node, source_of(node))
        elif name_of(node) == "type_as" and is_cast(node):
            node.target, node.args, node.kwargs = "to", (node.args[0], value(node).dtype), {}
    merge_repeats(graph, _is_view_without_gradient)
    for node in reversed(graph.nodes):
        is_sum = kind_of(node) is NodeKind.ARITHMETIC or name_of(node) == "sym_sum"
        is_about_sizes = is_sum and not isinstance(example_of(node), torch.Tensor)
        only_asks = _asks_for_size(node) or kind_of(node) is NodeKind.DEVICE or name_of(node) == "getattr"
        if (only_asks or is_about_sizes) and not node.users:
            graph.erase_node(node)


def _replace_if_known(node: Node, sizes: dict[Any, Node]) -> None:
    """A size that the guards have fixed becomes an int, and any other is worked out from those that came earlier."""
    expression = size_expression(example_of(node))
    with node.graph.inserting_before(node):
        known = _from_known(node.graph, expression, sizes) if _asks_for_size(node) or expression.is_Integer else None
    if known is None:
        sizes.setdefault(expression, node)
    else:
        _replace(node, known)


def _spell_out_shape(node: Node, sizes: dict[Any, Node]) -> None:
    """y.reshape(x.shape)   ->   y.reshape(batch, length, 64)"""
    reshapes = [user for user in node.users if kind_of(user) is NodeKind.RESHAPE]
    if not reshapes:
        return
    with node.graph.inserting_before(node):
        shape = tuple(
            size if isinstance(size, int) else _from_known(node.graph, size_expression(size), sizes)
            for size in example_of(node)
        )
    for user in reshapes if None not in shape else ():
        user.args, user.kwargs = torch.fx.map_arg((user.args, user.kwargs), lambda n: shape if n is node else n)


def merge_repeats(graph: Graph, may_merge: Callable[[Node], bool]) -> None:
    """Of the nodes that pass the test and do the same to the same inputs, the first serves all."""
    seen: dict[str, Node] = {}
    for node in list(graph.nodes):
        if written_by(node) or kind_of(node) is NodeKind.MODE:
            seen.clear()
        elif may_merge(node) and (first := seen.setdefault(repr((node.target, node.args, node.kwargs)), node)) != node:
            _replace(node, first)


def _is_view_without_gradient(node: Node) -> bool:
    """Such as `table[..., 0]`, which a rotation may write several times."""
    if kind_of(node) not in (NodeKind.PART, NodeKind.RESHAPE, NodeKind.PERMUTE) or not node.all_input_nodes:
        return False
    tensors = [each for each in (node, source_of(node)) if is_tensor(each)]
    if not tensors or any(value(each).requires_grad for each in tensors) or copies_by_layout(node):
        return False
    return memory_of(node) <= memory_of(source_of(node)) and all(user.op != "output" for user in node.users)


def _replace(node: Node, other: Node | int) -> None:
    for user in list(node.users):
        user.args, user.kwargs = torch.fx.map_arg((user.args, user.kwargs), lambda n: other if n is node else n)
    if node.op != "placeholder":
        node.graph.erase_node(node)


def _asks_for_size(node: Node) -> bool:
    return kind_of(node) is NodeKind.SIZE or (name_of(node) == "getitem" and kind_of(node.args[0]) is NodeKind.SIZE)


def _from_known(graph: Graph, expression: Any, sizes: dict[Any, Node]) -> Node | int | None:
    if expression.is_Integer:
        return int(expression)
    if expression in sizes or not (expression.is_Add or expression.is_Mul):
        return sizes.get(expression)
    terms = [_from_known(graph, each, sizes) for each in expression.args]
    if None in terms:
        return None
    step = operator.add if expression.is_Add else operator.mul
    return functools.reduce(lambda a, b: graph.call_function(step, (a, b)), terms)


def _returns_its_input(node: Node) -> bool:
    if name_of(node) == "dropout":
        return (
            bool(node.args) and kind_of(node) is not NodeKind.RANDOM and argument(node, 0, "input") is source_of(node)
        )
    is_same = kind_of(node) is NodeKind.CAST and is_tensor(node) and example_of(node) is example_of(source_of(node))
    return is_same and not sets_layout(node)


def _divides_a_fresh_sum_by_one(node: Node) -> bool:
    """Whether it is `(a + b) / 1`, with which a UNet's blocks end."""
    total, divisor = operands_of(node, "truediv")
    if not (is_number(divisor, 1) and is_tensor(node) and is_tensor(total) and name_of(total) == "add"):
        return False
    is_alike = value(node)._replace(strides=()) == value(total)._replace(strides=())
    return is_alike and value(node).order == value(total).order and bool(sole_user(total)) and not written_by(total)


def copy_first_entries(graph: Graph) -> None:
    """cat([nothing, k])   ->   k.clone()

    That is how a cache takes its first keys. They are transposed, and torch's `cat` copies those slowly.
    """
    for node in graph.nodes:
        parts = argument(node, 0, "tensors") if name_of(node) == "cat" and "out" not in node.kwargs else None
        if not (isinstance(parts, (list, tuple)) and len(parts) == 2 and all(map(is_tensor, (node, *parts)))):
            continue
        nothing, entries = parts
        is_nothing = value(nothing).shape == (0,) and not example_of(nothing).requires_grad
        if is_nothing and value(entries).dtype == value(node).dtype:
            node.target, node.args, node.kwargs = torch.clone, (entries,), {"memory_format": torch.contiguous_format}


def open_sites(graph: Graph) -> None:
    """Turns each call of the operator for a plain norm into a site, which also has a shorter way to a launch."""
    for node in graph.find_nodes(op="call_function", target=operators.run):
        (tensors, signature, text), y = node.args, sole_user(node)
        given, results = (part.split() for part in signature.split("->"))
        named, options = dict(zip(given, tensors, strict=True)), from_text(text)
        is_plain = results == ["y"] and {*given} <= {"x", "weight", "bias"} and not options.post_activation
        if not (is_plain and name_of(y) == "getitem" and is_tensor(y) and all(map(is_tensor, tensors))):
            continue
        if not value(y).has_kernels or not all(is_fixed(y, axis) for axis in options.axis or ()):
            continue
        x = named["x"]
        if _only_sets_the_norms_layout(x, options):
            named["x"], options = source_of(x), options._replace(y_order=value(x).order)
        with graph.inserting_before(node):
            node.replace_all_uses_with(NormCall(options, named, value(x).shape, place_of(node)).emit().node)
        graph.erase_node(node)
        if not x.users:
            graph.erase_node(x)


def _only_sets_the_norms_layout(x: Node, options: Options) -> bool:
    """As `contiguous` does before a LayerNorm. The kernels can lay y out themselves, if they move whole rows."""
    if not (sets_layout(x) and value(x).is_contiguous and sole_user(x) and is_tensor(source_of(x))):
        return False
    moves_rows = name_of(x) == "contiguous" and options.axis == (-1,) and value(source_of(x)).strides[-1] == 1
    if not (moves_rows or (is_cast(x) and value(x).dtype == value(source_of(x)).dtype)):
        return False
    written = written_memory(node for node in x.graph.nodes if x < node < next(iter(x.users)))
    return not written & (memory_of(x) | inputs_memory(x.graph))
