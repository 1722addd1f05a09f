"""KV caches of transformers, which are known here by their names and attributes alone.

A cache holds a list of layers, and each block indexes it by its own number. Traced as it is, that would fix the number
and take a graph for every block. So while a graph runs, the list is swapped for one that holds only this block's layer.
Dynamo traces the cache's own methods, and what they set is set on the real cache and the real layer.
"""

import functools
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from torch import Tensor

from .refusal import Refusal
from .tracing import refuse_trace

_HOME = "transformers.cache_utils"
_HOME_OF_ROOM = "cupy_rmsnorm.torch._decode.room"  # the layers of a decoding step that is replayed
_KNOWN = ("DynamicCache", "StaticCache")
_PAIR = "EncoderDecoderCache"


def is_cache(kind: type) -> bool:
    """Whether it is any of transformers' caches. `CacheView` says whether that kind can be served."""
    return any(each.__module__ == _HOME and each.__name__ == "Cache" for each in kind.__mro__)


@functools.cache
def _has_layers_that_we_know() -> bool:
    return tuple(map(int, sys.modules["transformers"].__version__.split(".")[:2])) >= (4, 57)


def _refuse_other_layer() -> NoReturn:  # type: ignore[misc]
    refuse_trace("it reads the cache's entry for another layer")


class OneLayer:
    """Stands for the list of a cache's layers, and has only one of them.

    Its index is a symbol in the trace, and comparing two symbols fixes neither. So one graph serves every index.
    """

    def __init__(self, layers: list[Any], index: int) -> None:
        self.cache_index, self.length = index, len(layers)
        self.layer = layers[index] if index < len(layers) else None

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        if index != self.cache_index or self.layer is None:
            _refuse_other_layer()
        return self.layer

    def __iter__(self) -> Iterator[Any]:
        _refuse_other_layer()


class OneFlag:
    """Stands for the dict that says of each layer whether its cross-attention is cached."""

    def __init__(self, flags: Mapping[int, bool], index: int) -> None:
        self.cache_index, self.flag = index, flags.get(index)

    def get(self, index: int, default: bool | None = None) -> bool | None:
        if index != self.cache_index:
            _refuse_other_layer()
        return default if self.flag is None else self.flag

    def __setitem__(self, index: int, flag: bool) -> None:
        if index != self.cache_index:
            _refuse_other_layer()
        self.flag = flag


class CacheView:
    """Inside a `with`, the cache shows only one layer."""

    def __init__(self, cache: Any, index: int | None) -> None:
        if index is None or index < 0:
            raise Refusal("it is given a cache, and has no `layer_idx` that says which layer of the cache is its own")
        self.cache, self.index = cache, index
        self._is_pair = type(cache).__name__ == _PAIR
        self._parts = (cache.self_attention_cache, cache.cross_attention_cache) if self._is_pair else (cache,)
        for part in self._parts:
            if type(part).__module__ != _HOME or type(part).__name__ not in _KNOWN:
                reason = f"its cache is a {type(part).__name__}, and only DynamicCache and StaticCache are served"
                raise Refusal(reason, tries_parts=False)
            if not _has_layers_that_we_know():
                raise Refusal(
                    "a cache is served only from transformers 4.57. Upgrade, or train with use_cache=False",
                    tries_parts=False,
                )
            if part.offloading:
                raise Refusal("its cache is offloaded", tries_parts=False)
        self._lists = [part.layers for part in self._parts]

    @property
    def layers(self) -> list[Any]:
        return [layers[self.index] for layers in self._lists if self.index < len(layers)]

    @property
    def outline(self) -> tuple[object, ...]:
        return tuple([(type(layer), getattr(layer, "is_initialized", None)) for layer in self.layers])

    def tensors(self) -> list[Tensor]:
        """What the block's layers hold. Raises a Refusal for a layer of a kind that cannot be served."""
        for layer in self.layers:
            if type(layer).__module__ not in (_HOME, _HOME_OF_ROOM) or "Quantized" in type(layer).__name__:
                raise Refusal(
                    f"its cache's layer is a {type(layer).__name__}, which is quantised or unknown", tries_parts=False
                )
        values = [value for layer in self.layers for value in vars(layer).values()]
        values += [item for value in values if isinstance(value, dict) for item in value.values()]
        return [value for value in values if isinstance(value, Tensor)]

    def __enter__(self) -> None:
        self._added = []
        for part, layers in zip(self._parts, self._lists, strict=True):
            # A cache that was made without a config grows as its layers are first updated.
            if len(layers) == self.index and part.layer_class_to_replicate is not None:
                layers.append(part.layer_class_to_replicate())
                self._added.append(layers)
            part.layers = OneLayer(layers, self.index)
        if self._is_pair:
            self._flags = self.cache.is_updated
            self.cache.is_updated = OneFlag(self._flags, self.index)

    def __exit__(self, *_: object) -> None:
        for part, layers in zip(self._parts, self._lists, strict=True):
            part.layers = layers
        for layers in self._added:
            if not layers[-1].is_initialized:
                layers.pop()
        if self._is_pair:
            if (flag := self.cache.is_updated.flag) is not None:
                self._flags[self.index] = flag
            self.cache.is_updated = self._flags
