"""Norms that are written out. Every node is matched exactly, so what only resembles a norm stays as it is.

Each function here reads one level of `rows * rsqrt(mean(rows ** 2) + eps)`, and returns None if it is anything else.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from ...._spec.options import Options
from ..operations import argument, name_of
from ..rewrite import Rewrite, Rows
from ..site import NormCall
from ..values import is_fixed, is_tensor, place_of, value
from ..walking import has_shape_of, is_number, operand_pairs, operands_of, source_of, squared_by, unwidened
from .functions import emitted

_DIVISIONS = ("truediv", "div", "true_divide")
_LENGTHS = {"norm": "p", "linalg_norm": "ord", "linalg_vector_norm": "ord"}  # and what each calls the exponent
_Axes = tuple[int, ...]


class _Values(NamedTuple):
    """x, or x less its mean along some axes, perhaps widened."""

    x: Node
    centred_along: _Axes | None
    nodes: list[Node]

    def equals(self, other: "_Values") -> bool:
        """Whether the two are the same values, whichever nodes compute them."""
        return self.x is other.x and self.centred_along == other.centred_along


class _Statistic(NamedTuple):
    of: _Values
    axes: _Axes
    nodes: list[Node]
    sums: bool = False  # the squares, in place of taking their mean
    eps: float = 0.0

    def through(self, node: Node) -> "_Statistic":
        return self._replace(nodes=[*self.nodes, node])


def norm_written_out(end: Node) -> Iterator[Rewrite]:
    """x * rsqrt(mean(x ** 2) + eps)           ->   norm(x)
    (x - mean(x)) / sqrt(var(x) + eps)      ->   norm(x, centered=True)
    x * rsqrt(sum(x ** 2) + eps), x / |x|   ->   norm(x, sums_squares=True)
    """
    dividend, divisor = operands_of(end, *_DIVISIONS)
    readings = [(dividend, _root(divisor)), *((a, _inverse_root(b)) for a, b in operand_pairs(end, "mul"))]
    for scaled, statistic in readings:
        if statistic and is_tensor(scaled) and has_shape_of(scaled, end):
            yield from _rewrites(end, _values(scaled), statistic)


def _rewrites(end: Node, scaled: _Values, statistic: _Statistic) -> Iterator[Rewrite]:
    x, axes, is_centered = scaled.x, statistic.axes, scaled.centred_along is not None
    if not statistic.of.equals(scaled):
        return
    if is_centered and (scaled.centred_along != axes or statistic.sums):  # no LayerNorm is written so
        return
    old = [*scaled.nodes, *statistic.of.nodes, *statistic.nodes, end]
    is_read_elsewhere = any(user not in old for node in statistic.nodes for user in node.users)
    if is_read_elsewhere or not has_shape_of(x, end) or not all(is_fixed(end, axis) for axis in axes):
        return
    options = Options(axis=axes, eps=statistic.eps, centered=is_centered, sums_squares=statistic.sums)
    call = NormCall(options, {"x": x}, value(x).shape, place_of(end)).giving(end)
    rows = Rows(x, axes, math.sqrt(statistic.eps / (_count(x, axes) if statistic.sums else 1)))
    what = "an L2 norm written out" if statistic.sums else "a norm written out"
    yield Rewrite(what, call.place, old, [end], functools.partial(emitted, call), rows=rows).noted(what)


def _inverse_root(node: object) -> _Statistic | None:
    if not is_tensor(node):
        return None
    (base, exponent), (one, divisor) = operands_of(node, "pow"), operands_of(node, *_DIVISIONS)
    found = None
    if name_of(node) == "rsqrt" or is_number(exponent, -0.5):
        found = _with_eps(base or source_of(node))
    elif name_of(node) == "reciprocal" or is_number(one, 1):
        found = _root(divisor or source_of(node))
    return found and found.through(node)


def _root(node: object) -> _Statistic | None:
    if not is_tensor(node):
        return None
    (base, exponent), name = operands_of(node, "pow"), name_of(node)
    if name == "sqrt" or is_number(exponent, 0.5):
        found = _with_eps(base or source_of(node))
        return found and found.through(node)
    if name in _LENGTHS and argument(node, 1, _LENGTHS[name]) in (None, 2) and len(axes := _axes(node, 2)) == 1:
        return _Statistic(_values(source_of(node)), axes, [node], sums=True)
    return None


def _with_eps(node: object) -> _Statistic | None:
    for rest, eps in operand_pairs(node, "add"):
        if isinstance(node, Node) and is_number(eps) and eps >= 0 and (found := _mean_square(rest)):
            return found.through(node)._replace(eps=float(eps))
    return _mean_square(node)


def _mean_square(node: object) -> _Statistic | None:
    if not is_tensor(node):
        return None
    name, (dividend, divisor) = name_of(node), operands_of(node, *_DIVISIONS)
    if name in ("mean", "sum") and (axes := _axes(node)) and (base := squared_by(source_of(node))):
        return _Statistic(_values(base), axes, [source_of(node), node], sums=name == "sum")
    if name == "var" and (axes := _axes(node)) and _is_biased(node):
        narrow, widening = unwidened(source_of(node))
        return _Statistic(_Values(narrow, axes, widening), axes, [node])
    if is_number(divisor) and (found := _mean_square(dividend)) and found.sums:
        return found.through(node)._replace(sums=False) if divisor == _count(found.of.x, found.axes) else None
    return None


def _is_biased(variance: Node) -> bool:
    return argument(variance, 2, "unbiased") is False or is_number(variance.kwargs.get("correction"), 0)


def _values(node: Node) -> _Values:
    narrow, widening = unwidened(node)
    rows, mean = operands_of(narrow, "sub")
    if is_tensor(rows) and is_tensor(mean) and name_of(mean) == "mean" and (axes := _axes(mean)):
        (x, first_widening), (same, second_widening) = unwidened(rows), unwidened(source_of(mean))
        if x is same:
            return _Values(x, axes, [*first_widening, *second_widening, mean, narrow, *widening])
    return _Values(narrow, None, widening)


def _axes(reduction: Node, position: int = 1) -> _Axes:
    """From the end. Nothing unless it names them and keeps them."""
    rank, given = len(value(reduction).shape), argument(reduction, position, "dim", reduction.kwargs.get("axis"))
    axes: Sequence[Any] = given if isinstance(given, (list, tuple)) else [given]
    is_kept = is_tensor(source := source_of(reduction)) and len(value(source).shape) == rank > 0
    if not is_kept or not all(isinstance(axis, int) for axis in axes):
        return ()
    return tuple(sorted(axis % rank - rank for axis in axes))


def _count(x: Node, axes: _Axes) -> int:
    return math.prod(value(x).shape[axis] for axis in axes)
