"""The operator on DTensors. Rows may be sharded; anything else is gathered first."""

from typing import Any

import torch

from ..._spec.operands import OPERANDS, Role, is_column_sum
from .internals import replicates_implicitly
from .operators import dispatch, library, run
from .request import Request, label


def _rule(_: object, operator: object, types: object, arguments: Any, keywords: object) -> list[torch.Tensor]:
    request = Request.of_operator(*arguments)
    problem = request.problem()
    spread: dict[str, Any] = {name: t for name, t in request.tensors.items() if isinstance(t, DTensor)}
    first = next(iter(spread.values()))
    mesh = first.device_mesh
    for name, tensor in request.tensors.items():
        if name not in spread and (tensor.numel() == 1 or replicates_implicitly(first)):
            spread[name] = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)
        if name not in spread or spread[name].device_mesh != mesh:
            raise RuntimeError(f"{label(name)} must be a DTensor on the mesh of the other arguments, {mesh}")

    # For each axis of the mesh, the axis of rows that x, or else a tensor of its shape, is sharded along.
    streamed = [spread[name].placements for name in ("x", *spread) if OPERANDS[name].role is Role.ELEMENTS]
    row_axes = [
        next((each.dim for each in placements if type(each) is Shard and each.dim not in problem.whole_axes), None)
        for placements in zip(*streamed, strict=True)
    ]

    def placement(name: str, row_axis: int | None) -> "Placement":
        if row_axis is None:
            return Replicate()
        if row_axis in (axes := problem.row_axes_of(name)):
            return Shard(axes.index(row_axis))
        return Partial() if is_column_sum(name) else Replicate()

    def placements(name: str) -> list["Placement"]:
        return [placement(name, axis) for axis in row_axes]

    with torch.no_grad():
        local = {
            name: spread[name].detach().redistribute(mesh, placements(name)).to_local() for name in request.tensors
        }
        return [
            DTensor.from_local(
                result, mesh, placements(name), shape=torch.Size(problem[name].shape), stride=problem[name].strides
            )
            for name, result in dispatch(request._replace(tensors=local)).items()
        ]


if torch.distributed.is_available():
    from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

    torch.library.register_torch_dispatch(run, DTensor, _rule, lib=library)
