"""The matrix product, through the BLAS that NumPy links."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import ext
from ext.backend import Layout
from ext.lang import routines
from ext_backend_cpu import openblas
from ext_backend_cpu.engine import CpuEngine

_LONG_SUM = 1 << 16


def register() -> None:
    """Serve the primitive on `cpu`."""
    ext.implements("ext.primitives.matrix_product", "cpu", native=False)(_matrix_product)


def _matrix_product(a: ext.DispatchTensor, b: ext.DispatchTensor) -> Any:
    if a.dtype.is_narrow_float:  # kernels convert far faster than NumPy does
        return ext.astype(ext.matmul(_widened(a), _widened(b)), a.dtype)
    if a.kind != "float":
        return NotImplemented
    if a.dtype is ext.float32 and a.shape[-1] > _LONG_SUM and a.shape[-2] == b.shape[-1] == 1:
        return NotImplemented  # a BLAS keeps one running sum here, and the kernel adds parts
    out = ext.empty((*a.shape[:-1], b.shape[-1]), dtype=a.dtype, device=a.device)
    routines.launch("matrix_product", _product, a, b, out)
    return out


def _product(engine: CpuEngine, *layouts: Layout) -> routines.Call:
    library = openblas.find() if layouts[0].size * layouts[1].shape[-1] > openblas.WORTH_A_THREAD else None

    def call(buffers: Sequence[Any], offsets: Sequence[int]) -> None:
        a, b, out = (
            engine.to_native(buffer, x if at == x.offset else Layout.of(x.shape, x.dtype, x.strides, at), True)
            for x, buffer, at in zip(layouts, buffers, offsets)
        )
        if not (library and library.multiply(a, b, out, engine)):
            with np.errstate(all="ignore"):
                np.matmul(a, b, out=out)

    return call


def _widened(x: ext.DispatchTensor) -> ext.DispatchTensor:
    """`x` as float32, converted in the order in which it lies in memory: BLAS transposes for free."""
    if x.strides[-2] == 1 and x.strides[-1] != 1:
        return ext.astype(x.mT, ext.float32).mT
    return ext.astype(x, ext.float32)
