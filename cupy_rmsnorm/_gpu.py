"""A GPU: its limits, its compiled kernels, and launches packed ahead of time."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from ctypes import byref, c_void_p
from typing import Any

from . import _driver
from ._cupy import cupy, raw_kernel
from ._plan import Plan
from ._source import Variant, source
from ._tiles import GpuLimits

OLDEST_ARCH = 75
_DEPENDENT = _driver.LaunchAttribute(_driver.PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,))


class Gpu:
    def __init__(self, index: int) -> None:
        cupy()
        _driver.call("cuInit", 0)
        self.index = index
        self._handle = _driver.query("cuDeviceGet", index)
        self._context = _driver.primary_context(self._handle)
        # Never evicted: a CUDA graph may hold a kernel. It grows with widths and options, not with rows.
        self.kernels: dict[Variant, Any] = {}
        self.limits = self._read_limits()

    def _read_limits(self) -> GpuLimits:
        def attribute(which: int) -> int:
            return _driver.query("cuDeviceGetAttribute", which, self._handle)

        arch = attribute(_driver.MAJOR) * 10 + attribute(_driver.MINOR)
        if arch < OLDEST_ARCH:
            raise RuntimeError(f"GPU {self.index} is sm_{arch}; cupy_rmsnorm needs sm_{OLDEST_ARCH} or later")
        return GpuLimits(
            arch=arch,
            sm_count=attribute(_driver.SM_COUNT),
            threads_per_sm=attribute(_driver.THREADS_PER_SM),
            l2_bytes=attribute(_driver.L2_BYTES),
            cluster_sms=self._cluster_sms(attribute(_driver.SHARED_BYTES_PER_SM)) if arch >= 90 else (),
            # Graphs capture dependent launches from CUDA 12.3.
            dependent_launch=arch >= 90 and _driver.version() >= 12030,
        )

    def _cluster_sms(self, shared_bytes: int) -> tuple[int, ...]:
        """A cluster lies within one GPC, and their sizes differ from chip to chip, so ask the driver."""
        filled = []
        with _driver.current(self._context):
            probe = raw_kernel('extern "C" __global__ void probe() {}', "probe")
            probe.max_dynamic_shared_size_bytes = one_per_sm = shared_bytes * 3 // 4
            for size in (2, 4, 8):
                attribute = _driver.LaunchAttribute(_driver.CLUSTER_DIMENSION, 0, (size, 1, 1))
                config = _driver.launch_config(size, 32, one_per_sm, attribute)
                clusters = _driver.query("cuOccupancyMaxActiveClusters", c_void_p(probe.kernel.ptr), byref(config))
                filled.append(clusters * size)
        return tuple(sms for sms in filled if sms)

    def _function(self, variant: Variant) -> c_void_p:
        with _driver.current(self._context):
            if (kernel := self.kernels.get(variant)) is None:
                kernel = self.kernels.setdefault(variant, raw_kernel(source(variant), variant.entry))
            return c_void_p(kernel.kernel.ptr)

    def load(self, plan: Plan) -> Callable[[Sequence[int], int], None]:
        """Compile a plan. The result takes the addresses and a stream, and launches it."""
        functions = [self._function(launch.variant) for launch in plan.launches]
        attribute = _DEPENDENT if self.limits.dependent_launch else None
        write_addresses = struct.Struct(f"={plan.slots}Q").pack_into
        launch_kernel = _driver.library().cuLaunchKernelEx
        # The driver copies the arguments during the call, with the GIL released. So each thread
        # borrows a set of buffers for that long.
        idle: list[Any] = []

        def new_buffers() -> Any:
            steps = []
            for launch, function in zip(plan.launches, functions, strict=True):
                config = _driver.launch_config(launch.blocks, launch.threads, 0, attribute)
                arguments = ctypes.create_string_buffer(bytes(8 * plan.slots) + launch.arguments)
                parameters = (c_void_p * 1)(ctypes.addressof(arguments))
                steps.append(
                    (config, arguments, (byref(config), c_void_p.from_param(function.value), byref(parameters), None))
                )
            return steps

        def run(addresses: Sequence[int], stream: int) -> None:
            try:
                steps = idle.pop()
            except IndexError:
                steps = new_buffers()
            for config, arguments, call in steps:
                write_addresses(arguments, 0, *addresses)
                config.stream = stream
                if launch_kernel(*call):
                    self._launch_in_context(call)
            idle.append(steps)

        return run

    def _launch_in_context(self, call: tuple[Any, ...]) -> None:
        """The driver refuses a launch from a thread with no context, or with another device's. Other faults raise."""
        found = c_void_p()
        _driver.call("cuCtxGetCurrent", byref(found))
        if found.value is None and self.index == 0:
            # Such a thread, autograd's for one, is on device 0 already, so this changes nothing that it can see.
            _driver.call("cuCtxSetCurrent", self._context)
        with _driver.current(self._context):
            _driver.call("cuLaunchKernelEx", *call)
