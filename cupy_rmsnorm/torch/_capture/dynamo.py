"""The only door to Dynamo. Each function says why it needs what is private there, and any failure is a `Refusal`.

`torch.compile` alone would not do. It keeps its graphs in a cache with the user's limits and settings, hooks every
frame, and gives the traced code the answers that compiled code gets, where a block must mean what it means eagerly.
So Dynamo only traces for us. We take the guards and the code that it makes, and run both ourselves.
"""

import contextlib
import inspect
import logging
import os
import types
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Protocol
from unittest import mock

import torch
import torch._dynamo
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import Module

from .._dispatch.internals import PLAIN_TYPES
from .._fusion.operations import counts_as_plain
from .refusal import Refusal, summary_of

_log = logging.getLogger("cupy_rmsnorm")
_NOT_THE_MODELS = tuple(f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, Path(__file__).parents[2]))
SymbolicAxes = Sequence[tuple[Tensor, Sequence[int]]]


class StandIn(NamedTuple):
    """`function(path, module, *args, **kwargs)` stands for a call of the module."""

    function: Any
    path: str


class Listener(Protocol):
    """What a trace asks of the code that has started it."""

    objection: str | None  # why one of these methods has stopped the trace. Dynamo hides the exception in its own

    def listening(self) -> contextlib.AbstractContextManager[None]:
        """It is entered for the time of the trace, during which no other thread traces."""

    def takes_eager_branches(self, module_name: str) -> bool:
        """Whether code of that module hears no when it asks if it is being compiled."""

    def inside(self, module: Module) -> contextlib.AbstractContextManager["StandIn | None"]:
        """It is entered for each call of a module, and gives what to trace in place of that call, if anything."""

    def note_code(self, code: types.CodeType, names: dict[str, Any]) -> None:
        """Gets the code and the globals of each function that Dynamo steps through."""

    def answers_caches_of(self, module_name: str | None) -> bool:
        """Whether `cached_answer` is asked for that module's functions under `functools.lru_cache`."""

    def cached_answer(self, function: object, args: Sequence[object] | None, kwargs: dict[str, object]) -> object:
        """The constant that stands for the call. `args` is None if any argument is no constant."""

    def example_argument(self, node: Node, given: object) -> object:
        """The argument with which Dynamo works out the node's example. The graph keeps the true one."""

    def needs_guard(self, source: str) -> bool:
        """Whether what a guard reads can change. `source` is the expression that reads it."""

    def take_graph(self, module: GraphModule, inputs: Sequence[object]) -> None:
        """Gets the finished graph, and the tensors and numbers that its placeholders stand for."""


class _Traced(BaseException):
    """Stops the call that was traced before its graph runs."""


def trace(
    function: types.FunctionType,
    arguments: Sequence[object],
    listener: Listener,
    symbolic_axes: SymbolicAxes,
    symbolic_ints: str,
) -> None:
    """Traces `function(*arguments)` and hands the graph to the listener. None of the function runs.

    `symbolic_axes`, and the ints whose sources match the pattern `symbolic_ints`, are symbols from the start.
    """

    def backend(module: GraphModule, inputs: Sequence[object]) -> Callable[..., NoReturn]:
        listener.take_graph(module, inputs)
        return _stop

    with _refusing_failures(), contextlib.ExitStack() as stack:
        if torch._dynamo.config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1":
            raise Refusal("Dynamo is disabled, as by TORCH_COMPILE_DISABLE", tries_parts=False)
        # The user has compiled nothing, so Dynamo's warnings would only puzzle them. Even reading a setting may warn.
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(pinned_settings(symbolic_ints))
        stack.enter_context(listener.listening())
        stack.enter_context(_kept_quiet())
        for patch in (
            _calling_as_eager,
            _standing_in_for_modules,
            _noting_code,
            _answering_cached_calls,
            _changing_example_arguments,
        ):
            stack.enter_context(patch(listener))
        stack.enter_context(_logging_once_at_once())
        for tensor, axes in symbolic_axes:
            stack.enter_context(_with_symbolic_axes(tensor, axes))
        try:
            torch.compile(function, backend=backend, fullgraph=True, options=_guard_options(listener))(*arguments)
        except _Traced:
            return
        except Exception as error:  # Dynamo raises many kinds, and passes on those of the code that it traces
            _log.debug("could not capture %s", function.__name__, exc_info=True)
            objection = listener.objection or _in_plain_words(error)
        else:
            objection = "torch's compiler is set to skip its forward"
    raise Refusal(f"it could not be captured whole: {objection}")


