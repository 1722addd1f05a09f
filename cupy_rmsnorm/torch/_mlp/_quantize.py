"""A matrix in FP8."""

import functools
import struct
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ..._plan.sizes import ceil_div
from ..._plan.source import Constant
from ..._spec.dtypes import dtype_name
from ..._spec.steps.fp8 import size_in_tiles, tile_counts
from ..._spec.strides import dense
from .._dispatch.elementwise import WARPS, Description, addresses, aligned, empty_on, launch, shown_to_tracers
from ._magnitudes import largest_magnitude

BLOCK = 128  # a kernel's tile, and the length of a block that shares a scale
MX_BLOCK = 32  # of values that share an E8M0 scale
E4M3 = torch.float8_e4m3fn
How = Literal["current", "delayed", "strips", "squares", "mx"]  # see kernels_cu/mlp/quantize.cu


class Forms(NamedTuple):
    """Which of a matrix's two layouts its GEMMs read."""

    by_rows: bool
    by_columns: bool


class Fp8(NamedTuple):
    """A matrix in FP8, with its rows contiguous, its columns, or both. Each form times its scales is the matrix."""

    by_rows: Any
    by_columns: Any  # the transposed matrix
    scale: Any
    column_scale: Any

    def with_columns(self) -> "Fp8":
        """For a matrix with one scale."""
        return self._replace(by_columns=self.by_rows.view(torch.uint8).t().contiguous().view(self.by_rows.dtype))


def quantize(
    matrix: Tensor,
    dtype: torch.dtype,
    forms: Forms,
    how: How,
    given: Tensor | None = None,
    power_of_two: bool = False,
) -> tuple[Fp8, Tensor]:
    """The width must divide by 8, and so must the height for the form by columns.

    With "current", `given` has the largest magnitudes of up to 256 parts of the matrix. With "delayed" it is the scale,
    and such magnitudes are returned.
    """
    by_rows, by_columns, first, second = _quantize(matrix, given, dtype, *forms, how, power_of_two)
    scales: tuple[Tensor | None, Tensor | None] = first, second
    if how == "strips":
        scales = first.t(), second.t()
    elif how == "delayed":
        scales = given, given
    elif how == "current":
        scales = first, first
    return Fp8(by_rows if forms.by_rows else None, by_columns if forms.by_columns else None, *scales), first


def _tiled_shape(rows: int, cols: int) -> tuple[int]:
    """That of a matrix's E8M0 scales."""
    return (size_in_tiles(rows, ceil_div(cols, MX_BLOCK)),)


def _results(
    rows: int, cols: int, dtype: torch.dtype, by_rows: bool, by_columns: bool, how: How
) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """The shapes and dtypes of the two forms, and of their scales."""
    none, down, across = (0, 0), ceil_div(rows, BLOCK), ceil_div(cols, BLOCK)
    shapes_of_scales: dict[str, tuple[tuple[int, ...], ...]] = {
        "current": ((), none),
        "delayed": ((max(down, 1) * across * WARPS,), none),
        "strips": ((across, rows) if by_rows else none, (down, cols) if by_columns else none),
        "squares": ((down, across) if by_rows else none, (across, down) if by_columns else none),
        "mx": (_tiled_shape(rows, cols) if by_rows else none, _tiled_shape(cols, rows) if by_columns else none),
    }
    forms = (rows, cols) if by_rows else none, (cols, rows) if by_columns else none
    scales = [(shape, torch.uint8 if how == "mx" else torch.float32) for shape in shapes_of_scales[how]]
    return [*((shape, dtype) for shape in forms), *scales]


@functools.lru_cache(maxsize=256)
def _layouts(*arguments: Any) -> list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]:
    """`_results` with their strides, for the real call, whose host time a small layer waits for."""
    return [(shape, dense(shape, "uint8").strides, dtype) for shape, dtype in _results(*arguments)]


def _blanks(
    matrix: Tensor, given: Tensor | None, dtype: torch.dtype, by_rows: bool, by_columns: bool, how: How, _: bool
) -> list[Tensor]:
    results = _results(matrix.shape[0], matrix.shape[1], dtype, by_rows, by_columns, how)
    return [matrix.new_empty(shape, dtype=dtype) for shape, dtype in results]


@shown_to_tracers(
    "Tensor matrix, Tensor? given, ScalarType dtype, bool by_rows, bool by_columns, str how, bool power_of_two", _blanks
)
def _quantize(
    matrix: Tensor,
    given: Tensor | None,
    dtype: torch.dtype,
    by_rows: bool,
    by_columns: bool,
    how: How,
    power_of_two: bool,
) -> list[Tensor]:
    (rows, cols), empty = matrix.shape, empty_on(matrix.device)
    results = [empty(*layout) for layout in _layouts(rows, cols, dtype, by_rows, by_columns, how)]
    # Without rows, a single scale must still be written.
    blocks = max(ceil_div(rows, BLOCK), 1 if how in ("current", "delayed") else 0) * ceil_div(cols, BLOCK)
    matrix, settings = aligned(matrix), (dtype, by_rows, by_columns, how, power_of_two)
    sizes = struct.pack("=3q", rows, cols, 0 if given is None else given.numel())
    launch(_kernel, settings, matrix, blocks, addresses(matrix, given, *results), sizes)
    return results


def _kernel(
    source: torch.dtype, dtype: torch.dtype, by_rows: bool, by_columns: bool, how: How, power_of_two: bool
) -> Description:
    constants: dict[str, Constant] = {"kScaling": f"Scaling::k{how.title()}", "kPowerOfTwo": power_of_two}
    constants |= {"kByRows": by_rows, "kByColumns": by_columns}
    return "quantize", {"Format": dtype_name(source), "Fp8": dtype_name(dtype)}, constants


def stored(weight: Tensor) -> tuple[Tensor, Tensor]:
    """A weight as it is kept in FP8, on any device. Its scale is a power of two, so no later copy rounds it.

    An infinity or a NaN becomes NaN, and leaves the other values alone.
    """
    values = weight.detach().float()
    mantissa, exponent = torch.frexp(largest := largest_magnitude(values.nan_to_num(0, 0, 0)))
    # The format's largest number is 0.875 · 2⁹. Zeros get the least scale, which raises no other shard's.
    exponent = torch.where(largest > 0, exponent + (mantissa > 0.875) - 9, -126)
    scale = torch.exp2(exponent.clamp(-126, 126).float())
    return (values / scale).nan_to_num(torch.nan, torch.nan, torch.nan).to(E4M3), scale


def restored(data: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return (data.float() * scale).to(dtype)


def untiled(scales: Tensor, rows: int, cols: int) -> Tensor:
    """The E8M0 scales of a matrix of that size, with a row for each of its rows."""
    down, across = tile_counts(rows, ceil_div(cols, MX_BLOCK))
    padded = scales.view(down, across, 32, 4, 4).transpose(1, 3).reshape(down * 128, across * 4)
    return padded[:rows, : cols // MX_BLOCK]


def mx_restored(data: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """From untiled scales. It is exact in bfloat16 and float32, but at the ends of their range."""
    # A scale's byte is a bfloat16's exponent. Byte 0 is the subnormal 2⁻¹²⁷, and the values of 255 are NaN.
    factors = (scales.to(torch.int16) << 7).clamp_min(1 << 6).view(torch.bfloat16).to(dtype)
    return (data.to(dtype).reshape(*scales.shape, MX_BLOCK) * factors.unsqueeze(-1)).flatten(-2)
