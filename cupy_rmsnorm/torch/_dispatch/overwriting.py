"""Keeping a norm's input for backward where the model goes on to write into it, as in `x += f(norm(x))`.

A model's own norm often saves a float32 copy, so such a model trains. Ours saves the input itself, and nothing tells
of a write before it is made. So the first calls work on a copy, which takes the input's place in memory, and note
whether the input was written before backward. If it never was, the copying stops.
"""

import dis
import functools
import inspect
import itertools
import traceback
import weakref
from collections.abc import Callable, Sequence
from types import CodeType
from typing import TypeVar

from torch import Tensor

from . import internals

_Results = TypeVar("_Results", bound=Tensor | Sequence[Tensor])
_LOADS_OF_METHODS = ("LOAD_ATTR", "LOAD_METHOD")
_WRITING_METHODS = {name for name in dir(Tensor) if name.endswith("_") and name[0] != "_"} - {"requires_grad_"}


class OverwriteDetector:
    """For one norm, or for one call of ours in a block's graph."""

    def __init__(self) -> None:
        self._is_overwritten = False  # once it is, every call works on a copy
        self._has_seen_a_call_end = False
        self._open_calls: weakref.WeakSet[_OpenCall] = weakref.WeakSet()

    def is_idle(self) -> bool:
        """Whether a call that autograd records can go without `run`.

        Autograd raises if a saved tensor has been written, but not under hooks such as a checkpoint's. So there the
        detector stays on, and a recomputation copies what its forward saw overwritten.
        """
        return self._has_seen_a_call_end and not self._is_overwritten and internals.packing_hook() is None

    def run(self, call: Callable[..., _Results], *inputs: Tensor) -> _Results:
        """`call(*inputs)`, where backward will read those inputs."""
        if not all(type(each) is Tensor and not (each.is_nested or each.is_inference()) for each in inputs):
            return call(*inputs)
        for each in list(self._open_calls):
            self._is_overwritten |= each.has_seen_a_write()
        if not (self._has_seen_a_call_end or self._is_overwritten):
            self._is_overwritten = _callers_may_write(inputs)
        copies = self._is_overwritten or not self._has_seen_a_call_end
        results = call(*[each.clone() for each in inputs]) if copies else call(*inputs)
        node = (results if isinstance(results, Tensor) else results[0]).grad_fn
        if node is not None and not self._is_overwritten:
            self._open_calls.add(open_call := _OpenCall(self, inputs))
            node.register_prehook(open_call.end)
        return results

    def note_end_of_call(self, was_written: bool) -> None:
        self._is_overwritten |= was_written or any(each.has_seen_a_write() for each in list(self._open_calls))
        self._has_seen_a_call_end = True


class _OpenCall:
    """It ends when backward reaches the call, or when the call's graph is dropped without one."""

    def __init__(self, detector: OverwriteDetector, inputs: Sequence[Tensor]) -> None:
        self._detector = detector
        self._counters = [internals.WriteCounter(each) for each in inputs]

    def has_seen_a_write(self) -> bool:
        return any(each.has_advanced() for each in self._counters)

    def end(self, gradients: object = None) -> None:
        if self._counters:
            was_written, self._counters = self.has_seen_a_write(), []
            self._detector.note_end_of_call(was_written)

    __del__ = end


def _callers_may_write(inputs: Sequence[Tensor]) -> bool:
    """Whether a running `forward` has one of them in a variable that its code writes in place, on any branch."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if "forward" in frame.f_code.co_name and (names := _written_variables(frame.f_code)):
            variables = frame.f_locals
            if any(variables.get(name) is each for name in names for each in inputs):
                return True
    return False


@functools.lru_cache(maxsize=256)
def _written_variables(code: CodeType) -> frozenset[str]:
    """Those that stand before an operator such as `+=`, or before a method such as `add_`."""
    names: set[str] = set()
    for first, second in itertools.pairwise(dis.get_instructions(code)):
        is_augmented = first.opname.startswith("INPLACE_") or (first.opname == "BINARY_OP" and "=" in first.argrepr)
        if is_augmented and second.opname.startswith("STORE_FAST"):
            names.add(_variables_of(second)[0])
        elif "LOAD_FAST" in first.opname and second.opname in _LOADS_OF_METHODS and second.argval in _WRITING_METHODS:
            names.add(_variables_of(first)[-1])
    return frozenset(names)


def _variables_of(instruction: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13, one instruction may name two."""
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
