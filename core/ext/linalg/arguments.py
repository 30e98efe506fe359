"""Checks and conversions that the functions on matrices share."""

from __future__ import annotations

from ext import dtypes, ops
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import DType
from ext.errors import ShapeError


def require_matrices(subject: str, x: DispatchTensor, square: bool = False) -> None:
    """Refuse a tensor whose last two axes are not matrices, or not square ones."""
    shape = x.shape
    if len(shape) < 2:
        raise ShapeError(f"{subject} needs at least two axes, got shape {shape}")
    if square and shape[-2] != shape[-1]:
        raise ShapeError(f"{subject} needs square matrices in the last two axes, got shape {shape}")


def solvable(dtype: DType) -> DType:
    """The dtype that factorisations compute in: float32 for integers and smaller floats."""
    return dtypes.widened(dtype) if dtype.is_float or dtype.is_complex else dtypes.float32


def matrices(subject: str, x: DispatchTensor, square: bool = False) -> DispatchTensor:
    """`x`, checked, in a `solvable` dtype."""
    require_matrices(subject, x, square)
    return ops.astype(x, solvable(x.dtype), copy=False)


def of_empty(x: DispatchTensor, value: DispatchTensor) -> DispatchTensor:
    """A copy of the result for an empty `x`. It is tracked if `x` is."""
    if not x._followed():
        return ops.asarray(value, copy=True)
    return value + ops.astype(ops.real(ops.sum(x)), value.dtype)
