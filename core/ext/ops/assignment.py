"""`x[key] = value`. Where indices repeat, the last value for each place wins, as in NumPy."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ext import dtypes
from ext import lang as kl
from ext.autodiff import writes
from ext.dispatch import levels, memory, trees
from ext.dispatch.declare import extension, implements
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import BoolTensor, DenseTensor, DispatchTensor, IntTensor, Mut
from ext.errors import DTypeError, KindMismatch, ShapeError
from ext.kernels.scatter import put_last_rows, scatter_in_order
from ext.lang.frontend.functions import Builtin
from ext.lang.parameters import ANY_INPUT
from ext.lang.pointwise import Pointwise, broadcast_shapes
from ext.lang.shortcuts import shortcut
from ext.ops import gathering
from ext.ops.arithmetic import where
from ext.ops.bounds import checking, in_range, raise_if_outside
from ext.ops.conversion import asarray, astype, copy
from ext.ops.creation import empty, fitted, full
from ext.ops.indexing import Selection, select
from ext.ops.manipulation import broadcast_to, reshape
from ext.ops.primitives import assign
from ext.ops.sorting import argsort, searchsorted

_SUBJECT = "x[...] = value"
_PLACES_PER_INDEX = 256  # with more, sorting the indices is faster than a table of every position


@extension(name="ext")
class _Repeats:
    @staticmethod
    def last_equal(index: IntTensor, extent: int) -> IntTensor:
        """For each entry of a vector of indices below `extent`, the position of the last equal entry."""
        order = argsort(index)
        ends = searchsorted(gathering.take_checked(index, order, 0), index, side="right")
        return astype(gathering.take_checked(order, ends - 1, 0), dtypes.int32)


last_equal = _Repeats.last_equal


@kl.kernel
def _raise_to_last(index: kl.In, table: kl.InOut) -> None:
    position = kl.global_id()
    kl.atomic_max(table, index[position], kl.cast(position, table.dtype))


@implements(_Repeats.last_equal, KERNELS)
def _last_by_table(index: DispatchTensor, extent: int) -> Any:
    if extent > _PLACES_PER_INDEX * index.size:
        return NotImplemented
    table = empty(extent, dtype=dtypes.int32, device=index.device)
    # Only the entries that an index names are cleared, since the others are never read.
    gathering.put(reshape(table, (1, -1, 1)), 0, gathering.across(index, 1, 1))
    _raise_to_last.launch(index, table, threads=index.size)
    return gathering.take_checked(table, index, 0)


@extension(name="ext")
class _Writing:
    @staticmethod
    def fill_where(target: Mut[DenseTensor], mask: BoolTensor, value: complex) -> None:
        """Write a number that the dtype holds wherever a mask of the same shape is true."""
        assign(target, where(mask, full((), value, dtype=target.dtype, device=target.device), target))

    @staticmethod
    def put_rows(target: Mut[DenseTensor], index: IntTensor, values: DenseTensor) -> None:
        """`target[index] = values`, for matrices and a vector of indices. A bad index must not change anything."""
        raise_if_outside(index := in_range(index, len(target), "indexing", True), target)
        last = gathering.across(_Repeats.last_equal(index, len(target)), 1, target.shape[1])
        gathering.put(target[None], values[None], gathering.across(index, 1, target.shape[1]), last)


_filling = Pointwise("fill_where", Builtin(lambda mask, value, old: kl.where(mask, value, old)), [ANY_INPUT] * 3)


@implements(_Writing.fill_where, KERNELS)
def _fill_where(target: DispatchTensor, mask: DispatchTensor, value: Any) -> None:
    _filling.into(target, mask, value if target.kind == "float" else target.dtype.dtype.type(value), target)


@implements(_Writing.put_rows, KERNELS)
def _put_rows(target: DispatchTensor, index: DispatchTensor, values: DispatchTensor) -> Any:
    """A GPU clears a table of every row, so that must be no larger than the values."""
    if target.device.properties.kind == "cpu":
        raise_if_outside(index := in_range(index, len(target), "indexing", True), target)
        return scatter_in_order(target[None], gathering.across(index, 1, target.shape[1]), values[None], False)
    if 4 * len(target) > 2 * values.size * values.dtype.itemsize or max(index.size, len(target) + 1) >> 31:
        return NotImplemented
    with checking("indexing", index, len(target), True) as check:
        return put_last_rows(target, index, values, *check)


def _written_at_once(x: DispatchTensor, key: DispatchTensor, value: Any) -> bool:
    """Fast paths for the usual untracked writes: a number at a mask, or rows at indices."""
    if x.tracked or key.device is not x.device or not x.size or x._layout.overlaps_itself or memory.may_overlap(key, x):
        return False
    if key.kind == "bool" and key.shape == x.shape and value.__class__ in (bool, int, float):
        _Writing.fill_where(x, key, fitted(_SUBJECT, value, x.dtype))
        return True
    if not (key.kind == "int" and key.ndim == 1 and key.size and x.ndim == 2 and value.__class__ is DispatchTensor):
        return False
    fitting = (value.shape, value.dtype, value.device) == ((key.size, x.shape[1]), x.dtype, x.device)
    if not fitting or value.tracked or memory.may_overlap(value, x):
        return False
    _Writing.put_rows(x, key, value)
    return True


@shortcut
def setitem(x: DispatchTensor, key: Any, value: Any) -> None:
    """Write a number or a tensor, broadcast and converted to the dtype of `x`."""
    if isinstance(value, list | tuple | range):
        value = asarray(value, dtype=x.dtype, device=x.device)
    if isinstance(value, np.ndarray):
        raise KindMismatch(f"{_SUBJECT} needs a tensor or a number, got {type(value).__name__}; use ext.asarray")
    if levels.active and (level := levels.innermost(trees.leaves((x, key, value), DispatchTensor))):
        x = level.enter(x, True)
        key, value = trees.map_leaves(level.enter, (key, value), DispatchTensor)
    if key.__class__ is DispatchTensor and x.__class__ is DispatchTensor and _written_at_once(x, key, value):
        return
    if (blend := _blended(x, key, value)) is not None:
        key, value = blend
    found = select(x, key)
    view, index, axis = found.view, found.index, found.axis
    shape = view.shape if index is None else (*found.merged[:axis], *index.shape, *found.merged[axis + 1 :])
    if not isinstance(value, DispatchTensor):
        value = fitted(_SUBJECT, value, x.dtype)
    else:
        value = _fitting(value, x, shape)
        if memory.may_overlap(value, x):
            same = value._layout is view._layout and value._storage is x._storage and value._family is view._family
            if same and index is None:
                return  # the second half of `x[key] += y`
            value = copy(value)
    if x.tracked or getattr(value, "tracked", False):
        writes.prepare(_SUBJECT, view, value)
    if isinstance(value, DispatchTensor) and (value.tracked or index is not None):
        value = astype(value, x.dtype, copy=False)
        value = value if value.shape == shape else broadcast_to(value, shape)
    if index is None:
        writes.write(view, value)
    elif math.prod(shape):
        _scatter(found, index, value)


def _blended(x: DispatchTensor, key: Any, value: Any) -> tuple[Any, DispatchTensor] | None:
    """A write through one mask, as a basic key and a `where`, so that the mask's count is not read back.

    None unless the value is the same wherever the mask is true.
    """
    items = list(key) if isinstance(key, tuple) else [key]
    others = [n for n, item in enumerate(items) if not (item is ... or type(item) in (slice, int))]
    mask = items[others[0]] if len(others) == 1 else None
    if not (isinstance(mask, DispatchTensor) and mask.kind == "bool" and mask.ndim and mask.device is x.device):
        return None
    before, after = items[: others[0]], items[others[0] + 1 :]
    basic = (*before, *[slice(None)] * mask.ndim, *after)
    view = select(x, basic).view
    kept_before, kept_after = (sum(isinstance(item, slice) for item in side) for side in (before, after))
    start = view.ndim - kept_after - mask.ndim if ... in before else kept_before
    tail = view.shape[start + mask.ndim :]
    if view.shape[start : start + mask.ndim] != mask.shape:
        return None
    if not isinstance(value, DispatchTensor):
        value = full((), fitted(_SUBJECT, value, x.dtype), dtype=x.dtype, device=x.device)
    # An integer in the key counts as an index array, which may move the mask's axis.
    elif value.ndim > (0 if any(type(item) is int for item in items) else len(tail)):
        return None
    value = astype(_fitting(value, x, tail), x.dtype, copy=False)
    return basic, where(reshape(mask, (*mask.shape, *[1] * len(tail))), value, view)


def _fitting(value: DispatchTensor, x: DispatchTensor, shape: tuple[int, ...]) -> DispatchTensor:
    """The value, checked against the shape that it must fill."""
    if value.dtype.is_complex and not x.dtype.is_complex:
        raise DTypeError(f"{_SUBJECT}: the value is {value.dtype}, and the tensor {x.dtype}")
    if x.kind != "float":
        value = value.detach()
    if value.ndim > len(shape) and set(value.shape[: value.ndim - len(shape)]) == {1}:
        value = reshape(value, value.shape[value.ndim - len(shape) :])
    if broadcast_shapes(_SUBJECT, [value.shape, shape]) != shape:
        raise ShapeError(f"{_SUBJECT}: shape {value.shape} does not fit a target of shape {shape}")
    return value


def _scatter(found: Selection, index: DispatchTensor, value: Any) -> None:
    view, last = found.view, None
    raise_if_outside(index, view._untracked())  # a bad index must not change anything
    outer, extent, inner = folded = gathering.around(found.merged, found.axis)
    if isinstance(value, DispatchTensor):
        value = reshape(value, (outer, index.size, inner))
        if found.may_repeat and index.size > 1 and (value.tracked or value.strides[1]):
            last = gathering.across(_Repeats.last_equal(reshape(index, -1), extent), outer, inner)
    target = reshape(view, folded)
    writes.write(target, value, gathering.across(index, outer, inner), last)
    if target._storage != view._storage:
        writes.write(view, reshape(target, view.shape))
