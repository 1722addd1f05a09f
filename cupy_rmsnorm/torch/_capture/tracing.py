"""Making one graph of a block with Dynamo, and accepting it only if running it eagerly means what the block means."""

import builtins
import contextlib
import dataclasses
import math
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch.compiler import is_dynamo_compiling
from torch.fx import Graph, GraphModule, Node
from torch.nn import Module

from .._dispatch.internals import constant_under_dynamo
from .._fusion import inductor
from .._fusion.driver import fuse
from .._fusion.internals import dotted_path, example_float, example_of, is_fixed_size
from .._fusion.log import Finding
from .._fusion.memory import inputs_memory, written_memory
from .._fusion.operations import NodeKind, kind_of, launches_kernel, name_of
from .._fusion.overwriting import keep_inputs_for_backward
from .._fusion.values import is_tensor, place_of, value
from . import dynamo, layer_calls, modes
from .hooks import MOVED_BY_ACCELERATE, HookedModules
from .internals import PLAIN_NAMES
from .marks import STATE, capturing
from .premises import CachedAnswer, Premises, ask_cache, is_unchanging
from .refusal import FailedInLayer, Refusal
from .untraced import SeenCalls, attribute_names

# Ints that differ between layers, or between steps of decoding. Any other becomes a symbol once it has changed.
_SYMBOLIC_INTS = r".*\.(layer_idx|cache_index|cumulative_length|cumulative_length_int)$"
# A larger graph is an unrolled loop, and takes longer to trace than fusing could win back.
_MOST_NODES = 1200
# Torch would fix a float that it passes to one of these, though no size or dtype of the result depends on it.
_BLIND_TO_FLOATS = {
    "bernoulli_",
    "dropout",
    "scaled_dot_product_attention",
    "div",
    "div_",
    "mul",
    "mul_",
    "add",
    "add_",
}
# Every other package takes its eager branches. `kernels` asks only to find the same function in a traceable way.
_KNOW_OF_THE_TRACE = ("torch", "cupy_rmsnorm", "kernels")
# An untraced layer is given none of the block's containers. `kernels` notes in a global which module is running, and
# does so anew for each module that reads it.
_OUT_OF_A_LAYERS_REACH = ("L['args']", "L['kwargs']", "G['__import_kernels_dot_")


class TensorAxis(NamedTuple):
    tensor: int  # its place among the call's tensors
    axis: int


@dataclasses.dataclass
class Trace:
    """A block's graph after the fusion pass."""

    module: GraphModule
    code: list[tuple[types.CodeType, dict[str, Any]]]  # of each function that it stands for, with its globals
    premises: Premises
    findings: list[Finding]
    launches_saved: int  # over plain `patch`
    largest_fused: int  # the bytes of the largest result of one of our calls, in the call that was traced
    can_run_again: bool  # whether a run that raised has left nothing changed
    calls_modules: bool  # whether it has nodes of `layer_calls`
    fixed_sizes: dict[TensorAxis, int]  # of the axes that began as symbols, and that the block's code then fixed


class Request(NamedTuple):
    """All that decides a graph, besides the call itself."""

    symbolic_axes: dynamo.SymbolicAxes
    is_for_replay: bool
    hooked: HookedModules
    untraced: Mapping[str, SeenCalls]  # the layers to call as they are, by path


