"""Transformer Engine's norms, blocks and FP8 recipes, with its names, arguments and state dicts. See docs/mlp.md."""

from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from .._help.blocks import NORMS
from .._help.docstrings import documented
from . import _modules
from ._functions import Shape
from ._mlp import (
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
    Format,
    LayerNormLinear,
    LayerNormMLP,
    MMParams,
    MXFP8BlockScaling,
    autocast,
    fp8_autocast,
    fp8_model_init,
    get_default_recipe,
    is_fp8_available,
    quantized_model_init,
)
from ._mlp._placement import gpu_by_default, materialise

__all__ = [
    "DelayedScaling",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Format",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "MMParams",
    "MXFP8BlockScaling",
    "RMSNorm",
    "autocast",
    "fp8_autocast",
    "fp8_model_init",
    "get_default_recipe",
    "is_fp8_available",
    "quantized_model_init",
]
for _each in (DelayedScaling, Float8BlockScaling, Float8CurrentScaling, Format, MXFP8BlockScaling):
    _each.__module__ = __name__  # as pickles name them


class _TeNorm(_modules._NormModule):
    sequence_parallel: bool | None = None
    _is_megatrons = False

    def __init__(
        self, normalized_shape: Shape | None = None, eps: float = 1e-5, sequence_parallel: bool | None = None,
        params_dtype: torch.dtype | None = None, zero_centered_gamma: bool = False, hidden_size: int | None = None, *,
        device: Device = None, dtype: torch.dtype | None = None, sm_margin: int | dict[str, int] = 0,
    ) -> None:  # fmt: skip
        if (normalized_shape is None) == (hidden_size is None):
            raise TypeError("one of normalized_shape and hidden_size, its older name, must be given, and not both")
        if dtype is not None and params_dtype is not None:
            raise TypeError("dtype and params_dtype, its older name, are both given")
        self._is_being_built = True  # torch's constructor calls reset_parameters, and a meta norm must stay there
        super().__init__(
            hidden_size or normalized_shape, eps, device=gpu_by_default(device), dtype=dtype or params_dtype,
            weight_offset=float(zero_centered_gamma),
        )  # type: ignore[call-arg]  # fmt: skip
        del self._is_being_built
        self.sequence_parallel = sequence_parallel
        self._mark_parameters()

    @property
    def zero_centered_gamma(self) -> bool:
        return self.weight_offset == 1

    def _mark_parameters(self) -> None:
        """Megatron sums the gradients of those that are marked over the ranks."""
        for parameter in self.parameters() if self.sequence_parallel is not None else ():
            vars(parameter)["sequence_parallel"] = self.sequence_parallel
        if self._is_megatrons and not self._centered:  # its optimizer may give those a weight decay of their own
            vars(self.weight)["is_rmsnorm_weight"] = True

    def reset_parameters(self, defer_init: bool | None = None) -> None:
        """A norm on the meta device first gets memory on the GPU. With `defer_init`, nothing is done."""
        if defer_init:
            return
        if not hasattr(self, "_is_being_built"):
            materialise(self)
        super().reset_parameters()
        self._mark_parameters()

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        self._mark_parameters()

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        state_dict.pop(f"{prefix}_extra_state", None)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def forward(self, inp: Tensor) -> Tensor:
        """The input is first cast to autocast's dtype, or outside autocast to the weight's."""
        place = inp.device.type
        dtype = torch.get_autocast_dtype(place) if torch.is_autocast_enabled(place) else self.weight.dtype
        return self._normalize(inp.to(dtype))


@documented(NORMS)
class RMSNorm(_TeNorm, _modules.RMSNorm):  # type: ignore[misc]
    """Transformer Engine's RMSNorm, with its state dict.

        y = inp / sqrt(mean(inp²) + eps) · weight

    `module(inp)` returns y, with inp's shape. It first casts inp to autocast's dtype, or outside autocast to the
    weight's.
    """


@documented(NORMS)
class LayerNorm(_TeNorm, _modules.LayerNorm):  # type: ignore[misc]
    """Transformer Engine's LayerNorm, with its state dict.

        y = (inp - mean(inp)) / sqrt(var(inp) + eps) · weight + bias

    `module(inp)` returns y, with inp's shape. It first casts inp to autocast's dtype, or outside autocast to the
    weight's.
    """
