"""The matrix product, through the BLAS that NumPy links."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

import ext
from ext_backend_cpu import openblas
from ext_backend_cpu.engine import POOLED_BYTES, CpuEngine

OP = "ext.primitives.matrix_product"
_LONG_SUM = 1 << 16


def register() -> None:
    """Serve the primitive on `cpu`."""
    ext.implements(OP, "cpu")(_matrix_product)


def _matrix_product(a: NDArray[Any], b: NDArray[Any], engine: CpuEngine) -> Any:
    if a.dtype.char not in "fdFD":
        return NotImplemented
    if a.dtype.char == "f" and a.shape[-1] > _LONG_SUM and a.shape[-2] == b.shape[-1] == 1:
        return NotImplemented  # a BLAS keeps one running sum here, and the kernel adds parts
    work = a.size * b.shape[-1]
    nbytes = work // a.shape[-1] * a.itemsize
    shape = (*a.shape[:-1], b.shape[-1])
    out = np.empty(shape, a.dtype) if nbytes < POOLED_BYTES else np.ndarray(shape, a.dtype, engine.allocate(nbytes))
    library = openblas.find() if work > openblas.WORTH_A_THREAD else None
    if not (library and library.multiply(a, b, out, engine)):
        with np.errstate(all="ignore"):
            np.matmul(a, b, out=out)
    return out


def through_float32(device: ext.Device, a: ext.DispatchTensor, b: ext.DispatchTensor) -> Any:
    """The product of floats under 32 bits. It takes tensors: kernels convert far faster than NumPy does."""
    if not a.dtype.is_narrow_float:
        return NotImplemented
    return ext.astype(ext.matmul(_widened(a), _widened(b)), a.dtype)


def _widened(x: ext.DispatchTensor) -> ext.DispatchTensor:
    """`x` as float32, converted in the order in which it lies in memory: BLAS transposes for free."""
    if x.strides[-2] == 1 and x.strides[-1] != 1:
        return ext.astype(x.mT, ext.float32).mT
    return ext.astype(x, ext.float32)
