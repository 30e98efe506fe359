"""The matrix product, through the BLAS that NumPy links."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

import ext
from ext.backend import Engine


def register() -> None:
    """Serve the primitive on `cpu`."""
    ext.implements("ext.primitives.matrix_product", "cpu")(_matrix_product)


def _matrix_product(a: NDArray[Any], b: NDArray[Any], engine: Engine) -> Any:
    if a.dtype.char not in "fdFD":
        return NotImplemented
    shape = (*a.shape[:-1], b.shape[-1])
    nbytes = a.size // a.shape[-1] * shape[-1] * a.itemsize
    with np.errstate(all="ignore"):
        return np.matmul(a, b, out=np.ndarray(shape, a.dtype, engine.allocate(nbytes)))
