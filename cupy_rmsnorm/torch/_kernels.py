"""Running a problem on plain tensors, with torch's allocator and torch's current stream."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _runtime
from .._memory import OverlapCheck
from .._operands import FORWARD_RESULTS
from .._problem import Problem
from ._formula import Formula
from ._settings import LABELS, Settings, Tensors, Wanted, allocate, problem_of
from ._unrolled import Returned, unrolled

_prepared = _runtime.Cache()


def has_kernels(tensor: Tensor) -> bool:
    is_nvidia = tensor.is_cuda and torch.version.hip is None
    return is_nvidia or (tensor.is_cpu and _runtime.has_kernels(_runtime.HOST))


def layouts(tensors: Sequence[Tensor]) -> list[Any]:
    """All that a prepared call depends on, as part of its key."""
    return [(t.shape, t.stride(), t.dtype, t.device) for t in tensors]


def _empty_function(device: torch.device) -> Callable[[Any, Any, torch.dtype], Tensor]:
    def anywhere(shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    # Inductor's own entry skips the dispatcher and takes a third of the time, but uses the current device.
    direct = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
    if device.type != "cuda" or direct is None:
        return anywhere
    if torch.cuda.device_count() == 1:
        return direct  # type: ignore[no-any-return]
    current, index = torch._C._cuda_getDevice, device.index
    return lambda shape, strides, dtype: (direct if current() == index else anywhere)(shape, strides, dtype)


def kernel_call(problem: Problem, device: torch.device, returned: Returned) -> Callable[..., Any]:
    """Prepare all of a call but its addresses. The result takes the given operands, and launches."""
    empty, is_cuda = _empty_function(device), device.type == "cuda"
    recipes = {name: (spec.shape, spec.strides, getattr(torch, spec.dtype)) for name, spec in problem.fresh}
    given = tuple(name for name, _ in problem.operands[: problem.given])
    written = [index for index, name in enumerate(given) if name in problem.results]
    check_overlap = OverlapCheck(problem, LABELS)
    stream = functools.partial(torch._C._cuda_getCurrentRawStream, device.index) if is_cuda else int

    def workspace(size: int) -> tuple[Tensor, int]:
        tensor = empty((size,), (1,), torch.uint8)
        return tensor, tensor.data_ptr()

    def check(addresses: Sequence[int], *tensors: Tensor) -> None:
        if 0 in addresses:
            _check_storage(dict(zip(given, tensors, strict=True)))
        check_overlap(addresses)
        for index in written:
            if not tensors[index].is_inference():  # so that autograd notices if it had saved the old values
                torch.autograd.graph.increment_version(tensors[index])

    call = _runtime.Call(problem, device.index if is_cuda else _runtime.HOST, workspace)
    return unrolled(given, tuple(recipes), bool(written), returned)(call, empty, stream, check, *recipes.values())


def compute(settings: Settings, tensors: Tensors, wanted: Wanted) -> dict[str, Tensor]:
    """The fresh results, for plain tensors on any device. Nothing is recorded for autograd."""
    if not has_kernels(tensors["x"]):
        return _by_formula(settings, tensors, wanted)
    given = list(tensors.values())
    key = (settings, wanted, *tensors, *layouts(given))
    if (prepared := _prepared.get(key)) is None:
        problem = problem_of(settings, tensors, wanted)
        fresh = tuple(name for name, _ in problem.fresh)
        prepared = _prepared.keep(key, (fresh, kernel_call(problem, tensors["x"].device, fresh)))
    fresh, run = prepared
    return dict(zip(fresh, run(*given), strict=True))


def _check_storage(tensors: Tensors) -> None:
    for name, tensor in tensors.items():
        if tensor.numel() and not tensor.untyped_storage().nbytes():
            raise ValueError(f"{LABELS.get(name, name)} has no memory; its storage has been freed")


def _by_formula(settings: Settings, tensors: Tensors, wanted: Wanted) -> dict[str, Tensor]:
    problem = problem_of(settings, tensors, wanted)
    if not tensors["x"].is_meta:
        _check_storage(tensors)
        OverlapCheck(problem, LABELS)([tensor.data_ptr() for tensor in tensors.values()])
    fresh = allocate(problem, tensors["x"])
    with torch.no_grad():
        formula = Formula(settings, {name: t for name, t in tensors.items() if name not in wanted.names})
        found = formula.forward(wanted.names) if wanted.names[0] in FORWARD_RESULTS else formula.backward(wanted)
        for name, target in {**tensors, **fresh}.items():
            if name in found:
                target.copy_(found[name].view(target.dtype))  # an FP8 result may be held as uint8
    return fresh
