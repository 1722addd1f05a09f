"""A GPU: its limits, its compiled kernels, and their launches."""

import ctypes
import logging
import struct
import time
from collections.abc import Callable, Sequence
from ctypes import byref, c_void_p
from typing import Any

from .._plan.source import Variant, source
from .._plan.tile import GpuLimits
from . import driver
from .compiler import check_compiler, cupy, raw_kernel

OLDEST_ARCH = 75
_DEPENDENT = driver.LaunchAttribute(driver.PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,))
_log = logging.getLogger("cupy_rmsnorm")

# Takes the number of blocks, the bytes of the arguments that follow the addresses, the addresses and a stream.
Kernel = Callable[[int, bytes, Sequence[int], int], None]


class Gpu:
    def __init__(self, index: int) -> None:
        cupy()
        driver.call("cuInit", 0)
        self.index = index
        self._handle = driver.query("cuDeviceGet", index)
        self._context = driver.primary_context(index)
        # Never evicted: a CUDA graph may hold a kernel. It grows with widths and options, not with rows.
        self.kernels: dict[Variant, tuple[Any, Kernel]] = {}
        self.limits = self._read_limits()

    def _read_limits(self) -> GpuLimits:
        def attribute(which: int) -> int:
            return driver.query("cuDeviceGetAttribute", which, self._handle)

        arch = attribute(driver.MAJOR) * 10 + attribute(driver.MINOR)
        if arch < OLDEST_ARCH:
            raise RuntimeError(f"GPU {self.index} is sm_{arch}; cupy_rmsnorm needs sm_{OLDEST_ARCH} or later")
        check_compiler(arch)
        return GpuLimits(
            arch=arch,
            sm_count=attribute(driver.SM_COUNT),
            threads_per_sm=attribute(driver.THREADS_PER_SM),
            l2_bytes=attribute(driver.L2_BYTES),
            cluster_sms=self._cluster_sms(attribute(driver.SHARED_BYTES_PER_SM)) if arch >= 90 else (),
            # Graphs capture dependent launches from CUDA 12.3.
            dependent_launch=arch >= 90 and driver.version() >= 12030,
            bytes_per_second=2000 * attribute(driver.MEMORY_KILOHERTZ) * attribute(driver.MEMORY_BUS_BITS) / 8,
        )

    def _cluster_sms(self, shared_bytes: int) -> tuple[int, ...]:
        """A cluster lies within one GPC, and their sizes differ from chip to chip, so ask the driver."""
        filled = []
        with driver.current(self._context), driver.beside_capture():
            probe = raw_kernel('extern "C" __global__ void probe() {}', "probe")
            probe.max_dynamic_shared_size_bytes = one_per_sm = shared_bytes * 3 // 4
            for size in (2, 4, 8):
                attribute = driver.LaunchAttribute(driver.CLUSTER_DIMENSION, 0, (size, 1, 1))
                config = driver.launch_config(size, 32, one_per_sm, attribute)
                if not (clusters := driver.active_clusters(c_void_p(probe.kernel.ptr), config)):
                    break
                filled.append(clusters * size)
        return tuple(filled)

    def kernel(self, variant: Variant) -> Kernel:
        if variant not in self.kernels:
            start = time.perf_counter()
            with driver.current(self._context), driver.beside_capture():
                compiled = raw_kernel(source(variant), variant.entry)
                self.kernels.setdefault(variant, (compiled, self._launcher(compiled.kernel.ptr, variant)))
            _log.debug("compiled or loaded %s in %.0f ms", variant, 1000 * (time.perf_counter() - start))
        return self.kernels[variant][1]

    def _launcher(self, function: int, variant: Variant) -> Kernel:
        attribute = _DEPENDENT if dict(variant.macros)["DEPENDENT_LAUNCH"] else None
        config = bytes(driver.launch_config(1, variant.threads, 0, attribute))
        at = driver.LaunchConfig.stream.offset
        after_blocks, after_stream = config[4:at], config[at + 8 :]
        launch_kernel = driver.library().cuLaunchKernelEx
        # The driver copies the arguments during the call, with the GIL released. So each thread
        # borrows a buffer for that long. It holds the configuration and then the arguments.
        idle: list[Any] = []

        def new_buffer(addresses: int, rest: int) -> Any:
            layout = struct.Struct(f"=I{len(after_blocks)}sQ{len(after_stream)}s{addresses}Q{rest}s")
            buffer = (ctypes.c_uint64 * (layout.size // 8 + 8))()
            parameters = (c_void_p * 1)(ctypes.addressof(buffer) + len(config))
            call = (byref(buffer), c_void_p.from_param(function), byref(parameters), None)
            return layout.pack_into, memoryview(buffer), call

        def launch(blocks: int, arguments: bytes, addresses: Sequence[int], stream: int) -> None:
            try:
                write, buffer, call = borrowed = idle.pop()
            except IndexError:
                write, buffer, call = borrowed = new_buffer(len(addresses), len(arguments))
            write(buffer, 0, blocks, after_blocks, stream, after_stream, *addresses, arguments)
            if launch_kernel(*call):
                self._launch_in_context(call)
            idle.append(borrowed)

        return launch

    def _launch_in_context(self, call: tuple[Any, ...]) -> None:
        """The driver refuses a launch from a thread with no context, or with another device's. Other faults raise."""
        found = c_void_p()
        driver.call("cuCtxGetCurrent", byref(found))
        if found.value is None and self.index == 0:
            # Such a thread, autograd's for one, is on device 0 already, so this changes nothing that it can see.
            driver.call("cuCtxSetCurrent", self._context)
        with driver.current(self._context):
            driver.call("cuLaunchKernelEx", *call)
