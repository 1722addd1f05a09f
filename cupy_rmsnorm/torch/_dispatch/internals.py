"""Every private name of torch's that the adapter uses. Where a public one does the same more slowly, it stands in."""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import _functorch, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

_F = TypeVar("_F")
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)

transforms_are_active = torch._C._are_functorch_transforms_active
is_legacy_batched = _functorch.is_legacy_batchedtensor  # by autograd's own vmap, as in gradcheck
view_that_is_no_view = torch.ops.aten._unsafe_view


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


def next_node_number() -> int:
    """Autograd numbers a thread's nodes as it records them."""
    return int(torch.autograd._get_sequence_nr())


def running_node() -> tuple[int, bool]:
    """The number of the one that backward is in, and whether it is a reentrant checkpoint's, of whichever library."""
    node = torch._C._current_autograd_node()
    return (next_node_number(), False) if node is None else (node._sequence_nr(), "checkpoint" in node.name().lower())


def is_in_function_forward() -> bool:
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def constant_under_dynamo(function: _F) -> _F:
    """torch.compiler.assume_constant_result, which takes a second to import Dynamo and then sets this."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@constant_under_dynamo
def may_be_exporting() -> bool:
    """Torch 2.6 cannot tell exporting from compiling."""
    return bool(getattr(torch.compiler, "_is_exporting_flag", True))


@constant_under_dynamo
def is_exporting() -> bool:
    return bool(getattr(torch.compiler, "_is_exporting_flag", False))


# ---- Tensors and modules.


def is_plain(tensor: Any) -> bool:
    """Whether the tensor's values lie at its address. Lazy zeros and negations, and wrappers, do not."""
    if type(tensor) not in PLAIN_TYPES:
        return False
    return has_storage(tensor) and not (tensor.is_neg() or tensor._is_zerotensor())


def has_storage(tensor: Tensor) -> bool:
    return torch._C._has_storage(tensor)


def inner_tensors(tensor: Any) -> list[Tensor]:
    """Those that a wrapper subclass holds, or else the tensor itself."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    held = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [inner for each in held if isinstance(each, Tensor) for inner in inner_tensors(each)]


def ragged_axis(jagged: Any) -> int:
    return int(jagged._ragged_idx)


def known_lengths(jagged: Any) -> dict[str, int | None]:
    """The shortest and longest sequence, where the tensor has them. Finding them would wait for the device."""
    return {"min_seqlen": jagged._maybe_min_seqlen, "max_seqlen": jagged._maybe_max_seqlen}


own_parameters = operator.attrgetter("_parameters")  # a module's, in a tenth of the time of reading one as an attribute


def is_flattened(parameter: Tensor) -> bool:
    """Whether FSDP1 has made it a piece of a flat buffer, so that between calls its shape means nothing."""
    return bool(getattr(parameter, "_fsdp_flattened", False))


def autocast_widens_rms_norm() -> bool:
    """Whether F.rms_norm computes and returns float32 under CUDA autocast, as it does from torch 2.12."""
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key("aten::rms_norm", "AutocastCUDA"))


def replicates_implicitly(dtensor: Any) -> bool:
    return bool(getattr(dtensor._op_dispatcher, "_allow_implicit_replication", False))


def scaled_mm(*arguments: Any, **options: Any) -> Tensor:
    return torch._scaled_mm(*arguments, **options)


def symmetric_operator(name: str, group: Any) -> Any:
    """One of torch's GEMMs that overlap a collective."""
    from torch.distributed import _symmetric_memory

    if torch.__version__ < "2.9":
        _symmetric_memory.enable_symm_mem_for_group(group.group_name)
    return getattr(torch.ops.symm_mem, name)


def assert_on_device(condition: Tensor, message: str) -> None:
    """It does not wait for a GPU, where a failure shows at a later call."""
    torch._assert_async(condition, message)


# ---- Captured graphs.


