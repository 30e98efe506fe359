"""Attention for decoding: few queries over a long paged KV cache, in one pass over the keys and values.

A group handles one query, a few heads that share a KV head, and one KV split. Inside it, each team of threads takes its
own tokens and runs an online softmax. A second kernel merges the splits.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from ext import dtypes
from ext import lang as kl
from ext.compiler import Properties
from ext.compiler.blocks.linear import power_above
from ext.dispatch.tensor import DispatchTensor

MOST_SPLITS = 32


class _Shape(NamedTuple):
    """A group's partitioning. A team of `lanes` threads holds one head, with `iterations` vectors per thread."""

    group: int
    heads: int
    lanes: int
    width: int
    iterations: int
    #: The number of tokens whose loads a team has in flight.
    tokens: int


@kl.func
def _dot(a: Any, b: Any, lanes: int) -> Any:
    """The dot product of a team's vectors. Every thread of the team gets it."""
    total = a[0][0] * b[0][0]
    for iteration in kl.unroll(len(a)):
        for k in kl.unroll(int(iteration == 0), a[0].width):
            total = kl.fma(a[iteration][k], b[iteration][k], total)
    for step in kl.unroll(lanes.bit_length() - 1):
        total += kl.subgroup_shuffle(total, kl.subgroup_lane() ^ 1 << step)
    return total


@kl.func
def finite(row_max: Any) -> Any:
    """The row max to subtract from the scores, or 0 while every score is masked."""
    return kl.where(row_max == -math.inf, 0, row_max)


