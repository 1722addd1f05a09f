"""One block of a fused model, and the route of each of its calls: a graph, or its own forward."""

import contextlib
import functools
import logging
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, is_grad_enabled
from torch.nn import Module

from ..._spec.projection import MOST_ROWS
from .._decode.step import DecodingStep, running
from .._dispatch import checkpoints, internals
from .._dispatch.kernels import has_kernels
from .._fusion.log import FusionLog
from . import arguments, caches, hooks, own_checkpoints, sizes
from .frame_caches import FrameCacheView
from .graphs import AlikeBlocks, BlockArguments, BlockGraph, CandidateGraphs, KindOfCall
from .internals import global_hooks
from .inventory import Inventory
from .marks import PatchedNorm
from .own_checkpoints import Forward
from .refusal import Refusal, summary_of
from .untraced import ToBeWatched

_T = TypeVar("_T")
_log = logging.getLogger("cupy_rmsnorm")
_TOO_SMALL = 'the call was too small to gain. Pass fuse="always" to fuse it all the same'
_CACHE_IN_CHECKPOINT = "it was given a cache inside a gradient checkpoint. Pass use_cache=False when you train"
_FRAMES_IN_CHECKPOINT = "it was given a cache of frames inside a gradient checkpoint"
_place_of_wrapped = functools.lru_cache(maxsize=256)(own_checkpoints.place_of_wrapped)
_NO_VIEW = contextlib.nullcontext()


class FusedModel(Protocol):
    """What the blocks of one model share."""

    is_always: bool  # it was patched with fuse="always"
    replays: bool  # and with cuda_graphs=True
    log: FusionLog
    alike_blocks: dict[object, AlikeBlocks]

    def take_parts_of(self, module: Module, name: str) -> None:
        """Makes blocks of the children, and of the checkpointed methods, of a block that cannot be captured whole."""


class _Route(NamedTuple):
    """Where to look for a call's graph."""

    candidates: CandidateGraphs
    view: caches.CacheView | None
    frames: FrameCacheView | None
    given: BlockArguments  # what the graph is called with
    first: Tensor  # the first tensor among the arguments
    step: DecodingStep | None  # the decoding step that is being rehearsed or captured, if this call is part of one


