"""Runs the table of rules over a graph. It checks each rewrite, probes it, applies it and reports it."""

import itertools
import logging
from collections.abc import Iterable, Sequence

from torch.fx import Graph, Node

from .._recognise.agreement import isolated
from . import checks
from .attention import attend_in_place
from .cache_writes import write_cache_with_heads
from .log import Finding, Place, short_name
from .memory import Memory, inputs_memory, joint_memory, memory_of, outputs_memory, share_memory
from .operations import NodeKind, hides_shapes, kind_of, name_of
from .probe import probe
from .rewrite import Rewrite, RewriteRefused
from .rules import RULES, Rule
from .site import Site, sites_of
from .tidy import copy_first_entries, merge_repeats, open_sites, tidy
from .values import is_tensor, place_of, stand_in_for, value

_log = logging.getLogger("cupy_rmsnorm")
# A norm saves these whether or not anything is fused into it.
_ALWAYS_SAVED = ("weight", "bias")


def fuse(graph: Graph, runs_eagerly: bool, is_for_replay: bool = False) -> list[Finding]:
    """Rewrites the graph in place, and says what was fused and what was not.

    `runs_eagerly` is False if Inductor is going to compile the graph. `is_for_replay` says that it is a block of
    a decoding step, which will run in a CUDA graph.
    """
    if hider := next(filter(hides_shapes, graph.nodes), None):
        why = f"it calls {name_of(hider)}, which is a function transform or changes a tensor's shape in place"
        return [Finding(place_of(hider), why, is_fused=False)]
    _log.debug("the graph before fusing:\n%s", graph)
    tidy(graph)
    open_sites(graph)
    driver = _Driver(graph)
    for rule in RULES:
        if (runs_eagerly or not rule.is_inductors) and (is_for_replay or not rule.is_for_replay):
            driver.run(rule)
    findings = [*driver.findings, *driver.refusals(), *map(_conclusion, filter(_is_norm, sites_of(graph)))]
    if runs_eagerly:
        merge_repeats(graph, driver.preparations.__contains__)
        copy_first_entries(graph)
        driver.protect_saved_inputs()
        _pin_layouts(graph)
    if is_for_replay:
        attend_in_place(graph)
        findings += write_cache_with_heads(graph)
    graph.lint()
    _log.debug("the graph after fusing:\n%s", graph)
    return findings


