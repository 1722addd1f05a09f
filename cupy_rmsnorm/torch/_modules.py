"""The modules. Pickles name them by their public path, cupy_rmsnorm.torch."""

from typing import TYPE_CHECKING, Any, Optional, overload

import torch
from torch import Tensor
from torch.types import Device

from .._help.docstrings import documented
from .._help.tensors import MODULES
from .._spec.options import PostActivation, Rounding
from . import _stored
from ._dispatch.norm import HAS_RESIDUAL, NormSettings, added_norm, norm_settings, plain_norm
from ._dispatch.route import normalize
from ._functions import Shape


def _keep_in_forward(parent: torch.nn.Module, name: str, child: object) -> None:
    """In inference, torch's encoder layer reads its norms' weights and runs a plain LayerNorm in their place."""
    if isinstance(parent, torch.nn.TransformerEncoderLayer) and getattr(child, "runs_on_cupy_rmsnorm", False):
        parent.activation_relu_or_gelu = 0  # its one use is to allow that


torch.nn.modules.module.register_module_module_registration_hook(_keep_in_forward)


def _norm_of(module: "_NormModule", adds: bool = False) -> NormSettings:
    """Reads the attributes on every call, since users assign to them.

    A module has no `post_activation` or `residual_dtype`, so that argument is None.
    """
    common = (
        module.normalized_shape, module.eps, module.weight_offset, module.rounding, module.out_dtype,
        module.memory_efficient, module._centered, module.axis,
    )  # fmt: skip
    return added_norm(*common, None, HAS_RESIDUAL) if adds else plain_norm(*common, None)


def _is_traced_default(module: torch.nn.Module, residual: object) -> bool:
    """fx gives the module that it starts from a proxy for every argument. Its trace then refuses a residual."""
    if not (isinstance(residual, torch.fx.Proxy) and getattr(residual.tracer, "root", None) is module):
        return False
    _refuse_residual(residual)
    return True


def _refuse_residual(residual: object) -> None:
    """Pickled traces name this, and loading one traces it again."""
    if isinstance(residual, torch.fx.Proxy):
        residual.tracer.create_proxy("call_function", _refuse_residual, (residual,), {})
    elif residual is not None:
        raise TypeError("residual is given, but the module was traced without one")


class _NormModule(torch.nn.Module):
    """What the two norms add to torch's. Torch's constructor calls `reset_parameters` before any option is set."""

    runs_on_cupy_rmsnorm = True
    _centered = False
    weight_offset = 0.0
    rounding = "once"
    out_dtype = None
    memory_efficient = False
    axis = None
    if TYPE_CHECKING:  # TorchScript would read these
        normalized_shape: Any
        eps: Any
        weight: Any
        bias: Any

    def _configure(self, **options: object) -> None:
        vars(self).update(options, _centered=self._centered)  # TorchScript sees only the instance
        _norm_of(self)
        self.reset_parameters()

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(_stored.norm_module(state))  # type: ignore[no-untyped-call]

    def reset_parameters(self) -> None:
        if self.weight is not None:
            torch.nn.init.constant_(self.weight, 1 - self.weight_offset)
        if getattr(self, "bias", None) is not None:
            torch.nn.init.zeros_(self.bias)

    def _normalize(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """TorchScript needs one type for the result, so to it a module takes no residual."""
        if torch.jit.is_scripting():
            assert residual is None, "a scripted module takes no residual"
            dims, axis = len(self.normalized_shape), self.axis
            last = [at - dims for at in range(dims)]
            moved = last if axis is None else [axis + at for at in range(dims)]
            y: Tensor = torch.ops.cupy_rmsnorm.norm(
                x if axis is None else x.movedim(moved, last), self.weight, self.bias, None, None, None, dims, self.eps,
                float(self.weight_offset), self.rounding, self.out_dtype, self.memory_efficient, self._centered,
            )[0]  # fmt: skip
            y = y if axis is None else y.movedim(last, moved)
        elif residual is None or _is_traced_default(self, residual):
            y = normalize(_norm_of(self), x, self.weight, self.bias)[0]
        else:
            found = normalize(_norm_of(self, adds=True), x, self.weight, self.bias, residual=residual)
            y = found[0], found[1]  # type: ignore[assignment]
        return y

    def extra_repr(self) -> str:
        names = ("weight_offset", "rounding", "out_dtype", "memory_efficient", "axis")
        changed = [
            f"{name}={getattr(self, name)!r}" for name in names if getattr(self, name) != getattr(_NormModule, name)
        ]
        if self.bias is not None and not self._centered:
            changed.insert(0, "bias=True")
        return ", ".join([super().extra_repr(), *changed])


# fmt: off
@documented(MODULES)
class RMSNorm(_NormModule, torch.nn.RMSNorm):
    """`torch.nn.RMSNorm`, with the same state dict and more options. A fresh weight is 1 - weight_offset.

        y = input / sqrt(mean(input²) + eps) · (weight + weight_offset) + bias

    `module(x)` returns y, with x's shape. `module(x, residual)` returns (y, total), and normalises total = x +
    residual.

    Example:
        >>> import torch, cupy_rmsnorm.torch as ours
        >>> ours.RMSNorm(2)(torch.tensor([[1.0, 7.0]])).detach()
        tensor([[0.2000, 1.4000]])
    """

    __module__ = "cupy_rmsnorm.torch"

    def __init__(
        self, normalized_shape: Shape, eps: float | None = None, elementwise_affine: bool = True, device: Device = None,
        dtype: torch.dtype | None = None, *, bias: bool = False, weight_offset: float = 0.0,
        rounding: Rounding = "once", out_dtype: torch.dtype | None = None, memory_efficient: bool = False,
        axis: int | None = None,
    ) -> None:
        torch.nn.RMSNorm.__init__(self, normalized_shape, eps, elementwise_affine, device, dtype)  # type: ignore[arg-type]
        has_bias = bias and elementwise_affine
        self.register_parameter("bias", torch.nn.Parameter(torch.empty_like(self.weight)) if has_bias else None)
        self._configure(
            weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype, memory_efficient=memory_efficient,
            axis=axis,
        )

    if TYPE_CHECKING:
        @overload  # type: ignore[override]
        def forward(self, x: Tensor, residual: None = None) -> Tensor: ...
        @overload
        def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]: ...
        def forward(self, x: Tensor, residual: Tensor | None = None) -> Any: ...
    else:
        # Torch 2.7's symbolic_trace cannot print `Tensor | None`.
        def forward(self, x: Tensor, residual: Optional[Tensor] = None) -> Tensor:  # noqa: UP045
            """With a residual it returns (y, total), where total = x + residual is what it normalises."""
            return self._normalize(x, residual)


