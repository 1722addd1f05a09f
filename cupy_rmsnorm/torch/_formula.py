"""The arithmetic in plain, differentiable torch: for devices without kernels, higher derivatives and ONNX."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._dtypes import FP8, dtype_name, rounding_steps
from ._settings import Settings, Tensors, Wanted, resolved_eps


class Formula:
    """`tensors["x"]` is x going forward, and whatever forward saved in its place going backward."""

    def __init__(self, settings: Settings, tensors: Tensors, portable: bool = False) -> None:
        self.settings, self.tensors = settings, tensors
        self.portable = portable  # only casts and arithmetic, for an exported graph
        self.dims = tuple(range(-settings.dims, 0))
        self.source = x = tensors["x"]
        if "residual" in tensors:
            dtype = settings.residual_dtype or tensors["residual"].dtype
            self.source = (x.to(torch.promote_types(x.dtype, dtype)) + tensors["residual"]).to(dtype)
        wide = torch.float64 if self.source.dtype == torch.float64 else torch.float32
        self.wide = tensors["rstd"].dtype if "rstd" in tensors else wide
        self.out_dtype = tensors["dy"].dtype if "dy" in tensors else settings.out_dtype or x.dtype
        weight_dtype = dtype_name(tensors["weight"].dtype) if "weight" in tensors else None
        self.xhat_dtype, self.product_dtype = rounding_steps(
            settings.rounding, dtype_name(self.source.dtype), weight_dtype, dtype_name(self.out_dtype)
        )
        if "gate" in tensors:
            gate = self.widened("gate")
            self.activation = sigmoid = torch.sigmoid(gate)
            self.slope = sigmoid * (1 - sigmoid)
            if settings.activation == "silu":
                self.activation, self.slope = torch.nn.functional.silu(gate), sigmoid + gate * self.slope
        self.gate_before = "gate" in tensors and settings.gate_first
        self.gate_after = "gate" in tensors and not settings.gate_first

    def widened(self, name: str) -> Tensor:
        return self.tensors[name].to(self.wide)

    def mean(self, values: Tensor) -> Tensor:
        return values.mean(self.dims, keepdim=True)

    def by_row(self, statistic: Tensor) -> Tensor:
        return statistic.reshape((*statistic.shape, *[1] * len(self.dims)))

    def rounded(self, values: Tensor, dtype: str | None) -> Tensor:
        """As in the kernels, the gradient passes through unrounded."""
        if dtype is None:
            return values
        rounded = values.to(getattr(torch, dtype)).to(self.wide)
        return rounded if self.portable else values + torch.where(rounded == values, 0, rounded - values).detach()

    def weight(self) -> Tensor:
        weight = self.widened("weight")
        return weight + self.settings.weight_offset if self.settings.weight_offset else weight

    def scaled(self, values: Tensor) -> Tensor:
        return values * self.weight() if "weight" in self.tensors else values

    def affine(self, xhat: Tensor) -> Tensor:
        product = self.rounded(self.scaled(self.rounded(xhat, self.xhat_dtype)), self.product_dtype)
        return product + self.widened("bias") if "bias" in self.tensors else product

    def rescaling(self, values: Tensor, eps: float) -> Tensor | float:
        """A power of two for each row that keeps its squares in range: 1 for all but extreme rows."""
        if self.portable or self.source.dtype == torch.float16 or 0 in values.shape[-len(self.dims) :]:
            return 1.0
        edge, step = (2.0**480, 2.0**600) if self.wide == torch.float64 else (2.0**46, 2.0**84)
        largest = values.detach().abs().amax(self.dims, keepdim=True)
        scale = torch.ones_like(largest).masked_fill(largest > edge, 1 / step)
        return scale.masked_fill(largest < 1 / edge, step) if eps < edge**-2 else scale

    def values(self) -> Tensor:
        """What is normalised."""
        return self.source.to(self.wide) * self.activation if self.gate_before else self.source.to(self.wide)

    def normalised(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """xhat, rstd and the mean."""
        values, eps, mean = self.values(), resolved_eps(self.settings, self.source.dtype), None
        if self.settings.centered:
            scale = self.rescaling(values, eps)
            mean = self.mean(values * scale) / scale
            values = values - mean
        scale = self.rescaling(values, eps)
        values = values if self.portable else values * scale
        rstd = torch.rsqrt(self.mean(values * values) + eps * scale * scale)
        return values * rstd, rstd * scale, mean

    def saved_xhat(self) -> tuple[Tensor, Tensor]:
        """xhat and rstd going backward. The saved rstd is no function of x, so it is used only with y."""
        if not self.settings.memory_efficient:
            return self.normalised()[:2]
        xhat = self.widened("x") - self.widened("bias") if "bias" in self.tensors else self.widened("x")
        if "weight" in self.tensors:
            lost = self.weight().abs() < torch.finfo(torch.float32).tiny
            limit = xhat.shape[-len(self.dims) :].numel() ** 0.5
            xhat = torch.where(lost, 0, xhat / torch.where(lost, 1, self.weight())).clamp(-limit, limit)
        return xhat, self.by_row(self.tensors["rstd"])

    def forward(self, results: Sequence[str]) -> dict[str, Tensor]:
        xhat, rstd, mean = self.normalised()
        y = self.affine(xhat)
        found = {"y": (y * self.activation if self.gate_after else y).to(self.out_dtype), "total": self.source}
        for name, statistic in (("rstd", rstd), ("mean", mean)):
            if name in results and statistic is not None:
                found[name] = statistic.squeeze(self.dims)
        if self.settings.fp8:
            found["y"], found["scale_out"] = self.quantized(found["y"].float(), getattr(torch, FP8[self.settings.fp8]))
        return {name: found[name] for name in results}

    def quantized(self, y: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        limit, block_size, info = torch.finfo(dtype).max, self.settings.block_size, torch.finfo(torch.float32)
        blocks, dims = (
            (y.unflatten(-1, (y.shape[-1] // block_size, block_size)), (-1,)) if block_size else (y, self.dims)
        )
        if "scale" in self.tensors:
            scale = self.tensors["scale"].reshape(())
        else:
            largest = blocks.abs().nan_to_num(0.0).amax(dims, keepdim=True)
            scale = torch.where(largest == 0, 1, (largest / limit).clamp(min=info.tiny))
        data = (blocks * scale.reciprocal().clamp(-info.max, info.max)).clamp(-limit, limit).to(dtype)
        return data.reshape(y.shape), scale.squeeze(-1) if block_size else scale

    def backward(self, wanted: Wanted) -> dict[str, Tensor]:
        tensors, (xhat, rstd), dy = self.tensors, self.saved_xhat(), self.widened("dy")
        daffine = dy * self.activation if self.gate_after else dy
        g = self.scaled(daffine)
        dvalues = g - xhat * self.mean(g * xhat)
        dvalues = rstd * (dvalues - self.mean(g) if self.settings.centered else dvalues)
        dvalues = dvalues + self.widened("dtotal") if "dtotal" in tensors else dvalues

        def gradient(name: str) -> Tensor:
            if name == "dx":
                return (dvalues * self.activation if self.gate_before else dvalues).to(
                    wanted.dx_dtype or self.source.dtype
                )
            if name == "dresidual":
                return dvalues.to(wanted.dresidual_dtype or self.source.dtype)
            if name == "dgate":
                terms = (dvalues * self.widened("x") if self.gate_before else dy * self.affine(xhat)) * self.slope
            elif name == "dweight":
                terms = daffine * self.rounded(xhat, None if self.settings.memory_efficient else self.xhat_dtype)
            else:
                terms = daffine
            return terms.sum_to_size(tensors[name[1:]].shape).to(tensors[name[1:]].dtype)

        return {name: gradient(name) for name in wanted.names}
