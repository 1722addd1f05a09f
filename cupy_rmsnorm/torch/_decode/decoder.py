"""The route of each step of one decoding loop: a rehearsal, a replay, or the model's own forward."""

import collections
import logging
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from .reasons import REHEARSED, REPLAYED, NotReplayed
from .recording import Recording

# Rehearsing and recording take about as long as three steps, so fewer than this many cannot gain.
_FEWEST_STEPS = 4
# After its first few, each recording that a change has ended must have been paid for by this many replays.
_FREE_CHANGES, _REPLAYS_THAT_PAY = 2, 16
_AFTER_A_CHANGE = "the model, its arguments or torch's flags changed during the call, so a step was recorded anew"
_log = logging.getLogger("cupy_rmsnorm")


class Decoder:
    """`most_steps` is how many the loop may take after the prompt's call."""

    def __init__(self, model: Module, forward: Callable[..., Any], cache: object, most_steps: int) -> None:
        self.counts: collections.Counter[str] = collections.Counter()  # of the steps so far, by how they ran
        self._model, self._forward, self._cache, self._most_steps = model, forward, cache, most_steps
        self._has_read_prompt = False
        self._recording: Recording | None = None
        self._changes = 0
        self._refusal: str | None = None  # once there is one, every step runs the model's own forward

    def call(self, kwargs: dict[str, Any]) -> Any:
        """Serves a call of the model that has this loop's cache."""
        is_step = self._has_read_prompt and _has_one_token(kwargs)
        self._has_read_prompt = True
        if not is_step:
            return self._forward(**kwargs)
        if self._refusal is None:
            try:
                return self._step(kwargs)
            except NotReplayed as refusal:
                _log.debug("decoding eagerly", exc_info=True)
                self._refusal = str(refusal)
        self.close()
        self.counts[self._refusal] += 1
        return self._forward(**kwargs)

    def _step(self, kwargs: dict[str, Any]) -> Any:
        """Raises NotReplayed with the step not taken."""
        recording = self._recording
        if recording is None or recording.is_full:
            return self._rehearse(kwargs, REHEARSED)
        if (output := recording.replay(kwargs)) is not None:
            self.counts[REPLAYED] += 1
            return output
        self._changes += 1
        if self._changes > _FREE_CHANGES + self.counts[REPLAYED] // _REPLAYS_THAT_PAY:
            raise NotReplayed("the model, its arguments or torch's flags kept changing during the call")
        return self._rehearse(kwargs, _AFTER_A_CHANGE)

    def _rehearse(self, kwargs: dict[str, Any], reason: str) -> Any:
        steps_left = self._most_steps - self.counts.total()
        if steps_left < _FEWEST_STEPS:
            raise NotReplayed("too few tokens were left for a recording to pay")
        self.close()
        self._recording = Recording(self._model, self._forward, self._cache)
        output = self._recording.rehearse(kwargs, steps_left)
        self.counts[reason] += 1
        return output

    def close(self) -> None:
        recording, self._recording = self._recording, None
        if recording is not None:
            recording.close()


def _has_one_token(kwargs: dict[str, Any]) -> bool:
    tokens = kwargs.get("decoder_input_ids", kwargs.get("input_ids"))
    return tokens is not None and tokens.ndim > 1 and tokens.shape[1] == 1
