"""Kinds of array: how each is read, allocated and handed back, and whose stream it uses."""

import math
import sys
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from .._runtime import driver
from .._runtime.compiler import cupy
from .._runtime.devices import HOST
from .._spec.dtypes import FP8_LARGEST, dtype_name, numpy_dtype
from .._spec.overlap import check_storage, view_at
from .._spec.strides import Spec, dense
from . import dlpack, streams

LEGACY_STREAM = 1  # DLPack's name for stream 0


ResultType = tuple[Any, Any]  # a library's own dtype and device
Allocated = tuple[object, int]  # an array, and its address


class ArrayView(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any  # a NumPy dtype, with strides in bytes; or a name, with strides in elements
    owner: object  # keeps the memory alive
    writable: bool = True
    stream: int | None = None  # that has work on it, if its kind has no one stream


class Kind:
    """NumPy arrays, and lists. The other kinds refine it."""

    def device(self, label: str, array: object) -> int:
        return HOST

    def stream(self, device: int) -> int:
        return 0

    def view(self, label: str, array: object, stream: int) -> ArrayView:
        if isinstance(array, np.ma.MaskedArray):
            raise TypeError(f"{label} is a masked array, whose mask would be ignored; fill it first")
        try:
            plain = np.asarray(array)
        except ValueError as error:
            raise ValueError(f"{label} cannot be read as an array: {error}") from None
        writable = isinstance(array, np.ndarray) and plain.flags.writeable
        if not (plain.dtype.isnative and plain.flags.aligned):
            plain, writable = plain.astype(plain.dtype.newbyteorder("=")), False
        return ArrayView(plain.ctypes.data, plain.shape, plain.strides, plain.dtype, plain, writable)

    def result_type(self, dtype: str, device: int) -> ResultType:
        """What `allocate` needs besides a shape and strides, worked out once."""
        return np.dtype(np.uint8) if dtype in FP8_LARGEST else numpy_dtype(dtype), device

    def allocate(self, shape: tuple[int, ...], strides: tuple[int, ...], result_type: ResultType) -> Allocated:
        """A dense array, and its address."""
        size, byte_strides = _in_bytes(shape, strides, dtype := result_type[0])
        array: Any = np.ndarray(shape, dtype, np.empty(size, np.uint8), 0, byte_strides if size else None)
        return array, array.ctypes.data

    def workspace(self, size: int, device: int) -> Allocated:
        return self.allocate((size,), (1,), self.result_type("uint8", device))

    def wrote(self, array: object, device: int) -> None:
        """Called once a kernel that writes `array` is launched."""


class CupyKind(Kind):
    def device(self, label: str, array: Any) -> int:
        return int(array.data.device_id)

    def stream(self, device: int) -> int:
        return int(cupy().cuda.get_current_stream(device).ptr)

    def view(self, label: str, array: Any, stream: int) -> ArrayView:
        return ArrayView(array.data.ptr, array.shape, array.strides, array.dtype, array)

    def allocate(self, shape: tuple[int, ...], strides: tuple[int, ...], result_type: ResultType) -> Allocated:
        module, (dtype, device) = cupy(), result_type
        if module.cuda.runtime.getDevice() != device:
            with driver.on_device(device):
                return self.allocate(shape, strides, result_type)
        size, byte_strides = _in_bytes(shape, strides, dtype)
        memory = module.cuda.alloc(size)
        return module.ndarray(shape, dtype, memory, byte_strides), memory.ptr

    def workspace(self, size: int, device: int) -> Allocated:
        if streams.is_capturing(stream := self.stream(device)):
            return (memory := streams.GraphMemory(size, stream, device)), memory.address
        return super().workspace(size, device)


class ForeignKind(Kind):
    """Any DLPack array. It runs on CuPy's stream, and results are allocated by CuPy or NumPy."""

    def device(self, label: str, array: Any) -> int:
        kind, index = array.__dlpack_device__()
        if kind in (dlpack.CPU, dlpack.CUDA_HOST):
            return HOST
        if kind in (dlpack.CUDA, dlpack.CUDA_MANAGED):
            return int(index)
        raise ValueError(f"{label} is on DLPack device type {int(kind)}; it must be on a CPU or a CUDA GPU")

    def stream(self, device: int) -> int:
        return 0 if device == HOST else CUPY.stream(device)

    def view(self, label: str, array: Any, stream: int) -> ArrayView:
        capsule = dlpack.export(array, None if self.device(label, array) == HOST else stream or LEGACY_STREAM)
        address, spec, writable = dlpack.read(label, capsule)
        if not address and 0 not in spec.shape:
            raise ValueError(f"{label} has no memory; its address is null")
        return ArrayView(address, *spec, capsule, writable)

    def allocate(self, shape: tuple[int, ...], strides: tuple[int, ...], result_type: ResultType) -> Allocated:
        return (NUMPY if result_type[1] == HOST else CUPY).allocate(shape, strides, result_type)

    def workspace(self, size: int, device: int) -> Allocated:
        return (NUMPY if device == HOST else CUPY).workspace(size, device)

    def hand_back(self, result: Any, like: object, device: int) -> object:
        namespace = _namespace(like)
        if namespace is None:
            return result
        if device == HOST:  # NumPy cannot export bfloat16, so this goes by value where it can
            return getattr(namespace, "asarray", namespace.from_dlpack)(result)
        with driver.on_device(device):  # CuPy orders the consumer after the current device's stream
            if namespace.__name__.startswith("jax") and not result.flags.c_contiguous:
                result = cupy().ascontiguousarray(result)  # JAX arrays have no strides
            return namespace.from_dlpack(result)

    def wrote(self, array: Any, device: int) -> None:
        if device != HOST and (namespace := _namespace(array)):
            # Importing any CuPy array makes the library's stream wait for CuPy's.
            with driver.on_device(device):
                namespace.from_dlpack(cupy().empty(1, np.float32))


class JaxKind(ForeignKind):
    """JAX cannot donate an array while a capsule of it lives. So we keep the array, and make JAX wait for our work."""

    def view(self, label: str, array: Any, stream: int) -> ArrayView:
        return super().view(label, array, stream)._replace(owner=array)

    def wait_for_cupy(self, device: int) -> None:
        """JAX runs a GPU's computations in order, and one that reads an imported array waits for CuPy's stream."""
        jax = sys.modules["jax"]
        with driver.on_device(device), jax.ensure_compile_time_eval():
            jax.numpy.negative(jax.numpy.from_dlpack(cupy().empty(1, np.float32)))


class InterfaceKind(ForeignKind):
    """An object with `__cuda_array_interface__`, such as Numba's arrays. Results are CuPy's, which have it too."""

    def device(self, label: str, array: Any) -> int:
        runtime, address = cupy().cuda.runtime, array.__cuda_array_interface__["data"][0]
        return int(runtime.pointerGetAttributes(address).device if address else runtime.getDevice())

    def view(self, label: str, array: Any, stream: int) -> ArrayView:
        interface = array.__cuda_array_interface__
        if interface.get("mask") is not None:
            raise TypeError(f"{label} has a mask, which would be ignored; fill it first")
        (address, is_read_only), shape, dtype = (
            interface["data"],
            tuple(interface["shape"]),
            np.dtype(interface["typestr"]),
        )
        if not dtype.isnative:
            raise TypeError(f"{label} has dtype {dtype.str}; its bytes must be in the machine's order")
        if not address and 0 not in shape:
            raise ValueError(f"{label} has no memory; its address is null")
        strides = interface.get("strides") or _in_bytes(shape, dense(shape, "").strides, dtype)[1]
        # Numba names no stream for its default one. A capture cannot wait for that.
        own = interface.get("stream") or (None if streams.is_capturing(stream) else LEGACY_STREAM)
        own = None if own == (stream or LEGACY_STREAM) else own
        return ArrayView(address or 0, shape, tuple(strides), dtype, array, not is_read_only, own)

    def hand_back(self, result: Any, like: object, device: int) -> object:
        return result

    wrote = Kind.wrote


class TorchKind(ForeignKind):
    """Tensors use torch's allocator and stream, so there is no handshake to break a graph capture."""

    def device(self, label: str, array: Any) -> int:
        if not (array.is_cuda or array.is_cpu):
            raise ValueError(f"{label} is on device {array.device}; it must be on a CPU or a CUDA GPU")
        return int(array.get_device())

    def stream(self, device: int) -> int:
        return 0 if device == HOST else int(sys.modules["torch"].cuda.current_stream(device).cuda_stream)

    def view(self, label: str, array: Any, stream: int) -> ArrayView:
        torch = sys.modules["torch"]
        if (array.requires_grad and torch.is_grad_enabled()) or _has_tangent(torch, array):
            raise TypeError(f"{label} needs a gradient; use cupy_rmsnorm.torch, or detach it")
        plain = type(array).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        if not plain or array.layout != torch.strided or array.is_nested or not _has_storage(array):
            raise TypeError(f"{label} is not a plain strided tensor; use cupy_rmsnorm.torch")
        if _is_traced(torch):
            raise RuntimeError(f"{label} is being traced, and the trace would miss this call; use cupy_rmsnorm.torch")
        _check_memory(label, array)
        values, dtype = array.detach().resolve_neg(), dtype_name(array.dtype)
        # Older versions export no FP8.
        capsule = torch.utils.dlpack.to_dlpack(values.view(torch.uint8) if dtype in FP8_LARGEST else values)
        address, spec, _ = dlpack.read(label, capsule)
        return ArrayView(address, spec.shape, spec.strides, dtype, capsule, not array.is_neg())

    def result_type(self, dtype: str, device: int) -> ResultType:
        torch = sys.modules["torch"]
        return getattr(torch, dtype), torch.device("cpu") if device == HOST else torch.device("cuda", device)

    def allocate(self, shape: tuple[int, ...], strides: tuple[int, ...], result_type: ResultType) -> Allocated:
        tensor = sys.modules["torch"].empty_strided(shape, strides, dtype=result_type[0], device=result_type[1])
        if type(tensor) is not sys.modules["torch"].Tensor:
            raise RuntimeError(
                f"torch allocates a {type(tensor).__name__} here, with no memory; use cupy_rmsnorm.torch"
            )
        return tensor, tensor.data_ptr()

    workspace = Kind.workspace  # torch's allocator knows of its graphs

    def wrote(self, array: Any, device: int) -> None:
        if not array.is_inference():  # so that autograd notices if it had saved the old values
            sys.modules["torch"].autograd.graph.increment_version(array)


NUMPY, CUPY, TORCH = Kind(), CupyKind(), TorchKind()
FOREIGN, JAX, INTERFACE = ForeignKind(), JaxKind(), InterfaceKind()
_by_type: dict[type, Kind] = {}


def kind_of(label: str, array: object) -> Kind:
    return _by_type.get(type(array)) or _find_kind(label, array)


def shape_of(label: str, array: object) -> tuple[int, ...]:
    kind = kind_of(label, array)
    return kind.view(label, array, kind.stream(kind.device(label, array))).shape


def to_numpy(label: str, array: Any) -> Any:
    """A host copy of any kind of array, in its own dtype. This waits for the device."""
    if isinstance(array, (int, float)):
        return np.asarray(array)
    kind = kind_of(label, array)
    if kind in (CUPY, INTERFACE):
        return cupy().asarray(array).get()
    if kind is NUMPY:
        return np.asarray(kind.view(label, array, 0).owner)
    if kind is TORCH:
        _check_memory(label, array)
        array = array.detach().cpu()
    elif kind.device(label, array) != HOST:
        return cupy().from_dlpack(array).get()
    view = kind.view(label, array, 0)
    return view_at(view.address, Spec(view.shape, view.strides, view.dtype)).copy()


def _find_kind(label: str, array: object) -> Kind:
    """Only a kind that follows from the class is remembered. Any other's instances may offer different interfaces."""
    if isinstance(array, (np.ndarray, np.generic, list, tuple)):
        return _by_type.setdefault(type(array), NUMPY)
    for module, name, kind in (("cupy", "ndarray", CUPY), ("torch", "Tensor", TORCH)):
        if isinstance(array, getattr(sys.modules.get(module), name, ())):
            return _by_type.setdefault(type(array), kind)
    if type(array).__name__.endswith("Tracer"):
        raise TypeError(f"{label} is being traced by JAX; use cupy_rmsnorm.jax inside jit, grad and vmap")
    if isinstance(array, getattr(sys.modules.get("jax"), "Array", ())):
        return _by_type.setdefault(type(array), JAX)
    # Through DLPack, Numba's stream could not be made to wait for a write.
    is_numbas = type(array).__module__.startswith("numba")
    if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__") and not is_numbas:
        return FOREIGN
    if hasattr(array, "__cuda_array_interface__"):
        return INTERFACE
    if hasattr(array, "__array__"):
        return NUMPY
    raise TypeError(
        f"{label} is a {type(array).__name__}; it must be a CuPy, NumPy or DLPack array, or have the CUDA interface"
    )


def _in_bytes(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[np.generic]
) -> tuple[int, tuple[int, ...]]:
    itemsize = dtype.itemsize
    return math.prod(shape) * itemsize, tuple([stride * itemsize for stride in strides])


def _has_tangent(torch: ModuleType, tensor: Any) -> bool:
    return torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None


def _is_traced(torch: ModuleType) -> bool:
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return bool(torch.jit.is_tracing() or (proxies and proxies.get_proxy_mode()))


def _has_storage(tensor: Any) -> bool:
    try:
        tensor.data_ptr()
    except RuntimeError:  # as the tensors of torch.func raise
        return False
    return True


def _check_memory(label: str, tensor: Any) -> None:
    check_storage(label, tensor)
    # The address of a view of such a tensor is just its offset.
    if tensor.numel() and _has_storage(tensor) and tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize:
        raise ValueError(f"{label} has no memory, as under torch.func.functionalize; use cupy_rmsnorm.torch")


def _namespace(array: object) -> ModuleType | None:
    """The module whose from_dlpack makes this kind of array, if it has one."""
    find = getattr(array, "__array_namespace__", None)
    module = find() if find else sys.modules.get(type(array).__module__.partition(".")[0])
    return module if hasattr(module, "from_dlpack") else None
