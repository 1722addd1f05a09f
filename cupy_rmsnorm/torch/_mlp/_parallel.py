"""Tensor parallelism: fc1 is split by columns and fc2 by rows, and with sequence parallelism the norm by tokens."""

from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

# The older names warn from torch 2.13.
_all_gather: Any = getattr(dist, "all_gather_single", None) or getattr(dist, "all_gather_into_tensor", None)
_reduce_scatter: Any = getattr(dist, "reduce_scatter_single", None) or getattr(dist, "reduce_scatter_tensor", None)


class Pending(NamedTuple):
    """A collective's result, which may still be on its way."""

    tensor: Tensor
    work: Any = None

    def wait(self) -> Tensor:
        if self.work is not None:
            self.work.wait()
        return self.tensor


class Parallel(NamedTuple):
    group: Any = None
    size: int = 1
    splits_sequence: bool = False

    def gather(self, rows: Tensor) -> Pending:
        """Every rank's tokens, from this rank's."""
        if not self.splits_sequence:
            return Pending(rows)
        everyone = rows.new_empty(self.size * len(rows), *rows.shape[1:])
        return Pending(everyone, _all_gather(everyone, rows.contiguous(), self.group, async_op=True))

    def reduce(self, partial: Tensor) -> Pending:
        """The sum over the ranks, for this rank's tokens. It may overwrite `partial`."""
        if self.size == 1:
            return Pending(partial)
        if not self.splits_sequence:
            return Pending(partial, dist.all_reduce(partial, group=self.group, async_op=True))
        mine = partial.new_empty(len(partial) // self.size, *partial.shape[1:])
        return Pending(mine, _reduce_scatter(mine, partial, group=self.group, async_op=True))
