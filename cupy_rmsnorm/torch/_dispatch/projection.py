"""A norm with the linear layers that follow it: one launch for a few rows, and otherwise the separate calls.

Compilers and tracers see the operator `cupy_rmsnorm::norm_linear`. Exported programs store its tensors' names and
`Projection.text`.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._plan.layout import ALIGNMENT
from ..._runtime import devices
from ..._runtime.plans import Launcher
from ..._runtime.projection import projection_launcher
from ..._spec.curves import ActivationSettings, checked_glu
from ..._spec.options import from_text
from ..._spec.overlap import check_storage
from ..._spec.projection import (
    MOST_ROWS,
    Projection,
    ProjectionProblem,
    checked_projection,
    linears_in,
    named_operands,
    projection_from_text,
)
from ..._spec.strides import Spec
from . import internals, operators
from .activation import Activation, activated
from .dense import LOW_ADDRESS
from .formula import TorchFormula
from .kernels import has_kernels
from .norm import NormSettings
from .request import LABELS, label, spec
from .route import normalize

Tensors = Mapping[str, Tensor]  # by the names in _spec/projection.py
_OF_NORM = ("weight", "bias")

operators.library.define("norm_linear(Tensor[] tensors, str names, str settings) -> Tensor[]", tags=operators.TAGS)
operator = torch.ops.cupy_rmsnorm.norm_linear.default


@internals.constant_under_dynamo
def settings_text(norm: str, glu: object) -> str:
    """From the norm's `Options.text` and the caller's `glu`."""
    return _settings_text(norm, checked_glu(glu))


@functools.lru_cache(maxsize=256)
def _settings_text(norm: str, activation: ActivationSettings | None) -> str:
    return Projection(from_text(norm), activation).text


def named_tensors(x: Tensor, weight: Tensor | None, bias: Tensor | None, matrices: Any, matrix_biases: Any) -> Tensors:
    """From `norm_linear`'s arguments."""
    biases = None if matrix_biases is None else _listed(matrix_biases)
    tensors = named_operands(x, weight, bias, _listed(matrices), biases)
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{label(name)} is a {type(tensor).__name__}; it must be a tensor")
    return tensors


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, (list, tuple, torch.nn.ParameterList)) else [given]


def project(settings: str, tensors: Tensors) -> Sequence[Tensor]:
    """The outputs, then y if it is asked for. `settings` is a `Projection.text`."""
    if not _may_suit_the_kernel(tensors):
        return _separate_calls(settings, tensors)
    if internals.is_watched():
        return operator([*tensors.values()], " ".join(tensors), settings)  # type: ignore[no-any-return]
    return _directly(settings, tensors)


def _may_suit_the_kernel(tensors: Tensors) -> bool:
    """Whether the call may have few rows, and needs nothing of torch's: no derivative, no cast and no subclass."""
    x, is_compiling = tensors["x"], torch.compiler.is_compiling()
    for each in tensors.values():
        is_plain = type(each) in internals.PLAIN_TYPES or internals.is_fake(each)
        if not is_plain or each.is_nested or each.layout != torch.strided:
            return False
        if each.requires_grad and torch.is_grad_enabled():
            return False
    if torch.onnx.is_in_onnx_export() or internals.transforms_are_active():
        return False
    if not is_compiling and internals.tangents_are_possible():
        return False
    has_many_rows = math.prod(x.shape[:-1]) > MOST_ROWS
    if is_compiling:  # a guard on a symbolic count would compile the user's code twice
        has_many_rows = internals.is_known_without_a_guard(has_many_rows)
    return not (has_many_rows or is_cast_by_autocast(tensors))


def is_cast_by_autocast(tensors: Tensors) -> bool:
    kind = tensors["x"].device.type
    if kind not in ("cuda", "cpu") or not torch.is_autocast_enabled(kind):
        return False
    return any(each.dtype != torch.get_autocast_dtype(kind) for name, each in tensors.items() if name not in _OF_NORM)


def _directly(settings: str, tensors: Tensors) -> Sequence[Tensor]:
    x = tensors["x"]
    if math.prod(x.shape[:-1]) > MOST_ROWS or not (has_kernels(x) and all(map(internals.is_plain, tensors.values()))):
        return _separate_calls(settings, tensors)
    if (results := _launched(settings, tensors)) is not None:
        return results
    read = projection_from_text(settings)
    if read.norm is None:
        return _separate_calls(settings, tensors)
    # It may be only the norm that the kernel does not take.
    y = _normalised(read.norm.text, tensors)
    rest = {name: tensor for name, tensor in tensors.items() if name not in _OF_NORM} | {"x": y}
    outputs = _directly(read.without_norm.text, rest)
    return [*outputs, y] if read.returns_normalised else outputs


# ---- The kernel.


class _Prepared(NamedTuple):
    launcher: Launcher | None  # None where the kernel does not take the whole call
    results: Sequence[Spec]
    dtype: torch.dtype
    empty: internals.Empty


_prepared = devices.Cache()


