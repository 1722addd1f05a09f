"""What a forward chose, kept so that a checkpoint's recomputation of it can choose the same.

A non-reentrant checkpoint matches the tensors that are saved again with the first ones by position and shape alone. If
the recomputation took another route, backward would get wrong tensors with no error.
"""

import collections
import weakref
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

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


class Surroundings(NamedTuple):
    """The checkpoints that a call is inside."""

    begun: list[Checkpoint]  # all whose forward is running, reentrant ones too
    recomputing: Checkpoint | None  # the one whose recomputation they are running in


def around() -> Surroundings:
    """Each that has begun must remember a choice that decides results and not only a route, even one just recalled."""
    if (
        internals.packing_hook() is None
        and internals.backward_pass() is None
        and not internals.is_in_function_forward()
    ):
        return Surroundings([], None)
    begun: dict[object, Checkpoint] = {}
    for record, is_recomputing in _records_from_the_inside_out():
        if is_recomputing:
            return Surroundings([*begun.values()], Checkpoint(record, _recomputation_of(record), is_recomputing=True))
        begun.setdefault(record, Checkpoint(record, None, is_recomputing=False))
    return Surroundings([*begun.values()], None)


def _records_from_the_inside_out() -> Iterator[tuple[object, bool]]:
    """torch's record of each checkpoint's forward, and whether this recomputes it. One may come twice."""
    # A checkpoint that module hooks begin has no frame on the stack.
    hook = internals.packing_hook()
    if hook is not None and (innermost := internals.checkpoint_of(hook)):
        record, is_recomputing = innermost
        if not is_recomputing:
            yield record, False
    yield from internals.checkpoints_on_the_stack()
    # A decorator may hide a function's backward from the stack.
    node = internals.running_node()
    if isinstance(node, FunctionCtx) and node in _choices:
        yield node, True


def _recomputation_of(record: object) -> _Recomputation:
    """The same object for as long as this backward pass lasts."""
    last = _recomputations.get(record)
    if last is None or last.backward_pass != internals.backward_pass():
        last = _recomputations[record] = _Recomputation()
    return last
