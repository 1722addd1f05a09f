"""Finding a rotation, however it is spelt: nodes that are linear in one tensor, with two tables or a complex one.

Their kinds suggest which rotation it is, and the probe decides.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from ...._spec.options import Options
from .nodes import (
    CASTS,
    VIEWS,
    is_cast,
    is_fixed,
    is_view_or_cast,
    name_of,
    operands,
    place_of,
    sole_user,
    trail,
    value,
)
from .rewrite import Findings, rewrite
from .site import Call, Site, proxy

_PAIRING = ("stack", "view_as_complex", "setitem")  # seldom needed but to interleave
_MOVES = ("getitem", "chunk", "split", "unbind", "narrow", "cat", "concat", "empty_like", "view_as_real", "contiguous")
_LINEAR = (*CASTS, *VIEWS, *_PAIRING, *_MOVES, "mul", "neg", "add", "sub")
_MOST_NODES = 48


class _Region(NamedTuple):
    start: Node
    nodes: list[Node]  # after the start
    end: Node
    uses: list[tuple[Node, Node]]  # each product with a table, and the table


class _Guess(NamedTuple):
    tables: Sequence[Node]  # the cosines and sines, or a complex one
    cols: int
    interleaved: bool


def _region_from(start: Node) -> _Region | None:
    """The nodes from it to the first of its shape that all its uses pass through."""
    inside: list[Node] = [start]
    uses: list[tuple[Node, Node]] = []
    while len(inside) < _MOST_NODES and (waiting := {user for each in inside for user in each.users} - {*inside}):
        read = [each for each in inside if not waiting.isdisjoint(each.users)]
        if len(read) == 1 and uses and value(read[0]) and value(read[0]).shape == value(start).shape:
            casts = trail(read[0], is_cast)
            turns = any(name_of(each) in ("neg", "sub", "view_as_complex") for each in inside[1:])
            return _Region(start, inside[1:] + casts[1:], casts[-1], uses) if turns else None
        node = min(waiting)
        tables = [each for each in node.all_input_nodes if each not in inside and value(each)]
        if name_of(node) not in _LINEAR or (tables and not operands(node, "mul")):
            return None
        # A small constant would hide in the probe's rounding.
        if name_of(node) in ("add", "sub") and value(node) and not all(each in inside for each in node.args):
            return None
        inside.append(node)
        uses += [(node, table) for table in tables]
    return None


def _guesses(region: _Region) -> list[_Guess]:
    tables = list(dict.fromkeys(table for _, table in region.uses))
    found = [value(table) for table in tables]
    if len(tables) != (1 if found[0].dtype.is_complex else 2) or not all(each.shape for each in found):
        return []
    if not all(is_fixed(each, -1) for each in (region.start, *tables)):
        return []
    cols = found[0].shape[-1] * (1 if len(region.uses) == len(tables) == 2 else 2)
    is_likely = any(name_of(node) in _PAIRING for node in region.nodes)
    orders = list(itertools.permutations(tables))
    return [_Guess(order, cols, interleaved) for interleaved in (is_likely, not is_likely) for order in orders]


def _source(node: Any, sites: Sequence[Site]) -> tuple[Site, list[Node]] | None:
    """The norm that only views and casts lie between, and those."""
    for site in sites:
        if not site.folded and node in (views := trail(site.y, is_view_or_cast)):
            return site, views[: views.index(node) + 1]
    return None


def _joined_axis(node: Node) -> int | None:
    """From the end, if it is a concatenation."""
    if name_of(node) not in ("cat", "concat") or not node.args:
        return None
    axis: Any = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", 0)
    return int(axis % len(value(node).shape) - len(value(node).shape))


def fold_rotations(graph: Graph, sites: Sequence[Site], findings: Findings, alone: bool) -> None:
    """`alone` also takes those that follow no norm."""
    for start in list(graph.nodes):
        if not (start.users and value(start) and value(start).has_kernels and value(start).dtype.is_floating_point):
            continue
        if not (region := _region_from(start)) or not (guesses := _guesses(region)):
            continue
        axis = _joined_axis(start)
        parts: Any = [start] if axis in (None, -1) else start.args[0]
        sources: Any = [_source(part, sites) if part is start or sole_user(part) else None for part in parts]
        if all(sources) and len(set(parts)) == len(parts):
            attempts = [functools.partial(_after_norms, region, guess, sources, axis) for guess in guesses]
            if findings.first_of(sources[0][0].place, "rotation", attempts):
                continue
        attempts, place = [functools.partial(_alone, region, guess) for guess in guesses], place_of(region.end)
        if alone and findings.first_of(place, "rotation", attempts):
            findings.note(place, "a rotation that follows no norm", is_fused=True)


def _rotating(call: Call, region: _Region, guess: _Guess, narrow: Any = None) -> Call:
    """`narrow` is the axis, start and length of the tables' part for this call."""
    tables, product = [], value(region.uses[0][0]).dtype
    for node in guess.tables:
        table, found = proxy(node), value(node)
        if narrow and len(found.shape) >= -narrow[0] and found.shape[narrow[0]] > 1:
            table = table.narrow(*narrow)
        if found.dtype.is_complex:
            tables += [(parts := torch.view_as_real(table.resolve_conj()))[..., 0], parts[..., 1]]
        else:
            is_widened = torch.promote_types(found.dtype, value(region.start).dtype) != product
            tables.append(table.to(product) if is_widened else table)
    options: Any = {"interleaved": guess.interleaved, "rotary_dim": guess.cols, "memory_efficient": False}
    return call.changed(zip(("cos", "sin"), tables, strict=True), value(region.end).dtype, stepwise=True, **options)


def _alone(region: _Region, guess: _Guess) -> None:
    call = Call(Options(skips_norm=True), {"x": region.start}, value(region.start))
    rewrite(region.nodes, [region.end], lambda: [_rotating(call, region, guess).emit()[0]])


def _after_norms(region: _Region, guess: _Guess, sources: Sequence[tuple[Site, list[Node]]], axis: Any) -> None:
    """Several norms are joined along `axis`. Each then rotates its own part, and the parts are joined."""
    made = []

    def build() -> list[Any]:
        lengths: list[Any] = []
        for site, views in sources:
            call, narrow = site.call.moved_behind(views), None
            if views[-1] is not region.start:
                narrow = axis, sum(lengths), call.tensors["x"].size(axis)
                lengths.append(narrow[2])
            made.append((call := _rotating(call, region, guess, narrow), call.emit()[0]))
        return [made[0][1] if len(made) == 1 else torch.cat([y for _, y in made], axis)]

    old = [node for site, views in sources for node in (*site.nodes, *site.widening, *views)]
    rewrite([*old, region.start, *region.nodes], [region.end], build)
    for (site, _), (call, y) in zip(sources, made, strict=True):
        site.become(call, y.node, "rotation")
