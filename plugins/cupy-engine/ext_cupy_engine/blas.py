"""The matrix product through cuBLAS or hipBLAS, accumulated in at least float32, with TF32 off."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import threading
import weakref
from collections.abc import Sequence
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from typing import Any

import cupy
import numpy as np
from cupy_backends.cuda.api import runtime
from cupy_backends.cuda.libs import cublas

import ext
from ext import DispatchTensor
from ext.backend import Layout
from ext.errors import DeviceError
from ext.lang import routines
from ext_cupy_engine.engine import CupyEngine

# The library's type of the elements, and NumPy's name for the type that it accumulates in.
_TYPES = {
    "float16": (runtime.CUDA_R_16F, "float32"),
    "float32": (runtime.CUDA_R_32F, "float32"),
    "float64": (runtime.CUDA_R_64F, "float64"),
    "complex64": (runtime.CUDA_C_32F, "complex64"),
    "complex128": (runtime.CUDA_C_64F, "complex128"),
    **({} if runtime.is_hip else {"bfloat16": (14, "float32")}),  # CUDA_R_16BF
}
_ONE_AND_ZERO = {name: np.array([1, 0], name) for _, name in _TYPES.values()}
_COMPUTE_32F, _COMPUTE_64F = 68, 70
_NO_REDUCED_PRECISION_SUMS = 16  # CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION
_WORKSPACE_BYTES = 32 << 20  # what NVIDIA recommends for Hopper
_INT_MAX = 2**31 - 1


@functools.cache
def _cublas() -> Any:
    """The library itself: CuPy's binding refuses to run while a graph is captured, and cannot set a workspace."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    library: Any = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
    head, matrix = (c_void_p, *[c_int] * 5, c_void_p), (c_void_p, c_int, c_int)
    stack = (*matrix, c_longlong)
    library.cublasGemmEx.argtypes = (*head, *matrix, *matrix, c_void_p, *matrix, c_int, c_int)
    library.cublasGemmStridedBatchedEx.argtypes = (*head, *stack, *stack, c_void_p, *stack, c_int, c_int, c_int)
    library.cublasSetStream_v2.argtypes = (c_void_p, c_void_p)
    library.cublasSetWorkspace_v2.argtypes = (c_void_p, c_void_p, c_size_t)
    return library


class _Handle:
    """A library handle, which only one thread may use at a time."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.pointer = cublas.create()
        #: A workspace for each stream. If the library used its own, a captured matmul would allocate inside the graph.
        self._workspaces: dict[int, Any] = {}
        self._streams: tuple[int, int] | None = None
        if not runtime.is_hip:
            cublas.setMathMode(self.pointer, _NO_REDUCED_PRECISION_SUMS)
        weakref.finalize(self, cublas.destroy, self.pointer).atexit = False

    def use(self, streams: tuple[int, int]) -> None:
        """Direct later calls to `CupyEngine.streams`."""
        if runtime.is_hip:
            cublas.setStream(self.pointer, streams[0])
        elif streams != self._streams:
            self._streams, (taking, running) = None, streams
            _check(_cublas().cublasSetStream_v2(self.pointer, taking))
            if running not in self._workspaces and not (running and runtime.streamIsCapturing(running)):
                self._workspaces[running] = cupy.cuda.Memory(_WORKSPACE_BYTES)
            if workspace := self._workspaces.get(running):
                _check(_cublas().cublasSetWorkspace_v2(self.pointer, workspace.ptr, _WORKSPACE_BYTES))
                self._streams = streams


def _check(status: int | None) -> None:
    if status:
        raise DeviceError(f"matmul: cuBLAS failed with status {status}")


def _operand(x: Layout | DispatchTensor) -> tuple[int, int, int] | None:
    """Matrices as the column-major library sees their transposes: (op, leading stride, batch stride), if it can."""
    (rows, columns), (down, across) = x.shape[-2:], x.strides[-2:]
    batch = next((stride for n, stride in zip(x.shape[-3::-1], x.strides[-3::-1]) if n > 1), 0)
    if batch >= 0 and _has_one_batch_stride(x):
        if (across == 1 or columns == 1) and (columns <= down <= _INT_MAX or rows == 1):
            return cublas.CUBLAS_OP_N, down if rows > 1 else columns, batch
        if (down == 1 or rows == 1) and (rows <= across <= _INT_MAX or columns == 1):
            return cublas.CUBLAS_OP_T, across if columns > 1 else rows, batch
    return None


def _has_one_batch_stride(x: Layout | DispatchTensor) -> bool:
    axes = [(n, stride) for n, stride in zip(x.shape[:-2], x.strides) if n > 1]
    return all(outer == n * stride for (_, outer), (n, stride) in itertools.pairwise(axes))


def matrix_product(a: DispatchTensor, b: DispatchTensor) -> Any:
    """`ext.primitives.matrix_product`. Integers are left to the portable kernel."""
    *batch, m, k = a.shape
    n = b.shape[-1]
    if a.dtype.name not in _TYPES or max(m, n, k, math.prod(batch)) > _INT_MAX:
        return NotImplemented
    if a.dtype.bits == 16 and min(m, n) >= 16 and not (_has_one_batch_stride(a) and _has_one_batch_stride(b)):
        return NotImplemented  # the library would need a copy, and our own kernel takes any strides
    a, b = (x if _operand(x) else ext.asarray(x, copy=True) for x in (a, b))
    out = ext.empty((*batch, m, n), dtype=a.dtype, device=a.device)
    routines.launch("matrix_product", _product, a, b, out)
    return out


def _product(engine: CupyEngine, a: Layout, b: Layout, out: Layout) -> routines.Call:
    """Row-major out = a @ b is column-major out^T = b^T @ a^T."""
    (*batch, m, k), n, size = a.shape, b.shape[-1], a.dtype.itemsize
    count, (element, accumulator) = math.prod(batch), _TYPES[a.dtype.name]
    handle = engine.cache.get("blas", None, _Handle) or engine._on_device(_Handle)
    engine.cache.put("blas", None, handle)
    # A batch of one goes to the unbatched routine, which may use split-K.
    single, forms = count == 1 and not runtime.is_hip, [_operand(x) or (0, 0, 0) for x in (a, b, out)]
    left, right, result = ((element, *form[1 : 2 if single else 3]) for form in forms)
    one = _ONE_AND_ZERO[accumulator].ctypes.data
    head, zero = (handle.pointer, forms[1][0], forms[0][0], n, m, k, one), one + _ONE_AND_ZERO[accumulator].itemsize
    if runtime.is_hip:
        gemm, compute = cublas.gemmStridedBatchedEx, _TYPES[accumulator][0]
    else:
        gemm = _cublas().cublasGemmEx if single else _cublas().cublasGemmStridedBatchedEx
        compute = _COMPUTE_64F if accumulator in ("float64", "complex128") else _COMPUTE_32F
    tail = (*[count] * (not single), compute, cublas.CUBLAS_GEMM_DEFAULT)

    def call(buffers: Sequence[Any], offsets: Sequence[int]) -> None:
        x, y, z = [buffer.ptr + offset * size for buffer, offset in zip(buffers, offsets)]
        try:
            with handle.lock:
                handle.use(engine.streams())
                _check(gemm(*head, y, *right, x, *left, zero, z, *result, *tail))
        except cublas.CUBLASError as error:
            raise DeviceError(f"matmul of shapes {a.shape} and {b.shape}: {error}") from error

    return call
