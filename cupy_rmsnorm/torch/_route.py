"""The one private forward: it sends a call to the eager path, the operators or the formula."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from .. import _runtime
from .._options import checked_options, integers, one_of
from . import _autograd, _kernels, _sharding, _vmap  # noqa: F401  (the last two register rules)
from ._eager import EagerCall, guards_suffice, is_plain, is_watched, remember
from ._formula import Formula
from ._operators import FORWARD_INPUTS, dispatch_forward, forward_request
from ._settings import LABELS, Settings, Wanted, forward_results, present, problem_of

_WRITTEN = ("y", "total", "scale_out")
_NAMES = (*FORWARD_INPUTS, *_WRITTEN)
_forwards = _runtime.Cache()


def normalize(normalized_shape: Any, options: tuple[Any, ...], tensors: Sequence[Any], memo: Any = None) -> Any:
    """y, or a tuple of y, the total and the scales, as far as the call has them.

    `options` is a prefix of Settings without `dims`, and `tensors` a prefix of _NAMES, with None where absent.
    If a remembered call serves, its guard and its function are appended to the list `memo`.
    """
    if guards_suffice():
        if type(normalized_shape) is list:
            normalized_shape = tuple(normalized_shape)
        key: tuple[Any, ...]
        try:
            x, weight, bias = given = tensors if len(tensors) == 3 else tensors[:3]
            key = (normalized_shape, options, x.shape, is_grad_enabled(), weight is None, bias is None)
            if len(tensors) == 3 and weight is not None:
                given = (x, weight) if bias is None else given
            else:
                key += tuple(tensor is None for tensor in tensors)
                given = [tensor for tensor in tensors if tensor is not None]
            known = _forwards.get(key, ())
        except (AttributeError, RuntimeError, TypeError):  # no tensor, no shape, or an unhashable option
            return _general(normalized_shape, options, tensors, None)
        for guard, run in known:
            if guard(*given):
                if memo is not None:
                    memo += guard, run
                return run(*given)
        return _general(normalized_shape, options, tensors, key)
    return _general(normalized_shape, options, tensors, None)


def _settings(normalized_shape: Any, options: tuple[Any, ...], tensors: dict[str, Any]) -> Settings:
    for name in ("x", *tensors):
        if not isinstance(tensor := tensors.get(name), (Tensor, torch.fx.Proxy)):
            raise TypeError(f"{LABELS.get(name, name)} is a {type(tensor).__name__}; it must be a tensor")
    if isinstance(normalized_shape, (int, torch.SymInt)):
        normalized_shape = (normalized_shape,)
    x, is_traced = tensors["x"], torch.compiler.is_compiling() or torch.jit.is_tracing()
    if not is_traced and type(x) is Tensor:
        normalized_shape = integers("normalized_shape", normalized_shape)
    dims = len(normalized_shape)
    is_checked = isinstance(x, Tensor) and not torch.jit.is_tracing()
    if dims == 0 or (is_checked and tuple(x.shape[-dims:]) != tuple(normalized_shape)):
        raise ValueError(
            f"normalized_shape is {tuple(normalized_shape)}; it must be the last one or more sizes of input's "
            f"shape, {tuple(x.shape)}"
        )
    settings = Settings(dims, *options)
    if is_traced:  # the operator checks the rest
        return settings
    numbers = checked_options(eps=0.0 if settings.eps is None else settings.eps, weight_offset=settings.weight_offset)
    for name in ("out_dtype", "residual_dtype"):
        if not isinstance(getattr(settings, name), (torch.dtype, type(None))):
            raise TypeError(f"{name} is {getattr(settings, name)!r}; it must be a torch.dtype")
    return settings._replace(
        eps=None if settings.eps is None else numbers.eps,
        weight_offset=numbers.weight_offset,
        memory_efficient=one_of("memory_efficient", settings.memory_efficient, (False, True)),
    )


def _general(normalized_shape: Any, options: tuple[Any, ...], operands: Sequence[Any], key: Any) -> Any:
    """With a key, a call that the kernels can serve directly is prepared and remembered under it."""
    tensors = present(_NAMES, operands)
    if isinstance(x := tensors.get("x"), Tensor) and x.is_nested:
        return _jagged(normalized_shape, options, operands)
    settings = _settings(normalized_shape, options, tensors)
    wanted = Wanted(forward_results(settings, tensors, statistics=False))
    written = {name: tensors[name] for name in _WRITTEN if name in tensors}
    is_direct = not is_watched() and all(map(is_plain, tensors.values()))
    trains = (is_direct or len(written) > 0) and is_grad_enabled() and any(t.requires_grad for t in tensors.values())
    if written and trains:
        label = LABELS.get(next(iter(written)), "scale_out")
        raise RuntimeError(f"{label} is given, but an argument needs a gradient; call this under torch.no_grad()")

    if is_direct and key and _kernels.has_kernels(tensors["x"]):
        given, run = list(tensors.values()), EagerCall(settings, tensors, trains).run
        remember(_forwards.get(key) or _forwards.keep(key, []), given, run)
        return run(*given)
    if is_direct and written:
        found = _kernels.compute(settings, tensors, wanted) | written
    else:
        found = _functional(settings, {name: t for name, t in tensors.items() if name not in written}, is_direct)
        for name, target in written.items():
            found[name] = _copied(name, target, found)
    return found["y"] if len(wanted.names) == 1 else tuple(found[name] for name in wanted.names)


def _functional(settings: Settings, tensors: dict[str, Tensor], is_direct: bool) -> dict[str, Tensor]:
    if torch.onnx.is_in_onnx_export():
        return Formula(settings, tensors, portable=True).forward(forward_results(settings, tensors, statistics=False))
    if torch.compiler.is_compiling():
        return dispatch_forward(settings, tensors)
    if torch._C._are_functorch_transforms_active():
        return _autograd.transformed(settings, tensors)
    if is_direct and not (_kernels.has_kernels(tensors["x"]) or settings.fp8 or settings.memory_efficient):
        problem_of(*forward_request(settings, tensors))
        return Formula(settings, tensors).forward(forward_results(settings, tensors, statistics=False))
    return dispatch_forward(settings, tensors)


def _copied(name: str, target: Tensor, found: dict[str, Tensor]) -> Tensor:
    """Operators are functional, so under a compiler or on a subclass an `out` argument is filled by a copy."""
    result = found[name].view(torch.uint8) if target.dtype == torch.uint8 and found[name].itemsize == 1 else found[name]
    if target.shape != result.shape or target.dtype != result.dtype:
        raise ValueError(
            f"{LABELS.get(name, name)} is {target.dtype} of shape {tuple(target.shape)}; "
            f"it must be {result.dtype} of shape {tuple(result.shape)}"
        )
    return target.copy_(result)


def _jagged(normalized_shape: Any, options: tuple[Any, ...], operands: Sequence[Any]) -> Any:
    x = operands[0]
    dims = 1 if isinstance(normalized_shape, int) else len(normalized_shape)
    if x.layout != torch.jagged or x._ragged_idx >= x.ndim - dims or any(t is not None for t in operands[3:]):
        raise TypeError("input is nested; only the plain norm over a jagged tensor's regular axes is supported")
    values = normalize(normalized_shape, options, (x.values(), *operands[1:]))
    return torch.nested.nested_tensor_from_jagged(values, x.offsets(), x.lengths(), jagged_dim=x._ragged_idx)
