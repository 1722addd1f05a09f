"""For a decoding step that is replayed: attention that copies no keys, and reads only those that it sees."""

from torch.fx import Graph, Node

from .._decode.attention import attend
from .operations import NodeKind, argument, kind_of, name_of, written_by
from .values import is_tensor, value
from .walking import source_of


def attend_in_place(graph: Graph) -> None:
    """sdpa(q, repeat_kv(k), repeat_kv(v), mask)   ->   attend(q, k, v, mask)

    Two attention kernels round differently, so no probe could compare them. The pattern is matched exactly instead.
    """
    for node in [node for node in graph.nodes if _is_for_one_token(node)]:
        query = argument(node, 0, "query")
        key, values = (argument(node, position, name) for position, name in ((1, "key"), (2, "value")))
        assert isinstance(key, Node) and isinstance(values, Node)
        repeats = [_repetition_of_heads(key, node), _repetition_of_heads(values, node)]
        if all(repeats) and value(repeats[0][-1]).shape[1] == value(repeats[1][-1]).shape[1]:
            key, values = repeats[0][-1], repeats[1][-1]
        with graph.inserting_before(node):
            given = query, key, values, argument(node, 3, "attn_mask"), argument(node, 6, "scale")
            node.replace_all_uses_with(graph.call_function(attend, given))  # type: ignore[arg-type]
        graph.erase_node(node)
        for each in dict.fromkeys([*repeats[0][:-1], *repeats[1][:-1]]):
            if not each.users:
                graph.erase_node(each)


def _is_for_one_token(node: Node) -> bool:
    """Whether it is attention with no dropout, in which every query of a row has the same mask."""
    if name_of(node) != "scaled_dot_product_attention" or kind_of(node) is not NodeKind.PLAIN:
        return False
    operands = [argument(node, position, name) for position, name in enumerate(("query", "key", "value", "attn_mask"))]
    if argument(node, 5, "is_causal") or not all(is_tensor(each) and len(value(each).shape) == 4 for each in operands):
        return False
    query, key, values, mask = map(value, operands)
    is_broadcast = query.shape[0] != key.shape[0] or query.shape[1] < key.shape[1] or key.shape[:2] != values.shape[:2]
    return mask.shape[1:] == (1, 1, key.shape[2]) and not is_broadcast


def _repetition_of_heads(node: Node, reader: Node) -> list[Node]:
    """For `x[:, :, None].expand(...).reshape(...)`, its nodes from the last back to x. For anything else, nothing."""
    trail = [node]
    for kind, name in ((NodeKind.RESHAPE, "reshape"), (NodeKind.PLAIN, "expand"), (NodeKind.RESHAPE, None)):
        last = trail[-1]
        if kind_of(last) is not kind or name not in (None, name_of(last)) or not is_tensor(source_of(last)):
            return []
        trail.append(source_of(last))
    repeated, expanded, with_axis, x = (value(each).shape for each in trail)
    if len(x) != 4 or len(expanded) != 5 or any(written_by(each) for each in node.graph.nodes if node < each < reader):
        return []
    (batch, heads, *rest), copies = x, expanded[2]
    wanted = (batch, heads * copies, *rest), (batch, heads, copies, *rest), (batch, heads, 1, *rest)
    return trail if (repeated, expanded, with_axis) == wanted else []
