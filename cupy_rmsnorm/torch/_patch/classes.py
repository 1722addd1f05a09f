"""Giving a module another forward, also where a wrapper has kept its own, and taking that away again."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._capture.marks import BLOCKS_FORWARD, is_block_forward, is_capturing
from .._dispatch.exporting import may_be_exporting
from .weak_module import module_of

FUSION = "_cupy_rmsnorm_fusion"  # the attribute with what the modules of one patch(fuse=True) share
BLOCK = "_cupy_rmsnorm_block"
_MODULE_ATTRIBUTES = vars(torch.nn.Module()).keys()
_MOST_WRAPPERS = 5

ModuleClass = type[torch.nn.Module]
Replace = Callable[[types.MethodType], None]


def ask_for_fusion(module: torch.nn.Module) -> None:
    """While the user's torch.compile traces it. Norms ask as well as blocks: a graph may break between the two."""
    if not (is_capturing() or may_be_exporting()) and (fusion := getattr(module, FUSION, None)) is not None:
        fusion.mark_graph()


def forward_like(original: ModuleClass, call: Callable[..., Any], is_blocks: bool = False) -> Callable[..., Any]:
    """A forward that looks like the class's own, and runs `call(module, original, args, kwargs)`."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return call(self, original, args, kwargs)

    # Dynamo keeps its graphs, and its limit on them, with a function's code, so each class gets its own.
    code = forward.__code__.replace(co_name=original.__name__ + (BLOCKS_FORWARD if is_blocks else "_forward"))
    # To TorchScript, which compiles the source that `wraps` points to, it must have that source's globals too.
    names = getattr(original.forward, "__globals__", {})
    return functools.wraps(original.forward)(types.FunctionType(code, names, closure=forward.__closure__))


def become(module: torch.nn.Module, new_class: ModuleClass) -> None:
    keepers = list(keepers_of_forward(module, type(module).forward))
    module.__class__ = new_class
    for replace in keepers:
        replace(types.MethodType(new_class.forward, module))


def keepers_of_forward(module: torch.nn.Module, function: Callable[..., Any] | None) -> Iterator[Replace]:
    """For each place where a wrapper keeps this function bound to the module, a function that puts another there.

    Offloading libraries keep it in an attribute, in a closure, or in an object that the module holds. None stands for
    the forward that `patch` gives a block.
    """
    if "forward" not in vars(module):
        return
    own = {name: value for name, value in vars(module).items() if name not in (*_MODULE_ATTRIBUTES, FUSION, BLOCK)}
    places: list[tuple[Replace, object]]
    places = [(functools.partial(vars(module).__setitem__, name), value) for name, value in own.items()]
    for _ in range(_MOST_WRAPPERS + 1):
        others = []
        for replace, value in places:
            bound = value if isinstance(value, types.MethodType) and module_of(value.__self__) is module else None
            if bound and (bound.__func__ is function if function else is_block_forward(bound)):
                yield replace
            else:
                others += _places_in(value)
        places = others


def _places_in(value: object) -> list[tuple[Replace, object]]:
    """What a dict, a list, a closure or an object holds, each with a function that replaces it."""
    if isinstance(value, (dict, list)):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [(functools.partial(value.__setitem__, key), item) for key, item in items] if len(value) < 64 else []
    if isinstance(value, (torch.nn.Module, torch.Tensor, type, types.ModuleType)):
        return []
    cells = getattr(getattr(value, "func", value), "__closure__", None)
    places = _places_in(attributes) if isinstance(attributes := getattr(value, "__dict__", None), dict) else []
    for cell in cells if isinstance(cells, tuple) else ():
        with contextlib.suppress(ValueError):  # the cell is empty
            places.append((functools.partial(setattr, cell, "cell_contents"), cell.cell_contents))
    return places
