"""Plain tensors that stand for an FP8 weight's values, so that a write into one reaches the weight.

With an ordinary parameter, a state dict's entry and a tensor that was assigned to `.data` share its memory. An FP8
weight has no such memory. So it keeps that tensor as its alias, and takes its values from the alias before each use.
Once nobody else holds the alias, nobody can write into it, and it is dropped.
"""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from . import _internals
from ._kept import is_captured
from ._quantize import E4M3, restored, stored

# By the tensor with a weight's FP8 bytes, which all views of that weight share.
_aliases = WeakIdKeyDictionary()
_read_by_graphs = WeakIdKeyDictionary()  # a CUDA graph that reads an alias needs it for as long as the weight lives


def store(fp8: Tensor, scale: Tensor, values: Tensor) -> None:
    """Writes in place, so that a captured graph sees the new values."""
    _quantize_into(fp8, scale, values)
    if (alias := _aliases.get(fp8)) is not None:
        with torch.inference_mode(alias.is_inference()):
            alias.copy_(restored(fp8.view(E4M3), scale, alias.dtype))


def adopt(fp8: Tensor, values: Tensor) -> None:
    """From now on the weight takes whatever is written into these values."""
    _aliases[fp8] = values.data


def alias_of(fp8: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    follow(fp8, scale)
    if fp8 not in _aliases:
        with torch.inference_mode(False):
            _aliases[fp8] = restored(fp8.view(E4M3), scale, dtype)
    return _aliases[fp8].data  # type: ignore[no-any-return]


def follow(fp8: Tensor, scale: Tensor) -> None:
    """Brings the weight up to date with its alias, if it has one."""
    if (alias := _aliases.get(fp8)) is None:
        return
    _quantize_into(fp8, scale, alias)
    if is_captured(alias):
        _read_by_graphs.setdefault(fp8, []).append(alias)
    if not _internals.shares_its_memory(alias):
        del _aliases[fp8]


def _quantize_into(fp8: Tensor, scale: Tensor, values: Tensor) -> None:
    with torch.inference_mode(fp8.is_inference()):
        data, new_scale = stored(values)
        fp8.copy_(data.view(torch.uint8))
        scale.copy_(new_scale)
