"""The residual stream: the add before a norm, a block's last add, and the gradient that goes round a norm."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch.fx import Node, Proxy

from ...._spec.dtypes import dtype_name
from ...._spec.options import Options, Rounding
from .. import calls
from ..operations import NodeKind, kind_of, name_of
from ..rewrite import Rewrite
from ..site import NormCall, Site, proxy, site_at, site_normalising, through_views
from ..values import is_fixed, is_tensor, place_of, value
from ..walking import before_reshapes, has_shape_of, is_cast, operand_pairs, sole_user, source_of, trail, unwidened
from .functions import emitted

_GRADIENT = "the sum of the residual's gradient"
_LAST, _LAST_GATED = "the last residual add", "the last gated residual add"


class _ResidualAdd(NamedTuple):
    """total = residual + branch, or residual + gate * branch. The norm reads it through the reshapes."""

    total: Node
    reshapes: Sequence[Node]
    nodes: Sequence[Node]  # the add, the product if there is one, and a cast after them
    residual: Node
    branch: Node
    gate: Node | None = None


def residual_add(site: Site) -> Iterator[Rewrite]:
    """total = residual + x;        y = norm(total)   ->   y, total = norm(x, residual=residual)
    total = residual + gate * x; y = norm(total)   ->   y, total = norm(x, residual=residual, x_scale=gate)
    """
    if site.call.tensors.keys() & {"cos", "gate"} or site.call.adds:
        return
    total, reshapes = before_reshapes(site.x)
    add = source_of(total) if is_cast(total) and sole_user(source_of(total)) else total
    pairs = [(a, b) for a, b in operand_pairs(add, "add") if is_tensor(a) and is_tensor(b) and a is not b]
    if not pairs or not is_tensor(add) or not all(has_shape_of(term, add) for term in pairs[0]):
        return

    for residual, product in pairs if not reshapes else ():
        for branch, gate in operand_pairs(product, "mul") if sole_user(product) else ():
            if is_tensor(branch) and is_tensor(gate) and has_shape_of(branch, add):
                yield _rewrite(site, _ResidualAdd(total, reshapes, [product, add, total], residual, branch, gate))
    residual, branch = sorted(pairs[0])  # the stream is the earlier of the two
    yield _rewrite(site, _ResidualAdd(total, reshapes, [add, total], residual, branch))


def _rewrite(site: Site, found: _ResidualAdd) -> Rewrite:
    what = "the residual add" if found.gate is None else "the gated residual add"
    widenings = [*unwidened(found.residual)[1], *unwidened(found.branch)[1]]
    old = [*site.nodes, *widenings, *found.nodes, *found.reshapes]
    return Rewrite(what, site.call.place, old, [site.y, found.total], functools.partial(_added, site, found, what))


def _added(site: Site, found: _ResidualAdd, what: str) -> list[Proxy]:
    branch, residual = unwidened(found.branch)[0], unwidened(found.residual)[0]
    call = site.call.with_tensors(
        x=through_views(branch, found.reshapes), residual=through_views(residual, found.reshapes)
    )
    call = call.writing(value(site.y).dtype).with_options(residual_dtype=dtype_name(value(found.total).dtype))
    if found.gate is not None:
        rounds_product = value(found.nodes[0]).dtype.itemsize == 2
        call = call.with_tensors(x_scale=found.gate)
        call = call.with_options(stepwise=call.options.stepwise or rounds_product, memory_efficient=False)
    if not (found.reshapes or value(found.total).is_contiguous):
        orders = {"y_order": site.y, "total_order": found.total, "dx_order": branch}
        call = call.with_options(**{name: value(node).order for name, node in orders.items()})
    results = call.emit(what)
    y, total = results[0], results[1]
    return [y, total.reshape_as(proxy(branch)) if found.reshapes else total]


def last_add(add: Node) -> Iterator[Rewrite]:
    """stream + gate * x   ->   norm(x, weight=gate, shift=stream, skips_norm=True)
    stream + x          ->   summed(x, shift=stream), if their dtypes differ, which torch adds slowly

    No norm follows it in this block. It takes in the casts around it.
    """
    for wide_stream, term in operand_pairs(add, "add"):
        if not (is_tensor(wide_stream) and is_tensor(term) and has_shape_of(wide_stream, add)):
            continue
        stream, widening = unwidened(wide_stream)
        if not (_is_stream(stream) and has_shape_of(term, add) and is_fixed(stream, -1)):
            continue
        casts = trail(add, is_cast)
        old, end = [*widening, *casts], casts[-1]
        if gated := _gated_branch(term):
            branch, gate = gated
            x, branchs_widening = unwidened(branch)
            rounding: Rounding = "before_weight" if value(term).dtype.itemsize == 2 else "once"
            options, tensors = Options(skips_norm=True, rounding=rounding), {"x": x, "weight": gate, "shift": stream}
            call = NormCall(options, tensors, value(add).shape, place_of(add), adds=value(add).requires_grad)
            old, build = [*old, *branchs_widening, term], functools.partial(emitted, call.giving(end))
            yield Rewrite(_LAST_GATED, call.place, old, [end], build).noted(_LAST_GATED)
        elif len({value(each).dtype for each in (stream, term, add, end)}) > 1:
            x, branchs_widening = unwidened(term)
            summing = functools.partial(summed_like, end, x=x, shift=stream)
            yield Rewrite(_LAST, place_of(add), [*old, *branchs_widening], [end], summing).noted(_LAST)


def _is_stream(node: Node) -> bool:
    """Whether a norm reads it, or has summed it."""
    site = site_at(source_of(node)) if name_of(node) == "getitem" else None
    return bool(site and node in site.other_results) or any(
        site_normalising(each) for each in (node, *filter(is_cast, node.users))
    )


def _gated_branch(product: Node) -> tuple[Node, Node] | None:
    """If both factors have the product's shape, the gate is the one that was known first."""
    pairs = [(a, b) for a, b in operand_pairs(product, "mul") if is_tensor(a) and is_tensor(b) and a is not b]
    for branch, gate in sorted(pairs, reverse=True) if sole_user(product) else ():
        is_whole = value(gate).shape[-1:] == value(product).shape[-1:] and value(gate).dtype.is_floating_point
        if is_whole and has_shape_of(branch, product):
            return branch, gate
    return None


