"""The public array functions. Each only describes its problem."""

import contextvars
from collections.abc import Callable
from typing import Any, NamedTuple

from . import _arrays
from ._options import checked_options

Array = Any  # CuPy, NumPy or DLPack
Axis = int | tuple[int, ...] | None

# cupy_rmsnorm.reference runs these same functions with its own engine.
engine: contextvars.ContextVar[Callable[..., dict[str, Any]]] = contextvars.ContextVar("engine", default=_arrays.run)


class Gradients(NamedTuple):
    """An absent parameter's gradient is None."""

    dx: Array
    dweight: Array | None
    dbias: Array | None


class AddGradients(NamedTuple):
    """dx and dresidual hold the same values, and are one array when their dtypes agree."""

    dx: Array
    dresidual: Array
    dweight: Array | None
    dbias: Array | None


class GatedGradients(NamedTuple):
    dx: Array
    dgate: Array
    dweight: Array | None
    dbias: Array | None


class Quantized(NamedTuple):
    """data * scale restores y. total is None without a residual."""

    data: Array
    scale: Array
    total: Array | None


def _forward(results: tuple[str, ...], arrays: dict[str, Array], **options: Any) -> Any:
    for name in ("residual", "gate"):
        _require(name, arrays.get(name, ...))
    found = engine.get()(checked_options(**options), arrays, results)
    return found["y"] if len(results) == 1 else tuple(found[name] for name in results)


def _backward(kind: Any, arrays: dict[str, Array], x_label: str = "x", **options: Any) -> Any:
    for name in ("rstd", "mean", "gate") if arrays.get("dtotal") is not None else ("dy", "rstd", "mean", "gate"):
        _require(name, arrays.get(name, ...))
    results = tuple(name for name in kind._fields if arrays.get(name[1:], ...) is not None)
    found = engine.get()(checked_options(**options), arrays, results, {"x": x_label})
    found.setdefault("dresidual", found["dx"])
    return kind(*map(found.get, kind._fields))


def _require(name: str, array: Array) -> None:
    if array is None:
        raise TypeError(f"{name} is None; it must be an array")


