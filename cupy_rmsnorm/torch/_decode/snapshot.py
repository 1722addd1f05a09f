"""All that a recorded step takes for granted, and a test of it that is quick enough to make for every token."""

import dataclasses
import gc
import itertools
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module

from .._dispatch.internals import PLAIN_TYPES, guard_for
from . import internals
from .contents import Contents
from .reasons import NotReplayed
from .step import Namespace

if TYPE_CHECKING:
    from .room import Room

_CONTAINERS = (dict, list, tuple, set)
_MOST_HOST_ELEMENTS = 64
# What `patch` has put on the modules changes with each call, and no result depends on that.
_BOOKKEEPING = tuple(f"cupy_rmsnorm.torch.{name}" for name in ("_patch", "_capture", "_fusion", "_recognise"))


class Snapshot:
    """The model's modules, configs, classes and weights' addresses, the globals of its code, and torch's flags.

    `arguments` are those of the step that are not copied.
    """

    def __init__(self, model: Any, arguments: object, room: "Room", namespaces: Sequence[Namespace]) -> None:
        attention_functions = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
        holders, tensors = _reachable([model, arguments, *room.host_tensors, *_dicts_of(attention_functions)])
        self._ids = set(map(id, itertools.chain(holders, tensors)))
        self._contents = Contents(
            [*holders, *namespaces, vars(torch), vars(torch.nn.functional)], room.writes_of_a_step
        )

        device = model.device
        for tensor in tensors:
            if type(tensor) not in PLAIN_TYPES or tensor.is_nested:
                raise NotReplayed(f"the model holds a {type(tensor).__name__}, which is not a plain tensor")
            if tensor.device != device and tensor.numel() > _MOST_HOST_ELEMENTS:
                raise NotReplayed(f"the model has tensors on both {device} and {tensor.device}")
        # A graph reads the first kind where they lie, and so sees a write. It has the second kind's values built in.
        self._on_device = [each for each in tensors if each.device == device]
        self._elsewhere = [each for each in tensors if each.device != device]
        sizes = [list(each.shape) for each in self._on_device]
        strides = [list(each.stride()) for each in self._on_device]
        self._have_their_layouts = guard_for(self._on_device, sizes, strides)
        self._device_type, self._is_training = device.type, model.training
        self._facts = self._read_facts()
        self._addresses = list(map(Tensor.data_ptr, self._on_device))

    def _read_facts(self) -> tuple[object, ...]:
        return (
            list(map(Tensor.tolist, self._elsewhere)),
            internals.global_flags(self._device_type),
            # In training mode some models draw on the CPU whether to skip a layer.
            torch.get_rng_state().numpy().tobytes() if self._is_training and self._device_type != "cpu" else None,
        )

    def memory_is_in_place(self) -> bool:
        """Whether a launch would read only memory that is still the model's."""
        return list(map(Tensor.data_ptr, self._on_device)) == self._addresses

    def holds(self) -> bool:
        """Of all the rest."""
        if not self._contents.are_unchanged():
            return False
        return self._have_their_layouts(*self._on_device) and self._read_facts() == self._facts

    def has(self, value: object) -> bool:
        return id(value) in self._ids


def _reachable(roots: Iterable[object]) -> tuple[list[object], list[Tensor]]:
    """The containers, modules, configs and classes' dicts below the roots, and the tensors in them.

    A model has some ten thousand, so the walk goes level by level, in loops that Python runs in C.
    """
    config_class = sys.modules["transformers.configuration_utils"].PretrainedConfig
    holders: dict[int, object] = {}
    tensors: dict[int, Tensor] = {}
    level = list(roots)
    while level:
        kinds = list(map(type, level))
        followed = {kind for kind in set(kinds) if not kind.__module__.startswith(_BOOKKEEPING)}
        with_settings = {
            kind for kind in followed if issubclass(kind, (Module, config_class)) or dataclasses.is_dataclass(kind)
        }
        owners = _those_of(with_settings, level, kinds)
        found = _those_of({kind for kind in followed if issubclass(kind, _CONTAINERS)}, level, kinds)
        found += [*owners, *map(vars, owners)]
        found += [_dict_of_class(base) for kind in with_settings for base in kind.__mro__[:-1]]
        tensors |= _by_id(_those_of({kind for kind in followed if issubclass(kind, Tensor)}, level, kinds))
        new = _by_id(found)
        for known in new.keys() & holders.keys():
            del new[known]
        holders |= new
        level = gc.get_referents(*new.values())
    return list(holders.values()), list(tensors.values())


def _those_of(wanted: set[type], values: list[Any], kinds: list[type]) -> list[Any]:
    return list(itertools.compress(values, map(wanted.__contains__, kinds)))


def _by_id(values: list[Any]) -> dict[int, Any]:
    return dict(zip(map(id, values), values, strict=True))


def _dict_of_class(kind: type) -> object:
    """`vars` gives a view of it."""
    return gc.get_referents(vars(kind))[0]


def _dicts_of(instance: object) -> list[object]:
    return [vars(instance), _dict_of_class(type(instance))]
