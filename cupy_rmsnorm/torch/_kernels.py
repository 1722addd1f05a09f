"""Running a problem on plain tensors, with torch's allocator and torch's current stream."""

import functools
from collections.abc import Callable, Sequence
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from .. import _runtime
from .._memory import OverlapCheck
from .._operands import FORWARD_RESULTS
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
        problem, x = problem_of(settings, tensors, wanted), tensors["x"]
        self.fresh = tuple(name for name, _ in problem.fresh)
        self._names = tuple(tensors)
        self._recipes = [(spec.shape, spec.strides, getattr(torch, spec.dtype)) for _, spec in problem.fresh]
        self._empty = empty = _empty_function(x.device)
        self._stream = functools.partial(torch._C._cuda_getCurrentRawStream, x.get_device()) if x.is_cuda else int
        self._written = [index for index, name in enumerate(tensors) if name in wanted.names]
        self._check_overlap = OverlapCheck(problem, LABELS)

        def workspace(size: int) -> tuple[Tensor, int]:
            tensor = empty((size,), (1,), torch.uint8)
            return tensor, tensor.data_ptr()

        self._launch = _runtime.Call(problem, x.get_device(), workspace).launch

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Launch, and return every operand: these, then the fresh results."""
        operands = [*tensors, *starmap(self._empty, self._recipes)]
        addresses = [*map(_data_ptr, operands)]
        if 0 in addresses:
            _check_storage(dict(zip(self._names, tensors, strict=True)))
        if self._written:
            self._check_overlap(addresses)
            for index in self._written:
                if not tensors[index].is_inference():  # so that autograd notices if it had saved the old values
                    torch.autograd.graph.increment_version(tensors[index])
        self._launch(addresses, self._stream())
        return operands


def compute(settings: Settings, tensors: Tensors, wanted: Wanted) -> dict[str, Tensor]:
    """The fresh results, for plain tensors on any device. Nothing is recorded for autograd."""
    if not has_kernels(tensors["x"]):
        return _by_formula(settings, tensors, wanted)
    given = list(tensors.values())
    key = (settings, wanted, *tensors, *layouts(given))
    call = _prepared.get(key) or _prepared.keep(key, KernelCall(settings, tensors, wanted))
    return dict(zip(call.fresh, call.run(given)[len(given) :], strict=True))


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
