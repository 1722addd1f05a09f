"""The kernels inside an XLA program, as a custom call.

The call's one attribute is its text, and its buffers give the sizes. So a program that was stored needs nothing but
the handler, which importing this registers. The last buffer is the workspace, whose size is fixed in the program.
"""

import threading
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from .._plan.layout import ALIGNMENT, fold
from .._plan.planner import plan
from .._plan.sizes import example
from .._plan.tile import GpuLimits
from .._runtime import devices, driver
from .._runtime.plans import Launcher, Plans
from .._spec.problem import Problem
from . import _ffi
from ._call import NamedCall

TARGET = "cupy_rmsnorm"  # stored programs name it
# An H100. It sizes the workspace where a program is exported for CUDA on a machine that has no GPU.
_ABSENT_GPU = GpuLimits(90, 132, 2048, 50 << 20, (132, 120, 120), True, bytes_per_second=3.35e12)
_running = threading.local()
_problems, _launchers = devices.Cache(), devices.Cache()


def export_checks() -> tuple[jax.export.DisabledSafetyCheck, ...]:
    """For exporting a program that calls these norms.

    Returns:
        What `jax.export.export` needs as `disabled_checks`, since it refuses custom calls that it does not
        know.
    """
    return (jax.export.DisabledSafetyCheck.custom_call(TARGET),)


# ---- While a program is traced.


def emit(call: NamedCall, platform: str, *arrays: Array) -> list[Array]:
    """Traces the call on whole arrays, or on one device's shards."""
    problem, indices = call.problem(arrays), _local_gpus() if platform == "cuda" else [devices.HOST]
    for index in indices:  # better now than in the first run, where other devices would wait
        _launcher(problem, index)
    gpus = [devices.device(index).limits for index in indices] or [_ABSENT_GPU]
    room = max(1, *(example(plan(problem, gpu).workspace_bytes) for gpu in gpus))

    # A result is declared with its axes in the order in which the kernels write them.
    specs = [problem[name] for name in call.results]
    orders = [np.argsort([-stride for stride in spec.strides], kind="stable") for spec in specs]
    blanks = [
        jax.ShapeDtypeStruct([spec.shape[axis] for axis in order], spec.dtype)
        for spec, order in zip(specs, orders, strict=True)
    ]
    found = jax.ffi.ffi_call(TARGET, [*blanks, jax.ShapeDtypeStruct((room,), np.uint8)])(*arrays, call=repr(call))
    return [each.transpose(np.argsort(order)) for each, order in zip(found, orders, strict=False)]


def _local_gpus() -> list[int]:
    try:
        return [each.local_hardware_id for each in jax.local_devices(backend="cuda")]
    except RuntimeError:  # there is no such backend
        return []


# ---- While it runs.


def _execute(text: bytes, buffers: list[_ffi.Buffer], stream: int | None) -> None:
    *arrays, workspace = buffers
    index = devices.HOST if stream is None else driver.device_of(workspace.address)
    if not devices.has_kernels(index):
        raise RuntimeError("this program launches kernels, and a CPU has none")
    if (problem := _problems.get(key := (text, *(each[1:] for each in arrays)))) is None:
        problem = _problems.keep(key, _checked_problem(NamedCall.from_text(text.decode()), arrays))
    addresses = [each.address for each in arrays]
    misaligned = frozenset(name for (name, _), at in zip(problem.operands, addresses, strict=True) if at % ALIGNMENT)
    _running.workspace = workspace
    _launcher(problem, index, misaligned)(addresses, stream or 0)


def _checked_problem(call: NamedCall, arrays: Sequence[_ffi.Buffer]) -> Problem:
    """The program may come from another version, and the kernels must not write past its buffers."""
    problem = call.problem([jax.ShapeDtypeStruct(each.shape, each.dtype) for each in arrays])
    wanted = [(sorted(spec.shape), spec.dtype) for _, spec in problem.fresh]
    if [(sorted(each.shape), each.dtype) for each in arrays[problem.given :]] != wanted:
        raise ValueError(f"the program's results are not those of {call}")
    return problem


def _launcher(problem: Problem, index: int, misaligned: frozenset[str] = frozenset()) -> Launcher:
    if (known := _launchers.get(key := (problem, index, misaligned))) is not None:
        return known  # type: ignore[no-any-return]
    plans = Plans(problem, 0, devices.device(index), _workspace)
    return _launchers.keep(key, plans.launcher((), example(fold(problem).rows), misaligned))


def _workspace(size: int) -> tuple[None, int]:
    """It is asked for before the first launch."""
    address, (room,), _ = _running.workspace
    if size > room:
        raise RuntimeError(
            f"this GPU needs a workspace of {size} bytes, and the program has {room}; it was made for another GPU or "
            "by another version, so export or compile it again here"
        )
    return None, address


_ffi.register(TARGET, _execute)
