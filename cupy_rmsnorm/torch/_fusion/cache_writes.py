"""For a decoding step that is replayed: one launch for all that lies between the projections and attention."""

from torch.fx import Graph, Node

from . import calls
from .checks import between
from .log import Finding
from .operations import NodeKind, kind_of, name_of, written_by
from .site import Site, site_giving, sites_of
from .values import is_tensor, stand_in_for, value
from .walking import sole_user


def write_cache_with_heads(graph: Graph) -> list[Finding]:
    """q = norm(q, cos, sin); k = norm(k, cos, sin); keys.index_copy_(2, place, k); values.index_copy_(2, place, v)
    ->   q = cache_heads(q, k, v, cos, sin, keys, values, place)

    A probe cannot draw an index, and does not follow writes. The pattern is matched exactly instead.
    """
    findings = []
    writes = [node for node in graph.nodes if _writes_one_place(node)]
    for key_write, value_write in zip(writes[::2], writes[1::2], strict=False):
        key_cache, _, place, new_keys = key_write.args
        value_cache, _, values_place, new_values = value_write.args
        keys = site_giving(new_keys) if sole_user(new_keys) else None  # type: ignore[arg-type]
        if not keys or values_place is not place or value_cache is key_cache:
            continue
        queries = next((site for site in sites_of(graph) if _goes_with(site, keys, key_write, value_write)), None)
        if queries is None:
            continue
        cache = {"key_cache": key_cache, "value_cache": value_cache, "cache_place": place}
        with graph.inserting_after(value_write):
            arguments = queries.call.settings, queries.call.tensors, keys.call.tensors, new_values, cache
            y = graph.call_function(calls.cache_heads, arguments)  # type: ignore[arg-type]
        stand_in_for(y, queries.y)
        queries.y.replace_all_uses_with(y)
        for node in (value_write, key_write, keys.y, keys.node, queries.y, queries.node):
            graph.erase_node(node)
        findings.append(Finding(keys.call.place, "with the writes into the cache, in decoding steps", is_fused=True))
    return findings


def _writes_one_place(node: Node) -> bool:
    if name_of(node) != "index_copy_" or node.users or node.kwargs or len(node.args) != 4:
        return False
    cache, axis, place, new = node.args
    are_given = all(is_tensor(each) and each.op == "placeholder" for each in (cache, place))
    if not (are_given and is_tensor(new)):
        return False
    return bool(axis == 2) and value(place).shape == (1,) and not value(new).requires_grad


def _goes_with(queries: Site, keys: Site, key_write: Node, value_write: Node) -> bool:
    """Whether it is another norm like the keys', and both can wait until the values are written."""
    ours, theirs = queries.call.tensors, keys.call.tensors
    if queries.node is keys.node or queries.call.settings != keys.call.settings or ours.keys() != theirs.keys():
        return False
    if ours.keys() - {"weight", "bias"} != {"x", "cos", "sin"} or value(queries.y).requires_grad:
        return False
    if any(ours[name] is not theirs[name] for name in ("cos", "sin")):
        return False
    if not (queries.y < value_write and all(user > value_write for user in queries.y.users)):
        return False
    others = [node for node in between(min(queries.node, keys.node), value_write) if node is not key_write]
    reads_keys = any(user in others for user in key_write.all_input_nodes[0].users)
    return not (reads_keys or any(written_by(node) or kind_of(node) is NodeKind.MODE for node in others))
