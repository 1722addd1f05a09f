"""Putting a loaded model's norms on our kernels, and taking them off again."""

import functools
import re
import types
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch

from .patched import ATTRIBUTES, Patched, adopt, patched_class
from .report import Entry, PatchReport
from .verdict import Verdict, judge, refusal

_NAMED_LIKE_A_NORM = re.compile(r"(?i)rms|norm(?!al)")
_MODULE_ATTRIBUTES = vars(torch.nn.Module()).keys()


def patch(model: torch.nn.Module, *, memory_efficient: bool = False) -> PatchReport:
    """Put every RMSNorm of a model on our kernels, in place, and report what was changed and what was left.

    A module is recognised by watching its own forward run on probes. It is left alone unless the kernels do all that it
    does and round as it does. Its parameters, hooks and state-dict keys stay as they are. Gated norms ignore
    `memory_efficient`.
    """
    patched, left = [], []
    for name, module in _modules_of(model):
        class_name, verdict = type(module).__name__, _verdict(module)
        if verdict.recipe or isinstance(module, Patched):
            adopt(module, verdict, bool(memory_efficient))
        if verdict.recipe:
            if not isinstance(module, Patched):
                _become(module, patched_class(cast(type, type(module))))
            patched.append(Entry(name, class_name, verdict.recipe.summary(memory_efficient)))
        elif verdict.is_near or any(_NAMED_LIKE_A_NORM.search(each.__name__) for each in type(module).__mro__):
            left.append(Entry(name, class_name, verdict.reason))
    return PatchReport(tuple(patched), tuple(left))


def unpatch(model: torch.nn.Module) -> None:
    """Undo `patch`."""
    for _, module in _modules_of(model):
        if isinstance(module, Patched):
            for name in ATTRIBUTES:
                vars(module).pop(name, None)
            # If another library has subclassed it since, as FSDP does, the class stays and forward falls through.
            if type(module) is patched_class(module._unpatched_class):
                _become(module, module._unpatched_class)


def _modules_of(model: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    return list(model.named_modules())


def _verdict(module: torch.nn.Module) -> Verdict:
    if isinstance(module, torch.jit.ScriptModule):
        return refusal(torch.nn.Module, "it has been compiled to TorchScript")
    original = module._unpatched_class if isinstance(module, Patched) else type(module)
    if getattr(module, "runs_on_cupy_rmsnorm", False):
        return refusal(original, "it already runs on these kernels")
    if next(module.children(), None) is not None:
        return refusal(original, "it has submodules")
    if "forward" in vars(module) and next(_keepers_of_forward(module), None) is None:
        return refusal(original, "its forward has been replaced")
    return judge(module, original, at_rest=True)[0]


def _become(module: torch.nn.Module, new_class: Any) -> None:
    keepers = list(_keepers_of_forward(module))
    module.__class__ = new_class
    for replace in keepers:
        replace(types.MethodType(new_class.forward, module))


def _keepers_of_forward(module: torch.nn.Module) -> Iterator[Callable[[Any], None]]:
    """For each place where a wrapper keeps the module's bound forward, a function that puts another there.

    Offloading libraries keep it in an attribute, in a closure, or in an object that the module holds.
    """

    def search(holder: Any, depth: int) -> Iterator[Callable[[Any], None]]:
        for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
            put: Any = functools.partial(holder.__setitem__, key) if not isinstance(holder, tuple) else None
            if isinstance(value, types.CellType):
                put, value = functools.partial(setattr, value, "cell_contents"), getattr(value, "cell_contents", None)
            if (
                isinstance(value, types.MethodType)
                and value.__self__ is module
                and value.__func__ is type(module).forward
            ):
                yield from [put] if put else []
            elif depth and not (holder is vars(module) and key in _MODULE_ATTRIBUTES):
                for inner in _insides(value):
                    yield from search(inner, depth - 1)

    return search(vars(module), 5) if "forward" in vars(module) else iter(())


def _insides(value: Any) -> list[Any]:
    if isinstance(value, (dict, list)):
        return [value] if len(value) < 64 else []
    if isinstance(value, (torch.nn.Module, torch.Tensor, type, types.ModuleType)):
        return []
    closure = getattr(getattr(value, "func", value), "__closure__", None)
    return [each for each in (closure, getattr(value, "__dict__", None)) if isinstance(each, (tuple, dict))]
