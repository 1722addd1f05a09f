"""The largest magnitude of a matrix, from which its FP8 scale follows."""

import struct

import torch
from torch import Tensor

from ..._plan.sizes import ceil_div
from ..._spec.dtypes import dtype_name
from .._dispatch.elementwise import THREADS, Description, aligned, empty_on, launch
from .._dispatch.internals import is_watched
from .._dispatch.kernels import has_kernels

_BYTES_OF_A_ROUND = THREADS * 8 * 16  # that a block loads at once


def largest_magnitude(matrix: Tensor) -> Tensor:
    """In float32, on any device. It is NaN if any element is."""
    return (torch.linalg.vector_norm(matrix, float("inf")) if matrix.numel() else matrix.new_zeros(())).float()  # type: ignore[no-any-return]


def may_launch(tensor: Tensor) -> bool:
    """Whether a kernel of ours may stand for several of torch's operations, each of which costs the host as much."""
    return has_kernels(tensor) and not is_watched()


def largest_of_parts(matrix: Tensor) -> Tensor:
    """That of each of up to 256 parts, which is what `quantize` takes."""
    if not may_launch(matrix):
        return largest_magnitude(matrix)
    blocks = min(max(ceil_div(matrix.nbytes, _BYTES_OF_A_ROUND), 1), THREADS)
    largest = empty_on(matrix.device)((blocks,), (1,), torch.float32)
    _launch(matrix, largest.data_ptr(), blocks, keeps_larger=False)
    return largest


def raise_entry(entries: Tensor, number: int, magnitudes: Tensor) -> None:
    """Raises that entry of a float32 matrix's first row to the largest of the magnitudes, if that is larger."""
    if may_launch(entries):
        _launch(magnitudes, entries.data_ptr() + number * entries.itemsize, blocks=1, keeps_larger=True)
    elif magnitudes.numel():
        entries[0, number].clamp_(min=magnitudes.amax())


def _launch(values: Tensor, address: int, blocks: int, keeps_larger: bool) -> None:
    values = aligned(values)
    launch(_kernel, (keeps_larger,), values, blocks, (values.data_ptr(), address), struct.pack("=q", values.numel()))


def _kernel(source: torch.dtype, keeps_larger: bool) -> Description:
    return "largest_magnitude", {"Format": dtype_name(source)}, {"kKeepsLarger": keeps_larger}