class _Driver:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.findings: list[Finding] = []
        self.preparations: set[Node] = set()  # the new nodes that only lead up to a call, such as a table's cast
        self._refused: list[tuple[Rewrite, str]] = []
        self._saved_only_by_us: Memory = frozenset()

    def run(self, rule: Rule) -> None:
        if rule.prepare:
            rule.prepare(self.graph)
        for anchor in rule.anchors(self.graph):
            self._apply_first(rule.find(anchor))

    def refusals(self) -> list[Finding]:
        return [Finding(each.place, f"{each.what}: {reason}", is_fused=False) for each, reason in self._refused]

    def _apply_first(self, rewrites: Iterable[Rewrite]) -> None:
        """Applies the first of these alternatives that holds. If none does, the report says why the first did not."""
        refused = []
        for rewrite in rewrites:
            self._forget_refusals_like(rewrite)
            try:
                self._apply(rewrite)
            except RewriteRefused as reason:
                refused.append((rewrite, str(reason)))
                continue
            self.findings += rewrite.findings
            return
        self._refused += refused[:1]

    def _forget_refusals_like(self, rewrite: Rewrite) -> None:
        """A rule may find one rotation from several of its nodes. Only the last attempt is reported."""
        self._refused = [
            (each, reason)
            for each, reason in self._refused
            if each.what != rewrite.what or set(each.old).isdisjoint(rewrite.outputs)
        ]

    def _apply(self, rewrite: Rewrite) -> None:
        """The new nodes go in, both sets run on a probe, and only then the old ones go."""
        rewrite = rewrite._replace(old=sorted(set(rewrite.old)))
        readers = [rewrite.readers_of(output) for output in rewrite.outputs]
        point = min([rewrite.old[-1].next, *(reader for each in readers for reader in each)])
        before = point.prev
        try:
            checks.check_numbers(rewrite)
            with self.graph.inserting_before(point):
                results = [each.node for each in rewrite.build()]
            new = checks.between(before, point)
            checks.check_order(rewrite, new, point)
            found = isolated(probe, rewrite, new, results)
            checks.check_range(rewrite)
            checks.check_later_writes(rewrite, new, found.saved)
            newly_saved_outputs = [each for each in found.newly_saved if each in rewrite.old]
            if joint_memory(newly_saved_outputs) & outputs_memory(self.graph):
                raise RewriteRefused(
                    "backward would need a tensor that the block returns, and that the caller may change"
                )
        except (RewriteRefused, IndexError, RuntimeError, TypeError, ValueError) as reason:
            # The others are the operator's own refusals, or no memory for the probe.
            for node in reversed(checks.between(before, point)):
                self.graph.erase_node(node)
            raise RewriteRefused(str(reason).partition("\n")[0]) from reason

        self.preparations.update(_before_any_call(new, results))
        self._saved_only_by_us |= joint_memory(found.newly_saved)
        for output, result, its_readers in zip(rewrite.outputs, results, readers, strict=True):
            if output in found.relaid:
                with self.graph.inserting_before(point):
                    result = self.graph.call_method("contiguous", (result,))
            stand_in_for(result, output)
            share_memory(result, output)
            for reader in its_readers:
                reader.replace_input_with(output, result)
        for node in reversed(rewrite.old):
            if not node.users:
                self.graph.erase_node(node)

    def protect_saved_inputs(self) -> None:
        """Copies a small operand that only our backward saves, and that the block's caller could write in place.

        The tensor that is normalised is too large to copy every time, so `overwriting` handles that one.
        """
        exposed = self._saved_only_by_us & (inputs_memory(self.graph) | outputs_memory(self.graph))
        for node in [node for node in self.graph.nodes if kind_of(node) is NodeKind.OURS]:
            spared = [node.kwargs.get(name) for name in _ALWAYS_SAVED]
            spared.append(node.kwargs.get("residual", node.kwargs.get("x")))
            for operand in node.all_input_nodes:
                if operand not in spared and memory_of(operand) & exposed:
                    with self.graph.inserting_before(node):
                        node.replace_input_with(operand, self.graph.call_method("clone", (operand,)))


def _before_any_call(new: Sequence[Node], results: Sequence[Node]) -> list[Node]:
    """The new nodes that only prepare an operand: they are no result, and come before our first call."""
    return list(itertools.takewhile(lambda node: kind_of(node) is not NodeKind.OURS and node not in results, new))


def _pin_layouts(graph: Graph) -> None:
    """Makes a result contiguous where the trace predicted that, since later views count on it.

    Our results are laid out as their inputs are, and the trace can only predict the inputs' strides.
    """
    for site in list(sites_of(graph)):
        results = [] if site.call.options.y_order else [site.y]
        if "residual" in site.call.tensors and not site.call.options.total_order:
            results += [each for each in site.other_results if each.args[1] == 1]
        for result in results:
            if is_tensor(result) and value(result).is_contiguous:
                readers = list(result.users)
                with graph.inserting_after(result):
                    pinned = graph.call_method("contiguous", (result,))
                stand_in_for(pinned, result)
                for reader in readers:
                    reader.replace_input_with(result, pinned)


def _is_norm(site: Site) -> bool:
    return not site.call.options.skips_norm


def _conclusion(site: Site) -> Finding:
    if site.call.folded:
        return site.call.finding()
    names = [_name_of_reader(each, site.call.place) for each in site.y.users]
    why = f"its output goes straight to {' and '.join(dict.fromkeys(names))}, so there is nothing to fuse"
    return Finding(site.call.place, why, is_fused=False, is_alone=True)


def _name_of_reader(reader: Node, norm: Place) -> str:
    """What the report calls a node that reads a norm's output.

    It is named after its module, such as `q_proj`. If that module also holds the norm, its name would say nothing
    about the reader, so the reader's function is named instead, such as `tanh`.
    """
    path = place_of(reader).path
    holds_the_norm = path in ("", norm.path) or norm.path.startswith(f"{path}.")
    if holds_the_norm:
        return name_of(reader) or "the caller"
    return short_name(path)
