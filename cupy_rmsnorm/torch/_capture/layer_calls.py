"""The nodes by which a graph calls a module's own Python: an untraced layer, or transformers' recording hooks.

Alike blocks share a graph, so a node names its module by the path below whichever block is running.
"""

import operator
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.nn import Module

from .._fusion.internals import example_of
from .._fusion.operations import counts_as_plain
from . import internals
from .untraced import Results, SeenCalls, outline_of, tensors_among

Run = Callable[[Module, tuple[Any, ...], dict[str, Any]], Any]


class _Running(threading.local):
    block: Module | None = None
    layers: Mapping[str, SeenCalls] = {}  # during a trace, those that are called as they are


running = _Running()


class UnforeseenResult(RuntimeError):
    """A layer has returned something that the graph around it was not made for."""


# ---- What Dynamo traces in place of a module's call.


def past_its_hooks(path: str, module: Module, /, *args: Any, **kwargs: Any) -> Any:
    own_forward = type(module).forward
    return own_forward(module, *args, **kwargs)


def with_recording(path: str, module: Module, /, *args: Any, **kwargs: Any) -> Any:
    output = past_its_hooks(path, module, *args, **kwargs)
    record_output(path, args, output)
    return output


def as_it_is(path: str, module: Module, /, *args: Any, **kwargs: Any) -> Any:
    return call_layer(path, *args, **kwargs)


# ---- The nodes. During the trace they only give examples.


def record_output(path: str, args: tuple[Any, ...], output: object) -> None:
    pass


def call_layer(path: str, /, *args: Any, **kwargs: Any) -> Any:
    tensors = tensors_among(args, kwargs)
    results = running.layers[path].get(outline_of(tensors))
    if results is None:
        raise UnforeseenResult(f"{path} is given other tensors than in the call that was watched")
    # The block that was watched may have been the first, whose input needs no gradient.
    needs_gradients = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    return results.example(tensors[0], needs_gradients)


torch.compiler.allow_in_graph([counts_as_plain(record_output), counts_as_plain(call_layer, may_write=True)])


def nodes_of(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.target is call_layer or node.target is record_output]


def bind(graph: Graph) -> None:
    """Makes those nodes do their real work. It comes after the pass, which knows them by their targets."""
    for node in nodes_of(graph):
        path, *arguments = node.args
        assert isinstance(path, str)
        node.args = tuple(arguments)
        if node.target is record_output:
            node.target = _recording(path)
        else:
            node.target = _calling(path, Results.of_example(example_of(node)))


def _recording(path: str) -> Callable[..., None]:
    module_of = operator.attrgetter(path)

    def run_hooks(args: tuple[Any, ...], output: object) -> None:
        module = module_of(running.block)
        for hook in internals.forward_hooks(module):
            hook(module, args, output)

    return run_hooks


def _calling(path: str, results: Results) -> Callable[..., Any]:
    layer_of = operator.attrgetter(path)

    def run_layer(*args: Any, **kwargs: Any) -> Any:
        returned = layer_of(running.block)(*args, **kwargs)
        if not results.describe(returned, tensors_among(args, kwargs)):
            raise UnforeseenResult(f"{path} has returned another kind of result than in its first call")
        return returned

    return run_layer


def telling_the_block(run: Run, objections: list[str]) -> Run:
    """For a graph that has such nodes. `objections` gets the reason once the graph may no longer be chosen."""

    def run_for(block: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer, running.block = running.block, block
        try:
            return run(block, args, kwargs)
        except UnforeseenResult as error:
            objections.append(str(error))
            error.args = (f"{error}. cupy_rmsnorm had fused its block, and runs it unfused from now on",)
            raise
        finally:
            running.block = outer

    return run_for
