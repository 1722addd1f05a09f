"""The few CUDA driver calls that CuPy does not offer: launch attributes, contexts and cluster occupancy."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from ctypes import byref, c_int, c_uint, c_void_p
from typing import Any

# From cuda.h.
SM_COUNT, L2_BYTES, THREADS_PER_SM, MAJOR, MINOR, SHARED_BYTES_PER_SM = 16, 38, 39, 75, 76, 81
MEMORY_KILOHERTZ, MEMORY_BUS_BITS = 36, 37
_DEVICE_OF_POINTER = 9
CLUSTER_DIMENSION, PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6
RELAXED_CAPTURE, INVALID_CLUSTER_SIZE = 2, 912


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint * 16))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(LaunchAttribute)),
        ("attribute_count", c_uint),
    )


def launch_config(blocks: int, threads: int, shared_bytes: int, attribute: LaunchAttribute | None) -> LaunchConfig:
    attributes = None if attribute is None else ctypes.pointer(attribute)
    return LaunchConfig((blocks, 1, 1), (threads, 1, 1), shared_bytes, None, attributes, attribute is not None)


@functools.cache
def library() -> ctypes.CDLL:
    """Raises OSError if there is no driver."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def error(function: str, status: int) -> RuntimeError:
    text = ctypes.c_char_p()
    library().cuGetErrorString(status, byref(text))
    return RuntimeError(f"{function} failed with CUDA error {status}: {(text.value or b'unknown').decode()}")


def call(function: str, *arguments: Any) -> None:
    if status := getattr(library(), function)(*arguments):
        raise error(function, status)


def query(function: str, *arguments: Any) -> int:
    """Call a function whose first argument receives an int."""
    result = c_int()
    call(function, byref(result), *arguments)
    return result.value


def version() -> int:
    """The newest CUDA that the driver supports, as in 13000."""
    return query("cuDriverGetVersion")


def device_of(address: int) -> int:
    """The index of the GPU whose memory it is."""
    return query("cuPointerGetAttribute", _DEVICE_OF_POINTER, ctypes.c_uint64(address))


def active_clusters(function: c_void_p, config: LaunchConfig) -> int:
    """How many fit the GPU at once. A small GPU, or a MIG slice, refuses the question for a size that it lacks."""
    count = c_int()
    status = library().cuOccupancyMaxActiveClusters(byref(count), function, byref(config))
    if status not in (0, INVALID_CLUSTER_SIZE):
        raise error("cuOccupancyMaxActiveClusters", status)
    return 0 if status else count.value


@functools.cache
def primary_context(index: int) -> c_void_p:
    context = c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", byref(context), query("cuDeviceGet", index))
    return context


def on_device(index: int) -> contextlib.AbstractContextManager[None]:
    """Leaving `cupy.cuda.Device` would set the device of before, which opens a context there if it has none."""
    return current(primary_context(index))


@contextlib.contextmanager
def current(context: c_void_p) -> Iterator[None]:
    """Make a context current on this thread, then put back the thread's own."""
    call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        call("cuCtxPopCurrent_v2", byref(c_void_p()))


@contextlib.contextmanager
def beside_capture() -> Iterator[None]:
    """For work on this thread that is no part of a graph. CUDA may otherwise end a capture that is under way."""
    mode = c_int(RELAXED_CAPTURE)
    call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", byref(mode))
