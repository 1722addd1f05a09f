"""Caffe2's RMSNorm and RMSNormGradient operators. Here `axis` means that axis and all after it."""

import math
from typing import Any

import numpy as np

from ._arrays.kinds import CUPY, NUMPY, kind_of
from ._arrays.run import run
from ._arrays.streams import is_capturing
from ._help.docstrings import documented
from ._spec.options import checked_options, integers
from ._spec.results import Array

__all__ = ["rms_norm", "rms_norm_gradient"]
_LABELS = {"x": "X", "dy": "dY", "weight": "gamma", "bias": "beta", "rstd": "rrms"}
_PARAMETERS = {
    "X": "an array of rank 2 or more.",
    "gamma": "the weight. It has any shape with one element for each that is reduced.",
    "beta": "the bias, with as many elements.",
    "axis": "the first axis that is reduced. All after it are too.",
    "eps": "is added to the mean square.",
    "dY": "the gradient of Y, with X's shape.",
    "rrms": "as `rms_norm` returned it.",
}


@documented(_PARAMETERS)
def rms_norm(X: Array, gamma: object, beta: object, axis: int = 1, eps: float = 0.0) -> tuple[Array, Array]:
    """Caffe2's RMSNorm operator.

        rrms = 1 / sqrt(mean(X²) + eps)
        Y = X · rrms · gamma + beta

    Returns:
        (Y, rrms). Y has X's shape, and rrms has X's sizes before `axis`.
    """
    _, cols, axes = _split(X, axis)
    arrays = {"x": X, "weight": _reshaped("gamma", gamma, cols), "bias": _reshaped("beta", beta, cols)}
    found = run(checked_options(axis=axes, eps=eps), arrays, ("y", "rstd"), _LABELS)
    return found["y"], found["rstd"]


@documented(_PARAMETERS)
def rms_norm_gradient(dY: object, X: Array, gamma: object, rrms: object, axis: int = 1) -> tuple[Array, Array, Array]:
    """Caffe2's RMSNormGradient operator, which gives the gradients of `rms_norm`.

        rrms = 1 / sqrt(mean(X²) + eps)
        Y = X · rrms · gamma + beta

    Returns:
        (dX, dgamma, dbeta). The first has X's shape, and the others have gamma's shape and dtype.
    """
    rows, cols, axes = _split(X, axis)
    kind_of("dY", dY)
    weight = _reshaped("gamma", gamma, cols)
    # Backward reads only a bias's shape and dtype, so gamma stands in for beta.
    arrays = {"x": X, "dy": dY, "rstd": _reshaped("rrms", rrms, rows), "weight": weight, "bias": weight}
    found = run(checked_options(axis=axes), arrays, ("dx", "dweight", "dbias"), _LABELS)
    shape = _shape("gamma", gamma)
    return found["dx"], found["dweight"].reshape(shape), found["dbias"].reshape(shape)


def _shape(label: str, array: Any) -> tuple[int, ...]:
    return np.shape(array) if kind_of(label, array) is NUMPY else tuple(array.shape)


def _split(X: object, axis: int) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
    shape, axes = _shape("X", X), integers("axis", axis)
    if len(shape) < 2:
        raise ValueError(f"X has shape {shape}; it must have rank 2 or more")
    if len(axes) != 1 or not -len(shape) <= axes[0] < len(shape):
        raise ValueError(f"axis is {axis}; X of shape {shape} needs one int from {-len(shape)} to {len(shape) - 1}")
    first = axes[0] % len(shape)
    return shape[:first], shape[first:], tuple(range(first, len(shape)))


def _reshaped(label: str, array: Any, shape: tuple[int, ...]) -> object:
    found = _shape(label, array)
    if math.prod(found) != math.prod(shape):
        raise ValueError(f"{label} has shape {found}; X needs {math.prod(shape)} elements, as in {shape}")
    if found == shape:
        return array
    if (kind := kind_of(label, array)) is NUMPY:
        return np.reshape(array, shape)
    if kind is CUPY and not array.flags.c_contiguous and is_capturing(kind.stream(kind.device(label, array))):
        raise ValueError(f"{label} needs a copy to have shape {shape}, which a captured graph would outlive")
    return array.reshape(shape)
