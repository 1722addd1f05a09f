"""The operator under vmap."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._spec.batching import JoinedChannels, batched_call
from ..._spec.operands import is_column_sum
from .operators import dispatch, library, run
from .request import Request


def _rule(
    info: Any, in_dims: Sequence[Sequence[int | None]], given: Sequence[Tensor], signature: str, options: str
) -> tuple[list[Tensor], list[int]]:
    request = Request.of_operator(given, signature, options)
    batch_dims = {name: dim for name, dim in zip(request.tensors, in_dims[0], strict=True) if dim is not None}

    def batched(name: str) -> Tensor:
        tensor, dim = request.tensors[name], batch_dims.get(name)
        return tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)

    ranks = {name: tensor.ndim - 1 if name in batch_dims else tensor.ndim for name, tensor in request.tensors.items()}
    if request.options.groups:
        joined = JoinedChannels(request.options, ranks["x"], info.batch_size)
        merged = {name: joined.merged(name, batched(name).movedim(0, joined.axis_of(name))) for name in ranks}  # type: ignore[type-var]
        found = dispatch(Request(joined.options, merged, request.results))
        return [*map(joined.split, found, found.values())], [*map(joined.axis_of, found)]  # type: ignore[type-var]
    shifted, indices = batched_call(request.options, ranks, batch_dims, request.results)
    tensors = {**request.tensors, **{name: batched(name)[index] for name, index in indices.items()}}
    found = dispatch(Request(shifted, tensors, request.results))
    for name in filter(is_column_sum, found):
        found[name] = found[name].reshape(batched(name[1:]).shape)
    return [*found.values()], [0] * len(found)


torch.library.register_vmap(run, _rule, lib=library)
