"""A graph that runs eagerly may save a norm's input, which the block or its caller then writes in place."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..._spec.operands import saved_for_backward
from ..._spec.options import from_text
from .._dispatch import operators
from .._dispatch.overwriting import OverwriteDetector
from . import calls
from .memory import inputs_memory, memory_of, outputs_memory, written_memory
from .values import is_tensor, value

_LARGE_OPERANDS = ("x", "gate")  # the small ones are copied by `protect_saved_inputs`, in driver.py


def keep_inputs_for_backward(graph: Graph) -> None:
    """What the block itself writes is copied. What only its caller can write is watched, as with plain `patch`.

    It runs last, since no rule knows the calls that it leaves.
    """
    exposed = inputs_memory(graph) | outputs_memory(graph)
    for node in list(graph.nodes):
        if node.target is operators.run:  # a gated norm, which is no site
            tensors, signature, text = node.args
            operands = dict(zip(signature.partition("->")[0].split(), tensors, strict=True))
        elif node.target in (calls.fused_norm, calls.norm_beside_residual):
            operands, text = dict(node.kwargs), node.args[0]
        else:
            continue
        if not any(map(_may_need_a_gradient, operands.values())):
            continue
        saved = saved_for_backward(from_text(text), operands).values()
        written = written_memory(each for each in graph.nodes if each > node)
        watched = []
        for name in [name for name in _LARGE_OPERANDS if name in saved]:
            if memory_of(operands[name]) & written:
                with graph.inserting_before(node):
                    operands[name] = graph.call_method("clone", (operands[name],))
            elif memory_of(operands[name]) & exposed:
                watched.append(name)
        _set_operands(node, operands, watched)


def _may_need_a_gradient(node: Node) -> bool:
    """A node that the pass has added has no example."""
    return value(node).requires_grad if is_tensor(node) else any(map(_may_need_a_gradient, node.all_input_nodes))


def _set_operands(node: Node, operands: dict[str, Node], watched: Sequence[str]) -> None:
    """Makes the node call with these operands, and through a detector of writes if any of them is watched."""
    if node.target is not operators.run:
        node.kwargs = dict(operands)
        node.target = _watching(node.target, watched) if watched else node.target  # type: ignore[arg-type]
    elif watched:
        node.target, node.args, node.kwargs = _watching(_by_operator, watched), node.args[1:], dict(operands)
    else:
        node.args = [*operands.values()], *node.args[1:]


def _by_operator(signature: str, options: str, **tensors: Tensor) -> Sequence[Tensor]:
    return operators.run([*tensors.values()], signature, options)  # type: ignore[no-any-return]


def _watching(call: Callable[..., Sequence[Tensor]], names: Sequence[str]) -> Callable[..., Sequence[Tensor]]:
    detector = OverwriteDetector()

    def watched_call(*settings: object, **tensors: Tensor) -> Sequence[Tensor]:
        if not torch.is_grad_enabled() or detector.is_idle():
            return call(*settings, **tensors)

        def call_with(*inputs: Tensor) -> Sequence[Tensor]:
            return call(*settings, **tensors | dict(zip(names, inputs, strict=True)))

        return detector.run(call_with, *[tensors[name] for name in names])

    return watched_call
