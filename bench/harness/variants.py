"""The ways to speed a model up that the whole-block sections compare."""

import contextlib
import copy
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple
from unittest import mock

import torch
from torch import Tensor

import cupy_rmsnorm.torch as ours

STOCK, PATCH, LIGER, FUSED = "stock", "patch", "Liger", "fuse=True"
COMPILED, BOTH = "stock, compiled", "fuse=True, compiled"
NAMES = (STOCK, PATCH, LIGER, FUSED, COMPILED, BOTH)


class Variant(NamedTuple):
    model: Any
    active: Callable[[], Any] = contextlib.nullcontext  # the context that it must run in


def has_liger() -> bool:
    return importlib.util.find_spec("liger_kernel") is not None


def variant(
    name: str, stock: Any, blocks_of: Callable[[Any], Iterable[Any]], fuse: bool | Literal["always"] = True
) -> Variant:
    """A copy of the model. Blocks are compiled one by one."""
    model = copy.deepcopy(stock)
    if name == LIGER:
        return _with_liger(model)
    if name in (PATCH, FUSED, BOTH):
        ours.patch(model, fuse=name != PATCH and fuse)
    for block in blocks_of(model) if name in (COMPILED, BOTH) else ():
        block.compile(dynamic=False)
    return Variant(model)


def check_results(
    name: str, found: Sequence[Tensor], wanted: Sequence[Tensor], leading: int, most_error: float
) -> None:
    """Compares a variant's results with stock's, by the norm of the difference.

    The first `leading` results are judged as one group, and any gradients after them as another.
    """
    for part in (slice(leading), slice(leading, None)):
        if wanted[part]:
            a, b = (torch.cat([each.flatten().float() for each in results[part]]) for results in (found, wanted))
            assert (a - b).norm() < most_error * b.norm(), f"{name} computes something else"


def _with_liger(model: Any) -> Variant:
    """Its one line, with every default. That replaces names in the model's module, which the others must not see."""
    names = vars(sys.modules[type(model).__module__])
    before = dict(names)
    importlib.import_module("liger_kernel.transformers")._apply_liger_kernel_to_instance(model)
    changed = {name: value for name, value in names.items() if before.get(name) is not value}
    names.update(before)
    return Variant(model, lambda: mock.patch.dict(names, changed))
