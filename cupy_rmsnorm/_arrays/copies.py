"""Copying an array of any kind, on its own device and without waiting for it."""

from typing import Any

import numpy as np

from .._spec.options import Options
from .kinds import CUPY, NUMPY, TORCH, kind_of
from .run import run

_IDENTITY = Options(skips_norm=True)


def copy_of(label: str, array: Any) -> Any:
    """It keeps the order of the array's strides. Gradients that are computed from it have the array's own kind."""
    kind = kind_of(label, array)
    if kind is NUMPY:
        return np.asarray(kind.view(label, array, 0).owner).copy(order="K")
    if kind is CUPY:
        with array.device:
            return array.copy(order="K")
    if kind is TORCH:
        return array.detach().clone()
    # DLPack has no call that every library copies by. Our own kernel does it, and orders the streams as any call does.
    return run(_IDENTITY, {"x": array}, ("y",), {"x": label})["y"]
