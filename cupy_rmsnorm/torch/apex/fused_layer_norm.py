"""apex.normalization's names, arguments, rounding and state dicts, on our kernels."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..._help.docstrings import documented
from ..._help.tensors import APEX
from ..._spec.options import integers
from .._dispatch.norm import norm_settings
from .._dispatch.route import normalize
from .._functions import Shape

__all__ = [
    "FusedLayerNorm",
    "FusedLayerNormAffineFunction",
    "FusedLayerNormAffineMixedDtypesFunction",
    "FusedLayerNormFunction",
    "FusedRMSNorm",
    "FusedRMSNormAffineFunction",
    "FusedRMSNormAffineMixedDtypesFunction",
    "FusedRMSNormFunction",
    "MixedFusedLayerNorm",
    "MixedFusedRMSNorm",
    "fused_layer_norm",
    "fused_layer_norm_affine",
    "fused_rms_norm",
    "fused_rms_norm_affine",
    "manual_rms_norm",
    "mixed_dtype_fused_layer_norm_affine",
    "mixed_dtype_fused_rms_norm_affine",
]


def _norm(
    tensors: tuple[Any, ...], shape: Shape, eps: float, memory_efficient: bool, *, centered: bool, mixed: bool = False
) -> Tensor:
    x, weight, *bias = tensors
    out_dtype = weight.dtype if mixed else None
    # apex rounds xhat to the output's dtype, which changes nothing if that is the wider one.
    rounding = "once" if mixed and weight.itemsize > x.itemsize else "before_weight"
    norm = norm_settings(
        shape, eps=eps, rounding=rounding, out_dtype=out_dtype, memory_efficient=memory_efficient, centered=centered
    )
    return normalize(norm, x, weight, *bias)[0].contiguous()


def _autocast(*tensors: Any) -> tuple[Any, ...]:
    """apex casts its arguments down under CUDA's autocast, and not under the CPU's."""
    if not (isinstance(tensors[0], Tensor) and tensors[0].is_cuda and torch.is_autocast_enabled("cuda")):
        return tensors
    dtype = torch.get_autocast_dtype("cuda")
    return tuple(t.to(dtype) if t is not None and t.is_floating_point() and t.itemsize < 8 else t for t in tensors)


@documented(APEX)
def fused_rms_norm(input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False) -> Tensor:
    """apex's function of this name. Under CUDA's autocast it first casts its tensors down.

        y = input / sqrt(mean(input²) + eps)

    Returns:
        y, with the input's shape and the input's dtype.
    """
    return _norm(_autocast(input, None), normalized_shape, eps, memory_efficient, centered=False)


@documented(APEX)
def fused_rms_norm_affine(
    input: Tensor, weight: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    """apex's function of this name. Under CUDA's autocast it first casts its tensors down.

        y = input / sqrt(mean(input²) + eps) · weight

    Returns:
        y, with the input's shape and the input's dtype.
    """
    return _norm(_autocast(input, weight), normalized_shape, eps, memory_efficient, centered=False)


@documented(APEX)
def mixed_dtype_fused_rms_norm_affine(
    input: Tensor, weight: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    """apex's function of this name. Under CUDA's autocast it first casts its tensors down.

        y = input / sqrt(mean(input²) + eps) · weight

    Returns:
        y, with the input's shape and the weight's dtype.
    """
    return _norm(_autocast(input, weight), normalized_shape, eps, memory_efficient, centered=False, mixed=True)


@documented(APEX)
def fused_layer_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    """apex's function of this name. Under CUDA's autocast it first casts its tensors down.

        y = (input - mean(input)) / sqrt(var(input) + eps)

    Returns:
        y, with the input's shape and the input's dtype.
    """
    return _norm(_autocast(input, None), normalized_shape, eps, memory_efficient, centered=True)


@documented(APEX)
def fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """apex's function of this name. Under CUDA's autocast it first casts its tensors down.

        y = (input - mean(input)) / sqrt(var(input) + eps) · weight + bias

    Returns:
        y, with the input's shape and the input's dtype.
    """
    return _norm(_autocast(input, weight, bias), normalized_shape, eps, memory_efficient, centered=True)


@documented(APEX)
def mixed_dtype_fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """apex's function of this name. Under CUDA's autocast it first casts its tensors down.

        y = (input - mean(input)) / sqrt(var(input) + eps) · weight + bias

    Returns:
        y, with the input's shape and the weight's dtype.
    """
    return _norm(_autocast(input, weight, bias), normalized_shape, eps, memory_efficient, centered=True, mixed=True)


@documented(APEX, weight="has the shape normalized_shape, or is None.")
def manual_rms_norm(input: Tensor, normalized_shape: Shape, weight: Tensor | None, eps: float) -> Tensor:
    """apex's function of this name.

        y = input / sqrt(mean(input²) + eps) · weight

    Returns:
        y, with the input's shape. It has a 16-bit weight's dtype, and is otherwise float32 or wider.
    """
    wide = torch.promote_types(input.dtype, torch.float32)
    is_narrow = weight is not None and weight.itemsize == 2
    out_dtype = wide
    if weight is not None:
        out_dtype = weight.dtype if is_narrow else torch.promote_types(wide, weight.dtype)
    norm = norm_settings(
        normalized_shape, eps=eps, rounding="before_weight" if is_narrow else "once", out_dtype=out_dtype
    )
    return normalize(norm, input, weight)[0]


class _Function:
    """Stands for one of apex's autograd functions. As there, `apply` ignores autocast.

    `apply` takes what the function of the same name takes, by position. For example,
    `FusedRMSNormAffineFunction.apply(input, weight, normalized_shape, eps)` is `fused_rms_norm_affine`.
    """

    def __init__(self, tensor_count: int, *, centered: bool, mixed: bool = False) -> None:
        self._count, self._centered, self._mixed = tensor_count, centered, mixed

    @property
    def forward(self) -> Callable[..., Tensor]:
        """With apex's signature, in which Megatron looks for `memory_efficient`."""

        def with_bias(
            ctx: object,
            input: Tensor,
            weight: Tensor,
            bias: Tensor,
            normalized_shape: Shape,
            eps: float,
            memory_efficient: bool = False,
        ) -> Tensor:
            return self.apply(input, weight, bias, normalized_shape, eps, memory_efficient)

        def with_weight(
            ctx: object,
            input: Tensor,
            weight: Tensor,
            normalized_shape: Shape,
            eps: float,
            memory_efficient: bool = False,
        ) -> Tensor:
            return self.apply(input, weight, normalized_shape, eps, memory_efficient)

        def bare(
            ctx: object, input: Tensor, normalized_shape: Shape, eps: float, memory_efficient: bool = False
        ) -> Tensor:
            return self.apply(input, normalized_shape, eps, memory_efficient)

        forwards: dict[int, Callable[..., Tensor]] = {1: bare, 2: with_weight, 3: with_bias}
        return forwards[self._count]

    def apply(self, *arguments: Any) -> Tensor:
        """Takes the tensors, then normalized_shape, eps and optionally memory_efficient."""
        tensors, rest = arguments[: self._count], arguments[self._count :]
        if len(rest) not in (2, 3):
            raise TypeError(f"apply takes {self._count} tensors, normalized_shape, eps and optionally memory_efficient")
        shape, eps, memory_efficient = (*rest, False)[:3]
        return _norm((*tensors, None)[:3], shape, eps, memory_efficient, centered=self._centered, mixed=self._mixed)


