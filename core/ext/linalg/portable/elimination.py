"""LU with partial pivoting, and triangular solves: right-looking, a panel at a time.

The kernels keep rows in registers, and never swap them there. A thread only tracks its row's position.
"""

from __future__ import annotations

import math
from typing import Any

from ext import dtypes, ops
from ext import lang as kl
from ext.compiler.blocks.linear import power_above
from ext.dispatch.declare import implements
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DispatchTensor
from ext.lang.recording import replayed
from ext.linalg.portable import panels
from ext.linalg.portable.panels import load_row, size_of, stacked, store_row, subtract_product, unstacked
from ext.linalg.primitives import SINGULAR, Cores, Primitives, refuse

_STRIP = 8  # the columns of a tall panel that are in registers at once
_MOST_UNROLLED = 8  # rows for each thread


@kl.func
def _pivot_key(value: Any, eligible: Any) -> Any:
    """A key whose maximum is the best pivot. Its low bits hold the thread, so one reduction finds both.

    NaN wins, so that it propagates to the result.
    """
    size, last = size_of(value), kl.group_size(None) - 1
    bits = kl.bitcast(kl.where(kl.isnan(value), math.inf, size), dtypes.int64 if size.dtype.bits > 32 else dtypes.int32)
    return kl.where(eligible, (bits | last) - kl.cast(kl.local_index(), bits.dtype), -1)


@kl.func
def _multiplier(value: Any, pivot: Any) -> Any:
    """A GPU's division is not exact, and equal rows must cancel."""
    return kl.where(pivot == 0, 0, kl.where(value == pivot, 1, value / pivot))


@kl.kernel
def _lu_small(a: kl.In, right: kl.In | None, out: kl.Out, failed: kl.Out | None, lanes: kl.Const[int]) -> None:
    """LU of a matrix of one panel: the solution for `lanes` columns of `right`, or with no `right`, the signed pivots.

    Each thread holds a row, which each step shifts left by one. Row j of `upper` starts at U's diagonal.
    """
    b, me, width, n = kl.group_id(0), kl.local_index(), kl.group_size(1), a.shape[1]
    upper = kl.shared((1 if right is None else width, width), a.dtype)
    shown, solved = kl.shared(width, a.dtype), kl.shared(width, a.dtype)
    row, first, place, before = load_row(a, (b, me, 0), width), kl.group_id(1) * lanes, kl.where(me < n, n, -1), me
    sides = () if right is None else load_row(right, (b, me, first), lanes)
    for j in range(n):
        bid, at = _pivot_key(row[0], place == n), 0 if right is None else j
        best = kl.group_max(bid)
        if bid == best:
            place = j
            store_row(upper, (at, 0), row)
            store_row(shown, (0,), sides)
            if right is None:  # each row that the pivot moves past flips the sign
                out[b, j] = kl.where(before & 1 == 1, -row[0], row[0])
        before -= width - 1 - kl.cast(best & width - 1, dtypes.int32) < me
        kl.barrier()
        if place == n:
            top = load_row(upper, (at, 0), width)
            factor = _multiplier(row[0], top[0])
            row = (*[x - factor * y for x, y in zip(row[1:], top[1:])], row[-1])
            sides = tuple([x - factor * y for x, y in zip(sides, load_row(shown, (0,), len(sides)))])
    if right is not None and failed is not None:
        singular = False
        for j in range(n - 1, -1, -1):
            if place == j:
                store_row(shown, (0,), sides)
            kl.barrier()
            singular = singular or upper[j, 0] == 0
            if me < lanes:
                solved[me] = value = shown[me] / upper[j, 0]
                kl.store(out, (b, j, first + me), value)
            kl.barrier()
            if 0 <= place < j:
                factor = upper[place, j - place]
                sides = tuple([x - factor * y for x, y in zip(sides, load_row(solved, (0,), lanes))])
        if kl.global_id(1) == 0:
            failed[b] = kl.cast(singular, failed.dtype)


