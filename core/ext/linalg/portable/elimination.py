"""Cholesky, LU with partial pivoting, and triangular solves: right-looking, a panel at a time."""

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
from ext.linalg.portable.panels import IN_FLIGHT, conj, size_of, stacked, subtract_product, unstacked
from ext.linalg.primitives import NOT_DEFINITE, SINGULAR, Cores, Primitives, adjoint, refuse


@kl.kernel
def _cholesky_panel(a: kl.In, out: kl.Out, failed: kl.Out, width: kl.Const[int]) -> None:
    """A thread has a row. Every group factors the diagonal block again, above its own share of the rows."""
    b, part, me, height = kl.group_id(0), kl.group_id(1), kl.local_index(), kl.group_size(1)
    rows, column, shift = kl.shared((height, width + 1), a.dtype), me % width, part * (height - width)
    for i in range(me // width, height, height // width):
        rows[i, column] = kl.load(a, (b, kl.where(i < width, i, i + shift), column))
    kl.barrier()
    root = diagonal = rows[me, column].real
    for j in range(a.shape[2]):
        value, pivot = rows[me, j], rows[j, j].real
        for k in range(j):
            other = rows[j, k]
            value -= rows[me, k] * conj(other)
            pivot -= (other * conj(other)).real
        root = kl.where(0 < pivot < math.inf, kl.sqrt(pivot), math.nan)  # NaN reaches every later pivot
        diagonal = kl.where(me == j, root, diagonal)
        if me > j:
            rows[me, j] = value / root
        kl.barrier()
    for i in range(kl.where(part == 0, 0, width) + me // width, height, height // width):
        value = kl.where(i > column, rows[i, column], 0)
        if i != column:
            kl.store(out, (b, kl.where(i < width, i, i + shift), column), value)
    if part == 0 and me < a.shape[2]:
        out[b, me, me] = diagonal
        failed[b] = kl.cast(kl.isnan(root), failed.dtype)


@replayed
def _cholesky(a: DispatchTensor, failed: DispatchTensor) -> DispatchTensor:
    (count, n, _), width = a.shape, panels.panel_width(a)
    if n <= width:
        _cholesky_panel.launch(a, out := ops.empty_like(a), failed, width, groups=(count, 1), group=(1, width))
        return out
    work, out = panels.workspace(a), ops.zeros_like(a)
    for start in range(0, n, width):
        here, rest = slice(start, start + width), slice(start + width, None)
        groups = (count, max((n - start - 1) // width, 1))
        _cholesky_panel.launch(
            work[:, start:, here], out[:, start:, here], failed, width, groups=groups, group=(1, 2 * width)
        )
        subtract_product(work[:, rest, rest], out[:, rest, here], adjoint(out[:, rest, here]), lower=True)
    return out


@implements(Primitives.cholesky, KERNELS)
def cholesky(a: DispatchTensor) -> DispatchTensor:
    """See the primitive."""
    failed = ops.empty(math.prod(a.shape[:-2]), dtypes.int32, device=a.device)
    out = _cholesky(stacked(a), failed)
    refuse("cholesky", NOT_DEFINITE, ops.reshape(failed, a.shape[:-2]))
    return unstacked(out, a)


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


@kl.func
def _staged(panel: Any, b: Any, width: int) -> Any:
    """A panel's transpose in shared memory, with room for a row for each thread."""
    me, step = kl.local_index(), kl.group_size(None)
    work = kl.shared((1, width, step + 1), panel.dtype)
    for i in range(me // width, panel.shape[2], step // width):
        work[0, me % width, i] = kl.load(panel, (b, me % width, i))
    return work


@kl.func
def _factor(work: Any, own: Any, count: Any, height: Any, width: int) -> Any:
    """Overwrites `work[own]`, a panel's transpose, with L and U. It returns the row that each step swapped in."""
    me, step = kl.local_index(), kl.group_size(None)
    top, swaps = kl.shared(width + IN_FLIGHT, work.dtype), kl.shared(width, dtypes.int32)
    for c in range(me, width + IN_FLIGHT, step):
        top[c] = 0
    kl.barrier()
    none = (kl.cast(-1, work.dtype).real, height)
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
                swaps[j] = chosen
        kl.barrier()
        pivot, best = top[j], none
        for i in range(me + kl.where(me > j, 0, step), height, step):
            value = work[own, j, i]
            # A GPU's division is not exact, and equal rows must cancel.
            work[own, j, i] = factor = kl.where(pivot == 0, 0, kl.where(value == pivot, 1, value / pivot))
            for first in range(j + 1, count, IN_FLIGHT):
                row = [kl.load(work, (own, first + c, i)) - factor * top[first + c] for c in range(IN_FLIGHT)]
                for c in kl.unroll(IN_FLIGHT):
                    kl.store(work, (own, first + c, i), row[c])
                if first == j + 1:
                    best = _better(best, row[0], i)
    kl.barrier()
    return swaps


@kl.kernel
def _lu_panel(panel: kl.InOut, pivots: kl.Out, moves: kl.Out, width: kl.Const[int], staged: kl.Const[bool]) -> None:
    """Factors a panel, given as its transpose. `moves` gets the swaps as independent copies, for `_substitute`."""
    b, me, step = kl.group_id(), kl.local_index(), kl.group_size()
    _, count, height = panel.shape
    work, own = (_staged(panel, b, width), 0) if staged else (panel, b)
    swaps = _factor(work, own, count, height, width)
    if staged:
        for i in range(me // width, height, step // width):
            kl.store(panel, (b, me % width, i), work[0, me % width, i])
    if me < count:
        pivots[b, me] = kl.where(swaps[me] == me, work[own, me, me], -work[own, me, me])
        moves[b, 0, me] = _origin(swaps, count, me)
        moves[b, 1, me] = kl.where(swaps[me] < count, -1, swaps[me])
        moves[b, 2, me] = _origin(swaps, count, swaps[me])


@kl.kernel
def _solve_small(a: kl.In, right: kl.In, x: kl.Out, failed: kl.Out, lanes: kl.Const[int]) -> None:
    """All of a solve, for a matrix of one panel, given as its transpose. A group factors it for `lanes` columns."""
    b, me, width, n = kl.group_id(0), kl.local_index(), kl.group_size(1), a.shape[1]
    work, sides, order = _staged(a, b, width), kl.shared((width, lanes), a.dtype), kl.shared(width, dtypes.int32)
    order[me] = _origin(_factor(work, 0, n, n, width), n, me)
    kl.barrier()
    lane, part, parts = me % lanes, me // lanes, width // lanes
    column, singular = kl.group_id(1) * lanes + lane, False
    for i in range(part, n, parts):
        sides[i, lane] = kl.load(right, (b, order[i], column))
    for j in range(n):
        kl.barrier()
        known = sides[j, lane]
        for i in range(j + 1 + part, n, parts):
            sides[i, lane] -= work[0, j, i] * known
    for j in range(n - 1, -1, -1):
        kl.barrier()
        known, singular = sides[j, lane] / work[0, j, j], singular or work[0, j, j] == 0
        if part == 0:
            kl.store(x, (b, j, column), known)
        for i in range(part, j, parts):
            sides[i, lane] -= work[0, j, i] * known
    if kl.global_id(1) == 0:
        failed[b] = kl.cast(singular, failed.dtype)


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
        _solve_small.launch(a.mT, b, x, failed, lanes, groups=(count, -(-k // lanes)), group=(1, width))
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
    failed = ops.empty(math.prod(a.shape[:-2]), dtypes.int32, device=a.device)
    x = _solve(stacked(a), stacked(b), failed)
    refuse("solve", SINGULAR, ops.reshape(failed, a.shape[:-2]))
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
    work = panels.workspace(stacked(a))
    _eliminate(work, pivots := ops.empty(work.shape[:2], a.dtype, device=a.device))
    return unstacked(pivots, a)
