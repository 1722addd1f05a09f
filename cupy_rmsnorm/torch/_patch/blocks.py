"""With fuse=True: which modules are captured, and for which calls."""

import collections
import itertools
import logging
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from .._dispatch import internals
from .._dispatch.kernels import has_kernels
from .classes import FUSION, Swapped, become, keepers_of_forward, renamed, swapped_class
from .fusion import fuse, inductor
from .patched import Patched, refresh
from .reads import is_plain_value
from .report import Entry, Ledger

_LISTS = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential)
_numbers, _capture_numbers = itertools.count(), itertools.count()


class Block(Swapped):
    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (self._unpatched_class,), self.__getstate__()


def _blank(original: type) -> Any:
    """Pickles of fused models name this function, and Fusion."""
    return object.__new__(swapped_class(original, Block, _call))


def _has_norms_below(module: Module) -> bool:
    below = internals.submodules(module)
    return any(isinstance(each, Patched) or getattr(each, "runs_on_cupy_rmsnorm", False) for each in below)


def _holds_repeats(module: Module) -> bool:
    lists = (each for each in module.modules() if isinstance(each, _LISTS))
    counts = (
        collections.Counter(type(item).__name__ for item in each.children() if _has_norms_below(item)) for each in lists
    )
    return any(count > 1 for each in counts for count in each.values())


def _is_wrapper(module: Module) -> bool:
    """Such as FSDP1's, DDP's, a checkpoint's or a compiled module's; or a list that has no forward."""
    is_torchs = type(module).__module__.startswith(("torch.distributed", "torch.nn.parallel", "torch._dynamo"))
    return isinstance(module, _LISTS[:2]) or (is_torchs and len([*module.children()]) == 1)


def _blocks(module: Module, is_listed: bool) -> Iterator[Module]:
    """The outermost items of a list that have norms below them, and no such items that repeat."""
    if is_listed and not (_is_wrapper(module) or _holds_repeats(module)):
        yield module
        return
    for child in filter(_has_norms_below, module.children()):
        yield from _blocks(child, isinstance(module, _LISTS) or (is_listed and _is_wrapper(module)))


class Fusion:
    """What the modules of one model share. A copy starts empty."""

    def __init__(self) -> None:
        self.ledger, self.key = Ledger(), str(next(_numbers))
        self.captures: dict[Any, _Capture] = {}
        inductor.ledgers[self.key] = self.ledger

    def __reduce__(self) -> Any:
        return Fusion, ()

    def mark_graph(self) -> None:
        inductor.install()
        inductor.mark(self.key)

    def take_blocks_of(self, root: Module, excluded: Collection[Module]) -> None:
        """A model without repeated blocks is one."""
        for block in [*_blocks(root, False)] or [*_blocks(root, True)] * _has_norms_below(root):
            self._take(block, excluded)

    def _take(self, module: Any, excluded: Collection[Module] = ()) -> None:
        if "forward" in vars(module) and next(keepers_of_forward(module), None) is None:
            self.note(type(module), "its forward has been replaced")
        elif _is_wrapper(module) or any(each in excluded for each in module.modules()):
            self.open(module, excluded)
        elif getattr(module, FUSION, None) is not self and not isinstance(module, torch.jit.ScriptModule):
            vars(module)[FUSION] = self
            if not isinstance(module, Block):
                become(module, swapped_class(module.__class__, Block, _call))

    def open(self, module: Module, excluded: Collection[Module] = ()) -> None:
        """A block that cannot be captured whole has its parts captured: attention, say, beside a router."""
        for child in filter(_has_norms_below, module.children()):
            self._take(child, excluded)

    def note(self, original: type, why: str) -> None:
        self.ledger[Entry(original.__name__, original.__name__, why)] = False


class _Capture:
    """The graphs of blocks that are built alike and are in one mode."""

    def __init__(self, original: Any, fusion: Fusion) -> None:
        own = original.forward

        def call(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return own(module, *args, **kwargs)

        def backend(graph: torch.fx.GraphModule, inputs: Any) -> Callable[..., Any]:
            for each in graph.modules():
                if isinstance(each, torch.fx.GraphModule):
                    inductor.take_marks(each.graph)
                    fuse(each.graph, fusion.ledger, original.__name__)
                    each.recompile()
            return graph.forward

        code = renamed(call.__code__, f"{original.__name__}_{next(_capture_numbers)}")
        function = types.FunctionType(code, call.__globals__, closure=call.__closure__)
        self.compiling = torch.compile(function, backend=backend, fullgraph=True)
        self.settled = internals.without_new_graphs(function)
        self.has_failed = False


def _call(module: Any, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    fusion = module._cupy_rmsnorm_fusion
    if is_dynamo_compiling():
        module._ask_for_fusion()
    elif fusion is not None and not internals.is_watched():
        tensors, others = _sorted_out([*args, *kwargs.values()])
        if tensors and has_kernels(tensors[0]):
            if not others:
                return _captured(module, original, fusion, args, kwargs, tensors[0].is_cuda)
            fusion.note(original, f"a call with a {type(others[0]).__name__}, which may hold state as a KV cache does")
    return original.forward(module, *args, **kwargs)


def _sorted_out(values: list[Any]) -> tuple[list[Tensor], list[Any]]:
    """The plain tensors, and whatever a block could keep state in. It would need a graph for each layer and step."""
    tensors: list[Tensor] = []
    others: list[Any] = []
    for each in values:
        if isinstance(each, Tensor):
            (tensors if type(each) in internals.PLAIN_TYPES and not each.is_nested else others).append(each)
        elif isinstance(each, tuple) or (isinstance(each, list) and all(isinstance(item, Tensor) for item in each)):
            values += each
        elif isinstance(each, dict):
            values += each.values()
        elif not is_plain_value(each):
            others.append(each)
    return tensors, others


def _captured(module: Any, original: Any, fusion: Fusion, args: Any, kwargs: Any, is_cuda: bool) -> Any:
    below = internals.submodules(module)
    if internals.has_hooks(below):  # Dynamo would miss one that is added later, and trace the others
        fusion.note(original, "a module in it has a hook, so its parts are captured one by one")
        fusion.open(module)
        return original.forward(module, *args, **kwargs)
    for each in below:
        if isinstance(each, Patched):
            refresh(each)

    modes = module.training, torch.is_grad_enabled(), torch.is_autocast_enabled()
    key = original.forward, modes, *[type(each).__name__ for each in below]
    capture = fusion.captures.get(key) or fusion.captures.setdefault(key, _Capture(original, fusion))
    if is_cuda and torch.cuda.is_current_stream_capturing():  # a probe waits for the device
        return capture.settled(module, args, kwargs)
    if capture.has_failed:
        fusion.open(module)
        return capture.settled(module, args, kwargs)
    try:
        with internals.whole_graphs():
            return capture.compiling(module, args, kwargs)
    except internals.capture_errors() as error:
        logging.getLogger("cupy_rmsnorm").debug("could not capture %s", original.__name__, exc_info=True)
        why = str(error).strip().partition("\n")[0]
    # Tracing has changed nothing. If the forward raises too, the call was at fault and the next may be captured.
    fusion.open(module)
    result = original.forward(module, *args, **kwargs)
    capture.has_failed = True
    fusion.note(original, f"it could not be captured whole: {why}")
    return result
