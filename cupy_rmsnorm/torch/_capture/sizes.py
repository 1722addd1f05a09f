"""Which calls are too small for fuse=True to gain. It is a rule on sizes alone, so that a run can be repeated."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._dispatch.internals import is_known_without_a_guard

_MIB = 1 << 20


class LeastBytes(NamedTuple):
    """The size of input from which a call gains. It can be indexed by `torch.is_grad_enabled()`."""

    in_inference: int
    in_training: int


# A smaller call waits for the host, and fusing it would save less in thousands of calls than its trace costs once.
WORTH_TRACING = LeastBytes(in_inference=4 * _MIB, in_training=1 * _MIB)
# From here on the device is what a model waits for. Below it, a Python call of ours loses to one kernel of torch's.
BOUND_BY_THE_DEVICE = 16 * _MIB
# A graph that saves this many launches, as one with a rotation or a modulation does, takes less of the host's time too.
MANY_LAUNCHES = 7
# From here on torch's kernel, which gives each group one block, takes the device longer than our call takes the host.
_SLOW_IN_TORCHS_GROUP_NORM = 4 * _MIB
_BYTES_OF_A_TOKEN = 2048  # a hidden state of 1024 in 16 bits


def bytes_of(first: Tensor) -> int:
    """Of a block's hidden states. A model that is one block may be given token ids instead."""
    return first.nbytes if first.is_floating_point() else first.numel() * _BYTES_OF_A_TOKEN


def least_bytes_of_a_graph(launches_saved: int, widening: float) -> int:
    """Of a block's input. `widening` is how many times as large the largest result of our calls is, as in an MLP."""
    return 0 if launches_saved >= MANY_LAUNCHES else int(BOUND_BY_THE_DEVICE / max(widening, 1))


def least_bytes_of_a_norm(native: str | None) -> LeastBytes:
    """For a norm whose own forward is just the function of torch's that `native` names, or for any other if it is None.

    Our call takes less of the host's time than F.rms_norm unless autograd records it. Before torch 2.9 that function
    is several kernels.
    """
    if native == "group_norm":
        return LeastBytes(_SLOW_IN_TORCHS_GROUP_NORM, _SLOW_IN_TORCHS_GROUP_NORM)
    if native == "layer_norm":
        return LeastBytes(BOUND_BY_THE_DEVICE, BOUND_BY_THE_DEVICE)
    is_one_kernel = native == "rms_norm" and torch.__version__ >= "2.9"
    return LeastBytes(in_inference=0, in_training=BOUND_BY_THE_DEVICE if is_one_kernel else 0)


def is_surely_small_for_inductor(x: Tensor) -> bool:
    """It adds no guard to the user's graph, so an input of symbolic size counts as large."""
    return is_known_without_a_guard(x.numel() * x.element_size() < _MIB)
