"""Every private name of torch's that the adapter uses. Where a public one does the same more slowly, it stands in."""

import contextlib
import functools
import inspect
import logging
import operator
import os
import re
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar
from unittest import mock

import torch
from torch import Tensor
from torch._C import _functorch, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_F = TypeVar("_F")
Empty = Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor]  # from a shape, strides and a dtype
_Pins = Sequence[Sequence[int | None]]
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


def has_mode_or_transform() -> bool:
    """On this thread. Unlike `is_watched`, it does not notice that another thread is compiling."""
    return bool(_len_torch_dispatch_stack() or has_function_mode() or transforms_are_active() or torch.jit.is_tracing())


def compiler_is_waiting() -> bool:
    """Whether this frame runs eagerly inside compiled code, so that Dynamo would trace the frames that it calls."""
    return bool(torch._C._dynamo.eval_frame.get_eval_frame_callback())


def attention_backends() -> tuple[bool, ...]:
    """What `sdpa_kernel` allows. The public functions that ask take four times as long."""
    flags = torch._C
    return (
        flags._get_flash_sdp_enabled(),
        flags._get_mem_efficient_sdp_enabled(),
        flags._get_cudnn_sdp_enabled(),
        flags._get_math_sdp_enabled(),
    )


# ---- Replaying decoding steps.

# Each chooses among kernels, or says how one rounds. A version that lacks a flag lacks what it switches, too.
_FLAG_NAMES = """
    cudnn_enabled cudnn_benchmark cudnn_deterministic deterministic_algorithms linalg_preferred_backend
    blas_preferred_backend cublas_allow_fp16_reduced_precision_reduction cublas_allow_bf16_reduced_precision_reduction
    cublas_allow_fp16_accumulation math_sdp_allow_fp16_bf16_reduction sdp_priority_order fa3_sdp_enabled
"""
# Once a program has set TF32 by the newer names, the older getters raise. The newer getter sees both ways.
_TF32_GETTERS = (
    [functools.partial(torch._C._get_fp32_precision_getter, "cuda", each) for each in ("matmul", "conv", "rnn")]
    if hasattr(torch._C, "_get_fp32_precision_getter")
    else [torch._C._get_cublas_allow_tf32, torch._C._get_cudnn_allow_tf32]
)
_FLAG_GETTERS = [getter for name in _FLAG_NAMES.split() if (getter := getattr(torch._C, f"_get_{name}", None))]


def global_flags(device_type: str) -> list[object]:
    """All that decides which kernels an operation launches, besides its arguments."""
    flags = [getter() for getter in (*_FLAG_GETTERS, *_TF32_GETTERS)]
    flags += torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type), torch.get_default_dtype()
    return [*flags, attention_backends(), torch.is_grad_enabled(), has_mode_or_transform(), has_global_hooks()]


