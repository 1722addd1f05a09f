"""What a forward chose, kept so that a checkpoint's recomputation of it can choose the same.

A non-reentrant checkpoint matches the tensors that are saved again with the first ones by position and shape alone. If
the recomputation took another route, backward would get wrong tensors with no error.
"""

import collections
import weakref
from collections.abc import Hashable
from typing import Any

from . import internals

_Choices = dict[Hashable, list[Any]]  # for each chooser, in the order of its calls
_choices: weakref.WeakKeyDictionary[Any, _Choices] = weakref.WeakKeyDictionary()  # by torch's record of the forward
_calls: weakref.WeakKeyDictionary[Any, collections.Counter[Hashable]] = weakref.WeakKeyDictionary()  # by recomputation


class Checkpoint:
    """The one whose forward, or whose recomputation, is running."""

    def __init__(self, record: object, hook: object, is_recomputing: bool) -> None:
        self._choices = _choices.setdefault(record, {})
        self._hook = hook  # each recomputation has its own
        self.is_recomputing = is_recomputing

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
