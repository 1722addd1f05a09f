"""The norm modules of flash-attn, mamba_ssm, fla and Liger, whose forwards launch their libraries' own kernels.

Such a forward cannot be watched, and runs only on a GPU. So it is known by its name, which says what may stand in for
it. Before the first call of each kind, both forwards run on a probe. The stand-in takes that kind of call only if
they agree, so a version of the library that computes something else keeps its own kernels.
"""

import logging
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import fla, flash_attn, mamba
from .._dispatch.internals import PLAIN_TYPES, constant_under_dynamo
from .._dispatch.kernels import has_kernels
from .._dispatch.norm import norm_settings, specialised
from .._dispatch.route import normalize
from .._recognise.agreement import agree, agree_as_gradients, isolated
from .._recognise.reads import is_plain_value
from .._recognise.recognition import StandIn
from .classes import ModuleClass

_log = logging.getLogger("cupy_rmsnorm")
_PROBES_ROWS, _ANY_WIDTH = (3, 16), 128
_TORCHS_ATTRIBUTES = vars(torch.nn.Module()).keys()


def _flash_attns_plain_norm(module: Any, x: Tensor) -> Tensor:
    return flash_attn.rms_norm(x, module.weight, module.eps)


def _ligers_rms_norm(module: Any, hidden_states: Tensor) -> Tensor:
    rounding = "before_weight" if module.casting_mode == "llama" else "once"
    norm = norm_settings(
        hidden_states.shape[-1], eps=module.variance_epsilon, weight_offset=module.offset, rounding=rounding
    )
    return normalize(norm, hidden_states, module.weight)[0]


def _ligers_layer_norm(module: Any, hidden_states: Tensor) -> Tensor:
    norm = norm_settings(hidden_states.shape[-1], eps=module.variance_epsilon, centered=True)
    return normalize(norm, hidden_states, module.weight, module.bias)[0]


class _Known(NamedTuple):
    library: str
    pattern: str  # of the module and the class that define the forward
    forward: Callable[..., Any]  # it reads the same attributes of the module as the library's does


_KNOWN = (
    _Known("flash-attn", r"flash_attn\.ops\.triton\.layer_norm\.RMSNorm", flash_attn.RMSNorm.forward),
    _Known("flash-attn", r"flash_attn\.ops\.rms_norm\.RMSNorm", _flash_attns_plain_norm),
    _Known("flash-attn", r"flash_attn\..*\.DropoutAddRMSNorm", flash_attn.DropoutAddRMSNorm.forward),
    _Known("flash-attn", r"flash_attn\..*\.DropoutAddLayerNorm", flash_attn.DropoutAddLayerNorm.forward),
    _Known("mamba_ssm", r"mamba_ssm\..*\.layer_?norm\.RMSNorm", flash_attn.RMSNorm.forward),
    _Known("mamba_ssm", r"mamba_ssm\..*\.layernorm_gated\.RMSNorm", mamba.RMSNorm.forward),
    _Known("mamba_ssm", r"mamba_ssm\..*\.layernorm_gated\.LayerNorm", mamba.LayerNorm.forward),
    *(_Known("fla", rf"fla\..*\.{name}", getattr(fla, name).forward) for name in fla.__all__ if name != "l2norm"),
    _Known("Liger", r"liger_kernel\..*\.LigerRMSNorm\w*", _ligers_rms_norm),
    _Known("Liger", r"liger_kernel\..*\.LigerLayerNorm", _ligers_layer_norm),
)


def stand_in_for(module: torch.nn.Module, original: ModuleClass) -> StandIn | None:
    """None if the class's forward is no library's."""
    owner = next(each for each in original.__mro__ if "forward" in vars(each))
    known = next((each for each in _KNOWN if re.fullmatch(each.pattern, f"{owner.__module__}.{owner.__name__}")), None)
    if known is None or getattr(original.forward, "__module__", None) != owner.__module__:  # it has been replaced
        return None
    attributes = {name: value for name, value in vars(module).items() if name not in _TORCHS_ATTRIBUTES}
    settings = tuple(name for name, value in attributes.items() if is_plain_value(value))
    return StandIn(known.library, known.forward, "LayerNorm" in owner.__name__, settings)