@kl.func
def _factor_strip(panel: Any, pivots: Any, first: Any, places: Any, block: Any, moves: Any) -> None:
    """Eliminates `_STRIP` columns. Their pivot rows go to `block`, and the panel's copies of those are then unused."""
    b, me, step, each = kl.group_id(), kl.local_index(), kl.group_size(), places.shape[0]
    rows, own_rows = kl.local((each, _STRIP), panel.dtype), kl.unroll(each) if each <= _MOST_UNROLLED else range(each)
    for r in own_rows:
        for c, value in enumerate(load_row(panel, (b, me + r * step, first), _STRIP)):
            rows[r, c] = value
    for j in range(first, min(first + _STRIP, panel.shape[2])):
        bid, own = _pivot_key(rows[0, 0], False), 0
        for r in own_rows:
            offer = _pivot_key(rows[r, 0], places[r] >= j)
            bid, own = max(bid, offer), kl.where(offer > bid, r, own)
        if bid == kl.group_max(bid):
            for r in own_rows:
                if r == own:
                    for c in kl.unroll(_STRIP):
                        block[j, first + (j + c & _STRIP - 1)] = rows[r, c]
                    moves[0, j], moves[1, j] = me + r * step, places[r]
                    pivots[b, j] = kl.where(places[r] == j, rows[r, 0], -rows[r, 0])
        kl.barrier()
        top = [kl.where(j + c < first + _STRIP, block[j, first + (j + c & _STRIP - 1)], 0) for c in range(_STRIP)]
        source, vacated = moves[0, j], moves[1, j]
        for r in own_rows:  # the row rotates by one place, and the multiplier goes at its end
            places[r] = kl.where(me + r * step == source, j, kl.where(places[r] == j, vacated, places[r]))
            factor = _multiplier(rows[r, 0], top[0])
            for c in kl.unroll(1, _STRIP):
                rows[r, c - 1] = rows[r, c] - factor * top[c]
            rows[r, _STRIP - 1] = factor
    for r in own_rows:  # a short strip has not rotated all the way, but then all its rows are pivot rows
        store_row(panel, (b, me + r * step, first), [rows[r, c] for c in range(_STRIP)])


@kl.kernel
def _lu_panel(panel: kl.InOut, pivots: kl.Out, moved: kl.Out, width: kl.Const[int], each: kl.Const[int]) -> None:
    """Factors a tall panel, a strip at a time. A thread holds `each` rows, and reads no other row of the panel.

    For each of the top rows, `moved` gets the row that replaces it, and its destination if that is further down, or -1.
    """
    b, me, step, (_, height, count) = kl.group_id(), kl.local_index(), kl.group_size(), panel.shape
    block, moves = kl.shared((width, width), panel.dtype), kl.shared((2, width), dtypes.int32)
    places = kl.local(each, dtypes.int32)
    for r in kl.unroll(each) if each <= _MOST_UNROLLED else range(each):
        places[r] = kl.where(me + r * step < height, me + r * step, -1)
    for first in range(0, count, _STRIP):
        _factor_strip(panel, pivots, first, places, block, moves)
        stop = min(first + _STRIP, count)
        for j in range(first, stop):
            if moves[0, j] % step == me:  # the rest of the pivot row
                whole = load_row(panel, (b, moves[0, j], 0), width)
                for other in kl.unroll(0, width, _STRIP):
                    if other != first:
                        store_row(block, (j, other), whole[other : other + _STRIP])
        kl.barrier()
        if stop <= me < count:  # a column of U
            column = [block[first + k, me] for k in range(_STRIP)]
            for k in kl.unroll(_STRIP):
                block[first + k, me] = known = column[0]
                column = [x - block[first + k + 1 + c, first + k] * known for c, x in enumerate(column[1:])]
        kl.barrier()
        for later in range(stop, count, _STRIP):
            for i in range(me, height, step):
                row = load_row(panel, (b, i, later), _STRIP)
                for k, factor in enumerate(load_row(panel, (b, i, first), _STRIP)):
                    row = [x - factor * y for x, y in zip(row, load_row(block, (first + k, later), _STRIP))]
                store_row(panel, (b, i, later), row)
    if me < count:
        moved[b, 0, me] = moves[0, me]
        moved[b, 1, me] = below = kl.where(places[0] < count, -1, places[0])
        for first in range(0, count, _STRIP):
            store_row(panel, (b, below, first), load_row(panel, (b, me, first), _STRIP))
            store_row(panel, (b, me, first), load_row(block, (me, first), _STRIP))


