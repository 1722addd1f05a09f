"""A site is a norm in a graph, with all that has been folded into it so far."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node, Proxy

from ..._spec.dtypes import dtype_name
from ..._spec.options import Options
from . import calls
from .log import Finding, Place
from .operations import name_of
from .rewrite import RewriteRefused
from .values import is_fixed, value
from .walking import is_reshape, is_view, source_of, unwidened

_CALL = "cupy_rmsnorm_call"
_tracer_of = functools.lru_cache(maxsize=1)(torch.fx.proxy.GraphAppendingTracer)  # proxies that meet must share one


def proxy(node: Node) -> Any:
    """It behaves as the tensor would, and what is done with it goes into the graph."""
    return Proxy(node, _tracer_of(node.graph))


def through_views(x: Node, nodes: Sequence[Node]) -> Node:
    """Adds nodes that apply the views among `nodes` to x, and returns the last."""
    for node in filter(is_view, nodes):
        target = "reshape" if node.target == "view" else node.target  # x may be a slice, where y was dense
        x = node.graph.create_node(node.op, target, (x, *node.args[1:]), node.kwargs)
    return x


@dataclasses.dataclass(frozen=True)
class NormCall:
    """A norm's arguments. The methods that change it return a new one."""

    options: Options
    tensors: dict[str, Node]
    shape: tuple[int, ...]  # x's
    place: Place
    folded: tuple[str, ...] = ()  # what it has taken in, in the report's words
    adds: bool = False  # the shift is the residual stream
    forks: bool = False  # x is returned too, so that backward adds the gradient that goes round the norm
    readers: int = 1  # y is returned once for each, so that backward adds their gradients in float32

    def with_tensors(self, **tensors: Node) -> "NormCall":
        return dataclasses.replace(self, tensors=self.tensors | tensors)

    def with_options(self, **options: Any) -> "NormCall":
        return dataclasses.replace(self, options=self.options._replace(**options))

    def writing(self, dtype: torch.dtype) -> "NormCall":
        return self.with_options(out_dtype=dtype_name(dtype))

    def giving(self, result: Node) -> "NormCall":
        """With y in that node's dtype and layout."""
        return self.writing(value(result).dtype).with_options(y_order=value(result).order)

    @property
    def settings(self) -> tuple[str, int, int]:
        """The first arguments of `calls.fused_norm`."""
        axis = (self.options.axis or ())[-1]
        return self.options.text, axis, self.shape[axis]

    @property
    def is_plain(self) -> bool:
        """Whether it is a norm along rows that has taken nothing in."""
        return not (self.folded or self.options.skips_norm or self.options.groups)

    def finding(self, *more: str) -> Finding:
        return Finding(self.place, f"with {', '.join((*self.folded, *more))}", is_fused=True)

    def emit(self, folded: str | None = None) -> Any:
        """Adds the call to the graph, and returns a proxy of its results. `folded` says what it newly takes in."""
        graph = self.tensors["x"].graph
        if self.adds or self.forks or self.readers > 1:
            arguments = self.options.text, self.adds, self.forks, self.readers
            node = graph.call_function(calls.norm_beside_residual, arguments, dict(self.tensors))
        else:
            node = graph.call_function(calls.fused_norm, self.settings, dict(self.tensors))
        node.meta[_CALL] = dataclasses.replace(self, folded=(*self.folded, folded)) if folded else self
        return proxy(node)

    def moved_behind(self, trail: Sequence[Node]) -> "NormCall":
        """The same norm, applied after the views and casts that follow it, so that its y is the trail's last node.

        A cast that widens x is taken into the call.
        """
        narrow, widening = unwidened(self.tensors["x"])
        y, end = value(trail[0]), value(trail[-1])
        call = self.with_tensors(x=through_views(narrow, trail[1:])).writing(y.dtype)
        if widening:
            call = call.with_options(rounding="once")
        if not any(map(is_view, trail[1:])):
            return call
        if self.options.y_order:
            call = call.with_options(y_order=end.order)

        # The row's elements lie together in y, so their strides tell which axes they are spread over now.
        cols, rank = math.prod(y.shape[axis] for axis in self.options.axis or ()), len(end.shape)
        axes = tuple(axis for axis in range(-rank, 0) if end.shape[axis] > 1 and end.strides[axis] < cols)
        if not axes or not all(is_fixed(trail[-1], axis) for axis in axes):
            raise RewriteRefused("a view splits the normalised axis by a size that can change")
        shape = tuple(end.shape[axis] if axis in axes else 1 for axis in range(-rank, 0))
        if axes[0] == -len(axes):
            shape = shape[-len(axes) :]
        parameters = {name: self._moved(each, trail, shape) for name, each in self.tensors.items() if name != "x"}
        return dataclasses.replace(call.with_tensors(**parameters).with_options(axis=axes), shape=end.shape)

    def _moved(self, parameter: Node, trail: Sequence[Node], row_shape: tuple[int, ...]) -> Node:
        """The parameter as it lies along x after those views. `row_shape` is then that of one which all rows share."""
        sizes = value(parameter).shape
        if math.prod(sizes) == math.prod(row_shape):
            return parameter if sizes == row_shape else proxy(parameter).reshape(row_shape).node  # type: ignore[no-any-return]
        if any(is_reshape(each) for each in trail[1:]):
            raise RewriteRefused("a view reshapes the axes along which its weight differs")
        along_x = proxy(parameter).reshape((1,) * (len(self.shape) - len(sizes)) + sizes)
        return through_views(along_x.node, trail[1:])


class Site(NamedTuple):
    node: Node  # the call
    y: Node  # its first result
    call: NormCall

    @property
    def x(self) -> Node:
        return self.call.tensors["x"]

    @property
    def nodes(self) -> list[Node]:
        return [self.node, self.y]

    @property
    def other_results(self) -> list[Node]:
        """The total or the forked x, if it has one that is read."""
        return [user for user in self.node.users if user is not self.y]


def site_at(node: Node) -> Site | None:
    """The site whose call this node is, if its y is read."""
    if _CALL not in node.meta:
        return None
    y = next((user for user in node.users if user.args == (node, 0)), None)
    # Another site's rewrite may have replaced one of its tensors since it was made.
    return None if y is None else Site(node, y, dataclasses.replace(node.meta[_CALL], tensors=dict(node.kwargs)))


def site_giving(node: Node) -> Site | None:
    """The site whose y this node is."""
    site = site_at(source_of(node)) if name_of(node) == "getitem" else None
    return site if site and site.y is node else None


def site_normalising(node: Node) -> Site | None:
    """The first site whose x this node is, and that has a norm."""
    sites = (site for user in node.users if (site := site_at(user)))
    return next((site for site in sites if site.x is node and not site.call.options.skips_norm), None)


def row_sites_of(graph: Graph) -> Iterator[Site]:
    """All but the GroupNorms, whose kernels take in little."""
    return (site for site in sites_of(graph) if not site.call.options.groups)


def sites_of(graph: Graph) -> Iterator[Site]:
    """The graph's sites. Each is read only when its turn comes, so that it shows the rewrites of those before it."""
    for node in list(graph.nodes):
        if site := site_at(node):
            yield site
