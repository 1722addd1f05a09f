"""Whether any of some thousand containers holds other values than it did, asked once for every token."""

import collections
import gc
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import internals


class ExpectedWrites(NamedTuple):
    """Another dict, which gets so many new values from each question to the next. Dynamo's guards may watch it."""

    target: dict[str, Any]
    writes: int


class Contents:
    """Reading a model's containers takes longer than the GPU takes for a token, so most are read only after a write.

    Torch numbers the writes into all the dicts that it watches with one counter. While that stands still, none of them
    has changed. Before Python 3.12 the counter is Python's own and never stands still, so all are read every time.
    """

    def __init__(self, holders: Sequence[object], expected: Sequence[ExpectedWrites] = ()) -> None:
        watched: list[Any] = [each for each in holders if _has_only_counted_writes(each)]
        self._markers: tuple[dict[str, object], ...] = ({}, {})
        self._own_writes = len(self._markers) + sum(each.writes for each in expected)
        for each in (*watched, *self._markers, *(each.target for each in expected)):
            internals.version_of_dict(each)
        self._count = self._count_writes()
        self._watched = _Values(watched)
        self._others = _Values([each for each in holders if not (_has_only_counted_writes(each) or _is_fixed(each))])

    def are_unchanged(self) -> bool:
        before, self._count = self._count, self._count_writes()
        if not (self._count - before == self._own_writes or self._watched.are_unchanged()):
            self._count = -1  # so that the next call reads them too
            return False
        return self._others.are_unchanged()

    def _count_writes(self) -> int:
        """With two markers, a torch that counted each dict's writes apart would never seem to stand still."""
        for marker in self._markers:
            marker["value"] = object()
        return internals.version_of_dict(self._markers[-1])


def _has_only_counted_writes(holder: object) -> bool:
    """Torch does not count `update` of an empty plain dict, nor `move_to_end` of an ordered one."""
    if type(holder) is collections.OrderedDict:
        return not holder
    return type(holder) is dict and bool(holder)


def _is_fixed(holder: object) -> bool:
    return type(holder) is tuple


class _Values:
    """Every value in some holders. The collector's own walk lists them ten times as fast as Python could."""

    def __init__(self, holders: Sequence[object]) -> None:
        self._holders, self._values = holders, gc.get_referents(*holders)

    def are_unchanged(self) -> bool:
        try:
            return gc.get_referents(*self._holders) == self._values
        except (RuntimeError, ValueError):  # a tensor or an array was replaced, and `==` on those gives no bool
            return False