# fmt: off
def rms_norm(
    x: Array, weight: Array | None = None, bias: Array | None = None, *, axis: Axis = -1, eps: float = 1e-6,
    weight_offset: float = 0.0, rounding: str = "once", out_dtype: Any = None, out: Array | None = None,
) -> Array:
    """y = x / sqrt(mean(x², axis) + eps) · (weight + weight_offset) + bias.

    Args:
        x: float16, bfloat16, float32 or float64, with any strides.
        weight, bias: along the reduced axes, or of a higher rank that broadcasts against x; any float dtype.
        axis: the axes reduced, as in NumPy.
        rounding: "once" rounds only y. "before_weight" also rounds the normalised x, as Llama's code does.
        out_dtype: y's dtype; x's by default.
        out: where to write y. It may be x itself.

    Returns:
        `out` if given, else x's kind of array.
    """
    return _forward(
        ("y",), {"x": x, "weight": weight, "bias": bias, "y": out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
    )


def rms_norm_forward(
    x: Array, weight: Array | None = None, bias: Array | None = None, *, axis: Axis = -1, eps: float = 1e-6,
    weight_offset: float = 0.0, rounding: str = "once", out_dtype: Any = None, out: Array | None = None,
) -> tuple[Array, Array]:
    """`rms_norm`, returning (y, rstd). rstd has x's shape without the reduced axes, and is what backward needs."""
    y, rstd = _forward(
        ("y", "rstd"), {"x": x, "weight": weight, "bias": bias, "y": out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
    )
    return y, rstd


def rms_norm_backward(
    dy: Array, x: Array, rstd: Array, weight: Array | None = None, bias: Array | None = None, *, axis: Axis = -1,
    weight_offset: float = 0.0, rounding: str = "once",
) -> Gradients:
    """The gradients of `rms_norm`, each with its argument's shape and dtype."""
    gradients: Gradients = _backward(
        Gradients, {"x": x, "dy": dy, "rstd": rstd, "weight": weight, "bias": bias},
        axis=axis, weight_offset=weight_offset, rounding=rounding,
    )
    return gradients


def add_rms_norm(
    x: Array, residual: Array, weight: Array | None = None, bias: Array | None = None, *, axis: Axis = -1,
    eps: float = 1e-6, weight_offset: float = 0.0, rounding: str = "once", out_dtype: Any = None,
    residual_dtype: Any = None, out: Array | None = None, residual_out: Array | None = None,
) -> tuple[Array, Array]:
    """(y, total), where total = x + residual and y = rms_norm(total), in one pass.

    total is rounded to `residual_dtype` (default: the residual's) before it is normalised, and y has x's dtype by
    default. `out=x, residual_out=residual` works in place.
    """
    y, total = _forward(
        ("y", "total"), {"x": x, "residual": residual, "weight": weight, "bias": bias, "y": out, "total": residual_out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        residual_dtype=residual_dtype,
    )
    return y, total


def add_rms_norm_forward(
    x: Array, residual: Array, weight: Array | None = None, bias: Array | None = None, *, axis: Axis = -1,
    eps: float = 1e-6, weight_offset: float = 0.0, rounding: str = "once", out_dtype: Any = None,
    residual_dtype: Any = None, out: Array | None = None, residual_out: Array | None = None,
) -> tuple[Array, Array, Array]:
    """`add_rms_norm`, returning (y, total, rstd)."""
    y, total, rstd = _forward(
        ("y", "total", "rstd"),
        {"x": x, "residual": residual, "weight": weight, "bias": bias, "y": out, "total": residual_out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        residual_dtype=residual_dtype,
    )
    return y, total, rstd


def add_rms_norm_backward(
    dy: Array | None, dtotal: Array | None, total: Array, rstd: Array, weight: Array | None = None,
    bias: Array | None = None, *, axis: Axis = -1, weight_offset: float = 0.0, rounding: str = "once",
    dx_dtype: Any = None,
) -> AddGradients:
    """The gradients of `add_rms_norm`. Pass None as dy or dtotal for an output that went unused.

    dresidual has total's dtype, and dx has `dx_dtype` (default: dy's, or total's without a dy).
    """
    gradients: AddGradients = _backward(
        AddGradients, {"x": total, "dy": dy, "dtotal": dtotal, "rstd": rstd, "weight": weight, "bias": bias}, "total",
        axis=axis, weight_offset=weight_offset, rounding=rounding, dx_dtype=dx_dtype,
    )
    return gradients


def gated_rms_norm(
    x: Array, gate: Array, weight: Array | None = None, bias: Array | None = None, *, axis: Axis = -1,
    eps: float = 1e-6, weight_offset: float = 0.0, rounding: str = "once", out_dtype: Any = None,
    activation: str = "silu", gate_first: bool = False, out: Array | None = None,
) -> Array:
    """rms_norm(x) · act(gate), or with `gate_first` rms_norm(x · act(gate)). `activation` is "silu" or "sigmoid"."""
    return _forward(
        ("y",), {"x": x, "gate": gate, "weight": weight, "bias": bias, "y": out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        activation=activation, gate_first=gate_first,
    )


def gated_rms_norm_forward(
    x: Array, gate: Array, weight: Array | None = None, bias: Array | None = None, *, axis: Axis = -1,
    eps: float = 1e-6, weight_offset: float = 0.0, rounding: str = "once", out_dtype: Any = None,
    activation: str = "silu", gate_first: bool = False, out: Array | None = None,
) -> tuple[Array, Array]:
    """`gated_rms_norm`, returning (y, rstd)."""
    y, rstd = _forward(
        ("y", "rstd"), {"x": x, "gate": gate, "weight": weight, "bias": bias, "y": out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        activation=activation, gate_first=gate_first,
    )
    return y, rstd


def gated_rms_norm_backward(
    dy: Array, x: Array, gate: Array, rstd: Array, weight: Array | None = None, bias: Array | None = None, *,
    axis: Axis = -1, weight_offset: float = 0.0, rounding: str = "once", activation: str = "silu",
    gate_first: bool = False,
) -> GatedGradients:
    """The gradients of `gated_rms_norm`."""
    gradients: GatedGradients = _backward(
        GatedGradients, {"x": x, "dy": dy, "gate": gate, "rstd": rstd, "weight": weight, "bias": bias},
        axis=axis, weight_offset=weight_offset, rounding=rounding, activation=activation, gate_first=gate_first,
    )
    return gradients


def rms_norm_fp8(
    x: Array, weight: Array | None = None, bias: Array | None = None, *, residual: Array | None = None,
    scale: Array | None = None, block_size: int | None = None, fp8: str = "e4m3", axis: Axis = -1, eps: float = 1e-6,
    weight_offset: float = 0.0, rounding: str = "once", out_dtype: Any = None, residual_dtype: Any = None,
    out: Array | None = None, scale_out: Array | None = None, residual_out: Array | None = None,
) -> Quantized:
    """`rms_norm` (or `add_rms_norm`, given a residual), quantised to "e4m3" or "e5m2". It has no gradient.

    y is rounded to `out_dtype` first, and saturates. `scale` is a one-element float32 array. Without it a scale is
    computed for each row, or for each block of `block_size` (64 or 128) columns. Only torch has FP8 tensors; other
    kinds hold the bytes as uint8.
    """
    results = ("y", *["scale_out"] * (scale is None), *["total"] * (residual is not None))
    options = checked_options(
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        residual_dtype=residual_dtype, fp8=fp8, block_size=block_size,
    )
    arrays = {"x": x, "residual": residual, "weight": weight, "bias": bias, "scale": scale}
    found = engine.get()(options, arrays | {"y": out, "scale_out": scale_out, "total": residual_out}, results)
    return Quantized(found["y"], found.get("scale_out", scale), found.get("total"))


def layer_norm(
    x: Array, weight: Array | None = None, bias: Array | None = None, *, axis: Axis = -1, eps: float = 1e-6,
    weight_offset: float = 0.0, rounding: str = "once", out_dtype: Any = None, out: Array | None = None,
) -> Array:
    """`rms_norm` of x minus its mean. The variance is taken about the mean, so a large mean does not cancel it."""
    return _forward(
        ("y",), {"x": x, "weight": weight, "bias": bias, "y": out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype, centered=True,
    )


def layer_norm_forward(
    x: Array, weight: Array | None = None, bias: Array | None = None, *, axis: Axis = -1, eps: float = 1e-6,
    weight_offset: float = 0.0, rounding: str = "once", out_dtype: Any = None, out: Array | None = None,
) -> tuple[Array, Array, Array]:
    """`layer_norm`, returning (y, mean, rstd)."""
    y, mean, rstd = _forward(
        ("y", "mean", "rstd"), {"x": x, "weight": weight, "bias": bias, "y": out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype, centered=True,
    )
    return y, mean, rstd


def layer_norm_backward(
    dy: Array, x: Array, mean: Array, rstd: Array, weight: Array | None = None, bias: Array | None = None, *,
    axis: Axis = -1, weight_offset: float = 0.0, rounding: str = "once",
) -> Gradients:
    """The gradients of `layer_norm`."""
    gradients: Gradients = _backward(
        Gradients, {"x": x, "dy": dy, "mean": mean, "rstd": rstd, "weight": weight, "bias": bias},
        axis=axis, weight_offset=weight_offset, rounding=rounding, centered=True,
    )
    return gradients
# fmt: on
