"""Attention for decoding: few queries over a long paged KV cache, in one pass over the keys and values.

A group takes one query of a few heads that share their keys, and a stretch of the sequence. Within it, each team of
threads takes its own tokens and keeps a running softmax. Stretches are merged by a second kernel.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from ext import dtypes
from ext import lang as kl
from ext.compiler import Properties
from ext.compiler.blocks.linear import power_above


class _Shape(NamedTuple):
    """How a group shares out its work. A team of `lanes` threads holds a head, each thread `turns` vectors of it."""

    group: int
    heads: int
    lanes: int
    width: int
    turns: int
    #: The tokens that a team has under way at once.
    tokens: int


@kl.func
def _dot(a: Any, b: Any, lanes: int) -> Any:
    """Over a team's vectors, in each of its threads."""
    if kl.properties().kind == "cpu":
        return sum(sum([x * y for x, y in zip(a[1:], b[1:])], a[0] * b[0]))
    total = a[0][0] * b[0][0]
    for turn in kl.unroll(len(a)):
        for k in kl.unroll(int(turn == 0), a[0].width):
            total = kl.fma(a[turn][k], b[turn][k], total)
    for step in kl.unroll(lanes.bit_length() - 1):
        total += kl.subgroup_shuffle(total, kl.subgroup_lane() ^ 1 << step)
    return total


@kl.func
def _finite(top: Any) -> Any:
    """What to subtract from scores whose greatest is `top`, even if there are none yet."""
    return kl.where(top == -math.inf, 0, top)


@kl.func
def _absorb(state: Any, query: Any, keys: Any, values: Any, seen: Any, lanes: int) -> Any:
    """A head's greatest score, total weight and weighted values, after some more tokens."""
    before, total, sums = state
    scores = kl.where(seen, kl.vector(*[_dot(query, key, lanes) for key in keys]), -math.inf)
    top = max(before, max(scores))
    weights, kept = kl.exp2(scores - _finite(top)), kl.exp2(before - _finite(top))
    sums = [each * kept for each in sums]
    for j, value in enumerate(values):
        weight = weights[j] if len(values) > 1 else weights
        sums = [kl.fma(weight, part, each) for part, each in zip(value, sums)]
    return top, total * kept + sum(weights), sums


@kl.func
def _across_teams(sums: Any, columns: Any, shape: Any) -> Any:
    """The group's total of a head's weighted values, as a shared array with one row for each subgroup."""
    rows = shape.group // kl.subgroup_size()
    board = kl.shared((rows, shape.lanes * shape.width * shape.turns), sums[0].dtype)
    for column, part in zip(columns, sums):
        for step in kl.unroll(shape.lanes.bit_length() - 1, kl.subgroup_size().bit_length() - 1):
            part += kl.subgroup_shuffle(part, kl.subgroup_lane() ^ 1 << step)
        if kl.subgroup_lane() < shape.lanes:
            board[kl.subgroup_id(), column] = part
    kl.barrier()
    return board


