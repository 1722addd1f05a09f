"""The one private forward: it sends a call to a prepared launch, to the operators or to the formula."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from ..._spec.operands import forward_results
from ..._spec.options import from_text
from . import autograd, internals, kernels, operators, prepared
from .eager import differentiable_call
from .exporting import may_be_exporting
from .formula import TorchFormula
from .internals import PLAIN_TYPES, guards_suffice
from .norm import NormSettings
from .request import Request, label, signature_of


@internals.constant_under_dynamo
def _results(options: str, *given: str) -> str:
    return " ".join(forward_results(from_text(options), given))


def normalize(
    norm: NormSettings, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, **others: Tensor | None
) -> Sequence[Tensor]:
    """y, the total, the unquantised y and the scales, as far as the call has them. An absent operand is None."""
    if bias is None and not others and guards_suffice() and type(x) is Tensor and type(weight) in PLAIN_TYPES:
        key = norm, is_grad_enabled()
        if known := prepared.find(key, (x, weight)):
            return known.run(x, weight)
        return _route(norm, {"x": x, "weight": weight}, key)  # type: ignore[dict-item]

    tensors = {"x": x}
    for name, tensor in (("weight", weight), ("bias", bias), *others.items()):
        if tensor is not None:
            tensors[name] = tensor
    if not guards_suffice():
        return _route(norm, tensors, None)
    longer_key, given = (norm, is_grad_enabled(), *tensors), [*tensors.values()]
    known = prepared.find(longer_key, given)
    return known.run(*given) if known else _route(norm, tensors, longer_key)


def _route(norm: NormSettings, tensors: dict[str, Tensor], key: Hashable) -> Sequence[Tensor]:
    """With a key, a call that the kernels can serve directly is prepared and remembered under it."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, (Tensor, torch.fx.Proxy)):
            raise TypeError(f"{label(name)} is a {type(tensor).__name__}; it must be a tensor")
    x, dims = tensors["x"], len(norm.shape)
    if isinstance(x, Tensor) and x.is_nested:
        return _nested(norm, **tensors)
    start, is_checked = -dims if norm.axis is None else norm.axis, isinstance(x, Tensor) and not torch.jit.is_tracing()
    if dims == 0 or (is_checked and tuple(x.shape[start:][:dims]) != norm.shape):
        which = "the last one or more sizes" if norm.axis is None else f"the sizes from axis {norm.axis} on"
        raise ValueError(f"normalized_shape is {norm.shape}; it must be {which} of input's shape, {tuple(x.shape)}")
    results = tuple(_results(norm.options, *tensors).split())
    written = [name for name in results if name in tensors]
    if written and is_grad_enabled() and any(tensor.requires_grad for tensor in tensors.values()):
        raise RuntimeError(
            f"{label(written[0])} is given, but an argument needs a gradient; call this under torch.no_grad()"
        )
    if is_dynamo_compiling() and not torch.onnx.is_in_onnx_export():
        return _compiled(norm.options, tensors, results)

    autograd.refuse_tables_gradients(tensors)
    request = Request(from_text(norm.options), tensors, results)
    is_direct = key is not None and not internals.is_watched() and all(map(internals.is_plain, tensors.values()))
    if is_direct and kernels.has_kernels(x):
        run = differentiable_call(request) if autograd.needs_derivative(tensors) else kernels.kernel_call(request)
        return prepared.remember(key, request, run)(*tensors.values())
    if is_direct and written:
        return [*kernels.compute(request).values()]
    if written and not (torch.jit.is_tracing() or torch.compiler.is_compiling()):
        request.problem()
        request.check_memory()
    inputs = {name: tensor for name, tensor in tensors.items() if name not in written}
    return _copied(_functional(request._replace(tensors=inputs), is_direct), tensors)


def _functional(request: Request, is_direct: bool) -> dict[str, Tensor]:
    options, tensors, results = request
    if torch.onnx.is_in_onnx_export():
        return TorchFormula(options, tensors, portable=True).results(results)
    if internals.transforms_are_active() and not torch.compiler.is_compiling():
        return autograd.transformed(request)
    if is_direct and not (options.fp8 or options.memory_efficient):
        request.problem()
        request.check_memory()
        found = TorchFormula(options, tensors).results(results)
        return found | {"y": autograd.DenseGradient.apply(found["y"])} if found["y"].requires_grad else found
    return operators.dispatch(request)


def _compiled(options: str, tensors: dict[str, Tensor], results: tuple[str, ...]) -> Sequence[Tensor]:
    """Dynamo traces this. The operators check the call."""
    inputs = {name: tensor for name, tensor in tensors.items() if name not in results}
    given, signature = [*inputs.values()], signature_of(inputs, results)
    is_plain = all(type(tensor) in PLAIN_TYPES for tensor in tensors.values())
    if len(inputs) == len(tensors) or not is_plain or may_be_exporting():
        found = operators.run(given, signature, options)
        return _copied({name: found[number] for number, name in enumerate(results)}, tensors)
    blanks = operators.results_for(given, signature, options)
    outputs = [tensors.get(name, blanks[number]) for number, name in enumerate(results)]
    operators.run_into(given, outputs, signature, options)
    return outputs


def _copied(found: dict[str, Tensor], tensors: dict[str, Tensor]) -> list[Tensor]:
    """Subclasses, tracers and exported programs know only the functional operator, so a copy fills an `out`."""
    targets = {name: tensors[name] for name in found if name in tensors}
    for name, target in targets.items():
        if target.dtype == torch.uint8 and found[name].itemsize == 1:
            found[name] = found[name].view(torch.uint8)
        if target.shape != found[name].shape or target.dtype != found[name].dtype:
            raise ValueError(
                f"{label(name)} is {target.dtype} of shape {tuple(target.shape)}; "
                f"it must be {found[name].dtype} of shape {tuple(found[name].shape)}"
            )
    return [targets[name].copy_(result) if name in targets else result for name, result in found.items()]


def _nested(
    norm: NormSettings, x: Any, weight: Tensor | None = None, bias: Tensor | None = None, **others: Tensor
) -> Sequence[Tensor]:
    if (
        others
        or norm.axis is not None
        or (x.layout == torch.jagged and internals.ragged_axis(x) >= x.ndim - len(norm.shape))
    ):
        raise TypeError("input is nested; only the plain norm over its last, regular axes is supported")
    if x.layout != torch.jagged:
        parts, dims = x.unbind(), len(norm.shape)
        rows = [part.reshape(-1, *part.shape[-dims:]) for part in parts]
        pieces = normalize(norm, torch.cat(rows), weight, bias)[0].split([len(each) for each in rows])
        return [torch.nested.as_nested_tensor([y.view(part.shape) for y, part in zip(pieces, parts, strict=True)])]
    values, axis = normalize(norm, x.values(), weight, bias)[0], internals.ragged_axis(x)
    lengths = internals.known_lengths(x)
    return [torch.nested.nested_tensor_from_jagged(values, x.offsets(), x.lengths(), jagged_dim=axis, **lengths)]
