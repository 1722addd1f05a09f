"""What a rule proposes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch.fx import Node, Proxy

from .log import Finding, Place


class RewriteRefused(Exception):
    """Says why the nodes stay as they are."""


class Rows(NamedTuple):
    """An input whose rows the probe makes very small and very large, so that a wrong eps or a clamp shows."""

    node: Node
    axes: tuple[int, ...]  # along a row
    small: float  # the size of elements at which eps counts as much as they do


class Rewrite(NamedTuple):
    """Some nodes, and what could replace them.

    A rule may guess, because the driver runs the old nodes and the new on a probe before it changes anything.
    """

    what: str  # in the report's words
    place: Place
    old: Sequence[Node]  # those that something else still reads will stay
    outputs: Sequence[Node]
    build: Callable[[], Sequence[Proxy]]  # adds the new nodes, and returns what stands for each output
    # Where an output is also an input, as with a tensor that is passed through, only these readers get the new one.
    rerouted: Sequence[Node] = ()
    findings: Sequence[Finding] = ()  # for the report, if no site will tell of it
    understood: Sequence[Node] = ()  # old nodes that it replaces rightly whatever value their symbolic sizes take
    rows: Rows | None = None
    keeps_layout: bool = True  # or else the rule knows that no reader depends on it
    # Those of linear layers. Two kernels sum their products in different orders, so a probe cannot ask for equal bits.
    matrices: Sequence[Node] = ()
    # In 16 bits the old nodes round a statistic, which the kernels keep whole. So here too the bits may differ.
    rounds_less: bool = False

    def noted(self, note: str) -> "Rewrite":
        return self._replace(findings=[Finding(self.place, note, is_fused=True)])

    def readers_of(self, output: Node) -> list[Node]:
        if output not in self.old:
            return list(self.rerouted)
        return [user for user in output.users if user not in self.old]
