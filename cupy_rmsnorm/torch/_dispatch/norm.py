"""All that a torch call says besides its tensors, checked once for each set of raw arguments."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from ..._spec.options import DTYPE_OPTIONS, checked_options, integers
from .internals import constant_under_dynamo

_T = TypeVar("_T")


class NormSettings(NamedTuple):
    shape: tuple[int, ...]  # normalized_shape
    options: str  # Options.text
    axis: int | None = None  # where the shape starts, if it is not x's last sizes


def norm_settings(shape: Any, /, **options: Any) -> NormSettings:
    """From normalized_shape and any fields of `Options`. A repeated call costs one lookup."""
    if is_dynamo_compiling():
        sizes = (shape,) if isinstance(shape, (int, torch.SymInt)) else tuple(shape)
        constants = {name: specialised(value) for name, value in options.items()}
        return NormSettings(sizes, _options_text(len(sizes), **constants), constants.get("axis"))
    try:
        return _known_norm(*shape, **options) if isinstance(shape, (tuple, list)) else _known_norm(shape, **options)
    except TypeError:  # an unhashable or traced value, or a refusal that the next line raises again
        pass
    return _checked_norm(shape, options)


def settings_along(x: torch.Tensor, axis: object, /, **options: Any) -> NormSettings:
    """For a norm over any axes of x, whatever their sizes."""
    axes = tuple(axis) if isinstance(axis, (tuple, list)) else (axis,)
    if not axes or not all(isinstance(each, numbers.Integral) and not isinstance(each, bool) for each in axes):
        raise TypeError(f"axis is {axis!r}; it must be an int or a tuple of ints")
    if isinstance(x, torch.Tensor) and not all(-x.ndim <= each < x.ndim for each in axes):
        raise ValueError(f"axis is {axis}, out of range for input of shape {tuple(x.shape)}")
    if axes == (-1,):
        return norm_settings(x.shape[-1], **options)
    return norm_settings(x.shape[axes[0]], axis=axes[0], other_axes=axes[1:], **options)


@functools.lru_cache(maxsize=1024, typed=True)
def _known_norm(*sizes: object, **options: object) -> NormSettings:
    """The shape comes unpacked, so that the cache tells (8,) from (8.0,) as it tells 1.0 from True."""
    if not all(isinstance(size, numbers.Integral) for size in sizes):
        raise TypeError
    return _checked_norm(sizes, options)


def _by_position(*names: str) -> Callable[..., NormSettings]:
    """`norm_settings` with these options in this order. Keywords would add a tenth to a small call's host time."""

    @functools.lru_cache(maxsize=1024, typed=True)
    def known(*values: object) -> NormSettings:
        return _known_norm(*values[len(names) :], **dict(zip(names, values, strict=False)))

    def make(shape: Any, *values: Any) -> NormSettings:
        if not is_dynamo_compiling():
            try:
                return known(*values, *shape) if isinstance(shape, (tuple, list)) else known(*values, shape)
            except TypeError:
                pass
        return norm_settings(shape, **{name: values[number] for number, name in enumerate(names)})

    return make


def _checked_norm(shape: Any, options: dict[str, Any]) -> NormSettings:
    sizes = tuple(shape) if isinstance(shape, (tuple, list)) else (shape,)
    if not any(isinstance(size, (torch.SymInt, torch.fx.Proxy)) or _is_traced(size) for size in sizes):
        sizes = integers("normalized_shape", shape)
    return NormSettings(sizes, _options_text(len(sizes), **options), options.get("axis"))


def _is_traced(size: object) -> bool:
    return isinstance(size, torch.Tensor) and torch.jit.is_tracing()


def specialised(value: _T) -> _T:
    """Dynamo may hold a number as a symbol. Taking it apart makes it a constant, with a guard."""
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        return value
    constant = math.ldexp(*math.frexp(value))
    return int(constant) if isinstance(value, int) else constant  # type: ignore[return-value]


@constant_under_dynamo
def _options_text(
    dims: int, eps: object = None, axis: object = None, other_axes: tuple[int, ...] = (), **options: object
) -> str:
    for name in DTYPE_OPTIONS:
        if not isinstance(options.get(name), (torch.dtype, type(None))):
            raise TypeError(f"{name} is {options[name]!r}; it must be a torch.dtype")
    if eps is not None:
        options["eps"] = eps
    if axis is not None and (isinstance(axis, bool) or not isinstance(axis, numbers.Integral)):
        raise TypeError(f"axis is {axis!r}; it must be an int: where normalized_shape starts")
    start = -dims if axis is None else int(axis)
    return checked_options(axis=(*range(start, start + dims), *other_axes), **options).text


CENTERED, RMS = True, False
HAS_RESIDUAL = False  # as the value of `starts_stream`
_COMMON = ("eps", "weight_offset", "rounding", "out_dtype", "memory_efficient", "centered", "axis")
plain_norm = _by_position(*_COMMON, "post_activation")
added_norm = _by_position(*_COMMON, "residual_dtype", "starts_stream")
