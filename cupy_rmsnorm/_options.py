"""Everything about a call that is not an array, and its checks."""

import functools
import numbers
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ._dtypes import FLOATS, FP8, dtype_name

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


class Options(NamedTuple):
    axis: tuple[int, ...] | None = (-1,)  # None: every axis
    eps: float = 0.0
    weight_offset: float = 0.0
    rounding: str = "once"
    out_dtype: str | None = None
    centered: bool = False
    activation: str | None = None
    gate_first: bool = False
    residual_dtype: str | None = None  # of the total going forward, of dresidual going backward
    fp8: str | None = None
    block_size: int | None = None
    dx_dtype: str | None = None
    from_output: bool = False  # backward is given y in place of x

    @property
    def gates_after(self) -> bool:
        return self.activation is not None and not self.gate_first


def checked_options(**given: Any) -> Options:
    """Options from a caller's values, each converted to its plain type or refused by name."""
    try:
        return _checked(**given)
    except TypeError:  # an unhashable value, or a refusal that this raises again
        pass
    return _checked.__wrapped__(**given)


def integers(name: str, value: Any) -> tuple[int, ...]:
    """An int, or a sequence of them, as a tuple."""
    items = value if isinstance(value, Sequence) or np.ndim(value) == 1 else (value,)
    try:
        if not any(isinstance(item, (bool, np.bool_)) for item in items):
            return tuple(operator.index(item) for item in items)
    except TypeError:
        pass
    raise TypeError(f"{name} is {value!r}; it must be an int or a tuple of ints")


def one_of(name: str, value: Any, allowed: Sequence[Any]) -> Any:
    for candidate in allowed:
        if isinstance(value, (str, numbers.Integral, np.bool_, type(None))) and value == candidate:
            return candidate
    raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(map(repr, allowed))}")


def _real(name: str, value: Any, least: float) -> float:
    if isinstance(value, (np.ndarray, np.generic)) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}; it must be a Python or NumPy number")
    if not least <= float(value) <= _LARGEST_FLOAT32:
        raise ValueError(f"{name} is {value!r}; it must be from {least:.2g} to {_LARGEST_FLOAT32:.2g}")
    return float(value)


def _float_dtype(name: str, value: Any) -> str | None:
    if value is None:
        return None
    try:
        if (found := dtype_name(value)) in FLOATS:
            return found
    except TypeError:
        pass
    raise TypeError(f"{name} is {value!r}; it must be one of {', '.join(FLOATS)}")


_CHECKS: dict[str, Any] = {
    "axis": lambda name, value: None if value is None else integers(name, value),
    "eps": functools.partial(_real, least=0.0),
    "weight_offset": functools.partial(_real, least=-_LARGEST_FLOAT32),
    "rounding": functools.partial(one_of, allowed=("once", "before_weight")),
    "activation": functools.partial(one_of, allowed=("silu", "sigmoid")),
    "fp8": lambda name, value: FP8[one_of(name, value, tuple(FP8))],
    "block_size": functools.partial(one_of, allowed=(None, 64, 128)),
    **dict.fromkeys(("out_dtype", "residual_dtype", "dx_dtype"), _float_dtype),
    **dict.fromkeys(("centered", "gate_first", "from_output"), functools.partial(one_of, allowed=(False, True))),
}


@functools.lru_cache(maxsize=256, typed=True)
def _checked(**given: Any) -> Options:
    return Options(**{name: _CHECKS[name](name, value) for name, value in given.items()})
