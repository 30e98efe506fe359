"""LU with partial pivoting, and triangular solves: right-looking, a panel at a time.

A small matrix keeps its rows in registers, and never swaps them there: a thread only notes where its row belongs.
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

_IN_FLIGHT = 8  # loads that a thread starts before it waits for the first


@kl.func
def _bid(value: Any, eligible: Any) -> Any:
    """An integer that is greatest for the best pivot. Its last bits name the thread, so one reduction finds both.

    NaN wins, so that it reaches the result.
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
    """For a matrix of one panel: the solution for `lanes` columns of `right`, or with none, the signed pivots.

    A thread has a row, and each step drops its first element. Row j of `upper` starts at U's diagonal.
    """
    b, me, width, n = kl.group_id(0), kl.local_index(), kl.group_size(1), a.shape[1]
    upper = kl.shared((1 if right is None else width, width), a.dtype)
    shown, solved = kl.shared(width, a.dtype), kl.shared(width, a.dtype)
    row, first, place, before = load_row(a, (b, me, 0), width), kl.group_id(1) * lanes, kl.where(me < n, n, -1), me
    sides = () if right is None else load_row(right, (b, me, first), lanes)
    for j in range(n):
        bid, at = _bid(row[0], place == n), 0 if right is None else j
        best = kl.group_max(bid)
        if bid == best:
            place = j
            store_row(upper, (at, 0), row)
            store_row(shown, (0,), sides)
            if right is None:  # each row that it overtakes changes the sign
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
def _better(best: Any, value: Any, row: Any) -> Any:
    """The (size, row) of a thread's best pivot so far. NaN wins, so that it reaches the result."""
    size = kl.where(kl.isnan(value), math.inf, size_of(value))
    return max(best[0], size), kl.where(size > best[0], row, best[1])


@kl.func
def _origin(swaps: Any, count: Any, row: Any) -> Any:
    """Where a row was before the swaps."""
    for j in range(count - 1, -1, -1):
        row = kl.where(row == j, swaps[j], kl.where(row == swaps[j], j, row))
    return row


