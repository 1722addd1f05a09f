"""The three calls that nearly every model makes, written out for contiguous tensors.

Such tensors are a matrix whatever their shape, so a new shape needs only its row count. Between a model's other
operators, where the processor's caches are cold, that takes a third of the time of the general call.
"""

import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._plan.family import as_matrix
from ..._plan.layout import ALIGNMENT
from ..._runtime.call import MOST_GEOMETRIES, PreparedCall, ResultLayout
from ..._runtime.plans import Launcher, Plans
from ..._spec.problem import Problem
from .internals import Empty
from .prepared import Run

# A view of freed storage has its offset for an address, and no GPU's memory lies this low. Nor has an empty tensor one.
LOW_ADDRESS = 1 << 38
_ODD_BITS = ALIGNMENT - 1


class _SizedMatrix(NamedTuple):
    """What a call needs for one shape of x."""

    launch: Launcher
    shape: tuple[int, ...]  # of x, and so of y or dx
    strides: tuple[int, ...]
    rstd_shape: tuple[int, ...]
    rstd_strides: tuple[int, ...]


_Known = dict[Hashable, _SizedMatrix]  # by shape
_Learn = Callable[[Hashable, Tensor], _SizedMatrix]


def dense_call(problem: Problem, call: PreparedCall, empty: Empty, stream: Callable[[], int], general: Run) -> Run:
    """`general` serves whatever this does not. A guard must hold the weight's geometry and x's normalised sizes."""
    rank, dims = len(problem["x"].shape), len(problem.axes)
    write_out = _USUAL.get(tuple(name for name, _ in problem.operands))
    is_reordered = any(
        problem.options.order_of(name, rank) not in (None, tuple(range(rank))) for name in problem.results
    )
    if (
        not write_out
        or call.writes_given
        or is_reordered
        or problem.options.groups
        or problem.axes != tuple(range(rank - dims, rank))
    ):
        return general
    cols = math.prod(problem["weight"].shape)
    known: _Known = {}
    launcher = Plans(as_matrix(problem), 1, call.device, call.workspace).launcher
    has_rstd = "rstd" in problem.results

    def learn(key: Hashable, x: Tensor) -> _SizedMatrix:
        rows, shape, strides = x.numel() // cols, tuple(x.shape), x.stride()
        rstd_strides = tuple([step // cols for step in strides[:-dims]]) if has_rstd else ()
        found = _SizedMatrix(launcher((rows,), rows), shape, strides, shape[:-dims], rstd_strides)
        if len(known) >= MOST_GEOMETRIES:
            known.clear()
        known[key] = found
        return found

    layouts = [ResultLayout(spec.shape, spec.strides, getattr(torch, spec.dtype)) for _, spec in problem.fresh]
    return write_out(known, learn, empty, stream, general, dims, *layouts)


def _inference(
    known: _Known,
    learn: _Learn,
    empty: Empty,
    stream: Callable[[], int],
    general: Run,
    dims: int,
    y_layout: ResultLayout,
) -> Run:
    dtype = y_layout.dtype

    def run(x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
        x_at, weight_at = x.data_ptr(), weight.data_ptr()
        if (x_at | weight_at) & _ODD_BITS or x_at < LOW_ADDRESS or weight_at < LOW_ADDRESS or not x.is_contiguous():
            return general(x, weight)
        sized = known.get(key := x.shape) or learn(key, x)
        y = empty(sized.shape, sized.strides, dtype)
        sized.launch((x_at, weight_at, y.data_ptr()), stream())
        return (y,)

    return run


def _training(
    known: _Known,
    learn: _Learn,
    empty: Empty,
    stream: Callable[[], int],
    general: Run,
    dims: int,
    y_layout: ResultLayout,
    rstd_layout: ResultLayout,
) -> Run:
    dtype, wide = y_layout.dtype, rstd_layout.dtype

    def run(x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
        x_at, weight_at = x.data_ptr(), weight.data_ptr()
        if (x_at | weight_at) & _ODD_BITS or x_at < LOW_ADDRESS or weight_at < LOW_ADDRESS or not x.is_contiguous():
            return general(x, weight)
        sized = known.get(key := x.shape) or learn(key, x)
        y, rstd = empty(sized.shape, sized.strides, dtype), empty(sized.rstd_shape, sized.rstd_strides, wide)
        sized.launch((x_at, weight_at, y.data_ptr(), rstd.data_ptr()), stream())
        return y, rstd

    return run


def _gradients(
    known: _Known,
    learn: _Learn,
    empty: Empty,
    stream: Callable[[], int],
    general: Run,
    dims: int,
    dx_layout: ResultLayout,
    dweight_layout: ResultLayout,
) -> Run:
    dtype = dx_layout.dtype

    def run(dy: Tensor, x: Tensor, rstd: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
        given = dy_at, x_at, _, weight_at = dy.data_ptr(), x.data_ptr(), rstd.data_ptr(), weight.data_ptr()
        is_dense = dy.is_contiguous() and x.is_contiguous() and rstd.is_contiguous()
        if (dy_at | x_at | weight_at) & _ODD_BITS or min(given) < LOW_ADDRESS or not is_dense:
            return general(dy, x, rstd, weight)
        if (sized := known.get(key := (x.shape, dy.shape, rstd.shape))) is None:
            if dy.shape != x.shape or rstd.shape != x.shape[:-dims]:
                return general(dy, x, rstd, weight)
            sized = learn(key, x)
        dx, dweight = empty(sized.shape, sized.strides, dtype), empty(*dweight_layout)
        sized.launch((*given, dx.data_ptr(), dweight.data_ptr()), stream())
        return dx, dweight

    return run


_USUAL: dict[tuple[str, ...], Callable[..., Run]] = {
    ("x", "weight", "y"): _inference,
    ("x", "weight", "y", "rstd"): _training,
    ("dy", "x", "rstd", "weight", "dx", "dweight"): _gradients,
}
