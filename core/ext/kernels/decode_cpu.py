"""Decode attention on a CPU. Vectors run along a head for the products, and across tokens for the softmax."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ext import lang as kl
from ext.kernels.decode import finite, split_of, unmapped
from ext.kernels.lanes import picked, prefetch, totals_of, vector_at

_TOKENS, _PREFETCHED = 32, 16  # taken at a time, and asked for ahead


class Shape(NamedTuple):
    """A group takes `heads` that norm their keys. It reads each in `pieces` of `width` elements."""

    heads: int
    width: int
    pieces: int
    group: int = 1


def shape_for(sharing: int, d: int) -> Shape:
    """For heads of `d` elements, of which `sharing` have the same keys."""
    width = math.gcd(d + -d % 16, 64)
    return Shape(max(n for n in range(1, 9) if sharing % n == 0), width, -(-d // width))


@kl.func
def _dot(a: Any, b: Any, lanes: int) -> Any:
    """A vector whose lanes add up to the dot product of two wider ones."""
    total = picked(a, 0, lanes, 1) * picked(b, 0, lanes, 1)
    for first in kl.unroll(lanes, a.width, lanes):
        total = kl.fma(picked(a, first, first + lanes, 1), picked(b, first, first + lanes, 1), total)
    return total


@kl.kernel
def attend(
    q: kl.In,
    keys: kl.In,
    values: kl.In,
    table: kl.In,
    lengths: kl.In,
    out: kl.Out,
    logsumexp: kl.Out | None,
    pages: int,
    scale: float,
    window: int | None,
    shape: kl.Const[Shape],
) -> None:
    b, t, split, first_head = kl.group_id(0), kl.group_id(1), kl.group_id(2), kl.group_id(3) * shape.heads
    h, real, width = first_head // (q.shape[2] // keys.shape[2]), kl.widened(q.dtype), shape.width
    lanes, room, zero = kl.properties().vector_bytes // 4, width * shape.pieces, kl.cast(0, real)
    start, end = split_of(q, keys, lengths[b], t, window, split, kl.group_count(2))
    queries, accumulators, value_rows = [kl.shared((rows, room), real) for rows in (shape.heads, shape.heads, _TOKENS)]
    partial, weights = kl.shared((shape.heads, _TOKENS, lanes), real), kl.shared((_TOKENS,), real)
    row_maxes, row_sums = kl.shared((shape.heads,), real), kl.shared((shape.heads,), real)
    for g in range(shape.heads):
        row_maxes[g], row_sums[g] = -math.inf, 0
        for c in range(0, room, width):
            queries[g, c] = kl.load(q, (b, t, first_head + g, c), width=width, dtype=real) * scale
            accumulators[g, c] = kl.vector(zero, width=width)

    for first in range(start, end, _TOKENS):
        count = min(end - first, _TOKENS)
        for j in range(count):
            dots: Any = [kl.vector(zero, width=lanes)] * shape.heads
            for c in range(0, room, width):
                for line in kl.unroll(0, width, 512 // keys.dtype.bits):  # pages defeat the processor's own prefetcher
                    prefetch(keys, (b, first + j + _PREFETCHED, h, c + line))
                    prefetch(values, (b, first + j + _PREFETCHED, h, c + line))
                key = kl.load(keys, (b, first + j, h, c), width=width, dtype=real)
                dots = [dots[g] + _dot(key, vector_at(queries, (g, c), width), lanes) for g in range(shape.heads)]
                value_rows[j, c] = kl.load(values, (b, first + j, h, c), width=width, dtype=real)
            for k in kl.unroll(shape.heads):
                partial[k, j, 0] = dots[k]
        for g in range(shape.heads):
            for j in range(0, count, lanes):
                weights[j] = totals_of([vector_at(partial, (g, j + k, 0), lanes) for k in range(lanes)])
            scores = kl.where(kl.vector(*range(_TOKENS)) < count, vector_at(weights, 0, _TOKENS), -math.inf)
            row_max = max(row_maxes[g], max(scores))
            own, correction = kl.exp2(scores - finite(row_max)), kl.exp2(row_maxes[g] - finite(row_max))
            weights[0], row_maxes[g], row_sums[g] = own, row_max, row_sums[g] * correction + sum(own)
            for c in range(0, room, width):
                total = vector_at(accumulators, (g, c), width) * correction
                for j in range(count):
                    total = kl.fma(weights[j], vector_at(value_rows, (j, c), width), total)
                accumulators[g, c] = total

    lost = unmapped(keys, table, lengths[b], b, pages, start, end, 1)
    for g in range(shape.heads):
        norm = kl.where(lost > 0, math.nan, kl.where(row_sums[g] == 0, 0, 1 / row_sums[g]))
        if logsumexp is not None:
            logsumexp[b, t, first_head + g, split] = row_maxes[g] + kl.log2(row_sums[g])
        for c in range(0, room, width):
            kl.store(out, (b, t, first_head + g, split, c), vector_at(accumulators, (g, c), width) * norm)
