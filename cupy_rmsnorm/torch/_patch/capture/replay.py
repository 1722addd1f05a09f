"""With cuda_graphs=True: running the pieces of a block's graph from CUDA graphs.

A CUDA graph holds addresses. Weights are read where they lie, so a recording serves only while they lie there. Every
other input is copied in, and whatever outlives the call is copied out.
"""

import collections
import contextlib
import functools
import operator
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ..._dispatch import internals
from ..._dispatch.internals import example_of
from ..garbage import no_collection
from ..report import Record
from . import pieces
from .pieces import Cut, Inputs

MOST_RECORDINGS = 8  # that a block keeps. The one that was used longest ago makes room
RECENT_CALLS = 4  # a shape is recorded when it comes again within this many calls of a block
_REPLAYS_THAT_PAY = 16  # for a recording. Beyond its first eight, a block must have earned each new one
_MOST_COPIED_BYTES = 8 << 20
FIRST_CALL = "its shapes, or its weights' addresses, were new. They are recorded when they come again"
NEEDS_GRADIENT = "the call needed a gradient"
_capturing = threading.Lock()
_recent_threads: collections.deque[int] = collections.deque(maxlen=256)  # of the last calls of any model's blocks


class NotReplayed(Exception):
    """Says why, in the report's words."""


class Lane:
    """Where one model's graphs run on one stream. They run one after another, so they can share a memory pool."""

    def __init__(self, device: torch.device, stream: int) -> None:
        self.lock = threading.Lock()  # another thread's copies must not come between this one's and its replay
        self._side_stream = _side_stream(device, stream)
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def random_offset(self) -> int:
        """It moves whenever any thread draws from the device's default generator."""
        return torch.cuda.default_generators[self._side_stream.device.index].get_offset()

    def record(self, function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Callable[[], None], Any]:
        """A function that replays the call, and the results that each replay writes."""
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._side_stream.device)
        # A pool ends with its last graph, so that one is held meanwhile.
        other = next(iter(self._graphs), None)
        with _capturing, _fit_to_capture(), torch.cuda.stream(self._side_stream):
            self._side_stream.wait_stream(stream)
            function(*arguments)  # libraries make their plans and workspaces for a stream on first use
            stream.wait_stream(self._side_stream)
            graph.capture_begin(pool=other.pool() if other else None, capture_error_mode="thread_local")
            try:
                results = function(*arguments)
            finally:
                graph.capture_end()
        self._graphs.add(graph)
        return graph.replay, results


@functools.cache
def _side_stream(device: torch.device, stream: int) -> torch.cuda.Stream:
    """A graph keeps using the GEMMs' workspace of the stream that captured it, so each stream has its own."""
    return torch.cuda.Stream(device, priority=-1)  # torch hands out the usual priority's streams again and again


@contextlib.contextmanager
def _fit_to_capture() -> Iterator[None]:
    """Autocast's copies of the weights die with its `with`. Collecting a CUDA graph would end the capture."""
    with no_collection(), contextlib.ExitStack() as stack:
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        yield


def note_thread() -> None:
    _recent_threads.append(threading.get_ident())


def can_replay(device: torch.device) -> bool:
    return device.type == "cuda"


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Recording:
    """One block's pieces, for one set of shapes and addresses. Its first call records each piece as it comes."""

    def __init__(self, cut: Cut, weights: frozenset[Node], lane: Lane) -> None:
        self._cut, self._weights, self._lane = cut, weights, lane
        self._held: dict[Node, Any] = {}  # where each value lies that a piece has read or written
        # For each piece: which of its arguments are copied in and where to, its replay, and its results.
        self._steps: list[tuple[list[int], list[Tensor], Callable[[], None], tuple[Any, ...]]] = []

    def run(self, number: int, *arguments: Any) -> tuple[Any, ...]:
        if number == len(self._steps):
            self._record(self._cut.pieces[number], arguments)
        positions, buffers, replay, results = self._steps[number]
        if buffers:
            internals.copy_each(buffers, [arguments[position] for position in positions])
        replay()
        return results

    def _record(self, piece: pieces.Piece, arguments: Sequence[Any]) -> None:
        positions, buffers, fixed = [], [], []
        for position, (source, argument) in enumerate(zip(piece.sources, arguments, strict=True)):
            if source not in self._held and source not in self._weights and isinstance(argument, Tensor):
                positions.append(position)
                buffers.append(self._held.setdefault(source, _buffer_like(argument)))
            fixed.append(self._held.get(source, argument))
        replay, results = self._lane.record(piece.forward, fixed)
        self._held.update(zip(piece.results, results, strict=True))
        self._steps.append((positions, buffers, replay, results))


def _buffer_like(tensor: Tensor) -> Tensor:
    """A copy that lies in memory as the tensor does, if that has no element twice: a GEMM's bits can depend on it."""
    is_expanded = any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if is_expanded or _span_bytes(tensor) > _MOST_COPIED_BYTES:
        return tensor.clone()
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _span_bytes(tensor: Tensor) -> int:
    return (
        sum(size * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)
        * tensor.itemsize
    )


