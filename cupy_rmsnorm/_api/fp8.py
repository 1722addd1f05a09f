"""The norm in FP8."""

from collections.abc import Mapping
from typing import Any

from .._arrays.request import ArrayRequest, answered
from .._spec.e8m0 import as_bytes, as_e8m0
from .._spec.operands import ARGUMENTS, forward_results
from .._spec.options import Fp8Format, Rounding, ScaleFormat, checked_options
from .._spec.results import Array, Quantized
from .annotations import AnyArray, Axis, DType


# fmt: off
@answered
def rms_norm_fp8(
    x: Array, weight: AnyArray = None, bias: AnyArray = None, *, residual: AnyArray = None, scale: AnyArray = None,
    block_size: int | None = None, fp8: Fp8Format = "e4m3", axis: Axis = -1, eps: float = 1e-6,
    weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: DType = None, residual_dtype: DType = None,
    out: AnyArray = None, scale_out: AnyArray = None, residual_out: AnyArray = None, centered: bool = False,
    power_of_two: bool = False, normalized_out: AnyArray = None, scale_format: ScaleFormat = "float32",
) -> ArrayRequest[Quantized[Array]]:
    """`rms_norm` (or `add_rms_norm`, given a residual), quantised to "e4m3" or "e5m2". It has no gradient.

    y is rounded to `out_dtype` first, and saturates. `scale` is a one-element float32 array. Without it a scale is
    computed for each row, or for each block of `block_size` (32, 64 or 128) columns. Only torch has FP8 tensors;
    other kinds hold the bytes as uint8. `centered` makes it a LayerNorm, `power_of_two` rounds each computed scale up
    to one, and `normalized_out` receives the unquantised y. MXFP8 is `block_size=32` with a `scale_format` of "e8m0",
    or of "e8m0_tiled" for the layout that a GEMM reads.
    """
    options = checked_options(
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        residual_dtype=residual_dtype, fp8=fp8, block_size=block_size, centered=centered, power_of_two=power_of_two,
        scale_format=scale_format,
    )
    arrays = {"x": x, "residual": residual, "weight": weight, "bias": bias, "scale": scale}
    arrays["normalized"] = normalized_out
    results = forward_results(options, [name for name, array in arrays.items() if array is not None])

    def returned(found: Mapping[str, Any]) -> Quantized[Array]:
        scales: Any = as_e8m0(found.get("scale_out", scale)) if scale_out is None else scale_out
        return Quantized(found["y"], scales, found.get("total"))

    outputs = {"y": out, "scale_out": as_bytes(scale_out), "total": residual_out}
    return ArrayRequest(options, arrays | outputs, results, ARGUMENTS, returned)
# fmt: on
