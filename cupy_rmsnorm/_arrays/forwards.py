"""Checking a backward call against the forward call that it belongs to.

A forward is remembered beside the statistics that it returned, for as long as those live. Only weak references to its
arrays are kept. A backward that is given copies of the statistics cannot be checked.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from .._spec.operands import ARGUMENTS, OPERANDS
from .._spec.options import Options
from .kinds import shape_of

# The options that backward's arithmetic depends on.
_OPTIONS = (
    "centered", "groups", "axis", "weight_offset", "rounding", "post_activation", "activation", "gate_first",
    "stepwise", "interleaved", "rotary_dim", "rotate_first", "sums_squares", "clamp",
)  # fmt: skip
_options_of = operator.itemgetter(*map(Options._fields.index, _OPTIONS))
# The inputs that both directions take. Leaving one out, or adding one, changes the gradients if backward reads it.
_SHARED_INPUTS = ("gate", "cos", "sin", "weight", "bias", "gain", "shift", "x_scale")
_STATISTICS = ("rstd", "mean")
# Each operand's name in backward and in forward. Backward calls what was normalised x.
_SAME_NAMES = [(name, name) for name in (*_STATISTICS, *_SHARED_INPUTS)]
_NAMES, _NAMES_AFTER_AN_ADD = [("x", "x"), *_SAME_NAMES], [("x", "total"), ("branch", "x"), *_SAME_NAMES]
_NAMES_OF_THE_ADD_ALONE = [("branch", "x"), ("x_scale", "x_scale")]  # if y went unused, the norm does not matter

Reference = Callable[[], object]  # it gives None once the array is gone
# By the id of each statistic that a forward returned: that call's options, and its inputs and results by operand.
_forwards: dict[int, tuple[Options, dict[str, Reference]]] = {}


def _gone() -> None:
    """Stands for an array that was overwritten, or that cannot be referred to weakly, as a list cannot."""


def remember(options: Options, given: Mapping[str, object], found: Mapping[str, object]) -> None:
    arrays: dict[str, Reference] = {}
    for name, array in given.items():
        if array is not None:
            try:
                arrays[name] = weakref.ref(array)
            except TypeError:
                arrays[name] = _gone
    for name, array in found.items():
        if name in arrays:  # the caller gave this output, and an input that it overwrote is not what backward needs
            arrays |= {each: _gone for each, other in given.items() if other is array and each not in found}
        elif not type(array).__weakrefoffset__:
            return
        elif name in _STATISTICS:
            # When the statistic dies, its reference is handed to `pop`, which takes that for a default.
            arrays[name] = weakref.ref(array, functools.partial(_forwards.pop, id(array)))
            _forwards[id(array)] = options, arrays
        else:
            arrays[name] = weakref.ref(array)


def check(options: Options, given: Mapping[str, Any], labels: Mapping[str, str]) -> None:
    """Raises ValueError if this backward would not give the gradients of the forward that its statistics come from."""
    forward = _forwards.get(id(given["rstd"])) or _forwards.get(id(given.get("mean")))
    if forward is None:
        return
    forwards_options, arrays = forward
    names = _NAMES_AFTER_AN_ADD if "total" in arrays else _NAMES
    if given["dy"] is None:
        names = _NAMES_OF_THE_ADD_ALONE
    elif _options_of(options) != _options_of(forwards_options):
        _check_options(options, forwards_options, given, labels)
    if options.clamp and options.eps != forwards_options.eps:  # it tells which rows were clamped
        raise _other_option("eps", options.eps, forwards_options.eps)
    for name, own_name in names:
        if own_name in arrays:
            if (array := given.get(name)) is None or array is not arrays[own_name]():
                _check_array(name, own_name, options, given, labels, arrays)
        elif name in given and given[name] is not None:
            _check_array(name, own_name, options, given, labels, arrays)


def _check_options(options: Options, forwards: Options, given: Mapping[str, Any], labels: Mapping[str, str]) -> None:
    for name in _OPTIONS:
        here, there = getattr(options, name), getattr(forwards, name)
        if here != there and _meaning(name, here, given, labels) != _meaning(name, there, given, labels):
            if name == "sums_squares":
                raise ValueError("l2_norm's forward and backward go only with each other, and not with another norm's")
            raise _other_option("channel_axis" if name == "axis" and options.groups else name, here, there)


def _other_option(label: str, here: object, there: object) -> ValueError:
    return ValueError(
        f"{label} is {_shown(here)} here, but was {_shown(there)} in the forward that returned these "
        "statistics. Call that function's own backward with the same options, or use vjp"
    )


def _meaning(name: str, value: Any, given: Mapping[str, Any], labels: Mapping[str, str]) -> object:
    """Two options have more than one way to say the same."""
    if name == "axis":
        rank = len(shape_of(labels["x"], given["x"]))
        return set(range(rank)) if value is None else {axis + rank if axis < 0 else axis for axis in value}
    if name == "rotary_dim" and value is None and "cos" in given:
        return shape_of("cos", given["cos"])[-1]
    return value


def _shown(value: object) -> str:
    return repr(value[0] if isinstance(value, tuple) and len(value) == 1 else value)


def _check_array(
    name: str, own_name: str, options: Options, given: Mapping[str, Any], labels: Mapping[str, str],
    arrays: Mapping[str, Reference],
) -> None:  # fmt: skip
    """For an operand that is not the forward's own array. It may be a copy, so only what is surely wrong is refused."""
    array, label = given.get(name), labels.get(name, name)
    names = [each for each, value in given.items() if value is not None]
    if not OPERANDS[name].read(options, [*names, *(f"d{each}" for each in names)]):
        return
    if name in _SHARED_INPUTS and array is None:
        raise ValueError(f"the forward that returned these statistics was given a {label}, and backward needs it too")
    if name in _SHARED_INPUTS and own_name not in arrays:
        raise ValueError(f"{label} is given, but the forward that returned these statistics had none")
    wanted = _named(own_name) + (" as it was before the call" if arrays.get(own_name) is _gone else "")
    for other_name, other in arrays.items():
        if array is not None and array is other():
            raise ValueError(f"{label} is the forward's {_named(other_name)}; it must be its {wanted}")
    if name in _STATISTICS and id(array) in _forwards:
        raise ValueError("mean and rstd come from two different calls of the forward")


def _named(operand: str) -> str:
    """An output goes by its own name, and not by that of the argument which it may be written into."""
    return operand if operand in ("y", "total") else ARGUMENTS.get(operand, operand)
