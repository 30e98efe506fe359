"""The matrix product through cuBLAS or hipBLAS, accumulated in at least float32, with TF32 off."""

from __future__ import annotations

import itertools
import math
import threading
import weakref
from typing import Any

import cupy
import numpy as np
from cupy_backends.cuda.api import runtime
from cupy_backends.cuda.libs import cublas

from ext.errors import DeviceError
from ext_cupy_engine.engine import CupyEngine

# NumPy's name -> the library's type of the elements, and NumPy's name for the type that it accumulates in.
_TYPES = {
    "float16": (runtime.CUDA_R_16F, "float32"),
    "float32": (runtime.CUDA_R_32F, "float32"),
    "float64": (runtime.CUDA_R_64F, "float64"),
    "complex64": (runtime.CUDA_C_32F, "complex64"),
    "complex128": (runtime.CUDA_C_64F, "complex128"),
    **({} if runtime.is_hip else {"bfloat16": (14, "float32")}),  # CUDA_R_16BF
}
_ONE_AND_ZERO = {name: np.array([1, 0], name) for _, name in _TYPES.values()}
_NO_REDUCED_PRECISION_SUMS = 16  # CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION
_INT_MAX = 2**31 - 1


class _Handle:
    """A library handle, which only one thread may use at a time."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.pointer = cublas.create()
        if not runtime.is_hip:
            cublas.setMathMode(self.pointer, _NO_REDUCED_PRECISION_SUMS)
        weakref.finalize(self, cublas.destroy, self.pointer).atexit = False


def _operand(x: Any) -> tuple[Any, int, int, int]:
    """Matrices as the column-major library sees their transposes: (array, op, leading stride, batch stride)."""
    rows, columns = x.shape[-2:]
    if x.ndim > 3:
        x = x.reshape(math.prod(x.shape[:-2]), rows, columns)
    size = x.itemsize
    *_, batch, down, across = [0] + [stride // size for stride in x.strides]
    if batch >= 0:
        if (across == 1 or columns == 1) and (columns <= down <= _INT_MAX or rows == 1):
            return x, cublas.CUBLAS_OP_N, down if rows > 1 else columns, batch
        if (down == 1 or rows == 1) and (rows <= across <= _INT_MAX or columns == 1):
            return x, cublas.CUBLAS_OP_T, across if columns > 1 else rows, batch
    return x.copy(), cublas.CUBLAS_OP_N, columns, rows * columns


def _has_one_batch_stride(x: Any) -> bool:
    axes = [(n, stride) for n, stride in zip(x.shape[:-2], x.strides) if n > 1]
    return all(outer == n * stride for (_, outer), (n, stride) in itertools.pairwise(axes))


def matrix_product(a: Any, b: Any, engine: CupyEngine) -> Any:
    """The `ext.primitives.matrix_product` of two CuPy arrays. Integers are left to the portable kernel."""
    *batch, m, k = a.shape
    count, n = math.prod(batch), b.shape[-1]
    name = a.dtype.type.__name__  # `dtype.name` takes microseconds
    if name not in _TYPES or max(m, n, k, count) > _INT_MAX:
        return NotImplemented
    if a.itemsize == 2 and min(m, n) >= 16 and not (_has_one_batch_stride(a) and _has_one_batch_stride(b)):
        return NotImplemented  # the library would need a copy, and our own kernel takes any strides
    element, accumulator = _TYPES[name]
    handle = engine.cache.get("blas", None, _Handle)
    if handle is None:
        engine.cache.put("blas", None, handle := _Handle())
    (left, left_op, left_lead, left_step), (right, right_op, right_lead, right_step) = (
        _operand(a),
        _operand(b),
    )
    out, scalars = cupy.empty((*batch, m, n), a.dtype), _ONE_AND_ZERO[accumulator]
    one = scalars.ctypes.data
    # Row-major out = a @ b is column-major out^T = b^T @ a^T.
    try:
        with handle.lock:
            cublas.setStream(handle.pointer, engine.stream())
            cublas.gemmStridedBatchedEx(
                *(handle.pointer, right_op, left_op, n, m, k, one),
                *(right.data.ptr, element, right_lead, right_step),
                *(left.data.ptr, element, left_lead, left_step),
                *(one + scalars.itemsize, out.data.ptr, element, n, m * n),
                *(count, _TYPES[accumulator][0], cublas.CUBLAS_GEMM_DEFAULT),
            )
    except cublas.CUBLASError as error:
        raise DeviceError(f"matmul of shapes {a.shape} and {b.shape}: {error}") from error
    return out
