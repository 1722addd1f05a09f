"""Blocks whose forward starts a gradient checkpoint. What runs inside that checkpoint is captured, and not the forward.

The checkpoint itself stays the block's own, with all its options.
"""

import contextlib
import inspect
import types
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from .mentions import words_in

Forward = Callable[..., Any]


def _starts_a_checkpoint(function: object) -> bool:
    """A guess. Where it is wrong, the block is only captured from another function than it could be."""
    return inspect.isfunction(function) and any("checkpoint" in word for word in words_in(function.__code__))


def place_of_wrapped(forward: Forward) -> int | None:
    """For a decorator's function that starts a checkpoint, as transformers' does: which cell has the real forward."""
    wrapped = getattr(forward, "__wrapped__", None)
    if not (inspect.isfunction(wrapped) and _starts_a_checkpoint(forward)):
        return None
    for place, cell in enumerate(forward.__closure__ or ()):
        with contextlib.suppress(ValueError):  # the cell is empty
            if cell.cell_contents is wrapped:
                return place
    return None


def around(forward: Any, place: int, inner: Forward) -> Forward:
    """A copy of that decorator's function, which calls `inner` where it would call the real forward."""
    cells = list(forward.__closure__)
    cells[place] = types.CellType(inner)
    copy = types.FunctionType(forward.__code__, forward.__globals__, None, forward.__defaults__, tuple(cells))
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy


def checkpointed_methods(block: Module) -> list[str]:
    """The names of the methods that its forward may run in a checkpoint, as in `checkpoint(self._forward, x)`."""
    forward = inspect.unwrap(type(block).forward)
    names = set(words_in(forward.__code__)) if _starts_a_checkpoint(forward) else set()
    names -= {*dir(Module), *vars(block)}
    return sorted(name for name in names if inspect.isfunction(inspect.getattr_static(type(block), name, None)))
