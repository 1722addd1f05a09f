"""A rotation after a norm, before one, or with none next to it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch.fx import Node, Proxy

from ...._spec.options import Options
from ..log import Place
from ..operations import NodeKind, kind_of
from ..rewrite import Rewrite, RewriteRefused
from ..site import NormCall, Site, proxy, site_giving, site_normalising, through_views
from ..values import place_of, value
from ..walking import is_view, is_view_or_cast, joined_axis, sole_user, trail, trail_to, unwidened
from .rotary_guesses import Guess, Tables, guesses, padded
from .rotary_regions import Region, rotation_from

_WHAT = "rotation"


class _Source(NamedTuple):
    """A norm, and its y followed by the views and casts that lead to the rotation."""

    site: Site
    views: list[Node]


def rotation_after_norms(start: Node) -> Iterator[Rewrite]:
    """rotate(norm(x))                    ->   norm(x, cos, sin)
    rotate(cat([norm(a), norm(b)]))    ->   cat([norm(a, cos[:n], sin[:n]), norm(b, cos[n:], sin[n:])])
    """
    sources = _norms_before(start)
    if sources and (region := rotation_from(start)):
        norms = [node for site, views in sources for node in (*site.nodes, *unwidened(site.x)[1], *views)]
        build = functools.partial(_rotating_norms, sources)
        yield from _rewrites(region, sources[0].site.call.place, [*norms, start], region.end, build)


def rotation_before_norm(start: Node) -> Iterator[Rewrite]:
    """norm(rotate(x))   ->   norm(x, cos, sin, rotate_first=True)"""
    if not (region := rotation_from(start)) or region.end is start:
        return
    views = trail(region.end, lambda node: is_view(node) and _keeps_rows(node, region.end))
    site = site_normalising(views[-1]) if sole_user(views[-1]) else None
    if site and site.call.is_plain and site.call.options.axis == (-1,) and not site.call.options.centered:
        build = functools.partial(_norm_of_rotated, site, views)
        yield from _rewrites(region, site.call.place, [*views, *site.nodes], site.y, build)


def rotation_alone(start: Node) -> Iterator[Rewrite]:
    """rotate(x)   ->   norm(x, cos, sin, skips_norm=True)"""
    if (region := rotation_from(start)) and region.end is not start:
        for rewrite in _rewrites(region, place_of(region.end), [], region.end, _rotation):
            yield rewrite.noted("a rotation that follows no norm")


def _rewrites(
    region: Region, place: Place, others: Sequence[Node], output: Node, build: Callable[[Region, Guess], list[Proxy]]
) -> Iterator[Rewrite]:
    """A rewrite for each guess at the rotation. `others` are the old nodes outside the region."""
    try:
        builds: list[Callable[[], Any]] = [functools.partial(build, region, guess) for guess in guesses(region)]
    except RewriteRefused as reason:  # for the report, if it does pair columns up
        is_seen = len(region.products) > 1 and any(kind_of(node) is NodeKind.JOIN for node in region.nodes)
        builds = [functools.partial(_refuse, str(reason))] if is_seen else []
    for each in builds:
        cuts = region.skipped.cuts if region.skipped else ()
        yield Rewrite(_WHAT, place, [*others, *region.nodes], [output], each, understood=cuts)


def _refuse(reason: str) -> NoReturn:
    raise RewriteRefused(reason)


def _keeps_rows(view: Node, rotated: Node) -> bool:
    return value(view).shape[-1:] == value(rotated).shape[-1:] and value(view).strides[-1] == 1


def _norms_before(start: Node) -> list[_Source]:
    """The norm that gives `start`, or one for each part of a concatenation. It is empty if any part has none."""
    parts = [start] if joined_axis(start) in (None, -1) else list(start.args[0])  # type: ignore[arg-type]
    sources = [_norm_before(part) for part in parts if isinstance(part, Node) and (part is start or sole_user(part))]
    found = [source for source in sources if source]
    return found if len(found) == len(set(parts)) == len(parts) else []


def _norm_before(node: Node) -> _Source | None:
    views = trail_to(node, is_view_or_cast)
    site = site_giving(views[0])
    return _Source(site, views) if site and site.call.is_plain else None


def _rotation(region: Region, guess: Guess) -> list[Proxy]:
    start = value(region.start)
    call = NormCall(Options(skips_norm=True), {}, start.shape, place_of(region.end))
    return [_rotating_start(call, region, guess).giving(region.end).emit()[0]]


def _norm_of_rotated(site: Site, views: Sequence[Node], region: Region, guess: Guess) -> list[Proxy]:
    call = _rotating_start(site.call, region, guess).giving(region.end).writing(value(site.y).dtype)
    y = call.with_options(rotate_first=True).emit("the rotation before it")[0]
    return [proxy(through_views(y.node, views[1:]))]


def _rotating_start(call: NormCall, region: Region, guess: Guess) -> NormCall:
    """The call with the region's start for its x."""
    x, tables = proxy(region.start), guess.tables(region)
    if region.skipped:
        tables = padded(tables, region, guess, x.size(region.skipped.axis))
    if guess.regroups:
        x = x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)
    elif value(region.start).requires_grad:
        call = call.with_options(dx_order=value(region.start).order)
    return _rotating(call.with_tensors(x=x.node), region, guess, tables)


def _rotating_norms(sources: Sequence[_Source], region: Region, guess: Guess) -> list[Proxy]:
    """Where several norms are joined, each rotates its own part, and the parts are joined afterwards."""
    if guess.regroups:
        raise RewriteRefused("it moves the norm's columns")
    tables, axis = guess.tables(region), joined_axis(region.start) or 0
    norms = [site.call.moved_behind(views).giving(region.end) for site, views in sources]
    inputs = [proxy(call.tensors["x"]) for call in norms]
    if region.skipped:
        along = region.skipped.axis
        tables = padded(tables, region, guess, sum(x.size(along) for x in (inputs if along == axis else inputs[:1])))
    if sources[0].views[-1] is region.start:
        return [_rotating(norms[0], region, guess, tables).emit(_WHAT)[0]]
    parts, offset = [], 0
    has_rows = len(guess.rows) >= -axis - 1 and guess.rows[axis + 1] > 1
    for call, x in zip(norms, inputs, strict=True):
        length = x.size(axis)
        cos, sin = (table.narrow(axis, offset, length) if has_rows else table for table in tables)
        parts.append(_rotating(call, region, guess, (cos, sin)).emit(_WHAT)[0])
        offset += length
    return [torch.cat(parts, axis)]  # type: ignore[list-item]


def _rotating(call: NormCall, region: Region, guess: Guess, tables: Tables) -> NormCall:
    return call.with_tensors(cos=tables[0].node, sin=tables[1].node).with_options(
        stepwise=True,
        interleaved=guess.interleaved,
        rotary_dim=guess.cols,
        memory_efficient=False,
        skips_tokens=region.skipped is not None,
    )