def _stop(*_: object) -> NoReturn:
    raise _Traced


def _in_plain_words(error: Exception) -> str:
    """Which line of the model's code is the cause. Dynamo's own words come last, for looking them up."""
    first_line = summary_of(error)
    frames = [
        each for each in getattr(error, "real_stack", None) or () if not each.filename.startswith(_NOT_THE_MODELS)
    ]
    where = f"line {frames[-1].lineno} of {os.path.basename(frames[-1].filename)}" if frames else "its code"
    if any(words in first_line.lower() for words in ("data-dependent", "data dependent", "dynamic shape operator")):
        return f"what it does depends on a tensor's values, in {where}"
    return f'{where} does something that a graph cannot hold (torch calls that "{first_line}")'


@contextlib.contextmanager
def _refusing_failures() -> Iterator[None]:
    """Any version of torch may lack or change a private name."""
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        _log.debug("Dynamo is not as this version of cupy_rmsnorm expects", exc_info=True)
        raise Refusal.of_failure(error) from None


@_refusing_failures()
def has_drawn_python_random_numbers() -> bool:
    """Ask it from `take_graph`. Dynamo passes such numbers in as tensors, so the graph itself does not show them."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return bool(InstructionTranslator.current_tx().output.random_calls)


@_refusing_failures()
def sources_written() -> list[str]:
    """Ask it during a trace. An expression for each object from before the call that the code has changed so far.

    Dynamo repeats such writes only after the graph has run, and shows them only in its list of side effects.
    """
    from torch._dynamo.symbolic_convert import InstructionTranslator

    changed = InstructionTranslator.current_tx().output.side_effects._get_modified_vars()
    names = [each.source.name for each in changed if each.source is not None]
    return [name() if callable(name) else name for name in names]  # it is a method before torch 2.10


@_refusing_failures()
def sources_read() -> list[str]:
    """Ask it from `take_graph`. An expression for each value that the trace has read, which only its guards list."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return [guard.name for guard in InstructionTranslator.current_tx().output.guards]


# ---- Settings. Our graphs rest on them, so the user's own must not apply while we trace.

_KEPT_AS_THE_USER_SET_THEM = ("disable", "verbose")
_SETTINGS = {
    "allow_unspec_int_on_nn_module": True,  # so that layers which differ in an int share a graph
    "specialize_float": False,
    "specialize_int": False,
    "automatic_dynamic_shapes": True,
    "assume_static_by_default": True,
    "skip_tensor_guards_with_matching_dict_tags": False,  # a parameter can change while its module's dict does not
    "rewrite_assert_with_torch_assert": False,
    "trace_numpy": False,
    "suppress_errors": False,
    "fake_tensor_cache_enabled": False,  # with symbolic sizes, filling it takes as long as the work that it saves
    "optimize_ddp": False,  # only a compiled backward needs its graph cut at DDP's buckets
}
# A version of torch that lacks one of these also lacks the behaviour that it turns off.
_LATER_SETTINGS = {
    "use_recursive_dict_tags_for_guards": False,
    "enable_dynamo_decompositions": False,
    "record_runtime_overhead": False,
    "run_gc_after_compile": False,  # it would make the trace's garbage too old for the quick collection that follows
}
_LOGGERS = ("torch._dynamo", "torch._subclasses", "torch.fx.experimental")
_MARKS = "_dynamo"  # the names of Dynamo's attributes on a tensor contain this


