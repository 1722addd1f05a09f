"""The norm in FP8."""

from collections.abc import Mapping
from typing import Any

from .._arrays.request import ArrayRequest, answered
from .._help.arrays import ARRAYS, FP8
from .._help.docstrings import documented
from .._spec.e8m0 import as_bytes, as_e8m0
from .._spec.operands import ARGUMENTS, forward_results
from .._spec.options import Fp8Format, Rounding, ScaleFormat, checked_options
from .._spec.results import Array, Quantized
from .annotations import AnyArray, Axis, DType


# fmt: off
@documented(ARRAYS | FP8)
@answered
def rms_norm_fp8(
    x: Array, weight: AnyArray = None, bias: AnyArray = None, *, residual: AnyArray = None, scale: AnyArray = None,
    block_size: int | None = None, fp8: Fp8Format = "e4m3", axis: Axis = -1, eps: float = 1e-6,
    weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: DType = None, residual_dtype: DType = None,
    out: AnyArray = None, scale_out: AnyArray = None, residual_out: AnyArray = None, centered: bool = False,
    power_of_two: bool = False, normalized_out: AnyArray = None, scale_format: ScaleFormat = "float32",
) -> ArrayRequest[Quantized[Array]]:
    """RMSNorm with its result in FP8. It has no gradient.

        y = rms_norm(x, weight, bias), or that of total = x + residual
        data = y / scale, rounded to FP8

    Returns:
        Quantized(data, scale, total). data has x's shape, and is uint8 unless x is a torch tensor. total is
        None without a residual.

    Example:
        >>> import cupy as cp, cupy_rmsnorm
        >>> data, scale, _ = cupy_rmsnorm.rms_norm_fp8(cp.ones((4, 256), cp.float32), block_size=128)
        >>> data.shape, scale.shape
        ((4, 256), (4, 2))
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
