"""The named tuples that the public functions return. Users unpack them, so none gains a field."""

import sys
from typing import Generic, TypeVar

if sys.version_info >= (3, 11):
    from typing import NamedTuple
else:
    from typing_extensions import NamedTuple

Array = TypeVar("Array")  # x's kind: CuPy, NumPy or DLPack


class Gradients(NamedTuple, Generic[Array]):
    """An absent parameter's gradient is None."""

    dx: Array
    dweight: Array | None
    dbias: Array | None


class AddGradients(NamedTuple, Generic[Array]):
    """dx and dresidual hold the same values, and are one array when their dtypes agree."""

    dx: Array
    dresidual: Array
    dweight: Array | None
    dbias: Array | None


class GatedGradients(NamedTuple, Generic[Array]):
    dx: Array
    dgate: Array
    dweight: Array | None
    dbias: Array | None


class ModulatedGradients(NamedTuple, Generic[Array]):
    dx: Array
    dscale: Array | None
    dshift: Array | None
    dweight: Array | None
    dbias: Array | None


class AddModulatedGradients(NamedTuple, Generic[Array]):
    """Without an x_scale, dx and dresidual are one array when their dtypes agree."""

    dx: Array
    dresidual: Array
    dscale: Array | None
    dshift: Array | None
    dweight: Array | None
    dbias: Array | None
    dx_scale: Array | None


class Quantized(NamedTuple, Generic[Array]):
    """data * scale restores y. total is None without a residual."""

    data: Array
    scale: Array
    total: Array | None


for _kind in (Gradients, AddGradients, GatedGradients, ModulatedGradients, AddModulatedGradients, Quantized):
    _kind.__module__ = "cupy_rmsnorm"
