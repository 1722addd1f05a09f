"""The gated norm."""

from .._arrays.request import ArrayRequest, answered, backward, forward
from .._help.arrays import ARRAYS, BACKWARD
from .._help.docstrings import documented
from .._spec.options import GateActivation, Rounding, one_of
from .._spec.results import (
    Array,
    GatedGradients,
)
from .annotations import AnyArray, Axis, DType


# fmt: off
@documented(ARRAYS)
@answered
def gated_rms_norm(
    x: Array, gate: AnyArray, weight: AnyArray = None, bias: AnyArray = None, *, axis: Axis = -1, eps: float = 1e-6,
    weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: DType = None,
    activation: GateActivation = "silu", gate_first: bool = False, out: AnyArray = None, centered: bool = False,
) -> ArrayRequest[Array]:
    """RMSNorm with a gate, as in Mamba.

        y = rms_norm(x, weight, bias) · act(gate)
        y = rms_norm(x · act(gate), weight, bias)      with gate_first

    Returns:
        y, with x's shape.

    Example:
        >>> import cupy as cp, cupy_rmsnorm
        >>> x = cp.asarray([[1.0, 7.0]])
        >>> cupy_rmsnorm.gated_rms_norm(x, cp.zeros((1, 2)), activation="sigmoid").round(3).tolist()
        [[0.1, 0.7]]
    """
    return forward(
        ("y",), {"x": x, "gate": gate, "weight": weight, "bias": bias, "y": out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        activation=activation, gate_first=gate_first, centered=centered,
    )


@documented(ARRAYS)
@answered
def gated_rms_norm_forward(
    x: Array, gate: AnyArray, weight: AnyArray = None, bias: AnyArray = None, *, axis: Axis = -1, eps: float = 1e-6,
    weight_offset: float = 0.0, rounding: Rounding = "once", out_dtype: DType = None,
    activation: GateActivation = "silu", gate_first: bool = False, out: AnyArray = None, centered: bool = False,
) -> ArrayRequest[tuple[Array, ...]]:
    """`gated_rms_norm`, which also returns what `gated_rms_norm_backward` needs.

        y = rms_norm(x, weight, bias) · act(gate)
        y = rms_norm(x · act(gate), weight, bias)      with gate_first

    Returns:
        (y, rstd), or with `centered` (y, mean, rstd). rstd is 1 / sqrt(mean square + eps), in float32, or in
        float64 for a float64 x. It has x's shape without the reduced axes, and so has the mean.
    """
    return forward(
        ("y", "mean", "rstd") if one_of("centered", centered, (False, True)) else ("y", "rstd"),
        {"x": x, "gate": gate, "weight": weight, "bias": bias, "y": out},
        axis=axis, eps=eps, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        activation=activation, gate_first=gate_first, centered=centered,
    )


@documented(ARRAYS | BACKWARD)
@answered
def gated_rms_norm_backward(
    dy: AnyArray, x: Array, gate: AnyArray, rstd: AnyArray, weight: AnyArray = None, bias: AnyArray = None, *,
    axis: Axis = -1, weight_offset: float = 0.0, rounding: Rounding = "once", activation: GateActivation = "silu",
    gate_first: bool = False, out: AnyArray = None,
    eps: float = 1e-6, out_dtype: DType = None, centered: bool = False, mean: AnyArray = None,
) -> ArrayRequest[GatedGradients[Array]]:
    """The gradients of `gated_rms_norm`. Pass it the arrays and the options that `gated_rms_norm_forward` had.

        y = rms_norm(x, weight, bias) · act(gate)
        y = rms_norm(x · act(gate), weight, bias)      with gate_first

    Returns:
        GatedGradients(dx, dgate, dweight, dbias). Each gradient has its operand's shape. It is None for an
        operand that was not given.
    """
    return backward(
        GatedGradients, {"x": x, "dy": dy, "gate": gate, "mean": mean, "rstd": rstd, "weight": weight, "bias": bias},
        axis=axis, weight_offset=weight_offset, rounding=rounding, activation=activation, gate_first=gate_first,
        out=out, eps=eps, out_dtype=out_dtype, centered=centered,
    )
# fmt: on
