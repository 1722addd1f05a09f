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

from . import _driver
from ._source import COMPILER_OPTIONS

_compiling = threading.Lock()


def matching_extra() -> str | None:
    """The extra whose CuPy suits this machine's driver, or None without a usable driver."""
    try:
        major = _driver.version() // 1000
    except (OSError, RuntimeError):
        return None
    return f"cuda{min(major, 13)}" if major >= 12 else None


def install_hint() -> str:
    torch = sys.modules.get("torch")
    built_for = torch and torch.version.cuda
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
        with _compiling, _environment(**({} if "cupy" in sys.modules else _cache_override())):
            return importlib.import_module("cupy")
    except ImportError as error:
        raise ImportError(f"cupy_rmsnorm needs CuPy for arrays on a GPU: {install_hint()}") from error


def raw_kernel(source: str, entry: str) -> Any:
    """A cupy.RawKernel, compiled and loaded on the current device."""
    kernel = cupy().RawKernel(source, entry, options=COMPILER_OPTIONS)
    with _compiling:
        try:
            kernel.compile()
        except OSError:  # the disk cache is full or read-only
            with _environment(CUPY_CACHE_IN_MEMORY="1"):
                kernel.compile()
    return kernel
