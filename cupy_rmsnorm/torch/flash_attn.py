"""Stands in for `flash_attn.ops.layer_norm`, `.rms_norm` and `.triton.layer_norm`.

The adds and the norm are one launch. Dropout, a scale for each row and a second norm each take one more.
docs/migration.md lists the differences.
"""

import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.types import Device

from .._help.docstrings import documented
from .._help.libraries import FLASH_ATTN
from ._stand_ins import StandInModule, add_and_norm, dtype_of_total, weight_offset_of, width_of

__all__ = [
    "DropoutAddLayerNorm",
    "DropoutAddRMSNorm",
    "RMSNorm",
    "dropout_add_layer_norm",
    "dropout_add_layer_norm_parallel_residual",
    "dropout_add_rms_norm",
    "dropout_add_rms_norm_parallel_residual",
    "layer_norm",
    "layer_norm_fn",
    "rms_norm",
    "rms_norm_fn",
]
_Results = Tensor | tuple[Tensor | None, ...]


class _Outcome(NamedTuple):
    """All that a call works out. Each public function returns its own choice of it."""

    y: Tensor
    second_y: Tensor | None
    total: Tensor
    mask: Tensor | None  # of bools; None without dropout
    second_mask: Tensor | None


# fmt: off
def _outcome(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, *, dropout_p: float,
    prenorm: bool, residual_in_fp32: bool, x1: Tensor | None = None, weight1: Tensor | None = None,
    bias1: Tensor | None = None, rowscale: Tensor | None = None, layerscale: Tensor | None = None,
    out: Tensor | None = None, residual_out: Tensor | None = None, out_dtype: torch.dtype | None = None,
    **options: Any,
) -> _Outcome:
    total_dtype = dtype_of_total(x, residual, residual_in_fp32)
    _check(x, residual, x1, rowscale, dropout_p)
    out_dtype = out_dtype or (x if out is None else out).dtype
    if rowscale is not None:
        x = x * rowscale.reshape(x.shape[:-1]).unsqueeze(-1)
    x, mask = _dropped(x, dropout_p)
    second_mask = None
    if x1 is not None:
        x1, second_mask = _dropped(x1, dropout_p)
        if residual is None:
            residual, x1 = x1, None
        elif x1.dtype != x.dtype:  # the kernel writes one gradient for x and x1, so it needs them in one dtype
            residual, x1 = residual + x1, None

    operands = (x, x1, weight, bias, residual, layerscale, weight1, bias1)
    has_gradient = torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in operands)
    # Autograd cannot follow a result that is written in place, and a second norm may read what y would overwrite.
    writes_directly = not has_gradient and weight1 is None
    given = {"x1": x1, "x_scale": layerscale} | ({"y": out, "total": residual_out} if writes_directly else {})
    needs_total = prenorm or residual_out is not None
    y, total = add_and_norm(x, weight, bias, residual, total_dtype, needs_total, given, out_dtype=out_dtype, **options)
    second_y = None
    if weight1 is not None:
        second_y = add_and_norm(total, weight1, bias1, None, total.dtype, False, {}, out_dtype=out_dtype, **options)[0]
    if not writes_directly:
        _fill((("residual_out", residual_out, total), ("out", out, y)))
    return _Outcome(y, second_y, total, mask, second_mask)


def _check(x: Tensor, residual: Tensor | None, x1: Tensor | None, rowscale: Tensor | None, dropout_p: float) -> None:
    """What torch's operations would broadcast, or refuse in other words."""
    width_of(x)
    if not isinstance(dropout_p, numbers.Real) or not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p is {dropout_p!r}; it must be at least 0, and less than 1")
    for name, given in (("x1", x1), ("rowscale", rowscale)):
        if not (given is None or isinstance(given, (Tensor, torch.fx.Proxy))):
            raise TypeError(f"{name} is a {type(given).__name__}; it must be a tensor or None")
    for name, tensor in (("residual", residual), ("x1", x1)):
        if isinstance(tensor, Tensor) and tensor.shape != x.shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be the input's, {tuple(x.shape)}")
    if rowscale is not None and x1 is not None:
        raise ValueError("rowscale and x1 are both given; flash-attn gives the two together no meaning")
    if rowscale is not None and rowscale.numel() * x.shape[-1] != x.numel():
        shapes = f"{tuple(rowscale.shape)}; it must have one value for each row of the input, {tuple(x.shape[:-1])}"
        raise ValueError(f"rowscale has shape {shapes}")