FusedRMSNormFunction = _Function(1, centered=False)
FusedRMSNormAffineFunction = _Function(2, centered=False)
FusedRMSNormAffineMixedDtypesFunction = _Function(2, centered=False, mixed=True)
FusedLayerNormFunction = _Function(1, centered=True)
FusedLayerNormAffineFunction = _Function(3, centered=True)
FusedLayerNormAffineMixedDtypesFunction = _Function(3, centered=True, mixed=True)


class _Fused(torch.nn.Module):
    runs_on_cupy_rmsnorm = True
    _centered = _mixed = False
    __constants__ = ("_centered", "_mixed")  # so that TorchScript compiles only the branches that they choose
    if TYPE_CHECKING:  # TorchScript would read these
        weight: Any
        bias: Any

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__()
        self.normalized_shape = torch.Size(integers("normalized_shape", normalized_shape))
        self.eps, self.elementwise_affine, self.memory_efficient = eps, elementwise_affine, memory_efficient
        for name in ("weight", "bias") if self._centered else ("weight",):
            parameter = torch.nn.Parameter(torch.empty(self.normalized_shape)) if elementwise_affine else None
            self.register_parameter(name, parameter)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for name, parameter in self.named_parameters(recurse=False):
            torch.nn.init.constant_(parameter, float(name == "weight"))

    def forward(self, input: Tensor) -> Tensor:
        bias = self.bias if self._centered else None
        if torch.jit.is_scripting():
            rounding, out_dtype = "before_weight", input.dtype
            if self._mixed:
                out_dtype = self.weight.dtype
                rounding = "once" if self.weight.element_size() > input.element_size() else rounding
            y: Tensor = torch.ops.cupy_rmsnorm.norm(
                input, self.weight, bias, None, None, None, len(self.normalized_shape), self.eps, 0.0, rounding,
                out_dtype, self.memory_efficient, self._centered,
            )[0].contiguous()  # fmt: skip
        else:
            tensors, shape = _autocast(input, self.weight, bias), self.normalized_shape
            y = _norm(tensors, shape, self.eps, self.memory_efficient, centered=self._centered, mixed=self._mixed)
        return y

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"


class _Mixed(_Fused):
    _mixed = True

    def __init__(
        self, normalized_shape: Shape, eps: float = 1e-5, *, memory_efficient: bool = False, **kwargs: object
    ) -> None:
        if "elementwise_affine" in kwargs:
            warnings.warn(f"{type(self).__name__} always has a weight, and ignores elementwise_affine", stacklevel=2)
            if not kwargs["elementwise_affine"]:
                raise RuntimeError(
                    f"elementwise_affine is False, but {type(self).__name__} takes its dtype from a weight"
                )
        super().__init__(normalized_shape, eps, True, memory_efficient)


@documented(APEX)
class FusedRMSNorm(_Fused):
    """apex's module of this name, with its state dict.

        y = input / sqrt(mean(input²) + eps) · weight

    `module(input)` returns y, with the input's shape and the input's dtype.
    """


@documented(APEX)
class MixedFusedRMSNorm(_Mixed, FusedRMSNorm):
    """apex's module of this name, with its state dict.

        y = input / sqrt(mean(input²) + eps) · weight

    `module(input)` returns y, with the input's shape and the weight's dtype.
    """


@documented(APEX)
class FusedLayerNorm(_Fused):
    """apex's module of this name, with its state dict.

        y = (input - mean(input)) / sqrt(var(input) + eps) · weight + bias

    `module(input)` returns y, with the input's shape and the input's dtype.
    """

    _centered = True


@documented(APEX)
class MixedFusedLayerNorm(_Mixed, FusedLayerNorm):
    """apex's module of this name, with its state dict.

        y = (input - mean(input)) / sqrt(var(input) + eps) · weight + bias

    `module(input)` returns y, with the input's shape and the weight's dtype.
    """
