"""The graphs that blocks share, and the limits that keep them few."""

import collections
import itertools
import re
import types
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from .._dispatch import internals
from .._dispatch.garbage import leaving_no_garbage
from . import modes, sizes, tracing
from .arguments import varying_axes
from .inventory import CodeWatch
from .refusal import Refusal

_MOST_GRAPHS_OF_A_BUILD, _MOST_GRAPHS_OF_A_SHELF = 32, 8
# When this many graphs differ in one number, the block needs one for every value that the number takes.
_MOST_GRAPHS_FOR_A_SIZE, _MOST_GRAPHS_FOR_A_NUMBER = 2, 4
_NUMBER = re.compile(r"(?<![\w\[])-?\d[\d.e+-]*")
# Dynamo always fixes a size of 0 or 1, so those say nothing about the block.
_FIXES_A_NUMBER = re.compile(r" == |_obj_id|size mismatch.*expected (?![01],)")
_numbers = itertools.count()

Arguments = dict[str, Any]  # `module`, `args` and `kwargs`, as the guards take them


class BlockGraph:
    """One trace, ready to run. `run(module, args, kwargs)` gives what the block's forward would."""

    def __init__(self, function: types.FunctionType, trace: tracing.Trace, first_bytes: int) -> None:
        self.guards = internals.Guards(function)
        self.run = internals.traced_code(function, modes.leaving_modes(trace.module.graph, trace.module.forward))
        self.code, self.premises, self.findings = trace.code, trace.premises, trace.findings
        self.least_bytes = sizes.least_bytes_of_a_graph(trace.launches_saved, trace.largest_fused / max(first_bytes, 1))
        self.can_run_again = trace.can_run_again
        self.fuses = any(each.is_fused for each in trace.findings)
        self.objection: str | None = None  # why it may no longer run


class Shelf:
    """The graphs for one kind of call: one mode, with arguments of the same types."""

    def __init__(self, is_for_replay: bool) -> None:
        self.is_for_replay = is_for_replay
        self.graphs: list[BlockGraph] = []
        self.refusal: Refusal | None = None  # once there is one, no graph is added

    def find(self, arguments: Arguments) -> BlockGraph | None:
        for graph in self.graphs:
            if graph.guards.hold(arguments) and graph.premises.hold():
                return graph
        return None

    def check_room(self, arguments: Arguments) -> None:
        """Raises a Refusal if a graph for this call, which none serves, would only be the next of many."""
        self.graphs = [graph for graph in self.graphs if graph.premises.hold() and not graph.guards.have_lapsed()]
        failures = [graph.guards.first_failure(arguments) for graph in self.graphs]
        values = collections.defaultdict(set)
        for failure in failures:
            if _FIXES_A_NUMBER.search(failure):
                values[_NUMBER.sub("N", failure)].add(failure)
        for test, seen in values.items():
            if (".size()" in test or "size mismatch" in test) and len(seen) >= _MOST_GRAPHS_FOR_A_SIZE:
                raise Refusal(
                    "it would need a new graph for each length, as a loop over chunks does", tries_parts=False
                )
            if len(seen) >= _MOST_GRAPHS_FOR_A_NUMBER:
                raise Refusal(f"it would need a new graph for each value of {_subject_of(test)}")
        if len(self.graphs) >= _MOST_GRAPHS_OF_A_SHELF:
            limit, subject = _MOST_GRAPHS_OF_A_SHELF, _subject_of(failures[-1])
            raise Refusal(f"it needed more than {limit} graphs, because {subject} differs between calls or layers")


def _subject_of(test: str) -> str:
    """What a guard reads, as a user would write it."""
    source = re.search(r"[LG]\[[\w.'\[\]]+", test)
    path = internals.dotted_path(source[0]) if source else ""
    return f"`{path}`" if path else "an argument"


class Build:
    """Blocks that are built alike: of the same classes, with parameters of the same shapes."""

    def __init__(self, class_name: str, code: CodeWatch) -> None:
        self.code = code  # one for all of them, which is then in the processor's cache
        self._shelves: dict[Hashable, Shelf] = {}
        self._name = f"{class_name}_{next(_numbers)}"
        self._traces = 0

    def shelf_for(self, kind_of_call: Hashable, is_for_replay: bool) -> Shelf:
        key = kind_of_call, is_for_replay
        return self._shelves.get(key) or self._shelves.setdefault(key, Shelf(is_for_replay))

    def add_graph(
        self, shelf: Shelf, arguments: Arguments, given: Sequence[Tensor], cached: Sequence[Tensor]
    ) -> BlockGraph:
        """`given` are the tensors among the arguments, and `cached` those in the block's layer of the cache."""
        shelf.check_room(arguments)
        if self._traces >= _MOST_GRAPHS_OF_A_BUILD:
            raise Refusal(f"it has been called in more than {_MOST_GRAPHS_OF_A_BUILD} ways", tries_parts=False)
        self._traces += 1
        module, lengths = arguments["module"], given[0].shape[:-1]
        function = tracing.new_function(self._name, type(module).forward)
        symbolic_axes = [(tensor, varying_axes(tensor, lengths)) for tensor in dict.fromkeys([*given, *cached])]
        with leaving_no_garbage():  # Dynamo's cycles would keep the block's weights after the model is dropped
            call = module, arguments["args"], arguments["kwargs"]
            trace = tracing.trace(function, call, symbolic_axes, shelf.is_for_replay)
        graph = BlockGraph(function, trace, sizes.bytes_of(given[0]))
        shelf.graphs = [*shelf.graphs, graph]
        return graph
