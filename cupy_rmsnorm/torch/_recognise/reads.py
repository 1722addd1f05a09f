"""What a forward read besides its input: attributes, globals and closures. Our probe holds until they change."""

import copy
import dis
import enum
import numbers
import operator
import sys
import types
from typing import Any, NamedTuple

import torch

_ABSENT = object()
_PLAIN = (type(None), numbers.Number, str, bytes, torch.dtype, torch.device, enum.Enum)
CONTAINERS = (list, dict, set)


def is_plain_value(value: object) -> bool:
    return isinstance(value, _PLAIN) or (isinstance(value, tuple) and all(map(is_plain_value, value)))


def is_library(module_name: str | None) -> bool:
    """Whether the module is torch's, Python's or ours, and so holds no settings of a model."""
    package = (module_name or "").partition(".")[0]
    return package in ("torch", "cupy_rmsnorm") or package in sys.stdlib_module_names


def _follow(value: object, path: tuple[str, ...]) -> object:
    for name in path:
        value = getattr(value, name, _ABSENT)
    return value


class OutsideValue(NamedTuple):
    """A value that the forward can reach through a global name or through its closure."""

    holder: Any  # a dict of globals, or a closure's cell
    name: str | None  # in that dict
    path: tuple[str, ...]  # the attributes that follow
    value: object  # what was there during the probe


class Reads:
    """It is filled while the forward runs on probes."""

    def __init__(self) -> None:
        self.attributes: dict[str, object] = {}  # by dotted path
        self.absent: set[str] = set()
        self.tensors: dict[str, tuple[int, ...]] = {}  # their shapes
        self.constants: list[float] = []  # written in the code
        self.outside: list[OutsideValue] = []
        self._cells: dict[types.CodeType, dict[str, types.CellType]] = {}
        self._scanned: set[types.CodeType] = set()

    def note(self, path: str, value: object) -> None:
        self.attributes.setdefault(path, copy.copy(value) if isinstance(value, CONTAINERS) else value)

    def may_call(self, function: object) -> None:
        """A frame does not show its closure's cells, so they are noted when the function is first seen."""
        while isinstance(function := getattr(function, "__func__", function), types.FunctionType):
            code = function.__code__
            self._cells[code] = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
            function = getattr(function, "__wrapped__", None)

    def scan(self, code: types.CodeType, names: dict[str, object]) -> None:
        """Note each value that code with these globals can reach, whether or not this run takes that branch."""
        if code in self._scanned:
            return
        self._scanned.add(code)
        self.constants += [value for value in code.co_consts if type(value) is float]
        steps, cells = list(dis.get_instructions(code)), self._cells.get(code, {})
        for at, step in enumerate(steps):
            later = [each.argval if each.opname in ("LOAD_ATTR", "LOAD_METHOD") else None for each in steps[at + 1 :]]
            if step.opname.endswith("_GLOBAL") and step.argval in names:
                self._reach(names, step.argval, names[step.argval], later)
            elif step.opname.endswith("_DEREF") and step.argval in cells:
                self._reach(cells[step.argval], None, getattr(cells[step.argval], "cell_contents", None), later)

    def _reach(self, holder: object, name: str | None, value: object, attributes: list[str | None]) -> None:
        path: tuple[str, ...] = ()
        for attribute in attributes:
            if isinstance(value, types.ModuleType) and is_library(value.__name__):
                return
            if isinstance(value, types.FunctionType):
                self.may_call(value)
            if is_plain_value(value) or isinstance(value, (*CONTAINERS, types.FunctionType)):
                # A subclass may build its values as they are read, as transformers' table of activations does.
                seen = dict(dict.items(value)) if isinstance(value, dict) else copy.copy(value)
                return self.outside.append(OutsideValue(holder, name, path, seen))
            if attribute is None or isinstance(value, torch.Tensor) or not hasattr(value, attribute):
                return
            value, path = getattr(value, attribute), (*path, attribute)


class ReadsCheck:
    """The test that a module would read the same things again."""

    def __init__(self, reads: Reads) -> None:
        self._paths = [tuple(path.split(".")) for path in reads.attributes]
        self._values = tuple(reads.attributes.values())
        # The extra name makes the result a tuple however few the others are.
        self._read = operator.attrgetter(*reads.attributes, "__doc__", "__doc__")
        self._absent, self._outside = tuple(reads.absent), tuple(reads.outside)
        self.tensors = tuple(reads.tensors.items())

    def settings_hold(self, module: torch.nn.Module) -> bool:
        try:
            if self._read(module)[:-2] != self._values:
                return False
            return not (self._absent or self._outside) or self._rest_holds(module)
        except (AttributeError, RuntimeError, ValueError):  # it is gone, or has become an array
            return False

    def settings_hold_traced(self, module: torch.nn.Module) -> bool:
        """`settings_hold` in steps that Dynamo can follow, so that they become guards of the compiled code."""
        for number, path in enumerate(self._paths):
            is_method = path[-1] == "__func__" and path[0] not in module.__dict__
            found = getattr(type(module), path[0], None) if is_method else _follow(module, path)
            if isinstance(found, torch.Tensor) or not _same(found, self._values[number]):
                return False
        return self._rest_holds(module)

    def _rest_holds(self, module: torch.nn.Module) -> bool:
        for name in self._absent:
            if hasattr(module, name):
                return False
        for holder, key, path, value in self._outside:
            if not _same(_follow(holder.cell_contents if key is None else holder.get(key), path), value):
                return False
        return True


def _same(a: object, b: object) -> bool:
    return a == b if isinstance(b, (int, float, str, tuple, torch.device, *CONTAINERS)) else a is b
