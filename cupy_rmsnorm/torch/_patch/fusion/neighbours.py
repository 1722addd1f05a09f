"""Finding what stands before and after a norm, and an MLP's gated activation."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.fx import Graph, Node

from ...._spec.dtypes import dtype_name
from . import calls
from .nodes import (
    RESHAPES,
    has_effects,
    is_cast,
    is_view,
    is_view_or_cast,
    name_of,
    operands,
    place_of,
    remember,
    sole_user,
    trail,
    unwidened,
    value,
)
from .rewrite import Findings, rewrite
from .site import Call, Site, proxy, replayed


def _fold(
    site: Site, what: str, old: Sequence[Node], outputs: Sequence[Node], make: Callable[[], Call], like: Any = None
) -> None:
    """`outputs` are y and perhaps a total, which gets the shape of `like`."""
    made: list[Any] = []

    def build() -> list[Any]:
        results = (call := make()).emit()
        y, *rest = (results[number] for number in range(len(outputs)))
        made.extend((call, y.node))
        return [y, *(total if like is None else total.reshape_as(proxy(like)) for total in rest)]

    rewrite([*site.nodes, *old], outputs, build)
    site.become(*made, what)  # type: ignore[call-arg]


def _other(node: Any, name: str, known: Any) -> Any:
    """The second operand of a product or a sum of `known`."""
    pair = operands(node, name)
    return next((b for a, b in (pair, pair[::-1]) if a is known and b is not known), None) if pair else None


def _steps_after(start: Node) -> tuple[list[Node], dict[str, Any]]:
    """The nodes of SiLU, or of a modulation or an add, with the last one last; and the operands that they bring."""
    user, nodes, tensors = sole_user(start), [], {}
    if name_of(user) == "silu":
        return [user], {}
    factor = _other(user, "mul", start)
    gain = next((a for a, b in _both_ways(operands(factor, "add")) if type(b) in (int, float) and b == 1), None)
    if value(gain) and value(user) and value(user).shape == value(start).shape:
        nodes, tensors, start, user = [factor, user], {"gain": gain}, user, sole_user(user)
    if value(shift := _other(user, "add", start)) and value(user).shape == value(start).shape:
        nodes, tensors = [*nodes, user], tensors | {"shift": shift}
    return nodes, tensors


def _both_ways(pair: Sequence[Any]) -> list[Any]:
    return [pair, pair[::-1]] if pair else []


def fold_after(site: Site, findings: Findings) -> None:
    if site.folded:
        return
    views, widening = trail(site.y, is_view_or_cast), unwidened(site.x)
    steps, tensors = _steps_after(views[-1])
    if not steps:
        views = trail(site.y, is_cast)
        if len(views) == len(widening) == 1:
            return
    endings, shift = trail((steps or views)[-1], is_cast), tensors.get("shift")
    is_add = list(tensors) == ["shift"] and value(shift).shape == value(endings[0]).shape
    what = "an add after it" if is_add else "modulation" if tensors else "SiLU" if steps else "casts"

    def attempt(casts: list[Node], stepwise: bool) -> None:
        def make() -> Call:
            call = site.call.moved_behind(views).changed(tensors, value(casts[-1]).dtype)
            if steps:
                activation = None if tensors else "silu"
                call = call.changed(stepwise=stepwise, post_activation=activation, memory_efficient=False)
            return dataclasses.replace(call, adds=is_add and value(casts[-1]).requires_grad)

        _fold(site, what, [*widening[1:], *views, *steps, *casts], casts[-1:], make)

    # A norm that is kept in float32 until a last cast rounds once. Otherwise that cast stays.
    is_wide = value(site.y).dtype.itemsize > value(widening[0]).dtype.itemsize
    attempts = [functools.partial(attempt, endings, not (is_wide and len(endings) > 1))]
    attempts += [functools.partial(attempt, endings[:1], True)] * (len(endings) > 1)
    findings.first_of(site.place, what, attempts)


def fold_before(site: Site, findings: Findings) -> None:
    if "cos" in site.call.tensors or site.call.adds:
        return
    views: list[Node] = []
    total = site.x
    while is_view(total, RESHAPES) and sole_user(total):
        views, total = [total, *views], total.args[0]  # type: ignore[assignment]
    add: Any = total.args[0] if is_cast(total) and sole_user(total.args[0]) else total  # type: ignore[arg-type]
    terms = operands(add, "add")
    if not terms or terms[0] is terms[1] or not all(value(t) and value(t).shape == value(add).shape for t in terms):
        return
    rounds_steps = site.call.options.stepwise and not site.call.tensors.keys().isdisjoint(("gain", "shift"))

    def attempt(residual: Node, branch: Node, product: Any = None, gate: Any = None) -> None:
        residuals, branches = unwidened(residual), unwidened(branch)

        def make() -> Call:
            x, other = (replayed(proxy(each[0]), views) for each in (branches, residuals))
            call = site.call.changed({"x": x, "residual": other}, value(site.y).dtype)
            if gate is not None:
                stepwise = rounds_steps or call.options.stepwise or value(product).dtype.itemsize == 2
                call = call.changed({"x_scale": gate}, stepwise=stepwise, memory_efficient=False)
            return call.changed(residual_dtype=dtype_name(value(total).dtype))

        old = [*residuals[1:], *branches[1:], *[product] * (gate is not None), add, total, *views]
        what = "the residual add" if gate is None else "the gated residual add"
        _fold(site, what, old, [site.y, total], make, branches[0] if views else None)

    def gated() -> Iterator[Callable[[], None]]:
        for residual, product in _both_ways(terms) if not views else ():
            for branch, gate in _both_ways(operands(product, "mul")) if sole_user(product) else ():
                if value(branch) and value(gate) and value(branch).shape == value(add).shape:
                    yield functools.partial(attempt, residual, branch, product, gate)

    findings.first_of(site.place, "the residual add", [*gated(), functools.partial(attempt, *sorted(terms))])


def fold_gradient(site: Site, findings: Findings) -> None:
    """Where x also goes round the norm, to be added later."""
    x, call = site.x, site.call
    if "residual" in call.tensors or call.options.memory_efficient or not value(x).requires_grad:
        return
    later = [user for user in x.users if user > site.y and _only_adds(user, x)]
    if not later or not value(site.y).requires_grad:
        return
    with x.graph.inserting_after(site.y):
        fork = x.graph.call_method("view_as", (x, x))
    remember(fork, value(x))
    for user in later:
        user.replace_input_with(x, fork)
    what, make = "the sum of the residual's gradient", functools.partial(dataclasses.replace, call, forks=True)
    if not findings.first_of(site.place, what, [lambda: _fold(site, what, [fork], [site.y, fork], make)]):
        fork.replace_all_uses_with(x)
        x.graph.erase_node(fork)


def _only_adds(user: Node, x: Node) -> bool:
    if user.target in (calls.fused_norm, calls.norm_beside_residual):
        return [name for name, each in user.kwargs.items() if each is x] in (["residual"], ["shift"])
    return bool(operands(user, "add")) or (is_cast(user) and bool(operands(sole_user(user), "add")))


def fold_activations(graph: Graph, findings: Findings) -> None:
    for product in list(graph.nodes):
        for curved, b in _both_ways(operands(product, "mul")):
            curve = name_of(curved)
            is_known = curve in ("silu", "sigmoid", "relu") or (curve == "gelu" and "tanh" in curved.kwargs.values())
            if not (is_known and sole_user(curved) and curved is not b and not has_effects(curved)):
                continue
            found = [value(each) for each in (product, *curved.args[:1], b)]
            if all(found) and len({(each.shape, each.dtype) for each in found}) == 1 and found[0].has_kernels:
                place, arguments = place_of(product), (curve, curved.args[0], b)
                build = functools.partial(_activation, graph, arguments)
                if findings.first_of(place, curve, [functools.partial(rewrite, [curved, product], [product], build)]):
                    findings.note(place, f"a gated activation, {curve}", is_fused=True)
                    break


def _activation(graph: Graph, arguments: tuple[Any, ...]) -> list[Any]:
    return [proxy(graph.call_function(calls.gated_activation, arguments))]
