"""Which tensors of a graph may share memory, which are written in place, and which can be seen from outside it."""

from collections.abc import Collection, Hashable, Iterable

from torch import Tensor
from torch.fx import Graph, Node

from .internals import example_of
from .operations import NodeKind, kind_of, name_of, written_by

Memory = frozenset[Hashable]
# Whether these return their input or a copy depends on its strides, which an example only predicts.
_COPIES_BY_LAYOUT = {"reshape", "reshape_as", "flatten", "ravel", "contiguous", "rearrange", "repeat"}
_MEMORY = "cupy_rmsnorm_memory"


def memory_of(node: Node) -> Memory:
    """Tokens for the storages that its result may lie in. Two tensors can alias only if they share a token."""
    if _MEMORY not in node.meta:
        own = _storages(example_of(node)) or frozenset([node])
        sources = [each for each in node.all_input_nodes if _storages(example_of(each)) & own]
        if _may_return_its_input(node):
            sources += node.all_input_nodes[:1]
        node.meta[_MEMORY] = own.union(*map(memory_of, sources))
    return node.meta[_MEMORY]  # type: ignore[no-any-return]


def share_memory(node: Node, other: Node) -> None:
    """Notes that a new node lies in the memory of the one whose readers it takes over."""
    node.meta[_MEMORY] = memory_of(other)


def _storages(result: object) -> Memory:
    if isinstance(result, (tuple, list)):
        return frozenset().union(*map(_storages, result))
    is_strided = isinstance(result, Tensor) and not (result.is_sparse or result.is_nested)
    return frozenset([result.untyped_storage()]) if is_strided else frozenset()  # type: ignore[attr-defined]


def copies_by_layout(node: Node) -> bool:
    return name_of(node) in _COPIES_BY_LAYOUT or "memory_format" in node.kwargs


def _may_return_its_input(node: Node) -> bool:
    if example_of(node) is None:  # it is one of ours
        return kind_of(node) in (NodeKind.RESHAPE, NodeKind.PERMUTE, NodeKind.PART, NodeKind.PLAIN)
    return copies_by_layout(node) or kind_of(node) is NodeKind.RANDOM


def joint_memory(nodes: Iterable[Node]) -> Memory:
    return frozenset().union(*map(memory_of, nodes))


def written_memory(nodes: Iterable[Node], ignored: Collection[Node] = ()) -> Memory:
    """What these nodes may write into."""
    return joint_memory(target for node in nodes if node not in ignored for target in written_by(node))


def inputs_memory(graph: Graph) -> Memory:
    return joint_memory(node for node in graph.nodes if node.op in ("placeholder", "get_attr"))


def outputs_memory(graph: Graph) -> Memory:
    return joint_memory(each for node in graph.find_nodes(op="output") for each in node.all_input_nodes)
