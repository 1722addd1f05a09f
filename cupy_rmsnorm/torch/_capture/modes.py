"""A `with torch.autocast` or `with torch.no_grad` inside a block.

Dynamo writes one as two separate nodes, so an exception between them would leave the mode on for good.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from .._fusion.internals import mode_switches
from .._fusion.operations import NodeKind, kind_of


class _OpenAutocasts(threading.local):
    """The autocasts that graphs have entered on this thread and not yet left, innermost last."""

    def __init__(self) -> None:
        self.stack: list[contextlib.ExitStack] = []


_entered = _OpenAutocasts()


def track(graph: Graph) -> None:
    """Makes the graph note each autocast that it enters."""
    switches = mode_switches()
    for node in graph.nodes:
        if node.target is switches.enter_autocast:
            node.target = _enter_autocast
        elif node.target is switches.exit_autocast:
            node.target = _exit_autocast


def _is_switch(node: Node) -> bool:
    return kind_of(node) is NodeKind.MODE or node.target in (_enter_autocast, _exit_autocast)


def leaving_modes(graph: Graph, forward: Callable[..., Any]) -> Callable[..., Any]:
    """A function that runs the graph, made to leave every mode that it has entered, also when it raises."""
    return functools.partial(_run_and_leave, forward) if any(map(_is_switch, graph.nodes)) else forward


def _enter_autocast(*settings: Any) -> None:
    entered = contextlib.ExitStack()
    entered.enter_context(torch.autocast(*settings))
    _entered.stack.append(entered)


def _exit_autocast(_: None = None) -> None:
    _entered.stack.pop().close()


def _run_and_leave(forward: Callable[..., Any], *inputs: object) -> Any:
    was_recording, depth = torch.is_grad_enabled(), len(_entered.stack)
    try:
        return forward(*inputs)
    except BaseException:
        while len(_entered.stack) > depth:
            _exit_autocast()
        torch.set_grad_enabled(was_recording)
        raise
