"""Which FP8 context a call runs in. A checkpoint's recomputation must repeat the forward that it stands for.

Backward runs outside the `with`, and by then delayed scaling may have moved on. So each checkpoint remembers what the
calls inside it chose, as it does a fused block's route.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .._dispatch import checkpoints, internals
from ._context import Context, state
from ._delayed import StepScales
from ._recipes import Scaling

_LOST_CONTEXT = (
    "a checkpoint recomputes {what} outside the FP8 context of its forward, and {why}; "
    "enter the FP8 context inside the checkpoint"
)
_LOST_SCALES = (
    "a block with delayed scaling runs during backward, but not in a checkpoint that tells which forward it repeats; "
    "use torch.utils.checkpoint or a reentrant checkpoint, or another recipe"
)


class Fp8Step(NamedTuple):
    context: Context
    scales: StepScales | None = None  # delayed scaling's


class Fp8Steps:
    """One block's."""

    def __init__(self) -> None:
        self._last: Fp8Step | None = None
        self._scalings: set[str | None] = set()  # all that its forward has run with

    def take(self, advance: Callable[[Context], StepScales | None]) -> tuple[Fp8Step, bool]:
        """This call's, and whether it is a recomputation. `advance` gives the scales for a context that is new."""
        begun, recomputing = checkpoints.around()
        step: Fp8Step | None = recomputing.recall(self) if recomputing else None
        is_recomputation = step is not None or (internals.backward_pass() is not None and self._last is not None)
        if step is None:
            step = self._without_record() if is_recomputation else self._new(advance)
        for checkpoint in begun:
            checkpoint.remember(self, step)
        return step, is_recomputation

    def restart(self) -> None:
        """The next call takes a step, even within the same `with`."""
        self._last = None

    def _new(self, advance: Callable[[Context], StepScales | None]) -> Fp8Step:
        context = state.context
        if self._last is None or self._last.context.entry is not context.entry:
            self._last = Fp8Step(context, advance(context))
            self._scalings.add(context.scaling)
        return self._last

    def _without_record(self) -> Fp8Step:
        """For a checkpoint of an unknown kind. It is served only where there is no doubt."""
        context = state.context
        if context.entered_in != internals.backward_pass():
            if self._last is None or len(self._scalings) > 1:
                raise RuntimeError(_LOST_CONTEXT.format(what="a block", why="it has run with several recipes"))
            context = self._last.context
        if "delayed" in (context.scaling or ""):
            raise RuntimeError(_LOST_SCALES)
        return Fp8Step(context)


_operators_scalings: set[Scaling | None] = set()


def _runs_forward_again(begun: Sequence[checkpoints.Checkpoint], recomputing: checkpoints.Checkpoint | None) -> bool:
    """Whether a call during backward comes from a checkpoint, and not from a compiled backward that recomputes.

    The latter has its forward's scaling traced in. It runs without gradients, and begins no autograd function.
    """
    if begun or torch.is_grad_enabled():
        return True
    return recomputing is not None and not recomputing.is_reentrant


def scaling_to_run(traced: Scaling | None) -> Scaling | None:
    """The operator's scaling. Compiled code reads the context as it stands, and a checkpoint recomputes outside it."""
    running, scaling = internals.backward_pass(), traced
    begun, recomputing = checkpoints.around()
    if running is not None and _runs_forward_again(begun, recomputing):
        recalled = recomputing.recall(scaling_to_run) if recomputing else None
        scaling = recalled[0] if recalled else traced
        if recalled is None and running != state.context.entered_in and len(_operators_scalings | {traced}) > 1:
            raise RuntimeError(_LOST_CONTEXT.format(what="a compiled block", why="it is of an unknown kind"))
        # Any other checkpoint keeps the backward of the first run, and takes only tensors from this one.
        if recomputing and scaling != traced and recomputing.is_reentrant:
            raise RuntimeError(_LOST_CONTEXT.format(what="a compiled block", why="the checkpoint is reentrant"))
    _operators_scalings.add(scaling)
    for checkpoint in begun:
        checkpoint.remember(scaling_to_run, [scaling])  # in a list, since `recall` gives None for no record
    return scaling
