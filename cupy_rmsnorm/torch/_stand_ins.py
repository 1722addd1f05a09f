"""What the stand-ins for flash-attn, mamba_ssm and fla have in common."""

from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from ._dispatch.norm import norm_settings
from ._dispatch.route import normalize


def width_of(x: Tensor) -> int:
    if not isinstance(x, (Tensor, torch.fx.Proxy)):
        raise TypeError(f"the input is a {type(x).__name__}; it must be a tensor")
    if isinstance(x, Tensor) and x.ndim == 0:
        raise ValueError("the input has no axes; its last one is normalised")
    return x.shape[-1]


def add_and_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    total_dtype: torch.dtype,
    needs_total: bool,
    tensors: dict[str, Tensor | None],
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """(y, total) in one launch. As in the libraries, the sum is normalised before it is rounded.

    `tensors` are any further operands. Where nothing is added or converted, the total is x itself. It is x too
    where nothing is added and the total is not needed.
    """
    is_summed = residual is not None or tensors.get("x_scale") is not None or tensors.get("total") is not None
    if not (is_summed or (needs_total and total_dtype != x.dtype)):
        return normalize(norm_settings(width_of(x), **options), x, weight, bias, **tensors)[0], x
    norm = norm_settings(
        width_of(x), residual_dtype=total_dtype, starts_stream=residual is None, keeps_total_wide=True, **options
    )
    y, total = normalize(norm, x, weight, bias, residual=residual, **tensors)
    return y, total


def dtype_of_total(x: Tensor, residual: Tensor | None, residual_in_fp32: bool) -> torch.dtype:
    for name, tensor in (("the input", x), ("residual", x if residual is None else residual)):
        if not isinstance(tensor, (Tensor, torch.fx.Proxy)):
            raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a tensor")
    if residual is not None:
        return residual.dtype
    return torch.float32 if residual_in_fp32 else x.dtype


def weight_offset_of(module: torch.nn.Module) -> float:
    """`patch` also runs the stand-ins' forwards on the libraries' modules, and older ones lack this attribute."""
    return 1.0 if getattr(module, "zero_centered_weight", False) else 0.0


class StandInModule(torch.nn.Module):
    """A norm with a `weight` and a `bias` of the shape (hidden_size,), either of which may be None."""

    runs_on_cupy_rmsnorm = True
    weight: Any
    bias: Any
    eps: float

    def _add_parameters(
        self, hidden_size: int, device: Device, dtype: torch.dtype | None, *, has_weight: bool = True, has_bias: bool
    ) -> None:
        for name, is_there in (("weight", has_weight), ("bias", has_weight and has_bias)):
            values = torch.empty(hidden_size, device=device, dtype=dtype)
            self.register_parameter(name, torch.nn.Parameter(values) if is_there else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            torch.nn.init.constant_(self.weight, 1 - weight_offset_of(self))
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        width = [] if self.weight is None else [str(self.weight.shape[-1])]
        return ", ".join([*width, f"eps={self.eps}"])
