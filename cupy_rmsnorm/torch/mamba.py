"""Stands in for `mamba_ssm.ops.triton.layernorm_gated`. docs/migration.md lists the differences."""

import torch
from torch import Tensor
from torch.types import Device

from .._help.docstrings import documented
from .._help.libraries import LIBRARIES
from ._dispatch.norm import norm_settings
from ._dispatch.route import normalize
from ._stand_ins import StandInModule, width_of

__all__ = ["LayerNorm", "RMSNorm", "layernorm_fn", "rmsnorm_fn"]


# fmt: off
@documented(LIBRARIES)
def layernorm_fn(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, z: Tensor | None = None, eps: float = 1e-6,
    group_size: int | None = None, norm_before_gate: bool = True, is_rms_norm: bool = False,
) -> Tensor:
    """Mamba's gated LayerNorm.

        y = layer_norm(x, weight, bias) · silu(z)
        y = layer_norm(x · silu(z), weight, bias)      without norm_before_gate

    Returns:
        y, with x's shape and dtype.
    """
    width = width_of(x)
    operands = {"x": x, "weight": weight, "bias": bias, "gate": z}
    is_grouped = group_size is not None and group_size != width
    if group_size is not None and is_grouped:
        operands = {name: _in_groups(name, each, width, group_size) for name, each in operands.items()}
    size = width if group_size is None else group_size
    if z is None:
        norm = norm_settings(size, eps=eps, centered=not is_rms_norm)
    else:
        norm = norm_settings(
            size, eps=eps, centered=not is_rms_norm, activation="silu", gate_first=not norm_before_gate
        )
    y = normalize(norm, **operands)[0]  # type: ignore[arg-type]
    return y.flatten(-2) if is_grouped else y


@documented(LIBRARIES)
def rmsnorm_fn(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, z: Tensor | None = None, eps: float = 1e-6,
    group_size: int | None = None, norm_before_gate: bool = True,
) -> Tensor:
    """Mamba's gated RMSNorm.

        y = rms_norm(x, weight, bias) · silu(z)
        y = rms_norm(x · silu(z), weight, bias)      without norm_before_gate

    Returns:
        y, with x's shape and dtype.

    Example:
        >>> import torch
        >>> from cupy_rmsnorm.torch.mamba import rmsnorm_fn
        >>> rmsnorm_fn(torch.tensor([[1.0, 7.0, 2.0, 2.0]]), torch.ones(4), None, group_size=2)
        tensor([[0.2000, 1.4000, 1.0000, 1.0000]])
    """
    return layernorm_fn(x, weight, bias, z, eps, group_size, norm_before_gate, is_rms_norm=True)


def _in_groups(name: str, tensor: Tensor | None, width: int, size: int) -> Tensor | None:
    if size < 1 or width % size:
        raise ValueError(f"group_size is {size}; it must divide the input's width, {width}")
    if not isinstance(tensor, Tensor):  # `normalize` refuses anything but None
        return tensor
    if tensor.shape[-1:] != (width,):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; its last size must be the input's, {width}")
    return tensor.unflatten(-1, (width // size, size))  # type: ignore[no-any-return]


class _GatedNorm(StandInModule):
    _has_bias: bool

    def __init__(
        self, hidden_size: int, eps: float = 1e-5, group_size: int | None = None, norm_before_gate: bool = True,
        device: Device = None, dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.group_size, self.norm_before_gate = eps, group_size, norm_before_gate
        self._add_parameters(hidden_size, device, dtype, has_bias=self._has_bias)


@documented(LIBRARIES)
class LayerNorm(_GatedNorm):
    """`layernorm_fn` as a module, with a weight and a bias.

        y = layer_norm(x, weight, bias) · silu(z)

    `module(x, z=None)` returns y, with x's shape.
    """

    _has_bias = True

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        return layernorm_fn(x, self.weight, self.bias, z, self.eps, self.group_size, self.norm_before_gate)


@documented(LIBRARIES)
class RMSNorm(_GatedNorm):
    """`rmsnorm_fn` as a module, with a weight.

        y = rms_norm(x, weight) · silu(z)

    `module(x, z=None)` returns y, with x's shape.
    """

    _has_bias = False

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        return rmsnorm_fn(x, self.weight, self.bias, z, self.eps, self.group_size, self.norm_before_gate)
# fmt: on
