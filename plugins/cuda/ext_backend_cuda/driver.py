"""NVIDIA's driver, and the GPUs that it has."""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any, NamedTuple

from ext.errors import BackendUnavailable, DeviceError

# Values of CUdevice_attribute.
_MULTIPROCESSORS, _MAJOR, _MINOR, _SHARED_BYTES_ON_REQUEST = 16, 75, 76, 97


class Gpu(NamedTuple):
    """One GPU. `capability` is 90 for compute capability 9.0."""

    name: str
    capability: int
    shared_bytes: int
    multiprocessors: int


@functools.cache
def library() -> ctypes.CDLL:
    """The driver."""
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise BackendUnavailable(f"no NVIDIA driver was found ({error}); install one for CUDA 12 or 13") from error


def check(what: str, status: int) -> None:
    """Raise if a driver status is an error."""
    if status:
        text = ctypes.c_char_p(b"unknown error")
        library().cuGetErrorString(status, ctypes.byref(text))
        raise DeviceError(f"the NVIDIA driver says {(text.value or b'').decode()!r} ({what})")


def call(function: str, *args: Any) -> None:
    """Call one of its functions."""
    check(function, getattr(library(), function)(*args))


def version() -> int | None:
    """The newest major version of CUDA that the driver supports; None with no driver. This does not start it."""
    try:
        return _number("cuDriverGetVersion") // 1000
    except (BackendUnavailable, DeviceError):
        return None


def gpus() -> list[Gpu]:
    """The GPUs, in the driver's order."""
    try:
        return _gpus()
    except DeviceError as error:
        raise BackendUnavailable(f"{error}; check nvidia-smi and CUDA_VISIBLE_DEVICES") from None


def _number(function: str, *args: Any) -> int:
    value = ctypes.c_int()
    call(function, ctypes.byref(value), *args)
    return value.value


def _gpus() -> list[Gpu]:
    def describe(device: int) -> Gpu:
        name = ctypes.create_string_buffer(256)
        call("cuDeviceGetName", name, len(name), device)
        wanted = (_MAJOR, _MINOR, _SHARED_BYTES_ON_REQUEST, _MULTIPROCESSORS)
        major, minor, shared_bytes, units = (_number("cuDeviceGetAttribute", each, device) for each in wanted)
        return Gpu(name.value.decode(), 10 * major + minor, shared_bytes, units)

    call("cuInit", 0)
    return [describe(_number("cuDeviceGet", index)) for index in range(_number("cuDeviceGetCount"))]
