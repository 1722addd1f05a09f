"""An array without its address, and the strides of the arrays that we allocate."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Spec(NamedTuple):
    """Sizes and strides are ints, torch's symbolic integers, or the planner's."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]  # in elements
    dtype: str


def dense(shape: Sequence[Any], dtype: str, order: Sequence[int] | None = None) -> Spec:
    """An array with no gaps, whose axes lie in memory in `order`, outermost first (default: C order)."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step = step * _at_least_one(shape[axis])
    return Spec(tuple(shape), tuple(strides), dtype)


def dense_like(spec: Spec, dtype: str) -> Spec:
    """A dense array keeps its stride order; any other becomes C-contiguous."""
    c_order = dense(spec.shape, dtype)
    if same_steps(spec, c_order):
        return c_order
    # From the inside out, the next axis is one whose stride is all that those within it span.
    order: list[int] = []
    rest, step = list(reversed(range(len(spec.shape)))), 1
    while fitting := [axis for axis in rest if _surely_equal(spec.strides[axis], step)]:
        axis = next((axis for axis in fitting if is_one(spec.shape[axis])), fitting[0])
        rest.remove(axis)
        order.insert(0, axis)
        step = step * _at_least_one(spec.shape[axis])
    permuted = dense(spec.shape, dtype, [*reversed(rest), *order])
    return permuted if same_steps(spec, permuted) else c_order


def same_steps(a: Spec, b: Spec) -> bool:
    """Whether two arrays of one shape have the same strides, where strides matter."""
    return all(is_one(n) or _surely_equal(p, q) for n, p, q in zip(a.shape, a.strides, b.strides, strict=True))


def is_one(size: Any) -> bool:
    """A size that is symbolic is not: torch and the planner both keep sizes of 0 and 1 as ints."""
    return isinstance(size, int) and size == 1


def _surely_equal(a: Any, b: Any) -> bool:
    """A size that depends on data, as the count of rows that a mask keeps, cannot be compared while it is traced."""
    try:
        return bool(a == b)
    except RuntimeError:
        return False


def _at_least_one(size: Any) -> Any:
    return 1 if isinstance(size, int) and size == 0 else size
