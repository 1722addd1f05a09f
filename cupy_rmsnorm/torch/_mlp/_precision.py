"""The block's GEMMs, in the activations' dtype or in FP8."""

import sys
from typing import Any

import torch
from torch import Tensor

from ..._runtime import devices
from ..._spec.options import Options
from .._dispatch.internals import scaled_mm
from .._dispatch.kernels import has_kernels
from .._dispatch.operators import compute_or_show
from .._dispatch.request import Request, Tensors
from ._parallel import Parallel
from ._quantize import Fp8, quantize

_MULTIPLE = 16  # of every size in an FP8 GEMM


def _has_wide_output(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether addmm can add a product of this dtype into float32."""
    if device.type != "cuda" or not hasattr(torch.ops.aten.addmm, "dtype_out"):  # torch 2.8
        return False
    if dtype == torch.bfloat16:
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return dtype == torch.float16 and not torch.backends.cuda.matmul.allow_fp16_accumulation


def has_row_scales(arch: int) -> bool:
    """Whether torch has an FP8 GEMM with a scale for each row. Where it has not, each tensor gets one scale."""
    since = "2.6" if arch == 90 else "2.7" if arch < 120 else "2.8"
    return sys.platform != "win32" and torch.__version__ >= since


class Precision:
    """GEMMs in `dtype`. An operand is prepared once, for the GEMMs that read its rows or its columns."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def normalised(self, options: Options, tensors: Tensors, parallel: Parallel, known: Tensor | None) -> Any:
        """fc1's input. `known` is the norm's output, if that has been needed anyway."""
        return parallel.gather(
            compute_or_show(Request(options, tensors, ("y",)))["y"] if known is None else known
        ).wait()

    def weight(self, name: str, weight: Tensor, by_rows: bool) -> Any:
        return weight.to(self.dtype)

    def operand(self, matrix: Tensor, is_gradient: bool, by_rows: bool, by_columns: bool) -> Any:
        return matrix

    def output(self, inputs: Any, weight: Any, bias: Tensor | None) -> Tensor:
        return torch.nn.functional.linear(inputs, weight, None if bias is None else bias.to(self.dtype))

    def input_gradient(self, doutput: Any, weight: Any) -> Tensor:
        return torch.mm(doutput, weight)

    def weight_gradient(self, doutput: Any, inputs: Any) -> Tensor:
        return torch.mm(doutput.t(), inputs)

    def add_weight_gradient(self, doutput: Any, inputs: Any, into: Tensor, overwrite: bool) -> None:
        beta = 0 if overwrite else 1
        if into.dtype == self.dtype:
            into.addmm_(doutput.t(), inputs, beta=beta)
        elif into.dtype == torch.float32 and _has_wide_output(self.dtype, into.device):
            torch.addmm(into, doutput.t(), inputs, out_dtype=into.dtype, beta=beta, out=into)
        else:
            (into.copy_ if overwrite else into.add_)(self.weight_gradient(doutput, inputs))


class Fp8Precision(Precision):
    """e4m3 for activations and weights and e5m2 for gradients, with scales from the current values."""

    def __init__(self, dtype: torch.dtype, kept: dict[str, Fp8] | None, scales_rows: bool) -> None:
        """Quantised weights are kept in `kept`, if given, and taken from it when they are there."""
        super().__init__(dtype)
        self.kept, self.scales_rows = kept, scales_rows

    def normalised(self, options: Options, tensors: Tensors, parallel: Parallel, known: Tensor | None) -> Any:
        if not self.scales_rows:
            return self.operand(super().normalised(options, tensors, parallel, known), False, True, False)
        tensors = {
            name: tensor.detach() for name, tensor in tensors.items()
        }  # a trace may be replayed with gradients on
        found = compute_or_show(Request(options._replace(fp8="e4m3"), tensors, ("y", "scale_out")))
        data, scale = parallel.gather(found["y"].view(torch.uint8)), parallel.gather(found["scale_out"])
        return Fp8(data.wait().view(found["y"].dtype), None, scale.wait())

    def weight(self, name: str, weight: Tensor, by_rows: bool) -> Any:
        if self.kept is None:
            return self.operand(weight, False, by_rows, not by_rows)
        if name not in self.kept:
            self.kept[name] = self.operand(weight, False, True, True)
        return self.kept[name]

    def operand(self, matrix: Tensor, is_gradient: bool, by_rows: bool, by_columns: bool) -> Any:
        return quantize(matrix, torch.float8_e5m2 if is_gradient else torch.float8_e4m3fn, by_rows, by_columns)

    def output(self, inputs: Any, weight: Any, bias: Tensor | None) -> Tensor:
        # If one side is scaled by rows, the other must be too. Such GEMMs write only bfloat16.
        scale = weight.scale.expand(1, len(weight.by_rows)).contiguous() if inputs.scale.ndim else weight.scale
        bias = None if bias is None else bias.bfloat16().clone()  # cuBLAS needs it aligned
        return _product(inputs.by_rows, weight.by_rows, inputs.scale, scale, torch.bfloat16, bias, fast=True).to(
            self.dtype
        )

    def input_gradient(self, doutput: Any, weight: Any) -> Tensor:
        return _product(doutput.by_rows, weight.by_columns, doutput.scale, weight.scale, self.dtype)

    def weight_gradient(self, doutput: Any, inputs: Any) -> Tensor:
        return _product(doutput.by_columns, inputs.by_columns, doutput.scale, inputs.scale, self.dtype)

    def add_weight_gradient(self, doutput: Any, inputs: Any, into: Tensor, overwrite: bool) -> None:
        gradient = _product(doutput.by_columns, inputs.by_columns, doutput.scale, inputs.scale, torch.float32)
        (into.copy_ if overwrite else into.add_)(gradient)


def _product(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    fast: bool = False,
) -> Tensor:
    """a times b transposed. Gradients, which sum many small terms, do not use the tensor cores' short accumulator."""
    if 0 in a.shape:
        return a.new_zeros(len(a), len(b), dtype=dtype)
    return scaled_mm(a, b.t(), a_scale, b_scale, bias=bias, out_dtype=dtype, use_fast_accum=fast)


def fp8_precision(x: Tensor, dtype: torch.dtype, sizes: dict[str, int], kept: dict[str, Fp8] | None) -> Precision:
    """`sizes` names those that the GEMMs contract over."""
    if not has_kernels(x):
        raise RuntimeError(f"FP8 needs an NVIDIA GPU of sm_89 or later; inp is on {x.device}")
    if (arch := devices.device(x.get_device()).limits.arch) < 89:
        raise RuntimeError(f"FP8 needs a GPU of sm_89 or later; {x.device} is sm_{arch}")
    if dtype == torch.float64:
        raise TypeError("FP8 needs float16, bfloat16 or float32 activations; inp has dtype torch.float64")
    for name, size in sizes.items():
        if size % _MULTIPLE:
            raise ValueError(f"{name} is {size}; FP8 needs a multiple of {_MULTIPLE}")
    return Fp8Precision(dtype, kept, has_row_scales(arch))
