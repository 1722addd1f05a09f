"""How an operand is described."""

import enum
from collections.abc import Callable, Collection
from typing import NamedTuple

from .options import Options


class Role(enum.Enum):
    ELEMENTS = "x's shape, streamed through registers a row at a time"
    PARAMETER = "along the reduced axes and perhaps others, resident in registers"
    TABLE = "along part of x's last axis, and perhaps along others. It gets no gradient"
    STATISTIC = "one value a row"
    SCALES = "one value for each row, or for each block of it, in x's rank"
    SCALAR = "one float32 value"


Condition = Callable[[Options, Collection[str]], object]  # of the options and the names of a call's operands


def always(options: Options, names: Collection[str]) -> bool:
    return True


def never(options: Options, names: Collection[str]) -> bool:
    return False


class Operand(NamedTuple):
    role: Role
    # Of a result: the options, then the operands, of which the first that is there gives its dtype.
    dtype: tuple[str, ...] = ()
    # Of a forward result: when a call has it. A statistic is returned only for backward's sake.
    returned: Condition = never
    # Of a backward result: whose gradient it is, and whose shape and stride order it takes if that is an operand.
    gradient_of: str | None = None
    # When backward takes it, besides what was normalised.
    saved: Condition = never
    # When backward reads its values. Otherwise it only gives a gradient its shape.
    read: Condition = always
    saved_from: str | None = None  # forward's name for it, if not its own
    argument: str | None = None  # what the public functions call it, if not by its own name
