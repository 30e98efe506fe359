"""Routines of cuSOLVER's 64-bit interface that CuPy does not bind. They use CuPy's handle and memory."""

from __future__ import annotations

import ctypes
import functools
from ctypes import byref, c_int64, c_size_t, c_void_p
from typing import Any

import cupy
import numpy as np
from cupy_backends.cuda.api import runtime
from cupy_backends.cuda.libs import cublas, cusolver

from ext.errors import DeviceError

_TYPES = {"f": runtime.CUDA_R_32F, "d": runtime.CUDA_R_64F, "F": runtime.CUDA_C_32F, "D": runtime.CUDA_C_64F}


@functools.cache
def _library() -> Any:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return ctypes.CDLL(load_nvidia_dynamic_lib("cusolver").abs_path)
    except (ImportError, OSError, RuntimeError):
        return None


def has(name: str) -> bool:
    """Whether the installed library has a routine. hipSOLVER has none of them."""
    return not runtime.is_hip and hasattr(_library(), f"cusolverDnX{name}")


def _vector(x: Any) -> tuple[Any, ...]:
    return _TYPES[x.dtype.char], c_void_p(x.data.ptr)


def _matrix(x: Any) -> tuple[Any, ...]:
    """Contiguous matrices, which the library sees as their transposes."""
    return *_vector(x), c_int64(x.shape[-1])


def _run(name: str, problem: tuple[Any, ...], outcome: tuple[Any, ...], batch: tuple[Any, ...] = ()) -> None:
    """Ask a routine how much workspace it needs, then call it."""
    handle, on_device, on_host = cupy.cuda.device.get_cusolver_handle(), c_size_t(), c_size_t()
    cusolver.setStream(handle, cupy.cuda.get_current_stream().ptr)
    options = cusolver.createParams()

    def call(suffix: str, *args: Any) -> None:
        routine = getattr(_library(), f"cusolverDnX{name}{suffix}")
        if status := routine(c_void_p(handle), c_void_p(options), *problem, *args, *batch):
            raise DeviceError(f"cuSOLVER's {name} failed with status {status}")

    try:
        call("_bufferSize", byref(on_device), byref(on_host))
        work, host = cupy.empty(on_device.value, np.uint8), np.empty(on_host.value, np.uint8)
        call("", c_void_p(work.data.ptr), on_device, c_void_p(host.ctypes.data), on_host, *outcome)
    finally:
        cusolver.destroyParams(options)


def syev_batched(x: Any, vectors: bool) -> tuple[Any, Any]:
    """The eigenvalues of a stack of column-major matrices, and which failed. The vectors overwrite `x`."""
    count, n, _ = x.shape
    values, info = cupy.empty((count, n), x.dtype.char.lower()), cupy.empty(count, np.int32)
    problem = int(vectors), cublas.CUBLAS_FILL_MODE_LOWER, c_int64(n), *_matrix(x), *_vector(values)
    _run("syevBatched", (*problem, _TYPES[x.dtype.char]), (c_void_p(info.data.ptr),), (c_int64(count),))
    return values, info


def gesvdp(a: Any, vectors: bool, full: bool) -> tuple[Any, ...] | None:
    """S, U and V^H of one matrix, by its polar decomposition. None if that failed, or had to perturb the matrix."""
    (m, n), k, x = a.shape, min(a.shape), a.T.copy("C")
    full = full and vectors
    s, u, v = cupy.empty(k, a.dtype.char.lower()), *(cupy.empty((e if full else k, e), a.dtype) for e in (m, n))
    info, perturbation = cupy.empty(1, np.int32), ctypes.c_double()
    problem = int(vectors), int(not full), c_int64(m), c_int64(n), *_matrix(x), *_vector(s), *_matrix(u), *_matrix(v)
    _run("gesvdp", (*problem, _TYPES[a.dtype.char]), (c_void_p(info.data.ptr), byref(perturbation)))
    if info.get()[0] or perturbation.value != 0:
        return None
    return (s, u.T, v.conj()) if vectors else (s,)
