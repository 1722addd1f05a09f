"""Stands in for the norms of `fla.modules`. docs/migration.md lists the differences."""

from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from .._help.docstrings import documented
from .._help.libraries import FLA
from .._spec.options import GateActivation, checked_options
from . import mamba
from ._dispatch.norm import norm_settings
from ._dispatch.route import normalize
from ._stand_ins import StandInModule, add_and_norm, dtype_of_total, weight_offset_of, width_of

__all__ = [
    "FusedLayerNormGated",
    "FusedRMSNormGated",
    "L2Norm",
    "LayerNorm",
    "LayerNormGated",
    "RMSNorm",
    "RMSNormGated",
    "l2norm",
]
_Results = Tensor | tuple[Tensor, Tensor]


# fmt: off
def _call(
    module: Any, x: Tensor, gate: Tensor | None, residual: Tensor | None, prenorm: bool, residual_in_fp32: bool,
    **options: object,
) -> _Results:
    total_dtype = dtype_of_total(x, residual, residual_in_fp32)
    y, total = add_and_norm(
        x, module.weight, module.bias, residual, total_dtype, prenorm, {} if gate is None else {"gate": gate},
        eps=module.eps, **options,
    )
    return (y, total) if prenorm else y


def _gate_like(x: Tensor, g: Tensor) -> Tensor:
    """fla goes by the order of a gate's elements, so its heads may be split where x's are joined."""
    if not isinstance(g, (Tensor, torch.fx.Proxy)):
        raise TypeError(f"g is a {type(g).__name__}; it must be a tensor")
    is_reshaped = isinstance(x, Tensor) and g.shape != x.shape and g.numel() == x.numel()
    return g.reshape(x.shape) if is_reshaped else g


@documented(FLA)
class LayerNorm(StandInModule):
    """fla's LayerNorm.

        total = x + residual
        y = layer_norm(total, weight, bias)

    `module(x, residual=None, prenorm=False, residual_in_fp32=False)` returns y, or with prenorm (y, total).
    """

    def __init__(
        self, hidden_size: int, elementwise_affine: bool = True, bias: bool = False, eps: float = 1e-5,
        device: Device = None, dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size, self.elementwise_affine, self.eps = hidden_size, elementwise_affine, eps
        self._add_parameters(hidden_size, device, dtype, has_weight=elementwise_affine, has_bias=bias)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> _Results:
        return _call(self, x, None, residual, prenorm, residual_in_fp32, centered=True)


@documented(FLA)
class RMSNorm(StandInModule):
    """fla's RMSNorm.

        total = x + residual
        y = rms_norm(total, weight, bias)

    `module(x, residual=None, prenorm=False, residual_in_fp32=False)` returns y, or with prenorm (y, total).

    Example:
        >>> import torch
        >>> from cupy_rmsnorm.torch.fla import RMSNorm
        >>> y, total = RMSNorm(2)(torch.tensor([[1.0, 3.0]]), torch.tensor([[0.0, 4.0]]), prenorm=True)
        >>> y.detach(), total.detach()
        (tensor([[0.2000, 1.4000]]), tensor([[1., 7.]]))
    """

    def __init__(
        self, hidden_size: int, elementwise_affine: bool = True, bias: bool = False, eps: float = 1e-5,
        device: Device = None, dtype: torch.dtype | None = None, *, zero_centered_weight: bool = False,
    ) -> None:
        super().__init__()
        self.hidden_size, self.elementwise_affine, self.eps = hidden_size, elementwise_affine, eps
        self.zero_centered_weight = zero_centered_weight
        self._add_parameters(hidden_size, device, dtype, has_weight=elementwise_affine, has_bias=bias)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> _Results:
        return _call(self, x, None, residual, prenorm, residual_in_fp32, weight_offset=weight_offset_of(self))


@documented(FLA)
class FusedLayerNormGated(StandInModule):
    """fla's LayerNorm with a gate after it.

        total = x + residual
        y = layer_norm(total, weight, bias) · act(g)

    `module(x, g, residual=None, prenorm=False, residual_in_fp32=False)` returns y, or with prenorm (y, total).
    """

    def __init__(
        self, hidden_size: int, elementwise_affine: bool = True, bias: bool = False,
        activation: GateActivation = "swish", eps: float = 1e-5, device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checked_options(activation=activation)
        self.hidden_size, self.elementwise_affine, self.eps = hidden_size, elementwise_affine, eps
        self.activation = activation
        self._add_parameters(hidden_size, device, dtype, has_weight=elementwise_affine, has_bias=bias)

    def forward(
        self, x: Tensor, g: Tensor, residual: Tensor | None = None, prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> _Results:
        gate = _gate_like(x, g)
        return _call(self, x, gate, residual, prenorm, residual_in_fp32, activation=self.activation, centered=True)


@documented(FLA)
class FusedRMSNormGated(StandInModule):
    """fla's RMSNorm with a gate after it.

        total = x + residual
        y = rms_norm(total, weight) · act(g)

    `module(x, g, residual=None, prenorm=False, residual_in_fp32=False)` returns y, or with prenorm (y, total).
    """

    def __init__(
        self, hidden_size: int, elementwise_affine: bool = True, eps: float = 1e-5,
        activation: GateActivation = "swish", device: Device = None, dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checked_options(activation=activation)
        self.hidden_size, self.elementwise_affine, self.eps = hidden_size, elementwise_affine, eps
        self.activation = activation
        self._add_parameters(hidden_size, device, dtype, has_weight=elementwise_affine, has_bias=False)

    def forward(
        self, x: Tensor, g: Tensor, residual: Tensor | None = None, prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> _Results:
        return _call(self, x, _gate_like(x, g), residual, prenorm, residual_in_fp32, activation=self.activation)


@documented(FLA)
class LayerNormGated(mamba.LayerNorm):
    """Mamba's gated LayerNorm, as fla has it.

        y = layer_norm(x, weight, bias) · silu(z)

    `module(x, z=None)` returns y, with x's shape.
    """


@documented(FLA)
class RMSNormGated(mamba.RMSNorm):
    """Mamba's gated RMSNorm, as fla has it: by default the gate comes first.

        y = rms_norm(x · silu(z), weight)

    `module(x, z=None)` returns y, with x's shape.
    """

    def __init__(
        self, hidden_size: int, eps: float = 1e-5, group_size: int | None = None, norm_before_gate: bool = False,
        device: Device = None, dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, eps, group_size, norm_before_gate, device, dtype)


@documented(FLA, eps="is added to the sum of squares.")
def l2norm(x: Tensor, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> Tensor:
    """fla's L2 normalisation.

        y = x / sqrt(sum(x²) + eps)

    Returns:
        y, with x's shape.
    """
    return normalize(norm_settings(width_of(x), eps=eps, out_dtype=output_dtype, sums_squares=True), x)[0]


@documented(FLA, eps="is added to the sum of squares.")
class L2Norm(torch.nn.Module):
    """`l2norm` as a module. It has no parameters.

        y = x / sqrt(sum(x²) + eps)

    `module(x)` returns y, with x's shape.
    """

    runs_on_cupy_rmsnorm = True

    def __init__(self, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.eps, self.output_dtype = eps, output_dtype

    def forward(self, x: Tensor) -> Tensor:
        return l2norm(x, self.eps, self.output_dtype)
# fmt: on
