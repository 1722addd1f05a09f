"""The kernels inside an XLA program. XLA calls back into Python with its stream and its buffers, workspace included.

This is what jax.experimental.buffer_callback lowers to. That function cannot be used itself: a shard's call is lowered
later, in a module of its own, and the callback must be registered with the whole program's. So this file has all
the private names of JAX's that the adapter uses.
"""

import dataclasses
import threading
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax._src import dispatch

from .._arrays import dlpack
from .._plan.layout import ALIGNMENT, fold
from .._plan.planner import plan
from .._plan.sizes import example
from .._runtime import devices
from .._runtime.plans import Launcher, Plans
from .._spec.problem import Problem
from ._call import NamedCall

# On a GPU, XLA records the launches in a CUDA graph, and calls back only when an address has changed.
_TARGETS = {"cuda": "xla_buffer_python_gpu_callback_cmd_buffer", "cpu": "xla_buffer_python_cpu_callback"}
_running = threading.local()
_launchers = devices.Cache()


def needs_devices(primitive: Any) -> None:
    """Otherwise JAX lowers it before it knows the mesh, which custom_partitioning asks for."""
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def _launcher(problem: Problem, index: int, misaligned: frozenset[str] = frozenset()) -> Launcher:
    if (known := _launchers.get(key := (problem, index, misaligned))) is not None:
        return known  # type: ignore[no-any-return]
    plans = Plans(problem, 0, devices.device(index), _workspace)
    return _launchers.keep(key, plans.launcher((), example(fold(problem).rows), misaligned))


def _workspace(size: int) -> tuple[None, int]:
    address, room = _running.workspace
    if size > room:
        raise RuntimeError(f"the kernels need a workspace of {size} bytes, and XLA was asked for {room}")
    return None, address


@dataclasses.dataclass
class Callback:
    """For one call in one program."""

    call: NamedCall
    platform: str
    number: int = -1  # among the program's callbacks
    problems: dict[Any, Problem] = dataclasses.field(default_factory=dict)  # by the operands' shapes

    def register(self, module_context: Any) -> "Callback":
        module_context.add_host_callback(self._run)
        self.number = len(module_context.host_callbacks) - 1
        return self

    def emit(self, *arrays: Array) -> list[Array]:
        """Traces the call on whole arrays, or on one device's shards."""
        problem, room = self.call.problem(arrays), 1
        self.problems[tuple(each.shape for each in arrays)] = problem
        # Compiling must not wait for the callback: there the stream is being captured, and other devices wait.
        is_gpu = self.platform == "cuda"
        for index in (
            [each.local_hardware_id for each in jax.local_devices(backend="cuda")] if is_gpu else [devices.HOST]
        ):
            _launcher(problem, index)
            room = max(room, plan(problem, devices.device(index).limits).workspace_bytes)  # type: ignore[type-var, assignment]

        # A result is declared with its axes in the order in which the kernels write them.
        specs = [problem[name] for name in self.call.results]
        orders = [sorted(range(len(spec.shape)), key=lambda axis, of=spec.strides: -of[axis]) for spec in specs]  # type: ignore[misc]
        blanks = [
            jax.ShapeDtypeStruct([s.shape[a] for a in order], s.dtype) for s, order in zip(specs, orders, strict=True)
        ]
        run = jax.ffi.ffi_call(_TARGETS[self.platform], [*blanks, jax.ShapeDtypeStruct((room,), np.uint8)])
        found = run(*arrays, index=np.uint64(self.number))
        return [each.transpose(np.argsort(order)) for each, order in zip(found, orders, strict=False)]

    def _run(self, context: Any, *buffers: Any) -> tuple[()]:
        """XLA turns an exception into an error of the call."""
        *addresses, workspace = (dlpack.read("a buffer", each.__dlpack__()).address for each in buffers)
        problem = self.problems[tuple(tuple(each.shape) for each in buffers[: len(self.call.given)])]
        index, stream = (
            (buffers[0].__dlpack_device__()[1], context.stream) if self.platform == "cuda" else (devices.HOST, 0)
        )
        _running.workspace = workspace, buffers[-1].shape[0]
        _launcher(problem, index, _misaligned(problem, addresses))(addresses, stream)
        return ()


def _misaligned(problem: Problem, addresses: Sequence[int]) -> frozenset[str]:
    return frozenset(name for (name, _), at in zip(problem.operands, addresses, strict=True) if at % ALIGNMENT)
