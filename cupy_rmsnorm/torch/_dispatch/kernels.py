"""Running the kernels on plain tensors, with torch's allocator and torch's current stream."""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime import devices
from ..._runtime.call import Geometry, Given, PreparedCall, Signature
from . import internals, prepared
from .dense import LOW_ADDRESS, dense_call
from .formula import TorchFormula
from .prepared import Run
from .request import LABELS, Request


def has_kernels(tensor: Tensor) -> bool:
    is_nvidia = tensor.is_cuda and torch.version.hip is None
    return is_nvidia or (tensor.is_cpu and devices.has_kernels(devices.HOST))


def compute(request: Request, key: Hashable = None) -> dict[str, Tensor]:
    """The results, for plain tensors on any device. Nothing is recorded for autograd."""
    options, tensors, results = request
    if not has_kernels(tensors["x"]):
        return _by_formula(request)
    key = key or (options, results, *tensors)
    known = prepared.find(key, [*tensors.values()])
    run = known.run if known else prepared.remember(key, request, kernel_call(request))
    return dict(zip(results, run(*tensors.values()), strict=True))


def kernel_call(request: Request) -> Run:
    """Its caller must have the tensors checked by a guard from `prepared.remember`."""
    (options, tensors, results), problem, device = request, request.problem(), request.tensors["x"].device
    request.check_memory()
    names, fresh = tuple(tensors), tuple(name for name, _ in problem.fresh)
    empty, stream = internals.empty_function(device), internals.stream_function(device)

    def workspace(size: int) -> tuple[Tensor, int]:
        tensor = empty((size,), (1,), torch.uint8)
        return tensor, tensor.data_ptr()

    signature = Signature(options, tuple(Given(name, problem[name].dtype) for name in names), results, LABELS)
    index = device.index if device.type == "cuda" else devices.HOST
    call = PreparedCall(signature, fresh, index, lambda dtype: getattr(torch, dtype), workspace)

    written = [number for number, name in enumerate(names) if name in results]
    returned = picker([*names, *fresh], results)

    def run(*given: Tensor) -> tuple[Tensor, ...]:
        geometry: Geometry = ()
        addresses, operands = [], given
        for tensor in given:
            geometry += tensor.shape, tensor.stride()
            addresses.append(tensor.data_ptr())
        if min(addresses) < LOW_ADDRESS:
            Request(options, dict(zip(names, given, strict=True)), ()).check_memory()
        sized = call.known.get(geometry) or call.size(geometry)
        for layout in sized.results:
            operands += (result := empty(layout.shape, layout.strides, layout.dtype),)
            addresses.append(result.data_ptr())
        call.for_addresses(sized.launcher, geometry, addresses)(addresses, stream())
        for number in written:
            if not given[number].is_inference():  # so that autograd notices if it had saved the old values
                torch.autograd.graph.increment_version(given[number])
        return returned(operands)

    has_plain_weight = "weight" in problem and prepared.is_pinned(problem, "weight")
    return dense_call(problem, call, empty, stream, run) if has_plain_weight else run


def picker(names: Sequence[str | None], wanted: Sequence[str | None]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """From a tuple that follows `names` to one that follows `wanted`."""
    places = [names.index(name) for name in wanted]
    return operator.itemgetter(*places) if len(places) > 1 else operator.itemgetter(slice(places[0], places[0] + 1))


def _by_formula(request: Request) -> dict[str, Tensor]:
    options, tensors, results = request
    targets = {**tensors, **request.allocate()}
    request.check_memory()
    with torch.no_grad():
        inputs = {name: tensor for name, tensor in tensors.items() if name not in results}
        found = TorchFormula(options, inputs).results(results)
        # An FP8 result may be held as uint8.
        return {name: targets[name].copy_(found[name].view(targets[name].dtype)) for name in results}
