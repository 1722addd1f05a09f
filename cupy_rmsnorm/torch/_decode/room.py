"""A cache with room: keys and values in buffers with spare places, and their length on the device.

The model's step is given a stand-in for the caller's cache. Between steps the caller's own cache is what stock's would
be, with views of those buffers for keys and values. So generate, beam search and processors use it as usual, and the
call can go on eagerly at any step.
"""

import contextlib
import copy
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils

from . import internals
from .contents import ExpectedWrites
from .reasons import NotReplayed
from .step import Mask

_GROWING_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer"}
_GROWING_LAYERS |= {"LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"}
_KNOWN_LAYERS = _GROWING_LAYERS | {"LinearAttentionLayer", "DummyLayer"}
# Growing takes about two eager steps, which is little beside the most. Within these limits the spare places take no
# more memory than the filled ones do, or than the bytes below.
_FEWEST_SPARE, _MOST_SPARE, _SPARE_BYTES = 32, 512, 64 << 20
_ALIGNMENT = 16  # SDPA copies a mask whose length is no multiple of this


class LayerWithRoom:
    """Goes in front of a growing layer's own class. Fused blocks trace these methods."""

    is_compileable = True  # so that transformers always makes a mask, which hides the spare places
    keys: Tensor
    values: Tensor
    place: Tensor  # the index of this step's token in the buffers
    lengths: tuple[Tensor, Tensor]  # the tokens so far, before and after this step's
    first_position: int  # of the token at index 0. A window has dropped those before it
    updates: int  # in this step

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        for buffer, new in ((self.keys, key_states), (self.values, value_states)):
            # Under autocast, stock's concatenation widens 16-bit values to a float32 cache.
            buffer.index_copy_(2, self.place, new.float() if buffer.dtype == torch.float32 else new)
        self.updates += 1
        return self.keys, self.values

    def get_seq_length(self) -> Tensor:
        return self.lengths[self.updates]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.keys.shape[2], self.first_position


@functools.cache
def _class_with_room(layer_class: type) -> type:
    metaclass: type[type] = type(layer_class)
    return metaclass(f"{layer_class.__name__}WithRoom", (LayerWithRoom, layer_class), {"__module__": __name__})


class _CacheLayout(NamedTuple):
    """What the buffers of all layers with one window have in common."""

    window: int | None
    filled: int  # when the room was opened
    capacity: int  # no two layouts have the same, so a mask's length says whose it is


class _GrowingLayer(NamedTuple):
    own: Any  # the caller's
    stand_in: Any
    layout: _CacheLayout


