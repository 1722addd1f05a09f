"""Launching the kernels in kernels_cu/mlp, which need no plan, and showing them to tracers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._plan.layout import ALIGNMENT
from ..._plan.source import Variant
from ..._plan.variant import macros
from ..._runtime import devices
from .internals import is_watched, stream_function

_Kernel = Callable[..., list[Tensor]]
THREADS, WARPS = 256, 8  # of a block, as in the kernels


def shown_to_tracers(arguments: str, blanks: Callable[..., list[Tensor]]) -> Callable[[_Kernel], _Kernel]:
    """Makes a function an operator too, which it calls when someone is watching. `blanks` allocates its results."""

    def decorate(function: _Kernel) -> _Kernel:
        name, schema = f"cupy_rmsnorm::mlp{function.__name__}", f"({arguments}) -> Tensor[]"
        operator = torch.library.custom_op(name, function, mutates_args=(), schema=schema)
        operator.register_fake(blanks)
        return lambda *given: (operator if is_watched() else function)(*given)

    return decorate


def aligned(matrix: Tensor, may_have_gaps: bool = False) -> Tensor:
    """Weights may lie anywhere in a flat buffer, and saved tensors may come back from a hook in any layout."""
    has_aligned_rows = may_have_gaps and matrix.stride(1) == 1 and matrix.stride(0) * matrix.itemsize % ALIGNMENT == 0
    is_usable = (matrix.is_contiguous() or has_aligned_rows) and matrix.data_ptr() % ALIGNMENT == 0
    return matrix if is_usable and not matrix.is_neg() else matrix.clone(memory_format=torch.contiguous_format)


def launch(
    kernel: str, types: dict[str, str], constants: dict[str, Any], blocks: int, tensors: Sequence[Any], arguments: bytes
) -> None:
    if blocks == 0:
        return
    device, stream = devices.device(tensors[0].get_device()), stream_function(tensors[0].device)()
    variant = Variant(kernel, THREADS, macros(device.limits), (), tuple(types.items()), tuple(constants.items()))
    device.kernel(variant)(blocks, arguments, [0 if t is None else t.data_ptr() for t in tensors], stream)
