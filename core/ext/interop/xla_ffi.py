"""A handler for XLA's foreign function interface, written against its C ABI (xla/ffi/api/c_api.h) with ctypes."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, Structure, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

_HEAD = (("struct_size", c_size_t), ("extension", c_void_p))
_METADATA, _EXECUTE, _UNKNOWN_ERROR = 1, 3, 2
_VERSION = 0, 1  # XLA only appends to these structs, and accepts handlers of older versions


def _struct(*fields: tuple[str, Any], head: tuple[Any, ...] = _HEAD) -> Any:
    return type("XlaStruct", (Structure,), {"_fields_": (*head, *fields)})


def _filled(struct: Any, *fields: Any) -> Any:
    return struct(ctypes.sizeof(struct), None, *fields)


_Version = _struct(("major", c_int), ("minor", c_int))
_Metadata = _struct(("version", _Version), head=_HEAD[:1])
_Buffer = _struct(("dtype", c_int), ("data", c_void_p))
_Buffers = _struct(("size", c_int64), ("types", c_void_p), ("items", POINTER(POINTER(_Buffer))))
_ErrorArguments = _struct(("message", c_char_p), ("code", c_int))
_StreamArguments = _struct(("context", c_void_p), ("stream", c_void_p))
_OrdinalArguments = _struct(("context", c_void_p), ("ordinal", c_int32))
_Function = CFUNCTYPE(c_void_p, c_void_p)
_Api = _struct(("version", _Version), ("internal", c_void_p), ("functions", _Function * 18))
_CREATE_ERROR, _GET_STREAM, _GET_ORDINAL = 0, 4, 17
_Extension = _struct(("type", c_int), ("next", c_void_p), ("metadata", POINTER(_Metadata)), head=_HEAD[:1])
_Scalar = _struct(("dtype", c_int), ("value", POINTER(c_int64)), head=())
_Attributes = _struct(("size", c_int64), ("types", c_void_p), ("names", c_void_p), ("items", POINTER(POINTER(_Scalar))))
_Frame = _struct(
    ("api", POINTER(_Api)),
    ("context", c_void_p),
    ("stage", c_int),
    ("arguments", _Buffers),
    ("results", _Buffers),
    ("attributes", _Attributes),
)


class CallFrame(NamedTuple):
    """One execution of a custom call, whose only attribute is an int64."""

    attribute: int
    #: The addresses of row-major buffers.
    arguments: list[int]
    results: list[int]
    #: The GPU's index and XLA's stream there; None on the CPU.
    gpu: tuple[int, int] | None


def handler(execute: Callable[[CallFrame], None], on_gpu: bool) -> Any:
    """An `XLA_FFI_Handler`, which must be kept alive. What `execute` raises becomes the computation's error."""

    def handle(address: int) -> Any:
        frame = _Frame.from_address(address)
        if frame.extension and (extension := _Extension.from_address(frame.extension)).type == _METADATA:
            extension.metadata[0].version = _filled(_Version, *_VERSION)
            return None
        if frame.stage != _EXECUTE:
            return None
        functions, gpu = frame.api[0].functions, None
        try:
            if on_gpu:
                place, queue = _filled(_OrdinalArguments, frame.context), _filled(_StreamArguments, frame.context)
                for function, answer in ((_GET_ORDINAL, place), (_GET_STREAM, queue)):
                    if failure := functions[function](ctypes.byref(answer)):
                        return failure
                gpu = place.ordinal, queue.stream or 0
            given, made = (
                [b[0].data or 0 for b in each.items[: each.size]] for each in (frame.arguments, frame.results)
            )
            execute(CallFrame(frame.attributes.items[0][0].value[0], given, made, gpu))
        except BaseException as error:  # ctypes would print it, and report success
            message = f"{type(error).__name__}: {error}".encode(errors="replace")
            return functions[_CREATE_ERROR](ctypes.byref(_filled(_ErrorArguments, message, _UNKNOWN_ERROR)))
        return None

    return _Function(handle)
