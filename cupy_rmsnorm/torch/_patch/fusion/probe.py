"""Running a rewrite's old nodes and its new ones on the same random tensors, of the real sizes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..._dispatch.internals import example_of, example_size
from ..agreement import agree
from .checks import inputs_of
from .rewrite import Refused, Rewrite
from .values import Value, is_tensor, remember, value

# By the item size of the narrowest tensor. Eager code rounds a 16-bit gradient at every step, and the kernels once.
_GRADIENT_ERRORS = {2: 0.03, 4: 1e-4, 8: 1e-9}


class Outcome(NamedTuple):
    relaid: list[Node]  # the outputs that need a copy to lie in memory as before
    saved: list[Node]  # the inputs and outputs that the new nodes keep for backward
    newly_saved: list[Node]  # those of them that the old nodes did not


class _Run(NamedTuple):
    outputs: list[Tensor]
    gradients: Sequence[Tensor]
    saved: list[Node]


def probe(rewrite: Rewrite, new: Sequence[Node], results: Sequence[Node]) -> Outcome:
    """Raises Refused unless both give the same values and gradients."""
    old = sorted(rewrite.old)
    random = torch.Generator(value(rewrite.outputs[0]).device).manual_seed(0)
    given = {node: _drawn(value(node), random) if is_tensor(node) else _size(node) for node in inputs_of([*old, *new])}
    incoming = [_drawn(value(each), random).detach() if value(each).requires_grad else None for each in rewrite.outputs]
    wanted = _run(old, dict(zip(rewrite.outputs, rewrite.outputs, strict=True)), given, incoming, is_new=False)
    found = _run(new, dict(zip(rewrite.outputs, results, strict=True)), given, incoming, is_new=True)

    relaid = []
    for output, ours, theirs in zip(rewrite.outputs, found.outputs, wanted.outputs, strict=True):
        if theirs.dtype != value(output).dtype or not agree(ours, theirs):
            raise Refused("the kernels give other values on a probe, or round them otherwise")
        if not _lie_alike(ours, theirs):
            if not theirs.is_contiguous():
                raise Refused("the kernels would lay the result out otherwise")
            relaid.append(output)
    narrowest = min(value(node).dtype.itemsize for node in (*given, *old) if is_tensor(node))
    for ours, theirs in zip(found.gradients, wanted.gradients, strict=True):
        if not _length(ours - theirs) <= _GRADIENT_ERRORS[narrowest] * _length(theirs):
            raise Refused("the kernels give other gradients on a probe")
    return Outcome(relaid, found.saved, [node for node in found.saved if node not in wanted.saved])


def _length(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float64))  # type: ignore[no-any-return]


def _lie_alike(a: Tensor, b: Tensor) -> bool:
    return all(size == 1 or p == q for size, p, q in zip(a.shape, a.stride(), b.stride(), strict=True))


def _run(
    nodes: Sequence[Node],
    ends: Mapping[Node, Node],
    given: Mapping[Node, Any],
    incoming: Sequence[Tensor | None],
    is_new: bool,
) -> _Run:
    """`ends` has the node that gives each of the rewrite's outputs, and `incoming` the gradient of each."""
    known, addresses = dict(given), set()

    def note_saved(tensor: Tensor) -> Tensor:
        addresses.add(tensor.untyped_storage().data_ptr())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note_saved, lambda tensor: tensor):
        for node in nodes:
            known[node] = _evaluated(node, known)
            if is_new:
                remember(node, known[node])
    outputs = {output: known[end] for output, end in ends.items()}
    tensors = {node: each for node, each in {**given, **outputs}.items() if isinstance(each, Tensor)}
    saved = [node for node, tensor in tensors.items() if tensor.untyped_storage().data_ptr() in addresses]

    leaves = [each for each in given.values() if isinstance(each, Tensor) and each.requires_grad]
    ys = [y for y, dy in zip(outputs.values(), incoming, strict=True) if dy is not None]
    dys = [dy for dy in incoming if dy is not None]
    gradients = torch.autograd.grad(ys, leaves, dys, materialize_grads=True) if ys else ()
    return _Run([y.detach() for y in outputs.values()], gradients, saved)


def _drawn(like: Value, random: torch.Generator) -> Tensor:
    if 0 in like.shape or like.device != random.device or not (like.dtype.is_floating_point or like.dtype.is_complex):
        raise Refused("an operand is empty, is on another device, or holds no floats")
    extent = 1 + sum((size - 1) * stride for size, stride in zip(like.shape, like.strides, strict=True))
    values = torch.randn(extent, generator=random, dtype=like.dtype, device=like.device)
    return values.as_strided(like.shape, like.strides).detach().requires_grad_(like.requires_grad)


def _size(node: Node) -> object:
    """What a node that gives a size, or a shape, gave in the call that was captured."""
    known = example_of(node)
    if known is None and node.op == "call_function":  # a sum or a product that `tidy` wrote
        return _evaluated(node, {each: _size(each) for each in node.all_input_nodes})
    if isinstance(known, torch.Size):
        return tuple(map(example_size, known))
    if not isinstance(known, (int, torch.SymInt)) or example_size(known) is None:
        raise Refused("an operand is no plain tensor, or its size depends on data")
    return example_size(known)


def _evaluated(node: Node, known: Mapping[Node, Any]) -> Any:
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), known.__getitem__)
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)
