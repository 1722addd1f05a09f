"""Running a problem on plain tensors, with torch's allocator and torch's current stream."""

import functools
from collections.abc import Callable, Sequence
from itertools import starmap
from math import gcd
from typing import Any

import torch
from torch import Tensor

from .. import _runtime
from .._memory import OverlapCheck
from .._operands import FORWARD_RESULTS
from .._plan import ALIGNMENT
from ._formula import Formula
from ._settings import LABELS, Settings, Tensors, Wanted, allocate, problem_of

_prepared = _runtime.Cache()
_data_ptr = Tensor.data_ptr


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


class KernelCall:
    """Everything about a call but its addresses."""

    def __init__(self, settings: Settings, tensors: Tensors, wanted: Wanted) -> None:
        self._problem, self._device = problem_of(settings, tensors, wanted), tensors["x"].device
        self.operands = tuple(name for name, _ in self._problem.operands)  # these tensors, then the fresh results

    def returning(self, pick: Callable[[list[Any]], Any]) -> Callable[..., Any]:
        """A function that takes the tensors, launches, and returns `pick` of all the operands and a final None."""
        problem, device, empty = self._problem, self._device, _empty_function(self._device)
        recipes = [(spec.shape, spec.strides, getattr(torch, spec.dtype)) for _, spec in problem.fresh]
        names = self.operands[: problem.given]
        written = [index for index, name in enumerate(names) if name in problem.results]
        check_overlap = OverlapCheck(problem, LABELS)
        is_cuda = device.type == "cuda"
        stream = functools.partial(torch._C._cuda_getCurrentRawStream, device.index) if is_cuda else int

        def workspace(size: int) -> tuple[Tensor, int]:
            tensor = empty((size,), (1,), torch.uint8)
            return tensor, tensor.data_ptr()

        call = _runtime.Call(problem, device.index if is_cuda else _runtime.HOST, workspace)

        def run(*tensors: Tensor) -> Any:
            operands: list[Any] = [*tensors, *starmap(empty, recipes)]
            addresses = [*map(_data_ptr, operands)]
            if 0 in addresses:
                _check_storage(dict(zip(names, tensors, strict=True)))
            if written:
                check_overlap(addresses)
                for index in written:
                    if not tensors[index].is_inference():  # so that autograd notices if it had saved the old values
                        torch.autograd.graph.increment_version(tensors[index])
            (call.launch_aligned if gcd(ALIGNMENT, *addresses) == ALIGNMENT else call.launch)(addresses, stream())
            operands.append(None)
            return pick(operands)

        return run


def compute(settings: Settings, tensors: Tensors, wanted: Wanted) -> dict[str, Tensor]:
    """The fresh results, for plain tensors on any device. Nothing is recorded for autograd."""
    if not has_kernels(tensors["x"]):
        return _by_formula(settings, tensors, wanted)
    given = list(tensors.values())
    key = (settings, wanted, *tensors, *layouts(given))
    if (run := _prepared.get(key)) is None:
        call, count = KernelCall(settings, tensors, wanted), len(given)
        run = _prepared.keep(
            key, call.returning(lambda found: dict(zip(call.operands[count:], found[count:-1], strict=True)))
        )
    fresh: dict[str, Tensor] = run(*given)
    return fresh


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
