"""Views, copies and joins. Nothing in a stage is written twice, so a copy is the tensor itself."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from ext import nn, ops
from ext.aten.lowerings.pointwise import converted, fits
from ext.aten.lowerings.table import CallInfo, OpLowering, lowers
from ext.aten.values import laid_out
from ext.autodiff.transforms import vjp
from ext.dispatch import memory
from ext.dispatch.tensor import DispatchTensor as Tensor

moves = functools.partial(lowers, kinds="any")


def along(x: Tensor, axis: int, item: Any) -> tuple[Any, ...]:
    """The key that applies an item to one axis."""
    return (*[slice(None)] * (axis % x.ndim), item)


@moves("alias detach clone prims::clone prims::view_of")
def _same(call: CallInfo, x: Tensor, *_: Any) -> Tensor:
    return x


def _nothing(call: CallInfo) -> list[Tensor | None]:
    return [ops.empty(each.shape, each.dtype, device=call.device) if each else None for each in call.results]


def _strided(call: CallInfo, base: Tensor) -> Tensor:
    view = call.result(0)
    return memory.view(laid_out(base, view.root.strides), view.shape, view.strides, view.offset)


SAME, NOTHING, STRIDED = OpLowering(_same), OpLowering(_nothing), OpLowering(_strided)


@moves("view _unsafe_view _reshape_alias view_copy unsqueeze squeeze squeeze.dim squeeze.dims")
@moves("prims::reshape prims::collapse prims::collapse_view prims::split_dim prims::squeeze")
def _reshape(call: CallInfo, x: Tensor, *_: Any) -> Tensor:
    return ops.reshape(x, call.shape)


@moves("permute prims::transpose")
def _permute(call: CallInfo, x: Tensor, axes: Sequence[int]) -> Tensor:
    return ops.permute_dims(x, axes)


@moves("t transpose.int")
def _transpose(call: CallInfo, x: Tensor, a: int = 0, b: int = -1) -> Tensor:
    order = list(range(x.ndim))
    if order:
        order[a], order[b] = order[b], order[a]
    return ops.permute_dims(x, order)


@moves("expand")
def _expand(call: CallInfo, x: Tensor, *_: Any) -> Tensor:
    return ops.broadcast_to(x, call.shape)


@moves("prims::broadcast_in_dim")
def _broadcast(call: CallInfo, x: Tensor, shape: Sequence[int], axes: Sequence[int]) -> Tensor:
    extents = dict(zip(axes, x.shape))
    return ops.broadcast_to(ops.reshape(x, [extents.get(axis, 1) for axis in range(len(shape))]), shape)


@moves("slice.Tensor slice_copy.Tensor")
def _slice(call: CallInfo, x: Tensor, axis: int, start: int | None, stop: int | None, step: int) -> Tensor:
    return x[along(x, axis, slice(start, stop, step))]


@moves("select.int select_copy.int")
def _select(call: CallInfo, x: Tensor, axis: int, index: int) -> Tensor:
    return x[along(x, axis, index)]


@moves("split.Tensor split_with_sizes unsafe_split.Tensor unsafe_split_with_sizes split_with_sizes_copy")
def _split(call: CallInfo, x: Tensor, _: Any, axis: int) -> list[Tensor]:
    ends = itertools.accumulate((each.shape[axis] for each in call.results if each), initial=0)
    return [x[along(x, axis, slice(*pair))] for pair in itertools.pairwise(ends)]


@moves("unbind.int")
def _unbind(call: CallInfo, x: Tensor, axis: int) -> Sequence[Tensor]:
    return ops.unstack(x, axis)


@moves("diagonal")
def _diagonal(call: CallInfo, x: Tensor, offset: int, a: int, b: int) -> Tensor:
    *rest, row, column = (moved := ops.moveaxis(x, (a, b), (-2, -1))).strides
    return memory.view(moved, call.shape, (*rest, row + column), offset * column if offset > 0 else -offset * row)


@moves("unfold", when=lambda call, x, *_: x.ndim)
def _unfold(call: CallInfo, x: Tensor, axis: int, size: int, step: int) -> Tensor:
    strides = [*x.strides, x.strides[axis]]
    strides[axis % x.ndim] *= step
    return memory.view(x, call.shape, tuple(strides))


@moves("flip prims::rev")
def _flip(call: CallInfo, x: Tensor, axes: Sequence[int]) -> Tensor:
    return ops.flip(x, tuple(axes)) if x.ndim else x


@moves("repeat")
def _repeat(call: CallInfo, x: Tensor, counts: Sequence[int]) -> Tensor:
    return ops.tile(x, tuple(counts))


@moves("cat prims::cat")
def _concat(call: CallInfo, parts: Sequence[Tensor], axis: int) -> Tensor:
    filled = [converted(part, call.dtype) for part in parts if part.size]
    return ops.concat(filled, axis) if len(filled) > 1 else filled[0]


@lowers("copy", kinds="number")
def _copy(call: CallInfo, _: Tensor, source: Tensor, *rest: Any) -> Tensor:
    extra = max(source.ndim - len(call.shape), 0)
    return ops.broadcast_to(converted(source[(0,) * extra], call.dtype), call.shape)


def _pairs(x: Tensor, widths: Sequence[int]) -> list[tuple[int, int]]:
    """ATen's widths start at the last axis, and a negative one cuts."""
    return [(0, 0)] * (x.ndim - len(widths) // 2) + list(zip(widths[::2], widths[1::2]))[::-1]


def _pads(call: CallInfo, x: Any, widths: Sequence[int], value: Any) -> bool:
    cuts = zip(x.shape[::-1], widths[::2], widths[1::2])
    return fits(value, x.dtype) and all(n + min(before, 0) + min(after, 0) >= 0 for n, before, after in cuts)


@lowers("constant_pad_nd", kinds="number", when=_pads)
def _pad(call: CallInfo, x: Tensor, widths: Sequence[int], value: Any) -> Tensor:
    pairs = _pairs(x, widths)
    x = x[tuple(slice(max(-before, 0), n + min(after, 0)) for n, (before, after) in zip(x.shape, pairs))]
    added = [(max(before, 0), max(after, 0)) for before, after in pairs]
    return nn.pad(x, added, constant_values=value) if any(map(any, added)) else x


@lowers(
    "replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward",
    kinds="float",
    when=lambda call, grad, x, widths: min(widths) >= 0,
)
def _edge_backward(call: CallInfo, grad: Tensor, x: Tensor, widths: Sequence[int]) -> Any:
    return vjp(lambda each: nn.pad(each, _pairs(x, widths), "edge"), x)[1](grad)


def _with(x: Tensor, key: Any, source: Tensor) -> Tensor:
    out = x.copy()
    out[key] = converted(source, x.dtype)
    return out


@moves("slice_scatter")
def _slice_scatter(call: CallInfo, x: Tensor, source: Tensor, axis: int, start: Any, stop: Any, step: int) -> Tensor:
    whole = source.shape == x.shape
    return converted(source, x.dtype) if whole else _with(x, along(x, axis, slice(start, stop, step)), source)


@moves("select_scatter")
def _select_scatter(call: CallInfo, x: Tensor, source: Tensor, axis: int, index: int) -> Tensor:
    return _with(x, along(x, axis, index), source)


@moves("diagonal_scatter")
def _diagonal_scatter(call: CallInfo, x: Tensor, source: Tensor, offset: int, a: int, b: int) -> Tensor:
    if not source.size:
        return x
    *rest, row, column = (moved := ops.moveaxis(out := x.copy(), (a, b), (-2, -1))).strides
    start = offset * column if offset > 0 else -offset * row
    memory.view(moved, source.shape, (*rest, row + column), start)[...] = converted(source, x.dtype)
    return out
