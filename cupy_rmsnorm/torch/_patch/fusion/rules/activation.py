"""An MLP's activation."""

import functools
from collections.abc import Iterator

from torch.fx import Node, Proxy

from .. import calls
from ..operations import name_of, written_by
from ..rewrite import Rewrite
from ..site import proxy
from ..values import is_fixed, is_tensor, place_of, value
from ..walking import operand_pairs, sole_user, source_of


def gated_activation(product: Node) -> Iterator[Rewrite]:
    """silu(a) * b   ->   gated_activation("silu", a, b)"""
    for curved, b in operand_pairs(product, "mul"):
        if not (is_tensor(curved) and is_tensor(b) and curved is not b and sole_user(curved)):
            continue
        if not (curve := _curve_of(curved)) or not is_tensor(a := source_of(curved)):
            continue
        is_alike = len({(value(each).shape, value(each).dtype) for each in (product, a, b)}) == 1
        # The width is compiled into the kernel, so it must not be a length.
        if is_alike and value(product).shape and is_fixed(product, -1):
            build = functools.partial(_activation, curve, a, b)
            note = f"a gated activation, {curve}"
            yield Rewrite(curve, place_of(product), [curved, product], [product], build, note=note)


def _curve_of(node: Node) -> str | None:
    """The kernels' name for it, if they have it."""
    name = name_of(node)
    is_known = name in ("silu", "sigmoid", "relu") or (name == "gelu" and "tanh" in node.kwargs.values())
    return name if is_known and not written_by(node) else None


def _activation(curve: str, a: Node, b: Node) -> list[Proxy]:
    return [proxy(a.graph.call_function(calls.gated_activation, (curve, a, b)))]
