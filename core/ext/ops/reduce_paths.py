"""Chooses between the one-pass kernels of `ext.kernels` and a backend's own primitives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ext.dispatch.declare import implements, op_of
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import DType
from ext.kernels.reduce import fold
from ext.kernels.sizing import viewed
from ext.ops import checks
from ext.ops.conversion import copy
from ext.ops.primitives import Primitives


def is_native(primitive: Callable[..., Any], x: DispatchTensor) -> bool:
    """Whether a backend implements a primitive itself. If so, the ops that are built on it use that."""
    return (x.device.backend, False) in op_of(primitive).implementations


def folded(
    subject: str, x: DispatchTensor, name: str, axis: Any, keepdims: bool, dtype: DType, divisor: float = 1.0
) -> Any:
    """A reduction by one of `ext.kernels.reducers`; `NotImplemented` for an empty tensor, or to use the primitive."""
    if not x.size or is_native(Primitives.reduce, x):
        return NotImplemented
    axes = checks.axes_of(subject, axis, x.ndim)
    (found,) = fold(x, name, axes, [dtype], divisor)
    return kept(found, x.shape, axes) if keepdims else found


def alike(x: DispatchTensor, other: DispatchTensor) -> tuple[DispatchTensor, DispatchTensor]:
    """Two tensors of one shape, given the same strides, as a joint reduction needs."""
    if x.strides == other.strides:
        return x, other
    a, b = (viewed(each, each.shape) if each._layout.contiguous else copy(each) for each in (x, other))
    return a, b


def kept(result: DispatchTensor, shape: tuple[int, ...], axes: Sequence[int]) -> DispatchTensor:
    """A reduction's result, with its reduced axes restored with length 1."""
    return viewed(result, tuple(1 if k in axes else n for k, n in enumerate(shape)))


@implements(Primitives.reduce, KERNELS)
def _reduce(x: DispatchTensor, op: str, dtype: DType) -> DispatchTensor:
    return fold(x, op, (1,), [dtype])[0]
