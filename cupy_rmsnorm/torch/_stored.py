"""Every upgrade of what an earlier release stored, so that the classes themselves describe only today's format.

Each function takes a pickle's state of any version and returns today's. `tests/data/` has a sample of each format.
"""

import collections
import importlib
import sys
import types
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from ._dispatch.operators import TAGS, library
from ._dispatch.request import Request, present
from ._dispatch.scripting import FIVE_TENSORS, SETTINGS, options_from, padded_results, translate
from ._fusion.log import FusionLog

PickledState = dict[str, Any]


# ---- Names. A pickle names each class and function by the module that it was in.

_MOVED = {
    # Written by 0.1.
    "apex._Function": "apex.fused_layer_norm._Function",
    # Written by 0.1 to 0.3.
    "_patch._blank": "_patch.patched._blank",
    "_patch.Entry": "_fusion.log.Entry",
    # Written by 0.2 and 0.3.
    "_patch.Ledger": "_stored._Ledger",
    # Written by 0.3.
    "_patch.Record": "_fusion.log.BlockCalls",
    "_patch.capture.block.Block": "_capture.block.Block",
}
_MODULES_THAT_ARE_GONE = ("_patch.capture", "_patch.capture.block")


def old_names_of(module_name: str) -> Callable[[str], Any]:
    """A module's `__getattr__`. It imports only what a pickle asks for, since some of that loads Dynamo."""

    def find(name: str) -> Any:
        moved = _MOVED.get(f"{module_name}.{name}".removeprefix(f"{__package__}."))
        if moved is None:
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        home, _, new_name = moved.rpartition(".")
        return getattr(importlib.import_module(f"{__package__}.{home}"), new_name)

    return find


for _name in _MODULES_THAT_ARE_GONE:
    _module = sys.modules[f"{__package__}.{_name}"] = types.ModuleType(f"{__package__}.{_name}")
    vars(_module)["__getattr__"] = old_names_of(_module.__name__)


# ---- Version 0.1.


def norm_module(state: PickledState) -> PickledState:
    """It had no `axis`. A default on the class would not do, since TorchScript sees only the instance."""
    return {"axis": None} | state


def patch_options(options: PickledState, names: Collection[str]) -> PickledState:
    """It stored what it had found out about a patched norm beside the options. That is now probed again on loading."""
    return {name: value for name, value in options.items() if name in names}


_MLP_PARAMETERS = ("layer_norm_weight", "layer_norm_bias", "fc1_weight", "fc1_bias", "fc2_weight", "fc2_bias")


def _with_roles(state: PickledState) -> PickledState:
    """Its only block was LayerNormMLP, in which each parameter's role is its name."""
    return {"_roles": {name: name for name in _MLP_PARAMETERS}} | state


# The backward graphs that it traced call this operator.
_BACKWARD_INPUTS = ("dy", "dtotal", "x", "rstd", "mean", "weight", "bias", "gate")
_BACKWARD_RESULTS = ("dx", "dresidual", "dgate", "dweight", "dbias")
library.define(
    "norm_backward(Tensor dy, Tensor? dtotal, Tensor x, Tensor rstd, Tensor? mean, Tensor? weight, Tensor? bias, "
    f"Tensor? gate, int wanted, ScalarType? dx_dtype, ScalarType? dresidual_dtype, {SETTINGS}) -> {FIVE_TENSORS}",
    tags=TAGS,
)


def _norm_backward(*arguments: Any) -> tuple[Tensor, ...]:
    tensors = present(_BACKWARD_INPUTS, arguments)
    wanted, dx_dtype, dresidual_dtype, *settings = arguments[len(_BACKWARD_INPUTS) :]
    options = options_from(*settings, dx_dtype=dx_dtype, dresidual_dtype=dresidual_dtype or tensors["x"].dtype)
    results = tuple(name for bit, name in enumerate(_BACKWARD_RESULTS) if wanted >> bit & 1)
    return padded_results(Request(options, tensors, results), _BACKWARD_RESULTS)


translate(torch.ops.cupy_rmsnorm.norm_backward.default, _norm_backward)


# ---- Versions 0.2 and 0.3.


class _Ledger(dict[Any, bool]):
    """What a report held in place of a `FusionLog`. In 0.2 it had the entries and no attributes."""


def report(state: PickledState) -> PickledState:
    state = dict(state)
    if (ledger := state.pop("ledger", None)) is not None:
        state["log"] = log = FusionLog()
        log.update(ledger)
        log.calls_by_class = getattr(ledger, "records", {})
        for calls in log.calls_by_class.values():
            calls.by_parts = collections.Counter()
        log.lone_norms = getattr(ledger, "_lone_norms", set())
        log.was_compiled = getattr(ledger, "was_compiled", False)
    return state


# ---- Versions 0.1 to 0.3.


def te_block(
    state: PickledState,
    storage_class: Callable[..., Any],
    quantized_weight: Callable[[Tensor, Tensor, torch.dtype], Tensor],
) -> PickledState:
    """`fp8_model_init` made plain FP8 parameters, each with its scale's bits in a buffer.

    `quantized_weight(values, scale, dtype)` makes today's kind. An option that a version lacked has its class's value.
    """
    parameters, storage = state["_parameters"], state.get("_storage", storage_class())
    was_frozen = state.pop("_stores_fp8", False)
    for name in [name for name in parameters if was_frozen and f"_{name}_scale" in state["_buffers"]]:
        old, scale = parameters[name], state["_buffers"].pop(f"_{name}_scale").view(torch.float32)
        state["_non_persistent_buffers_set"].discard(f"_{name}_scale")
        weight = quantized_weight(old.detach(), scale, parameters["layer_norm_weight"].dtype)
        parameters[name] = torch.nn.Parameter(weight, old.requires_grad)
        vars(parameters[name]).update(vars(old))
    return _with_roles(state) | {"_storage": storage_class(was_frozen or bool(storage.is_fp8), storage.preserves)}
