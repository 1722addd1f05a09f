"""Running someone else's forward on a stand-in, and stopping it at the first thing that no norm of ours does.

It sees each torch operator, each call into a library, and each attribute that is read or written. The module itself is
never changed. The forward is told that its tensors are on a GPU, since only there would it be replaced.
"""

import collections
import copy
import functools
import inspect
import math
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from types import FrameType, FunctionType, MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._dispatch.garbage import no_collection
from . import autocast
from .internals import DYNAMOS_CALLBACK, PLUMBING_HOMES, autocast_widens_rms_norm
from .lengths import Length
from .reads import CONTAINERS, Reads, is_library, is_plain_value

_CASTS = "to type type_as float half bfloat16 double contiguous clone tensor ones ones_like new_ones"
_VIEWS = "view view_as reshape reshape_as flatten unflatten squeeze unsqueeze expand expand_as getitem"
_VIEWS += " permute transpose movedim"
_PRODUCTS = "mul multiply div truediv true_divide pow square sqrt rsqrt reciprocal"
# Each operator that an arithmetic can account for, and what it counts as if it may run only so often.
_OPERATORS = {
    **dict.fromkeys(f"{_CASTS} {_VIEWS} {_PRODUCTS}".split()),
    **dict.fromkeys(("mean", "sum", "var", "norm", "linalg_norm", "linalg_vector_norm", "normalize"), "reduction"),
    **dict.fromkeys(("rms_norm", "layer_norm", "group_norm"), "reduction"),
    "sub": "subtraction",
    **dict.fromkeys(("silu", "sigmoid"), "activation"),
    **dict.fromkeys(("add", "addcmul"), "addition"),
}
_ABOUT_SHAPE = ("shape", "size", "numel", "ndim", "dim")
_ABOUT_DTYPE = ("dtype", "is_floating_point", "is_complex", "itemsize", "element_size", "promote_types", "result_type")
_GPU = {"device": torch.device("cuda", 0), "is_cuda": True, "is_cpu": False, "is_meta": False, "get_device": 0}
# Python functions that a forward may call. Torch's operators among them are seen when they run.
_HARMLESS = ("torch", "contextlib", "functools", "typing", "abc")
_HARMLESS_PACKAGES = ("torch.nn", "torch.functional", "torch.amp", "torch.cuda.amp", "torch.overrides", *PLUMBING_HOMES)
_QUESTION = re.compile(r"_?(is|get|are)_")
_FIXED_ANSWERS = ("is_tensor", "is_floating_point", "is_complex", "is_scripting")
_EFFECTS = ("print", "open", "input", "next", "eval", "exec", "globals", "vars")


class Unrecognised(BaseException):
    """Says why a module is left alone. It passes through the forward's own `except Exception`."""


