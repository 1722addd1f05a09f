"""A call under vmap: the batch becomes a first axis of rows, and a group for any parameter that it touches."""

from collections.abc import Collection, Mapping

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
