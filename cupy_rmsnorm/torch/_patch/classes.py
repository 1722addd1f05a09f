"""Giving a module a subclass of its own class, with another forward, and taking that away again."""

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._dispatch.internals import may_be_exporting

FUSION = "_cupy_rmsnorm_fusion"
_MODULE_ATTRIBUTES = vars(torch.nn.Module()).keys()


class Swapped(torch.nn.Module):
    """Goes in front of a module's own class, in a subclass of the same name: initialisers match on that."""

    _unpatched_class: Any
    _own_attributes: tuple[str, ...] = (FUSION,)
    _cupy_rmsnorm_fusion: Any = None  # what the modules of one patch(fuse=True) share

    def _ask_for_fusion(self) -> None:
        """While Dynamo traces it. Norms ask as well as blocks, since a graph may break between the two."""
        if self._cupy_rmsnorm_fusion is not None and not may_be_exporting():
            self._cupy_rmsnorm_fusion.mark_graph()

    def _restore(self) -> None:
        for name in self._own_attributes:
            vars(self).pop(name, None)
        # If another library has subclassed it since, as FSDP does, the class stays and forward falls through.
        if "_unpatched_class" in vars(type(self)):
            become(self, self._unpatched_class)


@functools.cache
def swapped_class(original: Any, front: type[Swapped], call: Callable[..., Any]) -> type:
    """Its forward is `call(module, original, args, kwargs)`."""
    own = original.forward

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return call(self, original, args, kwargs)

    # To TorchScript, which compiles the source that `wraps` points to, it must have that source's globals too.
    names = getattr(own, "__globals__", {})
    code = renamed(forward.__code__, f"{original.__name__}_forward")
    wrapper = functools.wraps(own)(types.FunctionType(code, names, closure=forward.__closure__))
    members = {"__module__": original.__module__, "__qualname__": original.__qualname__, "_unpatched_class": original}
    ignored = [*getattr(original, "__jit_ignored_attributes__", ()), *front._own_attributes]
    members |= {"__jit_ignored_attributes__": ignored, "forward": wrapper}
    return type(original)(original.__name__, (front, original), members)  # type: ignore[no-any-return]


def renamed(code: types.CodeType, name: str) -> types.CodeType:
    """Dynamo keeps its graphs, and its limit on them, with a function's code, and the sizes that vary by its name."""
    return code.replace(co_name=name)


def become(module: torch.nn.Module, new_class: Any) -> None:
    keepers = list(keepers_of_forward(module))
    module.__class__ = new_class
    for replace in keepers:
        replace(types.MethodType(new_class.forward, module))


def keepers_of_forward(module: torch.nn.Module) -> Iterator[Callable[[Any], None]]:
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
