"""Comparing a result with the reference, in units in the last place."""

from typing import Any

import ml_dtypes
import numpy as np

from ._arrays.kinds import to_numpy
from ._help.docstrings import documented
from ._spec.dtypes import FLOATS, FP8_LARGEST

__all__ = ["assert_close"]


@documented(
    {},
    actual="a floating array of any kind.",
    exact="an array of the same shape, such as the reference returns.",
    ulps="the error that is allowed, in units in the last place.",
    atol="a further error that is allowed: a number, or an array for sums that cancel.",
)
def assert_close(actual: Any, exact: Any, *, ulps: float = 1.0, atol: Any = 0.0) -> None:
    """Raises an AssertionError unless every element is close to the exact one.

        |actual - exact| <= ulps · (the spacing of actual's dtype at exact) + atol

    NaN always fails, and an infinity passes only where `exact` rounds to it.

    Example:
        >>> import cupy as cp, cupy_rmsnorm
        >>> x = cp.asarray([[1.0, 7.0]], cp.float16)
        >>> cupy_rmsnorm.testing.assert_close(cupy_rmsnorm.rms_norm(x), cupy_rmsnorm.reference.rms_norm(x))
    """
    found = to_numpy("actual", actual)
    wanted = to_numpy("exact", exact).astype(np.float64)
    if found.dtype.name not in (*FLOATS, *FP8_LARGEST):
        raise TypeError(f"actual has dtype {found.dtype}; it must be a floating dtype")
    if found.shape != wanted.shape:
        raise AssertionError(f"actual has shape {found.shape}; exact has shape {wanted.shape}")

    with np.errstate(all="ignore"):
        unit = _spacing(wanted, found.dtype)
        error = np.abs(found.astype(np.float64) - wanted)
        close = error <= ulps * unit + to_numpy("atol", atol).astype(np.float64)
        close = np.where(np.isfinite(error), close, found == wanted.astype(found.dtype))
        if not close.all():
            distance = np.where(close, -1, np.where(np.isfinite(error), error / unit, np.inf))
            worst = tuple(map(int, np.unravel_index(np.argmax(distance), found.shape)))
            raise AssertionError(
                f"{close.size - np.count_nonzero(close)} of {close.size} elements are off by more than {ulps} ulps of "
                f"{found.dtype} plus atol; the worst, at {worst}, is {float(found[worst])!r} where exact is "
                f"{float(wanted[worst])!r} ({distance[worst]:.3g} ulps)"
            )


def _spacing(values: Any, dtype: Any) -> Any:
    info = ml_dtypes.finfo(dtype)
    exponent = np.frexp(np.maximum(np.abs(values), float(info.smallest_normal)))[1]
    return np.ldexp(1.0, exponent - 1 - info.nmant)
