"""warm_up(): compiling, ahead of need and in parallel, the kernels that other row counts take."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from .._plan.planner import Plan, every_plan
from .._plan.source import Variant
from .._spec.problem import Problem
from .devices import Device, clear_caches

# One pool, and the compilations given to it, for each `with warm_up()` that is open on any thread.
_open: list[tuple[ThreadPoolExecutor, dict[tuple[Device, Variant], Future[object]]]] = []


def warm_up() -> contextlib.AbstractContextManager[None]:
    """Compiles at the start the kernels that other numbers of rows would need later.

    Returns:
        A context manager. Inside it each call, forward or backward and on any thread, also compiles what any other
        row count would need. The compilations run in parallel with the calls, and leaving waits for them.

    Example:
        >>> import cupy as cp, cupy_rmsnorm
        >>> with cupy_rmsnorm.warm_up():
        ...     y = cupy_rmsnorm.rms_norm(cp.ones((8, 64), cp.float32))
    """
    return _warming_up()


@contextlib.contextmanager
def _warming_up() -> Iterator[None]:
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16), "cupy_rmsnorm-compile") as pool:
        started: dict[tuple[Device, Variant], Future[object]] = {}
        _open.append(session := (pool, started))
        clear_caches()  # so that calls which were prepared before are planned again
        try:
            yield
        finally:
            _open.remove(session)
    for compilation in started.values():
        compilation.result()


def compile_ahead(
    device: Device, problems: Callable[[], Iterable[Problem]], misaligned: Collection[str], own: Plan
) -> None:
    """`own` is the plan that the caller is about to compile itself."""
    for pool, started in _open[-1:]:
        plans = [each for problem in problems() for each in every_plan(problem, device.limits, misaligned)]
        variants = {launch.variant for each in plans for launch in each.launches}
        for variant in variants - {launch.variant for launch in own.launches}:
            if (device, variant) not in started:
                with contextlib.suppress(RuntimeError):  # another thread has just left the context
                    started[device, variant] = pool.submit(device.kernel, variant)
