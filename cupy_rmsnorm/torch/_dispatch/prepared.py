"""The one cache of prepared calls on torch's tensors.

A key says what is asked for. Under it stands an entry for each set of dtypes, ranks and widths, with the guard that
recognises those. A caller looks one up only while `internals.guards_suffice()`, or inside an operator.

Each way into the kernels looks here first, with a key that it can build without checking its arguments.
docs/architecture.md lists them, with what each saves.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from torch import Tensor

from ..._runtime import devices
from ..._spec.operands import OPERANDS, Role
from ..._spec.problem import Problem
from . import internals
from .request import Request

Run = Callable[..., tuple[Tensor, ...]]  # takes the tensors that are present, and returns the results
_MOST_ENTRIES = 16  # under one key


class Prepared(NamedTuple):
    guard: Callable[..., bool]
    run: Run


entries = devices.Cache()


def find(key: Hashable, tensors: Sequence[object]) -> Prepared | None:
    """The one that serves these. They may be anything that a user has passed."""
    for tensor in tensors:
        if not isinstance(tensor, Tensor) or tensor.is_nested:  # a guard would abort the process on a nested one
            return None
    for entry in entries.get(key, ()):
        if entry.guard(*tensors):
            return entry  # type: ignore[no-any-return]
    return None


def remember(key: Hashable, request: Request, run: Run) -> Run:
    """`run` will serve calls under this key whose tensors differ from these only in rows and strides."""
    problem, sizes, strides = request.problem(), [], []
    for name, tensor in request.tensors.items():
        whole = is_pinned(problem, name)
        pins = [whole or (name == "x" and axis in problem.axes) for axis in range(tensor.ndim)]
        sizes.append([size if pin else None for size, pin in zip(tensor.shape, pins, strict=True)])
        strides.append([stride if whole else None for stride in tensor.stride()])
    _add(key, Prepared(internals.guard_for([*request.tensors.values()], sizes, strides), run))
    return run


def share(key: Hashable, other_key: Hashable, tensors: Sequence[object]) -> None:
    """Let the entry that serves these tensors under one key serve them under another."""
    if (entry := find(key, tensors)) and entry not in entries.get(other_key, ()):
        _add(other_key, entry)


def _add(key: Hashable, entry: Prepared) -> None:
    entries.keep(key, [entry, *entries.get(key, ())[: _MOST_ENTRIES - 1]])


def is_pinned(problem: Problem, name: str) -> bool:
    """Whether the guard holds its whole geometry."""
    return OPERANDS[name].role is Role.PARAMETER and len(problem[name].shape) == len(problem.axes)
