"""Arrays as addresses: a NumPy view of one, and the checks that its memory is there and that no output overlaps it."""

from collections.abc import Collection, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .dtypes import ITEMSIZE, numpy_dtype
from .operands import OPERANDS, Role
from .strides import Spec, same_steps


def view_at(address: int, spec: Spec) -> NDArray[Any]:
    """The caller keeps the memory alive. For a device address, only the view's layout may be used."""
    if 0 in spec.shape:
        return np.empty(spec.shape, numpy_dtype(spec.dtype))
    size = numpy_dtype(spec.dtype).itemsize
    strides = tuple(stride * size for stride in spec.strides)
    interface = {"version": 3, "data": (address, False), "shape": spec.shape, "strides": strides, "typestr": f"u{size}"}
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(numpy_dtype(spec.dtype))


class OverlapCheck:
    """Going forward, an output may be exactly an input of x's shape. Any other overlap is refused."""

    def __init__(self, given: Sequence[tuple[str, Spec]], results: Collection[str], labels: Mapping[str, str]) -> None:
        self._given, self._labels, self._results = given, labels, results
        extents = [extent(spec, ITEMSIZE[spec.dtype]) for _, spec in self._given]
        # Each pair, with the open range of address differences at which their extents meet.
        self._pairs = [
            (i, j, extents[j][0] - extents[i][1], extents[j][1] - extents[i][0], self._may_coincide(i, j))
            for i, (name, _) in enumerate(self._given)
            if name in results
            for j, (other, _) in enumerate(self._given)
            if other != name
        ]

    def _may_coincide(self, i: int, j: int) -> bool:
        (name, a), (other, b) = self._given[i], self._given[j]
        if OPERANDS[name].gradient_of:  # other blocks may still be reading dy and x, for the sums down the rows
            return False
        if other in self._results or not OPERANDS[name].role is OPERANDS[other].role is Role.ELEMENTS:
            return False
        return a.shape == b.shape and same_steps(a, b) and ITEMSIZE[a.dtype] == ITEMSIZE[b.dtype]

    def __call__(self, addresses: Sequence[int]) -> None:
        for i, j, low, high, may_coincide in self._pairs:
            difference = addresses[i] - addresses[j]
            if low < difference < high and not (may_coincide and difference == 0):
                self._check_exactly(i, j, addresses)

    def _check_exactly(self, i: int, j: int, addresses: Sequence[int]) -> None:
        """Slices of one buffer, such as q and k of a packed qkv, interleave without overlapping."""
        a, b = (view_at(addresses[k], self._given[k][1]) for k in (i, j))
        try:
            if not np.shares_memory(a, b, max_work=100_000):  # type: ignore[arg-type]
                return
        except np.exceptions.TooHardError:
            pass
        name, other = (self._labels.get(self._given[k][0], self._given[k][0]) for k in (i, j))
        other_way = "" if OPERANDS[self._given[i][0]].gradient_of else ", or exactly an input of the same shape"
        raise ValueError(f"{name} overlaps {other}; an output must be separate{other_way}")


def check_storage(label: str, tensor: Any) -> None:
    """FSDP and offloading free a torch tensor's storage by resizing it, which leaves every view of it behind."""
    count, size = tensor.numel(), tensor.itemsize
    reach = count * size if tensor.is_contiguous() else extent(Spec(tensor.shape, tensor.stride(), ""), size)[1]
    if count and tensor.untyped_storage().nbytes() < tensor.storage_offset() * size + reach:
        raise ValueError(f"{label} has no memory; its storage has been freed")


def extent(spec: Spec, size: int) -> tuple[int, int]:
    """The bytes from an array's address to its lowest element, and to the end of its highest. `size` is an item's."""
    reaches = [max(n - 1, 0) * stride * size for n, stride in zip(spec.shape, spec.strides, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + size