def _dropped(x: Tensor, probability: float) -> tuple[Tensor, Tensor | None]:
    """With the mask of the values that were kept."""
    return torch.native_dropout(x, probability, train=True) if probability > 0 else (x, None)


def _fill(outputs: tuple[tuple[str, Tensor | None, Tensor], ...]) -> None:
    """Each has an argument's name, the tensor that was given for it if any, and its values."""
    for name, target, values in outputs:
        if target is not None and target.shape != values.shape:
            raise ValueError(f"{name} has shape {tuple(target.shape)}; it must be the input's, {tuple(values.shape)}")
    with torch.no_grad():
        for _, target, values in outputs:
            if target is not None:
                target.copy_(values)


# ---- The names of flash_attn.ops.triton.layer_norm.


@documented(FLASH_ATTN)
def layer_norm_fn(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None = None, x1: Tensor | None = None,
    weight1: Tensor | None = None, bias1: Tensor | None = None, eps: float = 1e-6, dropout_p: float = 0.0,
    rowscale: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False,
    zero_centered_weight: bool = False, is_rms_norm: bool = False, return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None, out: Tensor | None = None, residual_out: Tensor | None = None,
) -> _Results:
    """Dropout, a residual add and a LayerNorm.

        total = dropout(x · rowscale) + dropout(x1) + residual
        y = layer_norm(total, weight, bias), and y1 = layer_norm(total, weight1, bias1)

    Returns:
        y, or a tuple: y; y1 if there is a weight1; the total with prenorm; and with return_dropout_mask the
        masks of x and of x1. A mask holds bools, and is None where nothing was dropped.
    """
    found = _outcome(
        x, weight, bias, residual, x1=x1, weight1=weight1, bias1=bias1, eps=eps, dropout_p=dropout_p, rowscale=rowscale,
        prenorm=prenorm, residual_in_fp32=residual_in_fp32, weight_offset=1.0 if zero_centered_weight else 0.0,
        centered=not is_rms_norm, out_dtype=out_dtype, out=out, residual_out=residual_out,
    )
    results: list[Tensor | None] = [found.y] if weight1 is None else [found.y, found.second_y]
    if prenorm:
        results.append(found.total)
    if return_dropout_mask:
        results += [found.mask, found.second_mask]
    return found.y if len(results) == 1 else tuple(results)


@documented(FLASH_ATTN)
def rms_norm_fn(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None = None, x1: Tensor | None = None,
    weight1: Tensor | None = None, bias1: Tensor | None = None, eps: float = 1e-6, dropout_p: float = 0.0,
    rowscale: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False,
    zero_centered_weight: bool = False, return_dropout_mask: bool = False, out_dtype: torch.dtype | None = None,
    out: Tensor | None = None, residual_out: Tensor | None = None,
) -> _Results:
    """Dropout, a residual add and an RMSNorm.

        total = dropout(x · rowscale) + dropout(x1) + residual
        y = rms_norm(total, weight, bias), and y1 = rms_norm(total, weight1, bias1)

    Returns:
        What `layer_norm_fn` does.

    Example:
        >>> import torch
        >>> from cupy_rmsnorm.torch.flash_attn import rms_norm_fn
        >>> x, residual = torch.tensor([[1.0, 3.0]]), torch.tensor([[0.0, 4.0]])
        >>> rms_norm_fn(x, torch.ones(2), None, residual, prenorm=True)
        (tensor([[0.2000, 1.4000]]), tensor([[1., 7.]]))
    """
    return layer_norm_fn(
        x, weight, bias, residual, x1, weight1, bias1, eps, dropout_p, rowscale, prenorm, residual_in_fp32,
        zero_centered_weight, is_rms_norm=True, return_dropout_mask=return_dropout_mask, out_dtype=out_dtype, out=out,
        residual_out=residual_out,
    )


