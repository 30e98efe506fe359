"""Gathers and scatters. An index outside its axis raises `OutOfBounds`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ext import dtypes, nn, ops
from ext import lang as kl
from ext.aten.lowerings.pointwise import converted, fits
from ext.aten.lowerings.reductions import with_an_axis
from ext.aten.lowerings.table import CallInfo, lowers
from ext.backend.layout import row_major
from ext.dispatch.tensor import DispatchTensor as Tensor
from ext.ops import bounds, indexing


def _checked(index: Tensor, extent: int) -> Tensor:
    """For the ops that take no negative index."""
    return bounds.in_range(index, extent, "indexing", False)


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (dtypes.bool, dtypes.uint8)


def _key(indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if each is None else each for each in indices)


@lowers("index.Tensor _unsafe_index.Tensor", kinds="any", when=lambda call, x, key: not any(map(_is_mask, key)))
def _index(call: CallInfo, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return x[_key(indices)]


@lowers("index_select", kinds="any")
def _index_select(call: CallInfo, x: Tensor, axis: int, index: Tensor) -> Tensor:
    x = with_an_axis(x)
    return ops.reshape(ops.take(x, _checked(index, x.shape[axis]), axis), call.shape)


@lowers("gather", kinds="any")
def _gather(call: CallInfo, x: Tensor, axis: int, index: Tensor, _: bool) -> Tensor:
    x, index = with_an_axis(x), with_an_axis(index)
    x = x[tuple(slice(None if at == axis % x.ndim else n) for at, n in enumerate(index.shape))]
    return ops.reshape(ops.take_along_axis(x, _checked(index, x.shape[axis]), axis), call.shape)


@lowers("embedding", when=lambda call, table, *_: table.dtype.is_float and table.size)
def _embedding(call: CallInfo, table: Tensor, ids: Tensor, *_: Any) -> Tensor:
    return nn.embedding(ids, table)


@kl.elementwise
def _unless(grad: Any, ids: Any, ignored: int) -> Any:
    return kl.where(ids == ignored, 0, grad)


@lowers("embedding_dense_backward", kinds="float", when=lambda call, *args: not args[-1])
def _embedding_backward(call: CallInfo, grad: Tensor, ids: Tensor, count: int, padding: int, _: bool) -> Tensor:
    grad = grad if padding < 0 else _unless(grad, ids[..., None], padding)
    return ops.index_add(ops.broadcast_to(ops.zeros((), call.dtype, device=call.device), call.shape), ids, grad)


def _puts(call: CallInfo, x: Any, indices: Sequence[Any], values: Any, adds: bool) -> bool:
    """A mask's count would have to be read back, unless it is the only index and one value goes everywhere."""
    given = [each for each in indices if each is not None]
    if any(map(_is_mask, given)):
        return len(given) == 1 and given[0].dtype is dtypes.bool and given[0].ndim > 0 and values.size == 1 and not adds
    return bool(given) and not (adds and x.dtype is dtypes.bool)


@lowers("index_put _unsafe_index_put", kinds="number", when=_puts)
def _index_put(call: CallInfo, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, adds: bool) -> Tensor:
    out, values = x.copy(), converted(ops.reshape(values, ()) if values.size == 1 else values, x.dtype)
    if not adds:
        out[_key(indices)] = values
        return out
    found = indexing.select(out, _key(indices))
    assert found.index is not None
    extra = values.ndim - (len(found.merged) - 1 + found.index.ndim)
    total = ops.index_add(ops.reshape(found.view, found.merged), found.index, values[(0,) * extra], found.axis)
    found.view[...] = ops.reshape(total, found.view.shape)
    return out


@lowers("index_add", kinds="number", when=lambda call, x, *args: x.ndim and x.dtype is not dtypes.bool)
def _index_add(call: CallInfo, x: Tensor, axis: int, index: Tensor, values: Tensor, alpha: Any) -> Tensor:
    values = values if alpha == 1 else values * ops.full((), alpha, x.dtype, device=x.device)
    return ops.index_add(x, _checked(with_an_axis(index), x.shape[axis]), values, axis)


@lowers("take", kinds="any")
def _take(call: CallInfo, x: Tensor, index: Tensor) -> Tensor:
    return ops.reshape(x, -1)[index]


@lowers("put", kinds="number", when=lambda call, x, index, values, adds: index.size and x.dtype is not dtypes.bool)
def _put(call: CallInfo, x: Tensor, index: Tensor, values: Tensor, adds: bool) -> Tensor:
    flat, index, values = (ops.reshape(each, -1) for each in (x, index, values))
    return ops.reshape(_index_put(call, flat, [index], values, adds), x.shape)


