"""Running the pass ahead of Inductor, on the graphs that a fusing module has marked."""

import functools
import hashlib
import weakref
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph

from .._dispatch.internals import constant_under_dynamo
from .._dispatch.operators import library
from . import internals
from .driver import fuse
from .log import FusionLog

# The operator does nothing, and is gone once the graph has been traced further.
library.define("mark(str log) -> ()")
library.impl("mark", lambda log: None, "CompositeImplicitAutograd")
mark = torch.ops.cupy_rmsnorm.mark.default
logs: weakref.WeakValueDictionary[str, FusionLog] = weakref.WeakValueDictionary()
_SOURCE = Path(__file__).parents[1]
_config, _CustomGraphPass = internals.inductor()


def take_marks(graph: Graph) -> list[FusionLog]:
    """Removes the graph's marks, and returns the log of each model that has put one there."""
    marks = graph.find_nodes(op="call_function", target=mark)
    found = [logs.get(node.args[0], FusionLog()) for node in marks]
    for node in marks:
        graph.erase_node(node)
    return found


class _Pass(_CustomGraphPass):  # type: ignore[misc, valid-type]
    def __init__(self, earlier: Any) -> None:
        passes = earlier if isinstance(earlier, (list, tuple)) else [earlier]
        self.earlier = [each for each in passes if each is not None]

    def __call__(self, graph: Graph) -> None:
        for each in self.earlier:
            each(graph)
        if found := take_marks(graph):
            found[0].add_findings("", fuse(graph, runs_eagerly=False))

    def uuid(self) -> Any:
        """What Inductor's caches know the pass by. None if an earlier one cannot say."""
        others = [each.uuid() if hasattr(each, "uuid") else None for each in self.earlier]
        return None if None in others else (_digest(), *others)


@functools.cache
def _digest() -> str:
    files = sorted(_SOURCE.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


@constant_under_dynamo
def install(key: str) -> None:
    """Adds our pass to Inductor's. Dynamo runs this as it traces, so a pass that the user sets later is kept too."""
    logs.get(key, FusionLog()).was_compiled = True
    if not isinstance(_config.pre_grad_custom_pass, _Pass):
        _config.pre_grad_custom_pass = _Pass(_config.pre_grad_custom_pass)
