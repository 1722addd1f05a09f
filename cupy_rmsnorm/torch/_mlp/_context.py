"""The context managers: how blocks compute, and how those that are built keep their weights."""

import contextlib
import threading
from collections.abc import Iterator
from typing import NamedTuple

from torch.compiler import is_dynamo_compiling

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


class autocast(contextlib.ContextDecorator):
    """The blocks' GEMMs run in FP8 in here, and so does the backward of what ran in here, checkpointed or not.

    `recipe` defaults to current scaling. Delayed scaling takes one step each time that this is entered, and takes the
    largest magnitudes over `amax_reduction_group`, which defaults to every rank. With `calibrating` and not `enabled`,
    the GEMMs keep their precision, and delayed scaling only takes note of their operands' magnitudes.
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
        state.context = Context(scaling, self.recipe, self.group, _Entry(state.context), entered_in)

    def __exit__(self, *_: object) -> None:
        state.context = state.context.entry.outer  # type: ignore[attr-defined]


@internals.constant_under_dynamo
def _text(*scaling: object) -> str:
    return repr(scaling)


class _Entry:
    def __init__(self, outer: Context) -> None:
        self.outer = outer


def fp8_autocast(
    enabled: bool = True, calibrating: bool = False, fp8_recipe: Recipe | None = None, fp8_group: "Group | None" = None,
    _graph: bool = False,
) -> autocast:  # fmt: skip
    """`te.autocast` by its older name. The blocks' GEMMs run in FP8 in here, with current scaling by default."""
    recipe = checked_recipe("fp8_recipe", fp8_recipe) if enabled or calibrating else None
    return autocast(enabled, calibrating, recipe, fp8_group)


@contextlib.contextmanager
def quantized_model_init(
    enabled: bool = True, recipe: Recipe | None = None, preserve_high_precision_init_val: bool = False
) -> Iterator[None]:
    """Blocks that are built in here keep their weights in e4m3, whatever the recipe, and those can be trained.

    Such a weight shows `params_dtype`, and whatever is written into it is quantised again. With
    `preserve_high_precision_init_val`, its `get_high_precision_init_val()` gives its first values unquantised, on the
    host, until `clear_high_precision_init_val()` is called.
    """
    checked_recipe("recipe", recipe)
    outer, state.storage = state.storage, Storage(bool(enabled), bool(enabled and preserve_high_precision_init_val))
    try:
        yield
    finally:
        state.storage = outer


def fp8_model_init(
    enabled: bool = True, recipe: Recipe | None = None, preserve_high_precision_init_val: bool = False
) -> contextlib.AbstractContextManager[None]:
    """`quantized_model_init` by its older name."""
    return quantized_model_init(enabled, recipe, preserve_high_precision_init_val)
