"""Layers whose code cannot be traced, and which a graph therefore calls as they are.

Examples are a quantised linear layer and a loop over experts. The trace must know what such a layer returns, and
running it on made-up values could change its state. So one real call of the block is watched first. A layer is taken
if it maps each row of its first tensor to rows of new tensors, and changes nothing around it. Each later call checks
its results.
"""

import collections
import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .._dispatch.internals import PLAIN_TYPES
from .marks import PatchedNorm
from .refusal import FailedInLayer, Refusal

Namespace = dict[str, Any]  # a Python module's globals
WATCHED = "a layer in it cannot be traced, so a first call was watched to learn what that layer returns"
_MOST_WATCHED_CALLS = 2  # a library may fill a cache of its own in the first
# From a module's attributes, as far as `self.shared.values["name"]`.
_DEPTH_OF_STATE = 3
_STATELESS_HOMES = ("builtins", "logging", "typing", "torch", "cupy_rmsnorm")


class RowResult(NamedTuple):
    """A contiguous tensor with one row for each row of the layer's first tensor."""

    dtype: torch.dtype
    width: int
    requires_grad: bool

    def serves(self, result: object, first: Tensor) -> bool:
        if type(result) is not Tensor or result.dtype != self.dtype or result.requires_grad > self.requires_grad:
            return False
        is_like = result.shape == (*first.shape[:-1], self.width) and result.device == first.device
        return is_like and result.is_contiguous()

    def example(self, first: Tensor, needs_gradients: bool) -> Tensor:
        """For the trace. A leaf that needs a gradient could not be written in place, so it is a copy of one."""
        leaf = first.new_empty((*first.shape[:-1], self.width), dtype=self.dtype)
        return leaf.requires_grad_(self.requires_grad or (needs_gradients and self.dtype.is_floating_point)).clone()


class Results(NamedTuple):
    """What a layer returns: one tensor, or a tuple of tensors and Nones."""

    items: tuple[RowResult | None, ...]
    is_tuple: bool
    new_attributes: frozenset[str] = frozenset()  # the names of those that the call gave the layer or a part of it

    @classmethod
    def of(cls, returned: Any, tensors: Sequence[Tensor]) -> "Results | None":
        """None if a graph cannot count on results like these."""
        values = returned if type(returned) is tuple else (returned,)
        if not (tensors and all(each is None or (type(each) is Tensor and each.ndim) for each in values)):
            return None
        results = cls.of_example(returned)
        return results if results.describe(returned, tensors) else None

    @classmethod
    def of_example(cls, example: Any) -> "Results":
        values = example if type(example) is tuple else (example,)
        items = (
            None if each is None else RowResult(each.dtype, int(each.shape[-1]), each.requires_grad) for each in values
        )
        return cls(tuple(items), is_tuple=type(example) is tuple)

    def describe(self, returned: Any, tensors: Sequence[Tensor]) -> bool:
        """Whether the layer has returned just that for these tensors, in memory that none of them has."""
        values = returned if self.is_tuple else (returned,)
        if type(values) is not tuple or len(values) != len(self.items):
            return False
        given = [each.untyped_storage().data_ptr() for each in tensors]
        for item, value in zip(self.items, values, strict=True):
            if item is None:
                if value is not None:
                    return False
            elif not item.serves(value, tensors[0]) or (value.numel() and value.untyped_storage().data_ptr() in given):
                return False
        return True

    def example(self, first: Tensor, needs_gradients: bool) -> Any:
        tensors = tuple(item and item.example(first, needs_gradients) for item in self.items)
        return tensors if self.is_tuple else tensors[0]


# What one layer has returned, by `outline_of` its tensors. None stands for a call that a graph cannot make.
SeenCalls = dict[Hashable, Results | None]
WatchedCall = dict[str, SeenCalls]  # what one call of a block has shown of its layers, by their paths


def tensors_among(args: Sequence[object], kwargs: Mapping[str, object]) -> list[Tensor]:
    return [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]


def outline_of(tensors: Sequence[Tensor]) -> Hashable:
    """All that a row's results may depend on."""
    first = tensors[0] if tensors and tensors[0].ndim else None
    return tuple((each.dtype, each.ndim) for each in tensors), None if first is None else int(first.shape[-1])


