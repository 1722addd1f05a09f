"""Cutting a block's graph into the pieces that a CUDA graph can replay. All else runs eagerly in between."""

import contextlib
import itertools
import operator
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.nn import Module

from ..._dispatch.internals import example_of, symbols_of
from ..fusion.memory import inputs_memory, joint_memory, memory_of, outputs_memory, written_memory
from ..fusion.operations import NodeKind, is_foreign_operator, kind_of, launches_kernel, name_of, written_by
from . import modes

# A replay, with the copies of its inputs, takes the host about as long as this many launches.
_LEAST_LAUNCHES = 3


class Inputs(NamedTuple):
    """What some of a graph's placeholders stand for."""

    first: Node | None  # the block's first tensor argument
    weights: Collection[Node]  # its parameters and buffers
    cached: Collection[Node]  # what its cache holds


class Piece(NamedTuple):
    forward: Callable[..., tuple[Any, ...]]
    sources: tuple[Node, ...]  # what each of its arguments is in the whole graph
    results: tuple[Node, ...]


class Cut(NamedTuple):
    # It takes a runner and then the graph's inputs, and calls `runner.run(number, *arguments)` for each piece.
    forward: Callable[..., Any]
    pieces: Sequence[Piece]
    summary: str  # for the report


def rehearsed(module: GraphModule, inputs: Sequence[Any]) -> tuple[Any, set[Node]]:
    """The graph's result, and the nodes that made the host wait for the device. No capture could hold those."""
    waiting = set()

    class Watcher(Interpreter):
        def run_node(self, node: Node) -> Any:
            with _noticing_waits() as noticed:
                result = super().run_node(node)
            if any("synchroniz" in str(each.message) for each in noticed):
                waiting.add(node)
            return result

    watcher = Watcher(module)
    watcher.extra_traceback = False  # an error stays as the block's own forward would raise it
    return modes.leaving_modes(module.graph, watcher.run)(*inputs), waiting


@contextlib.contextmanager
def _noticing_waits() -> Iterator[list[warnings.WarningMessage]]:
    with warnings.catch_warnings(record=True) as noticed, contextlib.ExitStack() as stack:
        warnings.simplefilter("always")
        if torch.cuda.is_initialized():
            stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            torch.cuda.set_sync_debug_mode("warn")
            noticed.clear()  # that call warns that it may miss some
        yield noticed


def cut(module: GraphModule, inputs: Inputs, waiting: Collection[Node]) -> Cut:
    nodes = [node for node in module.graph.nodes if node.op.startswith("call")]
    judge = _Judge(module.graph, inputs, waiting)
    reasons = {node: reason for node in nodes if (reason := judge.why_eager(node))}
    while more := _also_eager(nodes, runs := _runs(nodes, reasons)):
        reasons |= more

    outer, pieces = Graph(), list[Piece]()
    copies: dict[Node, Node] = {}
    for node in module.graph.find_nodes(op="placeholder") + module.graph.find_nodes(op="get_attr"):
        copies[node] = outer.node_copy(node)
    with outer.inserting_before(next(iter(outer.nodes))):
        runner = outer.placeholder("runner")
    run_at, replayed = {run[0]: run for run in runs}, {node for run in runs for node in run}
    for node in module.graph.nodes:
        if node in run_at:
            pieces.append(piece := _piece(run_at[node]))
            call = outer.call_method("run", (runner, len(pieces) - 1, *(copies[each] for each in piece.sources)))
            for number, result in enumerate(piece.results):
                copies[result] = outer.call_function(operator.getitem, (call, number))
                if _outlives_the_call(result):
                    copies[result] = outer.call_function(_copied, (copies[result],))
        elif node not in replayed and node not in copies:
            copies[node] = outer.node_copy(node, copies.__getitem__)
    forward = GraphModule(module, outer).forward
    return Cut(modes.leaving_modes(module.graph, forward), pieces, _summary(len(pieces), reasons))


