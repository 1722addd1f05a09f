"""Running a rewrite's old nodes and its new ones on the same random tensors, of the real sizes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from .._recognise.agreement import agree, agree_as_gradients, is_within
from .checks import inputs_of
from .internals import example_of, example_size
from .operations import name_of, widens_its_operands
from .rewrite import Rewrite, RewriteRefused, Rows
from .values import Value, is_tensor, remember, value

# Where the bits cannot be the same. `_linear` rounds each term of a sum, cuBLAS may round partial sums, and torch's
# GroupNorm rounds its statistics. A wrong guess is off by about 1.
_LOOSE_ERROR = 0.02
# The least and the largest size of a row's elements. Their squares, and their gradients, stay in range.
_SIZES, _SIZES_OF_FLOAT16 = (1e-9, 1e3), (1e-3, 30.0)


class Outcome(NamedTuple):
    relaid: list[Node]  # the outputs that need a copy to lie in memory as before
    saved: list[Node]  # the inputs and outputs that the new nodes keep for backward
    newly_saved: list[Node]  # those of them that the old nodes did not


class _ProbeResults(NamedTuple):
    outputs: list[Tensor]
    saved: list[Node]


def probe(rewrite: Rewrite, new: Sequence[Node], results: Sequence[Node]) -> Outcome:
    """Raises RewriteRefused unless both give the same values and gradients."""
    old = sorted(rewrite.old)
    random = torch.Generator(value(rewrite.outputs[0]).device).manual_seed(0)
    given = {node: _drawn(value(node), random) if is_tensor(node) else _size(node) for node in inputs_of([*old, *new])}
    if rewrite.rows:
        _resize_rows(given[rewrite.rows.node], rewrite.rows)  # type: ignore[arg-type]
    for matrix in set(rewrite.matrices):  # so that the products have the size of their inputs
        given[matrix].detach().mul_(value(matrix).shape[1] ** -0.5)  # type: ignore[attr-defined]
    wanted = _run(old, dict(zip(rewrite.outputs, rewrite.outputs, strict=True)), given, described=())
    found = _run(_with_sources(new, old), dict(zip(rewrite.outputs, results, strict=True)), given, described=new)

    relaid = []
    for output, ours, theirs in zip(rewrite.outputs, found.outputs, wanted.outputs, strict=True):
        is_loose = rewrite.matrices or (rewrite.rounds_less and theirs.itemsize == 2)
        agrees = is_within(ours, theirs.detach(), _LOOSE_ERROR) if is_loose else agree(ours, theirs.detach())
        if theirs.dtype != value(output).dtype or not agrees:
            raise RewriteRefused("the kernels give other values on a probe, or round them otherwise")
        if rewrite.keeps_layout and not _lie_alike(ours, theirs):
            if not theirs.is_contiguous():
                raise RewriteRefused("the kernels would lay the result out otherwise")
            relaid.append(output)

    narrowest = min(value(node).dtype.itemsize for node in (*given, *old) if is_tensor(node))
    leaves = [each for each in given.values() if isinstance(each, Tensor) and each.requires_grad]
    incoming = [_drawn(value(each), random).detach() if value(each).requires_grad else None for each in rewrite.outputs]
    for ours, theirs in zip(*(_gradients(run, leaves, incoming) for run in (found, wanted)), strict=True):
        if not agree_as_gradients(ours, theirs, narrowest):
            raise RewriteRefused("the kernels give other gradients on a probe")
    return Outcome(relaid, found.saved, [node for node in found.saved if node not in wanted.saved])


def _with_sources(new: Sequence[Node], old: Sequence[Node]) -> list[Node]:
    """The new nodes, after those of the old that they go on reading."""
    nodes = list(new)
    for node in reversed(old):
        if any(user in nodes for user in node.users):
            nodes.insert(0, node)
    return nodes


def _gradients(run: _ProbeResults, leaves: Sequence[Tensor], incoming: Sequence[Tensor | None]) -> Sequence[Tensor]:
    ys = [y for y, dy in zip(run.outputs, incoming, strict=True) if dy is not None]
    dys = [dy for dy in incoming if dy is not None]
    return torch.autograd.grad(ys, leaves, dys, materialize_grads=True) if ys else ()


def _lie_alike(a: Tensor, b: Tensor) -> bool:
    return all(size == 1 or p == q for size, p, q in zip(a.shape, a.stride(), b.stride(), strict=True))


def _run(
    nodes: Sequence[Node], ends: Mapping[Node, Node], given: Mapping[Node, Any], described: Sequence[Node]
) -> _ProbeResults:
    """Evaluates the nodes on the given inputs.

    `ends` has the node that gives each of the rewrite's outputs. The nodes in `described` have no example, so they
    get their shapes and dtypes from this run.
    """
    known, addresses = dict(given), set()

    def note_saved(tensor: Tensor) -> Tensor:
        addresses.add(tensor.untyped_storage().data_ptr())
        return tensor.detach()

    needs_gradient = any(value(output).requires_grad for output in ends)
    with (
        torch.set_grad_enabled(needs_gradient),
        torch.autograd.graph.saved_tensors_hooks(note_saved, lambda each: each),
    ):
        for node in nodes:
            known[node] = _evaluated(node, known)
            if node in described:
                remember(node, known[node])
    outputs = {output: known[end] for output, end in ends.items()}
    tensors = {node: each for node, each in {**given, **outputs}.items() if isinstance(each, Tensor)}
    saved = [node for node, tensor in tensors.items() if tensor.untyped_storage().data_ptr() in addresses]
    return _ProbeResults(list(outputs.values()), saved)


def _resize_rows(x: Tensor, rows: Rows) -> None:
    least, most = _SIZES_OF_FLOAT16 if x.dtype == torch.float16 else _SIZES
    sizes = torch.tensor([rows.small, 1, most, rows.small / 30], device=x.device).clamp(min=least)
    shape = [1 if axis in rows.axes else x.shape[axis] for axis in range(-x.ndim, 0)]
    x.detach().mul_(sizes[torch.arange(math.prod(shape), device=x.device) % len(sizes)].view(shape))


def _drawn(like: Value, random: torch.Generator) -> Tensor:
    if 0 in like.shape or like.device != random.device or not (like.dtype.is_floating_point or like.dtype.is_complex):
        raise RewriteRefused("an operand is empty, is on another device, or holds no floats")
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
        raise RewriteRefused("an operand is no plain tensor, or its size depends on data")
    return example_size(known)


def _evaluated(node: Node, known: Mapping[Node, Any]) -> Any:
    if widens_its_operands(node):  # a probe runs without autocast
        known = {each: known[each].float() if is_tensor(each) else known[each] for each in node.all_input_nodes}
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), known.__getitem__)
    if name_of(node) == "linear":
        return _linear(*args, **kwargs)  # type: ignore[arg-type]
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Of a few rows, without cuBLAS. Torch would keep a workspace of 32 MiB for the probe's thread, for good."""
    sums = torch.stack([(weight * row).sum(-1, dtype=torch.float32) for row in input.reshape(-1, input.shape[-1])])
    return (sums if bias is None else sums + bias).to(input.dtype).view(*input.shape[:-1], -1)
