"""The array functions in plain float64 NumPy: the specification.

Each takes what its namesake takes, of any array kind, except for arrays to write into. It applies the steps of
`rounding` and `stepwise`, and returns float64 NumPy arrays, unrounded.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec

import numpy as np

from . import _api
from ._api import projection
from ._arrays.kinds import to_numpy
from ._arrays.request import ArrayRequest
from ._help.docstrings import result_with, set_signature, text_for_namesake
from ._spec import float64
from ._spec.checks import checked_problem
from ._spec.dtypes import accumulator
from ._spec.operands import OPERANDS, Role
from ._spec.projection import checked_projection
from ._spec.strides import dense

_P = ParamSpec("_P")


def _by_formula(request: ArrayRequest[Any]) -> Any:
    labels, results = request.labels, request.results
    inputs = {name: to_numpy(labels.get(name, name), a) for name, a in request.arrays.items() if a is not None}
    specs = {}
    for name, array in inputs.items():
        if name in results:
            raise TypeError(f"{labels.get(name, name)} is given, but the reference writes into no argument")
        # The reference's own statistics are float64, whatever x is.
        is_statistic = OPERANDS[name].role is Role.STATISTIC
        specs[name] = dense(array.shape, accumulator(inputs["x"].dtype.name) if is_statistic else array.dtype.name)
    return request.returned(float64.evaluate(checked_problem(request.options, specs, results, labels), inputs))


def _norm_linear(*args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(_api.norm_linear).bind(*args, **kwargs)
    call.apply_defaults()
    settings, operands = projection.described(**call.arguments)
    arrays = {name: to_numpy(name, array) for name, array in operands.items()}
    specs = {name: dense(array.shape, array.dtype.name) for name, array in arrays.items()}
    outputs = float64.evaluate_projection(checked_projection(settings, specs, labels={}), arrays)
    return projection.as_asked(outputs, call.arguments["matrices"], call.arguments["glu"])


def _exact(function: Callable[_P, Any], evaluate: Callable[_P, Any] | None = None) -> Callable[_P, Any]:
    """`evaluate` is for a function that makes no `ArrayRequest`."""

    @functools.wraps(function)
    def exact(*args: _P.args, **kwargs: _P.kwargs) -> Any:
        if evaluate:
            return evaluate(*args, **kwargs)
        return _by_formula(function.__wrapped__(*args, **kwargs))  # type: ignore[attr-defined]

    preface = f"`cupy_rmsnorm.{function.__name__}` in NumPy. Whatever x is, each result is an unrounded float64 array."
    exact.__module__, exact.__doc__ = __name__, text_for_namesake(function, preface, lists_outputs=True)
    set_signature(exact, inspect.signature(function).replace(return_annotation=result_with(function, np.ndarray)))
    return exact


add_layer_norm = _exact(_api.add_layer_norm)
add_layer_norm_backward = _exact(_api.add_layer_norm_backward)
add_layer_norm_forward = _exact(_api.add_layer_norm_forward)
add_rms_norm = _exact(_api.add_rms_norm)
add_rms_norm_backward = _exact(_api.add_rms_norm_backward)
add_rms_norm_forward = _exact(_api.add_rms_norm_forward)
gated_rms_norm = _exact(_api.gated_rms_norm)
gated_rms_norm_backward = _exact(_api.gated_rms_norm_backward)
gated_rms_norm_forward = _exact(_api.gated_rms_norm_forward)
group_norm = _exact(_api.group_norm)
group_norm_backward = _exact(_api.group_norm_backward)
group_norm_forward = _exact(_api.group_norm_forward)
l2_norm = _exact(_api.l2_norm)
l2_norm_backward = _exact(_api.l2_norm_backward)
l2_norm_forward = _exact(_api.l2_norm_forward)
layer_norm = _exact(_api.layer_norm)
layer_norm_backward = _exact(_api.layer_norm_backward)
layer_norm_forward = _exact(_api.layer_norm_forward)
rms_norm = _exact(_api.rms_norm)
rms_norm_backward = _exact(_api.rms_norm_backward)
rms_norm_forward = _exact(_api.rms_norm_forward)
rms_norm_fp8 = _exact(_api.rms_norm_fp8)
add_modulated_norm = _exact(_api.add_modulated_norm)
add_modulated_norm_backward = _exact(_api.add_modulated_norm_backward)
add_modulated_norm_forward = _exact(_api.add_modulated_norm_forward)
modulated_norm = _exact(_api.modulated_norm)
modulated_norm_backward = _exact(_api.modulated_norm_backward)
modulated_norm_forward = _exact(_api.modulated_norm_forward)
norm_linear = _exact(_api.norm_linear, _norm_linear)
rotary_rms_norm = _exact(_api.rotary_rms_norm)
rotary_rms_norm_backward = _exact(_api.rotary_rms_norm_backward)
rotary_rms_norm_forward = _exact(_api.rotary_rms_norm_forward)

__all__ = [
    "add_layer_norm",
    "add_layer_norm_backward",
    "add_layer_norm_forward",
    "add_modulated_norm",
    "add_modulated_norm_backward",
    "add_modulated_norm_forward",
    "add_rms_norm",
    "add_rms_norm_backward",
    "add_rms_norm_forward",
    "gated_rms_norm",
    "gated_rms_norm_backward",
    "gated_rms_norm_forward",
    "group_norm",
    "group_norm_backward",
    "group_norm_forward",
    "l2_norm",
    "l2_norm_backward",
    "l2_norm_forward",
    "layer_norm",
    "layer_norm_backward",
    "layer_norm_forward",
    "modulated_norm",
    "modulated_norm_backward",
    "modulated_norm_forward",
    "norm_linear",
    "rms_norm",
    "rms_norm_backward",
    "rms_norm_forward",
    "rms_norm_fp8",
    "rotary_rms_norm",
    "rotary_rms_norm_backward",
    "rotary_rms_norm_forward",
]
