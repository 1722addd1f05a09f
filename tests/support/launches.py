"""Which of our kernels a call launches."""

import contextlib
from unittest import mock

from cupy_rmsnorm._runtime import devices
from cupy_rmsnorm._runtime.gpu import Gpu

from .emulator import Emulator


@contextlib.contextmanager
def launches():
    """The names of our kernels that are launched meanwhile, on the emulator or on a GPU."""
    names = []

    def noting(kernel):
        def noting_kernel(device, variant):
            launch = kernel(device, variant)
            return lambda *arguments: names.append(variant.kernel) or launch(*arguments)

        return noting_kernel

    with contextlib.ExitStack() as stack:
        for kind in (Emulator, Gpu):
            stack.enter_context(mock.patch.object(kind, "kernel", noting(kind.kernel)))
        devices.clear_caches()
        stack.callback(devices.clear_caches)
        yield names
