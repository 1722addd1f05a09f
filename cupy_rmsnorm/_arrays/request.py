"""What a public array function asks for. The kernels answer it, and so does the reference."""

import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, get_args

from .._help.docstrings import set_signature
from .._spec.operands import ARGUMENTS, OPERANDS
from .._spec.options import Options, backward_options, checked_options
from . import forwards
from .run import run

_P = ParamSpec("_P")
_R = TypeVar("_R")


@dataclasses.dataclass(slots=True)
class ArrayRequest(Generic[_R]):
    options: Options
    arrays: Mapping[str, object]  # by operand; None where absent
    results: tuple[str, ...]
    labels: Mapping[str, str]
    returned: Callable[[dict[str, Any]], _R]  # from the results by name


def forward(results: tuple[str, ...], arrays: Mapping[str, object], **options: object) -> ArrayRequest[Any]:
    """Without `centered`, a mean among the results is returned as None."""
    require(arrays, "gate", "cos", "sin")
    if "total" in results and arrays["residual"] is None:
        options["starts_stream"] = True
    checked = checked_options(**options)
    if checked.centered or "mean" not in results:
        return ArrayRequest(checked, arrays, results, ARGUMENTS, operator.itemgetter(*results))
    computed = tuple(name for name in results if name != "mean")
    return ArrayRequest(checked, arrays, computed, ARGUMENTS, lambda found: tuple(map(found.get, results)))


def backward(
    kind: type[NamedTuple], arrays: Mapping[str, object], x_label: str = "x", out: object = None, **options: object
) -> ArrayRequest[Any]:
    """`kind` is the named tuple of gradients. Each is computed unless its operand is None."""
    checked, names = backward_options(**options), _gradient_names(kind)
    require(arrays, "rstd", "gate", "cos", "sin")
    if checked.centered:
        require(arrays, "mean")
    if arrays.get("dtotal") is None:
        require(arrays, "dy")
    if arrays.get("mean") is not None and not checked.centered:
        raise ValueError("mean is given, but centered is False")
    if arrays.get("x_scale") is not None and arrays["branch"] is None:
        raise TypeError("x is None; the gradient of x_scale needs it")
    results = tuple(name for name in names if arrays.get(str(OPERANDS[name].gradient_of), ...) is not None)

    def returned(found: dict[str, object]) -> object:
        return kind._make(map(({"dresidual": found["dx"]} | found).get, names))

    if out is not None:
        arrays = {**arrays, **_outputs(kind, out, results, scales_x=arrays.get("x_scale") is not None)}
    return ArrayRequest(checked, arrays, results, _backward_labels(x_label), returned)


@functools.cache
def _backward_labels(x_label: str) -> dict[str, str]:
    gradients = {name: f"out.{ARGUMENTS.get(name, name)}" for name, each in OPERANDS.items() if each.gradient_of}
    return ARGUMENTS | gradients | {"x": x_label, "branch": "x"}


def _outputs(kind: type[NamedTuple], out: object, results: tuple[str, ...], scales_x: bool) -> dict[str, object]:
    if not isinstance(out, tuple):
        return {"dx": out}
    if len(out) != len(kind._fields):
        raise ValueError(f"out has {len(out)} entries; it must have one for each of {', '.join(kind._fields)}")
    given = {name: array for name, array in zip(_gradient_names(kind), out, strict=True) if array is not None}
    for name in given.keys() - {*results}:
        raise ValueError(f"{_backward_labels('x')[name]} is given, but what it is the gradient of is None")
    if "dresidual" in given and given["dresidual"] is given.get("dx") and not scales_x:
        given["dresidual"] = None
    return given


@functools.cache
def _gradient_names(kind: type[NamedTuple]) -> tuple[str, ...]:
    operands = {argument: name for name, argument in ARGUMENTS.items()}
    return tuple(operands.get(field, field) for field in kind._fields)


def require(arrays: Mapping[str, object], *names: str) -> None:
    for name in names:
        if arrays.get(name, ...) is None:
            raise TypeError(f"{name} is None; it must be an array")


def answered(ask: Callable[_P, ArrayRequest[_R]]) -> Callable[_P, _R]:
    """Turns a function that makes a request into one that returns the answer. `__wrapped__` is the first."""

    @functools.wraps(ask)
    def function(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        request = ask(*args, **kwargs)
        options, arrays, results = request.options, request.arrays, request.results
        if "rstd" in arrays:
            forwards.check(options, arrays, request.labels)
        found = run(options, arrays, results, request.labels)
        if "rstd" in results:
            forwards.remember(options, arrays, found)
        return request.returned(found)

    signature = inspect.signature(ask)
    (answer,) = get_args(signature.return_annotation)
    set_signature(function, signature.replace(return_annotation=answer))
    return function
