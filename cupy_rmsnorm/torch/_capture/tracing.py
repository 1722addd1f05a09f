"""Making one graph of a block with Dynamo, and accepting it only if running it eagerly means what the block means.

The graph is not left in Dynamo's cache to be found again. We keep its guards and its code, so that a call costs no
frame hook, a recomputation can run the very graph that its forward ran, and no setting of Dynamo's applies later.
"""

import builtins
import contextlib
import dataclasses
import logging
import math
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.nn import Module

from .._dispatch import internals
from .._fusion import fuse, inductor
from .._fusion.attention import attend_in_place
from .._fusion.memory import inputs_memory, written_memory
from .._fusion.operations import NodeKind, kind_of, launches_kernel, name_of
from .._fusion.overwriting import keep_inputs_for_backward
from .._fusion.values import is_tensor, value
from .._patch.classes import capturing
from .._patch.patched import STATE
from .._patch.report import Finding
from . import modes
from .premises import CachedAnswer, Premises, ask_cache, is_unchanging
from .refusal import Refusal

_log = logging.getLogger("cupy_rmsnorm")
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


class _Traced(BaseException):
    """Stops the call that was traced before its graph runs."""


class _Tracer:
    def __init__(self, is_for_replay: bool) -> None:
        self._is_for_replay = is_for_replay
        self.code: dict[types.CodeType, dict[str, Any]] = {}
        self._answers: list[CachedAnswer] = []
        self.trace: Trace | None = None
        self.objection: str | None = None

    def example_argument(self, node: Node, given: object) -> object:
        """With it, layers that differ in a probability or a scale share a graph."""
        if len(node.graph.nodes) > _MOST_NODES:
            self.refuse(f"it runs more than {_MOST_NODES} operations")
        if isinstance(given, torch.SymFloat) and name_of(node) in _BLIND_TO_FLOATS:
            known = internals.example_float(given)
            return given if known is None else known
        return given

    def cached_answer(self, function: object, args: Sequence[object] | None, kwargs: dict[str, object]) -> object:
        try:
            self._answers.append(ask_cache(function, args, kwargs))
        except Refusal as refusal:
            self.refuse(refusal.reason)
        return self._answers[-1].answer

    def refuse(self, objection: str) -> NoReturn:
        """Dynamo wraps the exception in one of its own, so the reason is kept here."""
        self.objection = self.objection or objection
        raise RuntimeError(objection)

    def backend(self, module: GraphModule, _: Sequence[object]) -> Callable[..., NoReturn]:
        graph = module.graph
        inductor.take_marks(graph)
        if internals.trace_drew_python_random_numbers():
            self.refuse("it draws random numbers with Python's `random`")
        for node in graph.nodes:
            if kind_of(node) in (NodeKind.UNKNOWN, NodeKind.TRANSFORM):
                self.refuse(_objection_to(node))
        is_random = any(kind_of(node) is NodeKind.RANDOM for node in graph.nodes)
        can_run_again = not (is_random or written_memory(graph.nodes) & inputs_memory(graph))
        # Where an assumption fails, the block's own forward must be able to start afresh.
        if not can_run_again and any(kind_of(node) is NodeKind.ASSUMPTION for node in graph.nodes):
            self.refuse("what it does depends on a tensor's values")
        launches = sum(map(launches_kernel, graph.nodes))
        findings = fuse(graph, runs_eagerly=True)
        saved = launches - sum(map(launches_kernel, graph.nodes))
        if self._is_for_replay:
            attend_in_place(graph)
        largest_fused = _largest_fused(graph)
        keep_inputs_for_backward(graph)
        modes.track(graph)
        self.trace = Trace(
            module=GraphModule(module, graph),  # Dynamo's own module would put off writing its code
            code=[*self.code.items()],
            premises=Premises(self.code.items(), self._answers),
            findings=findings,
            launches_saved=saved,
            largest_fused=largest_fused,
            can_run_again=can_run_again,
        )
        return _stop


def _largest_fused(graph: Graph) -> int:
    results = [each for node in graph.nodes if kind_of(node) is NodeKind.OURS for each in (node, *node.users)]
    ours = [
        each for each in results if is_tensor(each) and (kind_of(each) is NodeKind.OURS or name_of(each) == "getitem")
    ]
    return max((math.prod(value(each).shape) * value(each).dtype.itemsize for each in ours), default=0)


