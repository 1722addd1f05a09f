"""The devices that run kernels, and the caches of what has been prepared for them."""

import threading
from collections.abc import Hashable
from typing import Any, Protocol, TypeVar

from .._plan.source import Variant
from .._plan.tile import GpuLimits
from .gpu import Gpu, Kernel

HOST = -1  # the device index of arrays in host memory
CACHE_ENTRIES = 2048
T = TypeVar("T")


class Device(Protocol):
    limits: GpuLimits

    def kernel(self, variant: Variant) -> Kernel:
        """Compiles it, the first time. Several threads may do so at once."""


# GPUs enter on first use. Host memory has no entry, and so no kernels, unless an emulator is put here.
devices: dict[int, Device] = {}
_caches: list["Cache"] = []
_lock = threading.Lock()


def device(index: int) -> Device:
    with _lock:
        if index not in devices:
            devices[index] = Gpu(index)
        return devices[index]


def has_kernels(index: int) -> bool:
    return index != HOST or HOST in devices


def clear_caches() -> None:
    """Forget every prepared call, as is needed after changing `devices` or a device's limits."""
    with _lock:
        for cache in _caches:
            cache.clear()


class Cache(dict[Hashable, Any]):
    """A front end's prepared calls. A hit is a plain dict lookup; when it is full, the oldest entry goes."""

    def __init__(self) -> None:
        _caches.append(self)

    def keep(self, key: Hashable, value: T) -> T:
        with _lock:
            if len(self) >= CACHE_ENTRIES:
                del self[next(iter(self))]
            self[key] = value
        return value
