"""The context managers: how blocks compute, and how those that are built keep their weights."""

import contextlib
import threading
from collections.abc import Iterator
from typing import NamedTuple

from torch.compiler import is_dynamo_compiling

from ..._help.blocks import CONTEXTS, MODEL_INIT
from ..._help.docstrings import documented
from .._dispatch import internals
from ._gemm import Group
from ._recipes import DelayedScaling, Recipe, checked_recipe


class Context(NamedTuple):
    scaling: str | None = None  # Scaling as text, which Dynamo can guard on. None without FP8
    recipe: Recipe | None = None
    group: "Group | None" = None
    entry: object = None  # tells one `with` from the next
    entered_in: int | None = None  # the backward pass that was running then


class Storage(NamedTuple):
    """How the blocks that are being built keep their weights."""

    is_fp8: bool = False  # or else in the parameters' dtype
    preserves: bool = False  # a copy of their first values, before they were quantised


class _State(threading.local):
    def __init__(self) -> None:
        self.context, self.storage = Context(), Storage()


state = _State()


@documented(CONTEXTS)
class autocast(contextlib.ContextDecorator):
    """A context in which the blocks' GEMMs run in FP8. So does the backward of what ran in it, checkpointed or not.

    Delayed scaling takes one step each time that this is entered.
    """

    __module__ = "cupy_rmsnorm.torch.te"

    def __init__(
        self, enabled: bool = True, calibrating: bool = False, recipe: Recipe | None = None,
        amax_reduction_group: "Group | None" = None, _graph: bool = False,
    ) -> None:  # fmt: skip
        checked = checked_recipe("recipe", recipe) if enabled or calibrating else None
        # Only delayed scaling keeps a history, so the other recipes have nothing to calibrate.
        self.calibrates = not enabled and isinstance(checked, DelayedScaling)
        self.recipe = checked if enabled or self.calibrates else None
        self.group = amax_reduction_group

    def __enter__(self) -> None:
        scaling = None
        if self.recipe is not None:
            kind, *rest = self.recipe.scaling()
            scaling = _text("delayed_calibration" if self.calibrates else kind, *rest)
        entered_in = None if is_dynamo_compiling() else internals.backward_pass()
        state.context = Context(scaling, self.recipe, self.group, _Visit(state.context), entered_in)

    def __exit__(self, *_: object) -> None:
        state.context = state.context.entry.outer  # type: ignore[attr-defined]


@internals.constant_under_dynamo
def _text(*scaling: object) -> str:
    return repr(scaling)


class _Visit:
    def __init__(self, outer: Context) -> None:
        self.outer = outer


@documented(CONTEXTS)
def fp8_autocast(
    enabled: bool = True, calibrating: bool = False, fp8_recipe: Recipe | None = None, fp8_group: "Group | None" = None,
    _graph: bool = False,
) -> autocast:  # fmt: skip
    """`te.autocast` by its older name.

    Returns:
        A context in which the blocks' GEMMs run in FP8.
    """
    recipe = checked_recipe("fp8_recipe", fp8_recipe) if enabled or calibrating else None
    return autocast(enabled, calibrating, recipe, fp8_group)


@documented(MODEL_INIT)
def quantized_model_init(
    enabled: bool = True, recipe: Recipe | None = None, preserve_high_precision_init_val: bool = False
) -> contextlib.AbstractContextManager[None]:
    """For blocks whose weights take one byte a value, and can still be trained.

    Such a weight shows `params_dtype`, and whatever is written into it is quantised again.

    Returns:
        A context in which the blocks that are built keep their weights in FP8.
    """
    checked_recipe("recipe", recipe)
    return _building_with(Storage(bool(enabled), bool(enabled and preserve_high_precision_init_val)))


@contextlib.contextmanager
def _building_with(storage: Storage) -> Iterator[None]:
    outer, state.storage = state.storage, storage
    try:
        yield
    finally:
        state.storage = outer


@documented(MODEL_INIT)
def fp8_model_init(
    enabled: bool = True, recipe: Recipe | None = None, preserve_high_precision_init_val: bool = False
) -> contextlib.AbstractContextManager[None]:
    """`quantized_model_init` by its older name.

    Returns:
        A context in which the blocks that are built keep their weights in FP8.
    """
    return quantized_model_init(enabled, recipe, preserve_high_precision_init_val)