@kl.kernel
def attend(
    q: kl.In,
    keys: kl.In,
    values: kl.In,
    table: kl.In,
    lengths: kl.In,
    out: kl.Out,
    sizes: kl.Out | None,
    pages: int,
    scale: float,
    window: int,
    shape: kl.Const[_Shape],
) -> None:
    b, t, stretch, first_head = kl.group_id(0), kl.group_id(1), kl.group_id(2), kl.group_id(3) * shape.heads
    h, real, width = first_head // (q.shape[2] // keys.shape[2]), kl.widened(q.dtype), shape.width
    teams, team, lane = shape.group // shape.lanes, kl.local_index() // shape.lanes, kl.local_index() % shape.lanes
    columns = [(turn * shape.lanes + lane) * width for turn in range(shape.turns)]
    length = max(lengths[b], 0)
    end = max(min(length, keys.shape[1]) - (q.shape[1] - 1 - t), 0)
    start = max(end - window, 0)
    each = -(-(end - start) // kl.group_count(2))
    start, end = start + stretch * each, min(start + (stretch + 1) * each, end)

    heads = [first_head + g for g in range(shape.heads)]
    queries = [[kl.load(q, (b, t, head, c), width=width) * scale for c in columns] for head in heads]
    zero = kl.cast(0, real)
    states: Any = ((zero - math.inf, zero, (kl.vector(zero, width=width),) * shape.turns),) * shape.heads
    for first in range(start, end, teams * shape.tokens):
        # A token past the end is looked for outside the table, so no unused slot is ever read.
        places = [kl.where(s < end, s, -1) for s in [first + j * teams + team for j in range(shape.tokens)]]
        k = [[kl.load(keys, (b, s, h, c), width=width, dtype=real) for c in columns] for s in places]
        v = [[kl.load(values, (b, s, h, c), width=width, dtype=real) for c in columns] for s in places]
        seen = kl.vector(*places) >= 0
        states = [_absorb(state, query, k, v, seen, shape.lanes) for state, query in zip(states, queries)]

    # Checked before the main loop, this would cost an H100 a quarter of its resident groups, through registers.
    page, lost = max(keys.shape[1] // max(table.shape[1], 1), 1), kl.cast(length > keys.shape[1], dtypes.int32)
    for entry in range(start // page + kl.local_index(), -(-end // page) if start < end else 0, shape.group):
        lost |= kl.cast(table[b, entry] >= kl.cast(pages, dtypes.uint32), dtypes.int32)
    lost = kl.group_max(lost)

    for head, (own, total, sums) in zip(heads, states):
        top = kl.group_max(own)
        weight = kl.exp2(own - _finite(top))
        total = kl.group_sum(total * weight if lane == 0 else zero)
        share = kl.where(lost > 0, math.nan, kl.where(total == 0, 0, weight / total))
        if sizes is not None and kl.local_index() == 0:
            sizes[b, t, head, stretch] = top + kl.log2(total)
        if shape.group == 1:
            for column, part in zip(columns, sums):
                kl.store(out, (b, t, head, stretch, column), part * share)
        else:
            board = _across_teams([part * share for part in sums], columns, shape)
            for c in range(kl.local_index(), out.shape[4], shape.group):
                out[b, t, head, stretch, c] = sum([board[row, c] for row in range(board.shape[0])])


@kl.kernel
def merge(parts: kl.In, sizes: kl.In, out: kl.Out) -> None:
    b, t, head, c = kl.global_id(0), kl.global_id(1), kl.global_id(2), kl.global_id(3)
    top = kl.cast(-math.inf, parts.dtype)
    for stretch in range(sizes.shape[3]):
        top = max(top, sizes[b, t, head, stretch])
    total = value = kl.cast(0, parts.dtype)
    for stretch in range(sizes.shape[3]):
        weight = kl.exp2(sizes[b, t, head, stretch] - _finite(top))
        total += weight
        value += weight * parts[b, t, head, stretch, c]
    out[b, t, head, c] = value / kl.where(total == 0, 1, total)


@functools.lru_cache(maxsize=256)
def shape_for(properties: Properties, sharing: int, d: int) -> _Shape:
    """For heads of `d` elements, of which `sharing` have the same keys."""
    if properties.kind == "cpu":
        group, lanes, width, tokens, room = 1, 1, min(max(power_above(d), 4), properties.vector_bytes // 2), 4, 512
    else:
        width, room = min(max(power_above(d), 2), 8), 64
        lanes = min(power_above(-(-d // width)), properties.subgroup_size)
        group, tokens = max(min(128, 8 * properties.subgroup_size), 16), 4 if lanes * width >= d else 1
    turns = -(-d // (lanes * width))
    # As many heads as registers allow share each read. Over half of the room is taken only for lack of a divisor.
    counts = [n for n in range(1, min(sharing, 8) + 1) if sharing % n == 0 and (n == 1 or n * turns * width <= room)]
    light = [n for n in counts[1:] if 2 * n * turns * width <= room]
    heads = max(light or counts)
    while group > properties.subgroup_size and (
        8 * heads * group // properties.subgroup_size * lanes * width * turns > properties.max_shared_bytes // 2
    ):
        group //= 2
    return _Shape(group, heads, lanes, width, turns, tokens)
