"""The table of operands. Checks, allocation, kernel arguments, fakes and sharding all follow it."""

import enum
from collections.abc import Sequence
from typing import NamedTuple


class Role(enum.Enum):
    ELEMENTS = "x's shape"
    PARAMETER = "along the reduced axes, and perhaps along others"
    STATISTIC = "one value a row"
    SCALE = "FP8 scales"


class Operand(NamedTuple):
    role: Role
    gradient_of: str | None = None  # whose shape, dtype and stride order it takes, if not x's


OPERANDS = {
    "x": Operand(Role.ELEMENTS),
    "residual": Operand(Role.ELEMENTS),
    "gate": Operand(Role.ELEMENTS),
    "weight": Operand(Role.PARAMETER),
    "bias": Operand(Role.PARAMETER),
    "scale": Operand(Role.SCALE),
    "y": Operand(Role.ELEMENTS),
    "total": Operand(Role.ELEMENTS),
    "rstd": Operand(Role.STATISTIC),
    "mean": Operand(Role.STATISTIC),
    "scale_out": Operand(Role.SCALE),
    "dy": Operand(Role.ELEMENTS),
    "dtotal": Operand(Role.ELEMENTS),
    "dx": Operand(Role.ELEMENTS),
    "dresidual": Operand(Role.ELEMENTS),
    "dgate": Operand(Role.ELEMENTS, "gate"),
    "dweight": Operand(Role.PARAMETER, "weight"),
    "dbias": Operand(Role.PARAMETER, "bias"),
}
# What kernels hand to each other.
SCRATCH = ("span_sums", "row_sums", "partials", "gradient")
FORWARD_RESULTS = ("y", "total", "rstd", "mean", "scale_out")
BACKWARD_RESULTS = ("dx", "dresidual", "dgate", "dweight", "dbias")


class Spec(NamedTuple):
    """An array without its address."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: str


def dense(shape: Sequence[int], dtype: str, order: Sequence[int] | None = None) -> Spec:
    """An array with no gaps, whose axes lie in memory in `order`, outermost first (default: C order)."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step = step * (shape[axis] or 1)
    return Spec(tuple(shape), tuple(strides), dtype)


def dense_like(spec: Spec, dtype: str) -> Spec:
    """A dense array keeps its stride order; any other becomes C-contiguous."""

    def matches(candidate: Spec) -> bool:
        return all(n == 1 or a == b for n, a, b in zip(spec.shape, spec.strides, candidate.strides, strict=True))

    c_order = dense(spec.shape, dtype)
    if matches(c_order):
        return c_order
    permuted = dense(spec.shape, dtype, sorted(range(len(spec.shape)), key=lambda axis: -spec.strides[axis]))
    return permuted if matches(permuted) else c_order