@documented(MODULES)
class LayerNorm(_NormModule, torch.nn.LayerNorm):
    """`torch.nn.LayerNorm`, with the same state dict and more options.

        y = (input - mean(input)) / sqrt(var(input) + eps) · (weight + weight_offset) + bias

    `module(x)` returns y, with x's shape. `module(x, residual)` returns (y, total), and normalises total = x +
    residual.
    """

    __module__ = "cupy_rmsnorm.torch"
    _centered = True

    def __init__(
        self, normalized_shape: Shape, eps: float = 1e-5, elementwise_affine: bool = True, bias: bool = True,
        device: Device = None, dtype: torch.dtype | None = None, *, weight_offset: float = 0.0,
        rounding: Rounding = "once", out_dtype: torch.dtype | None = None, memory_efficient: bool = False,
        axis: int | None = None,
    ) -> None:
        torch.nn.LayerNorm.__init__(self, normalized_shape, eps, elementwise_affine, bias, device, dtype)  # type: ignore[arg-type]
        self._configure(
            weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype, memory_efficient=memory_efficient,
            axis=axis,
        )

    if TYPE_CHECKING:
        @overload  # type: ignore[override]
        def forward(self, input: Tensor, residual: None = None) -> Tensor: ...
        @overload
        def forward(self, input: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]: ...
        def forward(self, input: Tensor, residual: Tensor | None = None) -> Any: ...
    else:
        def forward(self, input: Tensor, residual: Optional[Tensor] = None) -> Tensor:  # noqa: UP045
            """With a residual it returns (y, total), where total = input + residual is what it normalises."""
            return self._normalize(input, residual)


@documented(MODULES)
class GroupNorm(torch.nn.GroupNorm):
    """`torch.nn.GroupNorm`, with the same state dict, and an activation after it if asked for.

        y = (input - mean) / sqrt(var + eps) · weight + bias
        where mean and var are over one sample's group of channels, at all their positions

    `module(input)` returns y, with the input's shape. Under TorchScript it runs torch's own GroupNorm.
    """

    __module__ = "cupy_rmsnorm.torch"
    runs_on_cupy_rmsnorm = True

    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True, device: Device = None,
        dtype: torch.dtype | None = None, *, bias: bool = True, post_activation: PostActivation | None = None,
    ) -> None:
        super().__init__(num_groups, num_channels, eps, affine, device, dtype)
        self.post_activation = post_activation
        if not bias:
            self.register_parameter("bias", None)
        _group_norm_of(self)

    def reset_parameters(self) -> None:
        for parameter, value in ((self.weight, 1), (self.bias, 0)):
            if parameter is not None:
                torch.nn.init.constant_(parameter, value)

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            y = torch.nn.functional.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)
            activation = self.post_activation
            if activation is not None:
                y = torch.relu(y) if activation == "relu" else torch.nn.functional.silu(y)
        else:
            y = normalize(_group_norm_of(self), input, self.weight, self.bias)[0]
        return y

    def extra_repr(self) -> str:
        own = [f"post_activation={self.post_activation!r}"] if self.post_activation else []
        return ", ".join([super().extra_repr(), *own])


def _group_norm_of(module: GroupNorm) -> NormSettings:
    return norm_settings(
        module.num_channels, axis=1, groups=module.num_groups, eps=module.eps, centered=True,
        post_activation=module.post_activation,
    )
# fmt: on
