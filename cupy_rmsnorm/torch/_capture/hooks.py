"""Hooks and replaced forwards on the modules inside a block. A graph can stand for two libraries' own, and no others.

- transformers leaves hooks on a model that has once returned hidden states. They only hand outputs to a collector, and
  only in a call that asks for them. A graph leaves out those that are idle, and calls the others.
- accelerate wraps each forward in a function that moves its arguments to the module's device. Where the whole block
  lies on that device, that does nothing.
"""

import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from .._decode.eligibility import is_recording_hook
from .._dispatch.internals import HOOKS
from . import internals
from .marks import is_block_forward
from .refusal import Refusal
from .untraced import WATCHED, is_watcher

_hooks = operator.itemgetter(*HOOKS)
_ACCELERATES_HOME = "accelerate.hooks"
MOVED_BY_ACCELERATE = "accelerate's hooks move tensors between devices inside it"


class _Alignment(NamedTuple):
    """What accelerate's wrapper of one module does."""

    forward: Any  # that it wraps
    hook: object
    device: torch.device | str | int | None  # to which it moves the arguments
    offloads: bool
    has_no_grad: bool


# An `_Alignment`'s fields as a plain tuple, which is quick enough to read in every call.
_read_alignment = operator.attrgetter(
    "_old_forward", "_hf_hook", "_hf_hook.execution_device", "_hf_hook.offload", "_hf_hook.no_grad"
)


class HookedModules(NamedTuple):
    """What a trace must know of the modules with hooks, for one call. It names each by its path below the block."""

    bypassed: frozenset[str]  # those whose own forward is traced in place of a call
    recording: tuple[str, ...]  # those of them whose hooks want this call's output
    only_device: torch.device | None  # with accelerate's wrappers, where every tensor must lie


class _RecordingHook(NamedTuple):
    path: str
    key: str | None  # under which it records, such as "attentions"
    collector: Any  # its `get()` gives a dict with the keys that this call asks for, or None

    @classmethod
    def of(cls, path: str, hook: Callable[..., object]) -> "_RecordingHook":
        names = inspect.getclosurevars(hook)
        return cls(path, names.nonlocals.get("key"), names.globals.get("_active_collector"))

    def is_idle(self) -> bool:
        """Calling it is always right, so it counts as busy if a version of transformers keeps these elsewhere."""
        return self.key is not None and self.collector is not None and self.key not in (self.collector.get() or ())


class Hooks:
    """The hooks and wrappers of some modules, as they were when this was made. It is false if there are none."""

    def __init__(self, named: Iterable[tuple[str, Module]]) -> None:
        hooked = {path: module for path, module in named if any(_hooks(vars(module))) or _wrapper_of(module)}
        self._paths = frozenset(hooked)
        self._objection = next(filter(None, map(_objection_to, hooked, hooked.values())), None)
        self._attributes = [vars(module) for module in hooked.values() if any(_hooks(vars(module)))]
        self._hooks = [tuple(map(dict, _hooks(each))) for each in self._attributes]
        self._wrapped = [module for module in hooked.values() if _is_accelerates(module)]
        self._alignments = [_Alignment(*_read_alignment(module)) for module in self._wrapped]
        self._devices = {torch.device(each.device) for each in self._alignments if each.device is not None}
        self._recording = [
            _RecordingHook.of(path, hook)
            for path, module in hooked.items()
            for hook in internals.forward_hooks(module)
            if is_recording_hook(hook)
        ]

    def __bool__(self) -> bool:
        return bool(self._paths)

    def hold(self) -> bool:
        try:
            alignments = list(map(_read_alignment, self._wrapped))
        except AttributeError:  # accelerate has taken its hook away
            return False
        return list(map(_hooks, self._attributes)) == self._hooks and alignments == self._alignments

    def for_call_on(self, device: torch.device) -> HookedModules:
        """Raises a Refusal if a graph cannot stand for them."""
        if self._objection:
            raise Refusal(self._objection)
        if not all(_is_same_device(each, device) for each in self._devices):
            raise Refusal(MOVED_BY_ACCELERATE)
        recording = tuple(dict.fromkeys(hook.path for hook in self._recording if not hook.is_idle()))
        return HookedModules(self._paths, recording, device if self._devices else None)


NO_HOOKS = HookedModules(frozenset(), (), None)


def _is_same_device(named: torch.device, device: torch.device) -> bool:
    """accelerate may name a GPU without its number, and then means the current one."""
    if named.type == "cuda" and named.index is None:
        return device == torch.device("cuda", torch.cuda.current_device())
    return named == device


def _wrapper_of(module: Module) -> object:
    """The forward that another library has set on the instance, or None."""
    forward = vars(module).get("forward")
    return None if is_block_forward(forward) else forward


def _is_accelerates(module: Module) -> bool:
    """Whether its forward is accelerate's, with the hook that aligns devices and no other."""
    wrapper, hook = getattr(_wrapper_of(module), "func", None), vars(module).get("_hf_hook")
    is_wrapped = getattr(wrapper, "__globals__", {}).get("__name__") == _ACCELERATES_HOME
    return is_wrapped and (type(hook).__module__, type(hook).__name__) == (_ACCELERATES_HOME, "AlignDevicesHook")


def _objection_to(path: str, module: Module) -> str | None:
    forward_hooks, *other_kinds = _hooks(vars(module))
    others = [hook for hook in forward_hooks.values() if not is_recording_hook(hook)]
    if others := [*others, *(hook for hooks in other_kinds for hook in hooks.values())]:
        if all(map(is_watcher, others)):  # of a block that this one is a part of
            return WATCHED
        return f"{path} has a hook, {described(others[0])}, that a graph would skip"
    if not internals.has_plain_call(module):
        return f"{path} has a hook, and is compiled or has a `__call__` of its own"
    if (wrapper := _wrapper_of(module)) is None:
        return None
    if _is_accelerates(module):
        alignment = _Alignment(*_read_alignment(module))
        if alignment.offloads:
            return "accelerate offloads its weights, and loads each only for the call of its own module"
        inner = alignment.forward
        is_own = getattr(inner, "__func__", None) is type(module).forward and inner.__self__ is module
        if not alignment.has_no_grad and (is_own or is_block_forward(inner)):
            return None
        wrapper = alignment.hook if alignment.has_no_grad else inner
    return f"the forward of {path} has been replaced by {described(wrapper)}"


def objection_to_global(hooks: Sequence[object]) -> str:
    return f"every module has a hook, {described(hooks[0])}, that a graph would skip"


def described(function: object) -> str:
    """Its name and its Python module. They come from its code, since a wrapper copies the names of what it wraps."""
    for name in ("hook", "func", "__func__"):  # torch's wrapper of a hook, a partial function, and a method
        function = getattr(function, name, function)
    if inspect.isfunction(function):
        return f"`{function.__code__.co_name}` of {function.__globals__.get('__name__')}"
    named: Any = function if inspect.isroutine(function) else type(function)
    return f"`{named.__name__}` of {getattr(named, '__module__', None) or 'a compiled library'}"
