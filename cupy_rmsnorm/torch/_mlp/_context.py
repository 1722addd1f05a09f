"""The context managers, and what they mean when a checkpoint runs a forward again during backward."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.weak import WeakTensorKeyDictionary

from .._dispatch import internals
from ._gemm import Group
from ._recipes import Recipe, Scaling, checked_recipe, refuse


class Context(NamedTuple):
    scaling: str | None = None  # Scaling as text, which Dynamo can guard on. None without FP8
    recipe: Recipe | None = None
    group: "Group | None" = None
    entry: object = None  # tells one `with` from the next
    since: int = 0  # autograd's next node, when this came into force
    entered_in: int | None = None  # the backward pass that was running then
    is_in_function: bool = False  # whether that was in an autograd function's forward, as a reentrant checkpoint's


class _State(threading.local):
    def __init__(self) -> None:
        self.context, self.stores_fp8 = Context(), False


state = _State()


class autocast(contextlib.ContextDecorator):
    """The blocks' GEMMs run in FP8 in here, and so does the backward of what ran in here, checkpointed or not.

    `recipe` defaults to current scaling. Delayed scaling takes one step each time that this is entered, and takes the
    largest magnitudes over `amax_reduction_group`, which defaults to every rank.
    """

    __module__ = "cupy_rmsnorm.torch.te"

    def __init__(
        self, enabled: bool = True, calibrating: bool = False, recipe: Recipe | None = None,
        amax_reduction_group: "Group | None" = None, _graph: bool = False,
    ) -> None:  # fmt: skip
        refuse(calibrating=calibrating)
        self.recipe, self.group = checked_recipe("recipe", recipe) if enabled else None, amax_reduction_group

    def __enter__(self) -> None:
        scaling = None if self.recipe is None else _text(*self.recipe.scaling())
        state.context = _Entered(Context(scaling, self.recipe, self.group), state.context).stamped()

    def __exit__(self, *_: object) -> None:
        state.context = state.context.entry.left()  # type: ignore[attr-defined]


@internals.constant_under_dynamo
def _text(*scaling: object) -> str:
    return repr(scaling)


class _Entered:
    def __init__(self, inner: Context, outer: Context) -> None:
        self.inner, self.outer = inner, outer

    def stamped(self) -> Context:
        if is_dynamo_compiling():
            return Context(self.inner.scaling, self.inner.recipe, self.inner.group, self)
        now = internals.next_node_number(), internals.backward_pass(), internals.is_in_function_forward()
        return Context(*self.inner[:3], self, *now)

    def left(self) -> Context:
        return self.outer if is_dynamo_compiling() else self.outer._replace(since=internals.next_node_number())


def fp8_autocast(
    enabled: bool = True, calibrating: bool = False, fp8_recipe: Recipe | None = None, fp8_group: "Group | None" = None,
    _graph: bool = False,
) -> autocast:  # fmt: skip
    """`te.autocast` by its older name. The blocks' GEMMs run in FP8 in here, with current scaling by default."""
    return autocast(enabled, calibrating, checked_recipe("fp8_recipe", fp8_recipe) if enabled else None, fp8_group)


@contextlib.contextmanager
def fp8_model_init(
    enabled: bool = True, recipe: Recipe | None = None, preserve_high_precision_init_val: bool = False
) -> Iterator[None]:
    """Blocks that are built in here keep their weights in e4m3, whatever the recipe. Those cannot be trained."""
    refuse(preserve_high_precision_init_val=preserve_high_precision_init_val)
    checked_recipe("recipe", recipe)
    outer, state.stores_fp8 = state.stores_fp8, enabled
    try:
        yield
    finally:
        state.stores_fp8 = outer


class Fp8Step(NamedTuple):
    context: Context
    scales: Any = None  # delayed scaling's; or for the operator, the set of scalings that it ran with


class Fp8History:
    """The contexts that one block has run in. A recomputation must repeat the forward that it stands for."""

    def __init__(self) -> None:
        self._steps: collections.deque[Fp8Step] = collections.deque(maxlen=256)

    def step(self, advance: Callable[[Context], object]) -> tuple[Fp8Step, bool]:
        """This call's, and whether it is a recomputation. `advance` gives the scales for a context that is new."""
        context, running, steps = state.context, internals.backward_pass(), self._steps
        if running is None or not steps:
            if not steps or steps[-1].context.entry is not context.entry:
                steps.append(Fp8Step(context, advance(context)))
            return steps[-1], False
        node, is_reentrant = internals.running_node()
        found = next((each for each in reversed(steps) if each.context.since <= node), steps[0])
        if context.entered_in == running:  # the checkpointed code has entered it again
            # A reentrant checkpoint's node is made before its forward runs, and any other's nodes during it.
            later = [each for each in steps if each.context.since > node and each.context.is_in_function]
            candidates = [*later, found] if is_reentrant else [found]
            alike = [each for each in candidates if each.context.scaling == context.scaling]
            found = alike[0] if alike else Fp8Step(context, advance(context))
        return found, True


_operators_histories = WeakTensorKeyDictionary()  # by the norm's weight: blocks that are built alike share one graph
_operators_scalings: set[Scaling | None] = set()


def scaling_to_run(weight: Tensor, traced: Scaling | None) -> Scaling | None:
    """The operator's scaling. Compiled code reads the context as it stands, and a checkpoint recomputes outside it."""
    running, context = internals.backward_pass(), state.context
    _operators_scalings.add(traced)
    if weight not in _operators_histories:
        is_recomputation = running not in (None, context.entered_in) and internals.is_in_function_forward()
        if is_recomputation and traced is None and len(_operators_scalings) > 1:
            raise RuntimeError(_LOST_CONTEXT.format(why="its weights are not the tensors that its forward had"))
        _operators_histories[weight] = Fp8History()
    (_, scalings), is_recomputation = _operators_histories[weight].step(lambda _: {traced})
    if not is_recomputation:
        scalings.add(traced)
    if traced in scalings:
        return traced
    # Any other checkpoint keeps the backward of the first run, and takes only tensors from this one.
    if internals.running_node()[1]:
        raise RuntimeError(_LOST_CONTEXT.format(why="the checkpoint is reentrant"))
    if len(scalings) > 1:
        raise RuntimeError(_LOST_CONTEXT.format(why="its forward ran with several recipes"))
    return next(iter(scalings))  # type: ignore[no-any-return]


_LOST_CONTEXT = (
    "a checkpoint recomputes a compiled block outside the FP8 context of its forward, and {why}; "
    "enter the FP8 context inside the checkpoint"
)
