"""`norm_linear` on any kind of array: one launch for a few rows, and otherwise our norm and the library's product."""

import contextlib
import functools
import importlib
import math
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from .._plan.layout import ALIGNMENT
from .._runtime import devices, driver
from .._runtime.compiler import cupy
from .._runtime.devices import HOST
from .._runtime.plans import Launcher
from .._runtime.projection import projection_launcher
from .._spec.curves import curve_at, numpy_erf
from .._spec.dtypes import ITEMSIZE, accumulator, numpy_dtype
from .._spec.overlap import extent, view_at
from .._spec.projection import MOST_ROWS, NORMS_OPERANDS, Projection, ProjectionProblem, checked_projection
from .._spec.strides import Spec
from .kinds import FOREIGN, JAX, ArrayView, Kind, kind_of
from .ordering import Ordering
from .run import check_device, run

_launchers = devices.Cache()


def project(settings: Projection, arrays: Mapping[str, object]) -> list[Any]:
    """The outputs. `arrays` has the operands that are present, by the names in _spec/projection.py."""
    x = arrays["x"]
    home = kind_of("x", x)
    device = home.device("x", x)
    stream, kinds, views = home.stream(device), {home}, {}
    for name, array in arrays.items():
        kinds.add(kind := kind_of(name, array))
        check_device(name, kind.device(name, array), "x", device)
        views[name] = kind.view(name, array, stream)
    specs = {name: _spec_of(name, view) for name, view in views.items()}
    misaligned = frozenset(name for name, view in views.items() if view.address % ALIGNMENT)

    key = settings, device, misaligned, *specs.items()
    problem, launcher = _launchers.get(key) or _launchers.keep(key, _prepared(settings, specs, device, misaligned))
    if launcher is None and settings.norm:  # it may be only the norm that the kernel does not take
        y = run(settings.norm, {name: arrays.get(name) for name in NORMS_OPERANDS}, ("y",))["y"]
        layers = {name: array for name, array in arrays.items() if name not in NORMS_OPERANDS}
        return project(settings.without_norm, {"x": y, **layers})

    result_type = home.result_type(problem.dtype, device)
    results = [home.allocate(each.shape, each.strides, result_type) for each in problem.results]
    addresses = [*(view.address for view in views.values()), *(address for _, address in results)]
    launcher = launcher or functools.partial(_by_library, problem, device)
    Ordering(home, kinds, device).launch(launcher, addresses, stream, list(views.values()))
    return [_handed_back(result, home, x, device) for result, _ in results]


def _prepared(
    settings: Projection, specs: Mapping[str, Spec], device: int, misaligned: frozenset[str]
) -> tuple[ProjectionProblem, Launcher | None]:
    problem = checked_projection(settings, specs, labels={})
    may_be_served = devices.has_kernels(device) and math.prod(specs["x"].shape[:-1]) <= MOST_ROWS
    return problem, projection_launcher(problem, device, misaligned) if may_be_served else None


def _spec_of(name: str, view: ArrayView) -> Spec:
    dtype, unit = (view.dtype, 1) if isinstance(view.dtype, str) else (view.dtype.name, view.dtype.itemsize or 1)
    if any(stride % unit and size > 1 for size, stride in zip(view.shape, view.strides, strict=True)):
        raise ValueError(f"{name} has strides {view.strides}, which are not multiples of its item size")
    if view.address % ITEMSIZE.get(dtype, 1):
        raise ValueError(f"{name} starts at an address that is not a multiple of its item size")
    return Spec(tuple(view.shape), tuple(stride // unit for stride in view.strides), dtype)


def _handed_back(result: object, home: Kind, x: object, device: int) -> object:
    return FOREIGN.hand_back(result, x, device) if home is FOREIGN or home is JAX else result


def _by_library(problem: ProjectionProblem, device: int, addresses: Sequence[int], stream: int) -> None:
    """A `Launcher` for a call without a norm, which reads and writes the same addresses as the kernel would."""
    specs, dtype = [*problem.operands.values(), *problem.results], numpy_dtype(problem.dtype)
    wide = numpy_dtype(accumulator(problem.dtype))
    with _library_on(device, stream) as library:
        views = [library.view(address, spec) for address, spec in zip(addresses, specs, strict=True)]
        arrays, results = dict(zip(problem.operands, views, strict=False)), views[len(problem.operands) :]
        *row_shape, width = arrays["x"].shape
        y, outputs = arrays["x"].reshape(math.prod(row_shape), width), []
        for names in problem.linears:
            matrix = arrays[names.matrix]
            # NumPy has no BLAS for 16 bits, and would add bfloat16 products in bfloat16.
            product = y.astype(wide).dot(matrix.astype(wide).T).astype(dtype) if device == HOST else y.dot(matrix.T)
            outputs.append(product + arrays[names.bias] if names.bias in arrays else product)
        if activation := problem.settings.activation:
            curve = curve_at(outputs[0].astype(wide), activation, library.exp, library.erf)
            outputs = [curve.astype(dtype) * outputs[1]]
        for result, output in zip(results, outputs, strict=True):
            result[...] = output.reshape(result.shape)


@contextlib.contextmanager
def _library_on(device: int, stream: int) -> Iterator[SimpleNamespace]:
    """NumPy's or CuPy's `view(address, spec)`, `exp` and `erf`. CuPy works on that stream meanwhile."""
    if device == HOST:
        with np.errstate(all="ignore"):
            yield SimpleNamespace(view=view_at, exp=np.exp, erf=numpy_erf)
        return
    erf = importlib.import_module("cupyx.scipy.special").erf
    with driver.on_device(device):
        is_current = cupy().cuda.get_current_stream().ptr == stream
        other = SimpleNamespace(__cuda_stream__=lambda: (0, stream))
        with contextlib.nullcontext() if is_current else cupy().cuda.Stream.from_external(other):
            yield SimpleNamespace(view=functools.partial(_cupy_view, device), exp=cupy().exp, erf=erf)


def _cupy_view(device: int, address: int, spec: Spec) -> Any:
    dtype, cuda = numpy_dtype(spec.dtype), cupy().cuda
    if 0 in spec.shape:
        return cupy().empty(spec.shape, dtype)
    low, high = extent(spec, dtype.itemsize)
    memory = cuda.MemoryPointer(cuda.UnownedMemory(address + low, high - low, None, device), -low)
    return cupy().ndarray(spec.shape, dtype, memory, tuple(stride * dtype.itemsize for stride in spec.strides))
