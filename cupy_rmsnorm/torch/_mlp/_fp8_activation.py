"""An activation's backward that writes FP8, by scales that are known beforehand."""

import struct
from typing import Any

import torch
from torch import Tensor

from ..._plan.sizes import ceil_div
from ..._spec.dtypes import dtype_name
from .._dispatch.activation import SCHEMA, Activation
from .._dispatch.elementwise import WARPS, Description, addresses, aligned, launch, shown_to_tracers
from ._quantize import BLOCK, E4M3

_SUMMED_ROWS = 64  # a warp's


def _blocks(doutput: Tensor) -> int:
    return ceil_div(doutput.shape[0], BLOCK) * ceil_div(doutput.shape[1], BLOCK)


def _blanks(
    hidden: Tensor, doutput: Tensor, scales: list[Tensor], dtype: torch.dtype, wants: list[bool], *_: object
) -> list[Tensor]:
    (rows, width), (by_columns, output, sums) = hidden.shape, wants
    return [
        hidden.new_empty((rows, width), dtype=dtype),
        hidden.new_empty((width if by_columns else 0, rows), dtype=dtype),
        hidden.new_empty((doutput.shape[1] if output else 0, rows), dtype=E4M3),
        hidden.new_empty((ceil_div(rows, _SUMMED_ROWS) if sums else 0, width), dtype=torch.float32),
        hidden.new_empty(_blocks(doutput) * WARPS, dtype=torch.float32),
    ]


def _kernel(source: torch.dtype, dtype: torch.dtype, wants: tuple[bool, ...], *settings: Any) -> Description:
    constants = dict(zip(("kByColumns", "kOutput", "kSums"), wants, strict=True)) | Activation(*settings).constants
    return "quantized_backward", {"Format": dtype_name(source), "Acc": "float32", "Fp8": dtype_name(dtype)}, constants


@shown_to_tracers(f"Tensor hidden, Tensor doutput, Tensor[] scales, ScalarType dtype, bool[] wants, {SCHEMA}", _blanks)
def _quantized_backward(
    hidden: Tensor, doutput: Tensor, scales: list[Tensor], dtype: torch.dtype, wants: list[bool], *settings: Any
) -> list[Tensor]:
    results, given = _blanks(hidden, doutput, scales, dtype, wants), (aligned(hidden), aligned(doutput), *scales)
    activation = Activation(*settings)
    rest = struct.pack("=2q3f", *doutput.shape, activation.alpha, activation.limit, activation.linear_offset)
    launch(_kernel, (dtype, tuple(wants), *settings), hidden, _blocks(doutput), addresses(*given, *results), rest)
    return results


def quantized_backward(
    activation: Activation, hidden: Tensor, doutput: Tensor, scales: list[Tensor], dtype: torch.dtype, wants: list[bool]
) -> list[Tensor]:
    """The gradient of `hidden` in `dtype`, three results that are empty unless `wants` asks, and magnitudes.

    The three are the gradient transposed, the activation's output transposed, and rows whose sum is that of the
    gradient's. `scales` are the gradient's and the output's. Each side that is contiguous in a result must divide by 8.
    """
    return _quantized_backward(hidden, doutput, scales, dtype, wants, *activation)
