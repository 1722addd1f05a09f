"""The operators on DTensors. Rows may be sharded; DTensor gathers a normalised axis first."""

import functools
from typing import Any

import torch

from .._operands import OPERANDS, Role
from ._operators import PARSERS


def _strategies(operator: Any, *arguments: Any) -> list[tuple[list[Any], list[Any]]]:
    from torch.distributed.tensor import Partial, Replicate, Shard

    request = PARSERS[operator](arguments)
    rank = request.tensors["x"].ndim

    def placement(name: str, axis: int | None) -> Any:
        role, source = OPERANDS[name]
        if axis is None or name == "scale" or (name not in request.tensors and name not in request.wanted.names):
            return Replicate()
        if role is not Role.PARAMETER:
            return Shard(axis)
        shape = request.tensors[source or name].shape
        own_axis = axis - (rank - len(shape))
        if own_axis >= 0 and shape[own_axis] != 1:
            return Shard(own_axis)
        return Partial() if source else Replicate()

    others = [None] * (len(arguments) - len(request.input_names))
    return [
        (
            [placement(name, axis) for name in request.result_names],
            [placement(name, axis) if name in request.tensors else None for name in request.input_names] + others,
        )
        for axis in (None, *range(rank - request.settings.dims))
    ]


if torch.distributed.is_available():
    from torch.distributed.tensor.experimental import register_sharding

    for _operator in PARSERS:
        register_sharding(_operator)(functools.partial(_strategies, _operator))
