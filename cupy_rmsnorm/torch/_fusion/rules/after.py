"""What follows a norm, element by element."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch.fx import Node, Proxy

from ...._spec.options import Options
from ..operations import NodeKind, kind_of, name_of
from ..rewrite import Rewrite
from ..site import NormCall, Site, through_views
from ..values import is_fixed, is_tensor, place_of, value
from ..walking import (
    has_shape_of,
    is_cast,
    is_number,
    is_reshape,
    is_view_or_cast,
    operand_pairs,
    other_operand,
    sole_user,
    source_of,
    trail,
    trail_to,
    unwidened,
)
from .functions import emitted


class _Steps(NamedTuple):
    what: str
    nodes: list[Node]  # with the last one last
    tensors: dict[str, Node]  # the operands that they bring
    gains_views: Sequence[Node] = ()  # as in `(1 + gain)[:, None]`


def weight_after(site: Site) -> Iterator[Rewrite]:
    """norm(x) * weight + bias   ->   norm(x, weight, bias)

    Casts may come before the product, and last.
    """
    axes = site.call.options.axis or ()
    if not site.call.is_plain or len(site.call.tensors) > 1:
        return
    nodes, tensors, widenings = trail(site.y, is_cast), {}, []
    for name, operation in (("weight", "mul"), ("bias", "add")):
        user = sole_user(nodes[-1])
        operand = other_operand(user, operation, nodes[-1])
        if not (user and is_tensor(operand) and _is_parameter(operand, site.call.shape, axes)):
            break
        nodes.append(user)
        # A widened weight is read as it is, unless a product of two 16-bit tensors would then be rounded.
        tensors[name], its_widening = unwidened(operand) if value(nodes[-2]).dtype.itemsize > 2 else (operand, [])
        widenings += its_widening
    if not tensors:
        return
    (narrow, widening), casts = unwidened(site.x), trail(nodes[-1], is_cast)
    is_wide = all(value(each).dtype.itemsize > 2 for each in nodes)
    call = site.call.with_tensors(x=narrow, **tensors).giving(casts[-1])
    build = functools.partial(emitted, call.with_options(rounding="once" if is_wide else "before_weight"))
    old = [site.node, *widening, *widenings, *nodes, *casts]
    yield Rewrite("its weight", call.place, old, [casts[-1]], build)


def _is_parameter(operand: Node, shape: Sequence[int], axes: Sequence[int]) -> bool:
    """Whether it is a weight for rows along those axes: one for all, or one for each head, as in Cohere's q and k."""
    sizes = value(operand).shape
    if len(sizes) == len(axes):
        return tuple(axes) == tuple(range(-len(axes), 0)) and sizes == tuple(shape[-len(axes) :])
    is_for_each_head = tuple(axes) == (-1,) and len(sizes) == 2 < len(shape) and sizes == tuple(shape[-2:])
    return is_for_each_head and is_fixed(operand, 0)


def table_for_each_token(site: Site) -> Iterator[Rewrite]:
    """table + embedding.float()   ->   norm(embedding, bias=table, skips_norm=True)

    With a time step for each token, that sum is cut into the scales and shifts, and is larger than what is normalised.
    """
    total = site.call.tensors.get("gain")
    while total is not None and kind_of(total) in (NodeKind.RESHAPE, NodeKind.PART):
        total = source_of(total)
    for table, wide in operand_pairs(total, "add"):
        if not (is_tensor(total) and is_tensor(table) and is_tensor(wide) and has_shape_of(wide, total)):
            continue
        embedding, widening = unwidened(wide)
        is_large = math.prod(value(total).shape) > math.prod(site.call.shape)
        if widening and is_large and is_fixed(total, -1) and value(table).shape[-1:] == value(total).shape[-1:]:
            tensors, what = {"x": embedding, "bias": table}, "the sum that gives each token's modulation"
            call = NormCall(Options(skips_norm=True), tensors, value(total).shape, place_of(total)).giving(total)
            yield Rewrite(what, call.place, [*widening, total], [total], functools.partial(emitted, call)).noted(what)


def steps_after(site: Site) -> Iterator[Rewrite]:
    """norm(x) * (1 + scale) + shift   ->   norm(x, gain=scale, shift=shift)
    norm(x) + residual               ->   norm(x, shift=residual)
    silu(norm(x))                    ->   norm(x, post_activation="silu")

    Views and casts may come between the norm and the step, and casts after it.
    """
    if not site.call.is_plain:
        return
    views = trail(site.y, is_view_or_cast)
    if steps := _steps_after(views[-1]):
        yield from _with_casts(site, views, steps)


def casts_after(site: Site) -> Iterator[Rewrite]:
    """norm(x.float()).to(x.dtype)   ->   norm(x)"""
    if not site.call.is_plain:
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
    factors = trail_to(factor, is_reshape) if isinstance(factor, Node) else []
    gain = next((a for each in factors[:1] for a, b in operand_pairs(each, "add") if is_number(b, 1)), None)
    if product and is_tensor(gain) and has_shape_of(product, start):
        nodes += *factors, product
        tensors["gain"], start = gain, product
    total = sole_user(start)
    if total and is_tensor(shift := other_operand(total, "add", start)) and has_shape_of(total, start):
        nodes.append(total)
        tensors["shift"] = shift
    if not nodes:
        return None
    is_add = "gain" not in tensors and has_shape_of(tensors["shift"], start)
    return _Steps("an add after it" if is_add else "modulation", nodes, tensors, factors[1:])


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
    if "gain" in steps.tensors:
        call = call.with_tensors(gain=through_views(steps.tensors["gain"], steps.gains_views))
    if steps.nodes:
        activation = None if steps.tensors else "silu"
        call = call.with_options(stepwise=stepwise, post_activation=activation, memory_efficient=False)
    adds = steps.what == "an add after it" and value(end).requires_grad
    return [dataclasses.replace(call, adds=adds).emit(steps.what)[0]]
