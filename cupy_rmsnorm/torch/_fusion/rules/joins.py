"""Tensors that lie side by side: norms' results that are concatenated, and q, k and v that come packed."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch.fx import Node, Proxy

from .. import calls
from ..operations import argument, name_of
from ..rewrite import Rewrite
from ..site import Site, proxy, site_giving
from ..values import is_tensor, place_of, value
from ..walking import is_view, joined_axis, sole_user, source_of, trail_to

_IN_PLACE = "the concatenation"


class _Part(NamedTuple):
    site: Site
    views: list[Node]  # y, and those that lead from it to the concatenation


def joined_norms(join: Node) -> Iterator[Rewrite]:
    """cat([norm(a), norm(b)])   ->   y = empty(...); norm(a, out=y[:n]); norm(b, out=y[n:])"""
    axis = joined_axis(join)
    if axis is None or value(join).requires_grad or not value(join).is_contiguous:
        return
    given: Sequence[Node] = join.args[0]  # type: ignore[assignment]
    parts = [part for each in dict.fromkeys(given) if (part := _part(each, join))]
    if len(parts) != len(given):
        return
    totals = [total for part in parts for total in part.site.other_results]
    old = [join, *totals, *(node for site, views in parts for node in (site.node, *views))]
    build, findings = functools.partial(_joined, join, axis, parts), [p.site.call.finding(_IN_PLACE) for p in parts]
    yield Rewrite(_IN_PLACE, parts[0].site.call.place, old, [join, *totals], build, findings=findings)


def _part(node: Node, join: Node) -> _Part | None:
    if not (is_tensor(node) and sole_user(node) and value(node).dtype == value(join).dtype):
        return None
    views = trail_to(node, is_view)
    site = site_giving(views[0])
    if site is None or site.call.options.skips_norm or site.call.options.groups:
        return None
    return _Part(site, views) if len(views) == 1 or site.call.is_plain else None


def _joined(join: Node, axis: int, parts: Sequence[_Part]) -> list[Proxy]:
    norms = [(site.call.moved_behind(views) if views[1:] else site.call) for site, views in parts]
    norms = [each.writing(value(join).dtype) for each in norms]
    for number, (site, _) in enumerate(parts):
        if site.other_results:
            norms[number] = norms[number].with_options(total_order=value(site.other_results[0]).order)
    arguments = axis, [each.settings for each in norms], [each.tensors for each in norms]
    results = proxy(join.graph.call_function(calls.joined_norms, arguments))
    adding = [site for site, _ in parts if "residual" in site.call.tensors]
    return [results[0], *(results[number] for number, site in enumerate(adding, 1) if site.other_results)]


def packed_heads(permuted: Node) -> Iterator[Rewrite]:
    """q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind(0)   ->   q, k, v = (t.permute(0, 2, 1, 3) for t in qkv.unbind(2))

    Backward then stacks the three gradients in qkv's own order, and need not copy them a second time.
    """
    unbind = sole_user(permuted)
    if not (name_of(permuted) == "permute" and value(permuted).requires_grad and name_of(unbind) == "unbind"):
        return
    given = permuted.args[1] if len(permuted.args) == 2 else permuted.args[1:]
    is_known = isinstance(given, (list, tuple)) and given and all(isinstance(axis, int) and axis >= 0 for axis in given)
    if unbind and is_known and argument(unbind, 1, "dim", 0) == 0 and all(map(is_tensor, unbind.users)):
        items = list(unbind.users)
        build = functools.partial(_unbound_first, source_of(permuted), given, items)  # type: ignore[arg-type]
        yield Rewrite("packed q, k and v", place_of(permuted), [permuted, unbind, *items], items, build)


def _unbound_first(packed: Node, order: Sequence[int], items: Sequence[Node]) -> list[Proxy]:
    unbound_axis, *other_axes = order
    parts = proxy(packed).unbind(unbound_axis)
    # A part lacks that axis, so those after it have moved down by one.
    order_of_a_part = [axis - 1 if axis > unbound_axis else axis for axis in other_axes]
    return [parts[item.args[1]].permute(order_of_a_part) for item in items]
