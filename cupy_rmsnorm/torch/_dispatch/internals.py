"""The private names of torch's that the way from a call to a launch needs. Each other folder has such a file too.

Where a private name is only a short cut, the public function stands in for it on a version that lacks it.
"""

import functools
import inspect
import operator
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import _functorch, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

_F = TypeVar("_F")
Empty = Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor]  # from a shape, strides and a dtype
_Pins = Sequence[Sequence[int | None]]
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)

transforms_are_active = torch._C._are_functorch_transforms_active
is_legacy_batched = _functorch.is_legacy_batchedtensor  # by autograd's own vmap, as in gradcheck


# ---- Who is watching.


def is_watched() -> bool:
    """Whether a compiler, a tracer or a transform needs to see an operator."""
    return bool(
        torch.compiler.is_compiling()
        or _len_torch_dispatch_stack()
        or transforms_are_active()
        or forward_ad._current_level >= 0
        or torch.jit.is_tracing()
    )


def guards_suffice() -> bool:
    """The part of `not is_watched()` that a guard does not test. It misses a mode on autograd's threads."""
    return not (is_dynamo_compiling() or _len_torch_dispatch_stack()) and forward_ad._current_level < 0


def tangents_are_possible() -> bool:
    return forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled()


def is_first_order_transform() -> bool:
    """Whether torch.func is taking exactly one derivative, and is not functionalising."""
    kinds, levels = _functorch.TransformType, [level.key() for level in _functorch.get_interpreter_stack()]
    return sum(key in (kinds.Grad, kinds.Jvp) for key in levels) == 1 and kinds.Functionalize not in levels


def backward_pass() -> int | None:
    """A number for the one that is running on this thread."""
    number = torch._C._current_graph_task_id()
    return None if number < 0 else number


def is_in_function_forward() -> bool:
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def constant_under_dynamo(function: _F) -> _F:
    """torch.compiler.assume_constant_result, which takes a second to import Dynamo and then sets this."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def is_transformed(tensor: Tensor) -> bool:
    """Whether it stands for a batch or carries a tangent, so that only torch's own operations can read it."""
    return bool(transforms_are_active() or tangents_are_possible() or is_legacy_batched(tensor))


def has_function_mode() -> bool:
    """Whether a TorchFunctionMode is active, other than the one behind `torch.set_default_device`."""
    if not torch._C._len_torch_function_stack():
        return False
    modes = torch.overrides._get_current_function_mode_stack()
    return not all(type(mode) is torch.utils._device.DeviceContext for mode in modes)


def compiler_is_waiting() -> bool:
    """Whether this frame runs eagerly inside compiled code, so that Dynamo would trace the frames that it calls."""
    return bool(torch._C._dynamo.eval_frame.get_eval_frame_callback())


def dynamo_is_exporting() -> bool:
    """Torch 2.7's public function says no in a strict export."""
    frames = getattr(sys.modules.get("torch._dynamo.symbolic_convert"), "tls", None)
    frame = getattr(frames, "current_tx", None)
    return frame is not None and bool(frame.export)


def attention_backends() -> tuple[bool, ...]:
    """What `sdpa_kernel` allows. The public functions that ask take four times as long."""
    flags = torch._C
    return (
        flags._get_flash_sdp_enabled(),
        flags._get_mem_efficient_sdp_enabled(),
        flags._get_cudnn_sdp_enabled(),
        flags._get_math_sdp_enabled(),
    )


# ---- Checkpoints.

_top_saving_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)


def packing_hook() -> Callable[..., object] | None:
    """What autograd hands its saved tensors to now. Torch 2.7 can tell only that there is something."""
    if _top_saving_hooks is not None:
        hooks = _top_saving_hooks(True)
        return hooks and hooks[0]  # type: ignore[no-any-return]
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return None
    except RuntimeError:
        return _unknown_hook


def _unknown_hook() -> None:
    """Stands for a hook that torch cannot name."""


def checkpoint_of(hook: Callable[..., object]) -> tuple[object, bool] | None:
    """For a hook of torch's non-reentrant checkpoint: its record of one forward, and whether this recomputes it."""
    hook = inspect.unwrap(hook)
    if getattr(hook, "__module__", None) != "torch.utils.checkpoint":
        return None
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
    if hook.__qualname__.startswith("_recomputation_hook.") and "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents(), True
    if hook.__qualname__.startswith("_checkpoint_hook.") and "frame" in cells:
        return cells["frame"].cell_contents, False
    return None


def checkpoints_on_the_stack() -> Iterator[tuple[object, bool]]:
    """From the innermost out: torch's record of each one's forward, and whether this recomputes it.

    Any autograd function counts as a reentrant checkpoint, whose record is its `ctx`.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        code = frame.f_code
        if code.co_name in ("forward", "backward"):
            first = code.co_varnames[0] if code.co_argcount else "self"
            if first != "self" and isinstance(ctx := frame.f_locals.get(first), torch.autograd.function.FunctionCtx):
                yield ctx, code.co_name == "backward"
        elif frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            waiting = getattr(frame.f_locals.get("gen"), "gi_frame", None)
            if code.co_name == "unpack_hook" and "frame" in code.co_freevars:
                yield frame.f_locals["frame"], True
            elif waiting is not None and "new_frame" in waiting.f_locals:
                yield waiting.f_locals["new_frame"], False


def running_node() -> object:
    """The one that backward is in. That of an autograd function is its `ctx`."""
    return torch._C._current_autograd_node()


# ---- Tensors and modules.

_CAN_ASK_WITHOUT_A_GUARD = torch.__version__ >= "2.8"


def is_plain(tensor: Any) -> bool:
    """Whether the tensor's values lie at its address. Lazy zeros and negations, and wrappers, do not."""
    if type(tensor) not in PLAIN_TYPES:
        return False
    return has_storage(tensor) and not (tensor.is_neg() or tensor._is_zerotensor())


