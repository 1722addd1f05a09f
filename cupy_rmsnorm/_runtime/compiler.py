"""Importing CuPy and compiling with it, on machines that lack it or cannot write its cache."""

import atexit
import contextlib
import functools
import importlib
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import Any

from .._plan.source import COMPILER_OPTIONS
from . import driver

_changing_environment = threading.Lock()


def matching_extra() -> str | None:
    """The extra whose CuPy suits this machine's driver, or None without a usable driver."""
    try:
        major = driver.version() // 1000
    except (OSError, RuntimeError):
        return None
    return f"cuda{min(major, 13)}" if major >= 12 else None


def install_hint() -> str:
    torch = sys.modules.get("torch")
    built_for = torch and torch.version.cuda
    if built_for and int(built_for.split(".")[0]) < 12:
        return f"first install a torch for CUDA 12.1 or later; this one is built for CUDA {built_for}"
    major = built_for.split(".")[0] if built_for else (matching_extra() or "cuda12").removeprefix("cuda")
    return f"pip install 'cupy-cuda{major}x>=14' (or reinstall cupy_rmsnorm with its [cuda{major}] extra)"


@contextlib.contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _cache_override() -> dict[str, str]:
    """CuPy fails to import if it cannot make its cache folder; then it gets a temporary one."""
    try:
        os.makedirs(os.environ.get("CUPY_CACHE_DIR", os.path.expanduser("~/.cupy/kernel_cache")), exist_ok=True)
    except OSError:
        folder = tempfile.mkdtemp(prefix="cupy-cache-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        return {"CUPY_CACHE_DIR": folder}
    return {}


@functools.cache
def cupy() -> Any:
    try:
        with _changing_environment, _environment(**({} if "cupy" in sys.modules else _cache_override())):
            return importlib.import_module("cupy")
    except ImportError as error:
        raise ImportError(f"cupy_rmsnorm needs CuPy for arrays on a GPU: {install_hint()}") from error


def check_compiler(arch: int) -> None:
    """12.0 lacks the stores between a cluster's blocks, and each later GPU needs the NVRTC that came with it."""
    found = tuple(cupy().cuda.nvrtc.getVersion())
    needed = (13, 0) if arch == 110 else (12, 9) if arch in (103, 121) else (12, 8) if arch >= 100 else (12, 1)
    if found < needed:
        raise RuntimeError(f"sm_{arch} needs NVRTC {needed[0]}.{needed[1]} or later; CuPy found {found[0]}.{found[1]}")


def raw_kernel(source: str, entry: str) -> Any:
    """A cupy.RawKernel, compiled and loaded on the current device."""
    kernel = cupy().RawKernel(source, entry, options=COMPILER_OPTIONS)
    try:
        kernel.compile()
    except OSError:  # the disk cache is full or read-only
        with _changing_environment, _environment(CUPY_CACHE_IN_MEMORY="1"):
            kernel.compile()
    return kernel
