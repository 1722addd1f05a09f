"""A patched norm's class, and its forward."""

import functools
import logging
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from .._dispatch.exporting import is_exporting
from .._dispatch.internals import guards_suffice, own_parameters
from .._dispatch.kernels import has_kernels, prepared, share
from . import sizes
from .classes import FUSION, ask_for_fusion, become, forward_like, is_capturing
from .recipe import Settings
from .verdict import Verdict, judge, refusal

# The first is pickled: Settings as a dict. Version 0.1 kept its whole recipe there; the rest is ignored.
OPTIONS, _STATE, _PROBES = "_cupy_rmsnorm", "_cupy_rmsnorm_state", "_cupy_rmsnorm_probes"
_OWN_ATTRIBUTES = (OPTIONS, _STATE, _PROBES, FUSION)
_MOST_PROBES = 16


class _State(NamedTuple):
    verdict: Verdict
    settings: Settings
    least_bytes: tuple[int, int]  # without a gradient and with one. Its own forward is faster on a smaller input


class Patched(torch.nn.Module):
    """Goes in front of a norm's own class, in a subclass of the same name: initialisers match on that."""

    _unpatched_class: Any
    _cupy_rmsnorm_state: _State | None = None

    def extra_repr(self) -> str:
        is_served = self._cupy_rmsnorm_state is not None and self._cupy_rmsnorm_state.verdict.recipe is not None
        return ", ".join(filter(None, [super().extra_repr(), "patched by cupy_rmsnorm" * is_served]))

    def __reduce_ex__(self, protocol: Any) -> Any:
        state = {name: value for name, value in self.__getstate__().items() if name not in (_STATE, _PROBES)}
        return _blank, (self._unpatched_class,), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if OPTIONS in state:
            settings = Settings(**{name: value for name, value in state[OPTIONS].items() if name in Settings._fields})
            adopt(self, judge(self, self._unpatched_class, at_rest=True)[0], settings)


def adopt(module: Any, verdict: Verdict, settings: Settings) -> _State:
    verdict = verdict.under(settings)
    native = verdict.recipe.native if verdict.recipe and settings.skips_small else None
    state = _State(verdict, settings, sizes.least_bytes_of_a_norm(native))
    vars(module).update({OPTIONS: settings._asdict(), _STATE: state})
    return state


@functools.cache
def patched_class(original: Any) -> type:
    members = {
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__jit_ignored_attributes__": [*getattr(original, "__jit_ignored_attributes__", ()), *_OWN_ATTRIBUTES],
        "_unpatched_class": original,
        "forward": forward_like(original, _call),
    }
    return type(original)(original.__name__, (Patched, original), members)  # type: ignore[no-any-return]


def restore(module: Patched) -> None:
    for name in _OWN_ATTRIBUTES:
        vars(module).pop(name, None)
    # If another library has subclassed it since, as FSDP does, the class stays and forward falls through.
    if "_unpatched_class" in vars(type(module)):
        become(module, module._unpatched_class)


def _blank(original: type) -> Any:
    """Pickles of patched modules name this function."""
    return object.__new__(patched_class(original))


_blank.__module__ = __package__


def refresh(module: Any) -> None:
    """Probe it again if what it reads has changed, which a captured forward cannot do."""
    state, original = getattr(module, _STATE), module._unpatched_class
    if state is not None and _tensors(module, original, state.verdict) is None:
        _judged_again(module, original, state)