@documented(FLASH_ATTN, dropout_p=FLASH_ATTN["p"])
class RMSNorm(StandInModule):
    """`rms_norm_fn` as a module, with a weight.

        total = dropout(x) + residual
        y = rms_norm(total, weight)

    `module(x, residual=None, prenorm=False, residual_in_fp32=False)` returns y, or with prenorm (y, total).
    """

    def __init__(
        self, hidden_size: int, eps: float = 1e-5, dropout_p: float = 0.0, zero_centered_weight: bool = False,
        device: Device = None, dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(dropout_p, numbers.Real):  # flash_attn.ops.rms_norm has the device in this place
            raise TypeError(f"dropout_p is {dropout_p!r}; it must be a number. Pass device and dtype by keyword")
        if not isinstance(zero_centered_weight, bool | None):  # and mamba_ssm in this one
            found = f"zero_centered_weight is {zero_centered_weight!r}"
            raise TypeError(f"{found}; it must be True or False. Pass device and dtype by keyword")
        self.eps, self.zero_centered_weight = eps, zero_centered_weight
        self.drop: torch.nn.Dropout | None = torch.nn.Dropout(dropout_p) if dropout_p > 0 else None
        self._add_parameters(hidden_size, device, dtype, has_bias=False)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> _Results:
        return rms_norm_fn(
            x, self.weight, self.bias, residual, eps=self.eps, prenorm=prenorm, residual_in_fp32=residual_in_fp32,
            dropout_p=self.drop.p if self.drop is not None and self.training else 0.0,
            zero_centered_weight=weight_offset_of(self) == 1,
        )


# ---- The names of flash_attn.ops.layer_norm and flash_attn.ops.rms_norm.


def _as_bytes(mask: Tensor | None, like: Tensor) -> Tensor:
    """These functions give a mask even where nothing was dropped."""
    return torch.ones_like(like, dtype=torch.uint8) if mask is None else mask.view(torch.uint8)


def _serial(found: _Outcome, prenorm: bool, return_dropout_mask: bool) -> _Results:
    results = [found.y, found.total] if prenorm else [found.y]
    if return_dropout_mask:
        results.append(_as_bytes(found.mask, found.y))
    return found.y if len(results) == 1 else tuple(results)


def _parallel(found: _Outcome, prenorm: bool, return_dropout_mask: bool) -> tuple[Tensor | None, ...]:
    results = [found.y, found.second_y, found.total] if prenorm else [found.y, found.second_y]
    if return_dropout_mask:
        results += [_as_bytes(found.mask, found.y), _as_bytes(found.second_mask, found.y)]
    return tuple(results)


@documented(FLASH_ATTN)
def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float) -> Tensor:
    """LayerNorm over the last axis.

        y = (x - mean(x)) / sqrt(var(x) + epsilon) · weight + bias

    Returns:
        y, with x's shape and dtype.
    """
    return layer_norm_fn(x, weight, bias, eps=epsilon)  # type: ignore[return-value]