class Replayable:
    """A graph that blocks share, cut into pieces once it has run."""

    def __init__(self, module: GraphModule, inputs: Inputs, forward: Callable[..., Any]) -> None:
        self.forward, self._module, self._inputs = forward, module, inputs
        self.weights = frozenset(inputs.weights)
        self.cut: Cut | None = None
        is_recorded = any(getattr(example_of(node), "grad_fn", None) for node in module.graph.nodes)
        self.objection = NEEDS_GRADIENT if is_recorded or (torch.is_grad_enabled() and _has_leaves(module)) else None

    def rehearse(self, inputs: Sequence[Any]) -> Any:
        result, waiting = pieces.rehearsed(self._module, inputs)
        cut = pieces.cut(self._module, self._inputs, waiting)
        read = {source for piece in cut.pieces for source in piece.sources}
        placeholders = self._module.graph.find_nodes(op="placeholder")
        positions = [position for position, node in enumerate(placeholders) if node in read]
        tensors = [position for position in positions if isinstance(inputs[position], Tensor)]
        weights = [position for position in tensors if placeholders[position] in self.weights]
        self._weights_of = _items_at(weights)
        self._copied_of = _items_at([position for position in tensors if position not in weights])
        self._numbers_of = _items_at([position for position in positions if position not in tensors])
        if not cut.pieces:
            self.objection = "too little of it can be captured"
        self.cut = cut
        return result

    def key_of(self, inputs: Sequence[Any]) -> Hashable:
        """All that a recording takes for granted, beyond what the graph's guards hold."""
        shapes = tuple([(each.shape, each.stride()) for each in self._copied_of(inputs)])
        addresses = tuple(map(Tensor.data_ptr, self._weights_of(inputs)))
        return self, torch.is_inference_mode_enabled(), shapes, self._numbers_of(inputs), addresses

    def check_sizes(self, inputs: Sequence[Any]) -> None:
        if any(each.nbytes > _MOST_COPIED_BYTES for each in self._copied_of(inputs)):
            raise NotReplayed("an argument is too large to copy for each call")


def _has_leaves(module: GraphModule) -> bool:
    return any(getattr(example_of(node), "requires_grad", False) for node in module.graph.find_nodes(op="placeholder"))


def _items_at(positions: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda values: tuple([values[position] for position in positions])


class Replays:
    """The recordings of one block."""

    def __init__(self, device: torch.device, lanes: dict[Hashable, Lane], record: Record) -> None:
        self.device, self._lanes, self._record = device, lanes, record
        self._stream = internals.stream_function(device)
        self._recordings: collections.OrderedDict[Hashable, Recording] = collections.OrderedDict()
        self._recent: collections.deque[Hashable] = collections.deque(maxlen=RECENT_CALLS)
        self._random_offset = self._calls_since_a_draw = 0  # as seen by the calls that had no recording
        self._credit: float = MOST_RECORDINGS * _REPLAYS_THAT_PAY

    def run(self, graph: Replayable, *inputs: Any) -> Any:
        try:
            return self._replayed(graph, inputs)
        except NotReplayed as reason:
            self._record.not_replayed[str(reason)] += 1
        return graph.forward(*inputs)

    def _replayed(self, graph: Replayable, inputs: Sequence[Any]) -> Any:
        if is_capturing(self.device):
            raise NotReplayed("you were capturing a CUDA graph of your own")
        if graph.objection:
            raise NotReplayed(graph.objection)
        if graph.cut is None:
            self._record.not_replayed[FIRST_CALL] += 1
            return graph.rehearse(inputs)
        stream = self._stream()
        lane = self._lanes.get((self.device, stream))
        lane = lane or self._lanes.setdefault((self.device, stream), Lane(self.device, stream))
        with lane.lock:
            key = stream, graph.key_of(inputs)
            recording = self._recordings.get(key)
            if recording is None:
                return self._recorded(graph, graph.cut, inputs, key, lane)
            self._recordings.move_to_end(key)
            self._credit += 1
            self._record.replayed += 1
            return graph.cut.forward(recording, *inputs)

    def _others_may_draw(self, lane: Lane) -> bool:
        """While torch captures a graph, a random draw on any other thread raises an error there."""
        offset, threads = lane.random_offset(), len(set(_recent_threads))
        self._calls_since_a_draw = self._calls_since_a_draw + 1 if offset == self._random_offset else 0
        self._random_offset = offset
        return threads > 1 and self._calls_since_a_draw < threads  # each may call this block once between its draws

    def _recorded(self, graph: Replayable, cut: Cut, inputs: Sequence[Any], key: Hashable, lane: Lane) -> Any:
        others_may_draw = self._others_may_draw(lane)
        if key not in self._recent:
            self._recent.append(key)
            raise NotReplayed(FIRST_CALL)
        if others_may_draw:
            raise NotReplayed("several threads were running, with random numbers. Run each shape on one thread first")
        if self._credit < _REPLAYS_THAT_PAY:
            self._credit += 0.01  # so that a block whose calls have settled is recorded in the end
            raise NotReplayed("its shapes or its weights' addresses change too often for a recording to pay")
        graph.check_sizes(inputs)
        self._credit -= _REPLAYS_THAT_PAY
        if len(self._recordings) == MOST_RECORDINGS:
            self._recordings.popitem(last=False)
        recording = Recording(cut, graph.weights, lane)
        result = cut.forward(recording, *inputs)
        self._recordings[key] = recording
        self._record.replayed += 1
        self._record.replays.setdefault(cut.summary)
        return result
