"""Matmuls, convolutions and attention."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import ext
from ext.cli.benchmark.inputs import LAYERS, Draw
from ext.cli.benchmark.workloads.common import (
    paged_pool,
    same_place,
)
from ext.cli.benchmark.workloads.table import work


def _operands(d: Draw) -> tuple[Any, ...]:
    """[m, k] and [n, k]. Work grows faster than size, so they have a sixteenth of the row's bytes."""
    dtype = d.dtype(LAYERS)
    side = math.sqrt(d.size(dtype) / 16)
    m, n, k = (d.extent(side / 3, side * 3) for _ in range(3))
    return d.like((m, k), dtype, -1, 1), d.like((n, k), dtype, -1, 1)


def _filtered(rank: int, d: Draw) -> tuple[Any, ...]:
    """Images and filters, with a sixteenth of the row's bytes."""
    dtype, (channels, filters) = d.dtype(LAYERS), (d.choice([16, 32, 64, 128]) for _ in range(2))
    positions = max(d.size(dtype) // (16 * channels), 4**rank)
    side = d.extent(4, max(min(int(positions ** (1 / rank)), 224), 4))
    images = max(positions // side**rank, 1), channels, *(side,) * rank
    return d.like(images, dtype, -1, 1), d.like((filters, channels, *(d.choice([1, 3]),) * rank), dtype, -1, 1)


def _heads(d: Draw) -> tuple[Any, ...]:
    dtype, width = d.dtype(LAYERS), d.choice([64, 128])
    tokens = max(d.size(dtype) // (16 * width), 16)
    length = d.extent(16, min(tokens, 4096))
    heads = d.extent(1, min(tokens // length, 32))
    return (d.like((max(tokens // (length * heads), 1), length, heads, width), dtype, -1, 1),) * 3


def _torch_attention(t: Any, *qkv: Any, **options: Any) -> Any:
    return t.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv), **options).transpose(1, 2)


def _decoding(d: Draw) -> tuple[Any, ...]:
    pool, table = paged_pool(d)
    return pool._replace(shape=(table.shape[0], 1, *pool.shape[2:])), pool, pool, table


def _paged_attention(xp: Any, q: Any, k: Any, v: Any, table: Any) -> Any:
    return xp.nn.paged_attention(q, k, v, table, xp.full(len(table), table.shape[1] * 16, **same_place(table)))


def _routed(d: Draw) -> tuple[Any, ...]:
    x, w = _operands(d)
    return x, w._replace(shape=(8, *w.shape)), d.indices(x.shape[:1], 8)


def _torch_routed(t: Any, x: Any, w: Any, experts: Any) -> Any:
    out = x.new_zeros((len(x), w.shape[1]))
    for expert, weights in enumerate(w):
        rows = (experts == expert).nonzero()[:, 0]
        out[rows] = x[rows] @ weights.T
    return out


family = partial(work, "products")
family("matmul", _operands, lambda xp, a, b: a @ b.T)
family("tensordot", _operands, lambda xp, a, b: xp.tensordot(a, b, ([1], [1])))
family("einsum", _operands, lambda xp, a, b: xp.einsum("ik,jk->ij", a, b))
for rank in (1, 2, 3):
    family(f"nn.conv{rank}d", partial(_filtered, rank), torch=f"nn.functional.conv{rank}d", numpy=None, gradient=True)
family("linalg.outer", lambda d: [d.like((n,), ext.float32) for n in d.shape(d.size(ext.float32), [2])], torch="outer")
family("nn.linear", _operands, torch="nn.functional.linear", numpy=lambda np, x, w: x @ w.T, gradient=True)
family("nn.routed_linear", _routed, torch=_torch_routed, numpy=None)
family(
    "nn.attention",
    _heads,
    lambda xp, *qkv: xp.nn.attention(*qkv, causal=True),
    torch=partial(_torch_attention, is_causal=True),
    numpy=None,
    gradient=True,
)
family(
    "nn.paged_attention",
    _decoding,
    _paged_attention,
    torch=lambda t, q, k, v, table: _torch_attention(t, q, k[table].flatten(1, 2), v[table].flatten(1, 2)),
    numpy=None,
)