def stands_for_plain_tensor(example: Any) -> bool:
    is_fake = type(example) is torch._subclasses.FakeTensor
    return is_fake and example.layout == torch.strided and not _functorch.is_functorch_wrapped_tensor(example)


def example_size(size: Any) -> int | None:
    """What a size was in the call that was captured. Asking adds no guard."""
    return size.node.hint if isinstance(size, torch.SymInt) else size  # type: ignore[no-any-return]


def is_fixed_size(size: Any) -> bool:
    return isinstance(size, int) or bool(size.node.expr.is_Integer)


def submodules(module: torch.nn.Module) -> list[Any]:
    """All below it, in a third of the time of `modules()`."""
    found = [module]
    for each in found:
        found += [child for child in each._modules.values() if child is not None]
    return found[1:]


def has_hooks(modules: Sequence[Any]) -> bool:
    """Whether calling one of them runs more than its class's forward."""
    if torch.nn.modules.module._has_any_global_hook():
        return True
    for each in modules:
        if each._forward_hooks or each._forward_pre_hooks or each._backward_hooks or each._backward_pre_hooks:
            return True
        if "forward" in each.__dict__:
            return True
    return False


def capture_errors() -> tuple[type[Exception], ...]:
    errors = torch._dynamo.exc
    return errors.TorchDynamoException, errors.FailOnRecompileLimitHit


def without_new_graphs(function: _F) -> _F:
    """It runs the graphs that Dynamo has for it, and as it is where none fits."""
    return torch._dynamo.run(function)  # type: ignore[arg-type, no-any-return]


def whole_graphs() -> Any:
    """A context in which Dynamo does not cut a graph at DDP's buckets, which only a compiled backward needs."""
    if torch.nn.parallel.DistributedDataParallel._active_ddp_module is None:
        return contextlib.nullcontext()
    return torch._dynamo.config.patch(optimize_ddp=False)


def inductor() -> tuple[Any, Any]:
    """Its settings, and the base class of a pass."""
    from torch._inductor import config, custom_graph_pass

    return config, custom_graph_pass.CustomGraphPass


# ---- Short cuts on the way to a launch.


def guard_for(tensors: Sequence[Tensor], sizes: Any, strides: Any) -> Callable[..., bool]:
    """A test that later tensors are like these, and that no tracer or transform has begun since.

    `sizes` and `strides` have a list for each tensor, with None where any value may come. Dynamo's guard does it all in
    one C call, in a tenth of the time, but fails a tensor that is passed twice, and aborts the process on one that
    is nested: a caller must rule that out.
    """
    native = getattr(_guards, "TensorGuards", None)
    if native and len(set(map(id, tensors))) == len(tensors):
        return native(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check  # type: ignore[no-any-return]

    def state(these: Sequence[Tensor]) -> Any:
        if not all(is_plain(t) and not t.is_nested for t in these):
            return None
        pairs = zip([*(t.shape for t in these), *(t.stride() for t in these)], [*sizes, *strides], strict=True)
        pinned = [n for found, wanted in pairs for n, pin in zip(found, wanted, strict=False) if pin is not None]
        return is_watched(), [(t.dtype, t.device, t.ndim, t.requires_grad) for t in these], pinned

    seen = state(tensors)
    # A tracer would record the questions.
    return lambda *these: not torch.jit.is_tracing() and state(these) == seen


def empty_function(device: torch.device) -> Callable[[Any, Any, torch.dtype], Tensor]:
    def anywhere(shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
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


def intercept(overload: Any, function: Callable[..., Any]) -> None:
    """Send Python's calls of a new operator to `function`, with the dispatcher's entry as the first argument."""
    if hasattr(overload, "_op"):
        overload._op = functools.partial(function, overload._op)


def below_autograd(overload: Any, keys: Any, *arguments: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return overload.redispatch(keys & torch._C._after_autograd_keyset, *arguments)
