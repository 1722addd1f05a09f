"""For a replayed step with few rows: linear layers, with the norm before them and the activation or the add after."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch.fx import Node, Proxy

from ...._spec.curves import ActivationSettings
from ...._spec.projection import MOST_MATRICES, MOST_ROWS, NORMS_OPERANDS, Projection, named_operands
from .. import calls
from ..log import Finding, listed, short_name
from ..operations import NodeKind, argument, kind_of, name_of
from ..rewrite import Rewrite
from ..site import Site, proxy, site_giving
from ..values import is_fixed, is_tensor, place_of, value
from ..walking import operand_pairs, sole_user, source_of
from .activation import curve_of, gates


class _Fold(NamedTuple):
    """Linear layers that read one tensor, and what follows them."""

    layers: Sequence[Node]
    after: Sequence[Node] = ()  # the last gives the one output. Without any, each layer gives its own
    activation: ActivationSettings | None = None
    halves: Sequence[int] = ()  # of one packed matrix: the half that goes through the curve, then the other
    addend: Node | None = None


def linear_layers(first: Node) -> Iterator[Rewrite]:
    """y = norm(x); linear(y, q), linear(y, k), linear(y, v)    ->   project(x, [q, k, v], norm)
    y = norm(x); silu(linear(y, gate)) * linear(y, up)       ->   project(x, [gate, up], norm, glu)
    residual + linear(x, down)                               ->   project(x, [down], addend=residual)

    The norm is taken in even if something else reads y, as a LoRA does. Then y is one more result.
    """
    if not _is_layer(first):
        return
    y = source_of(first)
    layers = sorted(user for user in y.users if _is_layer(user) and source_of(user) is y)
    site = site_giving(y)
    for norm in (site, None) if site and _can_be_taken_in(site) else (None,):
        for fold in _folds(first, layers):
            yield _rewrite(norm, fold)


def _is_layer(node: Node) -> bool:
    if name_of(node) != "linear" or not node.users or not is_tensor(node) or value(node).requires_grad:
        return False
    x, matrix, bias = _operands_of(node)
    operands = [x, matrix] if bias is None else [x, matrix, bias]
    if not all(is_tensor(each) and value(each).dtype == value(node).dtype != torch.float64 for each in operands):
        return False
    if len(value(matrix).shape) != 2 or (bias is not None and value(bias).shape != value(matrix).shape[:1]):
        return False
    # Its sizes are compiled into the kernel.
    is_weight = is_fixed(matrix, 0) and is_fixed(matrix, 1) and not value(matrix).is_transposed
    return is_weight and x is source_of(node) and math.prod(value(x).shape[:-1]) <= MOST_ROWS


def _operands_of(layer: Node) -> tuple[Node, Node, Node | None]:
    return argument(layer, 0, "input"), argument(layer, 1, "weight"), argument(layer, 2, "bias")  # type: ignore[return-value]


def _can_be_taken_in(site: Site) -> bool:
    call, shape = site.call, value(site.y).shape
    is_along_rows = call.options.axis in ((-1,), (len(shape) - 1,)) and value(site.y).is_contiguous
    has_vectors = all(name == "x" or value(each).shape == shape[-1:] for name, each in call.tensors.items())
    is_alone = call.tensors.keys() <= {*NORMS_OPERANDS} and not (call.options.post_activation or site.other_results)
    return is_along_rows and has_vectors and is_alone and not (call.options.skips_norm or call.options.groups)


def _folds(first: Node, layers: Sequence[Node]) -> Iterator[_Fold]:
    """Those that have the first layer in them, from the one that takes in the most."""
    for product in _products_near(first):
        for curve, curved, other in gates(product):
            yield from _gated(first, layers, product, curve, curved, other)
    user = sole_user(first)
    if user and len(layers) == 1 and is_tensor(user) and _is_like(user, first):
        if curve_name := curve_of(user):
            yield _Fold([first], [user], ActivationSettings(curve_name, gated=False))
        for term, addend in operand_pairs(user, "add"):
            if term is first and addend is not first and is_tensor(addend) and _is_like(addend, first):
                yield _Fold([first], [user], addend=addend)
    if others := [each for each in layers if each is not first]:
        yield _Fold([first, *others[: MOST_MATRICES - 1]])
    yield _Fold([first])


def _is_like(node: Node, other: Node) -> bool:
    return (value(node).shape, value(node).dtype) == (value(other).shape, value(other).dtype)


def _products_near(layer: Node) -> list[Node]:
    """The products that its output reaches through nothing but parts of it and a curve."""
    products, reached = [], list(layer.users)
    while reached:
        node = reached.pop()
        if name_of(node) == "mul" and is_tensor(node):
            products.append(node)
        elif kind_of(node) is NodeKind.PART or curve_of(node):
            reached += node.users
    return sorted(set(products))


def _gated(first: Node, layers: Sequence[Node], product: Node, curve: str, curved: Node, b: Node) -> Iterator[_Fold]:
    a, activation = source_of(curved), ActivationSettings(curve, gated=True, stepwise=True)
    if not all(_is_like(each, product) and sole_user(each) for each in (a, curved, b)):
        return
    if a in layers and b in layers and first in (a, b):
        yield _Fold([a, b], [curved, product], activation)
        return
    parts = sorted({*_parts_up_to(first, a), *_parts_up_to(first, b)})
    is_halved = value(first).shape == (*value(a).shape[:-1], 2 * value(a).shape[-1])
    is_read_here_alone = all(user in (*parts, curved, product) for each in (first, *parts) for user in each.users)
    if a in parts and b in parts and is_halved and is_read_here_alone:
        for halves in ((0, 1), (1, 0)):
            yield _Fold([first], [*parts, curved, product], activation, halves)


def _parts_up_to(whole: Node, part: Node) -> list[Node]:
    """The nodes that cut the part out of the whole. It is empty if the part comes from elsewhere."""
    nodes = []
    while part is not whole and kind_of(part) is NodeKind.PART:
        nodes.append(part)
        part = source_of(part)
    return nodes if part is whole else []


def _rewrite(norm: Site | None, fold: _Fold) -> Rewrite:
    old, outputs = [*fold.layers, *fold.after], list(fold.after[-1:] or fold.layers)
    returns_y = norm is not None and any(user not in fold.layers for user in norm.y.users)
    if norm:
        old += norm.nodes
        outputs += [norm.y] if returns_y else []
    return Rewrite(
        "the linear layers",
        norm.call.place if norm else place_of(fold.layers[0]),
        old,
        outputs,
        functools.partial(_projected, norm, fold, returns_y),
        findings=_findings(norm, fold),
        matrices=[_operands_of(each)[1] for each in fold.layers],
    )


def _findings(norm: Site | None, fold: _Fold) -> list[Finding]:
    taken = [short_name(place_of(each).path) or "a linear layer" for each in fold.layers[0 if norm else 1 :]]
    if fold.activation:
        taken.append("the gated activation" if fold.activation.gated else "the activation")
    if fold.addend is not None:
        taken.append("the add after it")
    place = norm.call.place if norm else place_of(fold.layers[0])
    return [Finding(place, f"with {listed(taken)}, in decoding steps", is_fused=True)] if taken else []


def _projected(norm: Site | None, fold: _Fold, returns_y: bool) -> list[Proxy]:
    graph = fold.layers[0].graph
    _, matrices, biases = zip(*map(_operands_of, fold.layers), strict=True)
    if fold.halves:
        matrices, biases = (tuple(_half_of(each[0], half) for half in fold.halves) for each in (matrices, biases))
    given = norm.call.tensors if norm else {"x": source_of(fold.layers[0])}
    operands = named_operands(given["x"], given.get("weight"), given.get("bias"), matrices, biases)
    if fold.addend is not None:
        operands["addend"] = fold.addend
    options = norm and norm.call.options._replace(axis=(-1,), y_order=None, memory_efficient=False)
    settings = Projection(options, fold.activation, returns_normalised=returns_y)
    results = proxy(graph.call_function(calls.project, (settings.text, operands)))
    return [results[number] for number in range((1 if fold.after else len(fold.layers)) + returns_y)]


def _half_of(whole: Node | None, half: int) -> Node | None:
    return whole and proxy(whole).chunk(2)[half].node