class _Tracer:
    """A `dynamo.Listener`, which describes its methods."""

    def __init__(self, block: Module, request: Request) -> None:
        self._request = request
        self._modules = {path: module for path, module in block.named_modules() if path}
        self._paths = {id(module): path for path, module in self._modules.items()}
        self.code: dict[types.CodeType, dict[str, Any]] = {}
        self._answers: list[CachedAnswer] = []
        self.trace: Trace | None = None
        self.objection: str | None = None
        self.failed_in: str | None = None  # the path of the module inside which the trace has stopped

    def forget(self) -> None:
        """Dynamo's cache keeps the tracer, which must keep no tensor and no module."""
        self.trace, self._request, self._modules = None, self._request._replace(symbolic_axes=()), {}

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        _tracers.append(self)
        layer_calls.running.layers = self._request.untraced
        try:
            with capturing():
                yield
        finally:
            _tracers.pop()

    def takes_eager_branches(self, module_name: str) -> bool:
        return module_name.partition(".")[0] not in _KNOW_OF_THE_TRACE

    @contextlib.contextmanager
    def inside(self, module: Module) -> Iterator[dynamo.StandIn | None]:
        path, self.failed_in = self._paths.get(id(module)), None  # the block may have caught the last error
        try:
            function = self._stand_in_for(path)
            yield dynamo.StandIn(function, path) if function and path else None
        except Exception:
            self.failed_in = self.failed_in or path
            raise

    def _stand_in_for(self, path: str | None) -> Callable[..., Any] | None:
        if path in self._request.untraced:
            if not all(each.startswith(_OUT_OF_A_LAYERS_REACH) for each in dynamo.sources_written()):
                self.refuse(f"it sets a value before it calls {path}, whose code cannot be traced and may read that")
            return layer_calls.as_it_is
        if path in self._request.hooked.recording:
            return layer_calls.with_recording
        return layer_calls.past_its_hooks if path in self._request.hooked.bypassed else None

    def note_code(self, code: types.CodeType, names: dict[str, Any]) -> None:
        self.code[code] = names

    def answers_caches_of(self, module_name: str | None) -> bool:
        return not is_unchanging(module_name)

    def needs_guard(self, source: str) -> bool:
        """This package's code does not change, and a patched norm's `identity` stands for all that is known of it.

        Only its class's forward, and the globals and closures which that reads, can change without a new identity.
        """
        if f".{STATE}" in source:
            return source.endswith((".identity", STATE)) or "._outside" in source or ".forward" in source
        return "__import_cupy_rmsnorm" not in source or "].torch" in source

    def example_argument(self, node: Node, given: object) -> object:
        if len(node.graph.nodes) > _MOST_NODES:
            self.refuse(f"it runs more than {_MOST_NODES} operations")
        if isinstance(given, torch.SymFloat) and name_of(node) in _BLIND_TO_FLOATS:
            known = example_float(given)
            return given if known is None else known
        return given

    def cached_answer(self, function: object, args: Sequence[object] | None, kwargs: dict[str, object]) -> object:
        try:
            self._answers.append(ask_cache(function, args, kwargs))
        except Refusal as refusal:
            self.refuse(refusal.reason)
        return self._answers[-1].answer

    def refuse(self, objection: str, node: Node | None = None) -> NoReturn:
        self.objection = self.objection or objection
        if node is not None:
            self.failed_in = place_of(node).path
        raise RuntimeError(objection)

    def take_graph(self, module: GraphModule, inputs: Sequence[object]) -> None:
        graph = module.graph
        fixed_sizes = _fixed_sizes(graph, inputs, self._request.symbolic_axes)
        inductor.take_marks(graph)
        self._check_nodes(graph)
        module_calls = layer_calls.nodes_of(graph)
        is_random = any(kind_of(node) is NodeKind.RANDOM for node in graph.nodes)
        writes_an_input = written_memory(graph.nodes, ignored=module_calls) & inputs_memory(graph)
        can_run_again = not (is_random or writes_an_input or self._request.hooked.recording)
        # Where an assumption fails, the block's own forward must be able to start afresh.
        assumption = next((node for node in graph.nodes if kind_of(node) is NodeKind.ASSUMPTION), None)
        if assumption and (module_calls or not can_run_again):
            self.refuse("what it does depends on a tensor's values", assumption)
        launches = sum(map(launches_kernel, graph.nodes))
        findings = fuse(graph, runs_eagerly=True, is_for_replay=self._request.is_for_replay)
        saved = launches - sum(map(launches_kernel, graph.nodes))
        largest_fused = _largest_fused(graph)
        keep_inputs_for_backward(graph)
        modes.track(graph)
        layer_calls.bind(graph)
        self.trace = Trace(
            module=GraphModule(module, graph),  # Dynamo's own module would put off writing its code
            code=[*self.code.items()],
            premises=Premises(self.code.items(), self._answers),
            findings=findings,
            launches_saved=saved,
            largest_fused=largest_fused,
            can_run_again=can_run_again,
            calls_modules=bool(module_calls),
            fixed_sizes=fixed_sizes,
        )

    def _check_nodes(self, graph: Graph) -> None:
        if dynamo.has_drawn_python_random_numbers():
            self.refuse("it draws random numbers with Python's `random`")
        device = self._request.hooked.only_device
        for node in graph.nodes:
            if kind_of(node) in (NodeKind.UNKNOWN, NodeKind.TRANSFORM):
                self.refuse(_objection_to(node), node)
            if device and is_tensor(node) and value(node).shape and value(node).device != device:
                self.refuse(MOVED_BY_ACCELERATE)
        if self._request.untraced and (name := next(self._state_read_from_untraced_layers(), None)):
            self.refuse(f"it reads `{name}`, which a layer whose code cannot be traced may set")

    def _state_read_from_untraced_layers(self) -> Iterator[str]:
        """A graph reads all its inputs first, so it would get the values from before those layers' calls."""
        layers = self._request.untraced
        for path in map(dotted_path, dynamo.sources_read()):
            owner, _, name = path.rpartition(".")
            is_inside_one = any(owner == each or owner.startswith(f"{each}.") for each in layers)
            if is_inside_one and owner in self._modules and name in attribute_names(self._modules[owner]):
                yield path
        # This block's layers may not have run yet, and then lack what the watched ones were given by their first call.
        added = {name for calls in layers.values() for each in calls.values() if each for name in each.new_attributes}
        for code in self.code:
            yield from added.intersection(each for each in (*code.co_names, *code.co_consts) if isinstance(each, str))


