"""The three calls that nearly every model makes, written out for contiguous tensors.

Such tensors are a matrix whatever their shape, so a new shape needs only its row count. Between a model's other
operators, where the processor's caches are cold, that takes a third of the time of the general call.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ..._plan.family import as_matrix
from ..._plan.layout import ALIGNMENT
from ..._runtime.call import MOST_GEOMETRIES, PreparedCall
from ..._runtime.plans import Plans
from ..._spec.problem import Problem
from .internals import Empty
from .prepared import Run

# A view of freed storage has its offset for an address, and no GPU's memory lies this low. Nor has an empty tensor one.
LOW_ADDRESS = 1 << 38
_ODD_BITS = ALIGNMENT - 1

_Blank = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # a result's shape, strides and dtype
_Sized = tuple[Any, ...]  # see `learn`
_Known = dict[Hashable, _Sized]  # by shape
_Learn = Callable[[Hashable, Tensor], _Sized]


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

    def learn(key: Hashable, x: Tensor) -> _Sized:
        """The launcher, the shape and strides of a result like x, and those of rstd if it is a result."""
        rows, shape, strides = x.numel() // cols, tuple(x.shape), x.stride()
        found: _Sized = launcher((rows,), rows), shape, strides
        if has_rstd:
            found += shape[:-dims], tuple([step // cols for step in strides[:-dims]])
        if len(known) >= MOST_GEOMETRIES:
            known.clear()
        known[key] = found
        return found

    blanks = [(spec.shape, spec.strides, getattr(torch, spec.dtype)) for _, spec in problem.fresh]
    return write_out(known, learn, empty, stream, general, dims, *blanks)


def _inference(
    known: _Known, learn: _Learn, empty: Empty, stream: Callable[[], int], general: Run, dims: int, y_blank: _Blank
) -> Run:
    dtype = y_blank[2]

    def run(x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
        x_at, weight_at = x.data_ptr(), weight.data_ptr()
        if (x_at | weight_at) & _ODD_BITS or x_at < LOW_ADDRESS or weight_at < LOW_ADDRESS or not x.is_contiguous():
            return general(x, weight)
        launch, shape, strides = known.get(key := x.shape) or learn(key, x)
        y = empty(shape, strides, dtype)
        launch((x_at, weight_at, y.data_ptr()), stream())
        return (y,)

    return run


def _training(
    known: _Known,
    learn: _Learn,
    empty: Empty,
    stream: Callable[[], int],
    general: Run,
    dims: int,
    y_blank: _Blank,
    rstd_blank: _Blank,
) -> Run:
    dtype, wide = y_blank[2], rstd_blank[2]

    def run(x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
        x_at, weight_at = x.data_ptr(), weight.data_ptr()
        if (x_at | weight_at) & _ODD_BITS or x_at < LOW_ADDRESS or weight_at < LOW_ADDRESS or not x.is_contiguous():
            return general(x, weight)
        launch, shape, strides, row_shape, row_strides = known.get(key := x.shape) or learn(key, x)
        y, rstd = empty(shape, strides, dtype), empty(row_shape, row_strides, wide)
        launch((x_at, weight_at, y.data_ptr(), rstd.data_ptr()), stream())
        return y, rstd

    return run


def _gradients(
    known: _Known,
    learn: _Learn,
    empty: Empty,
    stream: Callable[[], int],
    general: Run,
    dims: int,
    dx_blank: _Blank,
    dweight_blank: _Blank,
) -> Run:
    dtype = dx_blank[2]

    def run(dy: Tensor, x: Tensor, rstd: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
        given = dy_at, x_at, _, weight_at = dy.data_ptr(), x.data_ptr(), rstd.data_ptr(), weight.data_ptr()
        is_dense = dy.is_contiguous() and x.is_contiguous() and rstd.is_contiguous()
        if (dy_at | x_at | weight_at) & _ODD_BITS or min(given) < LOW_ADDRESS or not is_dense:
            return general(dy, x, rstd, weight)
        if (found := known.get(key := (x.shape, dy.shape, rstd.shape))) is None:
            if key[1] != key[0] or key[2] != key[0][:-dims]:
                return general(dy, x, rstd, weight)
            found = learn(key, x)
        launch, shape, strides = found
        dx, dweight = empty(shape, strides, dtype), empty(*dweight_blank)
        launch((*given, dx.data_ptr(), dweight.data_ptr()), stream())
        return dx, dweight

    return run


_USUAL: dict[tuple[str, ...], Callable[..., Run]] = {
    ("x", "weight", "y"): _inference,
    ("x", "weight", "y", "rstd"): _training,
    ("dy", "x", "rstd", "weight", "dx", "dweight"): _gradients,
}
