"""The array functions in plain float64 NumPy: the specification.

Each takes what its namesake takes, of any array kind, except for arrays to write into. It applies `rounding`'s
intermediate steps and returns float64 NumPy arrays, unrounded.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

from . import _api, _formula
from ._arrays import OUT_LABELS
from ._dtypes import accumulator
from ._kinds import to_numpy
from ._operands import OPERANDS, Role, dense
from ._options import Options
from ._problem import describe

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _evaluate(
    options: Options, arrays: Mapping[str, Any], results: tuple[str, ...], labels: Mapping[str, str] = OUT_LABELS
) -> dict[str, Any]:
    inputs = {name: to_numpy(labels.get(name, name), array) for name, array in arrays.items() if array is not None}
    specs = {}
    for name, array in inputs.items():
        if name in results:
            raise TypeError(f"{labels.get(name, name)} is given, but the reference writes into no argument")
        # The reference's own statistics are float64, whatever x is.
        is_statistic = OPERANDS[name].role is Role.STATISTIC
        specs[name] = dense(array.shape, accumulator(inputs["x"].dtype.name) if is_statistic else array.dtype.name)
    return _formula.evaluate(describe(options, specs, results, labels), inputs)


def _exact(function: Callable[_P, _R]) -> Callable[_P, _R]:
    @functools.wraps(function)
    def exact(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        token = _api.engine.set(_evaluate)
        try:
            return function(*args, **kwargs)
        finally:
            _api.engine.reset(token)

    exact.__module__ = __name__
    return exact


add_rms_norm = _exact(_api.add_rms_norm)
add_rms_norm_backward = _exact(_api.add_rms_norm_backward)
add_rms_norm_forward = _exact(_api.add_rms_norm_forward)
gated_rms_norm = _exact(_api.gated_rms_norm)
gated_rms_norm_backward = _exact(_api.gated_rms_norm_backward)
gated_rms_norm_forward = _exact(_api.gated_rms_norm_forward)
layer_norm = _exact(_api.layer_norm)
layer_norm_backward = _exact(_api.layer_norm_backward)
layer_norm_forward = _exact(_api.layer_norm_forward)
rms_norm = _exact(_api.rms_norm)
rms_norm_backward = _exact(_api.rms_norm_backward)
rms_norm_forward = _exact(_api.rms_norm_forward)
rms_norm_fp8 = _exact(_api.rms_norm_fp8)

__all__ = [
    "add_rms_norm",
    "add_rms_norm_backward",
    "add_rms_norm_forward",
    "gated_rms_norm",
    "gated_rms_norm_backward",
    "gated_rms_norm_forward",
    "layer_norm",
    "layer_norm_backward",
    "layer_norm_forward",
    "rms_norm",
    "rms_norm_backward",
    "rms_norm_forward",
    "rms_norm_fp8",
]
