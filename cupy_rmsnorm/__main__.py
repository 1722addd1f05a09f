"""python -m cupy_rmsnorm: say what is installed, run forward and backward, check them, and time them."""

import argparse
import importlib.metadata
import sys
import time
from collections.abc import Callable, Sized
from types import ModuleType

import ml_dtypes
import numpy as np

from . import __version__, reference, rms_norm_backward, rms_norm_forward, testing
from ._arrays.kinds import to_numpy
from ._runtime import compiler, driver

_COLS = 4096


def _array_module() -> ModuleType:
    """Prints what it finds, and returns CuPy if there is a GPU for it, else NumPy."""
    try:
        print(f"torch     {importlib.metadata.version('torch')}")
    except importlib.metadata.PackageNotFoundError:
        print("torch     not installed (only cupy_rmsnorm.torch needs it)")
    try:
        driver.call("cuInit", 0)
    except (OSError, RuntimeError) as error:
        print(f"GPU       none found ({error})\nCuPy      not needed: running on NumPy")
        return np
    try:
        cupy = compiler.cupy()
    except ImportError as error:
        sys.exit(str(error))
    gpu = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())
    print(f"GPU       {gpu['name'].decode()}, sm_{gpu['major']}{gpu['minor']}")
    print(f"CuPy      {cupy.__version__}\nNVRTC     {'.'.join(map(str, cupy.cuda.nvrtc.getVersion()))}")
    return cupy  # type: ignore[no-any-return]


def _check(x: Sized, weight: object, dy: object) -> None:
    y, rstd = rms_norm_forward(x, weight)
    dx, dweight, _ = rms_norm_backward(dy, x, rstd, weight)
    exact_y, exact_rstd = reference.rms_norm_forward(x, weight)
    exact = reference.rms_norm_backward(dy, x, exact_rstd, weight)
    # The gradients are sums of terms near 1 that can cancel, so float32's rounding needs an absolute allowance.
    testing.assert_close(y, exact_y)
    testing.assert_close(dx, exact.dx, atol=1e-5)
    testing.assert_close(dweight, exact.dweight, atol=1e-6 * len(x))
    print(f"\ny, dx and dweight are within one {to_numpy('y', y).dtype} ulp of the float64 reference.")


def _seconds(xp: ModuleType, call: Callable[[], object]) -> float:
    repeats, best = (1 if xp is np else 50), float("inf")
    for _ in range(3):
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        if xp is not np:
            xp.cuda.get_current_stream().synchronize()
        best = min(best, (time.perf_counter() - start) / repeats)
    return best


def main() -> None:
    argparse.ArgumentParser(prog="python -m cupy_rmsnorm", description=__doc__).parse_args()
    print(f"cupy_rmsnorm {__version__}")
    xp = _array_module()
    random = np.random.default_rng(0)
    x, dy, weight = (random.normal(size=s).astype(ml_dtypes.bfloat16) for s in ((256, _COLS), (256, _COLS), _COLS))
    _check(xp.asarray(x), xp.asarray(weight), xp.asarray(dy))

    copies = 1 if xp is np else 64  # on a GPU, well past the L2 cache
    x, dy, weight = xp.asarray(np.tile(x, (copies, 1))), xp.asarray(np.tile(dy, (copies, 1))), xp.asarray(weight)
    spare, rstd = rms_norm_forward(x, weight)
    print(f"\n{len(x)} x {_COLS} bfloat16")
    for name, passes, call in (
        ("copy", 2, lambda: xp.copyto(spare, x)),
        ("forward", 2, lambda: rms_norm_forward(x, weight)),
        ("backward", 3, lambda: rms_norm_backward(dy, x, rstd, weight)),
    ):
        seconds = _seconds(xp, call)
        print(f"{name:<9} {seconds * 1e6:9.1f} us {passes * x.nbytes / seconds / 1e9:8.1f} GB/s")


if __name__ == "__main__":
    main()
