"""Launching the kernels in kernels_cu/mlp, which need no plan, and showing them to tracers."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence

import torch
from torch import Tensor

from ..._plan.layout import ALIGNMENT
from ..._plan.source import Constant, Variant
from ..._plan.variant import macros
from ..._runtime import devices
from .internals import empty_function, is_watched, stream_function

_Kernel = Callable[..., list[Tensor]]
THREADS, WARPS = 256, 8  # of a block, as in the kernels
Description = tuple[str, Mapping[str, str], Mapping[str, Constant]]  # a kernel's name, types and constants
Describe = Callable[..., Description]
_kernels = devices.Cache()
empty_on = functools.cache(empty_function)  # the quickest way to allocate on a device


def shown_to_tracers(arguments: str, blanks: Callable[..., list[Tensor]]) -> Callable[[_Kernel], _Kernel]:
    """Makes a function an operator too, which it calls when someone is watching. `blanks` allocates its results."""

    def decorate(function: _Kernel) -> _Kernel:
        name, schema = f"cupy_rmsnorm::mlp{function.__name__}", f"({arguments}) -> Tensor[]"
        operator = torch.library.custom_op(name, function, mutates_args=(), schema=schema)
        operator.register_fake(blanks)
        return lambda *given: (operator if is_watched() else function)(*given)

    return decorate


def aligned(tensor: Tensor) -> Tensor:
    """Weights may lie anywhere in a flat buffer, and saved tensors may come back from a hook in any layout."""
    is_usable = tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0 and not tensor.is_neg()
    return tensor if is_usable else tensor.clone(memory_format=torch.contiguous_format)


def aligned_rows(tensor: Tensor) -> tuple[Tensor, int]:
    """As `aligned`, but there may be gaps between the rows. The number is of the bytes from one to the next."""
    if not tensor.is_contiguous():
        tensor = tensor.reshape(-1, tensor.shape[-1])
        pitch = tensor.stride(0) * tensor.itemsize
        if tensor.stride(1) == 1 and (pitch | tensor.data_ptr()) % ALIGNMENT == 0 and not tensor.is_neg():
            return tensor, pitch
    return aligned(tensor), tensor.shape[-1] * tensor.itemsize


def launch(
    describe: Describe, settings: tuple[Hashable, ...], like: Tensor, blocks: int, at: Sequence[int], rest: bytes
) -> None:
    """Launches the kernel that `describe(like.dtype, *settings)` stands for on like's device, at these addresses."""
    if blocks == 0:
        return
    if (known := _kernels.get(key := (describe, settings, like.dtype, like.device))) is None:
        device, (name, types, constants) = devices.device(like.get_device()), describe(like.dtype, *settings)
        variant = Variant(name, THREADS, macros(device.limits), (), tuple(types.items()), tuple(constants.items()))
        known = _kernels.keep(key, (device.kernel(variant), stream_function(like.device)))
    kernel, stream = known
    kernel(blocks, rest, at, stream())


def addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if each is None else each.data_ptr() for each in tensors]
