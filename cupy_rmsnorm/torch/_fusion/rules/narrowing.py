"""A float32 tensor that its readers cast to 16 bits, as matrix products do under autocast."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, Proxy

from ...._spec.dtypes import dtype_name
from ...._spec.options import Options
from ..memory import joint_memory, outputs_memory, written_memory
from ..operations import argument, narrows_its_operands
from ..rewrite import Rewrite
from ..site import NormCall, Site, proxy, site_giving, through_views
from ..values import has_example, insert_method, is_fixed, is_tensor, place_of, value
from ..walking import is_cast, is_view, source_of, squared_by
from .residual import only_adds

_WHAT, _SHARED = "the cast to 16 bits", "one cast to 16 bits for several layers"


def spell_out_autocast(graph: Graph) -> None:
    """linear(y, weight)   ->   linear(y.to(bfloat16), weight)

    It does so where y is a norm's result or a square, or is the input of several layers.
    """
    for node in list(graph.nodes):
        if not (is_tensor(node) and value(node).dtype == torch.float32):
            continue
        paths = [path for path in _paths_from(node) if narrows_its_operands(path[-1]) and is_tensor(path[-1])]
        if not (site_giving(node) or squared_by(node)):
            inputs = [path for path in paths if argument(path[-1], 0, "input") is path[-2]]
            paths = inputs if len(inputs) > 1 and not is_view(node) else []
        for *_, operand, reader in paths:
            if has_example(operand):
                insert_method(operand, "to", value(reader).dtype, before=reader)


def _paths_from(node: Node) -> list[list[Node]]:
    """Each runs from the node, through any views, to a reader."""
    paths = []
    for user in node.users:
        is_passed_on = is_view(user) and source_of(user) is node
        paths += [[node, *rest] for rest in _paths_from(user)] if is_passed_on else [[node, user]]
    return paths


def _paths_to_casts(node: Node) -> list[list[Node]]:
    """Those that end in a cast of this float32 tensor to 16 bits, if one copy can serve them all."""
    paths = [path for path in _paths_from(node) if is_cast(path[-1]) and value(path[-1]).dtype.itemsize == 2]
    casts, graph = [path[-1] for path in paths], node.graph
    if value(node).dtype != torch.float32 or len({value(each).dtype for each in casts}) != 1:
        return []
    # Several copies become one, so none of them may be changed.
    is_changed = len(casts) > 1 and joint_memory(casts) & (written_memory(graph.nodes) | outputs_memory(graph))
    return [] if is_changed else paths


def narrowed_result(site: Site) -> Iterator[Rewrite]:
    """y = norm(x); f(y.to(bfloat16)); g(y.to(bfloat16))   ->   y = norm(x, out_dtype=bfloat16); f(y); g(y)
    y = norm(x); y + f(y.to(bfloat16))                  ->   y, copy = norm(x, copy_dtype=bfloat16); y + f(copy)
    """
    paths = _paths_to_casts(site.y)
    keeps_y = len(paths) < len(_paths_from(site.y))
    # The kernels of a GroupNorm write no copy, and an added stream's gradient would need a pass for the sum.
    if not paths or (keeps_y and (site.call.options.groups or site.call.adds or "cos" in site.call.tensors)):
        return
    kept = [site.y] if keeps_y else []
    old = [site.node, *site.other_results, *(node for path in paths for node in path)]
    outputs = [*(path[-1] for path in paths), *kept, *site.other_results]
    if not (keeps_y and _shares_views(paths)):
        yield Rewrite(_WHAT, site.call.place, old, outputs, functools.partial(_narrowed, site, paths, keeps_y))


def _shares_views(paths: Sequence[Sequence[Node]]) -> bool:
    """Whether anything but these paths reads a view that lies on them."""
    inside = {node for path in paths for node in path}
    return any(user not in inside for path in paths for view in path[1:-1] for user in view.users)


def _narrowed(site: Site, paths: Sequence[Sequence[Node]], keeps_y: bool) -> list[Proxy]:
    narrow, call = value(paths[0][-1]).dtype, site.call.giving(site.y).with_options(memory_efficient=False)
    if keeps_y:
        call = call.with_options(copy_dtype=dtype_name(narrow), copy_order=call.options.y_order)
    else:
        call = call.writing(narrow).with_options(wide_dtype="float32")
    results, narrowed = _emitted_for_readers(call, paths, _WHAT)
    return [*narrowed, *([results[0]] if keeps_y else []), *(results[each.args[1]] for each in site.other_results)]


def _emitted_for_readers(call: NormCall, paths: Sequence[Sequence[Node]], what: str) -> tuple[Any, list[Proxy]]:
    """The call's results, and what stands for the cast at the end of each path.

    The results are y, then the total or the forked x if there is one, then 16-bit forms of y for further readers.
    Without a copy, y itself is 16-bit and serves the first path. With one, y stays float32 and serves none.
    Where there is a gradient, each path gets a result of its own, so that backward receives their gradients apart
    and can add them in float32. Otherwise all paths share one.
    """
    has_copy, has_gradient = call.options.copy_dtype is not None, value(paths[0][0]).requires_grad
    readers = len(paths) + has_copy if has_gradient else 1
    results = dataclasses.replace(call, readers=readers).emit(what)
    start = 2 if call.forks or "residual" in call.tensors else 1
    places = [*([] if has_copy else [0]), *range(start, start + len(paths))]
    ys = [results[place] for place in places[: len(paths)]] if has_gradient else [results[places[0]]] * len(paths)
    return results, [proxy(through_views(y.node, path[1:])) for y, path in zip(ys, paths, strict=True)]


def shared_cast(x: Node) -> Iterator[Rewrite]:
    """x + f(x.to(bfloat16), x.to(bfloat16))   ->   y, same = norm(x, skips_norm=True); same + f(y, y)

    It is for a block whose input has been normalised already. One pass then casts it, and one adds up its gradients.
    """
    paths = _paths_to_casts(x) if value(x).shape and not is_view(x) and not site_giving(x) else []
    if len(paths) < 2 or not is_fixed(x, -1) or _shares_views(paths):
        return
    old, casts = [node for path in paths for node in path[1:]], [path[-1] for path in paths]
    later = [user for user in x.users if user > max(casts) and only_adds(user, x)] if value(x).requires_grad else []
    call = NormCall(Options(skips_norm=True), {"x": x}, value(x).shape, place_of(casts[0]), forks=bool(later))
    call = call.giving(x).writing(value(casts[0]).dtype)

    def build() -> list[Proxy]:
        results, narrowed = _emitted_for_readers(call, paths, _SHARED)
        return [*narrowed, results[1]] if later else narrowed

    yield Rewrite(_SHARED, call.place, old, [*casts, x] if later else casts, build, rerouted=later).noted(_SHARED)