def by_stand_in(
    module: Any, original: ModuleClass, stand_in: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """The result, or None if the module's own forward must take this call."""
    given = [*args, *kwargs.values()]
    tensors = [each for each in given if isinstance(each, Tensor)]
    if not tensors or _drops_values(module):  # only its own kernel draws the mask that a seed has promised
        return None
    x, parameters = tensors[0], [getattr(module, name, None) for name in ("weight", "bias")]
    if any(each.is_nested or each.shape != x.shape for each in tensors):
        return None
    for each in (*tensors, *parameters):
        if each is not None and not (type(each) in PLAIN_TYPES and each.device == x.device and has_kernels(each)):
            return None
    if x.ndim == 0 or not all(each is None or isinstance(each, (Tensor, bool)) for each in given):
        return None
    kind = (
        tuple([(name, specialised(getattr(module, name, None))) for name in stand_in.settings]),
        tuple([None if each is None else each.dtype for each in parameters]),
        _ANY_WIDTH if parameters[0] is None else specialised(parameters[0].shape[-1]),
        tuple([each.dtype if isinstance(each, Tensor) else each for each in given]),
        tuple(kwargs),
        x.device,
        torch.is_grad_enabled(),
    )
    return stand_in.forward(module, *args, **kwargs) if _agrees(original, stand_in.forward, kind) else None


def _drops_values(module: Any) -> bool:
    return bool(module.training and (getattr(module, "drop", None) is not None or getattr(module, "p", 0)))


class _KindOfCall(NamedTuple):
    """All that a probe is built from. Dynamo hands it over as a plain tuple."""

    settings: tuple[tuple[str, object], ...]  # the module's attributes
    parameters: tuple[torch.dtype | None, ...]  # of the weight and the bias
    width: int
    arguments: tuple[object, ...]  # a dtype stands for a tensor
    keywords: tuple[str, ...]  # of the last arguments
    device: torch.device
    has_grad_mode: bool


_agreements: dict[tuple[object, ...], bool] = {}


@constant_under_dynamo
def _agrees(original: ModuleClass, forward: Callable[..., Any], kind: tuple[Any, ...]) -> bool:
    key = original.forward, kind
    if key not in _agreements:
        call = _KindOfCall(*kind)
        if call.device.type == "cuda" and torch.cuda.is_current_stream_capturing():  # a probe waits for the device
            return False
        objection = isolated(_objection, original, forward, call)
        if objection:
            _log.warning("%s keeps its own kernels for calls like this one: %s", original.__name__, objection)
        _agreements[key] = not objection
    return _agreements[key]


def _objection(original: ModuleClass, forward: Callable[..., Any], call: _KindOfCall) -> str | None:
    """Why the stand-in cannot take such calls, or None if it can."""
    try:
        with torch.set_grad_enabled(call.has_grad_mode), torch.cuda.device(_index_of(call.device)):
            (wanted, wanted_gradients), (found, gradients) = (
                _run(original, each, call) for each in (original.forward, forward)
            )
    except Exception as error:  # the library's code may refuse a probe in any way
        return f"a probe raised {type(error).__name__}: {error}"
    if len(found) != len(wanted) or not all(map(agree, found, wanted)):
        return "ours give other values on a probe, or round them otherwise"
    narrowest = min(each.itemsize for each in (*wanted, *wanted_gradients))
    if not all(agree_as_gradients(a, b, narrowest) for a, b in zip(gradients, wanted_gradients, strict=True)):
        return "ours give other gradients on a probe"
    return None


def _index_of(device: torch.device) -> int:
    """For `torch.cuda.device`, which does nothing for a negative one. Triton launches on the current GPU."""
    return device.index if device.type == "cuda" else -1


def _run(
    original: ModuleClass, forward: Callable[..., Any], call: _KindOfCall
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """The results and the gradients. Each run draws the same tensors anew, since a library may write into them."""
    random, leaves = torch.Generator().manual_seed(0), []

    def drawn(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.randn(shape, generator=random, device="cpu").to(call.device, dtype)

    module = object.__new__(original)
    torch.nn.Module.__init__(module)
    vars(module).update(call.settings, drop=None, training=False)
    for name, dtype in zip(("weight", "bias"), call.parameters, strict=True):
        parameter = None if dtype is None else torch.nn.Parameter(drawn([call.width], dtype))
        vars(module)[name] = parameter
        leaves += [] if parameter is None else [parameter]

    # A mean shows centring, and small rows show eps.
    sizes = torch.logspace(1, -3, _PROBES_ROWS[-1], device=call.device).unsqueeze(-1)
    arguments = list(call.arguments)
    for number, given in enumerate(arguments):
        if isinstance(given, torch.dtype):
            values = (drawn([*_PROBES_ROWS, call.width], torch.float32) + 0.5) * sizes
            arguments[number] = values.to(given).requires_grad_()
            leaves.append(arguments[number])  # type: ignore[arg-type]
    by_position = len(arguments) - len(call.keywords)
    found = forward(module, *arguments[:by_position], **dict(zip(call.keywords, arguments[by_position:], strict=True)))
    results = found if isinstance(found, tuple) else (found,)
    if not call.has_grad_mode:
        return results, ()
    incoming = [drawn(each.shape, each.dtype) for each in results]
    return [each.detach() for each in results], torch.autograd.grad(results, leaves, incoming)
