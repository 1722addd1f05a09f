"""Everything about a call that is not an array, and its checks."""

import ast
import functools
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar, get_args

import numpy as np

from .dtypes import FLOATS, FP8, accumulator, dtype_name

Rounding = Literal["once", "before_weight"]
GateActivation = Literal["silu", "swish", "sigmoid"]
PostActivation = Literal["silu", "relu"]
Fp8Format = Literal["e4m3", "e5m2"]
ScaleFormat = Literal["float32", "e8m0", "e8m0_tiled"]

_T = TypeVar("_T")
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


class Options(NamedTuple):
    """Exported programs store these by name and leave out the defaults, so neither may change."""

    axis: tuple[int, ...] | None = (-1,)  # None: every axis
    eps: float | None = None  # None: the machine epsilon of the sums
    weight_offset: float = 0.0
    rounding: Rounding = "once"
    out_dtype: str | None = None
    centered: bool = False
    activation: GateActivation | None = None  # of the gate
    gate_first: bool = False
    residual_dtype: str | None = None  # of the total
    fp8: Fp8Format | None = None
    block_size: int | None = None
    memory_efficient: bool = False  # backward is given y in place of x
    dx_dtype: str | None = None
    dresidual_dtype: str | None = None
    post_activation: PostActivation | None = None
    stepwise: bool = False  # round after each step, as eager code does
    interleaved: bool = False
    rotary_dim: int | None = None  # None: the tables' width
    power_of_two: bool = False  # of the FP8 scales
    skips_norm: bool = False  # rstd is 1, for a step that has no norm next to it
    rotate_first: bool = False
    sums_squares: bool = False  # in place of taking their mean, which is L2 normalisation
    # Of GroupNorm. `axis` is then the channels, and each group takes in all axes but the first.
    groups: int | None = None
    wide_dtype: str | None = None  # the steps round as they would for a y of this dtype, which is narrowed last
    # The order of a result's axes in memory, outermost first. None: as x's, or going backward as the saved input's.
    y_order: tuple[int, ...] | None = None
    total_order: tuple[int, ...] | None = None
    dx_order: tuple[int, ...] | None = None
    scale_format: ScaleFormat = "float32"
    skips_tokens: bool = False  # where a rotation's sine is infinite, the values pass as they are
    clamp: bool = False  # eps is the least length of a row, as in F.normalize, and is not added to its squares
    rounds_length: bool = False  # a clamped length is rounded to x's dtype, as F.normalize does in 16 bits
    rounds_unit_vector: bool = False  # x / length is rounded to x's dtype, and then multiplied by the root of the width
    starts_stream: bool = False  # there is no residual yet, so the total is x
    keeps_total_wide: bool = False  # the sum is normalised as it was before it was rounded to the total's dtype
    copy_dtype: str | None = None  # y is written in this dtype too
    copy_order: tuple[int, ...] | None = None  # as y_order

    @property
    def gates_after(self) -> bool:
        return self.activation is not None and not self.gate_first

    @property
    def fp8_dtype(self) -> str | None:
        return self.fp8 and FP8[self.fp8]

    @property
    def tiles_scales(self) -> bool:
        return self.scale_format == "e8m0_tiled"

    @property
    def bare(self) -> "Options":
        """Those that say how xhat follows from what is normalised."""
        names = ("axis", "eps", "centered", "sums_squares", "groups", "clamp", "rounds_length")
        return Options(**{name: getattr(self, name) for name in names})

    def order_of(self, result: str, rank: int) -> tuple[int, ...] | None:
        """The one that is asked for. It does not apply once vmap has added an axis."""
        order: tuple[int, ...] | None = getattr(self, f"{result}_order", None)
        return order if order and sorted(order) == list(range(rank)) else None

    def eps_for(self, normalised_dtype: str) -> float:
        return float(np.finfo(accumulator(normalised_dtype)).eps) if self.eps is None else self.eps

    @property
    def text(self) -> str:
        """What `from_text` reads, as in "{'eps': 1e-06}"."""
        return repr({name: value for name, value in self._asdict().items() if value != self._field_defaults[name]})


@functools.lru_cache(maxsize=1024)
def from_text(text: str) -> Options:
    given = ast.literal_eval(text)
    if unknown := set(given) - set(Options._fields):
        raise ValueError(f"options has {', '.join(sorted(unknown))}, which this version of cupy_rmsnorm does not know")
    return checked_options(**given)


