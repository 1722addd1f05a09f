"""Capturing a step on a stream of our own, with memory that nothing else can be given while the graph lives."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from ..._runtime import graphs
from .._dispatch.internals import stream_function
from . import internals

_T = TypeVar("_T")
# With cuBLAS's workspace of 32 MiB, at most 64 stay after a call. Most steps need less, and then allocate nothing anew.
_MOST_KEPT_BYTES = 24 << 20
_lock = threading.Lock()
_idle: dict[tuple[torch.device, int], list["Recorder"]] = collections.defaultdict(list)


def can_record(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None


@contextlib.contextmanager
def borrowed(device: torch.device) -> Iterator["Recorder"]:
    """A recorder that no other call is using. Its graph ends with the `with`.

    Torch keeps a workspace for each pair of a stream and a cuBLAS handle, and hands a finished thread's handle to the
    next. So each handle gets its own recorder back, and a new thread for each request takes no more memory.
    """
    with torch.cuda.device(device):
        key = device, torch.cuda.current_blas_handle()
    with _lock:
        recorder = _idle[key].pop() if _idle[key] else Recorder(device)
    try:
        yield recorder
    finally:
        recorder.end_graph()
        with _lock:
            _idle[key].append(recorder)


class _Pool:
    """Memory of torch's allocator that only our stream is given, and that `empty_cache` leaves alone.

    `torch.cuda.MemPool` is not used, because its destructor asserts that no thread is capturing.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._id = device, torch.cuda.graph_pool_handle()
        self._uses = 0  # torch counts them, and frees the pool once each has been released

    @contextlib.contextmanager
    def allocating(self) -> Iterator[None]:
        """For the current stream."""
        internals.begin_allocating_to_pool(self._device, self._id)
        try:
            self._uses += 1
            yield
        finally:
            internals.end_allocating_to_pool(self._device, self._id)

    def segments(self) -> list[dict[str, Any]]:
        return internals.segments_of_pool(self._id)

    def free(self) -> None:
        for _ in range(self._uses):
            internals.release_pool(self._device, self._id)
        torch.cuda.empty_cache()  # until then, nothing else could use that memory


class Recorder:
    """A graph's GEMMs use the workspace of the stream that captured them, which torch may free at any time.

    That workspace lies in a pool that is never freed, so its memory stays ours, and no two graphs that live at once
    share it. The step's tensors lie in a second pool.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.ExternalStream(graphs.new_stream(device.index), device)
        self._workspaces, self._tensors = _Pool(device), _Pool(device)
        self._graph = graphs.CudaGraph(device.index)
        self._last_launch = torch.cuda.Event()

    def record(self, work: Callable[[], _T]) -> tuple[Callable[[], None], _T]:
        """A function that launches the work on the current stream, and the result that each launch writes."""
        self._make_workspaces()
        try:
            with torch.cuda.stream(self._stream), self._tensors.allocating():
                result = self._graph.capture(self._stream.cuda_stream, work)
        except BaseException:
            # CUDA may still hold the capture's error, and would report it for this thread's next launch.
            with contextlib.suppress(RuntimeError):
                torch.zeros(1, device=self._device)
            raise
        if not self._tensors.segments():
            raise RuntimeError("torch's caching allocator is not in use, so the step's memory cannot be kept")
        return functools.partial(self._launch, stream_function(self._device)), result

    def _launch(self, current_stream: Callable[[], int]) -> None:
        self._graph.launch(current_stream())

    def _make_workspaces(self) -> None:
        """Torch allocates them on a stream's first GEMM: one for cuBLAS, and one for the kind that adds a bias."""
        users_stream = torch.cuda.current_stream(self._device)
        users_stream.wait_event(self._last_launch)  # the last graph used the same memory, perhaps on another stream
        self._stream.wait_stream(users_stream)
        with torch.cuda.stream(self._stream), self._workspaces.allocating(), torch.autocast("cuda", enabled=False):
            torch.cuda.current_blas_handle()
            matrix = torch.zeros(16, 16, dtype=torch.float16, device=self._device)
            torch.nn.functional.linear(matrix, matrix, matrix[0])
        users_stream.wait_stream(self._stream)

    def end_graph(self) -> None:
        self._graph.close()
        self._last_launch.record(torch.cuda.current_stream(self._device))
        segments = self._tensors.segments()
        # What is still allocated may be a workspace that torch made anew during the capture, and goes on using.
        is_in_use = any(each["allocated_size"] for each in segments)
        if sum(each["total_size"] for each in segments) > _MOST_KEPT_BYTES and not is_in_use:
            self._last_launch.synchronize()
            pool, self._tensors = self._tensors, _Pool(self._device)
            pool.free()