@documented(FLASH_ATTN)
def rms_norm(x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    """RMSNorm over the last axis.

        y = x / sqrt(mean(x²) + epsilon) · weight

    Returns:
        y, with x's shape and dtype.
    """
    return rms_norm_fn(x, weight, None, eps=epsilon)  # type: ignore[return-value]


@documented(FLASH_ATTN)
def dropout_add_layer_norm(
    x0: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, dropout_p: float, epsilon: float,
    rowscale: Tensor | None = None, layerscale: Tensor | None = None, prenorm: bool = False,
    residual_in_fp32: bool = False, return_dropout_mask: bool = False,
) -> _Results:
    """Dropout, a residual add and a LayerNorm.

        total = dropout(x0 · rowscale) · layerscale + residual
        y = layer_norm(total, weight, bias)

    Returns:
        y, or a tuple: y; the total with prenorm; and with return_dropout_mask a mask of uint8.
    """
    found = _outcome(
        x0, weight, bias, residual, dropout_p=dropout_p, eps=epsilon, rowscale=rowscale, layerscale=layerscale,
        prenorm=prenorm, residual_in_fp32=residual_in_fp32, centered=True,
    )
    return _serial(found, prenorm, return_dropout_mask)


@documented(FLASH_ATTN)
def dropout_add_rms_norm(
    x0: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, dropout_p: float, epsilon: float,
    rowscale: Tensor | None = None, layerscale: Tensor | None = None, prenorm: bool = False,
    residual_in_fp32: bool = False, return_dropout_mask: bool = False,
) -> _Results:
    """Dropout, a residual add and an RMSNorm.

        total = dropout(x0 · rowscale) · layerscale + residual
        y = rms_norm(total, weight, bias)

    Returns:
        What `dropout_add_layer_norm` does.
    """
    found = _outcome(
        x0, weight, bias, residual, dropout_p=dropout_p, eps=epsilon, rowscale=rowscale, layerscale=layerscale,
        prenorm=prenorm, residual_in_fp32=residual_in_fp32,
    )
    return _serial(found, prenorm, return_dropout_mask)


@documented(FLASH_ATTN)
def dropout_add_layer_norm_parallel_residual(
    x0: Tensor, x1: Tensor | None, residual: Tensor | None, weight0: Tensor | None, bias0: Tensor | None,
    weight1: Tensor | None, bias1: Tensor | None, dropout_p: float, epsilon: float, prenorm: bool = False,
    residual_in_fp32: bool = False, return_dropout_mask: bool = False,
) -> tuple[Tensor | None, ...]:
    """The add and the LayerNorms of a block whose attention and MLP run side by side.

        total = dropout(x0) + dropout(x1) + residual
        y = layer_norm(total, weight0, bias0), and y1 = layer_norm(total, weight1, bias1)

    Returns:
        A tuple: y; y1, or None without a weight1; the total with prenorm; and with return_dropout_mask the
        masks of x0 and of x1, of uint8.
    """
    found = _outcome(
        x0, weight0, bias0, residual, x1=x1, weight1=weight1, bias1=bias1, dropout_p=dropout_p, eps=epsilon,
        prenorm=prenorm, residual_in_fp32=residual_in_fp32, centered=True,
    )
    return _parallel(found, prenorm, return_dropout_mask)


@documented(FLASH_ATTN)
def dropout_add_rms_norm_parallel_residual(
    x0: Tensor, x1: Tensor | None, residual: Tensor | None, weight0: Tensor | None, bias0: Tensor | None,
    weight1: Tensor | None, bias1: Tensor | None, dropout_p: float, epsilon: float, prenorm: bool = False,
    residual_in_fp32: bool = False, return_dropout_mask: bool = False,
) -> tuple[Tensor | None, ...]:
    """The add and the RMSNorms of a block whose attention and MLP run side by side.

        total = dropout(x0) + dropout(x1) + residual
        y = rms_norm(total, weight0, bias0), and y1 = rms_norm(total, weight1, bias1)

    Returns:
        What `dropout_add_layer_norm_parallel_residual` does.
    """
    found = _outcome(
        x0, weight0, bias0, residual, x1=x1, weight1=weight1, bias1=bias1, dropout_p=dropout_p, eps=epsilon,
        prenorm=prenorm, residual_in_fp32=residual_in_fp32,
    )
    return _parallel(found, prenorm, return_dropout_mask)


class _DropoutAddNorm(StandInModule):
    _has_bias: bool

    def __init__(
        self, hidden_size: int, prenorm: bool = False, p: float = 0.0, eps: float = 1e-5,
        residual_in_fp32: bool = False, device: Device = None, dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.prenorm, self.p, self.eps, self.residual_in_fp32 = prenorm, p, eps, residual_in_fp32
        self._add_parameters(hidden_size, device, dtype, has_bias=self._has_bias)


@documented(FLASH_ATTN)
class DropoutAddLayerNorm(_DropoutAddNorm):
    """`dropout_add_layer_norm` as a module, with a weight and a bias.

        total = dropout(x0) + residual
        y = layer_norm(total, weight, bias)

    `module(x0, residual=None)` returns y, or with prenorm (y, total).
    """

    _has_bias = True

    def forward(self, x0: Tensor, residual: Tensor | None = None) -> _Results:
        return dropout_add_layer_norm(
            x0, residual, self.weight, self.bias, self.p if self.training else 0.0, self.eps, prenorm=self.prenorm,
            residual_in_fp32=self.residual_in_fp32,
        )


@documented(FLASH_ATTN)
class DropoutAddRMSNorm(_DropoutAddNorm):
    """`dropout_add_rms_norm` as a module, with a weight.

        total = dropout(x0) + residual
        y = rms_norm(total, weight)

    `module(x0, residual=None)` returns y, or with prenorm (y, total).
    """

    _has_bias = False

    def forward(self, x0: Tensor, residual: Tensor | None = None) -> _Results:
        return dropout_add_rms_norm(
            x0, residual, self.weight, None, self.p if self.training else 0.0, self.eps, prenorm=self.prenorm,
            residual_in_fp32=self.residual_in_fp32,
        )
# fmt: on
