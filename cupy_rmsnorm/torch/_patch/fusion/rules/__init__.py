"""The table of rules, in the order in which they run.

A rule is a function of one anchor, a site or a node. It only looks, and yields the rewrites that may hold there, best
first. The driver takes the first that passes its checks and its probe.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from ..rewrite import Rewrite
from ..site import sites_of
from ..values import is_tensor, value
from .activation import gated_activation
from .after import casts_after, steps_after
from .residual import residual_add, residual_gradient
from .rotation import rotation_after_norms, rotation_alone


class Rule(NamedTuple):
    find: Callable[[Any], Iterator[Rewrite]]
    anchors: Callable[[Graph], Iterable[Any]]
    # It touches no norm, and Inductor does it as well as we do. So it runs only on a graph that will run eagerly.
    is_inductors: bool = False


def tensors_of(graph: Graph) -> Iterator[Node]:
    """The float tensors that our kernels can read, and that are still read when their turn comes."""
    for node in list(graph.nodes):
        if node.users and is_tensor(node) and value(node).has_kernels and value(node).dtype.is_floating_point:
            yield node


RULES = (
    Rule(rotation_after_norms, tensors_of),
    Rule(rotation_alone, tensors_of, is_inductors=True),
    # What follows a norm goes first: an add between two norms costs a pass less in the earlier one.
    Rule(steps_after, sites_of),
    Rule(casts_after, sites_of),
    Rule(residual_add, sites_of),
    Rule(residual_gradient, sites_of),
    Rule(gated_activation, tensors_of, is_inductors=True),
)
