"""Activations: an MLP's, and a gate that feeds a norm."""

import functools
from collections.abc import Iterator, Sequence

from torch.fx import Node, Proxy

from .. import calls
from ..operations import name_of, written_by
from ..rewrite import Rewrite
from ..site import Site, proxy, through_views
from ..values import is_fixed, is_tensor, place_of, value
from ..walking import (
    before_reshapes,
    has_shape_of,
    is_cast,
    operand_pairs,
    sole_user,
    source_of,
    squared_by,
    trail,
    trail_to,
    unwidened,
)

_GATE = "a gate before it"


def gated_activation(product: Node) -> Iterator[Rewrite]:
    """silu(a) * b   ->   activation("silu", a, b)"""
    for curve, curved, b in gates(product):
        a = source_of(curved)
        is_alike = len({(value(each).shape, value(each).dtype) for each in (product, a, b)}) == 1
        if is_alike and _has_fixed_width(product):
            build = functools.partial(_activation, curve, a, b)
            note = f"a gated activation, {curve.replace('exact', 'exact ')}"
            yield Rewrite(curve, place_of(product), [curved, product], [product], build).noted(note)


def squared_relu(square: Node) -> Iterator[Rewrite]:
    """relu(a) ** 2   ->   activation("srelu", a)

    Autocast squares in float32, and then the cast that follows goes too.
    """
    relu = squared_by(square)
    if not (relu and sole_user(relu) and curve_of(relu) == "relu" and _has_fixed_width(square)):
        return
    a, casts = source_of(relu), trail(square, is_cast)
    if value(casts[-1]).dtype == value(a).dtype:
        build, what = functools.partial(_activation, "srelu", a), "squared ReLU"
        yield Rewrite(what, place_of(square), [relu, *casts], [casts[-1]], build).noted(what)


def gate_before_norm(site: Site) -> Iterator[Rewrite]:
    """norm(x * silu(gate))   ->   norm(x, gate=gate, gate_first=True)"""
    options = site.call.options
    if site.call.tensors.keys() - {"x", "weight", "bias"} or options.skips_norm or options.post_activation:
        return
    unshaped, reshapes = before_reshapes(site.x)
    casts = trail_to(unshaped, is_cast)
    for curve, curved, other in gates(casts[0]) if sole_user(unshaped) else ():
        (gate, gates_widening), (x, widening) = unwidened(source_of(curved)), unwidened(other)
        if curve in ("silu", "sigmoid") and has_shape_of(x, unshaped) and has_shape_of(gate, unshaped):
            old = [*gates_widening, *widening, curved, *casts, *reshapes, *site.nodes]
            stepwise = any(value(each).dtype.itemsize == 2 for each in (curved, *casts))
            build = functools.partial(_gated_norm, site, curve, stepwise, reshapes, x, gate)
            yield Rewrite(_GATE, site.call.place, old, [site.y], build)


def gates(product: Node) -> Iterator[tuple[str, Node, Node]]:
    """Each way to read it as curve(a) * b: the curve's name, its node, and b."""
    for curved, b in operand_pairs(product, "mul"):
        if is_tensor(curved) and is_tensor(b) and curved is not b and sole_user(curved) and (name := curve_of(curved)):
            yield name, curved, b


def curve_of(node: Node) -> str | None:
    """The kernels' name for it, if they have it."""
    name = name_of(node)
    if name not in ("silu", "sigmoid", "relu", "gelu") or written_by(node) or not is_tensor(source_of(node)):
        return None
    return "exactgelu" if name == "gelu" and "tanh" not in node.kwargs.values() else name


def _has_fixed_width(node: Node) -> bool:
    """The width is compiled into the kernel, so it must not be a length."""
    return bool(value(node).shape) and is_fixed(node, -1)


def _activation(curve: str, *inputs: Node) -> list[Proxy]:
    return [proxy(inputs[0].graph.call_function(calls.activation, (curve, *inputs)))]


def _gated_norm(site: Site, curve: str, stepwise: bool, reshapes: Sequence[Node], x: Node, gate: Node) -> list[Proxy]:
    call = site.call.with_tensors(x=through_views(x, reshapes), gate=through_views(gate, reshapes)).giving(site.y)
    call = call.with_options(activation=curve, gate_first=True, stepwise=stepwise, memory_efficient=False)
    return [call.emit(_GATE)[0]]
