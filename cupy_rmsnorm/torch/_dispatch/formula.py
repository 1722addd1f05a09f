"""The formula in plain, differentiable torch: for devices without kernels, higher derivatives and ONNX."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._spec.dtypes import dtype_name
from ..._spec.formula import Formula
from ..._spec.operands import OPERANDS, Role, is_backward, is_column_sum
from ..._spec.options import Options
from .request import Tensors

_FLOAT32 = torch.finfo(torch.float32)


class TorchFormula(Formula[Tensor]):  # type: ignore[type-var]
    def __init__(self, options: Options, tensors: Tensors, portable: bool = False) -> None:
        """A `portable` one has only casts and arithmetic, for an exported graph."""
        dtypes = {name: dtype_name(tensor.dtype) for name, tensor in tensors.items()}
        super().__init__(options, tensors, dtypes, options.axis or ())
        self.portable = portable

    def aligned(self, name: str, tensor: Tensor, dtype: str | None = None) -> Tensor:
        """What `operand` does, for an operand's tangent too."""
        if OPERANDS[name].role is Role.PARAMETER and tensor.ndim == len(self.axes):
            for _ in range((-1 - self.axes[-1]) % self.operands["x"].ndim):  # x's axes after the reduced ones
                tensor = tensor.unsqueeze(-1)
        return self.converted(tensor, dtype or self.accumulator)

    def by_row(self, statistic: Tensor) -> Tensor:
        for axis in sorted(axis % self.operands["x"].ndim for axis in self.axes):
            statistic = statistic.unsqueeze(axis)
        return statistic

    # ---- What the formula needs of a library.

    def operand(self, name: str, dtype: str | None = None) -> Tensor:
        if dtype:
            return self.aligned(name, self.operands[name], dtype)
        if name not in self.known:  # one copy, so that autograd rounds its gradient once
            self.known[name] = self.aligned(name, self.operands[name])
        return self.known[name]

    def converted(self, values: Tensor, dtype: str) -> Tensor:
        return values.to(getattr(torch, dtype))

    def stored(self, values: Tensor, dtype: str) -> Tensor:
        return self.converted(values, dtype)

    def rounded_to(self, values: Tensor, dtype: str) -> Tensor:
        rounded = self.converted(values, dtype).to(values.dtype)
        return rounded if self.portable else values + torch.where(rounded == values, 0, rounded - values).detach()

    def mean_along(self, values: Tensor, axes: tuple[int, ...]) -> Tensor:
        return values.mean(axes, keepdim=True)

    def repeated(self, values: Tensor, count: int, axis: int) -> Tensor:
        return values.repeat_interleave(count, axis)

    def unit_along(self, values: Tensor, axes: tuple[int, ...]) -> Tensor | None:
        """It keeps rstd in range, and the cube in its derivative."""
        if self.portable or self.normalised_dtype == "float16" or any(values.shape[axis] == 0 for axis in axes):
            return None
        most = 1000 if self.accumulator == "float64" else 120
        largest = values.detach().abs().amax(axes, keepdim=True).clamp(min=self.least_root)
        return torch.exp2(largest.log2().floor().nan_to_num(0).clamp(-most, most))

    def inverse_root(self, mean_square: Tensor, unit: Tensor | None) -> Tensor:
        return torch.rsqrt(mean_square + (self.eps if unit is None else self.eps / unit / unit))

    def curve(self, values: Tensor, name: str | None) -> Tensor:
        return F.silu(values) if name == "silu" else torch.sigmoid(values)

    def ones_like(self, values: Tensor) -> Tensor:
        return torch.ones_like(values)

    def stack(self, arrays: Sequence[Tensor], axis: int) -> Tensor:
        return torch.stack(list(arrays), axis)

    def concatenate(self, arrays: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(arrays), -1)

    def where(self, condition: object, chosen: Tensor | float, otherwise: Tensor) -> Tensor:
        return torch.where(condition, chosen, otherwise)  # type: ignore[call-overload, no-any-return]

    def clip(self, values: Tensor, least: float, most: float | None = None) -> Tensor:
        return values.clamp(least, most)

    def padded(self, matrix: Tensor, rows: int, cols: int) -> Tensor:
        return F.pad(matrix, (0, cols, 0, rows))

    def largest(self, values: Tensor, axes: tuple[int, ...], counts_all: bool = False) -> Tensor:
        return (values if counts_all else values.nan_to_num(0.0)).abs().amax(axes, keepdim=True)

    def exponent_above(self, largest: Tensor, limit: float) -> Tensor:
        (mantissa, exponent), (most, limits_exponent) = torch.frexp(largest), math.frexp(limit)
        return (exponent + (mantissa > most) - limits_exponent).float()

    def power_of_two(self, exponent: Tensor) -> Tensor:
        return torch.exp2(exponent)

    def divided(self, values: Tensor, scale: Tensor) -> Tensor:
        """By the reciprocal, as in the kernels."""
        return values * scale.reciprocal().clamp(-_FLOAT32.max, _FLOAT32.max)

    # ---- Results, in their own shapes and dtypes.

    def results(self, names: Sequence[str]) -> dict[str, Tensor]:
        if is_backward(names):
            return self.as_gradients(names, self.backward(names, *self.saved_xhat()))
        found = self.forward()
        dtypes = {"y": self.options.fp8_dtype or self.out_dtype, "normalized": self.out_dtype}
        if self.options.copy_dtype:
            dtypes["copy"] = self.options.copy_dtype
        if self.options.scale_format != "float32":
            dtypes["scale_out"] = "uint8"
        for name in names:
            if OPERANDS[name].role is Role.STATISTIC and not self.options.groups:
                found[name] = found[name].squeeze(self.axes)
            elif name in dtypes:
                found[name] = self.converted(found[name], dtypes[name])
            if order := self.options.order_of(name, found[name].ndim):
                found[name] = found[name].permute(order).contiguous().movedim(tuple(range(len(order))), order)
        return {name: found[name] for name in names}

    def as_gradients(self, names: Sequence[str], terms: Tensors) -> dict[str, Tensor]:
        """From a term for each element of x."""
        found = {}
        for name in names:
            source = OPERANDS[name].gradient_of or ""
            if is_column_sum(name):
                like = self.operands[source]
                shape = self.aligned(source, like, self.dtypes[source]).shape
                found[name] = terms[name].sum_to_size(shape).reshape(like.shape).to(like.dtype)
            else:
                dtypes = (self.dtypes.get(each) or getattr(self.options, each) for each in OPERANDS[name].dtype)
                found[name] = self.converted(terms[name], next(filter(None, dtypes)))
        return found

    def saved_xhat(self) -> tuple[Tensor, Tensor]:
        """xhat and rstd going backward. The saved rstd is no function of x, so it is used only with y."""
        if not self.options.memory_efficient:
            xhat, statistics = self.normalised(self.values())
            return xhat, statistics["rstd"]
        xhat = self.operand("x") - self.operand("bias") if "bias" in self else self.operand("x")
        if "weight" in self:
            lost, limit = self.weight().abs() < _FLOAT32.tiny, self.divisor**0.5
            xhat = torch.where(lost, 0, xhat / torch.where(lost, 1, self.weight())).clamp(-limit, limit)
        return xhat, self.by_row(self.operands["rstd"])