def _takes_eager_branches(module_name: str) -> bool:
    return module_name.partition(".")[0] not in _KNOW_OF_THE_TRACE


def _can_change(source: str) -> bool:
    """Half of a block's guards would be on this package's own code, and on the insides of its norms' verdicts.

    The first does not change, and a norm's `identity` stands for the second. What a verdict watches outside does.
    """
    if f".{STATE}" in source:
        return source.endswith((".identity", STATE)) or "._outside" in source or ".forward" in source
    return "__import_cupy_rmsnorm" not in source or "].torch" in source


def _stop(*_: object) -> NoReturn:
    raise _Traced


def _objection_to(node: Node) -> str:
    plain_words = internals.HIGHER_ORDER_NAMES | {"cupy_rmsnorm::block": "one of te's blocks"}
    return f"it calls {plain_words.get(name_of(node), name_of(node))}, which a graph cannot repeat exactly"


_tracers: list[_Tracer] = []  # Dynamo's lock lets only one thread trace


@internals.constant_under_dynamo
def refuse_trace(objection: str) -> None:
    """For code that is being traced. Dynamo runs this at once."""
    _tracers[-1].refuse(objection)


def _call(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The mark keeps the graph from being empty, in which case Dynamo would run the call without asking the backend."""
    inductor.mark("")
    return own_forward(module, *args, **kwargs)  # type: ignore[name-defined]  # noqa: F821


def new_function(name: str, own_forward: Callable[..., Any]) -> types.FunctionType:
    """Dynamo keeps a graph with a function's code and globals, and the sizes that have changed with its name."""
    names = {"__name__": __name__, "__builtins__": vars(builtins), "inductor": inductor, "own_forward": own_forward}
    return types.FunctionType(_call.__code__.replace(co_name=name), names)


def trace(
    function: types.FunctionType,
    call: tuple[Module, tuple[Any, ...], dict[str, Any]],
    symbolic_axes: Sequence[tuple[Tensor, Sequence[int]]],
    is_for_replay: bool,
) -> Trace:
    """Nothing of the block runs, and nothing is changed. Raises a Refusal if no graph can stand for the call."""
    if internals.dynamo_is_disabled():
        raise Refusal("Dynamo is disabled, as by TORCH_COMPILE_DISABLE", tries_parts=False)
    tracer, options = _Tracer(is_for_replay), internals.keeping_guards(_can_change)
    try:
        with _tracing(tracer, symbolic_axes):
            torch.compile(function, backend=tracer.backend, fullgraph=True, options=options)(*call)
    except _Traced:
        found, tracer.trace = tracer.trace, None  # Dynamo keeps the backend, and so the tracer
        assert found is not None
        return found
    except Exception as error:  # Dynamo raises many kinds, and passes on those of the code that it traces
        _log.debug("could not capture %s", type(call[0]).__name__, exc_info=True)
        objection = tracer.objection or _in_plain_words(error)
    else:
        objection = "Dynamo ran it without tracing it"
    raise Refusal(f"it could not be captured whole: {objection}")


@contextlib.contextmanager
def _tracing(tracer: _Tracer, symbolic_axes: Sequence[tuple[Tensor, Sequence[int]]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        # The user has compiled nothing, so Dynamo's advice would only puzzle them.
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(internals.dynamo_settings(_SYMBOLIC_INTS))
        stack.enter_context(internals.calling_as_eager(_takes_eager_branches))
        stack.enter_context(internals.changing_example_arguments(tracer.example_argument))
        stack.enter_context(
            internals.answering_cached_calls(lambda name: not is_unchanging(name), tracer.cached_answer)
        )
        stack.enter_context(internals.logging_once_at_once())
        stack.enter_context(internals.noting_traced_code(tracer.code.__setitem__))
        stack.enter_context(capturing())
        for tensor, axes in symbolic_axes:
            stack.enter_context(internals.symbolic_axes(tensor, axes))
        if not _log.isEnabledFor(logging.DEBUG):
            stack.enter_context(internals.dynamo_kept_quiet())
        _tracers.append(tracer)
        stack.callback(_tracers.pop)
        yield


def _in_plain_words(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    if any(words in first_line.lower() for words in ("data-dependent", "data dependent", "dynamic shape operator")):
        return "what it does depends on a tensor's values"
    return f"Dynamo cannot trace it ({first_line[:120]})"
