"""The cache of a video VAE in diffusers, such as Wan's or Qwen-Image's.

It is a list with the last frames of each convolution, `feat_cache`, and a list with the number of the next one,
`feat_idx`. Traced as they are, those would take a graph for every block. So a graph gets a list of only the block's
own entries, and a number that starts from 0. Both are copied back once it has run.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .refusal import Refusal

_NAMES = ("feat_cache", "feat_idx")


@functools.lru_cache(maxsize=256)
def _signature_with_frames(forward: Callable[..., Any]) -> inspect.Signature | None:
    if not getattr(forward, "__module__", "").startswith("diffusers."):
        return None
    signature = inspect.signature(forward)
    return signature if signature.parameters.keys() >= set(_NAMES) else None


class FrameCacheView:
    """`args` and `kwargs` are the call's, with the two short lists in place of the long ones."""

    def __init__(self, module: Module, call: inspect.BoundArguments) -> None:
        self._entries, self._next = (call.arguments[name] for name in _NAMES)
        is_as_known = type(self._entries) is list and type(self._next) is list and [*map(type, self._next)] == [int]
        if not is_as_known:
            raise Refusal("its feat_cache and feat_idx are not a list of frames and a list of one number")
        # A block that asks for more entries than it has convolutions fails its trace, and runs unfused.
        count = sum(isinstance(each, torch.nn.Conv3d) and each.kernel_size[0] > 1 for each in module.modules())
        self._start = self._next[0]
        self.own_entries, self._own_next = self._entries[self._start : self._start + count], [0]
        call.arguments.update(zip(_NAMES, (self.own_entries, self._own_next), strict=True))
        self.args, self.kwargs = call.args[1:], call.kwargs

    @classmethod
    def of(
        cls, forward: Callable[..., Any], module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> "FrameCacheView | None":
        """None if the call has no such cache."""
        if (signature := _signature_with_frames(forward)) is None:
            return None
        call = signature.bind(module, *args, **kwargs)
        return cls(module, call) if all(call.arguments.get(name) is not None for name in _NAMES) else None

    def tensors(self) -> list[Tensor]:
        return [each for each in self.own_entries if isinstance(each, Tensor)]

    def copy_back(self) -> None:
        self._entries[self._start : self._start + len(self.own_entries)] = self.own_entries
        self._next[0] = self._start + self._own_next[0]