@kl.kernel
def _substitute(a: kl.In, x: kl.InOut, moved: kl.In | None, upper: bool) -> None:
    """Solves with a triangular block, for the first rows of x. If `moved` is given, the diagonal is ones."""
    b, i, lane, column = kl.group_id(0), kl.local_id(1), kl.local_id(2), kl.global_id(2)
    count, width, lanes = a.shape[1], kl.group_size(1), kl.group_size(2)
    block, solved = kl.shared((width, width + 1), a.dtype), kl.shared((width, lanes), a.dtype)
    for row in range(kl.local_index() // width, count, lanes):
        block[row, kl.local_index() % width] = kl.load(a, (b, row, kl.local_index() % width))
    own = kl.load(x, (b, kl.where(i < count, i, -1), column))
    value = own if moved is None else kl.load(x, (b, kl.load(moved, (b, 0, i), -1), column))
    kl.barrier()
    if moved is not None and i < count:
        kl.store(x, (b, moved[b, 1, i], column), own)
    for step in range(count):
        j = kl.where(upper, count - 1 - step, step)
        if i == j:
            value = solved[j, lane] = value / block[j, j] if moved is None else value
        kl.barrier()
        if kl.where(upper, i < j, j < i < count):
            value -= block[i, j] * solved[j, lane]
    if i < count:
        kl.store(x, (b, i, column), value)


def _solve_block(a: DispatchTensor, x: DispatchTensor, moved: DispatchTensor | None, upper: bool, width: int) -> None:
    lanes = min(8, a.device.properties.max_group_size // width)
    groups = (len(x), 1, -(-x.shape[2] // lanes))
    _substitute.launch(a, x, moved, upper, groups=groups, group=(1, width, lanes))


def _solve_in_place(a: DispatchTensor, x: DispatchTensor, upper: bool) -> None:
    width = panels.panel_width(a)
    for start in range(0, a.shape[1], width)[:: -1 if upper else 1]:
        here, rest = slice(start, start + width), slice(start) if upper else slice(start + width, None)
        _solve_block(a[:, here, here], x[:, here], None, upper, width)
        subtract_product(x[:, rest], a[:, rest, here], x[:, here])


def _eliminate(work: DispatchTensor, pivots: DispatchTensor) -> None:
    """Makes the square part upper triangular, and applies the same steps to the columns after it. L is not kept."""
    count, n, columns = work.shape
    width = panels.panel_width(work)
    moved = ops.empty((count, 2, width), dtypes.int32, device=work.device)
    for start in range(0, n, width):
        stop = min(start + width, n)
        here, group = slice(start, stop), max(min(128 if n <= 256 else 512, panels.largest_group(work)), width)
        each = power_above(-(-(n - start) // group))
        _lu_panel.launch(work[:, start:, here], pivots[:, here], moved, width, each, groups=count, group=group)
        if stop < columns:
            _solve_block(work[:, here, here], work[:, start:, stop:], moved[:, :, : stop - start], False, width)
            subtract_product(work[:, stop:, stop:], work[:, stop:, here], work[:, here, stop:])


@replayed
def _solve(a: DispatchTensor, b: DispatchTensor, failed: DispatchTensor) -> DispatchTensor:
    (count, n, k), width = b.shape, panels.panel_width(a)
    if n <= width:
        lanes, x = 1 if k == 1 else width, ops.empty_like(b)
        _lu_small.launch(a, b, x, failed, lanes, groups=(count, -(-k // lanes)), group=(1, width))
        return x
    work, pivots = panels.workspace(a, b), ops.empty((count, n), a.dtype, device=a.device)
    _eliminate(work, pivots)
    x = ops.asarray(work[:, :, n:], copy=True)
    _solve_in_place(work[:, :, :n], x, upper=True)
    failed[...] = ops.any(pivots == 0, axis=-1)
    return x


@implements(Primitives.solve, KERNELS)
def solve(a: DispatchTensor, b: DispatchTensor) -> DispatchTensor:
    """See the primitive."""
    failed = ops.empty((math.prod(a.shape[:-2]),), dtypes.int32, device=a.device)
    x = _solve(stacked(a), stacked(b), failed)
    refuse("solve", SINGULAR, failed, a)
    return unstacked(x, a)


@implements(Primitives.solve_triangular, KERNELS)
@replayed
def solve_triangular(a: DispatchTensor, b: DispatchTensor, upper: bool) -> DispatchTensor:
    """See the primitive."""
    x = ops.asarray(stacked(b), copy=True)
    _solve_in_place(stacked(a), x, upper)
    return unstacked(x, a)


@implements(Cores.pivots, KERNELS)
@replayed
def signed_pivots(a: DispatchTensor) -> DispatchTensor:
    """See `Cores.pivots`."""
    matrices, width = stacked(a), panels.panel_width(a)
    pivots = ops.empty(matrices.shape[:2], a.dtype, device=a.device)
    if a.shape[-1] <= width:
        _lu_small.launch(matrices, None, pivots, None, 0, groups=(len(pivots), 1), group=(1, width))
    else:
        _eliminate(panels.workspace(matrices), pivots)
    return unstacked(pivots, a)
