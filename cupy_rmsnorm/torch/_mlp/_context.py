"""fp8_autocast, and what it means when a checkpoint runs a forward again during backward."""

import collections
import contextlib
import contextvars
from collections.abc import Iterator
from typing import NamedTuple

from .._dispatch.internals import backward_pass, next_node_number, running_node_number


class _Context(NamedTuple):
    is_on: bool
    since: int  # autograd's next node, when this came into force
    entered_in: int | None  # the backward pass that was running then


_current = contextvars.ContextVar("fp8_context", default=_Context(False, 0, None))  # noqa: B039


@contextlib.contextmanager
def fp8_autocast(enabled: bool = True) -> Iterator[None]:
    """LayerNormMLP's GEMMs run in FP8 in here, and so does the backward of what ran in here, checkpointed or not."""
    outer = _current.get()
    _current.set(_Context(enabled, next_node_number(), backward_pass()))
    try:
        yield
    finally:
        _current.set(outer._replace(since=next_node_number()))


class Fp8History:
    """When one block changed between FP8 and not. A recomputation must repeat the forward that it stands for."""

    def __init__(self) -> None:
        self._changes: collections.deque[_Context] = collections.deque(maxlen=256)

    def uses_fp8(self) -> bool:
        context, running = _current.get(), backward_pass()
        if running is None:
            if not self._changes or self._changes[-1].is_on != context.is_on:
                self._changes.append(context)
        elif context.entered_in != running and self._changes:  # the checkpointed code did not enter it again
            node = running_node_number()
            return next((each for each in reversed(self._changes) if each.since <= node), self._changes[0]).is_on
        return context.is_on
