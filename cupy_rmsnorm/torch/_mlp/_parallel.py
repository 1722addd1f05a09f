"""Tensor parallelism: fc1 is split by columns and fc2 by rows, and with sequence parallelism the norm by tokens."""

import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ..._spec.options import one_of
from ._gemm import AnyGemm, Group
from ._internals import assert_on_device, symmetric_buffer, symmetric_operator
from ._quantize import E4M3, Forms, mx_restored, quantize, untiled

# The older names warn from torch 2.13.
_all_gather: Any = getattr(dist, "all_gather_single", None) or getattr(dist, "all_gather_into_tensor", None)
_reduce_scatter: Any = getattr(dist, "reduce_scatter_single", None) or getattr(dist, "reduce_scatter_tensor", None)
_SYMMETRIC_ALL_REDUCES = {"one_shot": "one_shot_all_reduce", "two_shot": "two_shot_all_reduce_"}
# By group, and then by size and dtype. They are never replaced, since a captured graph may use one.
_symmetric_buffers: weakref.WeakKeyDictionary[Any, dict[object, Tensor]] = weakref.WeakKeyDictionary()


def checked_all_reduce(symmetric_ar_type: object) -> str | None:
    """The name of torch's operator."""
    if symmetric_ar_type == "multimem_all_reduce":
        raise NotImplementedError(
            "symmetric_ar_type is 'multimem_all_reduce'; only 'one_shot' and 'two_shot' are implemented"
        )
    kind = one_of("symmetric_ar_type", symmetric_ar_type, (None, *_SYMMETRIC_ALL_REDUCES))
    return None if kind is None else _SYMMETRIC_ALL_REDUCES[kind]


class Pending(NamedTuple):
    """A collective's result, which may still be on its way."""

    tensor: Tensor
    work: "dist.Work | None" = None

    def wait(self) -> Tensor:
        if self.work is not None:
            self.work.wait()
        return self.tensor


class Parallel(NamedTuple):
    group: Any = None
    size: int = 1
    splits_sequence: bool = False
    # Which collectives are left to a GEMM that overlaps them.
    overlaps_gather: bool = False
    overlaps_scatter: bool = False
    overlaps_gradient_scatter: bool = False
    # How fc2's output is summed, if not by the group's own collectives.
    all_reduce: str | None = None
    quantizes_output: bool = False

    @property
    def overlaps(self) -> tuple[bool, bool, bool]:
        return self.overlaps_gather, self.overlaps_scatter, self.overlaps_gradient_scatter

    def check_symmetric(self, inp: Tensor, dtype: torch.dtype) -> None:
        self.check_overlap("symmetric_ar_type", inp)
        if dtype not in (torch.bfloat16, torch.float32):
            raise TypeError(f"symmetric_ar_type is given, and torch's operator needs bfloat16 or float32, not {dtype}")

    def check_overlap(self, name: str, inp: Tensor) -> None:
        if not inp.is_cuda:
            raise RuntimeError(f"{name} is set, which needs a GPU; inp is on {inp.device}")

    def gather(self, rows: Tensor) -> Pending:
        """Every rank's tokens, from this rank's."""
        if not self.splits_sequence:
            return Pending(rows)
        everyone = rows.new_empty(self.size * len(rows), *rows.shape[1:])
        pair = [each.view(torch.uint8) if each.itemsize == 1 else each for each in (everyone, rows.contiguous())]
        return Pending(everyone, _all_gather(*pair, self.group, async_op=True))

    def summed_output(self, gemm: AnyGemm) -> Tensor:
        """fc2's product, summed over the ranks, for this rank's tokens."""
        if self.quantizes_output:
            return self._scattered_in_mxfp8(gemm.run())
        if self.all_reduce is not None:
            return self._summed_in_symmetric_memory(gemm.run(), self.all_reduce)
        return self.summed(gemm, self.overlaps_scatter).wait()

    def _scattered_in_mxfp8(self, partial: Tensor) -> Tensor:
        """A collective cannot add FP8, so each rank is sent its rows with their scales, and adds them itself."""
        quantized, cols = quantize(partial, E4M3, Forms(by_rows=True, by_columns=False), "mx")[0], partial.shape[1]
        sent = torch.cat([quantized.by_rows.view(torch.uint8), untiled(quantized.scale, *partial.shape)], 1)
        dist.all_to_all_single(received := torch.empty_like(sent), sent, group=self.group)
        terms = mx_restored(received[:, :cols].view(E4M3), received[:, cols:], torch.float32)
        return terms.view(self.size, len(partial) // self.size, cols).sum(0).to(partial.dtype)

    def _summed_in_symmetric_memory(self, partial: Tensor, name: str) -> Tensor:
        operator, count = symmetric_operator(name, self.group), partial.numel()
        if count == 0:
            return partial
        padded = count + -count % (8 * self.size)  # each rank's share is whole loads of 16 bytes
        buffers, key = _symmetric_buffers.setdefault(self.group, {}), (1 << (padded - 1).bit_length(), partial.dtype)
        if key not in buffers:
            with torch.inference_mode(False):
                buffers[key] = symmetric_buffer(key[0], partial, self.group)
        buffers[key][:count] = partial.view(-1)
        total = operator(buffers[key][:padded], "sum", self.group.group_name)
        return partial.copy_(total[:count].view(partial.shape))

    def summed(self, gemm: AnyGemm, overlaps: bool, more: Tensor | None = None) -> Pending:
        """The sum over the ranks of the product plus `more`, for this rank's tokens."""
        if not overlaps:
            partial = gemm.run()
            return self._reduce(partial if more is None else partial.add_(more.reshape(partial.shape)))
        mine = gemm.then_scatter(self.group)
        return Pending(mine if more is None else mine.add_(self._reduce(more.reshape(-1, mine.shape[1])).wait()))

    def _reduce(self, partial: Tensor) -> Pending:
        if self.size == 1:
            return Pending(partial)
        if not self.splits_sequence:
            return Pending(partial, dist.all_reduce(partial, group=self.group, async_op=True))
        mine = partial.new_empty(len(partial) // self.size, *partial.shape[1:])
        return Pending(mine, _reduce_scatter(mine, partial.contiguous(), group=self.group, async_op=True))


class Shards:
    """A saved activation that the ranks of a group all have, of which each keeps a part. Without a group, all of it."""

    def __init__(self, like: Tensor, group: "Group | None") -> None:
        self.shape, self.size = like.shape, 1 if group is None else dist.get_world_size(group)
        self.parallel = Parallel(group, self.size, splits_sequence=True)
        self.checksum = _checksum(like) if self.size > 1 else 0

    def own(self, tensor: Tensor) -> Tensor:
        if self.size == 1:
            return tensor
        length = -(-tensor.numel() // self.size)
        part = tensor.reshape(-1)[dist.get_rank(self.parallel.group) * length :][:length]
        return F.pad(part, (0, length - len(part))).clone()

    def whole(self, own: Tensor) -> Tensor:
        if self.size == 1:
            return own
        tensor = self.parallel.gather(own).wait()[: self.shape.numel()].view(self.shape)
        assert_on_device(_checksum(tensor).eq(self.checksum), "the ranks of fsdp_group had different activations")
        return tensor


def _checksum(tensor: Tensor) -> Tensor:
    """Integers wrap round, so any order of the sum gives the same."""
    bits = tensor.detach().resolve_neg().view(getattr(torch, f"int{8 * tensor.itemsize}"))
    return bits.sum(dtype=torch.int64)
