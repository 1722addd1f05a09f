"""The gated norm."""

from .._arrays.request import ArrayRequest, answered, backward, forward
from .._spec.options import Activation, Rounding
from .._spec.results import (
    Array,
    GatedGradients,
)
from .annotations import AnyArray, Axis, DType


# fmt: off
@answered
def gated_rms_norm(
    x: Array, gate: AnyArray, weight: AnyArray = None, bias: AnyArray = None, *, axis: Axis = -1, eps: float = 1e-6,
    weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: DType = None, activation: Activation = "silu",
    gate_first: bool = False, out: AnyArray = None,
) -> ArrayRequest[Array]:
    """rms_norm(x) · act(gate), or with `gate_first` rms_norm(x · act(gate)). `activation` is "silu" or "sigmoid"."""
    return forward(
        ("y",), {"x": x, "gate": gate, "weight": weight, "bias": bias, "y": out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        activation=activation, gate_first=gate_first,
    )


@answered
def gated_rms_norm_forward(
    x: Array, gate: AnyArray, weight: AnyArray = None, bias: AnyArray = None, *, axis: Axis = -1, eps: float = 1e-6,
    weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: DType = None, activation: Activation = "silu",
    gate_first: bool = False, out: AnyArray = None,
) -> ArrayRequest[tuple[Array, Array]]:
    """`gated_rms_norm`, returning (y, rstd)."""
    return forward(
        ("y", "rstd"), {"x": x, "gate": gate, "weight": weight, "bias": bias, "y": out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        activation=activation, gate_first=gate_first,
    )


@answered
def gated_rms_norm_backward(
    dy: AnyArray, x: Array, gate: AnyArray, rstd: AnyArray, weight: AnyArray = None, bias: AnyArray = None, *,
    axis: Axis = -1, weight_offset: float = 0.0, rounding: Rounding = "once", activation: Activation = "silu",
    gate_first: bool = False, out: AnyArray = None,
    eps: float = 1e-6, out_dtype: DType = None,
) -> ArrayRequest[GatedGradients[Array]]:
    """The gradients of `gated_rms_norm`."""
    return backward(
        GatedGradients, {"x": x, "dy": dy, "gate": gate, "rstd": rstd, "weight": weight, "bias": bias},
        axis=axis, weight_offset=weight_offset, rounding=rounding, activation=activation, gate_first=gate_first,
        out=out,
        eps=eps, out_dtype=out_dtype,
    )
# fmt: on