class UntracedLayers:
    """What the traces for one kind of call have found out about such layers. Paths are those below the block."""

    def __init__(self) -> None:
        self._reasons: dict[type, str] = {}  # why a trace failed inside a layer of that class
        self._namespaces: list[Namespace] = []  # the globals of the code that those traces had reached
        self._seen: dict[Hashable, list[WatchedCall]] = {}  # by the dtypes that the block was working in

    def suspect(self, block: Module, refusal: FailedInLayer) -> bool:
        """Notes where a trace has failed. Returns whether calling that layer as it is has yet to be tried."""
        layer = dict(block.named_modules()).get(refusal.path)
        if layer is None or _has_norms(layer) or type(layer) in self._reasons:
            return False
        self._reasons[type(layer)] = refusal.reason
        self._namespaces += refusal.namespaces
        self._seen.clear()
        return True

    def chosen(self, block: Module, first: Tensor) -> dict[str, SeenCalls]:
        """The layers to call as they are. Raises a Refusal if the block must be watched first, or if one cannot be."""
        if not self._reasons:
            return {}
        # Where a layer itself will not do, a module around it may.
        choices = {
            path: _ways_out(block, path)
            for path, layer in block.named_modules()
            if path and type(layer) in self._reasons
        }
        dtypes = first.dtype, torch.get_autocast_dtype(first.device.type)
        watched_calls = self._seen.setdefault(dtypes, [])
        seen = watched_calls[-1] if watched_calls else {}
        served = {
            path: next((each for each in paths if _is_served(seen.get(each))), None) for path, paths in choices.items()
        }
        unserved = [path for path, choice in served.items() if choice is None and seen.get(path)]
        if not watched_calls or (unserved and len(watched_calls) < _MOST_WATCHED_CALLS):
            watched = {each for paths in choices.values() for each in paths}
            raise ToBeWatched(functools.partial(self._watching, watched, watched_calls))
        if unserved:
            raise Refusal(self._reasons[type(block.get_submodule(unserved[0]))])
        return {choice: seen[choice] for choice in served.values() if choice}

    @contextlib.contextmanager
    def _watching(self, paths: set[str], watched_calls: list[WatchedCall], block: Module) -> Iterator[None]:
        namespaces = [*self._namespaces, *(getattr(type(each).forward, "__globals__", {}) for each in block.modules())]
        with_state = {id(each): each for each in namespaces if not _is_stateless(each.get("__name__"))}
        watchers = {path: _Watcher(block, block.get_submodule(path), with_state.values()) for path in paths}
        with contextlib.ExitStack() as stack:
            for each in watchers.values():
                stack.enter_context(each.layer.register_forward_pre_hook(each.before, with_kwargs=True, prepend=True))
                stack.enter_context(each.layer.register_forward_hook(each.after, with_kwargs=True))
            try:
                yield
            except Exception:  # the trace may have failed for the same fault of this call's, such as a wrong width
                self._reasons.clear()
                raise
        watched_calls.append({path: each.calls for path, each in watchers.items()})


def _is_served(calls: SeenCalls | None) -> bool:
    return calls is not None and len(calls) > 0 and all(calls.values())


def _has_norms(module: Module) -> bool:
    return any(isinstance(each, PatchedNorm) for each in module.modules())


def _ways_out(block: Module, path: str) -> list[str]:
    """The layer and the modules around it, from the inside out, as far as they have no norm."""
    paths = []
    while path and not _has_norms(block.get_submodule(path)):
        paths.append(path)
        path = path.rpartition(".")[0]
    return paths


class ToBeWatched(Refusal):
    """This call runs the block's own forward inside `watching(block)`."""

    def __init__(self, watching: Callable[[Module], contextlib.AbstractContextManager[None]]) -> None:
        super().__init__(WATCHED, tries_parts=False)
        self._watching = watching

    def around_own_forward(self, block: Module) -> contextlib.AbstractContextManager[None]:
        return self._watching(block)


class _Watcher:
    def __init__(self, block: Module, layer: Module, namespaces: Iterable[Namespace]) -> None:
        self.layer = layer
        self.calls: SeenCalls = {}
        self._thread = threading.get_ident()
        inside = set(layer.modules())
        self._surroundings = [*(vars(each) for each in block.modules() if each not in inside), *namespaces]

    def before(self, layer: Module, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        if threading.get_ident() == self._thread:
            self._attributes = _attributes_of(layer)
            self._state = list(_values_in(self._surroundings, _DEPTH_OF_STATE))

    def after(self, layer: Module, args: Sequence[object], kwargs: Mapping[str, object], returned: object) -> None:
        if threading.get_ident() != self._thread:
            return
        tensors, state = tensors_among(args, kwargs), list(_values_in(self._surroundings, _DEPTH_OF_STATE))
        changes_nothing = len(state) == len(self._state) and all(map(operator.is_, state, self._state))
        is_served = changes_nothing and all(map(_is_passed_whole, (*args, *kwargs.values())))
        results = Results.of(returned, tensors) if is_served else None
        if results is not None:
            added = _attributes_of(layer) - self._attributes
            results = results._replace(new_attributes=frozenset(name for _, name in added))
        if self.calls.setdefault(outline_of(tensors), results) != results:
            self.calls[outline_of(tensors)] = None


def _attributes_of(layer: Module) -> set[tuple[Module, str]]:
    return {(each, name) for each in layer.modules() for name in attribute_names(each)}


def attribute_names(module: Module) -> list[str]:
    """Of what its forward may set: all but its parameters and its children."""
    return [*vars(module), *dict(module.named_buffers(recurse=False))]


def is_watcher(hook: object) -> bool:
    return isinstance(getattr(hook, "__self__", None), _Watcher)


def _is_passed_whole(argument: Any) -> bool:
    """A graph would hand the layer a copy of any container."""
    if isinstance(argument, Tensor):
        return type(argument) in PLAIN_TYPES and argument.layout == torch.strided and not argument.is_nested
    return argument is None or type(argument) in (bool, int, float, str, torch.dtype)


def _is_stateless(module_name: str | None) -> bool:
    """Whether nothing that such a Python module or its objects hold can change what a block computes."""
    return (module_name or "").partition(".")[0] in _STATELESS_HOMES


def _values_in(holders: Sequence[object], depth: int) -> Iterator[object]:
    """What they hold. A graph reads all of that before it runs, and so would miss a layer's change to it."""
    for holder in holders:
        if isinstance(holder, dict):
            values = [value for name, value in [*holder.items()] if not (type(name) is str and name.startswith("__"))]
        elif isinstance(holder, (list, tuple, set, collections.deque)):
            values = list(holder)
        elif isinstance(holder, Module) or _is_stateless(type(holder).__module__):
            continue
        else:
            values = list(getattr(holder, "__dict__", {}).values())
        yield from values
        if depth:
            yield from _values_in(values, depth - 1)
