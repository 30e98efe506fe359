"""Ops that reduce over axes."""

from __future__ import annotations

import builtins
import math
from typing import Any

from ext import dtypes
from ext.autodiff.rules import backward
from ext.dispatch.declare import extension, implements
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import BoolTensor, DenseTensor, DispatchTensor, FloatTensor, IntTensor, Like
from ext.dtypes import DType
from ext.errors import DTypeError, ShapeError
from ext.ops import checks
from ext.ops.arithmetic import conj, isnan, where
from ext.ops.conversion import astype
from ext.ops.creation import arange, empty, full
from ext.ops.manipulation import broadcast_to, flip, permute_dims, reshape
from ext.ops.primitives import Primitives
from ext.ops.reduce_paths import folded
from ext.ops.scans import accumulated, cumulative_prod

Axes = int | tuple[int, ...] | None


def _kept(subject: str, shape: tuple[int, ...], axis: Axes) -> tuple[int, ...]:
    axes = checks.axes_of(subject, axis, len(shape))
    return tuple(1 if each in axes else extent for each, extent in enumerate(shape))


def _reduce(
    subject: str, x: DispatchTensor, op: str, axis: Axes, keepdims: bool, dtype: DType, of_none: Any = None
) -> DispatchTensor:
    """Reduce through the primitive. `of_none` is the result of reducing no elements, if there is one."""
    shape = x.shape
    axes = sorted(checks.axes_of(subject, axis, len(shape)))
    others = [each for each in range(len(shape)) if each not in axes]
    result = (
        tuple(1 if each in axes else n for each, n in enumerate(shape)) if keepdims else tuple(shape[k] for k in others)
    )
    count = math.prod(shape[each] for each in axes)
    if op in ("min", "max") and x.dtype.is_complex:
        raise DTypeError(f"{subject}: complex numbers have no order; take ext.abs or ext.real first")
    if not count and of_none is None:
        raise ShapeError(f"{subject}: there is nothing to reduce on axes {tuple(axes)} of shape {shape}")
    if not x.size:
        return (
            empty(result, dtype=dtype, device=x.device)
            if count
            else full(result, of_none, dtype=dtype, device=x.device)
        )
    if axes and axes[-1] - axes[0] >= len(axes):
        x, outer = permute_dims(x, others + axes), x.size // count
    else:
        outer = math.prod(shape[: axes[0]]) if axes else x.size
    return reshape(Primitives.reduce(reshape(x, (outer, count, x.size // count // outer)), op, dtype), result)


def _first(subject: str, op: str, x: DispatchTensor, axis: int | None, keepdims: bool) -> DispatchTensor:
    """The position of the first extreme element, where a NaN is the most extreme of all."""
    flat = reshape(x, -1) if axis is None else x
    at = checks.axis_of(subject, axis or 0, flat.ndim)
    extent, integer = flat.shape[at], checks.default_integer(x.device)
    hits = flat == _reduce(subject, flat, op, at, True, x.dtype)
    positions = arange(extent, dtype=dtypes.int32 if extent < 1 << 31 else integer, device=x.device)
    positions = reshape(positions, (extent, *(1,) * (flat.ndim - at - 1)))
    found = _reduce(
        subject,
        where(hits | isnan(flat) if x.kind == "float" else hits, positions, extent),
        "min",
        at,
        False,
        integer,
    )
    return reshape(found, _kept(subject, x.shape, axis)) if keepdims else found


@extension(autodiff=True, name="ext")
class _Reductions:
    @staticmethod
    def sum(x: DenseTensor, /, axis: Axes = None, dtype: DType | None = None, *, keepdims: bool = False) -> DenseTensor:
        """The sum over some axes, or all. Integers are summed in 64 bits, and floats in at least 32.

        >>> ext.sum(ext.asarray([[1, 2], [3, 4]]), axis=0).tolist()
        [4, 6]
        """
        x, total = accumulated(x, dtype)
        return _reduce("sum", x, "add", axis, keepdims, total, 0)

    @staticmethod
    def prod(
        x: DenseTensor, /, axis: Axes = None, dtype: DType | None = None, *, keepdims: bool = False
    ) -> DenseTensor:
        """The product over some axes, or all, in the dtype that `sum` would use.

        >>> ext.prod(ext.asarray([[1, 2], [3, 4]]), axis=0).tolist()
        [3, 8]
        """
        x, total = accumulated(x, dtype)
        return _reduce("prod", x, "mul", axis, keepdims, total, 1)

    @staticmethod
    def mean(x: DenseTensor, /, axis: Axes = None, *, keepdims: bool = False) -> FloatTensor:
        """The mean over some axes, or all. Integers and bools give float32.

        >>> ext.mean(ext.asarray([[1, 2], [3, 5]]), axis=1).tolist()
        [1.5, 4.0]
        """
        dtype = x.dtype if x.kind == "float" else dtypes.float32
        count = math.prod(x.shape[each] for each in checks.axes_of("mean", axis, x.ndim))
        return astype(
            _reduce("mean", x, "add", axis, keepdims, dtypes.widened(dtype), 0) / float(count),
            dtype,
            copy=False,
        )

    @staticmethod
    def max(x: DenseTensor, /, axis: Axes = None, *, keepdims: bool = False) -> DenseTensor:
        """The maximum over some axes, or all. NaN propagates. Ties share the gradient.

        >>> ext.max(ext.asarray([[3, 9, 4], [8, 2, 8]]), axis=1).tolist()
        [9, 8]
        """
        return _reduce("max", x, "max", axis, keepdims, x.dtype)

    @staticmethod
    def min(x: DenseTensor, /, axis: Axes = None, *, keepdims: bool = False) -> DenseTensor:
        """The minimum over some axes, or all. NaN propagates. Ties share the gradient.

        >>> ext.min(ext.asarray([[3, 9, 4], [8, 2, 8]]), axis=1).tolist()
        [3, 2]
        """
        return _reduce("min", x, "min", axis, keepdims, x.dtype)

    @staticmethod
    def argmax(x: DenseTensor, /, axis: int | None = None, *, keepdims: bool = False) -> IntTensor:
        """The position of the first maximum, or of the first NaN. With no axis, it is in the flattened tensor.

        >>> ext.argmax(ext.asarray([[3, 9, 4], [8, 2, 8]]), axis=1).tolist()
        [1, 0]
        """
        return _first("argmax", "max", x, axis, keepdims)

    @staticmethod
    def argmin(x: DenseTensor, /, axis: int | None = None, *, keepdims: bool = False) -> IntTensor:
        """The position of the first minimum, or of the first NaN. With no axis, it is in the flattened tensor.

        >>> ext.argmin(ext.asarray([[3, 9, 4], [8, 2, 8]]), axis=1).tolist()
        [0, 1]
        """
        return _first("argmin", "min", x, axis, keepdims)

    @staticmethod
    def any(x: DenseTensor, /, axis: Axes = None, *, keepdims: bool = False) -> BoolTensor:
        """Whether some element is not zero.

        >>> ext.any(ext.asarray([[1, 0], [1, 1]]), axis=1).tolist()
        [True, True]
        """
        return _reduce("any", astype(x, dtypes.bool, copy=False), "max", axis, keepdims, dtypes.bool, False)

    @staticmethod
    def all(x: DenseTensor, /, axis: Axes = None, *, keepdims: bool = False) -> BoolTensor:
        """Whether no element is zero.

        >>> ext.all(ext.asarray([[1, 0], [1, 1]]), axis=1).tolist()
        [False, True]
        """
        return _reduce("all", astype(x, dtypes.bool, copy=False), "min", axis, keepdims, dtypes.bool, True)


sum = _Reductions.sum
prod = _Reductions.prod
mean = _Reductions.mean
max = _Reductions.max
min = _Reductions.min
argmax = _Reductions.argmax
argmin = _Reductions.argmin
any = _Reductions.any
all = _Reductions.all


@implements(sum, KERNELS)
def _sum(x: DispatchTensor, axis: Axes, dtype: DType | None, keepdims: bool) -> Any:
    x, total = accumulated(x, dtype)
    return folded("sum", x, "any" if total is dtypes.bool else "add", axis, keepdims, total)


@implements(prod, KERNELS)
def _prod(x: DispatchTensor, axis: Axes, dtype: DType | None, keepdims: bool) -> Any:
    x, total = accumulated(x, dtype)
    return folded("prod", x, "mul", axis, keepdims, total)


@implements(mean, KERNELS)
def _mean(x: DispatchTensor, axis: Axes, keepdims: bool) -> Any:
    count = math.prod(x.shape[each] for each in checks.axes_of("mean", axis, x.ndim))
    return folded("mean", x, "mean", axis, keepdims, x.dtype if x.kind == "float" else dtypes.float32, float(count))


def _extreme(name: str, x: DispatchTensor, axis: Axes, keepdims: bool) -> Any:
    return NotImplemented if x.dtype.is_complex else folded(name, x, name, axis, keepdims, x.dtype)


def _position(name: str, x: DispatchTensor, axis: int | None, keepdims: bool) -> Any:
    if x.dtype.is_complex:
        return NotImplemented
    flat, integer = reshape(x, -1) if axis is None else x, checks.default_integer(x.device)
    found = folded(name, flat, name, checks.axis_of(name, axis or 0, flat.ndim), False, integer)
    return reshape(found, _kept(name, x.shape, axis)) if keepdims and found is not NotImplemented else found


implements(max, KERNELS)(lambda x, axis, keepdims: _extreme("max", x, axis, keepdims))
implements(min, KERNELS)(lambda x, axis, keepdims: _extreme("min", x, axis, keepdims))
implements(argmax, KERNELS)(lambda x, axis, keepdims: _position("argmax", x, axis, keepdims))
implements(argmin, KERNELS)(lambda x, axis, keepdims: _position("argmin", x, axis, keepdims))
implements(any, KERNELS)(lambda x, axis, keepdims: folded("any", x, "any", axis, keepdims, dtypes.bool))
implements(all, KERNELS)(lambda x, axis, keepdims: folded("all", x, "all", axis, keepdims, dtypes.bool))


def sum_to(x: DispatchTensor, shape: tuple[int, ...]) -> DispatchTensor:
    """Undo a broadcast from `shape` by summing."""
    extra = x.ndim - len(shape)
    axes = (
        *range(extra),
        *(extra + axis for axis, extent in enumerate(shape) if extent != x.shape[extra + axis]),
    )
    return reshape(sum(x, axis=axes), shape)


@backward(sum)
def _sum_backward(grad: DispatchTensor, x: Like, axis: Axes) -> dict[str, Any]:
    return {"x": broadcast_to(reshape(grad, _kept("sum", x.shape, axis)), x.shape)}


@backward(mean)
def _mean_backward(grad: DispatchTensor, x: Like, axis: Axes) -> dict[str, Any]:
    return _sum_backward(grad * (grad.size / builtins.max(x.size, 1)), x, axis)


@backward(max)
@backward(min)
def _extreme_backward(grad: DispatchTensor, out: DispatchTensor, x: DispatchTensor, axis: Axes) -> dict[str, Any]:
    kept = _kept("max", x.shape, axis)
    hits = (x == reshape(out, kept)) | isnan(x)
    return {"x": where(hits, reshape(grad, kept) / sum(hits, axis=axis, dtype=dtypes.int32, keepdims=True), 0)}


@backward(prod)
def _prod_backward(grad: DispatchTensor, x: DispatchTensor, axis: Axes) -> dict[str, Any]:
    """The product of all the other elements, from prefix and suffix products. Dividing would fail at a zero."""
    axes = checks.axes_of("prod", axis, x.ndim)
    order = [*(each for each in range(x.ndim) if each not in axes), *axes]
    moved = permute_dims(astype(x, grad.dtype, copy=False), order)
    rows = reshape(moved, (grad.size, math.prod(x.shape[each] for each in axes)))
    before, after = (cumulative_prod(each, axis=1, include_initial=True)[:, :-1] for each in (rows, flip(rows, axis=1)))
    others = before * flip(after, axis=1)
    share = reshape(grad, (grad.size, 1)) * (conj(others) if others.dtype.is_complex else others)
    return {"x": permute_dims(reshape(share, moved.shape), [order.index(each) for each in range(x.ndim)])}
