"""The launch of kernels_cu/decode/cached_heads.cu for a call, if that kernel serves it."""

from collections.abc import Mapping

from .._spec.dtypes import ITEMSIZE
from .._spec.problem import Problem
from .._spec.strides import Spec
from .layout import Layout, Placement, RowCount
from .rotation import RotaryLayout
from .sizes import ceil_div
from .tile import GpuLimits
from .tiling.forward import forward_tile
from .tiling.workload import Workload, elements_per_vector
from .variant import Launch, Slot, Step, launch_of

# The queries' norm has the first six. Heads have the shape (batch, heads, 1, width), and caches more places than 1.
SLOTS = (
    *("x", "weight", "bias", "cos", "sin", "y"),
    *("new_keys", "key_weight", "key_bias", "key_cache", "new_values", "value_cache", "cache_place"),
)


def plan_cached_heads(queries: Problem, others: Mapping[str, Spec], gpu: GpuLimits) -> Launch | None:
    """`queries` is their norm and rotation as a call of its own. Every address must be aligned."""
    specs = {**dict(queries.operands), **others}
    if not _are_alike(specs):
        return None
    (batch, query_heads, _, width), (_, key_heads, places, _) = specs["x"].shape, specs["key_cache"].shape
    placements = {name: _placement(spec) for name, spec in specs.items() if name != "cache_place"}
    layout = Layout((batch, query_heads), (width,), groups=1, rows=batch, cols=width, placements=placements)
    elements, rotation = elements_per_vector(queries), RotaryLayout.of(queries, layout)
    access = {
        name: rotation.table_access(each, elements, is_aligned=True)
        if name in ("cos", "sin")
        else layout.access(each, elements)
        for name, each in placements.items()
    }
    if any(how != "aligned" for name, how in access.items() if name not in ("cos", "sin")):
        return None
    of_queries = {name: how for name, how in access.items() if name in queries}
    tile = forward_tile(Workload(queries, layout, RowCount(1), gpu, of_queries))
    if tile is None or tile.cluster > 1:
        return None

    slots = {name: Slot(SLOTS.index(name), each, access[name]) for name, each in placements.items()}
    place_step = specs["key_cache"].strides[2] * ITEMSIZE[specs["key_cache"].dtype]
    slots["cache_place"] = Slot(
        SLOTS.index("cache_place"), Placement("float64", (place_step, places), (0,))
    )  # any 8 bytes
    blocks = ceil_div(batch * query_heads, tile.rows) + 2 * ceil_div(batch * key_heads, tile.rows)
    step = Step("cached_heads", blocks, {"RowTile": tile}, slots, layout, walkers=1, spans=1)
    constants = {"kQueryHeads": query_heads, "kKeyHeads": key_heads}
    return launch_of(step, queries, gpu, len(SLOTS), "u32", constants, absent=[n for n in SLOTS[6:] if n not in slots])


def _are_alike(specs: Mapping[str, Spec]) -> bool:
    """Whether one variant of the norm serves queries and keys, and one way of storing serves both caches."""
    x, keys, cache = specs["x"], specs["new_keys"], specs["key_cache"]
    heads = [specs[name] for name in ("x", "y", "new_keys", "new_values", "key_cache", "value_cache")]
    if any(len(each.shape) != 4 or each.dtype != x.dtype or each.shape[::3] != x.shape[::3] for each in heads):
        return False
    for name in ("weight", "bias"):
        if specs.get(name) != specs.get(f"key_{name}") or (name in specs and len(specs[name].shape) != 1):
            return False
    has_one_token = x.shape[2] == 1 and keys.shape == specs["new_values"].shape == (*cache.shape[:2], 1, x.shape[3])
    tables_suit_all_heads = all(specs[name].shape[-3:-2] in ((), (1,)) for name in ("cos", "sin"))
    is_dense = cache == specs["value_cache"] and cache.strides[2] == x.shape[3]
    return has_one_token and tables_suit_all_heads and is_dense and min(cache.shape + x.shape) > 0


def _placement(spec: Spec) -> Placement:
    """By sample and by head."""
    steps = [0 if size == 1 else stride * ITEMSIZE[spec.dtype] for size, stride in zip(*spec[:2], strict=True)]
    by_sample, by_head, _, by_column = [0] * (4 - len(steps)) + steps
    return Placement(spec.dtype, (by_sample, by_head), (by_column,))
