"""The private names of torch's that recording a decoding step needs."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import _len_torch_dispatch_stack
from torch.utils._pytree import tree_map_only

from .._dispatch.internals import attention_backends, has_function_mode, has_global_hooks, transforms_are_active

_T = TypeVar("_T", bound=Tensor)


def has_mode_or_transform() -> bool:
    """On this thread. Unlike `is_watched`, it does not notice that another thread is compiling."""
    return bool(_len_torch_dispatch_stack() or has_function_mode() or transforms_are_active() or torch.jit.is_tracing())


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


def version_of_dict(watched: dict[Any, Any]) -> int:
    """The number of the last write into it. From this call on, its writes are counted."""
    return torch._C._dynamo.guards.dict_version(watched)  # type: ignore[no-any-return]


# Inside it a view is made in two thirds of the time, since autograd is not told whose view it is.
untracked_views = torch._C._AutoDispatchBelowADInplaceOrView


def tensor_without_memory(subclass: type[_T], like: Tensor, dtype: torch.dtype) -> _T:
    """Every operation on it goes to the subclass's `__torch_dispatch__`."""
    return Tensor._make_wrapper_subclass(subclass, like.shape, dtype=dtype, device=like.device)  # type: ignore[no-any-return]


replace_each = tree_map_only  # the values of one class in nested arguments
copy_each = torch._foreach_copy_  # one launch for several tensors of one dtype
