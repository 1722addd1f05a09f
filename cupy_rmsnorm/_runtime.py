"""A problem bound to a device: planned and compiled once for each alignment, then launched."""

import threading
from collections.abc import Callable, Hashable, Sequence
from math import gcd
from typing import Any, Protocol, TypeVar

from ._dtypes import ITEMSIZE
from ._gpu import Gpu
from ._plan import ALIGNMENT, Plan, plan
from ._problem import Problem
from ._tiles import GpuLimits

HOST = -1  # the device index of arrays in host memory
CACHE_ENTRIES = 2048

Launcher = Callable[[Sequence[int], int], None]
# Takes a size in bytes, and returns an array to keep alive and its address.
Allocator = Callable[[int], tuple[Any, int]]
T = TypeVar("T")


class Device(Protocol):
    limits: GpuLimits

    def load(self, plan: Plan) -> Launcher: ...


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
    for cache in _caches:
        cache.clear()


class Cache(dict[Hashable, Any]):
    """Prepared calls by layout. A hit is a plain dict lookup; when it is full, the oldest entry goes."""

    def __init__(self) -> None:
        _caches.append(self)

    def keep(self, key: Hashable, value: T) -> T:
        with _lock:
            if len(self) >= CACHE_ENTRIES:
                del self[next(iter(self))]
            self[key] = value
        return value


class Call:
    def __init__(self, problem: Problem, index: int, allocate: Allocator) -> None:
        self.problem = problem
        self._device, self._allocate = device(index), allocate
        self._launchers: dict[tuple[int, ...], Launcher] = {}
        # For a caller that has seen that every address is aligned.
        self.launch_aligned: Launcher = self.launch

    def launch(self, addresses: Sequence[int], stream: int) -> None:
        """`addresses` follows problem.operands."""
        offsets = () if gcd(ALIGNMENT, *addresses) == ALIGNMENT else tuple(at % ALIGNMENT for at in addresses)
        (self._launchers.get(offsets) or self._load(offsets))(addresses, stream)

    def _load(self, offsets: tuple[int, ...]) -> Launcher:
        misaligned = []
        for (name, spec), offset in zip(self.problem.operands, offsets, strict=False):
            if offset % ITEMSIZE[spec.dtype]:
                raise ValueError(f"{name} starts at an address that is not a multiple of its item size")
            if offset:
                misaligned.append(name)
        planned = plan(self.problem, self._device.limits, misaligned)
        launcher = self._device.load(planned)
        if planned.scratch_offsets and planned.launches:
            launcher = self._with_workspace(launcher, planned)
        if len(self._launchers) >= 64:
            self._launchers.clear()
        self._launchers[offsets] = launcher
        if not offsets:
            self.launch_aligned = launcher
        return launcher

    def _with_workspace(self, launcher: Launcher, planned: Plan) -> Launcher:
        allocate, size, offsets = self._allocate, planned.workspace_bytes, planned.scratch_offsets

        def launch(addresses: Sequence[int], stream: int) -> None:
            # Freed on return: both pools hand memory out again only in the order of this stream.
            _workspace, start = allocate(size)
            launcher([*addresses, *[start + offset for offset in offsets]], stream)

        return launch
