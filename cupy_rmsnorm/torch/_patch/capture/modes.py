"""A `with torch.autocast` or `with torch.no_grad` inside a block.

Dynamo writes one as two separate nodes, so an exception between them would leave the mode on for good.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from ..._dispatch.internals import mode_switches
from ..fusion.operations import Kind, kind_of


def forward_of(module: GraphModule) -> Callable[..., Any]:
    """The graph as a function that leaves every mode that it has entered, also when it raises."""
    graph, switches = module.graph, mode_switches()
    nodes = [node for node in graph.nodes if kind_of(node) is Kind.MODE]
    if nodes:
        with graph.inserting_before(next(iter(graph.nodes))):
            entered = graph.placeholder("entered_modes")
        for node in nodes:
            if node.target is switches.enter_autocast:
                node.target, node.args = _enter_autocast, (entered, *node.args)
            elif node.target is switches.exit_autocast:
                node.op, node.target = "call_method", "close"
    forward = GraphModule(module, graph).forward  # Dynamo's own module puts off writing its code
    return functools.partial(_run_and_leave, forward) if nodes else forward


def _enter_autocast(entered: contextlib.ExitStack, *settings: Any) -> contextlib.ExitStack:
    own = entered.enter_context(contextlib.ExitStack())
    own.enter_context(torch.autocast(*settings))
    return own


def _run_and_leave(forward: Callable[..., Any], *inputs: object) -> Any:
    was_recording = torch.is_grad_enabled()
    try:
        with contextlib.ExitStack() as entered:
            return forward(entered, *inputs)
    except BaseException:
        torch.set_grad_enabled(was_recording)
        raise