def _fixed_sizes(graph: Graph, inputs: Sequence[object], symbolic_axes: dynamo.SymbolicAxes) -> dict[TensorAxis, int]:
    """Dynamo always fixes a size of 0 or 1, so those say nothing about the block and are left out."""
    placeholders = dict(zip(map(id, inputs), graph.find_nodes(op="placeholder"), strict=True))
    return {
        TensorAxis(number, axis): tensor.shape[axis]
        for number, (tensor, axes) in enumerate(symbolic_axes)
        if id(tensor) in placeholders
        for axis in axes
        if tensor.shape[axis] > 1 and is_fixed_size(example_of(placeholders[id(tensor)]).shape[axis])
    }


def _largest_fused(graph: Graph) -> int:
    results = [each for node in graph.nodes if kind_of(node) is NodeKind.OURS for each in (node, *node.users)]
    ours = [
        each for each in results if is_tensor(each) and (kind_of(each) is NodeKind.OURS or name_of(each) == "getitem")
    ]
    return max((math.prod(value(each).shape) * value(each).dtype.itemsize for each in ours), default=0)


def _objection_to(node: Node) -> str:
    plain_words = PLAIN_NAMES | {"cupy_rmsnorm::block": "one of te's blocks"}
    return f"it uses {plain_words.get(name_of(node), name_of(node))}, which a graph cannot repeat exactly"


_tracers: list[_Tracer] = []  # Dynamo's lock lets only one thread trace


@constant_under_dynamo
def refuse_trace(objection: str) -> None:
    """Stops the trace from inside the code that is being traced. Dynamo runs this at once."""
    _tracers[-1].refuse(objection)


def _call(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls the block's own forward. The mark is a node, without which Dynamo would run a block that has none."""
    if not is_dynamo_compiling():  # Dynamo has skipped this frame, and a block that ran here would run twice
        return None
    inductor.mark("")
    return own_forward(module, *args, **kwargs)  # type: ignore[name-defined]  # noqa: F821


def new_function(name: str, own_forward: Callable[..., Any]) -> types.FunctionType:
    """A copy of `_call` for one trace, since Dynamo stores a graph with a function's code.

    Dynamo remembers by the function's name which sizes have changed, so the traces of alike blocks share a name.
    """
    names = {"__name__": __name__, "__builtins__": vars(builtins), "own_forward": own_forward}
    names |= {"inductor": inductor, "is_dynamo_compiling": is_dynamo_compiling}
    return types.FunctionType(_call.__code__.replace(co_name=name), names)


def trace(
    function: types.FunctionType, call: tuple[Module, tuple[Any, ...], dict[str, Any]], request: Request
) -> Trace:
    """Nothing of the block runs, and nothing is changed. Raises a Refusal if no graph can stand for the call."""
    tracer = _Tracer(call[0], request)
    try:
        dynamo.trace(function, call, tracer, request.symbolic_axes, _SYMBOLIC_INTS)
        assert tracer.trace is not None
        return tracer.trace
    except Refusal as refusal:
        if tracer.failed_in and refusal.tries_parts:
            raise FailedInLayer(refusal.reason, tracer.failed_in, [*tracer.code.values()]) from None
        raise
    finally:
        tracer.forget()
