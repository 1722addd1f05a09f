"""Putting a loaded model's RMSNorms on our kernels, and taking them off again."""

import collections
import dataclasses
import functools
import re
from typing import Any, NamedTuple, cast

import torch
from torch import is_grad_enabled

from . import _recipe
from ._eager import guards_suffice
from ._modules import _Norm
from ._probe import Unrecognised, recognise
from ._recipe import Recipe
from ._route import normalize
from .apex import _Fused

_NAMED_LIKE_A_NORM = re.compile(r"(?i)rms|norm(gated)?$")


class Entry(NamedTuple):
    name: str
    class_name: str
    note: str  # what it computes, or why it was left


@dataclasses.dataclass(frozen=True)
class PatchReport:
    """`left` has the modules that are named like norms but were not recognised."""

    patched: tuple[Entry, ...]
    left: tuple[Entry, ...]

    def __str__(self) -> str:
        lines = [f"Patched {len(self.patched)} norms and left {len(self.left)}."]
        for verb, entries in (("patched", self.patched), ("left", self.left)):
            groups = collections.defaultdict(list)
            for name, class_name, note in entries:
                groups[class_name, note].append(name or "the model itself")
            for (class_name, note), names in groups.items():
                lines.append(f"  {verb} {len(names)} {class_name} ({names[0]}{', ...' * (len(names) > 1)}): {note}")
        return "\n".join(lines)


class _Patched(torch.nn.Module):
    """Goes in front of a norm's own class, in a subclass of the same name: initialisers match on that."""

    _cupy_rmsnorm: Recipe | None = None
    _last_call: Any = None
    _unpatched_class: type

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # Decoding makes the same small call over and over, so the last one is tried before anything is looked up.
        if guards_suffice() and (last := self._last_call) and len(args) == 1 and not kwargs:
            guard, run, weight_name, eps_name, state = last
            weight = self._parameters.get(weight_name)
            if state == (self.__dict__.get(eps_name), is_grad_enabled()) and guard(args[0], weight):
                return run(args[0], weight)

        recipe = self._cupy_rmsnorm
        if recipe is None or (given := _bound(recipe, args, kwargs)) is None:
            return super().forward(*args, **kwargs)
        if not (guards_suffice() and _recipe.passes_tensors_as_they_are(recipe)):
            return _recipe.apply(recipe, self, *given, normalize)
        memo: list[Any] = []
        y = _recipe.apply(recipe, self, *given, functools.partial(normalize, memo=memo))
        if memo and isinstance(eps := recipe["eps"], str):
            vars(self)["_last_call"] = (*memo, recipe["weight"], eps, (vars(self).get(eps), is_grad_enabled()))
        return y

    def __reduce_ex__(self, protocol: Any) -> Any:
        state = {name: value for name, value in self.__getstate__().items() if name != "_last_call"}
        return _blank, (self._unpatched_class,), state


def _bound(recipe: Recipe, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    """The input and the gate, or None for a call that the module's own forward must answer or refuse."""
    by_keyword = recipe["arguments"][len(args) :]
    if len(args) > len(recipe["arguments"]) or any(name not in by_keyword for name in kwargs):
        return None
    x, gate = (*args, *[kwargs.get(name) for name in by_keyword], None)[:2]
    if x is None or (gate is None and recipe["activation"] and not recipe["gate_is_optional"]):
        return None
    return None if recipe["reshapes_one_token"] and x.ndim == 3 and x.shape[1] == 1 else (x, gate)


@functools.cache
def _patched_class(original: type) -> type:
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__, "_unpatched_class": original}
    return type(original)(original.__name__, (_Patched, original), names)


def _blank(original: type) -> Any:
    """Pickles of patched modules name this function."""
    return object.__new__(_patched_class(original))


def _become(module: torch.nn.Module, new_class: Any) -> None:
    module.__class__ = new_class
    if "_old_forward" in vars(module):  # accelerate's hooks call the forward that they found
        module._old_forward = new_class.forward.__get__(module)


def _likeness(module: torch.nn.Module) -> Any:
    """Modules that agree in this compute the same thing, so one probe serves them all."""
    tensors = [(name, t.shape) for name, t in (*module.named_parameters(), *module.named_buffers())]
    plain = (bool, int, float, str, type(None), torch.dtype)
    values = [
        (name, repr(value) if isinstance(value, (*plain, tuple)) else id(value))
        for name, value in vars(module).items()
        if name not in _MODULE_ATTRIBUTES
    ]
    return type(module), *tensors, *values


_MODULE_ATTRIBUTES = {*vars(torch.nn.Module()), "forward", "_old_forward", "_hf_hook"}


def _recognised(module: torch.nn.Module, known: dict[Any, Any]) -> Recipe | str:
    """A recipe, or the reason that there is none."""
    if isinstance(module, (_Norm, _Fused)):
        return "it already runs on these kernels"
    if next(module.children(), None) is not None:
        return "it has submodules"
    inner = getattr(vars(module).get("_old_forward"), "__func__", None)
    if "forward" in vars(module) and inner is not type(module).forward:
        return "its forward has been replaced"
    if (likeness := _likeness(module)) not in known:
        try:
            known[likeness] = recognise(module)
        except Unrecognised as reason:
            known[likeness] = str(reason)
    found: Recipe | str = known[likeness]
    return found


def _modules_of(model: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    return list(model.named_modules())


def patch(model: torch.nn.Module, *, memory_efficient: bool = False) -> PatchReport:
    """Put every RMSNorm of a model on our kernels, in place, and report what was changed and what was left.

    A module is recognised by running its own forward on probes, and is left alone unless the kernels round as it
    does. Its parameters, hooks and state-dict keys stay as they are. Gated norms ignore `memory_efficient`.
    """
    patched, left = [], []
    known: dict[Any, Any] = {}
    for name, module in _modules_of(model):
        class_name = type(module).__name__
        found = vars(module).get("_cupy_rmsnorm") or _recognised(module, known)
        if isinstance(found, str):
            left += [Entry(name, class_name, found)] if _NAMED_LIKE_A_NORM.search(class_name) else []
            continue
        vars(module).pop("_last_call", None)
        vars(module)["_cupy_rmsnorm"] = recipe = found.copy()
        recipe["memory_efficient"] = bool(memory_efficient)
        if not isinstance(module, _Patched):
            _become(module, _patched_class(cast(type, type(module))))
        patched.append(Entry(name, class_name, _recipe.describe(recipe)))
    return PatchReport(tuple(patched), tuple(left))


def unpatch(model: torch.nn.Module) -> None:
    """Undo `patch`."""
    for _, module in _modules_of(model):
        if isinstance(module, _Patched):
            for name in ("_cupy_rmsnorm", "_last_call"):
                vars(module).pop(name, None)
            # If another library has subclassed it since, as FSDP does, the class stays and forward falls through.
            if type(module) is _patched_class(module._unpatched_class):
                _become(module, module._unpatched_class)
