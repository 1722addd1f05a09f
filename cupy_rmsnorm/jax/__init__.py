"""The JAX adapter: the array functions, for use inside jit, grad, vmap and the rest."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from .. import _api
from .._help.docstrings import result_with, set_signature, text_for_namesake
from . import _version  # it must refuse an old JAX before anything else fails on one
from ._launch import export_checks
from ._primitives import normalize

__all__ = [
    "add_layer_norm",
    "add_modulated_norm",
    "add_rms_norm",
    "export_checks",
    "gated_rms_norm",
    "group_norm",
    "l2_norm",
    "layer_norm",
    "modulated_norm",
    "rms_norm",
    "rms_norm_fp8",
    "rotary_rms_norm",
]


def _adapted(of_arrays: Any) -> Callable[..., Any]:
    """It takes what its namesake takes, except for arrays to write into."""
    name, parameters = of_arrays.__name__, inspect.signature(of_arrays).parameters
    outs = [each for each in parameters if each == "out" or each.endswith("_out")]

    @functools.wraps(of_arrays, assigned=("__name__", "__qualname__"))
    def function(*args: Any, **kwargs: Any) -> Any:
        for out in kwargs.keys() & outs:
            raise TypeError(f"{name}() takes no {out}: a JAX array cannot be written")
        request = of_arrays.__wrapped__(*args, **kwargs)
        return request.returned(normalize(request.options, request.arrays, request.results))

    function.__doc__ = text_for_namesake(
        of_arrays, f"`cupy_rmsnorm.{name}` on JAX arrays, which may be traced.", lists_outputs=False
    )
    inputs = [parameter for each, parameter in parameters.items() if each not in outs]
    set_signature(function, inspect.Signature(inputs, return_annotation=result_with(of_arrays, _version.jax.Array)))
    return function


add_layer_norm = _adapted(_api.add_layer_norm)
add_rms_norm = _adapted(_api.add_rms_norm)
gated_rms_norm = _adapted(_api.gated_rms_norm)
group_norm = _adapted(_api.group_norm)
l2_norm = _adapted(_api.l2_norm)
layer_norm = _adapted(_api.layer_norm)
rms_norm = _adapted(_api.rms_norm)
rms_norm_fp8 = _adapted(_api.rms_norm_fp8)
add_modulated_norm = _adapted(_api.add_modulated_norm)
modulated_norm = _adapted(_api.modulated_norm)
rotary_rms_norm = _adapted(_api.rotary_rms_norm)