@kl.func
def split_of(q: Any, keys: Any, length: Any, t: Any, window: Any, split: Any, splits: Any) -> Any:
    """The token range of one KV split of query `t`."""
    end = max(min(max(length, 0), keys.shape[1]) - (q.shape[1] - 1 - t), 0)
    start = 0 if window is None else max(end - window, 0)
    each = -(-(end - start) // (16 * splits)) * 16  # with no window, splits then start where TMA can copy
    return start + split * each, min(start + (split + 1) * each, end)


@kl.func
def unmapped(keys: Any, table: Any, length: Any, b: Any, pages: Any, start: Any, end: Any, threads: int) -> Any:
    """1 if any token that this thread checks has no page."""
    page, lost = max(keys.shape[1] // max(table.shape[1], 1), 1), kl.cast(length > keys.shape[1], dtypes.int32)
    for entry in range(start // page + kl.local_index(), -(-end // page) if start < end else 0, threads):
        lost |= kl.cast(table[b, entry] >= kl.cast(pages, dtypes.uint32), dtypes.int32)
    return lost


@kl.func
def _softmax_step(state: Any, query: Any, keys: Any, values: Any, seen: Any, lanes: int) -> Any:
    """One online softmax step: update a head's row max, row sum and accumulator with more tokens."""
    before, total, sums = state
    scores = kl.where(seen, kl.vector(*[_dot(query, key, lanes) for key in keys]), -math.inf)
    row_max = max(before, max(scores))
    weights, kept = kl.exp2(scores - finite(row_max)), kl.exp2(before - finite(row_max))
    sums = [each * kept for each in sums]
    for j, value in enumerate(values):
        weight = weights[j] if len(values) > 1 else weights
        sums = [kl.fma(weight, part, each) for part, each in zip(value, sums)]
    return row_max, total * kept + sum(weights), sums


@kl.func
def _across_teams(sums: Any, columns: Any, shape: Any) -> Any:
    """Sum a head's accumulators within each subgroup, into one row of a shared array per subgroup."""
    rows = shape.group // kl.subgroup_size()
    partials = kl.shared((rows, shape.lanes * shape.width * shape.iterations), sums[0].dtype)
    for column, part in zip(columns, sums):
        for step in kl.unroll(shape.lanes.bit_length() - 1, kl.subgroup_size().bit_length() - 1):
            part += kl.subgroup_shuffle(part, kl.subgroup_lane() ^ 1 << step)
        if kl.subgroup_lane() < shape.lanes:
            partials[kl.subgroup_id(), column] = part
    kl.barrier()
    return partials


@kl.kernel
def attend(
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
    shape: kl.Const[_Shape],
) -> None:
    b, t, split, first_head = kl.group_id(0), kl.group_id(1), kl.group_id(2), kl.group_id(3) * shape.heads
    h, real, width = first_head // (q.shape[2] // keys.shape[2]), kl.widened(q.dtype), shape.width
    teams, team, lane = shape.group // shape.lanes, kl.local_index() // shape.lanes, kl.local_index() % shape.lanes
    columns = [(iteration * shape.lanes + lane) * width for iteration in range(shape.iterations)]
    start, end = split_of(q, keys, lengths[b], t, window, split, kl.group_count(2))

    heads = [first_head + g for g in range(shape.heads)]
    queries = [[kl.load(q, (b, t, head, c), width=width) * scale for c in columns] for head in heads]
    zero = kl.cast(0, real)
    states: Any = ((zero - math.inf, zero, (kl.vector(zero, width=width),) * shape.iterations),) * shape.heads
    for first in range(start, end, teams * shape.tokens):
        # A token past the end gets an out-of-range table index, so unused slots are never read.
        places = [kl.where(s < end, s, -1) for s in [first + j * teams + team for j in range(shape.tokens)]]
        k = [[kl.load(keys, (b, s, h, c), width=width, dtype=real) for c in columns] for s in places]
        v = [[kl.load(values, (b, s, h, c), width=width, dtype=real) for c in columns] for s in places]
        seen = kl.vector(*places) >= 0
        states = [_softmax_step(state, query, k, v, seen, shape.lanes) for state, query in zip(states, queries)]

    # Checking before the main loop would use more registers, and cut an H100's occupancy by a quarter.
    lost = kl.group_max(unmapped(keys, table, lengths[b], b, pages, start, end, shape.group))

    for head, (own, total, sums) in zip(heads, states):
        row_max = kl.group_max(own)
        weight = kl.exp2(own - finite(row_max))
        total = kl.group_sum(total * weight if lane == 0 else zero)
        share = kl.where(lost > 0, math.nan, kl.where(total == 0, 0, weight / total))
        if lse is not None and kl.local_index() == 0:
            lse[b, t, head, split] = row_max + kl.log2(total)
        partials = _across_teams([part * share for part in sums], columns, shape)
        for c in range(kl.local_index(), out.shape[4], shape.group):
            out[b, t, head, split, c] = sum([partials[row, c] for row in range(partials.shape[0])])


@kl.block
def _merge(parts: kl.In, lse: kl.In, out: kl.Out, most: kl.Const[int]) -> None:
    for b, t, head, c in kl.grid(range(out.shape[0]), range(out.shape[1]), range(out.shape[2]), kl.tiles(out.shape[3])):
        s = kl.arange(most)
        own, values = kl.load(lse, (b, t, head, s), -math.inf), kl.load(parts, (b, t, head, s, c))
        weights = kl.exp2(own - finite(own.max()))
        total = weights.sum()
        out[b, t, head, c] = (weights[:, None] * values).sum(axis=0) / kl.where(total == 0, 1, total)


_MERGES = {most: _merge.schedule(c=min(1024 // most, 128), subgroups=1) for most in (4, 8, MOST_SPLITS)}


def merge(parts: DispatchTensor, lse: DispatchTensor, out: DispatchTensor) -> None:
    """Average the splits' results, weighted by their base-2 logsumexps. A subgroup loads all of its splits at once."""
    most = min(each for each in _MERGES if each >= lse.shape[3])
    _MERGES[most].launch(parts, lse, out, most)


@functools.lru_cache(maxsize=256)
def shape_for(properties: Properties, sharing: int, d: int) -> _Shape:
    """The partitioning for heads of `d` elements, where `sharing` query heads use one KV head."""
    width, room = min(max(power_above(d), 2), 8), 64
    lanes = min(power_above(-(-d // width)), properties.subgroup_size)
    group, tokens = max(min(128, 8 * properties.subgroup_size), 16), 4 if lanes * width >= d else 1
    iterations = -(-d // (lanes * width))
    # As many heads as fit in registers share each load. Half the budget is used, unless no divisor fits in it.
    counts = [
        n for n in range(1, min(sharing, 8) + 1) if sharing % n == 0 and (n == 1 or n * iterations * width <= room)
    ]
    light = [n for n in counts[1:] if 2 * n * iterations * width <= room]
    heads = max(light or counts)
    while group > properties.subgroup_size and (
        8 * heads * group // properties.subgroup_size * lanes * width * iterations > properties.max_shared_bytes // 2
    ):
        group //= 2
    return _Shape(group, heads, lanes, width, iterations, tokens)