def summed_like(result: Node, **terms: Node) -> list[Proxy]:
    """`calls.summed`, in that node's dtype and layout."""
    options = Options(skips_norm=True, out_dtype=dtype_name(value(result).dtype), y_order=value(result).order)
    return [proxy(result.graph.call_function(calls.summed, (options.text,), dict(terms)))]


def residual_gradient(site: Site) -> Iterator[Rewrite]:
    """y = norm(x); ...; x + f(y)   ->   y, same = norm(x); ...; same + f(y)

    Autograd would add x's two gradients in a pass of its own. This way both reach the norm's backward.
    """
    x, call = site.x, site.call
    if call.tensors.keys() & {"residual", "gate"} or call.options.memory_efficient or not _norm_reads_x(call.options):
        return
    later = [user for user in x.users if user > site.y and only_adds(user, x)]
    if later and value(x).requires_grad and value(site.y).requires_grad:
        yield Rewrite(_GRADIENT, call.place, site.nodes, [site.y, x], functools.partial(_forked, site), rerouted=later)


def _norm_reads_x(options: Options) -> bool:
    return not (options.skips_norm or options.rotate_first)


def only_adds(user: Node, x: Node) -> bool:
    if kind_of(user) is NodeKind.OURS:
        return [name for name, each in user.kwargs.items() if each is x] in (["residual"], ["shift"])
    return bool(operand_pairs(user, "add") or (is_cast(user) and operand_pairs(sole_user(user), "add")))


def _forked(site: Site) -> list[Proxy]:
    results = dataclasses.replace(site.call, forks=True).emit(_GRADIENT)
    return [results[0], results[1]]
