"""A new token's heads on their way to attention: two norms with their rotations, and two writes into a cache."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from ..._plan.cached_heads import SLOTS, plan_cached_heads
from ..._plan.layout import ALIGNMENT
from ..._runtime import devices
from ..._runtime.plans import Launcher
from ..._runtime.projection import launcher_of
from ..._spec.options import from_text
from ..._spec.strides import Spec
from . import internals
from .dense import LOW_ADDRESS
from .norm import NormSettings
from .request import Request, spec
from .route import normalize

Tensors = Mapping[str, Tensor]
_OF_KEYS = {"x": "new_keys", "weight": "key_weight", "bias": "key_bias"}


class _Prepared(NamedTuple):
    launcher: Launcher | None  # None where the kernel does not take the call
    y: Spec


_prepared = devices.Cache()


def cache_heads(norm: NormSettings, queries: Tensors, keys: Tensors, values: Tensor, cache: Tensors) -> Tensor:
    """Returns the queries' y. `queries` and `keys` are the operands of two norms that have the same tables.

    The keys' y and the values go into `cache`, which has "key_cache", "value_cache" and the index "cache_place" on
    axis 2. Nothing here has a gradient.
    """
    others = {own: keys[name] for name, own in _OF_KEYS.items() if name in keys} | {"new_values": values, **cache}
    if not internals.is_watched() and (y := _launched(norm, queries, others)) is not None:
        return y
    y, new_keys = normalize(norm, **queries)[0], normalize(norm, **keys)[0]
    cache["key_cache"].index_copy_(2, cache["cache_place"], new_keys)
    cache["value_cache"].index_copy_(2, cache["cache_place"], values)
    return y


def _launched(norm: NormSettings, queries: Tensors, others: Tensors) -> Tensor | None:
    """None if the kernel does not take the call. Nothing has been launched then."""
    tensors = {**queries, **others}
    if not all(map(internals.is_plain, tensors.values())):
        return None
    addresses = {name: tensor.data_ptr() for name, tensor in tensors.items()}
    if any(
        address < LOW_ADDRESS or (address % ALIGNMENT and name != "cache_place") for name, address in addresses.items()
    ):
        return None
    key = norm, *tensors, *[(each.shape, each.stride(), each.dtype, each.device) for each in tensors.values()]
    launcher, like = _prepared.get(key) or _prepared.keep(key, _prepare(norm, queries, others))
    if launcher is None:
        return None
    x = queries["x"]
    y = x.new_empty_strided(like.shape, like.strides)
    launcher([*addresses.values(), y.data_ptr()], internals.stream_function(x.device)())
    return y


def _prepare(norm: NormSettings, queries: Tensors, others: Tensors) -> _Prepared:
    problem, x = Request(from_text(norm.options), queries, ("y",)).problem(), queries["x"]
    device, specs = devices.device(x.get_device()), {name: spec(tensor) for name, tensor in others.items()}
    is_served = all(each.device == x.device for each in others.values()) and specs["cache_place"][::2] == (
        (1,),
        "int64",
    )
    launch = plan_cached_heads(problem, specs, device.limits) if is_served and problem.axes == (3,) else None
    return _Prepared(launch and launcher_of(launch, device, [*queries, *others, "y"], SLOTS), problem["y"])