def _ranks(mask: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """A broadcast mask as a vector, and for each true element the number of those before it."""
    flat = ops.reshape(ops.broadcast_to(mask, shape), -1)
    return flat, ops.cumulative_sum(flat) - 1


@lowers("masked_scatter", kinds="number", when=lambda call, x, mask, source: source.size)
def _masked_scatter(call: CallInfo, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    flat, ranks = _ranks(mask, call.shape)
    return ops.where(mask, ops.reshape(ops.reshape(source, -1)[ops.where(flat, ranks, 0)], call.shape), x)


@lowers("masked_scatter_backward", kinds="number")
def _masked_scatter_backward(call: CallInfo, grad: Tensor, mask: Tensor, _: Any) -> Tensor:
    """What the mask leaves out goes to a spare element."""
    (flat, ranks), size = _ranks(mask, grad.shape), call.result(0).size
    out = ops.zeros(size + 1, grad.dtype, device=grad.device)
    out[ops.where(flat, ranks, size)] = ops.reshape(grad, -1)
    return ops.reshape(out[:size], call.shape)


def places(shape: tuple[int, ...], axis: int, index: Tensor) -> Tensor:
    """The row-major positions that a scatter along an axis writes to."""
    axis, strides = axis % len(shape), row_major(shape)
    found = _checked(index, shape[axis]) * strides[axis]
    for at, n in enumerate(index.shape):
        if at != axis and n > 1:
            steps = ops.arange(0, n * strides[at], strides[at], found.dtype, device=index.device)
            found = found + ops.reshape(steps, (n, *[1] * (index.ndim - 1 - at)))
    return found


def _scattered(x: Tensor, axis: int, index: Tensor, source: Any, adds: bool) -> Tensor:
    if not index.size:
        return x
    shape, index = x.shape, with_an_axis(index)
    if isinstance(source, Tensor):
        source = with_an_axis(source)[tuple(map(slice, index.shape))]
    where, flat = places(shape or (1,), axis, index), ops.reshape(x, -1, copy=None if adds else True)
    if adds:
        return ops.reshape(ops.index_add(flat, where, source), shape)
    flat[where] = source
    return ops.reshape(flat, shape)


@lowers("scatter.src scatter.value", kinds="number", when=lambda call, x, axis, index, value: fits(value, x.dtype))
def _scatter(call: CallInfo, x: Tensor, axis: int, index: Tensor, source: Any) -> Tensor:
    return _scattered(x, axis, index, source, False)


@lowers("scatter_add", kinds="number", when=lambda call, *_: call.dtype is not dtypes.bool)
def _scatter_add(call: CallInfo, x: Tensor, axis: int, index: Tensor, source: Tensor) -> Tensor:
    return _scattered(x, axis, index, source, True)


def _reduces(call: CallInfo, x: Any, axis: int, index: Any, source: Any, how: str, with_own: bool) -> bool:
    return x.dtype is not dtypes.bool and (how == "sum" or (how != "prod" and x.dtype.is_float))


def _greatest(x: Tensor, axis: int, index: Tensor, source: Tensor) -> Tensor:
    """The last write to a place wins, so the values go in ascending order."""
    source = with_an_axis(source)[tuple(map(slice, index.shape))]
    order = ops.argsort(source, axis)
    index, source = (ops.take_along_axis(each, order, axis) for each in (with_an_axis(index), source))
    return _scattered(x, axis, index, source, False)


@lowers("scatter_reduce.two", when=_reduces)
def _scatter_reduce(call: CallInfo, x: Tensor, axis: int, index: Tensor, source: Tensor, how: str, own: bool) -> Tensor:
    """Without `own`, an element that anything is scattered to takes no part."""
    if not index.size:
        return x
    if how in ("amax", "amin"):
        found = _greatest(x, axis, index, source) if how == "amax" else -_greatest(-x, axis, index, -source)
        return (ops.maximum if how == "amax" else ops.minimum)(x, found) if own else found
    total = _scattered(x if own else _scattered(x, axis, index, 0, False), axis, index, source, True)
    if how == "sum":
        return total
    ones = ops.ones(index.shape, dtypes.int32, device=x.device)
    counts = _scattered(ops.full(x.shape, int(own), dtypes.int32, device=x.device), axis, index, ones, True)
    return total / ops.maximum(counts, 1)
