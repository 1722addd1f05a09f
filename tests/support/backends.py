"""Where a test runs: NumPy, the emulator or a GPU, each with guarded and poisoned memory."""

import contextlib
import dataclasses
import functools
import math
import os
from unittest import mock

import numpy as np

from cupy_rmsnorm._arrays import kinds
from cupy_rmsnorm._plan.tile import GpuLimits
from cupy_rmsnorm._runtime import compiler, devices, driver
from cupy_rmsnorm._spec.overlap import extent
from cupy_rmsnorm._spec.strides import Spec

from .emulator import Emulator

H100 = GpuLimits(90, 132, 2048, 50 << 20, (132, 120, 120), dependent_launch=True)
H200 = dataclasses.replace(H100, l2_bytes=60 << 20, bytes_per_second=4.8e12)
# Few SMs, so that small inputs make every block walk several rows.
SMALL_HOPPER = dataclasses.replace(H100, sm_count=8, cluster_sms=(8, 8, 8), l2_bytes=1 << 20)
LIMITS = {
    "": {},
    "sm75": {
        "arch": 75,
        "threads_per_sm": 1024,
        "cluster_sms": (),
        "dependent_launch": False,
    },
    "staged": {"threads_per_block": 0},
}
# Under a sanitizer, guards would hide stray reads and poison would hide reads of unwritten memory.
SANITIZED = bool(os.environ.get("CUPY_RMSNORM_TEST_SANITIZED"))
GUARD = 0 if SANITIZED else 256
POISON = 0xFF  # NaN in every format
# In a worker that has run JAX, a thread of XLA's polls its streams, and that ends a capture in torch's default mode.
CAPTURE_MODE = "thread_local"


@functools.cache
def has_gpu():
    try:
        driver.call("cuInit", 0)
    except (OSError, RuntimeError):
        return False
    return True


@contextlib.contextmanager
def installed(name, **emulator_options):
    """Plan for the limits after the dash in `name`, on the GPU or on an emulator that serves host memory."""
    place, _, limits = name.partition("-")
    with contextlib.ExitStack() as stack:
        stack.callback(devices.clear_caches)
        devices.clear_caches()
        device = None
        if place == "emulator":
            limits = dataclasses.replace(SMALL_HOPPER, **LIMITS[limits])
            device = Emulator(limits, **{"sanitize": SANITIZED, **emulator_options})
            stack.enter_context(mock.patch.dict(devices.devices, {devices.HOST: device}))
        elif place == "gpu":
            device = devices.device(0)
            stack.enter_context(
                mock.patch.object(device, "limits", dataclasses.replace(device.limits, **LIMITS[limits]))
            )
        yield device


class Backend:
    def __init__(self, name, **emulator_options):
        self.name, self.on_gpu, self._emulator_options = name, name.startswith("gpu"), emulator_options
        self._buffers = []

    def __enter__(self):
        self._stack = contextlib.ExitStack()
        self.device = self._stack.enter_context(installed(self.name, **self._emulator_options))
        kind = kinds.CUPY if self.on_gpu else kinds.NUMPY
        self._stack.enter_context(mock.patch.object(kind, "allocate", self._allocate))
        return self

    def __exit__(self, kind, *rest):
        self._stack.close()
        if kind is None:
            self.check_guards()

    def _buffer(self, size, contents=None):
        # Misaligned rows are read in whole aligned 16-byte pieces, as allocators round up anyway.
        total = -(-max(size, 1) // 16) * 16 + 2 * GUARD
        if self.on_gpu:
            cupy = compiler.cupy()
            memory = cupy.cuda.MemoryPointer(cupy.cuda.Memory(total), 0) if SANITIZED else cupy.cuda.alloc(total)
            buffer = cupy.ndarray(total, np.uint8, memory)
            if contents is not None or not SANITIZED:
                memory.memset_async(POISON, total)
            if contents is not None:
                buffer[GUARD : GUARD + size].set(contents)
        else:
            buffer = np.full(total, POISON, np.uint8)
            if contents is not None:
                buffer[GUARD : GUARD + size] = contents
        self._buffers.append((buffer, size))
        return buffer

    def _view(self, buffer, offset, shape, dtype, strides):
        if self.on_gpu:
            return compiler.cupy().ndarray(shape, dtype, buffer.data + GUARD + offset, strides)
        return np.ndarray(shape, dtype, buffer, GUARD + offset, strides if np.prod(shape) else None)

    def _allocate(self, shape, strides, result_type):
        dtype = result_type[0]
        buffer = self._buffer(math.prod(shape) * dtype.itemsize)
        array = self._view(buffer, 0, shape, dtype, tuple(stride * dtype.itemsize for stride in strides))
        return array, array.data.ptr if self.on_gpu else array.ctypes.data

    def put(self, values, layout="dense"):
        """A copy of a NumPy array on this backend, laid out as LAYOUTS says. The gaps hold NaN."""
        if values is None:
            return None
        whole, view = LAYOUTS[layout if values.size and values.ndim else "dense"](values.shape, values.dtype)
        whole.reshape(-1).view(np.uint8)[:] = POISON
        view[...] = values
        buffer = self._buffer(whole.nbytes, whole.reshape(-1).view(np.uint8))
        offset = view.ctypes.data - whole.ctypes.data
        return self._view(buffer, offset, values.shape, values.dtype, view.strides)

    def get(self, array):
        """A NumPy copy, made with no kernel of CuPy's."""
        if array is None or not self.on_gpu:
            return None if array is None else array.copy()
        if array.size == 0:
            return np.empty(array.shape, array.dtype)
        low, high = extent(Spec(array.shape, [n // array.itemsize for n in array.strides], ""), array.itemsize)
        host = compiler.cupy().ndarray(high - low, np.uint8, array.data + low).get()
        return np.ndarray(array.shape, array.dtype, host, -low, array.strides).copy()

    def check_guards(self):
        while GUARD and self._buffers:
            buffer, size = self._buffers.pop()
            for guard in (buffer[:GUARD], buffer[GUARD + size :]):
                assert (self.get(guard) == POISON).all(), "bytes beside an array were written"
        self._buffers.clear()


def _sliced(grow, pick):
    def make(shape, dtype):
        whole = np.empty((*shape[:-1], grow(shape[-1])), dtype)
        return whole, whole[..., pick(shape[-1])]

    return make


def _offset(shape, dtype):
    whole = np.empty(int(np.prod(shape)) + 1, dtype)
    return whole, whole[1:].reshape(shape)


def _permuted(order_of):
    def make(shape, dtype):
        order = order_of(len(shape))
        whole = np.empty([shape[axis] for axis in order], dtype)
        return whole, whole.transpose(np.argsort(order))

    return make


LAYOUTS = {
    "dense": lambda shape, dtype: (np.empty(shape, dtype),) * 2,
    "offset": _offset,
    "padded": _sliced(lambda n: 3 * n, lambda n: slice(n, 2 * n)),
    "ragged": _sliced(lambda n: n + 3, lambda n: slice(3, None)),
    "stepped": _sliced(lambda n: 2 * n, lambda n: slice(None, None, 2)),
    "reversed": _sliced(lambda n: n, lambda n: slice(None, None, -1)),
    "transposed": _permuted(lambda rank: list(range(rank))[::-1]),
    "channels_last": _permuted(lambda rank: [0, *range(2, rank), 1][:rank]),
    "rows_swapped": _permuted(lambda rank: [*list(range(rank - 1))[::-1], rank - 1]),
}
