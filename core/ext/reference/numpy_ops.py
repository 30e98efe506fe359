"""The primitives in NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np

import ext
from ext import dtypes
from ext.compiler.evaluate import FUNCTIONS, convert
from ext.dtypes import DType
from ext.ops.primitives import Primitives

Array = Any


def _wide(x: Array) -> Array:
    return convert(x, dtypes.widened(dtypes.as_dtype(x.dtype)))


def _positions(index: Array) -> tuple[Array, ...]:
    outer, _, inner = np.ogrid[tuple(map(slice, index.shape))]
    return outer, index, inner


class _NumPy:
    @staticmethod
    def assign(target: Array, source: Array) -> None:
        if isinstance(source, int) and target.dtype.kind in "iu":
            source = np.asarray(source, target.dtype)
        target[...] = convert(source, dtypes.as_dtype(target.dtype))

    @staticmethod
    def lanewise(op: str, operands: list[Array], dtype: DType) -> Array:
        with np.errstate(all="ignore"):
            return (
                operands[0].view(dtype.dtype) if op == "bitcast" else np.asarray(FUNCTIONS[op](*operands), dtype.dtype)
            )

    @staticmethod
    def reduce(x: Array, op: str, dtype: DType) -> Array:
        rows = np.ascontiguousarray(np.swapaxes(x, 1, 2))  # NumPy sums pairwise only along a contiguous axis
        combine: Any = FUNCTIONS[op]
        with np.errstate(all="ignore"):
            return convert(combine.reduce(convert(rows, dtypes.widened(dtype)), axis=2), dtype)

    @staticmethod
    def matrix_product(a: Array, b: Array) -> Array:
        with np.errstate(all="ignore"):
            return convert(_wide(a) @ _wide(b), dtypes.as_dtype(a.dtype))

    @staticmethod
    def gather(x: Array, index: Array) -> Array:
        return x[_positions(index)]

    @staticmethod
    def scatter(target: Array, index: Array, values: Array) -> None:
        target[_positions(index)] = values

    @staticmethod
    def scatter_add(target: Array, index: Array, values: Array) -> None:
        with np.errstate(all="ignore"):
            np.add.at(target, _positions(index), values)


def register(backend: str) -> None:
    """Make NumPy serve the primitives on a backend whose arrays are NumPy's."""
    ext.implements(Primitives, backend)(_NumPy)