class _Judge:
    def __init__(self, graph: Graph, inputs: Inputs, waiting: Collection[Node]) -> None:
        placeholders = graph.find_nodes(op="placeholder")
        tensors = [node for node in placeholders if isinstance(example_of(node), Tensor)]
        first = inputs.first or tensors[0]
        # In a block with state, every size but the first argument's may differ at the next step.
        has_state = bool(inputs.cached) or any(map(_is_appended_to, tensors))
        self._fixed = symbols_of([example_of(node) for node in ([first] if has_state else tensors)])
        self._known = symbols_of([example_of(node) for node in placeholders])
        self._state = joint_memory(inputs.cached) | (written_memory(graph.nodes) & inputs_memory(graph))
        self._device, self._waiting = example_of(first).device, waiting

    def why_eager(self, node: Node) -> str | None:
        around = [node, *node.all_input_nodes]
        symbols = symbols_of([example_of(each) for each in around])
        # A size that no input has was read from a tensor's values.
        if node in self._waiting or name_of(node) in ("item", "tolist") or not symbols <= self._known:
            return "waits for the device"
        if joint_memory(around) & self._state or not symbols <= self._fixed:
            return "touches the cache, or another tensor that changes"
        if kind_of(node) is NodeKind.RANDOM:
            return "draws random numbers"
        is_elsewhere = any(tensor.device != self._device for each in around for tensor in _tensors_of(each))
        return "cannot be captured" if modes.is_switch(node) or is_foreign_operator(node) or is_elsewhere else None


def _is_appended_to(placeholder: Node) -> bool:
    """As keys are that a model passes in and gets back as plain tensors."""
    returned = outputs_memory(placeholder.graph)
    return any(kind_of(user) is NodeKind.JOIN and memory_of(user) & returned for user in placeholder.users)


def _tensors_of(node: Node) -> list[Tensor]:
    results = example_of(node) if isinstance(example_of(node), (tuple, list)) else [example_of(node)]
    return [each for each in results if isinstance(each, Tensor)]


def _runs(nodes: Sequence[Node], eager: Collection[Node]) -> list[list[Node]]:
    """The stretches of other nodes that are long enough to gain."""
    runs = [list(run) for is_eager, run in itertools.groupby(nodes, eager.__contains__) if not is_eager]
    return [run for run in runs if sum(map(launches_kernel, run)) >= _LEAST_LAUNCHES]


def _also_eager(nodes: Sequence[Node], runs: Sequence[Sequence[Node]]) -> dict[Node, str]:
    """Nodes of these runs that must stay outside them after all."""
    replayed = {node for run in runs for node in run}
    if shared := _written_across_pieces(nodes, runs):
        return dict.fromkeys(shared, "is written in place")
    # Only a tensor can be copied into a piece, so a tuple that is made eagerly is read eagerly.
    tuples = [node for node in nodes if node not in replayed and _gives_tensors(node)]
    return {user: "cannot be captured" for node in tuples for user in node.users if user in replayed}


def _gives_tensors(node: Node) -> bool:
    is_norm = kind_of(node) is NodeKind.OURS and example_of(node) is None
    return is_norm or (isinstance(example_of(node), (tuple, list)) and bool(_tensors_of(node)))


def _written_across_pieces(nodes: Sequence[Node], runs: Sequence[Sequence[Node]]) -> list[Node]:
    """A piece works on copies. So all that touch a tensor written in place must be in one piece, or in none."""
    piece_of = {node: number for number, run in enumerate(runs) for node in run}
    for target in (each for node in nodes for each in written_by(node)):
        touching = [node for node in nodes if joint_memory([node, *node.all_input_nodes]) & memory_of(target)]
        if len({piece_of.get(node) for node in touching}) > 1:
            return touching
    return []


def _piece(run: Sequence[Node]) -> Piece:
    inside, graph = set(run), Graph()
    sources = tuple(dict.fromkeys(each for node in run for each in node.all_input_nodes if each not in inside))
    results = tuple(node for node in run if not inside.issuperset(node.users))
    copies = {source: graph.placeholder(source.name) for source in sources}
    for node in run:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[result] for result in results))
    return Piece(GraphModule(Module(), graph).forward, sources, results)


def _outlives_the_call(result: Node) -> bool:
    """The next replay overwrites a piece's results. Another library's operator may keep what it is given."""
    kept = [each for node in result.graph.nodes if is_foreign_operator(node) for each in node.all_input_nodes]
    return bool(memory_of(result) & (outputs_memory(result.graph) | joint_memory(kept)))


def _copied(result: Any) -> Any:
    if isinstance(result, (tuple, list)) and not isinstance(result, torch.Size):
        return [_copied(each) for each in result]
    return result.clone() if isinstance(result, Tensor) else result


def _summary(pieces: int, reasons: dict[Node, str]) -> str:
    names: dict[str, dict[str, None]] = {}
    for node, reason in reasons.items():
        if launches_kernel(node):
            names.setdefault(reason, {})[name_of(node)] = None
    eager = [f"what {reason} ({', '.join(each)})" for reason, each in names.items()]
    count = "one CUDA graph" if pieces == 1 else f"{pieces} CUDA graphs"
    return f"{count} for each block, and eagerly {' and '.join(eager)}" if eager else f"{count} for each block"
