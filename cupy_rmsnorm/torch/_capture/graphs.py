"""The graphs that blocks share, and the limits that keep them few."""

import itertools
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._dispatch.garbage import leaving_no_garbage
from . import dynamo, layer_calls, modes, sizes, tracing
from .arguments import varying_axes
from .hooks import HookedModules
from .inventory import CodeCheck
from .refusal import FailedInLayer, Refusal
from .untraced import UntracedLayers

_MOST_TRACES_OF_ALIKE_BLOCKS, _MOST_CANDIDATES = 32, 8
# When this many graphs have each fixed an axis at another size, the block needs one for every length.
_MOST_GRAPHS_FOR_A_SIZE = 2
_numbers = itertools.count()

BlockArguments = dict[str, Any]  # `module`, `args` and `kwargs`, as the guards take them


class BlockGraph:
    """One trace, ready to run. `run(module, args, kwargs)` gives what the block's forward would."""

    def __init__(self, function: types.FunctionType, trace: tracing.Trace, first_bytes: int) -> None:
        self.guards = dynamo.Guards(function)
        self.run = dynamo.traced_code(function, modes.leaving_modes(trace.module.graph, trace.module.forward))
        self.objections: list[str] = []  # why it may no longer run
        if trace.calls_modules:
            self.run = layer_calls.telling_the_block(self.run, self.objections)
        self.code, self.premises, self.findings = trace.code, trace.premises, trace.findings
        self.least_bytes = sizes.least_bytes_of_a_graph(trace.launches_saved, trace.largest_fused / max(first_bytes, 1))
        self.can_run_again, self.fixed_sizes = trace.can_run_again, trace.fixed_sizes
        self.fuses = any(each.is_fused for each in trace.findings)


class KindOfCall(NamedTuple):
    """Calls of one kind may share a graph, if its guards agree."""

    forward: Callable[..., Any]  # the function that is traced: the block's forward, or what that runs in a checkpoint
    is_for_replay: bool
    hooked: HookedModules
    others: Hashable  # torch's modes, the arguments' types, and the like


class CandidateGraphs:
    """The graphs that may serve one kind of call."""

    def __init__(self, kind: KindOfCall) -> None:
        self.kind, self.untraced = kind, UntracedLayers()
        self.graphs: list[BlockGraph] = []
        self.refusal: Refusal | None = None  # once there is one, no graph is added

    def find(self, arguments: BlockArguments) -> BlockGraph | None:
        for graph in self.graphs:
            if graph.guards.hold(arguments) and graph.premises.hold():
                return graph
        return None

    def check_room(self, tensors: Sequence[Tensor]) -> None:
        """Raises a Refusal if a graph for a call with these tensors, which none serves, would be the next of many."""
        self.graphs = [graph for graph in self.graphs if graph.premises.hold() and not graph.guards.have_lapsed()]
        shapes = {
            tracing.TensorAxis(number, axis): size
            for number, each in enumerate(tensors)
            for axis, size in enumerate(each.shape)
        }
        for axis, size in shapes.items():
            fixed = {graph.fixed_sizes[axis] for graph in self.graphs if axis in graph.fixed_sizes}
            if size > 1 and size not in fixed and len(fixed) >= _MOST_GRAPHS_FOR_A_SIZE:
                raise Refusal(
                    "it would need a new graph for each length, as a loop over chunks does", tries_parts=False
                )
        if len(self.graphs) >= _MOST_CANDIDATES:
            raise Refusal(
                f"it needed more than {_MOST_CANDIDATES} graphs, "
                "because a size or a Python value that it reads differs between calls or layers"
            )


class AlikeBlocks:
    """Blocks of the same classes, with parameters of the same shapes. They share their graphs."""

    def __init__(self, class_name: str, code: CodeCheck) -> None:
        self.code = code  # one for all of them, which is then in the processor's cache
        self._by_kind: dict[KindOfCall, CandidateGraphs] = {}
        self._name = f"{class_name}_{next(_numbers)}"
        self._traces = 0

    def candidates_for(self, kind: KindOfCall) -> CandidateGraphs:
        return self._by_kind.get(kind) or self._by_kind.setdefault(kind, CandidateGraphs(kind))

    def add_graph(
        self, candidates: CandidateGraphs, arguments: BlockArguments, given: Sequence[Tensor], cached: Sequence[Tensor]
    ) -> BlockGraph:
        """`given` are the tensors among the arguments, and `cached` those in the block's layer of the cache."""
        tensors = [*dict.fromkeys([*given, *cached])]
        candidates.check_room(tensors)
        if self._traces >= _MOST_TRACES_OF_ALIKE_BLOCKS:
            raise Refusal(f"it has been called in more than {_MOST_TRACES_OF_ALIKE_BLOCKS} ways", tries_parts=False)
        module, kind, lengths = arguments["module"], candidates.kind, given[0].shape[:-1]
        untraced = candidates.untraced.chosen(module, given[0])
        self._traces += 1
        function = tracing.new_function(self._name, kind.forward)
        symbolic_axes = [(tensor, varying_axes(tensor, lengths)) for tensor in tensors]
        request = tracing.Request(symbolic_axes, kind.is_for_replay, kind.hooked, untraced)
        with leaving_no_garbage():  # Dynamo's cycles would keep the block's weights after the model is dropped
            try:
                trace = tracing.trace(function, (module, arguments["args"], arguments["kwargs"]), request)
            except FailedInLayer as refusal:
                # A step that is replayed can run no Python of a layer's either.
                if not kind.is_for_replay and candidates.untraced.suspect(module, refusal):
                    candidates.untraced.chosen(module, given[0])  # it asks for this call to be watched
                raise
        graph = BlockGraph(function, trace, sizes.bytes_of(given[0]))
        candidates.graphs = [*candidates.graphs, graph]
        return graph
