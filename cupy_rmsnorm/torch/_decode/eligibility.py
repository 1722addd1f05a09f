"""What can be known before a step runs: whether this model, with this cache, may be replayed at all."""

import importlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._dispatch.internals import compiler_is_waiting, has_global_hooks
from . import internals, recorder
from .reasons import NotReplayed

OLDEST_TRANSFORMERS = (5, 17)
_CACHES_HOME = "transformers.cache_utils"
_RECORDING_HOME = "transformers.utils.output_capturing"


def is_recording_hook(hook: object) -> bool:
    """Transformers leaves such hooks on a model that has once returned hidden states. They act only if a call asks."""
    return getattr(hook, "__globals__", {}).get("__name__") == _RECORDING_HOME


def cache_among(values: Iterable[object]) -> Any:
    cache_class = importlib.import_module(_CACHES_HOME).Cache
    return next((each for each in values if isinstance(each, cache_class)), None)


def objection_to_loop(model: Any, cache: Any) -> str | None:
    version = importlib.import_module("transformers").__version__
    if tuple(map(int, version.split(".")[:2])) < OLDEST_TRANSFORMERS:
        return f"replaying needs transformers {'.'.join(map(str, OLDEST_TRANSFORMERS))}, and this is {version}"
    if not recorder.can_record(model.device):
        return f"the model is on {model.device}, and not on an NVIDIA GPU"
    if cache is None:
        return "generate ran without a cache of transformers' own kind"
    growing = getattr(cache, "self_attention_cache", cache)
    for part in (growing, getattr(cache, "cross_attention_cache", cache)):
        if (type(part).__module__, type(part).__name__) != (_CACHES_HOME, "DynamicCache"):
            return f"the cache is a {type(part).__name__}. Only the default DynamicCache is replayed"
        if part.offloading:
            return "the cache is offloaded"
    has_only_linear_attention = bool(growing.layers) and all(growing.is_linear)
    if not (has_only_linear_attention or _serves_a_cache_with_room(model)):
        return f"{type(model).__name__} does not declare that it can run on a cache of a fixed size"
    return None


def _serves_a_cache_with_room(model: Any) -> bool:
    """Older attention code may take the number of keys for the token's position, and would go wrong with no error.

    These flags say that it runs on a static cache, or leaves masking to transformers' shared attention functions.
    """
    return any(getattr(model, flag, False) for flag in ("_can_compile_fullgraph", "_supports_attention_backend"))


def check_model(model: Any) -> None:
    """Raises NotReplayed for anything in or around the model that a replay would skip."""
    if torch.is_grad_enabled():
        raise NotReplayed("the step needed a gradient")
    if internals.has_mode_or_transform() or compiler_is_waiting():
        raise NotReplayed("a tracer, a function transform or a torch mode was active")
    if has_global_hooks():
        raise NotReplayed("a hook is registered for every module, and a replay would not call it")
    for name, module in model.named_modules():
        _check_module(name or "the model", module)


def _check_module(name: str, module: Module) -> None:
    for hook in internals.forward_hooks(module):
        if not is_recording_hook(hook):
            raise NotReplayed(f"{name} has a hook, and a replay would not call it")
    if internals.is_compiled(module):
        raise NotReplayed(f"{name} is compiled with torch.compile")
    # A first step that is refused halfway runs again, and would then advance such a state twice.
    for attribute, value in vars(module).items():
        if type(value) is Tensor and value.ndim and value.is_floating_point():
            raise NotReplayed(f"{name} keeps a tensor in `{attribute}`, which may be state that is not in the cache")
