"""The table of rules, in the order in which they run.

A rule is a function of one anchor, a site or a node. It only looks, and yields the rewrites that may hold there, best
first. The driver takes the first that passes its checks and its probe.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from ..rewrite import Rewrite
from ..site import row_sites_of, sites_of
from ..values import is_tensor, value
from .activation import gate_before_norm, gated_activation, squared_relu
from .after import casts_after, steps_after, table_for_each_token, weight_after
from .formulas import norm_written_out
from .functions import copy_transposed_inputs, group_norm_function, norm_function, normalize_function
from .groups import group_norms_activation, layout_for_convolution
from .joins import joined_norms, packed_heads
from .narrowing import narrowed_result, shared_cast, spell_out_autocast
from .projections import linear_layers
from .residual import last_add, residual_add, residual_gradient
from .rotation import rotation_after_norms, rotation_alone, rotation_before_norm
from .transposed import add_to_transposed_stream, transposing_copy


class Rule(NamedTuple):
    find: Callable[[Any], Iterator[Rewrite]]
    anchors: Callable[[Graph], Iterable[Any]]
    # Inductor does this as well as we do. So it runs only on a graph that will run eagerly.
    is_inductors: bool = False
    # It first adds nodes for what torch does anyway inside another operation, so that the rule can see that.
    prepare: Callable[[Graph], None] | None = None
    # It changes the order of a product's sum, and only for a few rows. So it runs only on a decoding step.
    is_for_replay: bool = False


def tensors_of(graph: Graph) -> Iterator[Node]:
    """The float tensors that our kernels can read, and that are still read when their turn comes."""
    for node in list(graph.nodes):
        if node.users and is_tensor(node) and value(node).has_kernels and value(node).dtype.is_floating_point:
            yield node


RULES = (
    # Norms that have no module become sites.
    Rule(norm_function, tensors_of, is_inductors=True, prepare=copy_transposed_inputs),
    Rule(group_norm_function, tensors_of, is_inductors=True),
    Rule(normalize_function, tensors_of, is_inductors=True),
    Rule(norm_written_out, tensors_of, is_inductors=True),
    Rule(weight_after, sites_of, is_inductors=True),
    # It goes before the rules that would give the adds and the activations to the norms' kernels.
    Rule(linear_layers, tensors_of, is_for_replay=True),
    # The layouts around the norms.
    Rule(add_to_transposed_stream, tensors_of, is_inductors=True),
    Rule(transposing_copy, tensors_of, is_inductors=True),
    Rule(packed_heads, tensors_of, is_inductors=True),
    # Rotations.
    Rule(rotation_after_norms, tensors_of),
    Rule(rotation_before_norm, tensors_of),
    Rule(rotation_alone, tensors_of, is_inductors=True),
    # What follows a norm goes first: an add between two norms costs a pass less in the earlier one.
    Rule(steps_after, sites_of),
    Rule(casts_after, sites_of),
    Rule(group_norms_activation, sites_of),
    Rule(gate_before_norm, row_sites_of),
    Rule(residual_add, row_sites_of),
    Rule(table_for_each_token, sites_of, is_inductors=True),
    Rule(gated_activation, tensors_of, is_inductors=True),
    Rule(last_add, tensors_of, is_inductors=True),
    Rule(residual_gradient, row_sites_of),
    # These take in autocast's casts, so they need every call to be complete otherwise.
    Rule(narrowed_result, sites_of, is_inductors=True, prepare=spell_out_autocast),
    Rule(shared_cast, tensors_of, is_inductors=True),
    Rule(squared_relu, tensors_of, is_inductors=True),
    Rule(layout_for_convolution, sites_of, is_inductors=True),
    # It leaves no site behind.
    Rule(joined_norms, tensors_of, is_inductors=True),
)
