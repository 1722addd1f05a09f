"""The plans of one symbolic problem, compiled as each is first needed, and their launches for given sizes."""

import logging
import struct
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from .._plan.planner import Plan, plan
from .._plan.sizes import Integer, Size, evaluator
from .._spec.problem import Problem
from . import warming
from .devices import Device

MAX_BLOCKS = 2**31 - 1
_log = logging.getLogger("cupy_rmsnorm")

Launcher = Callable[[Sequence[int], int], None]  # takes the given operands' addresses, then the results', and a stream
Workspace = Callable[[int], tuple[Any, int]]  # from a size in bytes to an array to keep alive and its address
_Binder = Callable[[Sequence[int]], Launcher]


class Plans:
    """The problem's sizes are expressions of `inputs` integers. `relatives` gives the others that warm_up compiles."""

    def __init__(
        self,
        problem: Problem,
        inputs: int,
        device: Device,
        workspace: Workspace,
        relatives: Callable[[], Iterable[Problem]] = tuple,
    ) -> None:
        self._problem, self._inputs, self._device, self._workspace = problem, inputs, device, workspace
        self._relatives = relatives
        self._loaded: list[tuple[int, float, frozenset[str], _Binder]] = []

    def launcher(self, integers: Sequence[int], rows: int, misaligned: frozenset[str] = frozenset()) -> Launcher:
        for least, most, for_misaligned, bind in self._loaded:
            if least <= rows <= most and misaligned == for_misaligned:
                return bind(integers)
        start, problem = time.perf_counter(), self._problem
        planned = plan(problem, self._device.limits, misaligned, rows)
        _log.debug(
            "planned %s for %d rows of %s %s in %.2f ms: %s, from %d to %s rows",
            " ".join(problem.results), rows, [problem["x"].shape[axis] for axis in problem.axes], problem["x"].dtype,
            1000 * (time.perf_counter() - start), " ".join(launch.variant.kernel for launch in planned.launches),
            planned.least_rows, planned.most_rows,
        )  # fmt: skip
        warming.compile_ahead(self._device, lambda: (problem, *self._relatives()), misaligned, planned)
        bind = self._compiled(planned)
        self._loaded.append((planned.least_rows, planned.most_rows, misaligned, bind))
        return bind(integers)

    def _compiled(self, planned: Plan) -> _Binder:
        values: list[Integer] = [planned.workspace_bytes, *planned.scratch_offsets, 0]
        offsets, workspace, steps = slice(1, len(values) - 1), self._workspace, []
        for variant, blocks, integers, reals in planned.launches:
            # Those after the last that varies are packed now.
            count = max((number for number, each in enumerate(integers, 1) if isinstance(each, Size)), default=0)
            rest = struct.pack(f"={len(integers) - count}q", *integers[count:]) + reals
            pack, at = struct.Struct(f"={count}q").pack, len(values)
            steps.append((self._device.kernel(variant), at, pack, slice(at + 1, at + 1 + count), rest))
            values += blocks, *integers[:count]
        evaluate, is_single = evaluator(values, self._inputs), len(steps) == 1 and not planned.scratch_offsets

        def bind(integers: Sequence[int]) -> Launcher:
            found, launchers = evaluate(integers), []
            for kernel, at, pack, varying, rest in steps:
                if (blocks := found[at]) > MAX_BLOCKS:
                    raise ValueError(f"x has so many rows that it takes {blocks} blocks; the limit is {MAX_BLOCKS}")
                launchers.append(partial(kernel, blocks, pack(*found[varying]) + rest))
            return launchers[0] if is_single else partial(_launch_all, launchers, workspace, found[0], found[offsets])

        return bind


def _launch_all(
    launchers: Sequence[Launcher],
    workspace: Workspace,
    size: int,
    offsets: Sequence[int],
    addresses: Sequence[int],
    stream: int,
) -> None:
    if offsets and launchers:
        # Freed on return: both pools hand memory out again only in the order of this stream.
        _workspace, start = workspace(size)
        addresses = list(addresses)
        for offset in offsets:
            addresses.append(start + offset)
    for launcher in launchers:
        launcher(addresses, stream)
