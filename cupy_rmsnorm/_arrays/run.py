"""The one private call behind the array API, for either direction and any kind of array."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from .._runtime import devices
from .._runtime.call import Geometry, Given, PreparedCall, Signature
from .._runtime.devices import HOST
from .._spec import float64
from .._spec.dtypes import converted, numpy_dtype
from .._spec.operands import ARGUMENTS
from .._spec.options import Options
from .._spec.overlap import OverlapCheck, view_at
from .kinds import FOREIGN, JAX, ArrayView, Kind, kind_of
from .ordering import Ordering

prepared = devices.Cache()


def run(
    options: Options, arrays: Mapping[str, object], results: tuple[str, ...], labels: Mapping[str, str] = ARGUMENTS
) -> dict[str, Any]:
    """Compute `results`. `arrays` has the operands by name, None where absent; a result among them is written."""
    x, x_label = arrays["x"], labels.get("x", "x")
    home = kind_of(x_label, x)
    device = home.device(x_label, x)
    stream = home.stream(device)
    kinds: dict[str, Kind] = {}
    views, addresses = [], []
    key: tuple[Hashable, ...] = (options, results, device, x_label)
    geometry: Geometry = ()
    for name, array in arrays.items():
        if array is not None:
            label = labels.get(name, name)
            kind = kinds[name] = kind_of(label, array)
            if array is not x and (other := kind.device(label, array)) != device:
                check_device(label, other, x_label, device)
            address, shape, strides, dtype, _, writable, _ = view = kind.view(label, array, stream)
            if not writable and name in results:
                raise ValueError(f"{label} is read-only, or cannot say that it is not; it must be a writable array")
            views.append(view)
            addresses.append(address)
            key += name, kind, dtype, len(shape)
            geometry += shape, strides

    if not devices.has_kernels(device):
        found = _by_formula(_signature(options, kinds, views, results, labels), geometry, addresses, home)
    else:
        if (call := prepared.get(key)) is None:
            signature = _signature(options, kinds, views, results, labels)
            call = prepared.keep(key, _ArrayCall(signature, geometry, kinds, device))
        found = call(geometry, addresses, stream, views)

    if home is FOREIGN or home is JAX:
        found = {name: FOREIGN.hand_back(result, x, device) for name, result in found.items()}
    for name in results:
        if name in kinds:
            found[name] = arrays[name]
            kinds[name].wrote(arrays[name], device)
    return found


def check_device(label: str, device: int, x_label: str, x_device: int) -> None:
    if device != x_device:
        raise ValueError(f"{label} is on {_place(device)}, but {x_label} is on {_place(x_device)}")


def _place(device: int) -> str:
    return "the host" if device == HOST else f"GPU {device}"


def _signature(
    options: Options,
    kinds: Mapping[str, Kind],
    views: Sequence[ArrayView],
    results: tuple[str, ...],
    labels: Mapping[str, str],
) -> Signature:
    given = [
        Given(name, dtype) if isinstance(dtype, str) else Given(name, dtype.name, dtype.itemsize or 1)
        for name, dtype in zip(kinds, (view.dtype for view in views), strict=True)
    ]
    return Signature(options, tuple(given), results, labels)


class _ArrayCall:
    def __init__(self, signature: Signature, geometry: Geometry, kinds: Mapping[str, Kind], device: int) -> None:
        self._home = home = kinds["x"]
        self._ordering = Ordering(home, [*kinds.values()], device)
        self._call = PreparedCall(
            signature,
            [name for name, _ in signature.problem(geometry).fresh],
            device,
            lambda dtype: home.result_type(dtype, device),
            lambda size: home.workspace(size, device),
        )

    def __call__(
        self, geometry: Geometry, addresses: list[int], stream: int, views: Sequence[ArrayView]
    ) -> dict[str, object]:
        call, found = self._call, {}
        sized = call.known.get(geometry) or call.size(geometry)
        for number, layout in enumerate(sized.results):
            found[call.fresh[number]], address = self._home.allocate(layout.shape, layout.strides, layout.dtype)
            addresses.append(address)
        self._ordering.launch(call.for_addresses(sized.launcher, geometry, addresses), addresses, stream, views)
        return found


def _by_formula(signature: Signature, geometry: Geometry, addresses: list[int], home: Kind) -> dict[str, object]:
    problem, found = signature.problem(geometry), {}
    OverlapCheck(problem.operands[: problem.given], problem.results, signature.labels)(addresses)
    for name, spec in problem.fresh:
        found[name], address = home.allocate(spec.shape, spec.strides, home.result_type(spec.dtype, HOST))
        addresses.append(address)
    arrays = {name: view_at(at, spec) for (name, spec), at in zip(problem.operands, addresses, strict=True)}
    exact = float64.evaluate(problem, {name: array for name, array in arrays.items() if name not in problem.results})
    if fp8 := problem.options.fp8_dtype:
        arrays["y"] = arrays["y"].view(numpy_dtype(fp8))
    with np.errstate(all="ignore"):
        # All are rounded before any is stored: a result may be the view of an input that another overwrites.
        rounded = {name: converted(values, arrays[name].dtype.name) for name, values in exact.items()}
    for name, values in rounded.items():
        arrays[name][...] = values
    return found