@contextlib.contextmanager
def pinned_settings(symbolic_ints: str) -> Iterator[None]:
    """Our settings, and Dynamo's defaults for the rest. Its lock keeps other threads from compiling with them."""
    from torch.fx.experimental import _config as shapes

    config = torch._dynamo.config
    later = {name: value for name, value in _LATER_SETTINGS.items() if hasattr(config, name)}
    with (
        torch._dynamo.convert_frame.compile_lock,
        _pinned(config, _SETTINGS | later),
        _pinned(shapes, {"use_duck_shape": False}),  # two sizes that happen to be equal must not be one symbol
        _pinned(torch.compiler.config, {"dynamic_sources": symbolic_ints}),
        torch.compiler.set_stance("default"),
    ):
        yield


def _pinned(config: Any, ours: Mapping[str, object]) -> contextlib.AbstractContextManager[object]:
    """Only the private `_config` has the defaults."""
    changed = {
        name: entry.default
        for name, entry in config._config.items()
        if not entry.alias and name not in _KEPT_AS_THE_USER_SET_THEM and getattr(config, name) != entry.default
    }
    return config.patch({**changed, **ours})  # type: ignore[no-any-return]


@contextlib.contextmanager
def _kept_quiet() -> Iterator[None]:
    """Dynamo and its fake tensors log a failed trace as a warning or an error. That is shown only at DEBUG."""
    with contextlib.ExitStack() as stack:
        if not _log.isEnabledFor(logging.DEBUG):
            for name in [name for name in logging.root.manager.loggerDict if name.startswith(_LOGGERS)]:
                logger = logging.getLogger(name)
                stack.callback(setattr, logger, "disabled", logger.disabled)
                logger.disabled = True
        yield


@contextlib.contextmanager
def _with_symbolic_axes(tensor: Tensor, axes: Sequence[int]) -> Iterator[None]:
    """Dynamo reads this from attributes of the tensor. That is the user's, so it gets its own attributes back."""
    attributes = vars(tensor)
    own = {name: attributes.pop(name) for name in list(attributes) if _MARKS in name}
    try:
        torch._dynamo.maybe_mark_dynamic(tensor, list(axes))
        yield
    finally:
        for name in [name for name in attributes if _MARKS in name]:
            del attributes[name]
        attributes.update(own)


# ---- Patches of Dynamo's interpreter, which has no hooks. They last for one trace, under its lock.


