"""What a forward chose, kept so that a checkpoint's recomputation of it can choose the same.

A non-reentrant checkpoint matches the tensors that are saved again with the first ones by position and shape alone. If
the recomputation took another route, backward would get wrong tensors with no error.
"""

import collections
import itertools
import weakref
from collections.abc import Hashable
from typing import Any

from torch.autograd.function import FunctionCtx

from . import internals

_Choices = dict[Hashable, list[Any]]  # for each chooser, in the order of its calls
_choices: weakref.WeakKeyDictionary[Any, _Choices] = weakref.WeakKeyDictionary()  # by torch's record of the forward
_calls: weakref.WeakKeyDictionary[Any, collections.Counter[Hashable]] = weakref.WeakKeyDictionary()  # by recomputation
_recomputations: weakref.WeakKeyDictionary[Any, "_Recomputation"] = weakref.WeakKeyDictionary()  # each record's last


class Checkpoint:
    """The one whose forward, or whose recomputation, is running."""

    def __init__(self, record: object, hook: object, is_recomputing: bool) -> None:
        self._choices = _choices.setdefault(record, {})
        self._hook = hook  # each recomputation has its own
        self.is_recomputing, self.is_reentrant = is_recomputing, isinstance(record, FunctionCtx)

    def remember(self, chooser: Hashable, choice: object) -> None:
        self._choices.setdefault(chooser, []).append(choice)

    def recall(self, chooser: Hashable) -> Any:
        """The choice of the call that this one repeats, or None if that call remembered none."""
        calls = _calls.setdefault(self._hook, collections.Counter())
        choices, number = self._choices.get(chooser, []), calls[chooser]
        calls[chooser] += 1
        return choices[number] if number < len(choices) else None


class OtherHooks:
    """Hooks on saved tensors that we do not know. They may recompute, and we could not tell which call they repeat."""


def current() -> Checkpoint | OtherHooks | None:
    """None if nothing that autograd saves now will be computed again."""
    hook = internals.packing_hook()
    if hook is None or getattr(hook, "__qualname__", "").startswith("save_on_cpu."):
        return None
    found = internals.checkpoint_of(hook)
    return OtherHooks() if found is None else Checkpoint(found[0], hook, is_recomputing=found[1])


class _Recomputation:
    """It tells one from the next, where a graph is retained and goes backward again."""

    def __init__(self) -> None:
        self.backward_pass = internals.backward_pass()


def around() -> tuple[list[Checkpoint], Checkpoint | None]:
    """All whose forward is running, reentrant ones too; and the one whose recomputation they are running in.

    Each must remember a choice that decides results and not only a route. That includes one that was just recalled.
    """
    hook, is_backward = internals.packing_hook(), internals.backward_pass() is not None
    if hook is None and not is_backward and not internals.is_in_function_forward():
        return [], None
    # A checkpoint that module hooks begin has no frame on the stack.
    innermost = [found] if hook is not None and (found := internals.checkpoint_of(hook)) and not found[1] else []
    # A decorator may hide a function's backward.
    outermost = [(node, True)] if (node := internals.running_node()) is not None and _has_choices(node) else []
    begun: dict[object, Checkpoint] = {}
    for record, is_recomputing in itertools.chain(innermost, internals.checkpoints_on_the_stack(), outermost):
        if not is_recomputing:
            begun.setdefault(record, Checkpoint(record, None, is_recomputing=False))
            continue
        if record not in _recomputations or _recomputations[record].backward_pass != internals.backward_pass():
            _recomputations[record] = _Recomputation()
        return [*begun.values()], Checkpoint(record, _recomputations[record], is_recomputing=True)
    return [*begun.values()], None


def _has_choices(node: object) -> bool:
    return isinstance(node, FunctionCtx) and node in _choices
