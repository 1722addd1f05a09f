"""Taking over a model's forward while one of transformers' decoding loops runs it.

`generate` looks its loop up on the model's class. So the loops of `GenerationMixin` are wrapped, once, and a wrapper
does nothing for a model that was not patched with cuda_graphs=True. No method is left on the model between calls.
"""

import collections
import contextlib
import functools
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from . import eligibility
from .decoder import Decoder

StepCounts = collections.Counter[str]  # by how they ran
# It returns None for a model whose steps are not to be replayed.
CountsOf = Callable[[Module], StepCounts | None]

_ASSISTED_LOOP = "_assisted_decoding"
_LOOPS = ("_sample", "_beam_search", _ASSISTED_LOOP)
_ASSISTED = "assisted generation checks several tokens in each step"
_ANOTHER_CACHE = "the model replaced the cache that generate gave it"
_lock = threading.Lock()
_wrapped_loops: set[str] = set()


def can_generate(module: Module) -> bool:
    mixin = _generation_mixin()
    return mixin is not None and isinstance(module, mixin)


def _generation_mixin() -> type | None:
    """None if nothing has imported it, in which case no model has it."""
    return getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", None)


def wrap_loops(counts_of: CountsOf) -> None:
    mixin = _generation_mixin()
    with _lock:
        for name in _LOOPS:
            if hasattr(mixin, name) and name not in _wrapped_loops:
                setattr(mixin, name, _wrapped(getattr(mixin, name), name, counts_of))
                _wrapped_loops.add(name)


def _wrapped(loop: Callable[..., Any], name: str, counts_of: CountsOf) -> Callable[..., Any]:
    @functools.wraps(loop)
    def replaying_loop(model: Module, input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        run_loop = functools.partial(loop, model, input_ids, *args, **kwargs)
        counts = None if is_dynamo_compiling() else counts_of(model)
        if counts is None:
            return run_loop()
        cache = eligibility.cache_among(kwargs.values())
        reason = _ASSISTED if name == _ASSISTED_LOOP else eligibility.objection_to_loop(model, cache)
        if reason:
            result, steps_counted = run_loop(), 0
        else:
            most_steps = kwargs["generation_config"].max_length - input_ids.shape[-1] - 1
            with _decoding(model, cache, most_steps, counts) as decoder:
                result = run_loop()
            steps_counted = decoder.counts.total()
        if (other_steps := _steps_taken(input_ids, result) - steps_counted) > 0:
            with _lock:
                counts[reason or _ANOTHER_CACHE] += other_steps
        return result

    return replaying_loop


def _steps_taken(prompt: Tensor, result: Any) -> int:
    """The first new token comes from the prompt's own call."""
    sequences = getattr(result, "sequences", result)
    return sequences.shape[-1] - prompt.shape[-1] - 1 if isinstance(sequences, Tensor) else 0


@contextlib.contextmanager
def _decoding(model: Module, cache: object, most_steps: int, counts: StepCounts) -> Iterator[Decoder]:
    with _lock:
        forward = vars(model).get("forward")
        if not isinstance(forward, _SteppingForward):
            forward = vars(model)["forward"] = _SteppingForward(model)
        decoder = forward.decoders[id(cache)] = Decoder(model, forward.own_forward, cache, most_steps)
    try:
        yield decoder
    finally:
        with _lock:
            counts.update(decoder.counts)
            forward.decoders.pop(id(cache), None)
            if not forward.decoders:
                forward.leave()
        decoder.close()


class _SteppingForward:
    """A model's forward while loops run it, on any number of threads. It knows each loop's calls by their cache.

    A call with another cache, as guidance makes from a logits processor, goes to the model's own forward.
    """

    def __init__(self, model: Module) -> None:
        self.decoders: dict[int, Decoder] = {}  # by the id of the cache
        self._model = model
        self._instance_forward = vars(model).get("forward")  # such as accelerate's wrapper for mixed precision
        self.__wrapped__ = model.forward  # generate reads its signature

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not (args or is_dynamo_compiling()):
            for value in kwargs.values():
                if decoder := self.decoders.get(id(value)):
                    return decoder.call(kwargs)
        return self.own_forward(*args, **kwargs)

    def own_forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._instance_forward is not None:
            return self._instance_forward(*args, **kwargs)
        return type(self._model).forward(self._model, *args, **kwargs)

    def leave(self) -> None:
        """If something has replaced this forward meanwhile, that stays."""
        if vars(self._model).get("forward") is not self:
            return
        if self._instance_forward is None:
            del self._model.forward
        else:
            self._model.forward = self._instance_forward  # type: ignore[method-assign]

    def __reduce__(self) -> tuple[object, ...]:
        """A copy of the model that another thread takes meanwhile gets the model's own forward."""
        return operator.getitem, ([self.__wrapped__], 0)