@kl.kernel
def _lu_panel(panel: kl.InOut, pivots: kl.Out, moves: kl.Out, width: kl.Const[int], staged: kl.Const[bool]) -> None:
    """Factors a panel, given as its transpose. `moves` gets the swaps as independent copies, for `_substitute`."""
    b, me, step = kl.group_id(), kl.local_index(), kl.group_size()
    _, count, height = panel.shape
    work, own = (kl.shared((1, width, step + 1), panel.dtype), 0) if staged else (panel, b)
    top, swaps = kl.shared(width + _IN_FLIGHT, panel.dtype), kl.shared(width, dtypes.int32)
    if staged:
        for i in range(me // width, height, step // width):
            work[0, me % width, i] = kl.load(panel, (b, me % width, i))
    for c in range(me, width + _IN_FLIGHT, step):
        top[c] = 0
    kl.barrier()
    none = (kl.cast(-1, panel.dtype).real, height)
    best = none
    for i in range(me, height, step):
        best = _better(best, work[own, 0, i], i)
    for j in range(count):
        chosen = kl.group_min(kl.where(best[0] == kl.group_max(best[0]), best[1], height))
        if me < count:
            low = work[own, me, chosen]
            work[own, me, chosen] = work[own, me, j]
            work[own, me, j] = top[me] = low
            if me == j:
                swaps[j], pivots[b, j] = chosen, kl.where(chosen == j, low, -low)
        kl.barrier()
        pivot, best = top[j], none
        for i in range(me + kl.where(me > j, 0, step), height, step):
            value = work[own, j, i]
            # A GPU's division is not exact, and equal rows must cancel.
            work[own, j, i] = factor = kl.where(pivot == 0, 0, kl.where(value == pivot, 1, value / pivot))
            for first in range(j + 1, count, _IN_FLIGHT):
                row = [kl.load(work, (own, first + c, i)) - factor * top[first + c] for c in range(_IN_FLIGHT)]
                for c in kl.unroll(_IN_FLIGHT):
                    kl.store(work, (own, first + c, i), row[c])
                if first == j + 1:
                    best = _better(best, row[0], i)
    kl.barrier()
    if staged:
        for i in range(me // width, height, step // width):
            kl.store(panel, (b, me % width, i), work[0, me % width, i])
    if me < count:
        moves[b, 0, me] = _origin(swaps, count, me)
        moves[b, 1, me] = kl.where(swaps[me] < count, -1, swaps[me])
        moves[b, 2, me] = _origin(swaps, count, swaps[me])


@kl.kernel
def _substitute(a: kl.In, x: kl.InOut, moves: kl.In | None, upper: bool) -> None:
    """Solves with a triangular block, for the first rows of x. After `moves`, its diagonal counts as ones."""
    b, i, lane, column = kl.group_id(0), kl.local_id(1), kl.local_id(2), kl.global_id(2)
    count, width, lanes = a.shape[1], kl.group_size(1), kl.group_size(2)
    block, solved = kl.shared((width, width + 1), a.dtype), kl.shared((width, lanes), a.dtype)
    for row in range(kl.local_index() // width, count, lanes):
        block[row, kl.local_index() % width] = kl.load(a, (b, row, kl.local_index() % width))
    source = i if moves is None else kl.load(moves, (b, 0, i))
    value = kl.load(x, (b, kl.where(i < count, source, -1), column))
    displaced = value if moves is None else kl.load(x, (b, kl.load(moves, (b, 2, i), -1), column))
    kl.barrier()
    if moves is not None and i < count:
        kl.store(x, (b, moves[b, 1, i], column), displaced)
    for step in range(count):
        j = kl.where(upper, count - 1 - step, step)
        if i == j:
            value = solved[j, lane] = value / block[j, j] if moves is None else value
        kl.barrier()
        if kl.where(upper, i < j, j < i < count):
            value -= block[i, j] * solved[j, lane]
    if i < count:
        kl.store(x, (b, i, column), value)


def _solve_block(a: DispatchTensor, x: DispatchTensor, moves: DispatchTensor | None, upper: bool, width: int) -> None:
    lanes = 1 if x.shape[2] == 1 else min(8, a.device.properties.max_group_size // width)
    groups = (len(x), 1, -(-x.shape[2] // lanes))
    _substitute.launch(a, x, moves, upper, groups=groups, group=(1, width, lanes))


def _solve_in_place(a: DispatchTensor, x: DispatchTensor, upper: bool) -> None:
    width = panels.panel_width(a)
    for start in range(0, a.shape[1], width)[:: -1 if upper else 1]:
        here, rest = slice(start, start + width), slice(start) if upper else slice(start + width, None)
        _solve_block(a[:, here, here], x[:, here], None, upper, width)
        subtract_product(x[:, rest], a[:, rest, here], x[:, here])


def _factor_panel(panel: DispatchTensor, pivots: DispatchTensor, moves: DispatchTensor, width: int) -> None:
    count, height, _ = panel.shape
    group = width if height <= width else min(max(power_above(height), 128), panels.largest_group(panel))
    room = panel.device.properties.max_shared_bytes // panel.dtype.itemsize
    if height <= group and (width + 2) * (group + 1) <= room:
        _lu_panel.launch(panel.mT, pivots, moves, width, True, groups=count, group=group)
    else:  # neighbouring threads have neighbouring rows, which the copy puts side by side
        columns = ops.asarray(panel.mT, copy=True)
        _lu_panel.launch(columns, pivots, moves, width, False, groups=count, group=group)
        panel[...] = columns.mT


def _eliminate(work: DispatchTensor, pivots: DispatchTensor) -> None:
    """Makes the square part upper triangular, and applies the same steps to the columns after it. L is not kept."""
    count, n, columns = work.shape
    width = panels.panel_width(work)
    moves = ops.empty((count, 3, width), dtypes.int32, device=work.device)
    for start in range(0, n, width):
        stop = min(start + width, n)
        here = slice(start, stop)
        _factor_panel(work[:, start:, here], pivots[:, here], moves, width)
        if stop < columns:
            _solve_block(work[:, here, here], work[:, start:, stop:], moves[:, :, : stop - start], False, width)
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
