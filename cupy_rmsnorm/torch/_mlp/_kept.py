"""What a block keeps from one call for later ones. A CUDA graph holds only its address, so it must then stay there."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from ._quantize import Fp8


def is_captured(tensor: Tensor) -> bool:
    """Whether a CUDA graph is recording what is done with it now."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


class KeptWeights:
    """Quantised weights, from a first microbatch for the others."""

    def __init__(self) -> None:
        self._valid: dict[Hashable, Fp8] = {}
        self._captured: dict[Hashable, Fp8] = {}

    def expire(self) -> None:
        self._valid = {}

    def get(self, key: Hashable, quantize: Callable[[], Fp8]) -> Fp8:
        if key not in self._valid:
            found = quantize()
            if (old := self._captured.get(key)) and old.by_rows.device == found.by_rows.device:
                found = Fp8(*(target.copy_(values) for target, values in zip(old, found, strict=True)))
            self._valid[key] = found
        if is_captured(self._valid[key].by_rows):
            self._captured[key] = self._valid[key]
        return self._valid[key]
