"""Flash attention as block kernels, forward and backward. Tensors are [batch, position, head, element].

Query i is aligned with key i + shift. Its window reaches `before` keys back and `after` keys forward. With
`late_scale`, the softmax uses exp2. The backward pass recomputes the probabilities from each row's logsumexp, so the
score matrix is never stored.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ext import dtypes
from ext import lang as kl
from ext.compiler import Node, build
from ext.compiler.ir import cursor
from ext.dtypes import DType
from ext.lang.frontend import flow, statements, values
from ext.lang.frontend.functions import Builtin

#: The side of a mask's square cells. A fully masked cell is skipped.
CELL = 128
_LOG2_E = math.log2(math.e)
_ALIGNMENT = 16  # a loop starts at a multiple of this, so rows of the mask and logsumexp stay aligned


class AttentionVariant(NamedTuple):
    """The kernel's compile-time options."""

    #: The dtype of the matmuls' operands.
    factor: DType
    #: Whether the scale is folded into the exponential. It must be positive, with no other change to the scores.
    late_scale: bool
    score: Any = None
    #: Whether the queries are the last of each sequence's `lengths`, rather than of all the keys.
    ragged_queries: bool = False


class _Job(NamedTuple):
    """One sequence's lengths and window."""

    b: Any
    length: Any
    shift: Any
    scale: Any
    before: Any
    after: Any
    mask: Any
    cells: Any
    variant: AttentionVariant


@kl.func
def _job(b: Any, q: Any, k: Any, lengths: Any, rules: Any) -> _Job:
    length = k.shape[1] if lengths is None else min(max(lengths[b], 0), k.shape[1])
    return _Job(b, length, (length if rules[-1].ragged_queries else k.shape[1]) - q.shape[1], *rules)


@kl.func
def _band(start: Any, stop: Any, before: Any, after: Any, length: Any) -> Any:
    """The range of keys that some queries attend to, or of queries that attend to some keys."""
    first = 0 if before is None else max(start - before, 0) // _ALIGNMENT * _ALIGNMENT
    return first, length if after is None else min(stop + after, length)


