"""A norm in a graph, as it stands after the rewrites so far."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, Proxy

from ...._spec.dtypes import dtype_name
from ...._spec.options import Options, from_text
from ..._dispatch import operators
from . import calls
from .nodes import Value, is_fixed, is_view, name_of, place_of, sole_user, unwidened, value

_tracer_of = functools.lru_cache(maxsize=1)(torch.fx.proxy.GraphAppendingTracer)  # proxies that meet must share one


def proxy(node: Any) -> Any:
    """What is done with it goes into its graph."""
    return Proxy(node, _tracer_of(node.graph)) if isinstance(node, Node) else node


def replayed(x: Any, nodes: Sequence[Node]) -> Any:
    """x through the views among these nodes."""
    for node in filter(is_view, nodes):
        target = "reshape" if node.target == "view" else node.target  # x may be a slice, where y was dense
        x = proxy(node.graph.create_node(node.op, target, (x.node, *node.args[1:]), node.kwargs))
    return x


@dataclasses.dataclass
class Call:
    """A norm's arguments. The tensors are nodes or proxies."""

    options: Options
    tensors: dict[str, Any]
    like: Value  # x's sizes
    adds: bool = False
    forks: bool = False

    def changed(self, tensors: Any = (), dtype: torch.dtype | None = None, **options: Any) -> "Call":
        """`dtype` is y's."""
        options |= {"out_dtype": dtype_name(dtype)} if dtype else {}
        return dataclasses.replace(self, options=self.options._replace(**options), tensors=self.tensors | dict(tensors))

    def emit(self) -> Any:
        """A proxy of the results."""
        tensors = {name: getattr(each, "node", each) for name, each in self.tensors.items()}
        graph, text, axis = tensors["x"].graph, self.options.text, (self.options.axis or ())[-1]
        if self.adds or self.forks:
            return proxy(graph.call_function(calls.norm_beside_residual, (text, self.adds, self.forks), tensors))
        return proxy(graph.call_function(calls.fused_norm, (text, axis, self.like.shape[axis]), tensors))

    def moved_behind(self, trail: Sequence[Node]) -> "Call":
        """The call that gives the last of these views and casts of y. It takes in a cast that widens x."""
        narrow, *widening = unwidened(self.tensors["x"])
        y, end = value(trail[0]), value(trail[-1])
        call = self.changed({"x": replayed(proxy(narrow), trail[1:])}, y.dtype)
        call = call.changed(rounding="once") if widening else call
        if not any(map(is_view, trail[1:])):
            return call
        # The row's elements lie together in y, so their strides tell which axes they are spread over now.
        cols, rank = math.prod(y.shape[axis] for axis in self.options.axis or ()), len(end.shape)
        axes = tuple(axis for axis in range(-rank, 0) if end.shape[axis] > 1 and end.strides[axis] < cols)
        shape = [end.shape[axis] if axis in axes else 1 for axis in range(-rank, 0)]
        shape = shape[-len(axes) :] if axes[0] == -len(axes) else shape
        parameters = {
            name: proxy(each).reshape(shape)
            for name, each in self.tensors.items()
            if name != "x" and value(each).shape != tuple(shape)
        }
        return dataclasses.replace(call.changed(parameters, axis=axes), like=end)


class Site:
    def __init__(self, call: Call, y: Node, place: tuple[str, str]) -> None:
        self._call, self.y, self.place = call, y, place
        self.folded: list[str] = []  # in the report's words

    @property
    def node(self) -> Any:
        return self.y.args[0]

    @property
    def call(self) -> Call:
        """With the node's tensors as they are now: another site's rewrite may have replaced them."""
        return dataclasses.replace(self._call, tensors=dict(self.node.kwargs))

    @property
    def x(self) -> Node:
        return self.call.tensors["x"]  # type: ignore[no-any-return]

    @property
    def nodes(self) -> list[Node]:
        return [self.node, self.y]

    @property
    def widening(self) -> list[Node]:
        return unwidened(self.x)[1:]

    def become(self, call: Call, y: Node, folded: str) -> None:
        self._call, self.y = call, y
        self.folded.append(folded)


def sites_of(graph: Graph) -> list[Site]:
    """The plain norms. Each stops calling the operator, which has the longer way to a launch."""
    sites = []
    for node in graph.find_nodes(op="call_function", target=operators.run):
        (tensors, signature, text), y = node.args, sole_user(node)
        given, results = (part.split() for part in signature.split("->"))
        named, options = dict(zip(given, tensors, strict=True)), from_text(text)
        is_plain = results == ["y"] and {*given} <= {"x", "weight", "bias"} and not options.post_activation
        if not (is_plain and name_of(y) == "getitem" and all(map(value, [y, *tensors])) and value(y).has_kernels):
            continue
        call = Call(options, named, value(named["x"]))
        if all(is_fixed(y, axis) for axis in options.axis or ()):
            with graph.inserting_before(node):
                node.replace_all_uses_with(call.emit().node)
            sites.append(Site(call, y, place_of(node)))
            graph.erase_node(node)
    return sites
