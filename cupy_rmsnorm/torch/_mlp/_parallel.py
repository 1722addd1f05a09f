"""Tensor parallelism: fc1 is split by columns and fc2 by rows, and with sequence parallelism the norm by tokens."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .._dispatch.internals import assert_on_device
from ._gemm import Fp8Gemm, Gemm, Group

# The older names warn from torch 2.13.
_all_gather: Any = getattr(dist, "all_gather_single", None) or getattr(dist, "all_gather_into_tensor", None)
_reduce_scatter: Any = getattr(dist, "reduce_scatter_single", None) or getattr(dist, "reduce_scatter_tensor", None)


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

    def check_overlap(self, name: str, inp: Tensor) -> None:
        if not inp.is_cuda:
            raise RuntimeError(f"{name} is True, which needs a GPU; inp is on {inp.device}")

    def gather(self, rows: Tensor) -> Pending:
        """Every rank's tokens, from this rank's."""
        if not self.splits_sequence:
            return Pending(rows)
        everyone = rows.new_empty(self.size * len(rows), *rows.shape[1:])
        pair = [each.view(torch.uint8) if each.itemsize == 1 else each for each in (everyone, rows.contiguous())]
        return Pending(everyone, _all_gather(*pair, self.group, async_op=True))

    def summed(self, gemm: Gemm | Fp8Gemm, overlaps: bool, more: Tensor | None = None) -> Pending:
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
