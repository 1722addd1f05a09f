"""A call under vmap: the batch becomes a first axis of rows, and a group for any parameter that it touches."""

from collections.abc import Collection, Mapping

from .formula import Values
from .operands import ARGUMENTS, OPERANDS, Role
from .options import Options
from .problem import axes_along_x

Index = tuple[slice | None, ...]


def batched_call(
    options: Options, ranks: Mapping[str, int], batched: Collection[str], results: Collection[str]
) -> tuple[Options, dict[str, Index]]:
    """The options, and the operands that need the batch first, each with the index that then lines it up with x.

    `ranks` are the operands' without the batch, and `batched` names those that differ along it.
    """
    if options.tiles_scales:
        raise NotImplementedError("scale_format is 'e8m0_tiled', whose tiles cannot be split under vmap; use 'e8m0'")
    # Axes that count from the front move.
    options = options._replace(axis=tuple(axis + 1 if axis >= 0 else axis for axis in options.axis or ()))
    rank, indices = ranks["x"] + 1, dict[str, Index]()
    reduced = sorted(axis % rank for axis in options.axis or ())
    for name in ranks:
        role = OPERANDS[name].role
        if role is Role.SCALAR and name in batched:
            label = ARGUMENTS.get(name, name)
            raise NotImplementedError(f"{label} is batched; under vmap, one value must serve the whole batch")
        if role not in (Role.PARAMETER, Role.TABLE, Role.SCALAR):
            indices[name] = ()
        elif name in batched or f"d{name}" in results:
            own = axes_along_x(name, ranks[name], reduced, rank)
            indices[name] = tuple(slice(None) if axis in (0, *own) else None for axis in range(rank))
    return options, indices


class JoinedChannels:
    """GroupNorm under vmap: the batch joins the channels, and so brings groups and parameters of its own."""

    def __init__(self, options: Options, rank: int, size: int) -> None:
        """`rank` is x's without the batch."""
        self._channel, self._size = (options.axis or ())[0] % rank, size
        self.options = options._replace(groups=(options.groups or 1) * size)

    def axis_of(self, name: str) -> int:
        """Where an operand needs the batch, and a result has it."""
        return {Role.PARAMETER: 0, Role.STATISTIC: 1}.get(OPERANDS[name].role, self._channel)

    def merged(self, name: str, array: Values) -> Values:
        axis, shape = self.axis_of(name), array.shape
        return array.reshape((*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]))

    def split(self, name: str, array: Values) -> Values:
        axis, shape = self.axis_of(name), array.shape
        return array.reshape((*shape[:axis], self._size, shape[axis] // self._size, *shape[axis + 1 :]))