def _calling_as_eager(listener: Listener) -> contextlib.AbstractContextManager[object]:
    """Libraries take other branches when they are compiled, with other masks or roundings than their eager ones."""
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase
    from torch._dynamo.variables import ConstantVariable, TorchInGraphFunctionVariable

    questions = [torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling, torch.compiler.is_exporting]
    questions += [torch._utils.is_compiling, torch._dynamo.external_utils.is_compiling]
    call = InstructionTranslatorBase.call_function

    def call_as_eager(frame: Any, function: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        called, caller = getattr(function, "value", None), frame.f_globals.get("__name__") or ""
        if any(called is each for each in questions) and listener.takes_eager_branches(caller):
            frame.push(ConstantVariable.create(False))
        elif called is torch._dynamo.mark_static_address and len(args) == 1 and not kwargs:
            call(frame, TorchInGraphFunctionVariable(mark_static_address), args, kwargs)
        elif torch.__version__ < "2.11" and _is_callable_object(function):
            # These versions would guard on its address, and each layer has its own attention processor.
            frame.push(function.call_method(frame, "__call__", args, kwargs))
        else:
            call(frame, function, args, kwargs)

    return mock.patch.object(InstructionTranslatorBase, "call_function", call_as_eager)


@counts_as_plain
def mark_static_address(tensor: Tensor) -> None:
    """An eager cache marks its memory for a later torch.compile. Dynamo refuses to trace that, so this node does it."""
    if type(tensor) in PLAIN_TYPES:  # and not the trace's example
        torch._dynamo.mark_static_address(tensor)


def _is_callable_object(variable: Any) -> bool:
    is_object = type(variable.realize()) is torch._dynamo.variables.UserDefinedObjectVariable
    return is_object and inspect.isfunction(inspect.getattr_static(type(variable.value), "__call__", None))


def _standing_in_for_modules(listener: Listener) -> contextlib.AbstractContextManager[object]:
    """Dynamo would trace a module's hooks and all of its code, and does not say in which module it has failed."""
    from torch._dynamo.variables import ConstantVariable, UserFunctionVariable
    from torch._dynamo.variables.nn_module import UnspecializedNNModuleVariable, record_nn_module_stack

    call = UnspecializedNNModuleVariable.call_function

    def call_or_stand_in(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        with listener.inside(self.value) as stand_in:
            if stand_in is None:
                return call(self, tx, args, kwargs)
            arguments = [ConstantVariable.create(stand_in.path), self, *args]
            with record_nn_module_stack(str(id(self.value)), self.get_nn_module_stack_source(), tx, self.value):
                return UserFunctionVariable(stand_in.function).call_function(tx, arguments, kwargs)

    return mock.patch.object(UnspecializedNNModuleVariable, "call_function", call_or_stand_in)


def _noting_code(listener: Listener) -> contextlib.AbstractContextManager[object]:
    """Dynamo does not guard which function a global name stands for, so we must know the code to do that."""
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase

    run = InstructionTranslatorBase.run

    def note_and_run(frame: Any) -> Any:
        listener.note_code(frame.f_code, frame.f_globals)
        return run(frame)

    return mock.patch.object(InstructionTranslatorBase, "run", note_and_run)


def _answering_cached_calls(listener: Listener) -> contextlib.AbstractContextManager[object]:
    """Dynamo would trace through `functools.lru_cache`, and so run on every call what eager code runs once."""
    from torch._dynamo.variables import ConstantVariable
    from torch._dynamo.variables.functions import WrapperUserFunctionVariable

    call = WrapperUserFunctionVariable.call_function

    def call_or_answer(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        function = self.wrapper_obj
        if not (hasattr(function, "cache_info") and listener.answers_caches_of(function.__module__)):
            return call(self, tx, args, kwargs)
        is_method = hasattr(self, "obj")  # in later versions, its object is among the arguments
        if is_method or not all(each.is_python_constant() for each in (*args, *kwargs.values())):
            return listener.cached_answer(function, None, {})
        constants = [each.as_python_constant() for each in args]
        named = {name: each.as_python_constant() for name, each in kwargs.items()}
        return ConstantVariable.create(listener.cached_answer(function, constants, named))

    return mock.patch.object(WrapperUserFunctionVariable, "call_function", call_or_answer)


def _logging_once_at_once() -> contextlib.AbstractContextManager[object]:
    """Dynamo refuses a logger's methods. `logger.warning_once(text)` acts only once, so it is called while tracing."""
    from torch._dynamo.variables import ConstantVariable
    from torch._dynamo.variables.misc import LoggingLoggerVariable

    call = LoggingLoggerVariable.call_method

    def call_or_log(self: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if not name.endswith("_once") or kwargs or not all(each.is_python_constant() for each in args):
            return call(self, tx, name, args, kwargs)
        getattr(self.value, name)(*(each.as_python_constant() for each in args))
        return ConstantVariable.create(None)

    return mock.patch.object(LoggingLoggerVariable, "call_method", call_or_log)


def _changing_example_arguments(listener: Listener) -> contextlib.AbstractContextManager[object]:
    """Working out an example fixes a symbolic float, and layers that differ in one would each need a graph."""
    run_node = torch._dynamo.utils.run_node

    def run_changed(
        tracer: object, node: Node, args: Sequence[object], kwargs: Mapping[str, object], module: object
    ) -> object:
        changed_args = tuple(listener.example_argument(node, each) for each in args)
        changed_kwargs = {name: listener.example_argument(node, each) for name, each in kwargs.items()}
        return run_node(tracer, node, changed_args, changed_kwargs, module)

    return mock.patch.object(torch._dynamo.utils, "run_node", run_changed)


# ---- What a trace leaves: its guards and its code. Dynamo shows both only in the entry of its cache.

# Python's builtins, Dynamo's stand-ins for them, and the dicts that `has_global_hooks` reads.
_UNCHANGING_SOURCES = ("__builtins_dict_", "_dynamo_dot_polyfills", "_dot_module']._global_")


def _guard_options(listener: Listener) -> dict[str, Any] | None:
    """torch.compile's options for dropping the guards that cannot fail, which would take half of a call's time."""

    def is_kept(guard: Any) -> bool:
        if guard.guard_type == "DUPLICATE_INPUT" and inspect.ismodule(guard.value):
            return False  # that two files have imported the same module needs no test
        if guard.guard_type == "AUTOGRAD_SAVED_TENSORS_HOOKS":
            return False  # only a compiled backward takes those in
        if "___get_current_stream" in guard.name:
            return False  # a graph that changes streams is refused, so any other runs on whichever is current
        return not any(each in guard.name for each in _UNCHANGING_SOURCES) and listener.needs_guard(guard.name)

    def kept(guards: Sequence[Any]) -> list[bool]:
        return list(map(is_kept, guards))

    # In torch 2.8 a filter makes Dynamo read every guard's source, which raises for a function that `kernels` wraps.
    return {"guard_filter_fn": kept} if torch.__version__ >= "2.9" else None


def _cache_entries(function: types.FunctionType) -> list[Any]:
    return torch._C._dynamo.eval_frame._debug_get_cache_entry_list(function.__code__)


class Guards:
    """Dynamo's test of whether the one trace of a function serves a call."""

    @_refusing_failures()
    def __init__(self, function: types.FunctionType) -> None:
        self._function = function  # the entry lives as long as its code does
        self._manager = _cache_entries(function)[0].guard_manager
        self._knows_its_entry = hasattr(self._manager, "cache_entry")  # the quicker way, which torch 2.16 has not
        self._check: Callable[[Mapping[str, object]], bool] = self._manager.root.check

    def hold(self, arguments: Mapping[str, object]) -> bool:
        """`arguments` are the function's, by name."""
        try:
            return not self.have_lapsed() and self._check(arguments)
        except Exception as error:
            raise Refusal.of_failure(error) from None

    def have_lapsed(self) -> bool:
        """Whether an object that they know by its address has died, or torch.compiler.reset has been called."""
        if self._knows_its_entry:
            return self._manager.cache_entry is None
        entries = _cache_entries(self._function)
        return not entries or entries[0].guard_manager is not self._manager


@_refusing_failures()
def traced_code(function: types.FunctionType, run_graph: Callable[..., Any]) -> Callable[..., Any]:
    """What Dynamo would run for the function: it gathers the inputs, calls `run_graph`, and repeats side effects."""
    (entry,) = _cache_entries(function)
    names = dict(function.__globals__)
    # Dynamo's helper that reads a size hides itself from Dynamo anew on every call, which takes microseconds.
    for name in [name for name, each in names.items() if each is torch._dynamo.utils]:
        names[name] = types.SimpleNamespace(**vars(torch._dynamo.utils) | {"call_size": Tensor.size})
    (graph_name,) = (name for name in entry.code.co_names if name.startswith("__compiled_fn"))
    return types.FunctionType(entry.code, names | {graph_name: run_graph})
