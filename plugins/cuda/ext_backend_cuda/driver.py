"""NVIDIA's driver, and the GPUs that it has."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import sys
from typing import Any, NamedTuple

from ext.errors import BackendUnavailable, DeviceError
from ext_backend_cuda.toolkit import nvrtc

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
        raise BackendUnavailable(f"no NVIDIA driver was found ({error}); install one for CUDA 13") from error


def check(what: str, status: int) -> None:
    """Raise the error for a status of the driver's, if it is one."""
    if status:
        text = ctypes.c_char_p(b"unknown error")
        library().cuGetErrorString(status, ctypes.byref(text))
        raise DeviceError(f"the NVIDIA driver says {(text.value or b'').decode()!r} ({what})")


def call(function: str, *args: Any) -> None:
    """Call one of its functions."""
    check(function, getattr(library(), function)(*args))


def gpus() -> list[Gpu]:
    """The GPUs, in the driver's order, if the driver and the installed libraries suit each other."""
    try:
        return _gpus()
    except DeviceError as error:
        raise BackendUnavailable(f"{error}; check nvidia-smi and CUDA_VISIBLE_DEVICES") from None


def _gpus() -> list[Gpu]:
    def number(function: str, *args: Any) -> int:
        value = ctypes.c_int()
        call(function, ctypes.byref(value), *args)
        return value.value

    def describe(device: int) -> Gpu:
        name = ctypes.create_string_buffer(256)
        call("cuDeviceGetName", name, len(name), device)
        wanted = (_MAJOR, _MINOR, _SHARED_BYTES_ON_REQUEST, _MULTIPROCESSORS)
        major, minor, shared_bytes, units = (number("cuDeviceGetAttribute", each, device) for each in wanted)
        return Gpu(name.value.decode(), 10 * major + minor, shared_bytes, units)

    call("cuInit", 0)
    supported, installed = number("cuDriverGetVersion") // 1000, nvrtc().version[0]
    if supported < installed:
        raise BackendUnavailable(
            f"the driver supports CUDA {supported}, and the libraries are for CUDA {installed}; "
            f"update the driver, or install cupy-cuda{supported}x and its libraries instead"
        )
    if importlib.util.find_spec("cupy") is None:
        raise BackendUnavailable(f"CuPy is not installed; install cupy-cuda{installed}x")
    return [describe(number("cuDeviceGet", index)) for index in range(number("cuDeviceGetCount"))]