class Block:
    """The state of one block. `name` is its path in the model.

    A part is a child of a block that could not be captured whole, and is treated as a block itself.
    """

    def __init__(self, fusion: FusedModel, class_name: str, name: str = "", is_part: bool = False) -> None:
        self.fusion, self.class_name, self.name, self.is_part = fusion, class_name, name, is_part
        self.calls = fusion.log.calls_of(class_name, is_part)
        self.calls.blocks += 1
        self._inventory: Inventory | None = None
        self._alike: AlikeBlocks | None = None
        self._has_opened = False
        # Without a gradient and with one, the least bytes of a first argument for which a graph pays.
        self._least_bytes = [0, 0] if fusion.is_always else list(sizes.WORTH_TRACING)

    def __reduce__(self) -> tuple[object, ...]:
        return Block, (self.fusion, self.class_name, self.name, self.is_part)

    def call(
        self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any], forward: Forward | None = None
    ) -> Any:
        """Stands for `forward(module, *args, **kwargs)`. By default that is the forward of the module's class."""
        has_grad_mode = is_grad_enabled()
        if forward is None:
            forward = type(module).forward
            if has_grad_mode and (place := _place_of_wrapped(forward)) is not None:
                inner = functools.partial(self._call_wrapped, forward.__wrapped__)  # type: ignore[attr-defined]
                return own_checkpoints.around(forward, place, inner)(module, *args, **kwargs)
        if has_grad_mode and (checkpoint := checkpoints.current()):
            return self._call_in_checkpoint(forward, {"module": module, "args": args, "kwargs": kwargs}, checkpoint)
        # A small call of a small block has only a few microseconds to spare, so it is told before anything else.
        has_size = (
            args and type(args[0]) is Tensor and not (args[0].is_nested or (self.fusion.replays and running.step))
        )
        is_small = has_size and args[0].nbytes < self._least_bytes[has_grad_mode] and args[0].is_floating_point()
        if is_small and args[0].is_cuda:
            self.calls.unfused[_TOO_SMALL] += 1
            return forward(module, *args, **kwargs)
        given = {"module": module, "args": args, "kwargs": kwargs}
        try:
            return self._call_graph(forward, given)
        except Refusal as raised:
            refusal = raised.without_frames()
        return self._call_own_forward(forward, given, refusal)

    def _call_wrapped(self, forward: Forward, module: Module, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(module, args, kwargs, forward)

    def _call_graph(self, forward: Forward, given: BlockArguments) -> Any:
        """Raises a Refusal, with nothing changed, if the block's own forward must answer."""
        route = _or_refusal(self._route_of, forward, given)
        with route.view or _NO_VIEW:
            graph = _or_refusal(self._graph_for, route)
            if route.step:
                route.step.note_traced_code(graph.code)
            try:
                result = graph.run(*route.given.values())
            except Exception as error:
                if route.step or not graph.can_run_again:  # a failed capture says nothing about the graph
                    raise
                # The block may catch this itself, or may have changed something in Python before it.
                raise _GraphRaised(graph, error) from None
        if route.frames:
            route.frames.copy_back()
        self.calls.fused += 1
        return result

    def _call_in_checkpoint(
        self, forward: Forward, given: BlockArguments, checkpoint: checkpoints.Checkpoint | checkpoints.OtherHooks
    ) -> Any:
        """The route is chosen once, in forward. Its recomputation follows it, whatever has changed since."""
        module, args, kwargs = given.values()
        if isinstance(checkpoint, checkpoints.OtherHooks):
            return self._call_own_forward(forward, given, _UNDER_OTHER_HOOKS)
        if checkpoint.is_recomputing:
            graph = checkpoint.recall((module, forward))
            return graph.run(module, args, kwargs) if graph else forward(module, *args, **kwargs)
        try:
            route = _or_refusal(self._route_of, forward, given)
            if route.view or route.frames:
                raise Refusal(_CACHE_IN_CHECKPOINT if route.view else _FRAMES_IN_CHECKPOINT, tries_parts=False)
            graph = _or_refusal(self._graph_for, route)
        except Refusal as raised:
            graph, refusal = None, raised.without_frames()
        checkpoint.remember((module, forward), graph)
        if graph is None:
            return self._call_own_forward(forward, given, refusal)
        self.calls.fused += 1
        return graph.run(module, args, kwargs)

    def _call_own_forward(self, forward: Forward, given: BlockArguments, refusal: Refusal) -> Any:
        module, args, kwargs = given.values()
        if refusal.tries_parts and not self._has_opened:
            self._has_opened = True
            self.fusion.take_parts_of(module, self.name)
        fused_before = self.fusion.log.fused_calls_of_parts() if self._has_opened else None
        with refusal.around_own_forward(module):
            result = forward(module, *args, **kwargs)
        refusal.confirm()  # only now is it known that the call itself was not at fault
        ran_by_parts = fused_before is not None and self.fusion.log.fused_calls_of_parts() > fused_before
        (self.calls.by_parts if ran_by_parts else self.calls.unfused)[refusal.reason] += 1
        return result

    def _route_of(self, forward: Forward, given: BlockArguments) -> _Route:
        """Finds the graphs that may serve the call, after making every test that Dynamo's guards do not make."""
        module, args, kwargs = given.values()
        if internals.is_watched() or internals.has_function_mode() or internals.compiler_is_waiting():
            raise Refusal("a tracer, a function transform or a torch mode was active", tries_parts=False)
        values = (*args, *kwargs.values())
        first = _first_tensor(values)
        step = running.step  # in a CUDA graph the host's time does not count, so a call of any size gains
        if sizes.bytes_of(first) < self._least_bytes[is_grad_enabled()] and not step:
            raise Refusal(_TOO_SMALL, tries_parts=False)
        inventory, alike = self._inventory_of(module)
        if internals.has_global_hooks():
            raise Refusal(hooks.objection_to_global(global_hooks()), tries_parts=False)
        hooked = hooks.NO_HOOKS if inventory.hooks is None else inventory.hooks.for_call_on(first.device)
        types = tuple(map(type, values))
        position = _position_of_cache(types)
        view = None if position is None else caches.CacheView(values[position], inventory.layer_index)
        frames = FrameCacheView.of(forward, module, args, kwargs) if list in types else None
        if frames:
            given = {"module": module, "args": frames.args, "kwargs": frames.kwargs}
        ones = tuple([size == 1 for size in first.shape])  # Dynamo fixes a size of 1
        # The graph of a step with few rows has its linear layers in our kernel, and that of a larger one does not.
        has_few_rows = step is not None and first.shape[:-1].numel() <= MOST_ROWS
        others = _modes(module), types, ones, view and view.outline, has_few_rows
        candidates = alike.candidates_for(KindOfCall(forward, step is not None, hooked, others))
        return _Route(candidates, view, frames, given, first, step)

    def _inventory_of(self, module: Module) -> tuple[Inventory, AlikeBlocks]:
        if self._inventory is None or self._alike is None or not (self._inventory.holds() and self._alike.code.holds()):
            self._inventory = Inventory(module)
            self._alike = self.fusion.alike_blocks.setdefault(
                self._inventory.structure, AlikeBlocks(self.class_name, self._inventory.code)
            )
        return self._inventory, self._alike

    def _graph_for(self, route: _Route) -> BlockGraph:
        graph = route.candidates.find(route.given) or self._new_graph(route)
        if graph.objections:
            raise Refusal(graph.objections[0], tries_parts=False)
        if graph.fuses and not (route.step or self.fusion.is_always):
            self._check_size(graph, route.first)
        if graph.findings:  # the report names only the fusions that have run
            self.fusion.log.add_findings(self.class_name, graph.findings)
            graph.findings = []
        if not (graph.fuses or route.step):
            raise Refusal("in such a call nothing next to its norms can be fused", tries_parts=False)
        return graph

    def _check_size(self, graph: BlockGraph, first: Tensor) -> None:
        """A graph that saves few launches needs a larger call than was worth tracing."""
        if graph.least_bytes > self._least_bytes[is_grad_enabled()]:
            self._least_bytes[is_grad_enabled()] = graph.least_bytes
            if sizes.bytes_of(first) < graph.least_bytes:
                raise Refusal(_TOO_SMALL, tries_parts=False)

    def _new_graph(self, route: _Route) -> BlockGraph:
        candidates, view, frames, given, first, step = route
        if candidates.refusal:
            raise Refusal(candidates.refusal.reason, candidates.refusal.tries_parts)
        served = view or frames
        cache = view.cache if view else frames and frames.own_entries
        values = [each for each in (*given["args"], *given["kwargs"].values()) if not served or each is not cache]
        tensors = [first, *arguments.tensors_in(values)]
        if step and not step.is_rehearsal:
            raise Refusal("transformers calls it in another way while a decoding step is captured", tries_parts=False)
        if first.is_cuda and torch.cuda.is_current_stream_capturing():  # a probe waits for the device
            raise Refusal("a CUDA graph was being captured; run the model once before capturing", tries_parts=False)
        inventory, alike = self._inventory_of(given["module"])
        try:
            with step.unwatched() if step else contextlib.nullcontext():
                for each in inventory.modules:
                    if isinstance(each, PatchedNorm):
                        each._recognise_again_if_changed()
                graph = alike.add_graph(candidates, given, tensors, served.tensors() if served else [])
        except ToBeWatched:
            raise
        except Refusal as refusal:
            raise _NoMoreGraphs(candidates, refusal) from None
        except Exception as error:  # it would come again, after another trace
            _log.debug("could not keep a graph", exc_info=True)
            raise _NoMoreGraphs(candidates, Refusal.of_failure(error)) from None
        return graph


def _or_refusal(find: Callable[..., _T], *arguments: object) -> _T:
    """Choosing a route reads private parts of torch and transformers, which any version may lack or change."""
    try:
        return find(*arguments)
    except Refusal:
        raise
    except Exception as error:
        _log.debug("could not look for a graph", exc_info=True)
        raise Refusal.of_failure(error) from None


def _first_tensor(values: tuple[object, ...]) -> Tensor:
    for each in values:
        if isinstance(each, Tensor):
            if type(each) in internals.PLAIN_TYPES and not each.is_nested and has_kernels(each):
                return each
            if each.is_cpu and not has_kernels(each):
                raise Refusal("it ran on the CPU. Move the model to an NVIDIA GPU to fuse it", tries_parts=False)
            break
    raise Refusal("its first tensor argument is not a plain tensor on an NVIDIA GPU", tries_parts=False)


class _NoMoreGraphs(Refusal):
    """It also holds for later calls of the same kind, unless the block's own forward raises for this one."""

    def __init__(self, candidates: CandidateGraphs, refusal: Refusal) -> None:
        super().__init__(refusal.reason, refusal.tries_parts)
        self._candidates = candidates

    def confirm(self) -> None:
        self._candidates.refusal = Refusal(self.reason, self.tries_parts)


class _GraphRaised(Refusal):
    """A graph has raised. If the block's own forward then succeeds, the graph is wrong, and is not used again."""

    def __init__(self, graph: BlockGraph, error: Exception) -> None:
        super().__init__(f"its graph raised where its own forward does not ({summary_of(error)})", tries_parts=False)
        self._graph = graph

    def confirm(self) -> None:
        self._graph.objections.append(self.reason)
        _log.warning("A block is no longer fused: %s", self.reason)


_UNDER_OTHER_HOOKS = Refusal(
    "hooks on saved tensors were active, and may recompute it by another route. "
    "Only torch's own checkpoint and save_on_cpu are known not to, from torch 2.8",
    tries_parts=False,
)


def _modes(module: Module) -> Hashable:
    """The modes that a graph takes for granted. Attention's backends count, since each has its own result layout."""
    return module.training, is_grad_enabled(), torch.is_autocast_enabled(), internals.attention_backends()


@functools.lru_cache(maxsize=256)
def _position_of_cache(types: tuple[type, ...]) -> int | None:
    return next((position for position, each in enumerate(types) if caches.is_cache(each)), None)
