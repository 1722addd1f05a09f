"""The block's own kernels: the activation, its backward, and per-tensor FP8 quantisation."""

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._plan.layout import ALIGNMENT
from ..._plan.sizes import ceil_div
from ..._plan.source import Variant
from ..._plan.variant import macros
from ..._runtime import devices
from ..._spec.dtypes import accumulator, dtype_name
from .._dispatch.internals import is_watched, stream_function
from .._dispatch.kernels import has_kernels

_Kernel = Callable[..., list[Tensor]]
_THREADS = 256  # as in the kernels
_QUANTIZE_TILE = 128
# Each activation's curve, and whether the second half of fc1's output multiplies it.
ACTIVATIONS = {
    **{name: (name, False) for name in ("gelu", "qgelu", "relu", "srelu", "silu")},
    **{"geglu": ("gelu", True), "glu": ("sigmoid", True), "qgeglu": ("qgelu", True), "reglu": ("relu", True)},
    **{"sreglu": ("srelu", True), "swiglu": ("silu", True), "clamped_swiglu": ("qgelu", True)},
}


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
        """`hidden` is fc1's output, with two axes."""
        return _activation(hidden, None, *self)[0] if has_kernels(hidden) else self._formula(hidden)

    def backward(self, hidden: Tensor, doutput: Tensor) -> list[Tensor]:
        """The output again, and hidden's gradient."""
        if has_kernels(hidden):
            return _activation(hidden, doutput, *self)
        with torch.enable_grad():
            output = self._formula(hidden := hidden.detach().requires_grad_())
        return [output.detach(), *torch.autograd.grad(output, hidden, doutput)]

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


def _shown_to_tracers(arguments: str, blanks: Callable[..., list[Tensor]]) -> Callable[[_Kernel], _Kernel]:
    """Makes a function an operator too, which it calls when someone is watching. `blanks` allocates its results."""

    def decorate(function: _Kernel) -> _Kernel:
        name, schema = f"cupy_rmsnorm::mlp{function.__name__}", f"({arguments}) -> Tensor[]"
        operator = torch.library.custom_op(name, function, mutates_args=(), schema=schema)
        operator.register_fake(blanks)
        return lambda *given: (operator if is_watched() else function)(*given)

    return decorate


def _activation_blanks(hidden: Tensor, doutput: Tensor | None, curve: str, gated: bool, *_: float) -> list[Tensor]:
    output = hidden.new_empty(hidden.shape[0], hidden.shape[1] // (1 + gated))
    return [output] if doutput is None else [output, hidden.new_empty(hidden.shape)]


@_shown_to_tracers(
    "Tensor hidden, Tensor? doutput, str curve, bool gated, float alpha, float limit, float linear_offset",
    _activation_blanks,
)
def _activation(
    hidden: Tensor, doutput: Tensor | None, curve: str, gated: bool, alpha: float, limit: float, linear_offset: float
) -> list[Tensor]:
    results = output, *dhidden = _activation_blanks(hidden, doutput, curve, gated)
    activation = Activation(curve, gated, alpha, limit, linear_offset)
    if doutput is None:
        activation._launch("activation_forward", [_aligned(hidden), output])
    else:
        activation._launch("activation_backward", [_aligned(hidden), output, _aligned(doutput), *dhidden])
    return results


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


@_shown_to_tracers("Tensor matrix, ScalarType dtype, bool by_rows, bool by_columns", _quantize_blanks)
def _quantize(matrix: Tensor, dtype: torch.dtype, by_rows: bool, by_columns: bool) -> list[Tensor]:
    matrix, (rows, cols) = _aligned(matrix), matrix.shape
    results = scale, *forms = _quantize_blanks(matrix, dtype, by_rows, by_columns)
    largest = torch.linalg.vector_norm(matrix, float("inf")) if rows else matrix.new_zeros(())
    tensors = [matrix, largest.float(), forms[0] if by_rows else None, forms[-1] if by_columns else None, scale]
    types = {"Format": dtype_name(matrix.dtype), "Fp8": dtype_name(dtype)}
    blocks = max(1, ceil_div(rows, _QUANTIZE_TILE)) * ceil_div(cols, _QUANTIZE_TILE)
    constants = {"kByRows": by_rows, "kByColumns": by_columns}
    _launch("quantize", types, constants, blocks, tensors, struct.pack("=2q", rows, cols))
    return results


def _aligned(tensor: Tensor) -> Tensor:
    """Weights may lie anywhere in a flat buffer, and saved tensors may come back from a hook in any layout."""
    is_usable = tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0 and not tensor.is_neg()
    return tensor if is_usable else tensor.clone(memory_format=torch.contiguous_format)


def _launch(
    kernel: str, types: dict[str, str], constants: dict[str, Any], blocks: int, tensors: Sequence[Any], arguments: bytes
) -> None:
    if blocks == 0:
        return
    device, stream = devices.device(tensors[0].get_device()), stream_function(tensors[0].device)()
    variant = Variant(kernel, _THREADS, macros(device.limits), (), tuple(types.items()), tuple(constants.items()))
    device.kernel(variant)(blocks, arguments, [0 if t is None else t.data_ptr() for t in tensors], stream)
