"""What the probes of a module and of a graph share: where they run, and when two results count as the same."""

import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

_T = TypeVar("_T")
ROUNDING_OF_SUMS = 1e-5
# By the item size of the narrowest tensor. Eager code rounds a 16-bit gradient at every step, and the kernels once.
_GRADIENT_ERRORS = {2: 0.03, 4: 1e-4, 8: 1e-9}
_probing = threading.Lock()
_ELEMENTS_AT_ONCE = 1 << 22  # a probe of a graph is as large as the model's activations


def isolated(probe: Callable[..., _T], *arguments: object) -> _T:
    """On a thread of its own, a probe is free of the caller's autocast, modes, hooks and profilers."""

    def run() -> _T:
        # The caller may be autograd's own thread, recomputing a checkpoint. A backward that needed it would never end.
        with torch.autograd.set_multithreading_enabled(False):
            return probe(*arguments)

    with _probing, warnings.catch_warnings(), ThreadPoolExecutor(1) as thread:
        warnings.simplefilter("ignore")
        return thread.submit(run).result()


def agree(found: object, wanted: Tensor, tolerance: float = ROUNDING_OF_SUMS) -> bool:
    """Nearly every element agrees to the precision of the sums; a few may round the other way."""
    if not isinstance(found, Tensor) or found.shape != wanted.shape or found.dtype != wanted.dtype:
        return False
    if wanted.dtype == torch.float64:
        tolerance *= 1e-7
    width, differing = wanted.shape[-1], 0
    pieces = (each.detach().reshape(-1, width).split(max(1, _ELEMENTS_AT_ONCE // width)) for each in (found, wanted))
    for piece, right in zip(*pieces, strict=True):
        size = right.double().abs()
        error = (piece.double() - right).abs() / (size + 0.1 * size.mean(-1, keepdim=True) + 1e-30)
        if not error.max() < 0.1:
            return False
        differing += int((error > tolerance).sum())
    return differing < 0.01 * wanted.numel()


def agree_as_gradients(found: Tensor, wanted: Tensor, narrowest_itemsize: int) -> bool:
    return is_within(found, wanted, _GRADIENT_ERRORS[narrowest_itemsize])


def is_within(found: Tensor, wanted: Tensor, share: float) -> bool:
    """Whether their difference is at most that share as long as the wanted one."""
    is_alike = (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    return is_alike and bool(_length(found - wanted) <= share * _length(wanted))


def _length(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float64))  # type: ignore[no-any-return]
