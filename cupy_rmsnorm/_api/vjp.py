"""A function's result together with its backward."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from types import ModuleType
from typing import Any, NamedTuple

from .._arrays.copies import copy_of
from .._help.docstrings import documented
from .._spec.options import one_of
from . import gate, groups, l2, modulation, plain, residual, rotation


class _Pair(NamedTuple):
    """A function's `_forward` and `_backward` forms."""

    forward: Callable[..., Any]
    backward: Callable[..., Any]
    signature: inspect.Signature  # the function's own
    backwards_names: Collection[str]  # of its parameters


def _pairs_in(module: ModuleType) -> Iterator[tuple[Callable[..., Any], _Pair]]:
    """Each function there that has gradients, which is each that has a `_backward`."""
    names = vars(module)
    for name, function in names.items():
        if backward := names.get(f"{name}_backward"):
            forward, signature = names[f"{name}_forward"], inspect.signature(function)
            yield function, _Pair(forward, backward, signature, inspect.signature(backward).parameters)


_MODULES = (gate, groups, l2, modulation, plain, residual, rotation)
_PAIRS = {function: pair for module in _MODULES for function, pair in _pairs_in(module)}
_READ_ARRAYS = ("x", "total", "gate", "cos", "sin", "weight", "bias", "scale", "x_scale")  # backward's parameters


@documented(
    {},
    function="an array function that has a gradient, such as rms_norm, or a functools.partial of one.",
    args="its arrays.",
    copy="has backward keep copies of the arrays that it reads, so that the arguments and the total may be changed "
    "in place. With False it keeps the arrays themselves, which must then not change until it has run.",
    kwargs="its options, but for the arrays to write into.",
)
def vjp(
    function: Callable[..., Any], /, *args: Any, copy: bool = True, **kwargs: Any
) -> tuple[Any, Callable[..., Any]]:
    """Calls an array function, and returns its result together with its backward.

    Returns:
        (result, backward). backward(dy, out=None) gives the gradients, as the function's `_backward` does.
        After a residual add the result is (y, total) and the call is backward(dy, dtotal), with None for
        one that went unused.

    Example:
        >>> import cupy as cp, cupy_rmsnorm
        >>> y, backward = cupy_rmsnorm.vjp(cupy_rmsnorm.rms_norm, cp.asarray([[1.0, 7.0]]), cp.ones(2))
        >>> backward(cp.ones_like(y)).dweight.round(3).tolist()
        [0.2, 1.4]
    """
    copy = one_of("copy", copy, (False, True))
    while isinstance(function, functools.partial):
        args, kwargs = (*function.args, *args), function.keywords | kwargs
        function = function.func
    if not any(function is each for each in _PAIRS):
        known = ", ".join(sorted(each.__name__ for each in _PAIRS))
        raise TypeError(
            f"function is {getattr(function, '__name__', function)!r}; it must be one of cupy_rmsnorm's {known}, "
            "or a functools.partial of one"
        )
    forward, backward, signature, backwards_names = _PAIRS[function]
    given = signature.bind(*args, **kwargs).arguments
    for name in ("out", "residual_out"):
        if given.pop(name, None) is not None:
            raise TypeError(f"{name} is given, but vjp writes into no argument, since backward may need it")

    # Between y and rstd come the total and then the mean, each only if the function has one.
    y, *rest, rstd = forward(*args, **kwargs)
    has_total = "residual" in given
    kept = {**given, "rstd": rstd, "dx_dtype": getattr(given["x"], "dtype", None)}
    kept.update(zip(("total", "mean") if has_total else ("mean",), rest, strict=False))
    if has_total and given.get("x_scale") is None:
        del kept["x"]  # backward reads the total, and needs x only for x_scale's gradient
    kept = {name: value for name, value in kept.items() if name in backwards_names}
    if copy:
        kept |= {name: copy_of(name, kept[name]) for name in _READ_ARRAYS if kept.get(name) is not None}

    def gradients(dy: Any, *, out: Any = None) -> Any:
        return backward(dy, **kept, out=out)

    def gradients_with_total(dy: Any, dtotal: Any = None, *, out: Any = None) -> Any:
        return backward(dy, dtotal, **kept, out=out)

    return ((y, rest[0]), gradients_with_total) if has_total else (y, gradients)
