"""Ordering between libraries' streams, and keeping foreign memory alive until a kernel has run."""

import functools
import os
import queue
import threading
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
        if is_capturing(stream):
            return  # nothing runs now, and a graph's inputs are its caller's to keep
        event = cuda.Event(block=True, disable_timing=True)
        cuda.runtime.eventRecord(event.ptr, stream)
    _pending(os.getpid()).put((event, device, owners))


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
def _pending(process: int) -> "queue.SimpleQueue[Any]":
    pending: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_release_when_done, args=(pending,), name="cupy_rmsnorm-release", daemon=True).start()
    return pending


def _release_when_done(pending: "queue.SimpleQueue[Any]") -> None:
    with driver.beside_capture():
        while True:
            event, device, owners = pending.get()
            cupy().cuda.runtime.setDevice(device)
            event.synchronize()
            del event, owners