def _call(module: Any, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Hooks may keep this forward after `unpatch`, and then the module has no state.
    state = getattr(module, _STATE, None)
    if state is not None and guards_suffice() and len(args) == 1 and not kwargs:
        verdict, _, least_bytes = state
        if least_bytes[1] and _is_smaller(args[0], least_bytes[is_grad_enabled()]):
            return original.forward(module, *args)
        known = prepared.get((state, is_grad_enabled(), torch.is_autocast_enabled()))
        if known and verdict.forward is original.forward and verdict.watch.settings_hold(module):
            x, weight = args[0], own_parameters(module).get(verdict.recipe.weight)
            for guard, run in known if type(x) is Tensor and not x.is_nested else ():
                if guard(x, weight):
                    return run(x, weight)[0]
    y = None if state is None else _on_kernels(module, original, state, args, kwargs)
    return original.forward(module, *args, **kwargs) if y is None else y


def _is_smaller(x: object, least_bytes: int) -> bool:
    return type(x) is Tensor and not x.is_nested and x.nbytes < least_bytes


def _on_kernels(module: Any, original: Any, state: _State, args: tuple[Any, ...], kwargs: Any) -> Tensor | None:
    """None for a call that the module's own forward must answer, or refuse."""
    given = [*args, *kwargs.values()]
    if not given or not all(each is None or _is_served(each) for each in given):
        return None
    if state.settings.skips_small and _own_forward_is_faster(state, given[0]):
        return None
    if (tensors := _tensors(module, original, state.verdict)) is None:
        if is_dynamo_compiling():
            return None
        state = _judged_again(module, original, state)
        tensors = _tensors(module, original, state.verdict)
    recipe, by_keyword = state.verdict.recipe, state.verdict.arguments[len(args) :]
    if recipe is None or tensors is None or len(args) > len(state.verdict.arguments):
        return None
    x, gate = [*args, *[kwargs.get(name) for name in by_keyword], None][:2]
    weight, bias = tensors.get(recipe.weight), tensors.get(recipe.bias)
    if x is None or any(name not in by_keyword for name in kwargs) or not recipe.serves(x, gate, weight, bias):
        return None
    norm = recipe.norm(x, gate, weight, state.settings.memory_efficient)
    if is_dynamo_compiling():
        ask_for_fusion(module)
    y = recipe.apply(norm, x, gate, weight, bias)
    if guards_suffice() and recipe.is_usual and own_parameters(module).get(recipe.weight) is weight:
        share((norm, is_grad_enabled()), (state, is_grad_enabled(), torch.is_autocast_enabled()), x, weight)
    return y


def _own_forward_is_faster(state: _State, x: Tensor | None) -> bool:
    """Inductor fuses a small norm into its neighbours, which no call of ours can match.

    A checkpoint's recomputation must decide as its forward did, so this does not depend on who is watching.
    """
    if x is None or x.is_nested:
        return False
    if is_dynamo_compiling():
        return not (is_capturing() or is_exporting()) and sizes.is_surely_small_for_inductor(x)
    return _is_smaller(x, state.least_bytes[is_grad_enabled()])


def _is_served(x: Any) -> bool:
    if not isinstance(x, Tensor) or not has_kernels(x):
        return False
    return x.layout == torch.jagged or (x.layout == torch.strided and not x.is_nested)


def _tensors(module: Any, original: Any, verdict: Verdict) -> dict[Any, Tensor] | None:
    """Those that the forward reads, or None if anything that the verdict rests on has changed."""
    watch = verdict.watch
    holds = watch.settings_hold_traced(module) if is_dynamo_compiling() else watch.settings_hold(module)
    if not holds or verdict.forward is not original.forward:
        return None
    tensors = {}
    for name, shape in watch.tensors:
        tensors[name] = tensor = getattr(module, name, None)
        if not isinstance(tensor, Tensor) or tuple(tensor.shape) != shape:
            return None
    return tensors  # type: ignore[return-value]


def _judged_again(module: Any, original: Any, state: _State) -> _State:
    verdict, took_a_probe = judge(module, original, at_rest=False)
    vars(module)[_PROBES] = probes = vars(module).get(_PROBES, 0) + took_a_probe
    if probes > _MOST_PROBES:
        verdict = refusal(original, "what its forward reads keeps changing")
    verdict = verdict.under(state.settings)
    if verdict.recipe is None and state.verdict.recipe is not None:
        logging.getLogger("cupy_rmsnorm").warning("%s now runs its own forward: %s", original.__name__, verdict.reason)
    return adopt(module, verdict, state.settings)