def is_known_without_a_guard(condition: bool) -> bool:
    """In compiled code, whether it holds for every size that the graph serves. Dynamo cannot ask before torch 2.8."""
    return _CAN_ASK_WITHOUT_A_GUARD and torch.fx.experimental.symbolic_shapes.statically_known_true(condition)


def is_fake(tensor: Tensor) -> bool:
    """Whether it stands for a plain tensor in an export that does not use Dynamo."""
    return type(tensor).__name__ in ("FakeTensor", "FunctionalTensor")


def has_storage(tensor: Tensor) -> bool:
    return torch._C._has_storage(tensor)


def inner_tensors(tensor: Any) -> list[Tensor]:
    """Those that a wrapper subclass holds, or else the tensor itself."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    held = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [inner for each in held if isinstance(each, Tensor) for inner in inner_tensors(each)]


class WriteCounter:
    """Follows the writes into a tensor and its views, without keeping its memory."""

    def __init__(self, tensor: Tensor) -> None:
        self._alias, self._version = tensor.detach(), tensor._version
        self._alias.data = tensor.new_empty(0)  # it keeps its version counter

    def has_advanced(self) -> bool:
        return self._alias._version != self._version


def ragged_axis(jagged: Any) -> int:
    return int(jagged._ragged_idx)


def known_lengths(jagged: Any) -> dict[str, int | None]:
    """The shortest and longest sequence, where the tensor has them. Finding them would wait for the device."""
    return {"min_seqlen": jagged._maybe_min_seqlen, "max_seqlen": jagged._maybe_max_seqlen}


own_parameters = operator.attrgetter("_parameters")  # a module's, in a tenth of the time of reading one as an attribute


def replicates_implicitly(dtensor: Any) -> bool:
    return bool(getattr(dtensor._op_dispatcher, "_allow_implicit_replication", False))


# The entries of a module's `__dict__` that hold its hooks.
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_global_hooks = operator.attrgetter(*(f"_global{name}" for name in HOOKS))


def has_global_hooks() -> bool:
    return any(_global_hooks(torch.nn.modules.module))


# ---- Short cuts on the way to a launch.


def guard_for(tensors: Sequence[Tensor], sizes: _Pins, strides: _Pins) -> Callable[..., bool]:
    """A test that later tensors are like these, and that no tracer or transform has begun since.

    `sizes` and `strides` have a list for each tensor, with None where any value may come. Dynamo's guard does it all in
    one C call, in a tenth of the time, but fails a tensor that is passed twice, and aborts the process on one that
    is nested: a caller must rule that out.
    """
    native = getattr(_guards, "TensorGuards", None)
    if native and len(set(map(id, tensors))) == len(tensors):
        return native(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check  # type: ignore[no-any-return]

    def state(these: Sequence[Tensor]) -> object:
        if not all(is_plain(t) and not t.is_nested for t in these):
            return None
        pairs = zip([*(t.shape for t in these), *(t.stride() for t in these)], [*sizes, *strides], strict=True)
        pinned = [n for found, wanted in pairs for n, pin in zip(found, wanted, strict=False) if pin is not None]
        return is_watched(), [(t.dtype, t.device, t.ndim, t.requires_grad) for t in these], pinned

    seen = state(tensors)
    # A tracer would record the questions.
    return lambda *these: not torch.jit.is_tracing() and state(these) == seen


def empty_function(device: torch.device) -> Empty:
    def anywhere(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    # Inductor's own entry skips the dispatcher and takes a third of the time, but uses the current device.
    direct = getattr(_guards, "_empty_strided_cuda", None)
    if device.type != "cuda" or direct is None:
        return anywhere
    if torch.cuda.device_count() == 1:
        return direct  # type: ignore[no-any-return]
    current, index = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device), device.index
    return lambda shape, strides, dtype: (direct if current() == index else anywhere)(shape, strides, dtype)


def stream_function(device: torch.device) -> Callable[[], int]:
    if device.type != "cuda":
        return int
    raw = getattr(torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)
    return functools.partial(raw, device.index)


def direct_apply(function: Any) -> Callable[..., Any]:
    """An autograd function's `apply`, for a caller that knows that no transform is active.

    Function.apply is a Python wrapper that checks for one, and the engine reaches backward through another.
    """
    if not hasattr(function, "_backward_cls"):
        return function.apply  # type: ignore[no-any-return]
    function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return, misc]


def intercept(overload: torch._ops.OpOverload, function: Callable[..., Any]) -> None:
    """Send Python's calls of a new operator to `function`, with the dispatcher's entry as the first argument."""
    if hasattr(overload, "_op"):
        overload._op = functools.partial(function, overload._op)


def below_autograd(overload: torch._ops.OpOverload, keys: torch.DispatchKeySet, *arguments: object) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return overload.redispatch(keys & torch._C._after_autograd_keyset, *arguments)
