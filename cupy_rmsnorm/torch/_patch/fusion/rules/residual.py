"""The residual stream: the add before a norm, and the gradient that goes round one."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch.fx import Node, Proxy

from ....._spec.dtypes import dtype_name
from ..operations import NodeKind, kind_of
from ..rewrite import Rewrite
from ..site import Site, proxy, replayed
from ..values import is_tensor, value
from ..walking import has_shape_of, is_cast, is_reshape, operand_pairs, sole_user, source_of, unwidened

_GRADIENT = "the sum of the residual's gradient"


class _Sum(NamedTuple):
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
    if "cos" in site.call.tensors or site.call.adds:
        return
    reshapes: list[Node] = []
    total = site.x
    while is_reshape(total) and sole_user(total):
        reshapes.insert(0, total)
        total = source_of(total)
    add = source_of(total) if is_cast(total) and sole_user(source_of(total)) else total
    pairs = [(a, b) for a, b in operand_pairs(add, "add") if is_tensor(a) and is_tensor(b) and a is not b]
    if not pairs or not is_tensor(add) or not all(has_shape_of(term, add) for term in pairs[0]):
        return

    for residual, product in pairs if not reshapes else ():
        for branch, gate in operand_pairs(product, "mul") if sole_user(product) else ():
            if is_tensor(branch) and is_tensor(gate) and has_shape_of(branch, add):
                yield _rewrite(site, _Sum(total, reshapes, [product, add, total], residual, branch, gate))
    residual, branch = sorted(pairs[0])  # the stream is the earlier of the two
    yield _rewrite(site, _Sum(total, reshapes, [add, total], residual, branch))


def _rewrite(site: Site, found: _Sum) -> Rewrite:
    what = "the residual add" if found.gate is None else "the gated residual add"
    widenings = [*unwidened(found.residual)[1], *unwidened(found.branch)[1]]
    old = [*site.nodes, *widenings, *found.nodes, *found.reshapes]
    return Rewrite(what, site.call.place, old, [site.y, found.total], functools.partial(_added, site, found, what))


def _added(site: Site, found: _Sum, what: str) -> list[Proxy]:
    branch, residual = unwidened(found.branch)[0], unwidened(found.residual)[0]
    call = site.call.with_tensors(x=replayed(branch, found.reshapes), residual=replayed(residual, found.reshapes))
    call = call.writing(value(site.y).dtype).with_options(residual_dtype=dtype_name(value(found.total).dtype))
    if found.gate is not None:
        rounds_product = value(found.nodes[0]).dtype.itemsize == 2
        call = call.with_tensors(x_scale=found.gate)
        call = call.with_options(stepwise=call.options.stepwise or rounds_product, memory_efficient=False)
    results = call.emit(what)
    y, total = results[0], results[1]
    return [y, total.reshape_as(proxy(branch)) if found.reshapes else total]


def residual_gradient(site: Site) -> Iterator[Rewrite]:
    """y = norm(x); ...; x + f(y)   ->   y, same = norm(x); ...; same + f(y)

    Autograd would add x's two gradients in a pass of its own. This way both reach the norm's backward.
    """
    x, call = site.x, site.call
    if "residual" in call.tensors or call.options.memory_efficient or call.options.skips_norm:
        return
    later = [user for user in x.users if user > site.y and _only_adds(user, x)]
    if later and value(x).requires_grad and value(site.y).requires_grad:
        yield Rewrite(_GRADIENT, call.place, site.nodes, [site.y, x], functools.partial(_forked, site), rerouted=later)


def _only_adds(user: Node, x: Node) -> bool:
    if kind_of(user) is NodeKind.OURS:
        return [name for name, each in user.kwargs.items() if each is x] in (["residual"], ["shift"])
    return bool(operand_pairs(user, "add") or (is_cast(user) and operand_pairs(sole_user(user), "add")))


def _forked(site: Site) -> list[Proxy]:
    results = dataclasses.replace(site.call, forks=True).emit(_GRADIENT)
    return [results[0], results[1]]