def forward_hooks(module: torch.nn.Module) -> list[Callable[..., object]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def is_compiled(module: torch.nn.Module) -> bool:
    """In any of three ways: by `module.compile()`, as `torch.compile(module)`, or with a compiled forward."""
    if module._compiled_call_impl is not None:
        return True
    forward = vars(module).get("forward")
    return forward is not None and _is_dynamos_wrapper(inspect.unwrap(forward, stop=_is_dynamos_wrapper))


def _is_dynamos_wrapper(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


def is_code_of_a_graph(code: types.CodeType) -> bool:
    """Whether torch.fx has written it."""
    return code.co_filename.startswith("<eval_with_key>")


def begin_allocating_to_pool(device: torch.device, pool: tuple[int, int]) -> None:
    """For the current stream alone, so that other threads' tensors stay out of the pool."""
    torch._C._cuda_beginAllocateCurrentStreamToPool(device.index, pool)


def end_allocating_to_pool(device: torch.device, pool: tuple[int, int]) -> None:
    name = "_cuda_endAllocateToPool" if torch.__version__ >= "2.8" else "_cuda_endAllocateCurrentStreamToPool"
    getattr(torch._C, name)(device.index, pool)


def release_pool(device: torch.device, pool: tuple[int, int]) -> None:
    torch._C._cuda_releasePool(device.index, pool)


def segments_of_pool(pool: tuple[int, int]) -> list[dict[str, Any]]:
    segments = torch.cuda.memory_snapshot(pool) if torch.__version__ >= "2.8" else torch.cuda.memory_snapshot()
    return [each for each in segments if tuple(each["segment_pool_id"]) == tuple(pool)]


def allows_flash_attention(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether the GPU, the dtype, the width and the user's flags all do."""
    no_mask, dropout, is_causal, has_groups = None, 0.0, False, False
    call = torch.backends.cuda.SDPAParams(query, key, value, no_mask, dropout, is_causal, has_groups)
    return query.is_cuda and torch.backends.cuda.can_use_flash_attention(call)


def flash_attention(
    queries: Tensor, keys: Tensor, values: Tensor, query_starts: Tensor, key_starts: Tensor, key_counts: Tensor,
    most_keys: int, scale: float | None,
) -> Tensor:  # fmt: skip
    """For one query in each row. Each of the three is (tokens, heads, width), and the counts are on the device."""
    return torch.ops.aten._flash_attention_forward(  # type: ignore[no-any-return]
        queries, keys, values, query_starts, key_starts, max_q=1, max_k=most_keys, dropout_p=0.0, is_causal=False,
        return_debug_mask=False, scale=scale, seqused_k=key_counts,
    )[0]  # fmt: skip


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


def new_wrapper(cls: type[_F], like: Tensor, device: torch.device) -> _F:
    """A tensor of the subclass with like's dtype and geometry, and no memory of its own."""
    geometry = like.shape, like.stride(), like.storage_offset()
    return Tensor._make_wrapper_subclass(cls, *geometry, dtype=like.dtype, device=device)  # type: ignore[type-var]


no_torch_function = torch._C._disabled_torch_function_impl


def written_arguments(overload: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
    """Those that an operator writes into, with lists flattened. A collective's schema does not say, so all count."""
    schema = overload._schema
    is_collective = overload.namespace == "c10d"
    given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | dict(kwargs)
    names = [each.name for each in schema.arguments if is_collective or (each.alias_info and each.alias_info.is_write)]
    return torch.utils._pytree.tree_leaves([given.get(name) for name in names])


def map_tensors(cls: type[_F], change: Callable[[_F], object], tree: Any) -> Any:
    """The lists, tuples and dicts, with each tensor of that class changed."""
    return torch.utils._pytree.tree_map_only(cls, change, tree)


class WriteCounter:
    """Follows the writes into a tensor and its views, without keeping its memory."""

    def __init__(self, tensor: Tensor) -> None:
        self._alias, self._version = tensor.detach(), tensor._version
        self._alias.data = tensor.new_empty(0)  # it keeps its version counter

    def has_advanced(self) -> bool:
        return self._alias._version != self._version


def shares_its_memory(tensor: Tensor) -> bool:
    """Whether any other tensor has it too. The two other users are this tensor and the storage's Python object."""
    return bool(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2)


def is_called_by_fsdp() -> bool:
    """Asked from `__torch_dispatch__`: whether FSDP2 has called the operator, to make or to move a shard."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        home = frame.f_globals.get("__name__", "")
        if not home.startswith(("cupy_rmsnorm.", "torch._ops")):
            return bool(home == "torch.distributed.fsdp._fully_shard._fsdp_param")
    return False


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


def scaled_mm(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, **options: Any) -> Tensor:
    return torch._scaled_mm(a, b, a_scale, b_scale, **options)


def symmetric_operator(name: str, group: "ProcessGroup") -> Callable[..., Any]:
    """One of torch's collectives on symmetric memory, or of its GEMMs that overlap one."""
    from torch.distributed import _symmetric_memory

    if torch.__version__ < "2.9":
        _symmetric_memory.enable_symm_mem_for_group(group.group_name)
    return getattr(torch.ops.symm_mem, name)  # type: ignore[no-any-return]


def symmetric_buffer(size: int, like: Tensor, group: "ProcessGroup") -> Tensor:
    """A flat tensor that every rank of the group can read. They must all ask for it at once."""
    from torch.distributed import _symmetric_memory

    buffer: Tensor = _symmetric_memory.empty(size, dtype=like.dtype, device=like.device)
    _symmetric_memory.rendezvous(buffer, group.group_name)
    return buffer


@functools.cache
def _symmetric_gemms_name_their_scaling() -> bool:
    from torch.distributed import _symmetric_memory  # noqa: F401  (it defines the operators)

    return "scaling_type_a" in str(torch.ops.symm_mem.fused_all_gather_scaled_matmul.default._schema)


def symmetric_scaling(scale: Tensor) -> tuple[int, ...]:
    """What follows a scale among those GEMMs' arguments: its kind and layout in torch 2.16, and earlier nothing."""
    if not _symmetric_gemms_name_their_scaling():
        return ()
    kinds, layouts = torch.nn.functional.ScalingType, torch.nn.functional.SwizzleType
    return (kinds.TensorWise if scale.numel() == 1 else kinds.RowWise).value, layouts.NO_SWIZZLE.value


def assert_on_device(condition: Tensor, message: str) -> None:
    """It does not wait for a GPU, where a failure shows at a later call."""
    torch._assert_async(condition, message)


# ---- Captured graphs.


def stands_for_plain_tensor(example: Any) -> bool:
    is_fake = type(example) is torch._subclasses.FakeTensor
    return is_fake and example.layout == torch.strided and not _functorch.is_functorch_wrapped_tensor(example)


def example_size(size: int | torch.SymInt) -> int | None:
    """What a size was in the call that was captured. Asking adds no guard."""
    return size.node.hint if isinstance(size, torch.SymInt) else size  # type: ignore[no-any-return]


def is_fixed_size(size: int | torch.SymInt) -> bool:
    return isinstance(size, int) or bool(size.node.expr.is_Integer)


def size_expression(size: torch.SymInt) -> Any:
    """In SymPy, with what the guards have fixed so far put in."""
    return size.node.expr


def example_of(node: torch.fx.Node) -> Any:
    """Dynamo's stand-in for what the node gives: a fake tensor, a symbolic number, a tuple of those, or None."""
    return node.meta.get("example_value")


def set_example(node: torch.fx.Node, example: object) -> None:
    node.meta["example_value"] = example


def module_of(node: torch.fx.Node) -> tuple[str, object]:
    """The dotted path and the class of the innermost module in whose forward Dynamo found it."""
    source, module_class = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", ""))
    return dotted_path(source), module_class


def dotted_path(source: str) -> str:
    """From Dynamo's source code for an object, such as L['module']._modules['mlp'].weight, without its start."""
    words = re.findall(r"\w+", re.sub(r"[LG]\['\w+'\](\[\d+\])*", "", source.partition(".__class__")[0]))
    lookups = ("_modules", "_parameters", "_buffers", "__dict__", "getattr")
    return ".".join(word for word in words if word not in lookups)


def describe_as(node: torch.fx.Node, other: torch.fx.Node) -> None:
    """Gives it the other's example and module."""
    node.meta.update({name: other.meta[name] for name in ("example_value", "nn_module_stack") if name in other.meta})


# What the higher-order operators in Dynamo's graphs stand for.
HIGHER_ORDER_NAMES = {"tag_activation_checkpoint": "a checkpoint"}
HIGHER_ORDER_NAMES |= dict.fromkeys(("autograd_function_apply", "FunctionCtx"), "an autograd.Function")
# The modules of torch's classes that wrap one module: FSDP1's, DDP's, a checkpoint's and a compiled module's.
WRAPPERS_HOMES = ("torch.distributed", "torch.nn.parallel", "torch._dynamo")
# Those whose Python functions only lead to an operator, or only keep Dynamo's books.
PLUMBING_HOMES = ("torch._tensor", "torch._VF", "torch._dynamo.mutation_guard")
# The home and the name of the function that strikes a module from those books when it is freed.
DYNAMOS_CALLBACK = "torch._dynamo.utils", "<lambda>"
# The entries of a module's `__dict__` that hold its hooks, and the one that holds its children.
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
CHILDREN = "_modules"
REPLICATE = "_replicate_for_data_parallel"  # the method by which DataParallel copies a module
_global_hooks = operator.attrgetter(*(f"_global{name}" for name in HOOKS))


def has_global_hooks() -> bool:
    return any(_global_hooks(torch.nn.modules.module))


# The functions by which Dynamo's graphs enter a transform.
TRANSFORM_ENTRIES = {f"_{kind}_increment_nesting" for kind in ("vmap", "grad", "jvp", "func")}
TRANSFORM_ENTRIES |= {"_enter_dual_level", "enter_dual_level", "_make_dual", "make_dual"}
# Matrix products, and the note that torch takes when a forward makes a module, as in `nn.Softmax(-1)(x)`.
PLAIN_PRIVATE_FUNCTIONS = ("_grouped_mm", "_scaled_mm", "_int_mm", "_log_api_usage_once")


class ModeSwitches(NamedTuple):
    """The functions by which Dynamo's graphs enter and leave a `with`."""

    set_grad_enabled: Callable[..., object]
    enter_autocast: Callable[..., object]
    exit_autocast: Callable[..., object]


def mode_switches() -> ModeSwitches:
    autocast = torch.amp.autocast_mode
    return ModeSwitches(torch._C._set_grad_enabled, autocast._enter_autocast, autocast._exit_autocast)


def operator_name(target: object) -> str | None:
    """Such as "aten::add", if it is a registered operator. A higher-order one is not."""
    if isinstance(target, torch._ops.OpOverload):
        target = target.overloadpacket
    return target._qualified_op_name if isinstance(target, torch._ops.OpOverloadPacket) else None


def operator_writes(target: object) -> bool:
    """Whether it is a registered operator that may write into an argument."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        return any(operator_writes(getattr(target, name)) for name in target.overloads() if "out" not in name)
    return isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable


# These run on the host, and raise an ordinary error.
TESTS_OF_NUMBERS = ("aten::_assert_scalar", "aten::sym_constrain_range_for_size")


def is_compilers_own_operator(namespace: str, name: str) -> bool:
    """Whether Dynamo writes it in place of something else: an assertion, a collective or a change of stream."""
    is_assertion = namespace == "aten" and name.startswith(("_assert", "_functional_assert", "sym_constrain_range"))
    return is_assertion or "c10d" in namespace or namespace in ("prims", "inductor", "streams", "profiler", "_dtensor")


# ---- Driving Dynamo.

# Every other setting of Dynamo's is put back to its default while we trace, but for those that the user's stay.
_USERS_SETTINGS = ("disable", "verbose")
_DYNAMO_SETTINGS = {
    "allow_unspec_int_on_nn_module": True,  # so that layers which differ in an int share a graph
    "specialize_float": False,
    "specialize_int": False,
    "automatic_dynamic_shapes": True,
    "assume_static_by_default": True,
    "skip_tensor_guards_with_matching_dict_tags": False,  # a parameter can change while its module's dict does not
    "rewrite_assert_with_torch_assert": False,
    "trace_numpy": False,
    "suppress_errors": False,
    "fake_tensor_cache_enabled": False,  # with symbolic sizes, filling it takes as long as the work that it saves
    "optimize_ddp": False,  # only a compiled backward needs its graph cut at DDP's buckets
}
# A setting that a version lacks is one whose behaviour that version lacks too.
_LATER_DYNAMO_SETTINGS = {
    "use_recursive_dict_tags_for_guards": False,
    "enable_dynamo_decompositions": False,
    "record_runtime_overhead": False,
    "run_gc_after_compile": False,  # it would make the trace's garbage too old for the quick collection that follows
}
_LOGGERS = ("torch._dynamo", "torch._subclasses", "torch.fx.experimental")
_MARKS = "_dynamo"  # how the names of Dynamo's attributes on a tensor start


@contextlib.contextmanager
def dynamo_settings(dynamic_sources: str) -> Iterator[None]:
    """Other threads wait to compile until these are undone. `dynamic_sources` match the ints that start as symbols."""
    import torch._dynamo
    from torch.fx.experimental import _config as shapes

    config = torch._dynamo.config
    later = {name: value for name, value in _LATER_DYNAMO_SETTINGS.items() if hasattr(config, name)}
    with (
        torch._dynamo.convert_frame.compile_lock,
        _pinned(config, _DYNAMO_SETTINGS | later),
        _pinned(shapes, {"use_duck_shape": False}),
        _pinned(torch.compiler.config, {"dynamic_sources": dynamic_sources}),
        torch.compiler.set_stance("default"),
    ):
        yield


def _pinned(config: Any, ours: Mapping[str, object]) -> contextlib.AbstractContextManager[object]:
    entries = {name: entry for name, entry in config._config.items() if not entry.alias and name not in _USERS_SETTINGS}
    changed = {name: entry.default for name, entry in entries.items() if getattr(config, name) != entry.default}
    return config.patch({**changed, **ours})  # type: ignore[no-any-return]


@contextlib.contextmanager
def dynamo_kept_quiet() -> Iterator[None]:
    """Dynamo and its fake tensors log a failed trace as a warning or an error."""
    names = [name for name in logging.root.manager.loggerDict if name.startswith(_LOGGERS)]
    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, names):
            stack.callback(setattr, logger, "disabled", logger.disabled)
            logger.disabled = True
        yield


def dynamo_is_disabled() -> bool:
    return bool(torch._dynamo.config.disable) or os.environ.get("TORCHDYNAMO_DISABLE") == "1"


@contextlib.contextmanager
def symbolic_axes(tensor: Tensor, axes: Sequence[int]) -> Iterator[None]:
    """Dynamo starts these as symbols. The tensor's own marks, such as a static address, are put aside meanwhile."""
    attributes = vars(tensor)
    own = {name: attributes.pop(name) for name in list(attributes) if _MARKS in name}
    try:
        torch._dynamo.maybe_mark_dynamic(tensor, list(axes))
        yield
    finally:
        for name in [name for name in attributes if _MARKS in name]:
            del attributes[name]
        attributes.update(own)


def mark_static_address(tensor: Tensor) -> None:
    """As a node of a graph. A cache marks its memory for a later torch.compile, which Dynamo refuses to trace."""
    if type(tensor) in PLAIN_TYPES:  # and not the trace's example
        torch._dynamo.mark_static_address(tensor)


@contextlib.contextmanager
def calling_as_eager(gets_eager_answer: Callable[[str], bool]) -> Iterator[None]:
    """Code that asks whether it is being compiled hears no, if the function says so of its module's name."""
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase
    from torch._dynamo.variables import ConstantVariable, TorchInGraphFunctionVariable

    questions = [torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling, torch.compiler.is_exporting]
    questions += [torch._utils.is_compiling, torch._dynamo.external_utils.is_compiling]
    call = InstructionTranslatorBase.call_function

    def call_as_eager(frame: Any, function: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        called = getattr(function, "value", None)
        if any(called is each for each in questions) and gets_eager_answer(frame.f_globals.get("__name__") or ""):
            frame.push(ConstantVariable.create(False))
        elif called is torch._dynamo.mark_static_address and len(args) == 1 and not kwargs:
            call(frame, TorchInGraphFunctionVariable(mark_static_address), args, kwargs)
        elif torch.__version__ < "2.11" and _is_callable_object(function):
            # These versions would guard on its address, and each layer has its own attention processor.
            frame.push(function.call_method(frame, "__call__", args, kwargs))
        else:
            call(frame, function, args, kwargs)

    with mock.patch.object(InstructionTranslatorBase, "call_function", call_as_eager):
        yield


@contextlib.contextmanager
def noting_traced_code(note: Callable[[types.CodeType, dict[str, Any]], None]) -> Iterator[None]:
    """`note` is given each function's code that Dynamo steps through, and its globals."""
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase

    run = InstructionTranslatorBase.run

    def note_and_run(frame: Any) -> Any:
        note(frame.f_code, frame.f_globals)
        return run(frame)

    with mock.patch.object(InstructionTranslatorBase, "run", note_and_run):
        yield


@contextlib.contextmanager
def answering_cached_calls(
    is_ours_to_answer: Callable[[str | None], bool], answer: Callable[..., object]
) -> Iterator[None]:
    """`answer(function, args, kwargs)` gives the constant that a function under `lru_cache` returns.

    Its `args` are None if any argument is no constant. The first function is given the name of the function's module.
    """
    from torch._dynamo.variables import ConstantVariable
    from torch._dynamo.variables.functions import WrapperUserFunctionVariable

    call = WrapperUserFunctionVariable.call_function

    def call_or_answer(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        function = self.wrapper_obj
        if not (hasattr(function, "cache_info") and is_ours_to_answer(function.__module__)):
            return call(self, tx, args, kwargs)
        is_method = type(self) is not WrapperUserFunctionVariable
        if is_method or not all(each.is_python_constant() for each in (*args, *kwargs.values())):
            return answer(function, None, {})
        named = {name: each.as_python_constant() for name, each in kwargs.items()}
        return ConstantVariable.create(answer(function, [each.as_python_constant() for each in args], named))

    with mock.patch.object(WrapperUserFunctionVariable, "call_function", call_or_answer):
        yield


def _is_callable_object(variable: Any) -> bool:
    is_object = type(variable.realize()) is torch._dynamo.variables.UserDefinedObjectVariable
    return is_object and inspect.isfunction(inspect.getattr_static(type(variable.value), "__call__", None))


@contextlib.contextmanager
def logging_once_at_once() -> Iterator[None]:
    """A call such as `logger.warning_once(text)` is made while it is traced. After that it would do nothing anyway."""
    from torch._dynamo.variables import ConstantVariable
    from torch._dynamo.variables.misc import LoggingLoggerVariable

    call = LoggingLoggerVariable.call_method

    def call_or_log(self: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if not name.endswith("_once") or kwargs or not all(each.is_python_constant() for each in args):
            return call(self, tx, name, args, kwargs)
        getattr(self.value, name)(*(each.as_python_constant() for each in args))
        return ConstantVariable.create(None)

    with mock.patch.object(LoggingLoggerVariable, "call_method", call_or_log):
        yield


@contextlib.contextmanager
def changing_example_arguments(change: Callable[[torch.fx.Node, object], object]) -> Iterator[None]:
    """`change` sees each argument with which Dynamo works out a node's example. The graph keeps the true ones."""
    run_node = torch._dynamo.utils.run_node

    def run_changed(
        tracer: object, node: torch.fx.Node, args: Sequence[object], kwargs: Mapping[str, object], module: object
    ) -> object:
        args, kwargs = (
            [change(node, each) for each in args],
            {name: change(node, each) for name, each in kwargs.items()},
        )
        return run_node(tracer, node, tuple(args), kwargs, module)

    with mock.patch.object(torch._dynamo.utils, "run_node", run_changed):
        yield


def example_float(number: torch.SymFloat) -> float | None:
    return number.node.hint  # type: ignore[no-any-return]


def dynamo_is_exporting() -> bool:
    """Torch 2.7's public function says no in a strict export."""
    frames = getattr(sys.modules.get("torch._dynamo.symbolic_convert"), "tls", None)
    frame = getattr(frames, "current_tx", None)
    return frame is not None and bool(frame.export)


def trace_drew_python_random_numbers() -> bool:
    """Asked from a backend. Dynamo would pass those to the graph as tensors."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return bool(InstructionTranslator.current_tx().output.random_calls)


# Python's builtins, Dynamo's stand-ins for them, and the dicts that `has_global_hooks` reads.
_UNCHANGING_SOURCES = re.compile(r"__builtins_dict_|_dynamo_dot_polyfills|_dot_module'\]\._global_\w+_hooks")


def keeping_guards(is_needed: Callable[[str], bool]) -> dict[str, Any] | None:
    """torch.compile's options for keeping only some guards. `is_needed` is given what each reads, as source code."""

    def is_kept(guard: Any) -> bool:
        if guard.guard_type == "DUPLICATE_INPUT" and inspect.ismodule(guard.value):
            return False  # that two files have imported the same module needs no test
        if guard.guard_type == "AUTOGRAD_SAVED_TENSORS_HOOKS":
            return False  # only a compiled backward takes those in
        if "___get_current_stream" in guard.name:
            return False  # a graph that changes streams is refused, so any other runs on whichever is current
        return not _UNCHANGING_SOURCES.search(guard.name) and is_needed(guard.name)

    def kept(guards: Sequence[Any]) -> list[bool]:
        return list(map(is_kept, guards))

    # In torch 2.8 a filter makes Dynamo read every guard's source, which raises for a function that `kernels` wraps.
    return {"guard_filter_fn": kept} if torch.__version__ >= "2.9" else None


class Guards:
    """Dynamo's test of whether the one trace of a function serves a call. It takes the arguments by name."""

    def __init__(self, function: types.FunctionType) -> None:
        self._traced = function  # the entry lives as long as its code does
        self._entries = functools.partial(torch._C._dynamo.eval_frame._debug_get_cache_entry_list, function.__code__)
        self._manager = self._entries()[0].guard_manager
        self._knows_its_entry = hasattr(self._manager, "cache_entry")  # the quicker way, which torch 2.16 has not
        self._check = self._manager.root.check

    def hold(self, arguments: Mapping[str, object]) -> bool:
        return not self.have_lapsed() and self._check(arguments)

    def have_lapsed(self) -> bool:
        """Whether an object that they know by its address has died, or torch.compiler.reset has been called."""
        if self._knows_its_entry:
            return self._manager.cache_entry is None
        entries = self._entries()
        return not entries or entries[0].guard_manager is not self._manager

    def first_failure(self, arguments: Mapping[str, object]) -> str:
        """As source code, or in Dynamo's words. Where one test of sizes fails, Dynamo lists them all."""
        tests = [each.partition("#")[0].strip() for each in self._manager.check_verbose(arguments).verbose_code_parts]
        names = {**(self._manager.closure_vars or {}), "L": arguments, "G": self._traced.__globals__}
        for test in tests[:-1]:
            with contextlib.suppress(Exception):  # it may be no expression, or ask for what the arguments lack
                if not eval(test, names):
                    return str(test)
        return str(tests[-1]) if tests else ""


def traced_code(function: types.FunctionType, run_graph: Callable[..., Any]) -> Callable[..., Any]:
    """What Dynamo would run for a function: it gathers the inputs, calls `run_graph`, and repeats side effects."""
    (entry,) = torch._C._dynamo.eval_frame._debug_get_cache_entry_list(function.__code__)
    names = dict(function.__globals__)
    # Dynamo's helper that reads a size hides itself from Dynamo anew on every call, which takes microseconds.
    for name in [name for name, each in names.items() if each is torch._dynamo.utils]:
        names[name] = types.SimpleNamespace(**vars(torch._dynamo.utils) | {"call_size": Tensor.size})
    (graph_name,) = (name for name in entry.code.co_names if name.startswith("__compiled_fn"))
    return types.FunctionType(entry.code, names | {graph_name: run_graph})


def inductor() -> tuple[Any, Any]:
    """Its settings, and the base class of a pass."""
    from torch._inductor import config, custom_graph_pass

    return config, custom_graph_pass.CustomGraphPass


# ---- Short cuts on the way to a launch.


copy_each = torch._foreach_copy_  # one launch for several tensors of one dtype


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
