"""One rewrite: the new nodes go in, both sets run on a probe, and only then the old ones go."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..._dispatch.internals import example_size
from ..agreement import agree, isolated
from ..report import Entry, Ledger
from .nodes import Value, example, has_effects, is_written, remember, value
from .site import Site

# Eager code rounds a 16-bit gradient at every step, and the kernels once.
_GRADIENT_ERRORS = {2: 0.03, 4: 1e-4, 8: 1e-9}


class Refused(Exception):
    """Says why the nodes stay as they are."""


def rewrite(old: Sequence[Node], outputs: Sequence[Node], build: Callable[[], Sequence[Any]]) -> None:
    """`build` adds nodes, and returns proxies that stand for `outputs`. Of the old nodes, those still read stay."""
    old, graph = sorted(set(old)), old[0].graph
    readers = [user for output in outputs for user in output.users if user not in old]
    point, new = min([old[-1].next, *readers]), []
    before = point.prev
    try:
        try:
            with graph.inserting_before(point):
                results = [each.node for each in build()]
        finally:
            new += _between(before, point)
        _check_order(old, new, outputs, point)
        relaid = isolated(_probe, old, new, outputs, results)
        if {torch.float16, torch.bfloat16} <= {value(node).dtype for node in old if value(node)}:
            raise Refused("bfloat16 values pass through float16's range, which no probe's values leave")
    except (Refused, IndexError, RuntimeError, TypeError, ValueError) as reason:
        for node in reversed(new):
            graph.erase_node(node)
        # The others are the operator's own refusals, or no memory for the probe.
        raise Refused(str(reason).partition("\n")[0]) from reason

    for output, result in zip(outputs, results, strict=True):
        if result in relaid:
            with graph.inserting_before(point):
                result = graph.call_method("contiguous", (result,))
        result.meta = dict(output.meta)
        output.replace_all_uses_with(result, lambda user: user not in old)
    for node in reversed(old):
        if not node.users:
            graph.erase_node(node)


def _between(first: Node, last: Node) -> list[Node]:
    nodes = []
    while (first := first.next) is not last:
        nodes.append(first)
    return nodes


def _check_order(old: list[Node], new: list[Node], outputs: Sequence[Node], point: Node) -> None:
    inputs = [each for node in new for each in node.all_input_nodes if each not in new]
    if any(not each < point or each in outputs for each in inputs):
        raise Refused("the sum is read before the norm's other inputs are known")
    span = _between(old[0], max(old[-1], point)) if old[0] < point else []
    if any(has_effects(node) for node in span if node not in old and node not in new):
        raise Refused("a write in place, or a change of mode, comes in between")
    # Backward may save other tensors than it did.
    if any(value(each).requires_grad for each in outputs) and any(
        is_written(each, old + new) for each in (*inputs, *outputs) if value(each)
    ):
        raise Refused("one of its tensors is written in place")


def _probe(old: list[Node], new: list[Node], outputs: Sequence[Node], results: Sequence[Node]) -> list[Node]:
    """The results that need a copy to lie in memory as before: later code may take a view that counts on it."""
    inputs = dict.fromkeys(each for node in old + new for each in node.all_input_nodes if each not in old + new)
    random = torch.Generator(value(outputs[0]).device).manual_seed(0)
    given = {node: _like(value(node), random) if value(node) else _size(node) for node in inputs}
    leaves = [each for each in given.values() if isinstance(each, Tensor) and each.requires_grad]
    incoming = [_like(value(each), random).detach() if value(each).requires_grad else None for each in outputs]

    def run(nodes: list[Node], ends: Sequence[Node]) -> tuple[list[Tensor], Sequence[Tensor]]:
        known = dict(given)
        for node in nodes:
            known[node] = _call(node, known)
            if node in new:
                remember(node, known[node])
        pairs = [(known[end], each) for end, each in zip(ends, incoming, strict=True) if each is not None]
        ys, dys = zip(*pairs, strict=True) if pairs else ((), ())
        gradients = torch.autograd.grad(ys, leaves, dys, materialize_grads=True) if pairs else ()
        return [known[end].detach() for end in ends], gradients

    (wanted, wanted_gradients), (found, found_gradients) = run(old, outputs), run(new, results)
    relaid = []
    for output, result, ours, theirs in zip(outputs, results, found, wanted, strict=True):
        if theirs.dtype != value(output).dtype or not agree(ours, theirs):
            raise Refused("the kernels give other values on a probe, or round them otherwise")
        if any(size > 1 and a != b for size, a, b in zip(ours.shape, ours.stride(), theirs.stride(), strict=True)):
            if not theirs.is_contiguous():
                raise Refused("the kernels would lay the result out otherwise")
            relaid.append(result)
    narrowest = min(value(node).dtype.itemsize for node in (*inputs, *old) if value(node))
    for ours, theirs in zip(found_gradients, wanted_gradients, strict=True):
        error, size = (torch.linalg.vector_norm(each, dtype=torch.float64) for each in (ours - theirs, theirs))
        if not error <= _GRADIENT_ERRORS[narrowest] * size:
            raise Refused("the kernels give other gradients on a probe")
    return relaid


def _like(like: Value, random: torch.Generator) -> Tensor:
    if 0 in like.shape or like.device != random.device or not (like.dtype.is_floating_point or like.dtype.is_complex):
        raise Refused("an operand is empty, is on another device, or holds no floats")
    extent = 1 + sum((size - 1) * stride for size, stride in zip(like.shape, like.strides, strict=True))
    values = torch.randn(extent, generator=random, dtype=like.dtype, device=like.device)
    return values.as_strided(like.shape, like.strides).detach().requires_grad_(like.requires_grad)


def _size(node: Node) -> Any:
    known = example(node)
    if known is None and node.op == "call_function":  # a sum or a product that `tidy` wrote
        return _call(node, {each: _size(each) for each in node.all_input_nodes})
    if isinstance(known, torch.Size):
        return tuple(map(example_size, known))
    if not isinstance(known, (int, torch.SymInt)) or example_size(known) is None:
        raise Refused("an operand is no plain tensor, or its size depends on data")
    return example_size(known)


def _call(node: Node, known: Mapping[Node, Any]) -> Any:
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), known.__getitem__)
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


class Findings:
    """Tries rewrites, and tells the report."""

    def __init__(self, ledger: Ledger, block: str) -> None:
        self.ledger, self.block = ledger, block

    def note(self, place: tuple[str, str], text: str, is_fused: bool) -> None:
        path, class_name = place
        self.ledger[Entry(".".join(filter(None, (self.block, path))), class_name or self.block, text)] = is_fused

    def first_of(self, place: tuple[str, str], what: str, attempts: Sequence[Callable[[], None]]) -> bool:
        """Whether one of the attempts held. If none does, the first's reason is noted."""
        reasons = []
        for attempt in attempts:
            try:
                attempt()
            except Refused as reason:
                reasons.append(str(reason))
            else:
                return True
        self.note(place, f"{what}: {reasons[0]}", is_fused=False)
        return False

    def conclude(self, site: Site) -> None:
        alone = "nothing next to it is a step that the kernels have and that alone reads it"
        self.note(site.place, f"with {', '.join(site.folded)}" if site.folded else alone, bool(site.folded))
