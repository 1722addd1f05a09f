"""What follows a norm, element by element."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch.fx import Node, Proxy

from ..operations import name_of
from ..rewrite import Rewrite
from ..site import Site
from ..values import is_tensor, value
from ..walking import (
    has_shape_of,
    is_cast,
    is_view_or_cast,
    operand_pairs,
    other_operand,
    sole_user,
    trail,
    unwidened,
)


class _Steps(NamedTuple):
    what: str
    nodes: list[Node]  # with the last one last
    tensors: dict[str, Node]  # the operands that they bring


def steps_after(site: Site) -> Iterator[Rewrite]:
    """norm(x) * (1 + scale) + shift   ->   norm(x, gain=scale, shift=shift)
    norm(x) + residual               ->   norm(x, shift=residual)
    silu(norm(x))                    ->   norm(x, post_activation="silu")

    Views and casts may come between the norm and the step, and casts after it.
    """
    if site.call.folded or site.call.options.skips_norm:
        return
    views = trail(site.y, is_view_or_cast)
    if steps := _steps_after(views[-1]):
        yield from _with_casts(site, views, steps)


def casts_after(site: Site) -> Iterator[Rewrite]:
    """norm(x.float()).to(x.dtype)   ->   norm(x)"""
    if site.call.folded or site.call.options.skips_norm:
        return
    if _steps_after(trail(site.y, is_view_or_cast)[-1]):
        return  # the rule above has tried these casts with those steps
    casts, (narrow, _) = trail(site.y, is_cast), unwidened(site.x)
    if narrow is not site.x or any(value(each).dtype != value(site.y).dtype for each in casts):
        yield from _with_casts(site, casts, _Steps("casts", [], {}))


def _steps_after(start: Node) -> _Steps | None:
    return _silu(start) or _modulation(start)


def _silu(start: Node) -> _Steps | None:
    user = sole_user(start)
    return _Steps("SiLU", [user], {}) if user and name_of(user) == "silu" else None


def _modulation(start: Node) -> _Steps | None:
    nodes: list[Node] = []
    tensors: dict[str, Node] = {}
    product = sole_user(start)
    factor = other_operand(product, "mul", start)
    gain = next((a for a, b in operand_pairs(factor, "add") if type(b) in (int, float) and b == 1), None)
    if product and isinstance(factor, Node) and is_tensor(gain) and has_shape_of(product, start):
        nodes += factor, product
        tensors["gain"], start = gain, product
    total = sole_user(start)
    if total and is_tensor(shift := other_operand(total, "add", start)) and has_shape_of(total, start):
        nodes.append(total)
        tensors["shift"] = shift
    if not nodes:
        return None
    is_add = "gain" not in tensors and has_shape_of(tensors["shift"], start)
    return _Steps("an add after it" if is_add else "modulation", nodes, tensors)


def _with_casts(site: Site, views: Sequence[Node], steps: _Steps) -> Iterator[Rewrite]:
    narrow, widening = unwidened(site.x)
    casts = trail((steps.nodes or views)[-1], is_cast)

    def rewrite(casts: Sequence[Node], stepwise: bool) -> Rewrite:
        old = [*site.nodes, *widening, *views, *steps.nodes, *casts]
        build = functools.partial(_folded, site, views, steps, casts[-1], stepwise)
        return Rewrite(steps.what, site.call.place, old, [casts[-1]], build)

    # A norm that is kept in float32 until a last cast rounds once.
    is_wide = value(site.y).dtype.itemsize > value(narrow).dtype.itemsize
    yield rewrite(casts, stepwise=not (is_wide and len(casts) > 1))
    if len(casts) > 1:
        yield rewrite(casts[:1], stepwise=True)


def _folded(site: Site, views: Sequence[Node], steps: _Steps, end: Node, stepwise: bool) -> list[Proxy]:
    call = site.call.moved_behind(views).with_tensors(**steps.tensors).writing(value(end).dtype)
    if steps.nodes:
        activation = None if steps.tensors else "silu"
        call = call.with_options(stepwise=stepwise, post_activation=activation, memory_efficient=False)
    adds = steps.what == "an add after it" and value(end).requires_grad
    return [dataclasses.replace(call, adds=adds).emit(steps.what)[0]]