class Observer(TorchFunctionMode):
    """Runs one module's forward, as often as it is asked to.

    Over all its runs it gathers what the forward reads, and the least size that each axis must have.
    """

    def __init__(
        self, module: torch.nn.Module, original: type[torch.nn.Module], shape_of: Callable[[Tensor], tuple[int, ...]]
    ) -> None:
        super().__init__()
        self.module, self.original, self.shape_of = module, original, shape_of
        self.reads, self.reads_shape, self.reads_mode = Reads(), False, False
        self.least_sizes: dict[tuple[int, int], int] = {}
        self.called: set[str] = set()
        self.floor: float | None = None  # F.normalize's eps, which bounds the length and is not added to it
        self.groups: int | None = None  # those of F.group_norm
        self.autocasts = False  # set it to run the forward as CUDA's autocast would
        self.autocast_matters = False
        self.reads.may_call(original.forward)
        hooks = {"__getattribute__": lambda _, name: self._read(name), "__setattr__": lambda _, *a: self._write(*a)}
        hooks["__getattr__"] = hooks["__getattribute__"]
        metaclass: type[type] = type(original)
        self._stand_in: object = object.__new__(metaclass(original.__name__, (original,), hooks))

    @property
    def native(self) -> str | None:
        """The norm of torch's that the forward has called, if all else that it called is views."""
        others = self.called - set(_VIEWS.split())
        return others.pop() if others in ({"layer_norm"}, {"rms_norm"}, {"group_norm"}) else None

    def run(
        self,
        inputs: Sequence[Tensor],
        free_axes: list[int],
        draw: Callable[[str], Tensor],
        attributes: dict[str, object],
    ) -> tuple[Any, collections.Counter[str | None]]:
        """The output, or None if the forward raised, and how often each kind of operator ran.

        `draw` gives what stands for a tensor attribute, and `attributes` stand for others. Along `free_axes` the
        inputs' sizes would differ in real calls.
        """
        self._draw, self._attributes, self._shape, self._free_axes = draw, attributes, inputs[0].shape, free_axes
        self._counts: collections.Counter[str | None] = collections.Counter()
        self._copies: list[tuple[str, Any, Any]] = []
        self._known, self._objection, self._is_inside = {id(t): t for t in inputs}, "", False
        with no_collection():  # the finalisers that one runs would count as the forward's calls
            try:
                with self:
                    sys.setprofile(self._on_call)
                    output = self.original.forward(self._stand_in, *inputs)
            except Exception:  # someone else's code, on inputs that it may not be meant for
                output = None
            finally:
                sys.setprofile(None)
        if isinstance(output, Tensor):
            self._account_for([output])
        for path, given, value in self._copies:
            if len(given) != len(value) or given != value:
                self._refuse(f"changes its attribute {path}")
        if self._objection:
            raise Unrecognised(self._objection)
        return output, self._counts

    def _refuse(self, what: str) -> NoReturn:
        self._objection = f"its forward {what}"
        raise Unrecognised(self._objection)

    # ---- Attributes.

    def _read(self, name: str, owner: object = None, prefix: str = "") -> object:
        if name == "__class__" and owner is None:
            return self.original
        path, was_inside, self._is_inside = prefix + name, self._is_inside, True
        try:
            if path in self._attributes:
                self.reads_mode |= path == "training"
                return self._attributes[path]
            return self._standing_for(path, getattr(self.module if owner is None else owner, name))
        except AttributeError:
            if prefix:
                self._refuse(f"looks for {path}")
            self.reads.absent.add(path)
            raise
        finally:
            self._is_inside = was_inside

    def _standing_for(self, path: str, value: object) -> object:
        if isinstance(value, Tensor) and "." not in path:
            self.reads.tensors[path] = self.shape_of(value)
            tensor = self._draw(path)
            return self._known.setdefault(id(tensor), tensor)
        if isinstance(value, MethodType) and value.__self__ is self.module:
            self.reads.note(f"{path}.__func__", value.__func__)
            self.reads.may_call(value)
            return MethodType(value.__func__, self._stand_in)
        if isinstance(value, (Tensor, torch.nn.Module, MethodType, functools.partial)) or path.startswith("__dict"):
            self._refuse(f"uses {path}, which the kernels have no place for")
        if isinstance(value, CONTAINERS):
            self.reads.note(path, value)
            self._copies.append((path, given := copy.copy(value), value))
            return given
        if is_plain_value(value) or isinstance(value, (FunctionType, type)) or inspect.isbuiltin(value):
            self.reads.note(path, value)
            self.reads.may_call(value)
            return value
        # Of any other object, such as a configuration, only attributes can be watched.
        self.reads.note(f"{path}.__class__", type(value))
        refusals = dict.fromkeys(
            ("__bool__", "__eq__", "__call__", "__setattr__"), lambda *_: self._refuse(f"uses {path}")
        )
        return type("Watched", (), refusals | {"__getattr__": lambda _, name: self._read(name, value, f"{path}.")})()

    def _write(self, name: str, value: object) -> None:
        self._refuse(f"sets its attribute {name}")

    # ---- Calls.

    def _on_call(self, frame: FrameType, event: str, callee: Any) -> None:
        if self._is_inside or event not in ("call", "c_call"):
            return
        home = frame.f_globals.get("__name__") or ""
        if event == "c_call" and not is_library(home):
            is_builtin_method = isinstance(callee.__self__, (*CONTAINERS, tuple, str, int, float))
            owner = "builtins" if is_builtin_method else callee.__module__ or type(callee.__self__).__module__
            if isinstance(callee.__self__, type) and issubclass(callee.__self__, torch.autograd.Function):
                self._refuse("calls torch.autograd.function.apply")  # which is no longer Python's in torch 2.16
            is_harmless = owner.partition(".")[0] in ("torch", "builtins", "math", "_operator")
            self._judge_call(owner, callee.__name__, is_harmless and callee.__name__ not in _EFFECTS, callee)
        elif event == "call" and not is_library(home):
            self.reads.scan(frame.f_code, frame.f_globals)
        elif event == "call" and frame.f_back and not is_library(frame.f_back.f_globals.get("__name__")):
            # Torch's collectives come in a wrapper, which holds the function that has their name.
            name = getattr(frame.f_locals.get("func"), "__name__", frame.f_code.co_name)
            self._judge_call(home, name, _is_harmless(home) or (home, name) == DYNAMOS_CALLBACK)

    def _judge_call(self, home: str, name: str, is_harmless: bool, callee: object = None) -> None:
        if name in _FIXED_ANSWERS or isinstance(getattr(callee, "__self__", None), Tensor):
            return
        if _QUESTION.match(name):  # the run goes on, since what follows may be a better reason
            self._objection = f"its forward asks {home}.{name}, whose answer can change"
        elif not is_harmless:
            self._refuse(f"runs a collective, {name}" if "distributed" in home else f"calls {home}.{name}")

    # ---- Operators.

    def __torch_function__(
        self, function: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        if self._is_inside:
            return function(*args, **(kwargs or {}))
        self._is_inside = True
        try:
            name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
            return self._operator(name, function, args, kwargs or {})
        finally:
            self._is_inside = False

    def _operator(
        self, name: str, function: Callable[..., object], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> object:
        if name in _GPU and isinstance(args[0], Tensor):
            return _GPU[name]
        if name in _ABOUT_DTYPE or name == "device":
            return function(*args, **kwargs)
        if name in _ABOUT_SHAPE:
            return self._about_shape(name, function(*args, **kwargs), *args, *kwargs.values())
        is_reciprocal = name in ("__rdiv__", "__rtruediv__")
        name = re.sub(r"^__[ri]?(add|sub|mul|div|truediv|pow)__$", r"\1", name).strip("_")
        indices = _indices(name, args)
        if name not in _OPERATORS or not all(i is None or i is ... or i == slice(None) for i in indices):
            self._refuse(f"runs {'indexing' if indices else name}, which the kernels do not")
        if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
            self._refuse("turns autocast on")
        self._account_for([*args, *kwargs.values()])
        self._counts[_OPERATORS[name]] += 1
        self._counts["addition"] += name in ("rms_norm", "layer_norm", "group_norm")  # of eps
        self.called.add(name)
        if name == "normalize":
            self.floor = kwargs["eps"]
        if name == "group_norm":
            self.groups = args[1]
        if is_reciprocal or _is_widened_by_autocast(name):
            args, kwargs = [*map(self._widened, args)], {key: self._widened(value) for key, value in kwargs.items()}
        result = function(*map(_on_cpu, args), **{key: _on_cpu(value) for key, value in kwargs.items()})
        if not isinstance(result, Tensor):
            self._refuse(f"branches on {name}")
        if name == "squeeze" and (len(args) + len(kwargs) == 1 or result.ndim == args[0].ndim):
            self._note_least(self._free_axes, 2)  # it would drop an axis of another input
        self._known[id(result)] = result
        return result

    def _widened(self, value: object) -> object:
        if not (isinstance(value, Tensor) and value.itemsize == 2):
            return value
        self.autocast_matters = True
        return value.float() if self.autocasts else value

    def _account_for(self, values: Sequence[object]) -> None:
        if any(isinstance(value, Tensor) and id(value) not in self._known for value in values):
            self._refuse("uses a tensor that is neither its input nor its own")

    def _about_shape(self, name: str, answer: Any, tensor: Tensor, axis: int | None = None) -> object:
        self.reads_shape = True
        if name in ("ndim", "dim"):
            return answer
        # A probe's free sizes differ from each other and from the weight's, so a value says where it came from.
        free = {self._shape[axis]: frozenset([axis]) for axis in self._free_axes}
        width = math.prod(size for axis, size in enumerate(self._shape) if axis not in self._free_axes)
        is_fixed = functools.partial(_divides, width)
        lengths = [
            n if n not in free and is_fixed(n) else Length.of(n, free.get(n), self._compared) for n in tensor.shape
        ]
        if name == "numel":
            varies = any(isinstance(n, Length) for n in lengths)
            return Length.of(answer, frozenset(self._free_axes), self._compared) if varies else answer
        return torch.Size(lengths) if axis is None else lengths[axis]

    def _compared(self, axes: frozenset[int] | None, other: object) -> None:
        """Inputs that are empty, or one token long, can be sent to the module's own forward. Other lengths cannot."""
        if self._is_inside:
            return
        if not axes or type(other) is not int or other > 1:
            self._refuse("branches on the size of its input")
        self._note_least(axes, other + 1)

    def _note_least(self, axes: Iterable[int], least: int) -> None:
        for axis in axes:
            key = len(self._shape), axis
            self.least_sizes[key] = max(self.least_sizes.get(key, 0), least)


def _is_harmless(home: str) -> bool:
    packages = (*_HARMLESS_PACKAGES, __package__, "cupy_rmsnorm.torch._patch")
    return home in _HARMLESS or any(home == each or home.startswith(f"{each}.") for each in packages)


def _is_widened_by_autocast(name: str) -> bool:
    return autocast_widens_rms_norm() if name == "rms_norm" else name in autocast.WIDENED


def _indices(name: str, args: Sequence[object]) -> tuple[object, ...]:
    """Those of `x[...]`. Any other operator has none."""
    if name != "getitem":
        return ()
    return args[1] if isinstance(args[1], tuple) else (args[1],)


def _divides(whole: int, part: int) -> bool:
    return whole % part == 0


def _on_cpu(value: object) -> object:
    is_device = isinstance(value, torch.device) or (isinstance(value, str) and value.startswith("cuda"))
    return torch.device("cpu") if is_device else value
