"""Grouped GEMM for a mixture of experts. Rows are sorted by expert on the device, with no host synchronisation.

`order` lists the rows, stably sorted by expert, and `starts` holds each expert's offset in it. Rows with no expert form
a last group.
"""

from __future__ import annotations

from typing import Any

from ext import dtypes
from ext import lang as kl
from ext.backend.layout import Layout
from ext.compiler.blocks import tile_sizes
from ext.compiler.blocks.tile_sizes import Traits
from ext.dispatch import memory
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import DType
from ext.kernels.matmul import MatmulOptions, accumulate, options_for, read, schedule_of
from ext.kernels.matmul_operands import MatmulOperand
from ext.kernels.tile_sources import scheduled

_ROWS_AT_ONCE, _MOST_SHARES = 2048, 8


@kl.block
def _group(experts: kl.In, share: int, order: kl.Out, starts: kl.Out) -> None:
    """A counting sort. Each block handles one expert within one chunk of the rows."""
    rows, count = experts.shape[0], starts.shape[0] - 2
    for e, part in kl.grid(range(count + 1), range((rows + share - 1) // share)):
        first, below = part * share, kl.cast(0, dtypes.int32)
        for r in kl.tiles(rows, size=_ROWS_AT_ONCE):
            own = kl.minimum(experts[r], kl.cast(count, dtypes.uint32)).astype(dtypes.int32)
            below += kl.cast(((own < e) | ((own == e) & (r.index < first))).astype(dtypes.int32).sum(), dtypes.int32)
        if part == 0:
            starts[e], starts[count + 1] = below, rows
        for r in kl.tiles(first, min(first + share, rows), size=_ROWS_AT_ONCE):
            mine = (kl.minimum(experts[r], kl.cast(count, dtypes.uint32)).astype(dtypes.int32) == e).astype(
                dtypes.int32
            )
            kl.store(order, kl.where(mine == 1, below + mine.cumsum() - 1, -1), r.index)
            below += kl.cast(mine.sum(), dtypes.int32)


def grouped(experts: DispatchTensor, count: int) -> tuple[DispatchTensor, DispatchTensor]:
    """Compute `order` and `starts` from a uint32 vector that is not empty."""
    rows = experts.shape[0]
    order, starts = (memory.allocate(experts.device, Layout.of((n,), dtypes.int32)) for n in (rows, count + 2))
    shares = _MOST_SHARES if experts.device.properties.kind == "gpu" else 1
    _group.launch(experts, -(-rows // (shares * _ROWS_AT_ONCE)) * _ROWS_AT_ONCE, order, starts)
    return order, starts


@kl.block
def _by_rows(
    x: kl.In, w: kl.In, order: kl.In, starts: kl.In, out: kl.Out, height: kl.Const[int], form: kl.Const[MatmulOptions]
) -> None:
    """Expert e's first tile is number `starts[e] // height + e`, which leaves room for short last tiles."""
    count = starts.shape[0] - 2
    for tile, n in kl.grid(range(x.shape[0] // height + count + 1), kl.tiles(out.shape[1])):
        each = kl.arange(count + 1)
        e = (starts[each] // height + each <= tile).astype(dtypes.int32).sum() - 1
        first = starts[e] + (tile - e - starts[e] // height) * height

        def multiply(rows: Any, axis: Any) -> None:
            def left(k: Any) -> Any:
                tile = kl.load(x, (kl.where(e < count, rows, -1), k))
                return tile if form.casts[0] is None else tile.astype(form.casts[0])

            acc = accumulate(left, lambda k: read(w, (e,), n, k, form, 1), axis, n, 0, x.shape[1], form)
            kl.store(out, (rows, n), acc)

        if kl.properties().kind == "cpu":  # its loops stop at the end of a short tile
            for m in kl.tiles(first, min(first + height, starts[e + 1]), size=height):
                multiply(order[m], m)
        elif first < starts[e + 1]:
            places = first + kl.arange(height)
            multiply(kl.load(order, kl.where(places < starts[e + 1], places, -1), -1), height)


def multiply_routed(
    out: DispatchTensor,
    x: DispatchTensor,
    w: MatmulOperand,
    dtype: DType,
    groups: tuple[DispatchTensor, DispatchTensor],
) -> None:
    """`out[t] = x[t] @ w[its expert].T`, and zeros for the rows that have none."""
    (rows, n), count = out.shape, groups[1].shape[0] - 2
    own, busy = MatmulOperand(x, x.dtype, Traits(x.shape[1], x.dtype.itemsize, True, False)), max(min(count, rows), 1)
    tiles = tile_sizes.for_groups(out.device.properties, dtype, busy, rows / busy, n, own.traits, w.traits)
    kernel = scheduled(_by_rows, schedule_of(tiles._replace(m=0)))
    kernel.launch(x, w.source, *groups, out, tiles.m, options_for(own, w, dtype, tiles))


@kl.block
def _by_experts(grad: kl.In, x: kl.In, order: kl.In, starts: kl.In, out: kl.Out, form: kl.Const[MatmulOptions]) -> None:
    for e, m, n in kl.grid(range(out.shape[0]), kl.tiles(out.shape[1]), kl.tiles(out.shape[2])):
        left = lambda k: grad[order[k], m].astype(form.casts[0]).T  # noqa: E731
        right = lambda k: x[order[k], n].astype(form.casts[1]).T  # noqa: E731
        out[e, m, n] = accumulate(left, right, m, n, starts[e], starts[e + 1], form)


def sum_by_expert(
    out: DispatchTensor, grad: DispatchTensor, x: DispatchTensor, groups: tuple[DispatchTensor, DispatchTensor]
) -> None:
    """`out[e] = grad[rows].T @ x[rows]`, over the rows of each expert in their order."""
    _by_experts.launch(grad, x, *groups, out, MatmulOptions((out.dtype, out.dtype), dtypes.widened(out.dtype)))
