"""One decoding step at fixed addresses: rehearsed eagerly, then captured, then replayed until something changes."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from . import eligibility, recorder
from .arguments import StepArguments
from .head import FinalNorms
from .reasons import NotReplayed, from_error
from .snapshot import Snapshot
from .step import DecodingStep, is_known_function


class Recording:
    """Each method either takes its step, or raises NotReplayed and leaves the cache as it was."""

    def __init__(self, model: Any, forward: Callable[..., Any], cache: Any) -> None:
        from .room import Room  # it imports transformers

        self._model, self._forward = model, forward
        self._room = Room(cache, model.device)
        self._launch: Callable[[], None] | None = None
        self._output: Any = None  # what each launch writes
        self._resources = contextlib.ExitStack()
        self._resources.callback(self._room.close)

    @property
    def is_full(self) -> bool:
        return self._room.steps_left == 0

    def rehearse(self, kwargs: dict[str, Any], steps_left: int) -> Any:
        """Runs the step eagerly, which lets blocks be traced and libraries plan. A capture allows neither."""
        eligibility.check_model(self._model)
        try:
            self._room.open(steps_left)
            self._arguments = StepArguments(kwargs, self._room, inspect.signature(self._model.forward).parameters)
            self._padding_stays_in_front = self._arguments.pads_only_in_front() and _appends_to_its_mask(self._model)
            with self._room.undoing_on_failure():
                step = self._new_step()
                output = self._run(step)
                self._room.check_mask_values(step.masks)
                self._mask_count = len(step.masks)
                self._snapshot = Snapshot(self._model, self._arguments.others, self._room, step.namespaces)
                result = self._copy_of(output)
        except Exception as error:  # if the call itself is at fault, the model's own forward will say so
            raise from_error("the step failed on a cache of a fixed size", error) from error
        self._room.finish_step()
        return result

    def replay(self, kwargs: dict[str, Any]) -> Any | None:
        """Its first call captures the step. It returns None, with the step not taken, if anything has changed."""
        snapshot = self._snapshot
        if not (self._arguments.match(kwargs) and snapshot.memory_is_in_place() and self._room.follows_cache()):
            return None
        # A launch that writes only spare places does no harm, so the long check is made while the GPU runs it.
        checks_first = self._launch is None or self._room.has_states
        if checks_first and not snapshot.holds():
            return None
        launch = self._launch or self._capture()
        self._arguments.load(kwargs)
        launch()
        if not (checks_first or snapshot.holds()):
            return None
        self._room.finish_step()
        return self._copy_of(self._output)

    def _capture(self) -> Callable[[], None]:
        """If its Python changes anything, the first launch completes this step, and the next is not replayed."""
        step = self._new_step(masks_of_rehearsal=self._mask_count)
        try:
            lent = self._resources.enter_context(recorder.borrowed(self._room.device))
            self._launch, self._output = lent.record(lambda: self._run(step))
        except Exception as error:
            raise _why_capture_failed(error) from error
        return self._launch

    def close(self) -> None:
        self._launch = self._output = None
        self._resources.close()

    def _new_step(self, masks_of_rehearsal: int | None = None) -> DecodingStep:
        final_norms = FinalNorms(self._model, self._room.has_the_token_in_every_layer)
        return DecodingStep(final_norms, self._padding_stays_in_front, masks_of_rehearsal)

    def _run(self, step: DecodingStep) -> Any:
        with _without_autocasts_cache(), self._room.stepping(), step.watching():
            output = self._forward(**self._arguments.fixed)
            step.final_norms.compute_those_that_are_kept()
        self._room.check_masks(step.masks)
        return output

    def _copy_of(self, output: Any) -> Any:
        """The next launch overwrites the output, so the caller gets a copy, with the caller's own cache in it."""
        return type(output)(**{name: self._copy_of_field(name, value) for name, value in output.items()})

    def _copy_of_field(self, name: str, value: object) -> object:
        if value is self._room.stand_in:
            return self._room.cache
        if value is None or self._snapshot.has(value):  # such as the encoder's output, which is only handed back
            return value
        if type(value) is tuple:
            return tuple(self._copy_of_field(name, each) for each in value)
        if not isinstance(value, Tensor) or name.endswith("attentions"):
            raise NotReplayed(f"the step returns `{name}`, which may grow with the cache")
        return value.clone()


@contextlib.contextmanager
def _without_autocasts_cache() -> Iterator[None]:
    """Its copies of the weights can be freed while the graph lives. Blocks' guards want the same in the rehearsal."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


def _appends_to_its_mask(model: Any) -> bool:
    """Transformers' own methods only add ones at the end. A subclass's might hide tokens in the middle."""
    methods = model.prepare_inputs_for_generation, model._update_model_kwargs_for_generation
    return all(map(is_known_function, methods))


def _why_capture_failed(error: Exception) -> NotReplayed:
    if any(
        words in str(error) for words in ("operation not permitted when stream is capturing", "Cannot copy between")
    ):
        return NotReplayed(
            "the step passes values between the GPU and Python, as dynamic RoPE and a loop over experts do"
        )
    if "generator" in str(error).lower():
        return NotReplayed("the step draws random numbers, as dropout does in training mode")
    return from_error("the step could not be captured", error)
