"""What a block is made of, and a quick test that this is unchanged. Dynamo's guards miss hooks and replaced methods."""

import itertools
import operator
import types
from collections.abc import Iterable

from torch.nn import Module

from .._dispatch.internals import HOOKS
from .hooks import Hooks
from .internals import CHILDREN

_hooks = operator.itemgetter(*HOOKS)
_children = operator.itemgetter(CHILDREN)
_INDEX_NAMES = ("layer_idx", "layer_id", "layer_index", "layer_number")
_NEVER_TRACED = ("reset_parameters", "extra_repr")


class Inventory:
    """A block's modules, hooks and forwards, as they were when it was listed."""

    def __init__(self, block: Module) -> None:
        named = list(block.named_modules())
        below = named[1:]
        self._block, self._block_children = vars(block), dict(_children(vars(block)))
        self._attributes = [vars(module) for _, module in below]
        self._children = [dict(_children(each)) for each in self._attributes]
        self._has_hooks = self._find_hooks()
        self._forwards = self._own_forwards()
        self.code = CodeCheck(_classes_in(module for _, module in named))
        self.modules = [module for _, module in below]
        # The block's own hooks run around its forward, and so outside the graph.
        self.hooks = Hooks(below) or None
        self.layer_index = _layer_index(module for _, module in named)
        shapes = tuple((name, each.shape) for name, each in block.named_parameters())
        # Blocks for which this is equal share their graphs.
        self.structure: object = tuple((name, type(module)) for name, module in named), shapes, self.code.functions

    def _find_hooks(self) -> list[bool]:
        return list(map(any, map(_hooks, self._attributes)))

    def _own_forwards(self) -> list[object]:
        return list(map(dict.get, self._attributes, itertools.repeat("forward")))

    def holds(self) -> bool:
        """Whether the modules, hooks and forwards are unchanged. Every call asks, so each loop runs in C."""
        return (
            self._find_hooks() == self._has_hooks
            and list(map(_children, self._attributes)) == self._children
            and _children(self._block) == self._block_children
            and self._own_forwards() == self._forwards
            and (self.hooks is None or self.hooks.hold())
        )


class CodeCheck:
    """A test that some classes still have the same methods, and those the same code."""

    def __init__(self, classes: Iterable[type]) -> None:
        self._classes = types.SimpleNamespace()
        paths: list[str] = []
        for number, each in enumerate(dict.fromkeys(classes)):
            setattr(self._classes, f"class_{number}", each)
            for name in _methods_of(each):
                paths += f"class_{number}.{name}", f"class_{number}.{name}.__code__"
        self._read = operator.attrgetter("__class__", *paths)
        self.functions = self._read(self._classes)

    def holds(self) -> bool:
        try:
            return bool(self._read(self._classes) == self.functions)
        except AttributeError:
            return False


def _classes_in(modules: Iterable[Module]) -> list[type]:
    """The modules' classes, those of the objects that they call, such as attention processors, and all their bases."""
    classes = []
    for module in modules:
        helpers = [each for each in vars(module).values() if callable(each) and not isinstance(each, type)]
        for each in (module, *helpers):
            classes += [base for base in type(each).__mro__ if base not in (Module, object)]
    return classes


def _methods_of(owner: type) -> list[str]:
    """The names of the class's methods that a forward may run."""
    is_library = owner.__module__.startswith(("torch.", "cupy_rmsnorm."))
    names = [name for name in vars(owner) if name not in _NEVER_TRACED and not name.startswith("__")]
    names = [name for name in names if "forward" in name or not is_library]
    names = [*dict.fromkeys(["forward", *names, *({"__call__"} & vars(owner).keys())])]
    return [name for name in names if hasattr(getattr(owner, name, None), "__code__")]


def _layer_index(modules: Iterable[Module]) -> int | None:
    """A guess at which of a cache's layers is the block's. The trace refuses the block if it asks for another."""
    numbers = (vars(module).get(name) for module in modules for name in _INDEX_NAMES)
    return next((number for number in numbers if type(number) is int), None)
