"""What the ops share: checks on their floats, rows as a matrix, and integer tensors as index tables."""

from __future__ import annotations

import math
from typing import Any

from ext import dtypes, ops
from ext import lang as kl
from ext.backend.layout import Layout
from ext.dispatch.declare import op_of
from ext.dispatch.tensor import DispatchTensor
from ext.errors import DTypeError
from ext.lang.elementwise_ops import elementwise_of


def require_real(subject: str, *tensors: DispatchTensor | None) -> None:
    """Refuse complex tensors."""
    for tensor in tensors:
        if tensor is not None and tensor.dtype.is_complex:
            raise DTypeError(f"{subject} is not defined on {tensor.dtype}")


def widened(x: DispatchTensor) -> DispatchTensor:
    """`x` in the dtype that it is computed in."""
    return ops.astype(x, dtypes.widened(x.dtype), copy=False)


def into(function: Any, out: DispatchTensor, *args: Any) -> None:
    """Run a `kl.elementwise` function's kernel, and round its result to `out`."""
    elementwise_of(op_of(function)).pointwise.into(out, *args)


def as_rows(x: DispatchTensor) -> DispatchTensor:
    """`x` with all its axes but the last merged."""
    return x if x.ndim == 2 else ops.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def shaped(x: DispatchTensor, shape: tuple[int, ...]) -> DispatchTensor:
    """`x` reshaped. It costs nothing if `x` already has the shape."""
    return x if x.shape == shape else ops.reshape(x, shape)


@kl.elementwise
def _saturated(index: Any) -> Any:
    wide = index if index.dtype.bits >= 32 else kl.cast(index, dtypes.int32)
    return kl.where(wide < 0, -1, kl.cast(min(wide, 2**31 - 1), dtypes.int32))


def as_int32(index: DispatchTensor) -> DispatchTensor:
    """Integers of any dtype, as int32. Those that do not fit become values that are out of bounds for every axis."""
    return index if index.dtype is dtypes.int32 else _saturated(index)


def as_entries(index: DispatchTensor) -> DispatchTensor:
    """Integers as an index table. Negative ones become too large for any axis."""
    if index.dtype is dtypes.uint32:
        return index
    signed = as_int32(index)
    layout = signed._layout
    return DispatchTensor(
        index.device, signed._storage, Layout.of(layout.shape, dtypes.uint32, layout.strides, layout.offset)
    )
