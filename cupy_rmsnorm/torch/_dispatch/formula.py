"""The arithmetic in plain, differentiable torch: for devices without kernels, higher derivatives and ONNX."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..._spec.dtypes import dtype_name
from ..._spec.operands import OPERANDS, Role, is_backward
from ..._spec.options import Options
from ..._spec.rounding import Roundings, roundings
from .request import Tensors


def _dtype(name: str | None, default: torch.dtype) -> torch.dtype:
    return getattr(torch, name) if name else default


def _activated(values: Tensor, curve: str | None) -> tuple[Tensor, Tensor]:
    """The activation and its derivative."""
    sigmoid = torch.sigmoid(values)
    slope = sigmoid * (1 - sigmoid)
    return (torch.nn.functional.silu(values), sigmoid + values * slope) if curve == "silu" else (sigmoid, slope)


class Formula:
    """`tensors["x"]` is x going forward, and whatever forward saved in its place going backward."""

    def __init__(self, options: Options, tensors: Tensors, portable: bool = False) -> None:
        self.options, self.tensors = options, tensors
        self.portable = portable  # only casts and arithmetic, for an exported graph
        self.dims, x = options.axis or (), tensors["x"]
        normalised = _dtype(options.residual_dtype, tensors["residual"].dtype) if "residual" in tensors else x.dtype
        wide = torch.float64 if normalised == torch.float64 else torch.float32
        self.wide = tensors["rstd"].dtype if "rstd" in tensors else wide
        self.eps = torch.finfo(wide).eps if options.eps is None else options.eps
        self.out_dtype = tensors["dy"].dtype if "dy" in tensors else _dtype(options.out_dtype, x.dtype)
        dtypes = {name: dtype_name(tensor.dtype) for name, tensor in tensors.items()}
        self.steps = roundings(options, dtypes, dtype_name(normalised), dtype_name(self.out_dtype))
        self.source = self.total(normalised) if "residual" in tensors else x
        if "gate" in tensors:
            self.activation, self.slope = _activated(self.widened("gate"), options.activation)
        self.gate_before = "gate" in tensors and options.gate_first
        self.gate_after = "gate" in tensors and not options.gate_first

    def total(self, dtype: torch.dtype) -> Tensor:
        x, residual = self.tensors["x"], self.tensors["residual"]
        if (x_scale := self.tensors.get("x_scale")) is not None:
            wide = functools.reduce(torch.promote_types, (x.dtype, residual.dtype, x_scale.dtype), self.wide)
            x = self.rounded(x.to(wide) * self.aligned("x_scale", x_scale, wide), self.steps.branch)
        return (x.to(torch.promote_types(x.dtype, dtype)) + residual).to(dtype)

    @property
    def cols(self) -> int:
        return math.prod(self.source.shape[axis] for axis in self.dims)

    def widened(self, name: str) -> Tensor:
        return self.aligned(name, self.tensors[name])

    def aligned(self, name: str, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """An operand, or its tangent, in the dtype of the sums and ready to broadcast against x."""
        if OPERANDS[name].role is Role.PARAMETER and tensor.ndim == len(self.dims):
            for _ in range((-1 - self.dims[-1]) % self.tensors["x"].ndim):  # x's axes after the reduced ones
                tensor = tensor.unsqueeze(-1)
        return tensor.to(dtype or self.wide)

    def mean(self, values: Tensor) -> Tensor:
        return values.mean(self.dims, keepdim=True)

    def by_row(self, statistic: Tensor) -> Tensor:
        for axis in sorted(axis % self.source.ndim for axis in self.dims):
            statistic = statistic.unsqueeze(axis)
        return statistic

    def rounded(self, values: Tensor, dtype: str | None) -> Tensor:
        """As in the kernels, the gradient passes through unrounded."""
        if dtype is None:
            return values
        rounded = values.to(getattr(torch, dtype)).to(values.dtype)
        return rounded if self.portable else values + torch.where(rounded == values, 0, rounded - values).detach()

    def weight(self) -> Tensor:
        weight = self.widened("weight")
        return weight + self.options.weight_offset if self.options.weight_offset else weight

    def scaled(self, values: Tensor) -> Tensor:
        return values * self.weight() if "weight" in self.tensors else values

    def affine(self, xhat: Tensor) -> Tensor:
        product = self.rounded(self.scaled(self.rounded(xhat, self.steps.xhat)), self.steps.product)
        return self.rounded(product + self.widened("bias") if "bias" in self.tensors else product, self.steps.norm)

    def rotated(self, values: Tensor, is_exact: bool = False, backward: bool = False) -> Tensor:
        """With R(a, b) = (-b, a) for each pair: values · cos + R(values) · sin, or its transpose."""
        cos, sin, interleaved = self.widened("cos"), self.widened("sin"), self.options.interleaved
        cols, axis = self.options.rotary_dim or cos.shape[-1], -1 if interleaved else -2
        if cos.shape[-1] != cols:
            cos, sin = (torch.stack([table, table], axis).flatten(-2) for table in (cos, sin))

        def turned(pairs: Tensor) -> Tensor:
            a, b = pairs.reshape(*pairs.shape[:-1], *((cols // 2, 2) if interleaved else (2, cols // 2))).unbind(axis)
            return torch.stack([-b, a], axis).reshape(pairs.shape)

        own, passed = values.split([cols, values.shape[-1] - cols], -1)
        steps = Roundings() if is_exact else self.steps
        other = -turned(own * sin) if backward else self.rounded(turned(own) * sin, steps.sin)
        return torch.cat([self.rounded(self.rounded(own * cos, steps.cos) + other, steps.rotated), passed], -1)

    def factor(self) -> Tensor:
        return self.rounded(1 + self.widened("gain"), self.steps.factor)

    def after_norm(self, norm: Tensor) -> Tensor:
        if "cos" in self.tensors:
            return self.rotated(norm)
        if self.options.post_activation:
            return torch.nn.functional.silu(norm)
        if self.gate_after:
            return norm * self.activation
        gained = self.rounded(norm * self.factor(), self.steps.gained) if "gain" in self.tensors else norm
        return self.rounded(gained + self.widened("shift"), self.steps.shifted) if "shift" in self.tensors else gained

    def times_slope(self, change: Tensor, xhat: Tensor, backward: bool = False) -> Tensor:
        """Times the derivative of `after_norm`, or its transpose."""
        if "cos" in self.tensors:
            return self.rotated(change, is_exact=True, backward=backward)
        if self.options.post_activation:
            return change * _activated(self.affine(xhat), self.options.post_activation)[1]
        if self.gate_after:
            return change * self.activation
        return change * self.factor() if "gain" in self.tensors else change

    def tangent_of_y(self, xhat: Tensor, dxhat: Tensor, tangent: Tensors) -> Tensor:
        dnorm = self.scaled(dxhat) + self.rounded(xhat, self.steps.xhat) * tangent.get("weight", 0)
        dy = self.times_slope(dnorm + tangent.get("bias", 0), xhat) + tangent.get("shift", 0)
        if self.gate_after:
            return dy + self.affine(xhat) * self.slope * tangent["gate"]
        return dy + self.affine(xhat) * tangent["gain"] if "gain" in self.tensors else dy

    def rescaling(self, values: Tensor, eps: float) -> Tensor | float:
        """A power of two for each row that brings it near 1, where rstd and the cube in its derivative are in range."""
        if self.portable or self.source.dtype == torch.float16 or self.cols == 0:
            return 1.0
        most = 1000 if self.wide == torch.float64 else 120
        largest = values.detach().abs().amax(self.dims, keepdim=True).clamp(min=eps**0.5)
        return torch.exp2(-largest.log2().floor().nan_to_num(0).clamp(-most, most))

    def values(self) -> Tensor:
        """What is normalised."""
        return self.source.to(self.wide) * self.activation if self.gate_before else self.source.to(self.wide)

    def normalised(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """xhat, rstd and the mean."""
        values, eps, mean = self.values(), self.eps, None
        if self.options.skips_norm:
            return values, torch.ones_like(self.mean(values)), mean
        if self.options.centered:
            scale = self.rescaling(values, eps)
            mean = self.mean(values * scale) / scale
            values = values - mean
            missed = self.mean(values * scale) / scale  # by the mean's own rounding
            values, mean = values - missed, mean + missed
        scale = self.rescaling(values, eps)
        values = values if self.portable else values * scale
        rstd = torch.rsqrt(self.mean(values * values) + eps * scale * scale)
        return values * rstd, rstd * scale, mean

    def saved_xhat(self) -> tuple[Tensor, Tensor]:
        """xhat and rstd going backward. The saved rstd is no function of x, so it is used only with y."""
        if not self.options.memory_efficient:
            return self.normalised()[:2]
        xhat = self.widened("x") - self.widened("bias") if "bias" in self.tensors else self.widened("x")
        if "weight" in self.tensors:
            lost = self.weight().abs() < torch.finfo(torch.float32).tiny
            limit = self.cols**0.5
            xhat = torch.where(lost, 0, xhat / torch.where(lost, 1, self.weight())).clamp(-limit, limit)
        return xhat, self.by_row(self.tensors["rstd"])

    def results(self, names: Sequence[str]) -> dict[str, Tensor]:
        return self.backward(names) if is_backward(names) else self.forward(names)

    def forward(self, results: Sequence[str]) -> dict[str, Tensor]:
        xhat, rstd, mean = self.normalised()
        y = self.after_norm(self.affine(xhat))
        found = dict.fromkeys(("y", "normalized"), y.to(self.out_dtype)) | {"total": self.source}
        for name, statistic in (("rstd", rstd), ("mean", mean)):
            if name in results and statistic is not None:
                found[name] = statistic.squeeze(self.dims)
        if self.options.fp8_dtype:
            # An infinity would saturate, so it becomes NaN. A finite y that overflows its dtype still saturates.
            y = found["y"].float() + (y * 0).float()
            if "amax" in results:
                found["amax"] = y.abs().nan_to_num(0.0).amax(self.dims, keepdim=True)
            found["y"], found["scale_out"] = self.quantized(y, getattr(torch, self.options.fp8_dtype))
        return {name: found[name] for name in results}

    def quantized(self, y: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        limit, block_size, info = torch.finfo(dtype).max, self.options.block_size, torch.finfo(torch.float32)
        blocks, dims = (
            (y.unflatten(-1, (y.shape[-1] // block_size, block_size)), (-1,)) if block_size else (y, self.dims)
        )
        if "scale" in self.tensors:
            scale = self.tensors["scale"].reshape(())
        else:
            largest = blocks.abs().nan_to_num(0.0).amax(dims, keepdim=True)
            scale = largest / limit
            if self.options.power_of_two:
                (mantissa, exponent), (most, limits_exponent) = torch.frexp(largest), math.frexp(limit)
                scale = torch.exp2((exponent + (mantissa > most) - limits_exponent).float())
            scale = torch.where(largest == 0, 1, scale.clamp(min=info.tiny))
        data = (blocks * scale.reciprocal().clamp(-info.max, info.max)).clamp(-limit, limit).to(dtype)
        return data.reshape(y.shape), scale.squeeze(-1) if block_size else scale

    def backward(self, results: Sequence[str]) -> dict[str, Tensor]:
        (xhat, rstd), dy = self.saved_xhat(), self.widened("dy")
        dnorm = self.times_slope(dy, xhat, backward=True)
        g = self.scaled(dnorm)
        dvalues = g if self.options.skips_norm else g - xhat * self.mean(g * xhat)
        dvalues = rstd * (dvalues - self.mean(g) if self.options.centered else dvalues)
        dvalues = dvalues + self.widened("dtotal") if "dtotal" in self.tensors else dvalues
        terms: dict[str, Callable[[], Tensor]] = {
            "dgate": lambda: (dvalues * self.widened("x") if self.gate_before else dy * self.affine(xhat)) * self.slope,
            "dweight": lambda: dnorm * self.rounded(xhat, None if self.options.memory_efficient else self.steps.xhat),
            "dbias": lambda: dnorm,
            "dgain": lambda: dy * self.affine(xhat),
            "dshift": lambda: dy,
        }
        found = self.through_total(dvalues, [name for name in results if name not in terms])
        return {name: self.summed(name[1:], terms[name]()) if name in terms else found[name] for name in results}

    def through_total(self, dvalues: Tensor, results: Sequence[str]) -> dict[str, Tensor]:
        """Those of dx, dresidual and dx_scale that are asked for, from the gradient of what is normalised."""
        dx = dvalues * self.activation if self.gate_before else dvalues
        dx = dx * self.widened("x_scale") if "x_scale" in self.tensors else dx
        found = {
            "dx": dx.to(_dtype(self.options.dx_dtype, self.source.dtype)),
            "dresidual": dvalues.to(_dtype(self.options.dresidual_dtype, self.source.dtype)),
        }
        if "dx_scale" in results:
            found["dx_scale"] = self.summed("x_scale", dvalues * self.widened("branch"))
        return {name: found[name] for name in results}

    def summed(self, name: str, terms: Tensor) -> Tensor:
        """An operand's gradient, from a term for each element of x."""
        like = self.tensors[name]
        return terms.sum_to_size(self.aligned(name, like, like.dtype).shape).reshape(like.shape).to(like.dtype)
