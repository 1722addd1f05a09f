"""A handler for XLA's foreign function interface, in ctypes, so that it needs no compiler.

The structures follow xla/ffi/api/c_api.h as far as they are read. XLA only ever adds fields at their ends.
"""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any, NamedTuple

import jax

_VERSION = 0, 1  # the oldest that has all of this
_METADATA, _EXECUTE, _STRING, _UNKNOWN_ERROR = 1, 3, 4, 2
_MAY_BE_RECORDED = 1  # in a CUDA graph. XLA then calls the handler only when an address has changed
_DTYPES = {
    6: "uint8",
    10: "float16",
    11: "float32",
    12: "float64",
    16: "bfloat16",
    19: "float8_e5m2",
    20: "float8_e4m3fn",
}


def _structure(name: str, **fields: Any) -> Any:
    """Nearly all begin with their size and a chain of extensions."""
    head = [("struct_size", c_size_t), ("extension", c_void_p)]
    return type(name, (ctypes.Structure,), {"_fields_": [*head, *fields.items()]})


class _Bytes(ctypes.Structure):
    _fields_ = (("start", c_void_p), ("length", c_size_t))


_Version = _structure("Version", major=c_int, minor=c_int)


class _Metadata(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("version", _Version), ("traits", c_uint32))


class _Extension(ctypes.Structure):
    """Only that of type _METADATA has the last field."""

    _fields_ = (("struct_size", c_size_t), ("type", c_int), ("next", c_void_p), ("metadata", POINTER(_Metadata)))


_ErrorArguments = _structure("ErrorArguments", message=c_char_p, code=c_int)
_StreamArguments = _structure("StreamArguments", context=c_void_p, stream=c_void_p)
_Api = _structure(
    "Api",
    version=_Version,
    internal=c_void_p,
    create_error=ctypes.CFUNCTYPE(c_void_p, POINTER(_ErrorArguments)),
    three_others=c_void_p * 3,
    get_stream=ctypes.CFUNCTYPE(c_void_p, POINTER(_StreamArguments)),
)
_Buffer = _structure("Buffer", dtype=c_int, address=c_void_p, rank=c_int64, sizes=POINTER(c_int64))
_Buffers = _structure("Buffers", count=c_int64, types=c_void_p, each=POINTER(POINTER(_Buffer)))
_Attributes = _structure(
    "Attributes", count=c_int64, types=POINTER(c_int), names=c_void_p, each=POINTER(POINTER(_Bytes))
)
_Frame = _structure(
    "Frame",
    api=POINTER(_Api),
    context=c_void_p,
    stage=c_int,
    operands=_Buffers,
    results=_Buffers,
    attributes=_Attributes,
)
_Handler = ctypes.CFUNCTYPE(c_void_p, POINTER(_Frame))
_handlers: list[object] = []  # XLA keeps only their addresses


class Buffer(NamedTuple):
    address: int
    shape: tuple[int, ...]
    dtype: str


# It takes the call's one attribute, the operands and then the results, and the stream, which is None on a CPU.
Execute = Callable[[bytes, list[Buffer], int | None], None]


def register(target: str, execute: Execute) -> None:
    """For calls that have one attribute, a string."""
    for platform in ("cpu", "CUDA"):
        handler = _Handler(lambda frame, is_gpu=platform == "CUDA": _handle(frame.contents, execute, is_gpu))
        _handlers.append(handler)
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(handler), platform=platform)


def _handle(frame: Any, execute: Execute, is_gpu: bool) -> int | None:
    """Returns an error of XLA's, or None. ctypes would only print an exception, and the program would go on."""
    try:
        if frame.extension and (extension := _Extension.from_address(frame.extension)).type == _METADATA:
            metadata = extension.metadata.contents
            metadata.version.major, metadata.version.minor = _VERSION
            metadata.traits = _MAY_BE_RECORDED
        elif frame.stage == _EXECUTE:
            stream = _StreamArguments(ctypes.sizeof(_StreamArguments), None, frame.context)
            if is_gpu and (error := frame.api.contents.get_stream(stream)):
                return int(error)
            buffers = [*_buffers(frame.operands), *_buffers(frame.results)]
            execute(_attribute(frame.attributes), buffers, (stream.stream or 0) if is_gpu else None)
    except BaseException as error:
        message = f"cupy_rmsnorm: {type(error).__name__}: {error}".encode(errors="replace")
        arguments = _ErrorArguments(ctypes.sizeof(_ErrorArguments), None, message, _UNKNOWN_ERROR)
        return int(frame.api.contents.create_error(arguments))
    return None


def _buffers(given: Any) -> list[Buffer]:
    found = [pointer.contents for pointer in given.each[: given.count]]
    return [Buffer(each.address or 0, tuple(each.sizes[: each.rank]), _DTYPES[each.dtype]) for each in found]


def _attribute(given: Any) -> bytes:
    if given.count != 1 or given.types[0] != _STRING:
        raise ValueError("the call's attributes are not those of this version")
    text = given.each[0].contents
    return ctypes.string_at(text.start, text.length)
