"""CUDA graphs, straight from the driver.

Torch's own class ties its random generator to a capture. A draw on any other thread then raises, and so does every
draw after a capture that has failed.
"""

from collections.abc import Callable
from ctypes import byref, c_ulonglong, c_void_p
from typing import TypeVar

from . import driver

_T = TypeVar("_T")
_NON_BLOCKING = 1  # other threads' work on the default stream then neither waits for a capture nor ends it


def new_stream(device: int) -> int:
    """A stream that nothing else uses. It is never destroyed, so its address never comes again."""
    stream = c_void_p()
    with driver.on_device(device):
        driver.call("cuStreamCreate", byref(stream), _NON_BLOCKING)
    return stream.value or 0


class CudaGraph:
    """Work that was captured once and can be launched many times. Call `close` when done with it."""

    def __init__(self, device: int) -> None:
        self._device = device
        self._executable = c_void_p()

    def capture(self, stream: int, work: Callable[[], _T]) -> _T:
        """Calls `work`, whose launches on the stream are kept and not run. The capture ends whatever is raised."""
        graph = c_void_p()
        with driver.on_device(self._device):
            try:
                try:
                    driver.call("cuStreamBeginCapture_v2", c_void_p(stream), driver.RELAXED_CAPTURE)
                    result = work()
                finally:
                    status = driver.library().cuStreamEndCapture(c_void_p(stream), byref(graph))
                if status:
                    raise driver.error("cuStreamEndCapture", status)
                driver.call("cuGraphInstantiateWithFlags", byref(self._executable), graph, c_ulonglong(0))
            finally:
                if graph:
                    driver.library().cuGraphDestroy(graph)
        return result

    def launch(self, stream: int) -> None:
        with driver.on_device(self._device):
            driver.call("cuGraphLaunch", self._executable, c_void_p(stream))

    def close(self) -> None:
        """A launch that is under way still finishes."""
        executable, self._executable = self._executable, c_void_p()
        if executable:
            driver.library().cuGraphExecDestroy(executable)
