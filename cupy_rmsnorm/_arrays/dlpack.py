"""Reading a DLPack capsule, old or versioned.

The capsule is only read, never consumed: its memory lives for as long as the capsule does. CuPy's
importer is not used, since it drops the read-only flag and takes neither FP8 nor host memory.
"""

import ctypes
from typing import Any, NamedTuple

from .._spec.strides import Spec, dense

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
_READ_ONLY, _IS_COPY = 1, 2
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_NAMED = {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2"}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Contents(NamedTuple):
    address: int
    spec: Spec
    writable: bool  # an old capsule cannot say, and counts as read-only


def export(array: Any, stream: int | None) -> Any:
    """The array's capsule. A CUDA producer makes `stream` wait for the data."""
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:
        return array.__dlpack__(stream=stream)


def read(label: str, capsule: Any) -> Contents:
    name = _name_of(capsule)
    if name == b"dltensor":
        tensor, writable = _Tensor.from_address(_pointer_of(capsule, name)), False
    elif name == b"dltensor_versioned":
        versioned = _Versioned.from_address(_pointer_of(capsule, name))
        if versioned.major != 1:
            raise BufferError(f"{label} exports DLPack version {versioned.major}; only 0 and 1 are supported")
        tensor, writable = versioned.tensor, not versioned.flags & (_READ_ONLY | _IS_COPY)
    else:
        raise BufferError(f"{label} exported a capsule named {name!r}, which is not an unused DLPack tensor")

    dtype = _NAMED.get(tensor.code) or f"{_KINDS.get(tensor.code, f'code{tensor.code}_')}{tensor.bits}"
    dtype = dtype if tensor.lanes == 1 else f"{dtype}x{tensor.lanes}"
    shape = tuple(tensor.shape[: tensor.ndim])
    spec = dense(shape, dtype)
    if tensor.strides:
        # CuPy divides a negative byte stride as if it were unsigned. The same bytes are meant modulo 2^64.
        size = max(tensor.bits * tensor.lanes // 8, 1)
        spec = spec._replace(
            strides=tuple(ctypes.c_int64(n * size).value // size for n in tensor.strides[: tensor.ndim])
        )
    return Contents((tensor.data or 0) + tensor.byte_offset, spec, writable)
