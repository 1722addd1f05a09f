"""A float32 result that all of its readers cast to 16 bits, as matrix products do under autocast."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import torch
from torch.fx import Graph, Node, Proxy

from ..memory import joint_memory, outputs_memory, written_memory
from ..operations import narrows_its_operands
from ..rewrite import Rewrite
from ..site import Site, proxy, site_giving, through_views
from ..values import has_example, insert_method, is_tensor, value
from ..walking import is_cast, is_view, source_of, squared_by

_WHAT = "the cast to 16 bits"


def spell_out_autocast(graph: Graph) -> None:
    """linear(y, weight)   ->   linear(y.to(bfloat16), weight), where y is a norm's result or a square"""
    for node in list(graph.nodes):
        if not (is_tensor(node) and value(node).dtype == torch.float32 and (site_giving(node) or squared_by(node))):
            continue
        paths = _paths_from(node)
        if all(narrows_its_operands(path[-1]) or _narrows(path[-1]) for path in paths):
            for *_, operand, reader in paths:
                if narrows_its_operands(reader) and is_tensor(reader) and has_example(operand):
                    insert_method(operand, "to", value(reader).dtype, before=reader)


def _paths_from(node: Node) -> list[list[Node]]:
    """Each runs from the node, through any views, to a reader."""
    paths = []
    for user in node.users:
        is_passed_on = is_view(user) and source_of(user) is node
        paths += [[node, *rest] for rest in _paths_from(user)] if is_passed_on else [[node, user]]
    return paths


def _narrows(node: Node) -> bool:
    return is_cast(node) and value(node).dtype.itemsize == 2


def narrowed_result(site: Site) -> Iterator[Rewrite]:
    """y = norm(x); f(y.to(bfloat16)); g(y.to(bfloat16))   ->   y = norm(x, out_dtype=bfloat16); f(y); g(y)"""
    paths = _paths_from(site.y)
    casts, graph = [path[-1] for path in paths], site.node.graph
    if value(site.y).dtype != torch.float32 or not all(map(_narrows, casts)):
        return
    if len({value(each).dtype for each in casts}) != 1:
        return
    # Several copies become one, so none of them may be changed.
    if len(casts) == 1 or not joint_memory(casts) & (written_memory(graph.nodes) | outputs_memory(graph)):
        old = [site.node, *site.other_results, *(node for path in paths for node in path)]
        build = functools.partial(_narrowed, site, paths)
        yield Rewrite(_WHAT, site.call.place, old, [*casts, *site.other_results], build)


def _narrowed(site: Site, paths: Sequence[Sequence[Node]]) -> list[Proxy]:
    readers = len(paths) if value(site.y).requires_grad else 1
    call = site.call.giving(site.y).writing(value(paths[0][-1]).dtype)
    call = call.with_options(wide_dtype="float32", memory_efficient=False)
    results = dataclasses.replace(call, readers=readers).emit(_WHAT)
    # The results are y, then the total or the forked x if there is one, then y again for each further reader.
    has_second_result = call.forks or "residual" in call.tensors
    start_of_repeats = 2 if has_second_result else 1
    if readers == 1:
        ys = [results[0]] * len(paths)
    else:
        ys = [results[0], *(results[start_of_repeats + number] for number in range(readers - 1))]
    narrowed = [proxy(through_views(y.node, path[1:])) for y, path in zip(ys, paths, strict=True)]
    return [*narrowed, *(results[each.args[1]] for each in site.other_results)]
