"""Ordering between libraries' streams, and keeping foreign memory alive until a kernel has run."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .._runtime import driver
from .._runtime.compiler import cupy


def wait(waiting: int, earlier: int, device: int) -> None:
    """Make one stream wait for what another has queued so far. The host does not wait."""
    cuda = cupy().cuda
    with driver.on_device(device):
        event = cuda.Event(disable_timing=True)
        cuda.runtime.eventRecord(event.ptr, earlier)
        cuda.runtime.streamWaitEvent(waiting, event.ptr)


def keep_alive(owners: object, stream: int, device: int) -> None:
    """Hold `owners` until the stream gets this far. Their library knows nothing of our stream."""
    cuda = cupy().cuda
    with driver.on_device(device):
        event = cuda.Event(block=True, disable_timing=True)
        cuda.runtime.eventRecord(event.ptr, stream)
    try:
        _releasing_thread(os.getpid()).submit(_release_when_done, [event, owners], device)
    except RuntimeError:  # the main thread has ended, and Python starts no more work on other threads
        event.synchronize()


def is_capturing(stream: int) -> bool:
    return bool(stream and cupy().cuda.runtime.streamIsCapturing(stream))


class GraphMemory:
    """A workspace that belongs to the graph being captured. CuPy's pool would hand it out again before a replay."""

    def __init__(self, size: int, stream: int, device: int) -> None:
        self._stream, self._device, self.address = stream, device, 0
        with driver.on_device(device):
            self.address = cupy().cuda.runtime.mallocAsync(size, stream)

    def __del__(self) -> None:
        if self.address:
            with driver.on_device(self._device):
                cupy().cuda.runtime.freeAsync(self.address, self._stream)


@functools.cache
def _releasing_thread(process: int) -> ThreadPoolExecutor:
    """Python waits for it at exit. A daemon thread that is stopped inside C++ code aborts the process."""
    return ThreadPoolExecutor(1, "cupy_rmsnorm-release")


def _release_when_done(event_and_owners: list[Any], device: int) -> None:
    with driver.on_device(device), driver.beside_capture():
        event_and_owners[0].synchronize()
        event_and_owners.clear()  # here, since freeing them calls CUDA too
