"""Taking out the nodes that read a tensor and need nothing of its values. They would hide its sole reader."""

import functools
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from .nodes import CASTS, example, is_cast, name_of, value


def tidy(graph: Graph) -> None:
    sizes: dict[Any, Node] = {}  # by their expressions
    for node in list(graph.nodes):
        if isinstance(size := example(node), torch.SymInt):
            with graph.inserting_before(node):
                known = _from_known(graph, size.node.expr, sizes) if _asks_for_size(node) else None
            if known is None:
                sizes.setdefault(size.node.expr, node)
            else:
                _replace(node, known)
        elif _returns_its_input(node):
            _replace(node, node.args[0])
        elif name_of(node) == "type_as" and is_cast(node):
            node.target, node.args, node.kwargs = "to", (node.args[0], value(node).dtype), {}
    for node in reversed(graph.nodes):
        is_about_sizes = name_of(node) in ("add", "mul") and not isinstance(example(node), torch.Tensor)
        if (_asks_for_size(node) or name_of(node) == "getattr" or is_about_sizes) and not node.users:
            graph.erase_node(node)


def _replace(node: Node, other: Any) -> None:
    for user in list(node.users):
        user.args, user.kwargs = torch.fx.map_arg((user.args, user.kwargs), lambda n: other if n is node else n)
    node.graph.erase_node(node)


def _asks_for_size(node: Any) -> bool:
    name = name_of(node)
    return name in ("size", "sym_size.int") or (name == "getitem" and name_of(node.args[0]) == "size")


def _from_known(graph: Graph, expression: Any, sizes: dict[Any, Node]) -> Any:
    if expression.is_Integer:
        return int(expression)
    if expression in sizes or not (expression.is_Add or expression.is_Mul):
        return sizes.get(expression)
    terms = [_from_known(graph, each, sizes) for each in expression.args]
    step = operator.add if expression.is_Add else operator.mul
    return None if None in terms else functools.reduce(lambda a, b: graph.call_function(step, (a, b)), terms)


def _returns_its_input(node: Node) -> bool:
    name = name_of(node)
    if name == "dropout":
        arguments = dict(zip(("input", "p", "training"), node.args, strict=False)) | dict(node.kwargs)
        return bool(node.args and (arguments.get("training") is False or arguments.get("p") == 0))
    return name in (*CASTS, "contiguous") and bool(value(node)) and example(node) is example(node.args[0])  # type: ignore[arg-type]
