"""The one private call behind the array API, for either direction and any kind of array."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from . import _formula, _runtime, _streams
from ._dtypes import converted, numpy_dtype
from ._kinds import FOREIGN, Kind, View, kind_of
from ._memory import OverlapCheck, view_at
from ._operands import dense
from ._options import Options
from ._problem import Problem, describe
from ._runtime import HOST

OUT_LABELS = {"y": "out", "total": "residual_out"}
_prepared = _runtime.Cache()


def run(
    options: Options, arrays: Mapping[str, Any], results: tuple[str, ...], labels: Mapping[str, str] = OUT_LABELS
) -> dict[str, Any]:
    """Compute `results`. `arrays` has the operands by name, None where absent; a result among them is written."""
    x, x_label = arrays["x"], labels.get("x", "x")
    home = kind_of(x_label, x)
    device = home.device(x_label, x)
    stream = home.stream(device)
    kinds: dict[str, Kind] = {}
    views = []
    for name, array in arrays.items():
        if array is not None:
            label = labels.get(name, name)
            kind = kinds[name] = kind_of(label, array)
            if array is not x and (other := kind.device(label, array)) != device:
                raise ValueError(f"{label} is on {_place(other)}, but {x_label} is on {_place(device)}")
            views.append(view := kind.view(label, array, stream))
            if not view.writable and name in results:
                raise ValueError(f"{label} is read-only, or cannot say that it is not; it must be a writable array")

    key = (options, results, device, *kinds.items(), *[view.layout for view in views])
    call = _prepared.get(key) or _prepared.keep(key, _ArrayCall(options, kinds, views, results, labels, device))
    addresses = [view.address for view in views]
    call.check_overlap(addresses)
    found = {}
    for name, recipe in call.recipes:
        found[name], address = home.allocate(recipe)
        addresses.append(address)

    # Another library's stream may have work before ours on these arrays, and after.
    others = {kind.stream(device) for kind in call.guests} - {stream}
    for other in others:
        _streams.wait(stream, other, device)
    call.launch(addresses, stream)
    for other in others:
        _streams.wait(other, stream, device)
    if call.borrows:
        _streams.keep_alive(views, stream, device)

    if home is FOREIGN:
        found = {name: FOREIGN.hand_back(result, x, device) for name, result in found.items()}
    for name in call.written:
        found[name] = arrays[name]
        kinds[name].wrote(arrays[name], device)
    return found


def _place(device: int) -> str:
    return "the host" if device == HOST else f"GPU {device}"


class _ArrayCall:
    def __init__(
        self,
        options: Options,
        kinds: Mapping[str, Kind],
        views: Sequence[View],
        results: tuple[str, ...],
        labels: Mapping[str, str],
        device: int,
    ) -> None:
        pairs = zip(kinds.items(), views, strict=True)
        specs = {name: kind.spec(labels.get(name, name), view.layout) for (name, kind), view in pairs}
        problem, home = describe(options, specs, results, labels), kinds["x"]
        self.check_overlap = OverlapCheck(problem, labels)
        self.recipes = [(name, home.recipe(spec, device)) for name, spec in problem.fresh]
        self.written = [name for name in results if name in kinds]
        self.guests = set(kinds.values()) - {home}
        self.borrows = device != HOST and FOREIGN in kinds.values()

        def workspace(size: int) -> tuple[Any, int]:
            return home.allocate(home.recipe(dense((size,), "uint8"), device))

        call = _runtime.Call(problem, device, workspace) if _runtime.has_kernels(device) else _HostCall(problem)
        self.launch = call.launch


class _HostCall:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def launch(self, addresses: Sequence[int], stream: int) -> None:
        problem = self.problem
        arrays = {name: view_at(at, spec) for (name, spec), at in zip(problem.operands, addresses, strict=True)}
        found = _formula.evaluate(problem, {name: a for name, a in arrays.items() if name not in problem.results})
        if fp8 := problem.options.fp8:
            arrays["y"] = arrays["y"].view(numpy_dtype(fp8))
        with np.errstate(all="ignore"):
            # All are rounded before any is stored: a result may be the view of an input that another overwrites.
            for name, values in {
                name: converted(each, arrays[name].dtype.name) for name, each in found.items()
            }.items():
                arrays[name][...] = values
