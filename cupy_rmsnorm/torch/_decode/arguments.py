"""A step's arguments, at addresses that stay the same from step to step."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._dispatch.internals import PLAIN_TYPES
from . import internals
from .reasons import NotReplayed

if TYPE_CHECKING:
    from .room import Room

_NUMBERS_AND_TEXT = (int, float, str)
_TOKEN_TYPES, _TEXT = "mm_token_type_ids", 0


class StepArguments:
    """Each tensor has a buffer, into which every step copies it. Any other argument must stay what it is.

    `accepted` are the names of the parameters of the model's forward.
    """

    def __init__(self, kwargs: dict[str, Any], room: "Room", accepted: Collection[str]) -> None:
        tensors = {name: value for name, value in kwargs.items() if isinstance(value, Tensor)}
        for name, tensor in tensors.items():
            if type(tensor) not in PLAIN_TYPES or tensor.device != room.device:
                raise NotReplayed(f"the argument `{name}` is not a plain tensor on the model's GPU")
        self._names = set(kwargs)
        cache_name = next(name for name, value in kwargs.items() if value is room.cache)
        self.others = {name: value for name, value in kwargs.items() if name not in (*tensors, cache_name)}
        prefix = "decoder_" if "decoder_input_ids" in kwargs else ""
        self._mask_name = f"{prefix}attention_mask"

        # These have an entry for each token so far. Their spare places hold what generate is going to append.
        self._growing: dict[str, Tensor] = {}
        self._lengths: dict[str, int] = {}  # in the step that was loaded last
        if self._mask_name in tensors:
            self._add_growing(self._mask_name, tensors.pop(self._mask_name), room, appended=1)
        if _TOKEN_TYPES in tensors and tensors[_TOKEN_TYPES].shape[-1] > 1:
            self._add_growing(_TOKEN_TYPES, tensors.pop(_TOKEN_TYPES), room, appended=_TEXT)
        self._buffers = {name: tensor.clone() for name, tensor in tensors.items()}
        self.fixed = {**self.others, **self._buffers, **self._growing, cache_name: room.stand_in}

        if room.length is not None and self._mask_name in accepted and kwargs.get(self._mask_name) is None:
            # Given no mask, BART and its kin would read the cache's length from the device to make this one.
            shape = len(kwargs[f"{prefix}input_ids"]), room.length + room.most_spare
            self.fixed[self._mask_name] = torch.ones(shape, dtype=torch.bool, device=room.device)

    def _add_growing(self, name: str, tensor: Tensor, room: "Room", appended: int) -> None:
        if tensor.ndim != 2 or room.length not in (None, tensor.shape[1] - 1):
            raise NotReplayed(f"`{name}` does not have one entry for each token in the cache")
        self._lengths[name] = tensor.shape[1]
        self._growing[name] = torch.nn.functional.pad(tensor, (0, room.most_spare - 1), value=appended)

    def pads_only_in_front(self) -> bool:
        """Whether each row's tokens lie in one run. It waits for the device, as generate does for every token."""
        if self._mask_name not in self._growing:
            return True
        is_token = self._growing[self._mask_name][:, : self._lengths[self._mask_name]].bool()
        return bool((is_token[:, :-1] <= is_token[:, 1:]).all() & is_token[:, -1].all())

    def match(self, kwargs: dict[str, Any]) -> bool:
        """Whether these are the arguments of the next step of the same kind."""
        if kwargs.keys() != self._names:
            return False
        for name, known in self.others.items():
            given = kwargs[name]
            if given is not known and not (type(given) in _NUMBERS_AND_TEXT and given == known):
                return False
        for name, buffer in self._growing.items():
            if not _fits(kwargs[name], buffer, (len(buffer), self._lengths[name] + 1)):
                return False
        return all(_fits(kwargs[name], buffer, buffer.shape) for name, buffer in self._buffers.items())

    def load(self, kwargs: dict[str, Any]) -> None:
        internals.copy_each([*self._buffers.values()], [kwargs[name] for name in self._buffers])
        for name, buffer in self._growing.items():
            self._lengths[name] += 1
            buffer[:, : self._lengths[name]] = kwargs[name]


def _fits(given: object, buffer: Tensor, shape: tuple[int, ...]) -> bool:
    return type(given) is Tensor and given.shape == shape and given.dtype == buffer.dtype