@kl.func
def _is_seen(job: Any, h: Any, piece: Any, cell: Any, by_rows: bool) -> Any:
    b, h, seen = job.b % job.cells.shape[0], h % job.cells.shape[1], False
    for own in range(piece.start // CELL, (piece.stop + CELL - 1) // CELL):
        seen |= (job.cells[b, h, own, cell] if by_rows else job.cells[b, h, cell, own]) != 0
    return seen


@kl.func
def _over_runs(step: Any, state: Any, job: Any, h: Any, piece: Any, first: Any, last: Any, by_rows: bool) -> Any:
    """Update a state with `step(state, start, stop)`, skipping the ranges that are fully masked."""
    if job.mask is None:
        return step(state, first, last)
    cell = first // CELL
    while cell * CELL < last:
        start = cell
        while cell * CELL < last and _is_seen(job, h, piece, cell, by_rows):
            cell += 1
        state = step(state, start * CELL, min(cell * CELL, last))
        cell += 1
    return state


@kl.func
def _logits(s: Any, job: Any, h: Any, m: Any, n: Any, by_rows: bool) -> Any:
    """The scores, before they are multiplied by `_unit`. With `by_rows`, each row is a query."""
    i, j = (m.index[:, None], n.index) if by_rows else (m.index, n.index[:, None])
    if not job.variant.late_scale:
        s *= job.scale
    if job.variant.score is not None:
        s = _scored(job.variant.score, False, s, job.b, h, i, j)
    if job.mask is not None:
        given = job.mask[job.b % job.mask.shape[0], h % job.mask.shape[1], m, n]
        given = given if by_rows else given.T
        s = kl.where(given, s, -math.inf) if job.mask.dtype == dtypes.bool else s + given.astype(s.dtype)
    if job.after is not None:
        s = kl.where(j <= i + (job.shift + job.after), s, -math.inf)
    if job.before is not None:
        s = kl.where(j >= i + (job.shift - job.before), s, -math.inf)
    return s


@kl.func
def _unit(job: Any) -> Any:
    return job.scale * _LOG2_E if job.variant.late_scale else 1.0


@kl.func
def _power(x: Any, job: Any) -> Any:
    """The exponential of a difference of scores. Subtract before scaling, since a mask may add the lowest float."""
    return kl.exp2(x if job.variant.late_scale else x * _LOG2_E)


@Builtin
def _scored(score: Any, slope: bool, s: Any, *positions: Any) -> Any:
    """A user's function of each score, or its derivative there."""
    from ext.compiler.jvp import tangents

    def each(own: Node, *at: Any) -> Node:
        with build.into([]) if slope else build.into(cursor.block) as block:
            result = values.convert(statements.call(score, (own, *at), {}), own.dtype)
        return tangents(flow.structured(block), {own: build.const(1, own.dtype)}, [result])[0] if slope else result

    return s.lift(each, (s, *positions))


@kl.block
def find_cells(mask: kl.In, cells: kl.Out) -> None:
    """Whether each cell of a mask has any unmasked score."""
    batch, heads, rows, columns = mask.shape
    for b, h, m, n in kl.grid(range(batch), range(heads), kl.tiles(rows, size=CELL), kl.tiles(columns, size=CELL)):
        given = mask[b, h, m, n]
        cells[b, h, m.start // CELL, n.start // CELL] = (
            given if mask.dtype == dtypes.bool else given != -math.inf
        ).any()


@kl.block
def forward(
    q: kl.In,
    k: kl.In,
    v: kl.In,
    lengths: kl.In | None,
    scale: float,
    before: int | None,
    after: int | None,
    mask: kl.In | None,
    cells: kl.In | None,
    variant: kl.Const[AttentionVariant],
    out: kl.Out,
    logsumexp: kl.Out | None,
) -> None:
    """A fully masked query gives zeros, and an infinite logsumexp."""
    for b, h, m in kl.grid(range(q.shape[0]), range(q.shape[2]), kl.tiles(q.shape[1])):
        job, g = _job(b, q, k, lengths, (scale, before, after, mask, cells, variant)), h // (q.shape[2] // k.shape[2])
        query, unit = q[b, m, h, :].astype(variant.factor), _unit(job)

        def softmax_step(state: Any, start: Any, stop: Any) -> Any:
            row_max, total, acc = state
            for n in kl.tiles(start, stop):
                s = _logits(query @ k[b, n, g, :].astype(variant.factor).T, job, h, m, n, True)
                new = kl.maximum(row_max, s.max(axis=1) * unit)
                base = kl.where(new == -math.inf, 0, new)
                p, fade = _power(kl.fma(s, unit, -base[:, None]), job), _power(row_max - base, job)
                row_max, total = new, total * fade + p.sum(axis=1)
                acc = acc * fade[:, None] + p.astype(variant.factor) @ v[b, n, g, :].astype(variant.factor)
            return row_max, total, acc

        state = kl.full((m,), -math.inf), kl.zeros((m,)), kl.zeros((m, v.shape[3]))
        first, last = _band(m.start + job.shift, m.stop + job.shift, before, after, job.length)
        row_max, total, acc = _over_runs(softmax_step, state, job, h, m, first, last, True)
        out[b, m, h, :] = acc * kl.where(total == 0, 0, 1 / total)[:, None]
        if logsumexp is not None:
            log = kl.log2(total) if variant.late_scale else kl.log2(total) / _LOG2_E
            logsumexp[b, h, m] = kl.where(total == 0, math.inf, row_max + log)


@kl.func
def _through_score(ds: Any, products: Any, job: Any, h: Any, m: Any, n: Any, by_rows: bool) -> Any:
    """Backpropagate through the user's `score` function."""
    if job.variant.score is None:
        return ds
    i, j = (m.index[:, None], n.index) if by_rows else (m.index, n.index[:, None])
    return kl.where(ds == 0, 0, ds * _scored(job.variant.score, True, products * job.scale, job.b, h, i, j))


@kl.block
def row_dots(out: kl.In, grad: kl.In, dots: kl.Out) -> None:
    """The dot product of each output row with its gradient."""
    for b, h, m in kl.grid(range(out.shape[0]), range(out.shape[2]), kl.tiles(out.shape[1])):
        dots[b, h, m] = (out[b, m, h, :] * grad[b, m, h, :]).sum(axis=1)


@kl.block
def backward_queries(
    q: kl.In,
    k: kl.In,
    v: kl.In,
    lengths: kl.In | None,
    scale: float,
    before: int | None,
    after: int | None,
    mask: kl.In | None,
    cells: kl.In | None,
    variant: kl.Const[AttentionVariant],
    grad: kl.In,
    logsumexp: kl.In,
    dots: kl.In,
    dq: kl.Out,
    dmask: kl.InOut | None,
) -> None:
    """The queries' gradient. A float mask's is added to `dmask`, which has its shape before broadcasting."""
    for b, h, m in kl.grid(range(q.shape[0]), range(q.shape[2]), kl.tiles(q.shape[1])):
        job, g = _job(b, q, k, lengths, (scale, before, after, mask, cells, variant)), h // (q.shape[2] // k.shape[2])
        query, own = q[b, m, h, :].astype(variant.factor), grad[b, m, h, :].astype(variant.factor)
        lse, means = logsumexp[b, h, m][:, None], dots[b, h, m][:, None]

        def softmax_step(acc: Any, start: Any, stop: Any) -> Any:
            for n in kl.tiles(start, stop):
                keys = k[b, n, g, :].astype(variant.factor)
                s, dp = query @ keys.T, own @ v[b, n, g, :].astype(variant.factor).T
                ds = _power(kl.fma(_logits(s, job, h, m, n, True), _unit(job), -lse), job) * (dp - means)
                if dmask is not None:
                    at = [each % extent for each, extent in zip((b, h, m.index[:, None], n.index), dmask.shape)]
                    kl.atomic_add(dmask, at, ds)
                acc += _through_score(ds, s, job, h, m, n, True).astype(variant.factor) @ keys
            return acc

        first, last = _band(m.start + job.shift, m.stop + job.shift, before, after, job.length)
        dq[b, m, h, :] = _over_runs(softmax_step, kl.zeros((m, q.shape[3])), job, h, m, first, last, True) * scale


@kl.func
def _key_gradients(job: Any, g: Any, n: Any, given: Any, dq: Any, dk: Any, dv: Any) -> None:
    """Everything is transposed here, so that the keys are the rows of all four products."""
    (q, k, v, grad, logsumexp, dots), b, factor = given, job.b, job.variant.factor
    keys, values, sharing = k[b, n, g, :].astype(factor), v[b, n, g, :].astype(factor), q.shape[2] // k.shape[2]
    state = kl.zeros((n, k.shape[3])), kl.zeros((n, v.shape[3]))
    first, last = _band(n.start - job.shift, n.stop - job.shift, job.after, job.before, q.shape[1])
    for h in range(g * sharing, (g + 1) * sharing):

        def softmax_step(state: Any, start: Any, stop: Any) -> Any:
            for_keys, for_values = state
            for m in kl.tiles(start, stop):
                query, own = q[b, m, h, :].astype(factor), grad[b, m, h, :].astype(factor)
                s, dp = keys @ query.T, values @ own.T
                p = _power(kl.fma(_logits(s, job, h, m, n, False), _unit(job), -logsumexp[b, h, m]), job)
                ds = _through_score(p * (dp - dots[b, h, m]), s, job, h, m, n, False).astype(factor)
                for_values += p.astype(factor) @ own
                for_keys += ds @ query
                if dq is not None:
                    dq[b, m, h, :] += ds.T @ keys * job.scale
            return for_keys, for_values

        state = _over_runs(softmax_step, state, job, h, n, first, last if n.start < job.length else 0, False)
    real = n.index[:, None] < job.length
    dk[b, n, g, :], dv[b, n, g, :] = kl.where(real, state[0] * job.scale, 0), kl.where(real, state[1], 0)


@kl.block
def backward_keys(
    q: kl.In,
    k: kl.In,
    v: kl.In,
    lengths: kl.In | None,
    scale: float,
    before: int | None,
    after: int | None,
    mask: kl.In | None,
    cells: kl.In | None,
    variant: kl.Const[AttentionVariant],
    grad: kl.In,
    logsumexp: kl.In,
    dots: kl.In,
    dq: kl.InOut | None,
    dk: kl.Out,
    dv: kl.Out,
) -> None:
    """The keys' and the values' gradients.

    If `dq` is given, the queries' gradient is added to it, which saves two of the seven matmuls. One block then handles
    a whole sequence, and writes nothing beyond its length.
    """
    given, rules = (q, k, v, grad, logsumexp, dots), (scale, before, after, mask, cells, variant)
    if dq is None:
        for b, g, n in kl.grid(range(k.shape[0]), range(k.shape[2]), kl.tiles(k.shape[1])):
            _key_gradients(_job(b, q, k, lengths, rules), g, n, given, dq, dk, dv)
    else:
        for b, g in kl.grid(range(k.shape[0]), range(k.shape[2])):
            job = _job(b, q, k, lengths, rules)
            for n in kl.tiles(job.length):
                _key_gradients(job, g, n, given, dq, dk, dv)


@kl.block
def nan_if_unmapped(table: kl.In, lengths: kl.In, pages: int, page: int, window: int, out: kl.InOut) -> None:
    """Write NaN for each query that attends to a token whose page is missing from the pool or the page table."""
    for b, m in kl.grid(range(out.shape[0]), kl.tiles(out.shape[1], size=64)):
        length = lengths[b]
        end = min(length, table.shape[1] * page) - (out.shape[1] - 1 - m.index[:, None])
        lost = kl.full((m,), length > table.shape[1] * page)
        for e in kl.tiles(table.shape[1]):
            seen = (e.index * page < end) & ((e.index + 1) * page > kl.maximum(end, window) - window)
            lost |= (seen & (table[b, e] >= kl.cast(pages, dtypes.uint32))).any(axis=1)
        for h in range(out.shape[2] if lost.any() else 0):
            out[b, m, h, :] = kl.where(lost[:, None], math.nan, out[b, m, h, :])
