"""Device time from CUDA graphs, and host time taken in turns."""

import contextlib
import dataclasses
import functools
import math
import operator
import random
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch

from cupy_rmsnorm._runtime import devices, gpu

from . import side_by_side

ROTATED_BYTES, MOST_SETS = 256 << 20, 32
# Enough calls in a graph that the gap between its replays does not count.
LEAST_CALLS = 12
TURNS = 100
_GEMM_OR_ATTENTION = re.compile(r"(?i)gemm|gemv|nvjet|cutlass|xmma|cublas|splitk|flash|fmha|sdpa|cudnn")


def wait_for_turn() -> None:
    """A row that has to wait first frees its cached GPU memory, since the rows that are timed before it may need it."""
    side_by_side.wait_for_turn(make_room=torch.cuda.empty_cache)


def set_count(input_bytes: int) -> int:
    """How many sets of inputs to rotate through, so that L2 does not serve them."""
    return max(2, min(MOST_SETS, -(-ROTATED_BYTES // input_bytes)))


def _captured(calls: Sequence[Callable[[], object]]) -> tuple[torch.cuda.CUDAGraph, list[object]]:
    """A graph of the calls on the current stream, which must not be the default one, and each call's output."""
    for call in calls:
        call()
    graph, rounds = torch.cuda.CUDAGraph(), -(-LEAST_CALLS // len(calls))
    # Once JAX has run, a thread of its own polls its streams, and would end a capture in the default mode.
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        # Kept alive: an output that reused the last one's memory would stay in L2.
        outputs = [call() for _ in range(rounds) for call in calls]
    finally:
        graph.capture_end()
    return graph, outputs


def device_turns(calls: Mapping[str, Sequence[Callable[[], object]]]) -> dict[str, float]:
    """The median time of each, taken in turns: a GEMM's time drifts with the GPU's power."""
    graphs = {name: _captured(each) for name, each in calls.items()}
    turns = [
        [elapsed_milliseconds(graph.replay, repeats=4) * 1000 / len(outputs) for graph, outputs in graphs.values()]
        for _ in range(15)
    ]
    return dict(zip(graphs, map(statistics.median, zip(*turns, strict=True)), strict=True))


def device_microseconds(calls: Sequence[Callable[[], object]]) -> float:
    """The time of one call, replayed in a graph."""
    graph, outputs = _captured(calls)
    # The least of several, since the first after freeing memory reads slow.
    best = min(elapsed_milliseconds(graph.replay, repeats=6) for _ in range(4)) * 1000 / len(outputs)
    del graph, outputs
    if torch.cuda.memory_reserved() > torch.cuda.mem_get_info()[1] // 2:
        free_cached_memory()  # a dead graph holds its pool until then
    return best


def streaming_microseconds(moved_bytes: int) -> float:
    """The time to move that many at the rate of `x * 2` on tensors that L2 cannot hold."""
    tensors = [torch.randn(ROTATED_BYTES // 2, dtype=torch.bfloat16, device="cuda") for _ in range(2)]
    doubling = min(device_microseconds([functools.partial(torch.mul, x, 2) for x in tensors]) for _ in range(3))
    return doubling * moved_bytes / (2 * ROTATED_BYTES)


def free_cached_memory() -> None:
    torch.cuda.empty_cache()
    time.sleep(0.2)  # the GPU is a tenth slower for a moment afterwards


def elapsed_milliseconds(call: Callable[[], object], repeats: int) -> float:
    """The mean over `repeats`, after one more call that keeps the GPU busy while the first is issued."""
    wait_for_turn()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    call()
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / repeats


def busy_microseconds(calls: Mapping[str, Callable[[], object]], turns: int = 7) -> dict[str, dict[str, float]]:
    """For each, how long any kernel ran ("all"), and how long none but those outside GEMMs and attention ("glue")."""
    wait_for_turn()
    found: dict[str, list[tuple[float, float]]] = {name: [] for name in calls}
    for _ in range(turns):
        for name, call in calls.items():
            call()
            torch.cuda.synchronize()
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
                call()
                torch.cuda.synchronize()
            kernels = [each for each in profile.events() or () if each.device_type.name == "CUDA"]
            busy = covered([each.time_range for each in kernels])
            heavy = covered([each.time_range for each in kernels if _GEMM_OR_ATTENTION.search(each.name)])
            assert busy > heavy > 0, f"the profiler did not see {name}'s kernels"
            found[name].append((busy, busy - heavy))
    medians = {name: map(statistics.median, zip(*times, strict=True)) for name, times in found.items()}
    return {name: dict(zip(("all", "glue"), each, strict=True)) for name, each in medians.items()}


def covered(intervals: Sequence[Any]) -> float:
    """The length of their union. With dependent launch, one kernel starts before the last has ended."""
    total, reached = 0.0, -math.inf
    for each in sorted(intervals, key=operator.attrgetter("start")):
        total, reached = total + max(0, each.end - max(each.start, reached)), max(reached, each.end)
    return total


def host_turns(calls: dict[str, Callable[[], object]], repeats: int, turns: int) -> dict[str, list[float]]:
    """Microseconds to issue each call, in each turn. In shuffled turns, the machine's moods reach all alike."""
    wait_for_turn()
    times: dict[str, list[float]] = {name: [] for name in calls}
    order = random.Random(0)
    for _ in range(turns):
        for name, call in order.sample(list(calls.items()), len(calls)):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            times[name].append((time.perf_counter() - start) / repeats * 1e6)
    return times


def elapsed_turns(calls: Mapping[str, Callable[[], object]], turns: int) -> dict[str, list[float]]:
    """Microseconds until the device has finished each call, in shuffled turns, after one turn that does not count."""

    def finished(call: Callable[[], object]) -> None:
        call()
        torch.cuda.synchronize()

    times = host_turns({name: functools.partial(finished, call) for name, call in calls.items()}, 1, turns + 1)
    return {name: each[1:] for name, each in times.items()}


def median_ratio(times: Mapping[str, Sequence[float]], name: str, other: str) -> float:
    """Of the two times within a turn."""
    return statistics.median(a / b for a, b in zip(times[name], times[other], strict=True))


def median_milliseconds(times: Mapping[str, Sequence[float]]) -> dict[str, float]:
    return {name: statistics.median(each) / 1000 for name, each in times.items()}


def host_microseconds(calls: dict[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    return {name: min(times) for name, times in host_turns(calls, repeats, TURNS).items()}


def besides_compiling(call: Callable[[], Any]) -> tuple[Any, float]:
    """Its result, and its seconds without those in which one of our kernels was compiled or loaded."""
    compile_kernel, spent = gpu.raw_kernel, []

    def timed(*arguments: Any) -> Any:
        start = time.perf_counter()
        kernel = compile_kernel(*arguments)
        spent.append(time.perf_counter() - start)
        return kernel

    with mock.patch.object(gpu, "raw_kernel", timed):
        start = time.perf_counter()
        return call(), time.perf_counter() - start - sum(spent)


@contextlib.contextmanager
def no_dependent_launch() -> Iterator[None]:
    device = devices.device(torch.cuda.current_device())
    limits = device.limits
    device.limits = dataclasses.replace(limits, dependent_launch=False)
    devices.clear_caches()
    try:
        yield
    finally:
        device.limits = limits
        devices.clear_caches()
