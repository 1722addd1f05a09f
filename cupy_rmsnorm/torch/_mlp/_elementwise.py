"""The block's own kernels: the activation, its backward, and per-tensor FP8 quantisation."""

import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import _runtime
from ..._dtypes import accumulator, dtype_name
from ..._launch import Launch, macros
from ..._plan import ALIGNMENT, Plan
from ..._source import Variant
from ..._tiles import ceil_div
from .._kernels import has_kernels

_THREADS = 256  # as in the kernels
_QUANTIZE_TILE = 128
# Each activation's curve, and whether the second half of fc1's output multiplies it.
ACTIVATIONS = {
    **{name: (name, False) for name in ("gelu", "qgelu", "relu", "srelu", "silu")},
    **{"geglu": ("gelu", True), "glu": ("sigmoid", True), "qgeglu": ("qgelu", True), "reglu": ("relu", True)},
    **{"sreglu": ("srelu", True), "swiglu": ("silu", True), "clamped_swiglu": ("qgelu", True)},
}
_launchers = _runtime.Cache()


class Activation(NamedTuple):
    curve: str
    gated: bool
    alpha: float = 1.702  # qgelu's steepness
    limit: float = float("inf")
    linear_offset: float = 0.0

    @classmethod
    def named(cls, name: str, parameters: Mapping[str, float] | None) -> "Activation":
        if name not in ACTIVATIONS:
            raise ValueError(f"activation is {name!r}; it must be one of {', '.join(ACTIVATIONS)}")
        defaults = {"alpha": 1.702, "limit": 7.0, "glu_linear_offset": 1.0} if name == "clamped_swiglu" else {}
        if unknown := set(parameters or ()) - set(defaults):
            raise ValueError(f"activation_params has {sorted(unknown)}; {name} takes {sorted(defaults) or 'none'}")
        return cls(*ACTIVATIONS[name], *map(float, (defaults | dict(parameters or {})).values()))

    def forward(self, hidden: Tensor) -> Tensor:
        """`hidden` is fc1's output, fresh from the GEMM: two axes, contiguous and aligned."""
        if not has_kernels(hidden):
            return self._formula(hidden)
        output = hidden.new_empty(len(hidden), hidden.shape[1] // (1 + self.gated))
        self._launch("activation_forward", [hidden, output])
        return output

    def backward(self, hidden: Tensor, doutput: Tensor) -> tuple[Tensor, Tensor]:
        """The output again, and hidden's gradient."""
        if not has_kernels(hidden):
            with torch.enable_grad():
                output = self._formula(hidden := hidden.detach().requires_grad_())
            return output.detach(), torch.autograd.grad(output, hidden, doutput)[0]
        output, dhidden = torch.empty_like(doutput), torch.empty_like(hidden)
        self._launch("activation_backward", [_aligned(hidden), output, doutput, dhidden])
        return output, dhidden

    def _launch(self, kernel: str, tensors: Sequence[Tensor]) -> None:
        output = tensors[1]
        rows, cols = output.shape
        wide = accumulator(dtype_name(output.dtype))
        elements = ALIGNMENT // output.itemsize if cols * output.itemsize % ALIGNMENT == 0 else 1
        types = {"Format": dtype_name(output.dtype), "Acc": wide}
        constants = {
            "kCols": cols,
            "kElements": elements,
            "kCurve": f"Curve::k{self.curve.title()}",
            "kGated": self.gated,
        }
        arguments = struct.pack(f"=q3{'d' if wide == 'float64' else 'f'}", rows, *self[2:])
        blocks = ceil_div(rows * cols // elements, _THREADS)
        _launch(kernel, types, constants, blocks, [*tensors, None, None][:4], arguments)

    def _formula(self, hidden: Tensor) -> Tensor:
        wide = hidden.to(torch.promote_types(hidden.dtype, torch.float32))
        a, b = wide.chunk(2, -1) if self.gated else (wide, None)
        curves: dict[str, Any] = {
            "gelu": lambda a: F.gelu(a, approximate="tanh"),
            "qgelu": lambda a: a * torch.sigmoid(self.alpha * a),
            "srelu": lambda a: F.relu(a).square(),
            "sigmoid": torch.sigmoid,
            "relu": F.relu,
            "silu": F.silu,
        }
        output: Tensor = curves[self.curve](a.clamp(max=self.limit))
        if b is not None:
            output = output * (b.clamp(-self.limit, self.limit) + self.linear_offset)
        return output.to(hidden.dtype)


class Fp8(NamedTuple):
    """A matrix in FP8, with its rows contiguous, its columns, or both."""

    by_rows: Any
    by_columns: Any  # the transposed matrix
    scale: Tensor


def quantize(matrix: Tensor, dtype: torch.dtype, by_rows: bool, by_columns: bool) -> Fp8:
    """With one scale, from the largest magnitude. The width, and for `by_columns` the height, must divide by 8."""
    matrix = _aligned(matrix)
    rows, cols = matrix.shape
    largest = torch.linalg.vector_norm(matrix, float("inf")) if rows else matrix.new_zeros(())
    found = Fp8(
        matrix.new_empty(rows, cols, dtype=dtype) if by_rows else None,
        matrix.new_empty(cols, rows, dtype=dtype) if by_columns else None,
        matrix.new_empty((), dtype=torch.float32),
    )
    types = {"Format": dtype_name(matrix.dtype), "Fp8": dtype_name(dtype)}
    blocks = max(1, ceil_div(rows, _QUANTIZE_TILE)) * ceil_div(cols, _QUANTIZE_TILE)
    constants = {"kByRows": by_rows, "kByColumns": by_columns}
    _launch("quantize", types, constants, blocks, [matrix, largest.float(), *found], struct.pack("=2q", rows, cols))
    return found


def _aligned(tensor: Tensor) -> Tensor:
    """Weights may lie anywhere in a flat buffer, and saved tensors may come back from a hook in any layout."""
    is_usable = tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0 and not tensor.is_neg()
    return tensor if is_usable else tensor.clone(memory_format=torch.contiguous_format)


def _launch(
    kernel: str, types: dict[str, str], constants: dict[str, Any], blocks: int, tensors: Sequence[Any], arguments: bytes
) -> None:
    if blocks == 0:
        return
    index = tensors[0].get_device()
    key = (kernel, *types.values(), *constants.values(), arguments, index)
    if (launcher := _launchers.get(key)) is None:
        device = _runtime.device(index)
        variant = Variant(kernel, macros(device.limits), (), tuple(types.items()), tuple(constants.items()))
        plan = Plan((Launch(variant, blocks, _THREADS, arguments),), len(tensors), (), 0)
        launcher = _launchers.keep(key, device.load(plan))
    stream = torch.cuda.current_stream(index).cuda_stream if tensors[0].is_cuda else 0
    launcher([0 if tensor is None else tensor.data_ptr() for tensor in tensors], stream)
