"""Kinds of array: how each is read, allocated and handed back, and whose stream it uses."""

import math
import sys
from typing import Any, NamedTuple

import numpy as np

from . import _dlpack
from ._cupy import cupy
from ._dtypes import FP8_LARGEST, ITEMSIZE, dtype_name, numpy_dtype
from ._memory import view_at
from ._operands import Spec
from ._runtime import HOST

LEGACY_STREAM = 1  # DLPack's name for stream 0


class View(NamedTuple):
    address: int
    layout: Any  # hashable, and all that the kind needs to give a Spec
    owner: Any  # keeps the memory alive
    writable: bool = True


class Kind:
    """NumPy arrays, and lists. The other kinds refine it."""

    def device(self, label: str, array: Any) -> int:
        return HOST

    def stream(self, device: int) -> int:
        return 0

    def view(self, label: str, array: Any, stream: int) -> View:
        if isinstance(array, np.ma.MaskedArray):
            raise TypeError(f"{label} is a masked array, whose mask would be ignored; fill it first")
        try:
            plain = np.asarray(array)
        except ValueError as error:
            raise ValueError(f"{label} cannot be read as an array: {error}") from None
        writable = isinstance(array, np.ndarray) and plain.flags.writeable
        if not (plain.dtype.isnative and plain.flags.aligned):
            plain, writable = plain.astype(plain.dtype.newbyteorder("=")), False
        return View(plain.ctypes.data, (plain.shape, plain.strides, plain.dtype), plain, writable)

    def spec(self, label: str, layout: Any) -> Spec:
        shape, strides, dtype = layout
        size = dtype.itemsize or 1
        if any(stride % size and n > 1 for n, stride in zip(shape, strides, strict=True)):
            raise ValueError(f"{label} has strides {strides}, which are not multiples of its item size")
        return Spec(shape, tuple(stride // size for stride in strides), dtype.name)

    def recipe(self, spec: Spec, device: int) -> Any:
        """What `allocate` needs, worked out once."""
        size = ITEMSIZE[spec.dtype]
        dtype = np.dtype(np.uint8) if spec.dtype in FP8_LARGEST else numpy_dtype(spec.dtype)
        return spec.shape, dtype, tuple(stride * size for stride in spec.strides), math.prod(spec.shape) * size, device

    def allocate(self, recipe: Any) -> tuple[Any, int]:
        shape, dtype, strides, size, _ = recipe
        array: Any = np.ndarray(shape, dtype, np.empty(size, np.uint8), 0, strides if size else None)
        return array, array.ctypes.data

    def wrote(self, array: Any, device: int) -> None:
        """Called once a kernel that writes `array` is launched."""


class CupyKind(Kind):
    def device(self, label: str, array: Any) -> int:
        return int(array.data.device_id)

    def stream(self, device: int) -> int:
        return int(cupy().cuda.get_current_stream(device).ptr)

    def view(self, label: str, array: Any, stream: int) -> View:
        return View(array.data.ptr, (array.shape, array.strides, array.dtype), array)

    def allocate(self, recipe: Any) -> tuple[Any, int]:
        shape, dtype, strides, size, device = recipe
        module = cupy()
        if module.cuda.runtime.getDevice() != device:
            with module.cuda.Device(device):
                return self.allocate(recipe)
        memory = module.cuda.alloc(size)
        return module.ndarray(shape, dtype, memory, strides), memory.ptr


class ForeignKind(Kind):
    """Any DLPack array, such as JAX's. It runs on CuPy's stream, and results are allocated by CuPy or NumPy."""

    def device(self, label: str, array: Any) -> int:
        kind, index = array.__dlpack_device__()
        if kind in (_dlpack.CPU, _dlpack.CUDA_HOST):
            return HOST
        if kind in (_dlpack.CUDA, _dlpack.CUDA_MANAGED):
            return int(index)
        raise ValueError(f"{label} is on DLPack device type {int(kind)}; it must be on a CPU or a CUDA GPU")

    def stream(self, device: int) -> int:
        return 0 if device == HOST else CUPY.stream(device)

    def view(self, label: str, array: Any, stream: int) -> View:
        capsule = _dlpack.export(array, None if self.device(label, array) == HOST else stream or LEGACY_STREAM)
        address, spec, writable = _dlpack.read(label, capsule)
        return View(address, spec, capsule, writable)

    def spec(self, label: str, layout: Any) -> Spec:
        return Spec(*layout)

    def allocate(self, recipe: Any) -> tuple[Any, int]:
        return (NUMPY if recipe[-1] == HOST else CUPY).allocate(recipe)

    def hand_back(self, result: Any, like: Any, device: int) -> Any:
        namespace = _namespace(like)
        if namespace is None:
            return result
        if device == HOST:  # NumPy cannot export bfloat16, so this goes by value where it can
            return getattr(namespace, "asarray", namespace.from_dlpack)(result)
        with cupy().cuda.Device(device):  # CuPy orders the consumer after the current device's stream
            if namespace.__name__.startswith("jax") and not result.flags.c_contiguous:
                result = cupy().ascontiguousarray(result)  # JAX arrays have no strides
            return namespace.from_dlpack(result)

    def wrote(self, array: Any, device: int) -> None:
        if device != HOST and (namespace := _namespace(array)):
            # Importing any CuPy array makes the library's stream wait for CuPy's.
            with cupy().cuda.Device(device):
                namespace.from_dlpack(cupy().empty(1, np.float32))


class TorchKind(ForeignKind):
    """Tensors use torch's allocator and stream, so there is no handshake to break a graph capture."""

    def device(self, label: str, array: Any) -> int:
        if not (array.is_cuda or array.is_cpu):
            raise ValueError(f"{label} is on device {array.device}; it must be on a CPU or a CUDA GPU")
        return int(array.get_device())

    def stream(self, device: int) -> int:
        return 0 if device == HOST else int(sys.modules["torch"].cuda.current_stream(device).cuda_stream)

    def view(self, label: str, array: Any, stream: int) -> View:
        torch = sys.modules["torch"]
        if (array.requires_grad and torch.is_grad_enabled()) or _has_tangent(torch, array):
            raise TypeError(f"{label} needs a gradient; use cupy_rmsnorm.torch, or detach it")
        plain = type(array).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        if not plain or array.layout != torch.strided or array.is_nested or not torch._C._has_storage(array):
            raise TypeError(f"{label} is not a plain strided tensor; use cupy_rmsnorm.torch")
        values, dtype = array.detach().resolve_neg(), dtype_name(array.dtype)
        # Older versions export no FP8.
        capsule = torch.utils.dlpack.to_dlpack(values.view(torch.uint8) if dtype in FP8_LARGEST else values)
        address, spec, _ = _dlpack.read(label, capsule)
        return View(address, spec._replace(dtype=dtype), capsule, not array.is_neg())

    def recipe(self, spec: Spec, device: int) -> Any:
        torch = sys.modules["torch"]
        return spec, getattr(torch, spec.dtype), torch.device("cpu") if device == HOST else torch.device("cuda", device)

    def allocate(self, recipe: Any) -> tuple[Any, int]:
        spec, dtype, device = recipe
        tensor = sys.modules["torch"].empty_strided(spec.shape, spec.strides, dtype=dtype, device=device)
        return tensor, tensor.data_ptr()

    def wrote(self, array: Any, device: int) -> None:
        if not array.is_inference():  # so that autograd notices if it had saved the old values
            sys.modules["torch"].autograd.graph.increment_version(array)


NUMPY, CUPY, FOREIGN, TORCH = Kind(), CupyKind(), ForeignKind(), TorchKind()
_by_type: dict[type, Kind] = {}


def kind_of(label: str, array: Any) -> Kind:
    return _by_type.get(type(array)) or _by_type.setdefault(type(array), _find_kind(label, array))


def to_numpy(label: str, array: Any) -> Any:
    """A host copy of any kind of array, in its own dtype. This waits for the device."""
    if isinstance(array, (int, float)):
        return np.asarray(array)
    kind = kind_of(label, array)
    if kind is CUPY:
        return array.get()
    if kind is NUMPY:
        return kind.view(label, array, 0).owner
    if kind is TORCH:
        array = array.detach().cpu()
    elif kind.device(label, array) != HOST:
        return cupy().from_dlpack(array).get()
    view = kind.view(label, array, 0)
    return view_at(view.address, view.layout).copy()


def _find_kind(label: str, array: Any) -> Kind:
    if isinstance(array, (np.ndarray, np.generic, list, tuple)):
        return NUMPY
    for module, name, kind in (("cupy", "ndarray", CUPY), ("torch", "Tensor", TORCH)):
        if isinstance(array, getattr(sys.modules.get(module), name, ())):
            return kind
    if type(array).__name__.endswith("Tracer"):
        raise TypeError(f"{label} is being traced by JAX; call this outside jit, grad and vmap")
    if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        return FOREIGN
    if hasattr(array, "__array__") and not hasattr(array, "__cuda_array_interface__"):
        return NUMPY
    raise TypeError(f"{label} is a {type(array).__name__}; it must be a CuPy, NumPy or DLPack array")


def _has_tangent(torch: Any, tensor: Any) -> bool:
    forward_ad = torch.autograd.forward_ad
    return bool(forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None)


def _namespace(array: Any) -> Any:
    """The module whose from_dlpack makes this kind of array, if it has one."""
    find = getattr(array, "__array_namespace__", None)
    module = find() if find else sys.modules.get(type(array).__module__.partition(".")[0])
    return module if hasattr(module, "from_dlpack") else None
