"""The private names of torch's that finding and copying blocks needs. Dynamo's are in `dynamo`."""

from collections.abc import Callable

import torch
from torch.nn import Module

from .._dispatch.internals import HOOKS

# What the higher-order operators and the helpers in Dynamo's graphs stand for.
PLAIN_NAMES = {"tag_activation_checkpoint": "a gradient checkpoint", "_get_data_attr": "a tensor's `.data`"}
PLAIN_NAMES |= dict.fromkeys(("autograd_function_apply", "FunctionCtx"), "an autograd.Function")
# The modules of torch's classes that wrap one module: FSDP1's, DDP's, a checkpoint's and a compiled module's.
WRAPPERS_HOMES = ("torch.distributed", "torch.nn.parallel", "torch._dynamo")


CHILDREN = "_modules"  # the entry of a module's `__dict__` that holds its children


REPLICATE = "_replicate_for_data_parallel"  # the method by which DataParallel copies a module


def forward_hooks(module: Module) -> list[Callable[..., object]]:
    return [*module._forward_hooks.values()]


def global_hooks() -> list[object]:
    return [hook for name in HOOKS for hook in getattr(torch.nn.modules.module, f"_global{name}").values()]


def has_plain_call(module: Module) -> bool:
    """Whether calling it only runs its hooks and its forward."""
    return type(module).__call__ is Module.__call__ and module._compiled_call_impl is None
