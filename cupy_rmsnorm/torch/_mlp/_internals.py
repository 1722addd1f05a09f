"""The private names of torch's that the blocks need."""

import functools
import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_T = TypeVar("_T")
view_that_is_no_view = torch.ops.aten._unsafe_view


no_torch_function = torch._C._disabled_torch_function_impl


def new_wrapper(cls: type[_T], like: Tensor, device: torch.device) -> _T:
    """A tensor of the subclass with like's dtype and geometry, and no memory of its own."""
    geometry = like.shape, like.stride(), like.storage_offset()
    return Tensor._make_wrapper_subclass(cls, *geometry, dtype=like.dtype, device=device)  # type: ignore[type-var]


def written_arguments(overload: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
    """Those that an operator writes into, with lists flattened. A collective's schema does not say, so all count."""
    schema = overload._schema
    is_collective = overload.namespace == "c10d"
    given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | dict(kwargs)
    names = [each.name for each in schema.arguments if is_collective or (each.alias_info and each.alias_info.is_write)]
    return torch.utils._pytree.tree_leaves([given.get(name) for name in names])


def map_tensors(cls: type[_T], change: Callable[[_T], object], tree: Any) -> Any:
    """The lists, tuples and dicts, with each tensor of that class changed."""
    return torch.utils._pytree.tree_map_only(cls, change, tree)


def shares_its_memory(tensor: Tensor) -> bool:
    """Whether any other tensor has it too. The two other users are this tensor and the storage's Python object."""
    storage = tensor.untyped_storage()  # older versions count that object only while something holds it
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2)


def is_called_by_fsdp() -> bool:
    """Asked from `__torch_dispatch__`: whether FSDP2 has called the operator, to make or to move a shard."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        home = frame.f_globals.get("__name__", "")
        if not home.startswith(("cupy_rmsnorm.", "torch._ops")):
            return bool(home == "torch.distributed.fsdp._fully_shard._fsdp_param")
    return False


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
