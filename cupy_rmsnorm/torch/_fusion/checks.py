"""Reasons against a rewrite that a probe's values cannot show."""

from collections.abc import Collection, Sequence

import torch
from torch.fx import Node

from .internals import example_of
from .memory import inputs_memory, joint_memory, written_memory
from .operations import NodeKind, kind_of
from .rewrite import Rewrite, RewriteRefused
from .values import is_tensor, value


def between(first: Node, last: Node) -> list[Node]:
    """The nodes after `first` and before `last`."""
    nodes = []
    while (first := first.next) is not last:
        nodes.append(first)
    return nodes


def inputs_of(nodes: Sequence[Node]) -> list[Node]:
    """The other nodes that these read."""
    inside = set(nodes)
    return list(dict.fromkeys(each for node in nodes for each in node.all_input_nodes if each not in inside))


def check_order(rewrite: Rewrite, new: Sequence[Node], point: Node) -> None:
    """Refuses a rewrite if anything that matters happens between its old nodes.

    The new nodes all stand just before `point`, so they do at one moment what the old ones did at several.
    """
    inputs, old = inputs_of(new), sorted(rewrite.old)
    if any(not each < point or (each in rewrite.outputs and each in old) for each in inputs):
        raise RewriteRefused("the sum is read before the norm's other inputs are known")
    span = between(old[0], max(old[-1], point)) if old[0] < point else []
    others = [node for node in span if node not in old and node not in new]
    if any(kind_of(node) in (NodeKind.MODE, NodeKind.UNKNOWN) for node in others):
        raise RewriteRefused("a change of mode, or a call that may make one, comes in between")
    written, touched = written_memory(others), joint_memory([*inputs_of(old), *old])
    given = inputs_memory(point.graph)  # the caller may pass tensors that share memory
    if written & touched or (written & given and touched & given):
        raise RewriteRefused("a write in place comes in between")


def check_numbers(rewrite: Rewrite) -> None:
    """Refuses a rewrite whose old nodes use a number that changes between calls, other than in a reshape.

    The probe would see only one of that number's values.
    """
    for node in set(rewrite.old) - set(rewrite.understood):
        for each in node.all_input_nodes:
            is_symbolic = isinstance(example_of(each), (torch.SymInt, torch.SymFloat, torch.SymBool))
            is_computed = example_of(each) is None and kind_of(each) is NodeKind.ARITHMETIC and not is_tensor(each)
            if (is_symbolic or is_computed) and kind_of(node) is not NodeKind.RESHAPE:
                raise RewriteRefused("it uses a number that changes from call to call")


def check_range(rewrite: Rewrite) -> None:
    if {torch.float16, torch.bfloat16} <= {value(node).dtype for node in rewrite.old if is_tensor(node)}:
        raise RewriteRefused("bfloat16 values pass through float16's range, which no probe's values leave")


def check_later_writes(rewrite: Rewrite, new: Sequence[Node], saved: Collection[Node]) -> None:
    """Refuses a rewrite if a later node writes into a tensor in `saved`, which the new nodes keep for backward."""
    later = [node for node in new[-1].graph.nodes if node > new[-1]]
    if written_memory(later, ignored=rewrite.old) & joint_memory(saved):
        raise RewriteRefused("a tensor that its backward needs is written in place afterwards")
