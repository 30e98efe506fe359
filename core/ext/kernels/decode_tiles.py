"""Decode attention on tensor cores. The query heads that share a KV head form the rows of a tile."""

from __future__ import annotations

import functools
import math

from ext import dtypes
from ext import lang as kl
from ext.compiler.blocks.products import has_pairs
from ext.dispatch.tensor import DispatchTensor
from ext.kernels.decode import finite, split_of

ROWS = 16


@kl.block
def _attend(
    q: kl.In,
    keys: kl.In,
    values: kl.In,
    table: kl.In,
    lengths: kl.In,
    out: kl.Out,
    lse: kl.Out | None,
    pages: int,
    scale: float,
    window: int | None,
) -> None:
    """The head axis of q and of the results is split into [KV head, query head]."""
    batch, count, heads, sharing, d = q.shape
    splits = out.shape[4]
    for b, t, split, h, m in kl.grid(range(batch), range(count), range(splits), range(heads), kl.tiles(sharing)):
        start, stop = split_of(q, keys, lengths[b], t, window, split, splits)
        query = q[b, t, h, m, :]
        page, lost = max(keys.shape[1] // max(table.shape[1], 1), 1), lengths[b] > keys.shape[1]
        for e in kl.tiles(start // page, -(-stop // page) if start < stop else 0, size=128):
            lost |= (table[b, e] >= kl.cast(pages, dtypes.uint32)).any()
        row_max, total, acc = kl.full((m,), -math.inf), kl.zeros((m,)), kl.zeros((m, d))
        for n in kl.tiles(start, stop):
            s = query @ keys[b, n, h, :].T * scale
            new = kl.maximum(row_max, s.max(axis=1))
            p, fade = kl.exp2(s - finite(new)[:, None]), kl.exp2(row_max - finite(new))
            row_max, total = new, total * fade + p.sum(axis=1)
            acc = acc * fade[:, None] + p.astype(q.dtype) @ values[b, n, h, :]
        out[b, t, h, m, split, :] = acc * kl.where(lost, math.nan, kl.where(total == 0, 0, 1 / total))[:, None]
        if lse is not None:
            lse[b, t, h, m, split] = row_max + kl.log2(total)


def serves(q: DispatchTensor, *pools: DispatchTensor) -> bool:
    """Whether this kernel is the faster one. It needs asynchronous copies of whole heads."""
    alike = all(pool.kind == "float" and pool.dtype is q.dtype and pool.size for pool in pools)
    return alike and has_pairs(q.dtype, q.device.properties) and q.shape[-1] % 16 == 0 and q.shape[-1] <= 256


@functools.cache
def attend_for(d: int, stages: int) -> kl.BlockKernel:
    """Each group is one subgroup, which needs no barriers and balances ragged lengths well."""
    return _attend.schedule(m=ROWS, n=64 if d <= 64 else 32 if d <= 128 else 16, subgroups=1, stages=stages)