class Room:
    def __init__(self, cache: Any, device: torch.device) -> None:
        self.cache, self.device = cache, device
        self._growing: list[_GrowingLayer] = []
        self._steps = 0

    def open(self, most_steps: int) -> None:
        """Moves the keys and values into buffers with room for up to that many steps."""
        own_layers = _self_attention(self.cache).layers
        growing = [layer for layer in own_layers if _is_growing(layer)]
        lengths = {layer.get_seq_length() for layer in growing}
        if len(lengths) > 1:
            raise NotReplayed("the cache's layers hold different numbers of tokens")
        self.length: int | None = next(iter(lengths), None)  # when it was opened
        self.steps_left = min(most_steps, _spare_places(growing))
        self._layouts = _layouts(growing, self.steps_left)
        spare = [each.capacity - each.filled for each in self._layouts.values()]
        self.most_spare = max(spare, default=self.steps_left)

        # One launch advances them all: the two lengths, then each layout's place.
        counts = [self.length or 0, (self.length or 0) + 1, *(each.filled for each in self._layouts.values())]
        self._counters = torch.tensor(counts, device=self.device)
        self.stand_in = _copy_of_cache(self.cache)
        stand_ins = _self_attention(self.stand_in).layers
        for number, own in enumerate(own_layers):
            if _is_growing(own):
                stand_ins[number] = self._with_room(own, vars(stand_ins[number]))
        self._own_entries, self._stand_in_entries = _Entries(self.cache), _Entries(self.stand_in)
        self._states = [each for layer in own_layers for each in _states_of(layer)]
        self.has_states = bool(self._states)  # which a step overwrites
        self.host_tensors = [each for each in self._states if each.device != self.device]

    def _with_room(self, own: Any, attributes: dict[str, Any]) -> Any:
        layout = self._layouts[_window_of(own)]
        own_class: type = type(own)
        stand_in: Any = object.__new__(_class_with_room(own_class))
        vars(stand_in).update(attributes)
        vars(stand_in).pop("cumulative_length", None)  # a replay would not advance this Python number
        for name in ("keys", "values"):
            kept = getattr(own, name)
            if kept.ndim != 4 or kept.shape[2] != layout.filled or kept.device != self.device:
                raise NotReplayed(f"the cache holds {name} of an unusual shape, or on another device")
            # The spare places are multiplied by a weight of zero, so they must be finite.
            buffer = torch.nn.functional.pad(kept, (0, 0, 0, layout.capacity - layout.filled)).contiguous()
            setattr(stand_in, name, buffer)
            setattr(own, name, buffer[:, :, : layout.filled])  # this frees the old tensor before the next is copied
        index = 2 + list(self._layouts).index(layout.window)
        stand_in.place, stand_in.lengths = self._counters[index : index + 1], (self._counters[0], self._counters[1])
        stand_in.first_position, stand_in.updates = own.get_seq_length() - layout.filled, 0
        self._growing.append(_GrowingLayer(own, stand_in, layout))
        return stand_in

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """Around one step's Python, which may only add a token to each layer, and write states in place."""
        yield
        if any(each.stand_in.updates != 1 for each in self._growing):
            raise NotReplayed("the step does not add one token to each layer of the cache")
        for each in self._growing:
            each.stand_in.updates = 0
        if not self._stand_in_entries.are_unchanged():
            raise NotReplayed("the step replaces what the cache holds, where a replay can only write into it")
        self._counters += 1

    def has_the_token_in_every_layer(self) -> bool:
        """During a step."""
        return all(each.stand_in.updates for each in self._growing)

    @contextlib.contextmanager
    def undoing_on_failure(self) -> Iterator[None]:
        """Keys and values need no undoing, since a step writes them into spare places."""
        saved = [each.clone() for each in self._states]
        try:
            yield
        except BaseException:
            for state, before in zip(self._states, saved, strict=True):
                state.copy_(before)
            raise

    def check_masks(self, masks: Sequence[Mask]) -> None:
        """Stock's cache drops what has left a window. Here it stays in the buffers, so a mask must hide it."""
        for window, _, capacity in self._layouts.values():
            own_masks = [mask for mask in masks if mask.length == capacity]
            if not own_masks or any(mask.tensor is None for mask in own_masks):
                raise NotReplayed('its attention takes no mask from transformers, as "sdpa" and "eager" do')
            # A model whose layers all slide may also make a full mask, which it does not use.
            if window is not None and all(mask.window != window for mask in own_masks):
                raise NotReplayed("its cache keeps a sliding window that its attention mask does not have")

    def check_mask_values(self, masks: Sequence[Mask]) -> None:
        """For the first step. It waits for the device."""
        for _, filled, capacity in self._layouts.values():
            for mask in masks:
                if mask.length == capacity and mask.tensor is not None and mask.tensor[..., filled + 1 :].any():
                    raise NotReplayed("its attention is not causal")

    def finish_step(self) -> None:
        """Makes the caller's cache show the token that the step has added."""
        self._steps += 1
        self.steps_left -= 1
        with internals.untracked_views():
            for own, stand_in, (window, filled, _) in self._growing:
                end = filled + self._steps
                shown = end if window is None else min(end, window - 1)
                own.keys = stand_in.keys.narrow(2, end - shown, shown)
                own.values = stand_in.values.narrow(2, end - shown, shown)
                if window is not None:
                    own.cumulative_length += 1
        self._own_entries.remember()

    @property
    def writes_of_a_step(self) -> list[ExpectedWrites]:
        """Those that `finish_step` makes into the caller's layers."""
        return [ExpectedWrites(vars(own), 2 if layout.window is None else 3) for own, _, layout in self._growing]

    def follows_cache(self) -> bool:
        """Whether the buffers hold what the caller's cache does. Beam search's reordered tensors are copied back in."""
        return self._own_entries.are_unchanged() or self._own_entries.take_back_tensors()

    def close(self) -> None:
        """Gives the caller's cache tensors of their own size, one layer at a time."""
        self.stand_in = self._own_entries = self._stand_in_entries = None  # type: ignore[assignment]
        with contextlib.suppress(torch.OutOfMemoryError):  # the views are right too, and only keep more memory
            while self._growing:
                own = self._growing.pop().own
                if own.is_initialized:
                    own.keys, own.values = own.keys.clone(), own.values.clone()


