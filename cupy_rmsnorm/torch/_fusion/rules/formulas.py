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
from ..walking import has_shape_of, is_number, is_reshape, operand_pairs, operands_of, source_of, squared_by, unwidened
from .functions import emitted

_DIVISIONS = ("truediv", "div", "true_divide")
_LENGTHS = {"norm": "p", "linalg_norm": "ord", "linalg_vector_norm": "ord"}  # and what each calls the exponent
_AXES_POSITIONS = {"mean": 1, "sum": 1, "var": 1} | dict.fromkeys(_LENGTHS, 2)  # among each reduction's arguments
_Axes = tuple[int, ...]


class _Normalised(NamedTuple):
    """x, or x less its mean along some axes, perhaps widened."""

    x: Node
    centred_along: _Axes | None
    nodes: list[Node]

    def equals(self, other: "_Normalised") -> bool:
        """Whether the two are the same values, whichever nodes compute them."""
        return self.x is other.x and self.centred_along == other.centred_along


class _Reduction(NamedTuple):
    """A reduction along named axes, whose result has those axes with a size of 1."""

    name: str
    source: Node
    axes: _Axes  # from the end
    nodes: list[Node]  # the reduction, and any node that puts its axes back


class _Statistic(NamedTuple):
    of: _Normalised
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


def _rewrites(end: Node, scaled: _Normalised, statistic: _Statistic) -> Iterator[Rewrite]:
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
    if (length := _reduction(node)) and _is_euclidean(length):
        return _Statistic(_values(length.source), length.axes, length.nodes, sums=True)
    return _length_over_root_of_count(node)


def _is_euclidean(length: _Reduction) -> bool:
    is_length = length.name in _LENGTHS and len(length.axes) == 1
    return is_length and argument(length.nodes[0], 1, _LENGTHS[length.name]) in (None, 2)


def _length_over_root_of_count(node: Node) -> _Statistic | None:
    """|x| * count ** -0.5, which is the root of the mean square."""
    dividend, divisor = operands_of(node, *_DIVISIONS)
    readings = [(dividend, 1 / divisor)] if is_number(divisor) and divisor else operand_pairs(node, "mul")
    for length, factor in readings:
        found = _root(length) if is_number(factor) else None
        if found and found.sums and math.isclose(factor, _count(found.of.x, found.axes) ** -0.5, rel_tol=1e-12):  # type: ignore[arg-type]
            return found.through(node)._replace(sums=False, eps=found.eps / _count(found.of.x, found.axes))
    return None


def _with_eps(node: object) -> _Statistic | None:
    for rest, eps in operand_pairs(node, "add"):
        if isinstance(node, Node) and is_number(eps) and eps >= 0 and (found := _mean_square(rest)):
            return found.through(node)._replace(eps=float(eps))
    return _mean_square(node)


def _mean_square(node: object) -> _Statistic | None:
    if not is_tensor(node):
        return None
    reduction, (dividend, divisor) = _reduction(node), operands_of(node, *_DIVISIONS)
    if reduction and reduction.name in ("mean", "sum") and (base := squared_by(reduction.source)):
        nodes = [reduction.source, *reduction.nodes]
        return _Statistic(_values(base), reduction.axes, nodes, sums=reduction.name == "sum")
    if reduction and reduction.name == "var" and _is_biased(reduction.nodes[0]):
        narrow, widening = unwidened(reduction.source)
        return _Statistic(_Normalised(narrow, reduction.axes, widening), reduction.axes, reduction.nodes)
    if is_number(divisor) and (found := _mean_square(dividend)) and found.sums:
        return found.through(node)._replace(sums=False) if divisor == _count(found.of.x, found.axes) else None
    return None


def _is_biased(variance: Node) -> bool:
    return argument(variance, 2, "unbiased") is False or is_number(variance.kwargs.get("correction"), 0)


def _values(node: Node) -> _Normalised:
    narrow, widening = unwidened(node)
    rows, subtracted = operands_of(narrow, "sub")
    if is_tensor(rows) and (mean := _reduction(subtracted)) and mean.name == "mean":
        (x, first_widening), (same, second_widening) = unwidened(rows), unwidened(mean.source)
        if x is same:
            return _Normalised(x, mean.axes, [*first_widening, *second_widening, *mean.nodes, narrow, *widening])
    return _Normalised(narrow, None, widening)


def _reduction(node: object) -> _Reduction | None:
    """x.mean(-1, keepdim=True), x.mean(-1).unsqueeze(-1) or x.mean(-1)[..., None], or the like of another reduction."""
    if not is_tensor(node):
        return None
    puts_axes_back = is_reshape(node) and name_of(node) in ("unsqueeze", "getitem")
    nodes = [source_of(node), node] if puts_axes_back else [node]
    name = name_of(nodes[0])
    if name not in _AXES_POSITIONS or not is_tensor(source := source_of(nodes[0])):
        return None
    shape, given = value(source).shape, argument(nodes[0], _AXES_POSITIONS[name], "dim", nodes[0].kwargs.get("axis"))
    named: Sequence[Any] = given if isinstance(given, (list, tuple)) else [given]
    if not (shape and named and all(isinstance(axis, int) for axis in named)):
        return None
    axes = tuple(sorted(axis % len(shape) - len(shape) for axis in named))
    kept = tuple(1 if axis in axes else shape[axis] for axis in range(-len(shape), 0))
    return _Reduction(name, source, axes, nodes) if value(node).shape == kept else None


def _count(x: Node, axes: _Axes) -> int:
    return math.prod(value(x).shape[axis] for axis in axes)
