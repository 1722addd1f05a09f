"""How capture recognises what `patch` has put on a model, and how a patched norm learns that it is being captured."""

import contextlib
import types
from collections.abc import Iterator

import torch

from .._dispatch.internals import constant_under_dynamo

STATE = "_cupy_rmsnorm_state"  # the attribute in which a patched norm keeps what is known of it
BLOCKS_FORWARD = "_block_forward"  # the forward that `patch` gives a block has code whose name ends so
_captures: list[None] = []  # Dynamo's lock lets only one thread trace


class PatchedNorm(torch.nn.Module):
    """A base class of every norm that `patch` has taken."""

    def _recognise_again_if_changed(self) -> None:
        """Probes the norm again if what its forward reads has changed. That cannot be done during a trace."""
        raise NotImplementedError


@contextlib.contextmanager
def capturing() -> Iterator[None]:
    _captures.append(None)
    try:
        yield
    finally:
        _captures.pop()


@constant_under_dynamo
def is_capturing() -> bool:
    """Whether the trace that is under way is ours, and not that of the user's torch.compile."""
    return bool(_captures)


def is_block_forward(value: object) -> bool:
    function = value.__func__ if isinstance(value, types.MethodType) else None
    return isinstance(function, types.FunctionType) and function.__code__.co_name.endswith(BLOCKS_FORWARD)