class _Entries:
    """Every value that a cache and its layers hold, to see later whether any has been replaced."""

    def __init__(self, cache: Any) -> None:
        self._containers: list[Any] = []
        for part in dict.fromkeys([cache, *_parts_of(cache)]):
            layers = vars(part).get("layers", [])
            self._containers += [layers, *(each for holder in (part, *layers) for each in _dicts_of(holder))]
        self._live_values = [each.values() if type(each) is dict else each for each in self._containers]
        self.remember()

    def remember(self) -> None:
        self._values = self._read()

    def _read(self) -> list[Any]:
        return list(itertools.chain.from_iterable(self._live_values))

    def are_unchanged(self) -> bool:
        values = self._read()
        return len(values) == len(self._values) and all(map(operator.is_, values, self._values))

    def take_back_tensors(self) -> bool:
        """If only tensors were replaced, each by one like it, their values go into the old ones, which go back."""
        places = [(holder, key) for holder in self._containers for key in _keys_of(holder)]
        if len(places) != len(self._values):
            return False
        replaced = [
            (holder, key, old)
            for (holder, key), old in zip(places, self._values, strict=True)
            if holder[key] is not old
        ]
        if not all(_can_be_copied(holder[key], old) for holder, key, old in replaced):
            return False
        for holder, key, old in replaced:
            holder[key] = old.copy_(holder[key])
        return True


def _keys_of(holder: dict[Any, Any] | list[Any]) -> Sequence[Any]:
    return list(holder) if isinstance(holder, dict) else range(len(holder))


def _can_be_copied(new: object, old: object) -> bool:
    if type(new) is not Tensor or type(old) is not Tensor:
        return False
    is_alike = (new.shape, new.dtype, new.device) == (old.shape, old.dtype, old.device)
    return is_alike and new.untyped_storage().data_ptr() != old.untyped_storage().data_ptr()


def _dicts_of(holder: object) -> list[dict[Any, Any]]:
    return [vars(holder), *(each for each in vars(holder).values() if type(each) is dict)]


def _parts_of(cache: Any) -> list[Any]:
    if isinstance(cache, cache_utils.EncoderDecoderCache):
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [cache]


def _self_attention(cache: Any) -> Any:
    return _parts_of(cache)[0]


def _copy_of_cache(cache: Any) -> Any:
    """It shares the tensors, and nothing else that a step could change."""
    copied = _with_own_dicts(cache)
    if isinstance(cache, cache_utils.EncoderDecoderCache):
        copied.self_attention_cache, copied.cross_attention_cache = map(_copy_of_cache, _parts_of(cache))
        return copied
    copied.layers = [_with_own_dicts(layer) for layer in cache.layers]
    for layer in copied.layers:
        if type(layer).__module__ != cache_utils.__name__ or type(layer).__name__ not in _KNOWN_LAYERS:
            raise NotReplayed(f"its cache has a layer of the kind {type(layer).__name__}, which is not known")
        if getattr(layer, "record_past", False):
            raise NotReplayed("its cache keeps past states, so that assisted generation can roll it back")
        vars(layer)["is_compileable"] = True
    return copied


def _with_own_dicts(holder: Any) -> Any:
    copied = copy.copy(holder)
    vars(copied).update({name: dict(value) for name, value in vars(holder).items() if type(value) is dict})
    return copied


def _is_growing(layer: Any) -> bool:
    return type(layer).__name__ in _GROWING_LAYERS and layer.is_initialized


def _window_of(layer: Any) -> int | None:
    return layer.sliding_window if layer.is_sliding else None  # type: ignore[no-any-return]


def _states_of(layer: Any) -> list[Tensor]:
    """What linear attention updates in place."""
    values = [value for each in _dicts_of(layer) for name, value in each.items() if name not in ("keys", "values")]
    is_linear = isinstance(layer, cache_utils.LinearAttentionCacheLayerMixin)
    return [each for each in values if is_linear and isinstance(each, Tensor)]


def _spare_places(growing: Sequence[Any]) -> int:
    tensors = [each for layer in growing for each in (layer.keys, layer.values) if each.ndim == 4]
    bytes_of_a_token = sum(each.nbytes // max(each.shape[2], 1) for each in tensors)
    affordable = max(sum(each.nbytes for each in tensors), _SPARE_BYTES) // max(bytes_of_a_token, 1)
    return int(min(max(affordable, _FEWEST_SPARE), _MOST_SPARE))


def _layouts(growing: Sequence[Any], spare: int) -> dict[int | None, _CacheLayout]:
    layouts: dict[int | None, _CacheLayout] = {}
    for layer in growing:
        window, length = _window_of(layer), layer.get_seq_length()
        if window not in layouts:
            filled = length if window is None else min(length, window - 1)
            capacity = -(-(filled + spare) // _ALIGNMENT) * _ALIGNMENT
            while any(capacity == each.capacity for each in layouts.values()):
                capacity += _ALIGNMENT
            layouts[window] = _CacheLayout(window, filled, capacity)
    return layouts
