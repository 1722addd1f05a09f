"""A torch call's options, and the problem that they describe."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .._dtypes import dtype_name
from .._operands import BACKWARD_RESULTS, Spec
from .._options import checked_options
from .._problem import Problem, describe

LABELS = {"x": "input", "y": "out", "total": "residual_out"}
Tensors = Mapping[str, torch.Tensor]


class Settings(NamedTuple):
    """The operators take these in this order, so a new one goes last and has a default."""

    dims: int  # how many trailing axes are normalised
    eps: float | None = None
    weight_offset: float = 0.0
    rounding: str = "once"
    out_dtype: torch.dtype | None = None
    memory_efficient: bool = False
    centered: bool = False
    activation: str | None = None
    gate_first: bool = False
    residual_dtype: torch.dtype | None = None
    fp8: str | None = None
    block_size: int | None = None


SETTINGS_SCHEMA = (
    'int dims, float? eps=None, float weight_offset=0., str rounding="once", ScalarType? out_dtype=None, '
    "bool memory_efficient=False, bool centered=False, str? activation=None, bool gate_first=False, "
    "ScalarType? residual_dtype=None, str? fp8=None, int? block_size=None"
)


class Wanted(NamedTuple):
    """What a backward call computes."""

    names: tuple[str, ...]
    dx_dtype: torch.dtype | None = None
    dresidual_dtype: torch.dtype | None = None


def present(names: Sequence[str], tensors: Sequence[torch.Tensor | None]) -> dict[str, torch.Tensor]:
    """`tensors` may stop short of the names, or go on past them."""
    return {names[index]: tensor for index, tensor in enumerate(tensors[: len(names)]) if tensor is not None}


def forward_results(settings: Settings, given: Any, statistics: bool) -> tuple[str, ...]:
    wanted = {
        "y": True,
        "total": "residual" in given,
        "rstd": statistics and not settings.fp8,
        "mean": statistics and settings.centered,
        "scale_out": settings.fp8 and "scale" not in given,
    }
    return tuple(name for name, is_wanted in wanted.items() if is_wanted)


def resolved_eps(settings: Settings, dtype: torch.dtype) -> float:
    """`dtype` is that of what is normalised."""
    if settings.eps is not None:
        return settings.eps
    return torch.finfo(torch.float64 if dtype == torch.float64 else torch.float32).eps


def problem_of(settings: Settings, tensors: Tensors, wanted: Wanted) -> Problem:
    x = tensors["x"]
    for name, tensor in tensors.items():
        if tensor.device != x.device:
            raise ValueError(f"{LABELS.get(name, name)} is on {tensor.device}, but input is on {x.device}")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{LABELS.get(name, name)} is sparse or nested; it must be a strided tensor")

    options: dict[str, Any] = {
        "axis": tuple(range(-settings.dims, 0)),
        "weight_offset": settings.weight_offset,
        "rounding": settings.rounding,
        "centered": settings.centered,
    }
    if "gate" in tensors:
        if settings.memory_efficient:
            raise ValueError("memory_efficient is True, but a gated norm's input cannot be recovered from its output")
        options |= {"activation": settings.activation, "gate_first": settings.gate_first}
    if wanted.names[0] in BACKWARD_RESULTS:
        options |= {"dx_dtype": wanted.dx_dtype, "residual_dtype": wanted.dresidual_dtype}
        options["from_output"] = settings.memory_efficient
    else:
        normalised = (settings.residual_dtype or tensors["residual"].dtype) if "residual" in tensors else x.dtype
        options |= {"out_dtype": settings.out_dtype, "residual_dtype": settings.residual_dtype}
        options["eps"] = resolved_eps(settings, normalised)
        if settings.fp8 is not None:
            options |= {"fp8": settings.fp8, "block_size": settings.block_size}
    specs = {name: Spec(tuple(t.shape), tuple(t.stride()), dtype_name(t.dtype)) for name, t in tensors.items()}
    return describe(checked_options(**options), specs, wanted.names, LABELS)


def allocate(problem: Problem, like: torch.Tensor) -> dict[str, torch.Tensor]:
    return {
        name: like.new_empty_strided(spec.shape, spec.strides, dtype=getattr(torch, spec.dtype))
        for name, spec in problem.fresh
    }