def checked_options(**given: object) -> Options:
    """Options from a caller's values, each converted to its plain type or refused by name."""
    # The cache tells 1 from 1.0 and True, but not inside a tuple.
    if not isinstance(axes := given.get("axis"), tuple) or all(type(axis) is int for axis in axes):
        try:
            return _checked(**given)
        except TypeError:  # an unhashable value, or a refusal that this raises again
            pass
    return _checked.__wrapped__(**given)


def backward_options(**given: object) -> Options:
    """Backward takes all of its forward's options. Those that only shaped the forward's results are dropped."""
    return _without_forwards_own(checked_options(**given))


@functools.lru_cache(maxsize=256)
def _without_forwards_own(options: Options) -> Options:
    """Backward needs eps only with a clamp, to find the rows whose length was raised to it."""
    return options._replace(eps=options.eps if options.clamp else None, out_dtype=None, residual_dtype=None)


def integers(name: str, value: Any) -> tuple[int, ...]:
    """An int, or a sequence of them, as a tuple."""
    items = value if isinstance(value, Sequence) or np.ndim(value) == 1 else (value,)
    try:
        if not any(isinstance(item, (bool, np.bool_)) for item in items):
            return tuple(operator.index(item) for item in items)
    except TypeError:
        pass
    raise TypeError(f"{name} is {value!r}; it must be an int or a tuple of ints")


def one_of(name: str, value: object, allowed: Sequence[_T]) -> _T:
    for candidate in allowed:
        if isinstance(value, (str, numbers.Integral, np.bool_, type(None))) and value == candidate:
            return candidate
    raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(map(repr, allowed))}")


def _real(name: str, value: object, least: float) -> float:
    if isinstance(value, (np.ndarray, np.generic)) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}; it must be a Python or NumPy number")
    if not least <= float(value) <= _LARGEST_FLOAT32:
        raise ValueError(f"{name} is {value!r}; it must be from {least:.2g} to {_LARGEST_FLOAT32:.2g}")
    return float(value)


def _axes(name: str, value: object) -> tuple[int, ...] | None:
    return None if value is None else integers(name, value)


def _integer(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {value!r}; it must be an int")
    return int(value)


def _rotary_dim(name: str, value: object) -> int | None:
    if value is None:
        return None
    width = _integer(name, value)
    if width < 2 or width % 2:
        raise ValueError(f"{name} is {value!r}; it must be even and positive")
    return width


def _gate_activation(name: str, value: object) -> str:
    activation: str = one_of(name, value, get_args(GateActivation))
    return "silu" if activation == "swish" else activation


def _count(name: str, value: object) -> int:
    count = _integer(name, value)
    if count < 1:
        raise ValueError(f"{name} is {value!r}; it must be positive")
    return count


def _float_dtype(name: str, value: object) -> str | None:
    if value is None:
        return None
    try:
        if (found := dtype_name(value)) in FLOATS:
            return found
    except TypeError:
        pass
    raise TypeError(f"{name} is {value!r}; it must be one of {', '.join(FLOATS)}")


DTYPE_OPTIONS = tuple(name for name in Options._fields if name.endswith("_dtype"))
_FLAGS = [name for name, default in Options._field_defaults.items() if default is False]
_CHECKS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("axis", "y_order", "total_order", "dx_order", "copy_order"), _axes),
    "eps": functools.partial(_real, least=0.0),
    "weight_offset": functools.partial(_real, least=-_LARGEST_FLOAT32),
    "rounding": functools.partial(one_of, allowed=get_args(Rounding)),
    "activation": _gate_activation,
    "post_activation": functools.partial(one_of, allowed=(None, *get_args(PostActivation))),
    "rotary_dim": _rotary_dim,
    "groups": _count,
    "fp8": functools.partial(one_of, allowed=get_args(Fp8Format)),
    "block_size": functools.partial(one_of, allowed=(None, 32, 64, 128)),
    "scale_format": functools.partial(one_of, allowed=get_args(ScaleFormat)),
    **dict.fromkeys(DTYPE_OPTIONS, _float_dtype),
    **dict.fromkeys(_FLAGS, functools.partial(one_of, allowed=(False, True))),
}


@functools.lru_cache(maxsize=256, typed=True)
def _checked(**given: object) -> Options:
    return Options(**{name: _CHECKS[name](name, value) for name, value in given.items()})