def _launched(settings: str, tensors: Tensors) -> list[Tensor] | None:
    """None if the kernel does not take the whole call. Nothing has been launched then."""
    addresses = [tensor.data_ptr() for tensor in tensors.values()]
    if min(addresses) < LOW_ADDRESS:
        _check_memory(tensors)
    key = (
        settings,
        *tensors,
        *[(each.shape, each.stride(), each.dtype, each.device) for each in tensors.values()],
        *[address % ALIGNMENT for address in addresses],
    )
    launcher, specs, dtype, empty = _prepared.get(key) or _prepared.keep(key, _prepare(settings, tensors))
    if launcher is None:
        return None
    results = [empty(each.shape, each.strides, dtype) for each in specs]
    launcher(addresses + [each.data_ptr() for each in results], internals.stream_function(tensors["x"].device)())
    return results


def _prepare(settings: str, tensors: Tensors) -> _Prepared:
    problem, x = checked(settings, tensors), tensors["x"]
    _check_memory(tensors)
    misaligned = [name for name, tensor in tensors.items() if tensor.data_ptr() % ALIGNMENT]
    launcher = projection_launcher(problem, x.get_device(), misaligned)
    return _Prepared(launcher, problem.results, getattr(torch, problem.dtype), internals.empty_function(x.device))


def _check_memory(tensors: Tensors) -> None:
    for name, tensor in tensors.items():
        check_storage(label(name), tensor)
        if tensor.data_ptr() % tensor.itemsize:
            raise ValueError(f"{label(name)} starts at an address that is not a multiple of its item size")


def checked(settings: str, tensors: Tensors, checks_dtypes: bool = True) -> ProjectionProblem:
    x = tensors["x"]
    for name, tensor in tensors.items():
        if tensor.device != x.device:
            raise ValueError(f"{name} is on {tensor.device}, but input is on {x.device}")
    specs = {name: spec(tensor) for name, tensor in tensors.items()}
    return checked_projection(projection_from_text(settings), specs, LABELS, checks_dtypes)


# ---- The separate calls.


def _separate_calls(settings: str, tensors: Tensors) -> list[Tensor]:
    """Our norm, torch's `linear` and our activation. Autograd and every tracer can follow those."""
    norm, activation, returns_normalised = _parts_of(settings)
    is_eager = not (torch.compiler.is_compiling() or torch.jit.is_tracing())
    if is_eager and all(type(each) in internals.PLAIN_TYPES and not each.is_nested for each in tensors.values()):
        checked(settings, tensors, checks_dtypes=not is_cast_by_autocast(tensors))
    y = _normalised(norm, tensors) if norm else tensors["x"]
    outputs = [F.linear(y, tensors[each.matrix], tensors.get(each.bias)) for each in linears_in(tensors)]
    if activation:
        # A tracer, a transform or a subclass can follow torch's own operations, and Inductor fuses them.
        is_ours = not internals.is_watched() and all(map(internals.is_plain, outputs)) and has_kernels(outputs[0])
        settled = Activation(*activation)
        outputs = [activated(settled, *outputs) if is_ours else settled.formula(*outputs)]
    if "addend" in tensors:
        outputs = [outputs[0] + tensors["addend"]]
    return [*outputs, y] if returns_normalised else outputs


@internals.constant_under_dynamo
def _parts_of(settings: str) -> tuple[str | None, tuple[Any, ...] | None, bool]:
    """The norm's options as text, the activation's fields, and whether y is returned: constants to Dynamo."""
    read = projection_from_text(settings)
    return read.norm and read.norm.text, read.activation and tuple(read.activation), read.returns_normalised


def _normalised(options: str, tensors: Tensors) -> Tensor:
    x = tensors["x"]
    return normalize(NormSettings((x.shape[-1],), options), x, tensors.get("weight"), tensors.get("bias"))[0]


# ---- The operator.


def _named(tensors: Sequence[Tensor], names: str) -> dict[str, Tensor]:
    return dict(zip(names.split(), tensors, strict=True))


def _run(tensors: Sequence[Tensor], names: str, settings: str) -> list[Tensor]:
    with torch.no_grad(), torch.autocast(tensors[0].device.type, enabled=False):
        return [each.contiguous() for each in _directly(settings, _named(tensors, names))]


def _blanks(tensors: Sequence[Tensor], names: str, settings: str) -> list[Tensor]:
    problem = checked(settings, _named(tensors, names))
    return [tensors[0].new_empty(each.shape, dtype=getattr(torch, each.dtype)) for each in problem.results]


def decomposition(tensors: Sequence[Tensor], names: str, settings: str) -> list[Tensor]:
    """In torch's own operations."""
    named, read = _named(tensors, names), projection_from_text(settings)
    if read.norm is None:
        return _separate_calls(settings, named)
    of_norm = {name: named.pop(name) for name in ("x", *_OF_NORM) if name in named}
    y = TorchFormula(read.norm, of_norm).results(("y",))["y"]
    outputs = _separate_calls(read.without_norm.text, {"x": y, **named})
    return [*outputs, y] if read.returns_normalised else outputs


def _save(ctx: Any, inputs: tuple[list[Tensor], str, str], output: list[Tensor]) -> None:
    tensors, ctx.names, ctx.settings = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, gradients: list[Tensor]) -> tuple[list[Tensor], None, None]:
    """For a program that was traced without gradients, and is then trained."""
    backward = torch.func.vjp(lambda *tensors: decomposition(tensors, ctx.names, ctx.settings), *ctx.saved_tensors)[1]
    return list(backward(gradients)), None, None


operators.library.impl(operator, _run, "CompositeExplicitAutograd")
torch.library.register_fake(operator, _blanks, lib=operators.library)
torch.library.register_autograd(operator, _differentiate, setup_context=_save, lib=operators.library)
