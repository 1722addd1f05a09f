"""The pass over a graph that Dynamo has captured. It matches by what nodes do, and names no model."""

from torch.fx import Graph

from ..report import Entry, Ledger
from . import neighbours, rotation
from .nodes import is_readable
from .rewrite import Findings
from .site import sites_of
from .tidy import tidy


def fuse(graph: Graph, ledger: Ledger, block: str = "") -> None:
    """Rewrites it in place. `block` names the class of one that runs eagerly; otherwise Inductor comes next.

    Inductor fuses a rotation or an activation as well as we do, so it keeps those that follow no norm.
    """
    if not all(map(is_readable, graph.nodes)):
        ledger[Entry(block, "graph", "it has a function transform, or changes a tensor's shape in place")] = False
        return
    tidy(graph)
    findings, sites = Findings(ledger, block), sites_of(graph)
    rotation.fold_rotations(graph, sites, findings, alone=bool(block))
    # What follows a norm goes first: an add between two norms costs a pass less in the earlier one.
    for fold in (neighbours.fold_after, neighbours.fold_before, neighbours.fold_gradient):
        for site in sites:
            fold(site, findings)
    if block:
        neighbours.fold_activations(graph, findings)
    for site in sites:
        findings.conclude(site)
    graph.lint()
