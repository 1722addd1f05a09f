"""The modules. Pickles name them by their public path, cupy_rmsnorm.torch."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._options import checked_options
from ._functions import Shape
from ._route import normalize


class _Norm(torch.nn.Module):
    """What the two norms add to torch's. An option's default stands here, so that older pickles have it too."""

    _centered = False
    weight_offset = 0.0
    rounding = "once"
    out_dtype = None
    memory_efficient = False
    if TYPE_CHECKING:  # TorchScript would read these
        normalized_shape: Any
        eps: Any
        weight: Any
        bias: Any

    def _configure(self, **options: Any) -> None:
        eps = 0.0 if self.eps is None else self.eps
        checked_options(eps=eps, **{name: value for name, value in options.items() if name != "memory_efficient"})
        vars(self).update(options, _centered=self._centered)  # TorchScript sees only the instance
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            torch.nn.init.constant_(self.weight, 1 - self.weight_offset)
        if getattr(self, "bias", None) is not None:
            torch.nn.init.zeros_(self.bias)

    def _normalize(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            y: Tensor = torch.ops.cupy_rmsnorm.norm(
                x, self.weight, self.bias, None, None, None, len(self.normalized_shape), self.eps,
                float(self.weight_offset), self.rounding, self.out_dtype, self.memory_efficient, self._centered,
            )[0]  # fmt: skip
        else:
            options = (
                self.eps,
                self.weight_offset,
                self.rounding,
                self.out_dtype,
                self.memory_efficient,
                self._centered,
            )
            y = normalize(self.normalized_shape, options, (x, self.weight, self.bias))
        return y

    def extra_repr(self) -> str:
        names = ("weight_offset", "rounding", "out_dtype", "memory_efficient")
        changed = [f"{name}={getattr(self, name)!r}" for name in names if getattr(self, name) != getattr(_Norm, name)]
        has_extra_bias = self.bias is not None and not self._centered
        return ", ".join([super().extra_repr(), *["bias=True"] * has_extra_bias, *changed])


# fmt: off
class RMSNorm(_Norm, torch.nn.RMSNorm):
    """`torch.nn.RMSNorm`, with the same state dict and the options of `rms_norm`. A fresh weight is 1 - offset."""

    __module__ = "cupy_rmsnorm.torch"

    def __init__(
        self, normalized_shape: Shape, eps: float | None = None, elementwise_affine: bool = True, device: Any = None,
        dtype: torch.dtype | None = None, *, bias: bool = False, weight_offset: float = 0.0, rounding: str = "once",
        out_dtype: torch.dtype | None = None, memory_efficient: bool = False,
    ) -> None:
        torch.nn.RMSNorm.__init__(self, normalized_shape, eps, elementwise_affine, device, dtype)  # type: ignore[arg-type]
        has_bias = bias and elementwise_affine
        self.register_parameter("bias", torch.nn.Parameter(torch.empty_like(self.weight)) if has_bias else None)
        self._configure(
            weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype, memory_efficient=memory_efficient
        )

    def forward(self, x: Tensor) -> Tensor:
        return self._normalize(x)


class LayerNorm(_Norm, torch.nn.LayerNorm):
    """`torch.nn.LayerNorm`, with the same state dict and the options of `rms_norm`."""

    __module__ = "cupy_rmsnorm.torch"
    _centered = True

    def __init__(
        self, normalized_shape: Shape, eps: float = 1e-5, elementwise_affine: bool = True, bias: bool = True,
        device: Any = None, dtype: torch.dtype | None = None, *, weight_offset: float = 0.0, rounding: str = "once",
        out_dtype: torch.dtype | None = None, memory_efficient: bool = False,
    ) -> None:
        torch.nn.LayerNorm.__init__(self, normalized_shape, eps, elementwise_affine, bias, device, dtype)  # type: ignore[arg-type]
        self._configure(
            weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype, memory_efficient=memory_efficient
        )

    def forward(self, input: Tensor) -> Tensor:
        return self._normalize(input)
# fmt: on
