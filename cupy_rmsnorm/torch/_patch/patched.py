"""A patched norm's class, and its forward."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, SupportsIndex

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_variadic

from .. import _stored
from .._capture import sizes
from .._capture.marks import STATE, PatchedNorm, is_capturing
from .._decode.step import running
from .._dispatch import prepared
from .._dispatch.exporting import is_exporting
from .._dispatch.internals import constant_under_dynamo, guards_suffice, own_parameters, transforms_are_active
from .._dispatch.kernels import has_kernels
from .._dispatch.overwriting import OverwriteDetector
from .._dispatch.route import normalize
from .._recognise.arithmetic import PatchOptions
from .._recognise.recognition import Recognition, recognise, standing_in, unrecognised
from .classes import FUSION, ModuleClass, ask_for_fusion, become, forward_like
from .library_norms import by_stand_in, stand_in_for

OPTIONS = (
    "_cupy_rmsnorm"  # the attribute with PatchOptions as a dict. Of our attributes, only it and FUSION are pickled
)
_PROBES = "_cupy_rmsnorm_probes"
_OWN_ATTRIBUTES = (OPTIONS, STATE, _PROBES, FUSION)
_LAYER_NORM_FORWARD, _LAYER_NORM = torch.nn.LayerNorm.forward, F.layer_norm
_MOST_PROBES = 16


class _NormState(NamedTuple):
    recognition: Recognition
    settings: PatchOptions
    least_bytes: sizes.LeastBytes  # its own forward is faster on a smaller input
    identity: str  # the same for norms with one recognition and the same settings
    overwrites: OverwriteDetector


class Patched(PatchedNorm):
    """A patched norm's class has this and the norm's own class as its bases.

    It keeps the own class's name, because some models choose their initialisers by that.
    """

    _unpatched_class: ModuleClass
    _cupy_rmsnorm_state: _NormState | None = None

    def extra_repr(self) -> str:
        is_served = self._cupy_rmsnorm_state is not None and self._cupy_rmsnorm_state.recognition.is_taken
        own = super().extra_repr()
        return ", ".join(filter(None, [own, "patched by cupy_rmsnorm"])) if is_served else own

    def _recognise_again_if_changed(self) -> None:
        state, original = self._cupy_rmsnorm_state, self._unpatched_class
        if state is not None and _tensors(self, original, state.recognition) is None:
            _recognised_again(self, original, state)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        state = {name: value for name, value in self.__getstate__().items() if name not in (STATE, _PROBES)}
        return _blank, (self._unpatched_class,), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if OPTIONS in state:
            settings = PatchOptions(**_stored.patch_options(state[OPTIONS], PatchOptions._fields))
            adopt(self, first_recognition(self, self._unpatched_class), settings)


def first_recognition(module: torch.nn.Module, original: ModuleClass) -> Recognition:
    if stand_in := stand_in_for(module, original):
        return standing_in(original, original.forward, stand_in)  # type: ignore[arg-type]
    return recognise(module, original, at_rest=True)[0]


def adopt(module: torch.nn.Module, recognition: Recognition, settings: PatchOptions) -> _NormState:
    recognition = recognition.under(settings)
    native = recognition.arithmetic.native if recognition.arithmetic and settings.skips_small else None
    least_bytes, identity = sizes.least_bytes_of_a_norm(native), f"{recognition.number} {settings}"
    state = _NormState(recognition, settings, least_bytes, identity, OverwriteDetector())
    vars(module).update({OPTIONS: settings._asdict(), STATE: state})
    return state


@functools.cache
def patched_class(original: ModuleClass) -> type:
    members = {
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__jit_ignored_attributes__": [*getattr(original, "__jit_ignored_attributes__", ()), *_OWN_ATTRIBUTES],
        "_unpatched_class": original,
        "forward": forward_like(original, _call),
    }
    metaclass: type[type] = type(original)
    return metaclass(original.__name__, (Patched, original), members)


def restore(module: Patched) -> None:
    for name in _OWN_ATTRIBUTES:
        vars(module).pop(name, None)
    # If another library has subclassed it since, as FSDP does, the class stays and forward falls through.
    if "_unpatched_class" in vars(type(module)):
        become(module, module._unpatched_class)


def _blank(original: ModuleClass) -> object:
    """Pickles of patched modules name this function."""
    return object.__new__(patched_class(original))  # type: ignore[arg-type]


def _call(module: Patched, original: ModuleClass, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Hooks may keep this forward after `unpatch`, and then the module has no state.
    state = getattr(module, STATE, None)
    if state is None:
        return original.forward(module, *args, **kwargs)
    if not is_dynamo_compiling() and (step := running.step) and step.final_norms.has(module):
        at_any_size = state._replace(settings=state.settings._replace(skips_small=False))
        y = _on_kernels(module, original, at_any_size, args, kwargs, step.final_norms.normalize)
        return original.forward(module, *args, **kwargs) if y is None else y
    if len(args) == 1 and not kwargs and guards_suffice() and type(x := args[0]) is Tensor and not x.is_nested:
        recognition, has_grad_mode = state.recognition, is_grad_enabled()
        if x.nbytes < state.least_bytes[has_grad_mode]:
            return _by_torch(module, original, x)
        arithmetic = recognition.arithmetic
        if arithmetic and recognition.forward is original.forward and recognition.reads.settings_hold(module):
            weight = own_parameters(module).get(arithmetic.weight)
            is_saved = has_grad_mode and (x.requires_grad or (weight is not None and weight.requires_grad))
            saves_output = state.settings.memory_efficient and not arithmetic.clamp
            if not is_saved or saves_output or state.overwrites.is_idle():
                key = state.identity, has_grad_mode, torch.is_autocast_enabled()
                if known := prepared.find(key, (x, weight)):
                    return known.run(x, weight)[0]
    y = _on_kernels(module, original, state, args, kwargs)
    return original.forward(module, *args, **kwargs) if y is None else y


def _by_torch(module: Any, original: ModuleClass, x: Tensor) -> Any:
    """The module's own forward. That of torch's LayerNorm is cut short, by more time than our wrappers have taken."""
    parameters = own_parameters(module)
    is_torchs = original.forward is _LAYER_NORM_FORWARD and F.layer_norm is _LAYER_NORM
    if is_torchs and "weight" in parameters and "bias" in parameters:
        weight, bias = parameters["weight"], parameters["bias"]
        if not has_torch_function_variadic(x, weight, bias):
            return torch.layer_norm(x, module.normalized_shape, weight, bias, module.eps)
    return original.forward(module, x)


@constant_under_dynamo
def _guard_on(identity: str) -> None:
    """Makes compiled code depend on the identity, since Dynamo guards the arguments of such a function."""


def _on_kernels(
    module: Patched,
    original: ModuleClass,
    state: _NormState,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    normalize: Callable[..., Sequence[Tensor]] = normalize,
) -> Tensor | None:
    """The norm's result, or None if the module's own forward must take this call."""
    given = [*args, *kwargs.values()]
    _guard_on(state.identity)
    if (stand_in := state.recognition.stand_in) and state.recognition.forward is original.forward:
        if is_dynamo_compiling():
            ask_for_fusion(module)
        return by_stand_in(module, original, stand_in, args, kwargs)  # type: ignore[no-any-return]
    if not given or not all(each is None or _is_served(each) for each in given):
        return None
    if state.settings.skips_small and _own_forward_is_faster(state, given[0]):
        return None
    if (tensors := _tensors(module, original, state.recognition)) is None:
        if is_dynamo_compiling():
            return None
        state = _recognised_again(module, original, vars(module)[STATE])
        tensors = _tensors(module, original, state.recognition)
    arithmetic, by_keyword = state.recognition.arithmetic, state.recognition.arguments[len(args) :]
    if arithmetic is None or tensors is None or len(args) > len(state.recognition.arguments):
        return None
    in_order = [*args, *[kwargs.get(name) for name in by_keyword]]
    x, gate = in_order[0], in_order[1] if len(in_order) > 1 else None
    weight, bias = tensors.get(arithmetic.weight), tensors.get(arithmetic.bias)
    if x is None or any(name not in by_keyword for name in kwargs) or not arithmetic.serves(x, gate, weight, bias):
        return None
    norm = arithmetic.norm(x, gate, weight, state.settings.memory_efficient)
    if is_dynamo_compiling():
        ask_for_fusion(module)
    saves_input = gate is not None or arithmetic.clamp or not state.settings.memory_efficient
    may_be_overwritten = saves_input and is_grad_enabled() and _runs_eagerly() and not state.overwrites.is_idle()
    if may_be_overwritten and any(each is not None and each.requires_grad for each in (x, gate, weight, bias)):

        def apply(x: Tensor, gate: Tensor | None = None) -> Tensor:
            return arithmetic.apply(norm, x, gate, weight, bias)

        y = state.overwrites.run(apply, x) if gate is None else state.overwrites.run(apply, x, gate)
    else:
        y = arithmetic.apply(norm, x, gate, weight, bias, normalize)
    if guards_suffice() and arithmetic.is_usual and own_parameters(module).get(arithmetic.weight) is weight:
        has_grad_mode = is_grad_enabled()
        prepared.share((norm, has_grad_mode), (state.identity, has_grad_mode, torch.is_autocast_enabled()), (x, weight))
    return y


def _runs_eagerly() -> bool:
    """A compiler or a function transform keeps its own account of writes."""
    return not (is_dynamo_compiling() or is_exporting() or transforms_are_active() or torch.jit.is_tracing())


def _own_forward_is_faster(state: _NormState, x: Tensor | None) -> bool:
    """Inductor fuses a small norm into its neighbours, which no call of ours can match.

    A checkpoint's recomputation must decide as its forward did, so this does not depend on who is watching.
    """
    if x is None or x.is_nested:
        return False
    if is_dynamo_compiling():
        return not (is_capturing() or is_exporting()) and sizes.is_surely_small_for_inductor(x)
    return type(x) is Tensor and x.nbytes < state.least_bytes[is_grad_enabled()]


def _is_served(x: object) -> bool:
    if not isinstance(x, Tensor) or not has_kernels(x):
        return False
    return x.layout == torch.jagged or (x.layout == torch.strided and not x.is_nested)


def _tensors(module: Patched, original: ModuleClass, recognition: Recognition) -> dict[str | None, Tensor] | None:
    """The tensors that the forward reads, or None if anything that the recognition rests on has changed."""
    reads = recognition.reads
    holds = reads.settings_hold_traced(module) if is_dynamo_compiling() else reads.settings_hold(module)
    if not holds or recognition.forward is not original.forward:
        return None
    tensors: dict[str | None, Tensor] = {}
    for name, shape in reads.tensors:
        tensor = getattr(module, name, None)
        if not isinstance(tensor, Tensor) or tuple(tensor.shape) != shape:
            return None
        tensors[name] = tensor
    return tensors


def _recognised_again(module: Patched, original: ModuleClass, state: _NormState) -> _NormState:
    recognition, took_a_probe = recognise(module, original, at_rest=False)
    vars(module)[_PROBES] = probes = vars(module).get(_PROBES, 0) + took_a_probe
    if probes > _MOST_PROBES:
        recognition = unrecognised(original, "what its forward reads keeps changing")
    recognition = recognition.under(state.settings)
    if recognition.arithmetic is None and state.recognition.arithmetic is not None:
        logging.getLogger("cupy_rmsnorm").warning(
            "%s now runs its own forward: %s", original.__name__, recognition.reason
        )
    return adopt(module, recognition, state.settings)
