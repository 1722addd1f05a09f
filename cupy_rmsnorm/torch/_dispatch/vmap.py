"""The operator under vmap: the batch becomes one more axis of rows, and a group for any parameter it touches."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._spec.operands import OPERANDS, Role, is_column_sum
from ..._spec.problem import axes_along_x
from .operators import dispatch, library, run
from .request import Request


def _rule(info: Any, in_dims: Any, given: Sequence[Tensor], signature: str, options: str) -> tuple[Any, Any]:
    request = Request.of_operator(given, signature, options)
    batch_dims = dict(zip(request.tensors, in_dims[0], strict=True))
    roles = {name: OPERANDS[name].role for name in request.tensors}
    for name, role in roles.items():
        if role is Role.SCALAR and batch_dims[name] is not None:
            raise NotImplementedError(f"{name} is batched; under vmap, one value must serve the whole batch")

    def batched(name: str) -> Tensor:
        tensor, dim = request.tensors[name], batch_dims[name]
        return tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)

    # The batch comes first, so axes that count from the front move.
    shifted = request.options._replace(axis=tuple(axis + (axis >= 0) for axis in request.options.axis or ()))
    rank = batched("x").ndim
    reduced = sorted(axis % rank for axis in shifted.axis or ())
    tensors = dict(request.tensors)
    for name, role in roles.items():
        if role not in (Role.PARAMETER, Role.TABLE, Role.SCALAR):
            tensors[name] = batched(name)
        elif batch_dims[name] is not None or f"d{name}" in request.results:
            own = axes_along_x(name, batched(name).ndim - 1, reduced, rank)
            tensors[name] = batched(name)[tuple(slice(None) if axis in (0, *own) else None for axis in range(rank))]

    found = dispatch(Request(shifted, tensors, request.results))
    for name in filter(is_column_sum, found):
        found[name] = found[name].reshape(batched(name[1:]).shape)
    return [*found.values()], [0] * len(found)


torch.library.register_vmap(run, _rule, lib=library)
