"""A matrix in FP8."""

import struct
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._plan.sizes import ceil_div
from ..._spec.dtypes import dtype_name
from .._dispatch.elementwise import aligned, launch, shown_to_tracers

_QUANTIZE_TILE = 128


class Fp8(NamedTuple):
    """A matrix in FP8, with its rows contiguous, its columns, or both."""

    by_rows: Any
    by_columns: Any  # the transposed matrix
    scale: Tensor


def quantize(matrix: Tensor, dtype: torch.dtype, by_rows: bool, by_columns: bool) -> Fp8:
    """With one scale, from the largest magnitude. The width, and for `by_columns` the height, must divide by 8."""
    scale, *forms = _quantize(matrix, dtype, by_rows, by_columns)
    return Fp8(forms[0] if by_rows else None, forms[-1] if by_columns else None, scale)


def _quantize_blanks(matrix: Tensor, dtype: torch.dtype, by_rows: bool, by_columns: bool) -> list[Tensor]:
    shapes = [matrix.shape] * by_rows + [matrix.shape[::-1]] * by_columns
    return [matrix.new_empty((), dtype=torch.float32), *(matrix.new_empty(shape, dtype=dtype) for shape in shapes)]


@shown_to_tracers("Tensor matrix, ScalarType dtype, bool by_rows, bool by_columns", _quantize_blanks)
def _quantize(matrix: Tensor, dtype: torch.dtype, by_rows: bool, by_columns: bool) -> list[Tensor]:
    matrix, (rows, cols) = aligned(matrix), matrix.shape
    results = scale, *forms = _quantize_blanks(matrix, dtype, by_rows, by_columns)
    largest = torch.linalg.vector_norm(matrix, float("inf")) if rows else matrix.new_zeros(())
    tensors = [matrix, largest.float(), forms[0] if by_rows else None, forms[-1] if by_columns else None, scale]
    types = {"Format": dtype_name(matrix.dtype), "Fp8": dtype_name(dtype)}
    blocks = max(1, ceil_div(rows, _QUANTIZE_TILE)) * ceil_div(cols, _QUANTIZE_TILE)
    constants = {"kByRows": by_rows, "kByColumns": by_columns}
    launch("quantize", types, constants, blocks, tensors, struct.pack("=2q", rows, cols))
    return results
