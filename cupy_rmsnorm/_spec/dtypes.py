"""Number formats, by the names that NumPy, torch and the kernels share."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

FLOATS = ("float16", "bfloat16", "float32", "float64")
FP8 = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
FP8_LARGEST = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0}
ITEMSIZE = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, "uint8": 1} | dict.fromkeys(FP8_LARGEST, 1)


def numpy_dtype(name: str) -> np.dtype[np.generic]:
    return np.dtype(getattr(ml_dtypes, name, name))


def converted(values: NDArray[np.generic], name: str) -> NDArray[np.generic]:
    """NumPy values in another format. Narrower formats are reached through float32, as in the kernels and in torch."""
    return values.astype(np.float32 if ITEMSIZE[name] < 4 else name).astype(numpy_dtype(name), copy=False)


def dtype_name(dtype: Any) -> str:
    """The name of a NumPy, CuPy, JAX or torch dtype. Raises TypeError for anything else."""
    if type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    return str(np.dtype(dtype).name)


def accumulator(name: str) -> str:
    """The format of sums and of rstd."""
    return "float64" if name == "float64" else "float32"


def promoted(a: str, b: str) -> str:
    if a != b and ITEMSIZE[a] == ITEMSIZE[b]:
        return "float32"
    return max(a, b, key=ITEMSIZE.__getitem__)
