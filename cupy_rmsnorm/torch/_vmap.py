"""The operators under vmap: the batch becomes one more axis of rows, and a group for any parameter it touches."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._operands import OPERANDS, Role
from ._operators import PARSERS, library


def _rule(operator: Any, info: Any, in_dims: tuple[Any, ...], *arguments: Any) -> tuple[Any, Any]:
    request = PARSERS[operator](arguments)
    batch_dims = dict(zip(request.input_names, in_dims, strict=False))
    if batch_dims.get("scale") is not None:
        raise NotImplementedError("scale is batched; under vmap, one scale must serve the whole batch")

    def batched(name: str) -> Tensor:
        tensor: Tensor = request.tensors[name]
        dim = batch_dims[name]
        return tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)

    tensors = dict(request.tensors)
    parameters = [name for name in tensors if OPERANDS[name].role is Role.PARAMETER]
    tensors |= {name: batched(name) for name in tensors if name not in (*parameters, "scale")}
    aligned = {}
    if any(batch_dims[name] is not None or f"d{name}" in request.wanted.names for name in parameters):
        for name in parameters:
            each = batched(name)
            aligned[name] = each[(slice(None), *[None] * (tensors["x"].ndim - each.ndim))]
        tensors |= dict(zip(aligned, torch.broadcast_tensors(*aligned.values()), strict=True))

    found = request._replace(tensors=tensors).dispatch()
    for name, parameter in aligned.items():
        if f"d{name}" in found:
            found[f"d{name}"] = found[f"d{name}"].sum_to_size(parameter.shape).reshape(batched(name).shape)
    return request.padded(found), tuple(0 if name in found else None for name in request.result_names)


for _operator in PARSERS:
    torch.library.register_vmap(_operator, functools.partial(_rule, _operator), lib=library)
