"""Rotations, in many spellings: nodes that are linear in one tensor, with two tables or a complex one.

The kinds of the nodes suggest which rotation it is, and the probe decides.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch.fx import Node, Proxy

from ....._spec.options import Options
from ..operations import NodeKind, argument, kind_of, name_of
from ..rewrite import Rewrite
from ..site import NormCall, Site, proxy, site_at
from ..values import is_fixed, is_tensor, place_of, value
from ..walking import has_shape_of, is_cast, is_view_or_cast, operand_pairs, sole_user, source_of, trail, unwidened

_LINEAR_KINDS = (NodeKind.CAST, NodeKind.RESHAPE, NodeKind.PERMUTE, NodeKind.PART, NodeKind.JOIN, NodeKind.ARITHMETIC)
_OTHER_LINEAR_NAMES = ("view_as_complex", "view_as_real", "empty_like", "setitem")
_PAIRING = ("stack", "view_as_complex", "setitem")  # seldom needed but to interleave
_TURNING = ("neg", "sub", "view_as_complex")  # a rotation has a minus sign somewhere
_MOST_NODES = 48


class _Region(NamedTuple):
    start: Node
    nodes: list[Node]  # after the start
    end: Node
    products: dict[Node, Node]  # each product with a table, and the table


class _Guess(NamedTuple):
    tables: Sequence[Node]  # the cosines and the sines, or a complex one
    cols: int
    interleaved: bool


class _Source(NamedTuple):
    """A norm, and its y followed by the views and casts that lead to the rotation."""

    site: Site
    views: list[Node]


def rotation_after_norms(start: Node) -> Iterator[Rewrite]:
    """rotate(norm(x))                    ->   norm(x, cos, sin)
    rotate(cat([norm(a), norm(b)]))    ->   cat([norm(a, cos[:n], sin[:n]), norm(b, cos[n:], sin[n:])])
    """
    sources = _norms_before(start)
    if not sources or not (region := _region_from(start)):
        return
    norms = [node for site, views in sources for node in (*site.nodes, *unwidened(site.x)[1], *views)]
    for guess in _guesses(region):
        build = functools.partial(_rotating_norms, region, guess, sources)
        yield Rewrite("rotation", sources[0].site.call.place, [*norms, start, *region.nodes], [region.end], build)


def rotation_alone(start: Node) -> Iterator[Rewrite]:
    """rotate(x)   ->   norm(x, cos, sin, skips_norm=True)"""
    if not (region := _region_from(start)):
        return
    place = place_of(region.end)
    for guess in _guesses(region):
        build = functools.partial(_rotation, region, guess)
        yield Rewrite("rotation", place, region.nodes, [region.end], build, note="a rotation that follows no norm")


def _region_from(start: Node) -> _Region | None:
    """The nodes from it to the first of its shape that all its uses pass through, if they could be a rotation."""
    inside, products = [start], dict[Node, Node]()
    while len(inside) < _MOST_NODES and (waiting := {user for each in inside for user in each.users} - {*inside}):
        still_read = [each for each in inside if not waiting.isdisjoint(each.users)]
        if len(still_read) == 1 and products and has_shape_of(still_read[0], start):
            casts = trail(still_read[0], is_cast)
            turns = any(name_of(each) in _TURNING for each in inside[1:])
            return _Region(start, inside[1:] + casts[1:], casts[-1], products) if turns else None
        node = min(waiting)
        tables = [each for each in node.all_input_nodes if each not in inside and is_tensor(each)]
        if not _is_linear(node, inside) or (tables and not operand_pairs(node, "mul")):
            return None
        inside.append(node)
        if tables:
            products[node] = tables[0]
    return None


def _is_linear(node: Node, inside: Sequence[Node]) -> bool:
    if name_of(node) in ("add", "sub") and is_tensor(node):
        return all(each in inside for each in node.args)  # a small constant would hide in the probe's rounding
    return kind_of(node) in _LINEAR_KINDS or name_of(node) in _OTHER_LINEAR_NAMES


def _guesses(region: _Region) -> Iterator[_Guess]:
    tables = list(dict.fromkeys(region.products.values()))
    first = value(tables[0])
    if len(tables) != (1 if first.dtype.is_complex else 2):
        return
    if not all(value(each).shape and is_fixed(each, -1) for each in (region.start, *tables)):
        return
    has_entry_per_column = len(region.products) == len(tables) == 2
    cols = first.shape[-1] if has_entry_per_column else 2 * first.shape[-1]
    is_likely = any(name_of(node) in _PAIRING for node in region.nodes)
    for interleaved in (is_likely, not is_likely):
        for order in itertools.permutations(tables):
            yield _Guess(order, cols, interleaved)


def _norms_before(start: Node) -> list[_Source]:
    """The norm that it comes from, or one for each part if it is a concatenation. Nothing unless all have one."""
    parts = [start] if _joined_axis(start) in (None, -1) else list(start.args[0])  # type: ignore[arg-type]
    sources = [_norm_before(part) for part in parts if isinstance(part, Node) and (part is start or sole_user(part))]
    found = [source for source in sources if source]
    return found if len(found) == len(set(parts)) == len(parts) else []


def _norm_before(node: Node) -> _Source | None:
    views = [node]
    while is_view_or_cast(views[0]) and sole_user(source_of(views[0])):
        views.insert(0, source_of(views[0]))
    site = site_at(source_of(views[0])) if name_of(views[0]) == "getitem" else None
    is_plain = site and site.y is views[0] and not site.call.folded and not site.call.options.skips_norm
    return _Source(site, views) if site and is_plain else None


def _joined_axis(node: Node) -> int | None:
    """From the end, if it is a concatenation."""
    axis = argument(node, 1, "dim", 0)
    if name_of(node) not in ("cat", "concat") or not node.args or not isinstance(axis, int):
        return None
    rank = len(value(node).shape)
    return axis % rank - rank


def _rotation(region: _Region, guess: _Guess) -> list[Proxy]:
    call = NormCall(Options(skips_norm=True), {"x": region.start}, value(region.start).shape, place_of(region.end))
    return [_rotating(call, region, guess, [proxy(table) for table in guess.tables]).emit()[0]]


def _rotating_norms(region: _Region, guess: _Guess, sources: Sequence[_Source]) -> list[Proxy]:
    """Where several norms are joined, each rotates its own part, and the parts are joined afterwards."""
    axis, parts, offset = _joined_axis(region.start) or 0, [], 0
    for site, views in sources:
        call, tables = site.call.moved_behind(views), [proxy(table) for table in guess.tables]
        if views[-1] is not region.start:
            length = proxy(call.tensors["x"]).size(axis)
            tables = [_part_of(table, axis, offset, length) for table in tables]
            offset += length
        parts.append(_rotating(call, region, guess, tables).emit("rotation")[0])
    return parts if len(parts) == 1 else [torch.cat(parts, axis)]  # type: ignore[list-item]


def _part_of(table: Proxy, axis: int, offset: object, length: object) -> Proxy:
    shape = value(table.node).shape
    return table.narrow(axis, offset, length) if len(shape) >= -axis and shape[axis] > 1 else table  # type: ignore[no-any-return]


def _rotating(call: NormCall, region: _Region, guess: _Guess, tables: Sequence[Proxy]) -> NormCall:
    """`tables` stand for the guess's."""
    if value(guess.tables[0]).dtype.is_complex:
        pairs = torch.view_as_real(tables[0].resolve_conj())  # type: ignore[arg-type]
        cos, sin = pairs[..., 0], pairs[..., 1]
    else:
        cos, sin = (_as_multiplied(region, *each) for each in zip(guess.tables, tables, strict=True))  # type: ignore[assignment]
    call = call.with_tensors(cos=cos.node, sin=sin.node).writing(value(region.end).dtype)  # type: ignore[attr-defined]
    return call.with_options(
        stepwise=True, interleaved=guess.interleaved, rotary_dim=guess.cols, memory_efficient=False
    )


def _as_multiplied(region: _Region, node: Node, table: Proxy) -> Proxy:
    """The kernels round a product to its operands' promoted dtype. If the model widens x, we widen the table."""
    product = value(next(iter(region.products))).dtype
    is_widened = torch.promote_types(value(node).dtype, value(region.start).dtype) != product
    return table.to(product) if is_widened else table  # type: ignore[no-any-return]
