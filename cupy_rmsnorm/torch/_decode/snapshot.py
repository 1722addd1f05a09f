"""All that a recorded step takes for granted, and a test of it that is quick enough to make before every token."""

import dataclasses
import gc
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._dispatch import internals
from .reasons import NotReplayed
from .step import Namespace

_CONTAINERS = (dict, list, tuple, set)
_MOST_HOST_ELEMENTS = 64


class Snapshot:
    """The model's modules, configs, classes and weights' addresses, the globals of its code, and torch's flags.

    `arguments` are those of the step that are not copied, and `host_tensors` the cache's that are not on the GPU.
    """

    def __init__(
        self, model: Any, arguments: object, host_tensors: Sequence[Tensor], namespaces: Sequence[Namespace]
    ) -> None:
        attention_functions = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
        holders, tensors = _reachable([model, arguments, *host_tensors, *_dicts_of(attention_functions)])
        self._ids = {id(each) for each in (*holders, *tensors)}
        self._holders = [*holders, *namespaces, vars(torch), vars(torch.nn.functional)]
        self._contents = self._read_contents()

        device = model.device
        for tensor in tensors:
            if type(tensor) not in internals.PLAIN_TYPES or tensor.is_nested:
                raise NotReplayed(f"the model holds a {type(tensor).__name__}, which is not a plain tensor")
            if tensor.device != device and tensor.numel() > _MOST_HOST_ELEMENTS:
                raise NotReplayed(f"the model has tensors on both {device} and {tensor.device}")
        # A graph reads the first kind where they lie, and so sees a write. It has the second kind's values built in.
        self._on_device = [each for each in tensors if each.device == device]
        self._elsewhere = [each for each in tensors if each.device != device]
        sizes = [list(each.shape) for each in self._on_device]
        strides = [list(each.stride()) for each in self._on_device]
        self._have_their_layouts = internals.guard_for(self._on_device, sizes, strides)
        self._device_type, self._is_training = device.type, model.training
        self._facts = self._read_facts()

    def _read_contents(self) -> list[object]:
        """Every value in every holder. The collector's own walk lists them ten times as fast as Python could."""
        return gc.get_referents(*self._holders)

    def _read_facts(self) -> tuple[object, ...]:
        return (
            list(map(Tensor.data_ptr, self._on_device)),
            list(map(Tensor.tolist, self._elsewhere)),
            internals.global_flags(self._device_type),
            # In training mode some models draw on the CPU whether to skip a layer.
            torch.get_rng_state().numpy().tobytes() if self._is_training and self._device_type != "cpu" else None,
        )

    def holds(self) -> bool:
        try:
            if self._read_contents() != self._contents:
                return False
        except (RuntimeError, ValueError):  # a tensor or an array was replaced, and `==` on those gives no bool
            return False
        return self._have_their_layouts(*self._on_device) and self._read_facts() == self._facts

    def has(self, value: object) -> bool:
        return id(value) in self._ids


def _reachable(roots: Iterable[object]) -> tuple[list[object], list[Tensor]]:
    """The containers, modules, configs and classes' dicts below the roots, and the tensors in them."""
    config_class = sys.modules["transformers.configuration_utils"].PretrainedConfig
    holders: dict[int, object] = {}
    tensors: dict[int, Tensor] = {}
    is_followed: dict[type, bool] = {}
    level = list(roots)
    while level:
        found = []
        for kind in set(map(type, level)) - is_followed.keys():
            has_settings = issubclass(kind, (Module, config_class)) or dataclasses.is_dataclass(kind)
            is_followed[kind] = has_settings or issubclass(kind, (Tensor, *_CONTAINERS))
            if kind.__module__.startswith("cupy_rmsnorm.torch._patch"):  # our bookkeeping changes with each call
                is_followed[kind] = False
            elif has_settings:
                found += [_dict_of_class(base) for base in kind.__mro__[:-1]]
        for value in [each for each in level if is_followed[type(each)]]:
            if isinstance(value, Tensor):
                tensors[id(value)] = value
            else:
                found.append(value)
                if isinstance(value, Module) or not isinstance(value, _CONTAINERS):
                    found.append(vars(value))
        new = {id(each): each for each in found if id(each) not in holders}
        holders |= new
        level = gc.get_referents(*new.values())
    return list(holders.values()), list(tensors.values())


def _dict_of_class(kind: type) -> object:
    """`vars` gives a view of it."""
    return gc.get_referents(vars(kind))[0]


def _dicts_of(instance: object) -> list[object]:
    return [vars(instance), _dict_of_class(type(instance))]
