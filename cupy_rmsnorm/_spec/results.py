"""The named tuples that the public functions return. Users unpack them, so none gains a field."""

import sys
from typing import Generic, TypeVar

from .._help.docstrings import documented

if sys.version_info >= (3, 11):
    from typing import NamedTuple
else:
    from typing_extensions import NamedTuple

_FIELDS = {
    "dx": "the gradient of x, with its shape.",
    "dresidual": "the gradient of the residual, with its shape.",
    "dgate": "the gradient of the gate, with its shape.",
    **{
        f"d{name}": f"the gradient of the {name}, with its shape and dtype, or None if there was none."
        for name in ("weight", "bias", "scale", "shift", "x_scale")
    },
    "data": "the FP8 values, with x's shape.",
    "scale": "the one that was given, or one for each row or block.",
    "total": "x + residual, or None if there was no residual.",
}

Array = TypeVar("Array")  # x's kind: CuPy, NumPy or DLPack


class Gradients(NamedTuple, Generic[Array]):
    """What the backward of a plain norm, a GroupNorm or a norm with a rotation returns."""

    dx: Array
    dweight: Array | None
    dbias: Array | None


class AddGradients(NamedTuple, Generic[Array]):
    """What the backward of a residual add and its norm returns. dx is dresidual if their dtypes agree."""

    dx: Array
    dresidual: Array
    dweight: Array | None
    dbias: Array | None


class GatedGradients(NamedTuple, Generic[Array]):
    """What `gated_rms_norm_backward` returns."""

    dx: Array
    dgate: Array
    dweight: Array | None
    dbias: Array | None


class ModulatedGradients(NamedTuple, Generic[Array]):
    """What `modulated_norm_backward` returns."""

    dx: Array
    dscale: Array | None
    dshift: Array | None
    dweight: Array | None
    dbias: Array | None


class AddModulatedGradients(NamedTuple, Generic[Array]):
    """What `add_modulated_norm_backward` returns. Without an x_scale, dx is dresidual if their dtypes agree."""

    dx: Array
    dresidual: Array
    dscale: Array | None
    dshift: Array | None
    dweight: Array | None
    dbias: Array | None
    dx_scale: Array | None


class Quantized(NamedTuple, Generic[Array]):
    """What `rms_norm_fp8` returns. data · scale restores y."""

    data: Array
    scale: Array
    total: Array | None


for _kind in (Gradients, AddGradients, GatedGradients, ModulatedGradients, AddModulatedGradients, Quantized):
    _kind.__module__ = "cupy_rmsnorm"
    documented(_FIELDS)(_kind)
