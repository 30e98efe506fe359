"""Hermitian eigenvalues and the SVD, by Jacobi's methods.

One kernel diagonalises small Hermitian blocks in shared memory. A larger matrix is cut into bands of rows, which meet
in pairs, as at a tournament. For `eigh` the kernel gets each pair's diagonal block. For the SVD it gets their Gram
matrix, formed anew each round so that small singular values are not lost. Matrix products apply its rotations.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ext import dtypes, ops
from ext import lang as kl
from ext.dispatch import memory
from ext.dispatch.declare import implements
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DispatchTensor
from ext.lang.recording import replayed
from ext.linalg.portable import panels
from ext.linalg.portable.panels import conj, stacked, unstacked
from ext.linalg.primitives import Cores, Primitives, adjoint, any_on_host, identity, refuse

_MAX_SWEEPS = 60  # convergence is quadratic, and takes about ten
_LINES = 16
_INNER_SWEEPS = 2  # of a block that later rounds will disturb again


@kl.func
def _pair(seat: Any, turn: Any, count: Any) -> Any:
    """Who meets at a seat in one turn of a round-robin among `count`. Further seats get the indices past those."""
    last = count - 1
    p, q = turn + seat, turn - seat
    p, q = kl.where(p < last, p, p - last), kl.where(seat == 0, last, kl.where(q < 0, q + last, q))
    return kl.where(2 * seat < count, p, 2 * seat), kl.where(2 * seat < count, q, 2 * seat + 1)


@kl.func
def _changes(x: Any, y: Any, sine: Any, versine: Any) -> Any:
    """What a rotation adds to two numbers. A small one's cosine would round to 1, and lengthen the vectors."""
    return -(sine * y + versine * x), conj(sine) * x - versine * y


@kl.func
def _rotated(x: Any, y: Any, sine: Any, versine: Any) -> Any:
    dx, dy = _changes(x, y, sine, versine)
    return x + dx, y + dy


@kl.func
def _exceeds(a: Any, p: Any, q: Any, tolerance: Any, unit: Any, negligible: Any) -> Any:
    """Whether an element matters beside its two diagonal ones, or beside `unit` if they are smaller."""
    size, first, second = abs(a[p, q]), abs(a[p, p].real), abs(a[q, q].real)
    return size > tolerance * max(kl.sqrt(first) * kl.sqrt(second), unit) and size > negligible


@kl.kernel
def _diagonalise(
    blocks: kl.In,
    values: kl.Out,
    turns: kl.Out | None,
    unsettled: kl.InOut,
    sweeps: int,
    tolerance: float,
    unit: float,
    eps: float,
) -> None:
    """Finds G - I, where G A G^H is diagonal. It marks a matrix if its block was not so to within `tolerance`.

    A thread has the two columns of one pair, and the rows of a few pairs. Two lines of threads that make up a subgroup
    take rows far enough apart to lie in different banks.
    """
    b, block, line, column = kl.group_id(0), kl.group_id(1), kl.local_id(2), kl.local_id(3)
    lines, half, n, real = kl.group_size(2), kl.group_size(3), blocks.shape[2], values.dtype
    a, g = [kl.shared((2 * half, 2 * half + 2), blocks.dtype) for _ in range(2)]
    sines, versines, shifts = kl.shared(half, blocks.dtype), kl.shared(half, real), kl.shared(half, real)
    rows = [line % 2 * (half // 2) + line // 2 + k * (lines // 2) for k in range(half // lines)]
    places = [(row + i, column + j) for row in rows for i in (0, half) for j in (0, half)]
    for i, j in places:
        a[i, j], g[i, j] = kl.load(blocks, (b, block, i, j)), 0
    kl.barrier()
    negligible, count = kl.cast(eps, real) ** 4, n + n % 2
    if any(i > j and _exceeds(a, i, j, tolerance, unit, negligible) for i, j in places):
        unsettled[b] = 1
    for _ in range(sweeps):
        busy = any(i > j and _exceeds(a, i, j, eps, 0.0, negligible) for i, j in places)
        if kl.group_max(kl.cast(busy, dtypes.int32)) == 0:
            break
        for turn in range(count - 1):
            u, v = _pair(column, turn, count)
            if line == 0:
                size, gap = abs(a[u, v]), a[v, v].real - a[u, u].real
                needed = _exceeds(a, u, v, eps / 2, 0.0, negligible / 2)
                tangent = kl.where(needed, 2 * size / (gap + kl.copysign(kl.hypot(gap, 2 * size), gap)), 0)
                cosine = kl.rsqrt(1 + tangent * tangent)
                sine = tangent * cosine
                sines[column] = kl.where(needed, a[u, v] / size * sine, 0)
                versines[column], shifts[column] = sine * sine / (1 + cosine), tangent * size
            kl.barrier()
            right = conj(sines[column]), versines[column]
            for row in rows:
                (p, q), left = _pair(row, turn, count), (sines[row], versines[row])
                if row != column:
                    (pu, qu), (pv, qv) = _rotated(a[p, u], a[q, u], *left), _rotated(a[p, v], a[q, v], *left)
                    (a[p, u], a[p, v]), (a[q, u], a[q, v]) = _rotated(pu, pv, *right), _rotated(qu, qv, *right)
                else:
                    a[p, p], a[q, q] = a[p, p].real - shifts[row], a[q, q].real + shifts[row]
                    a[p, q] = a[q, p] = 0
                if turns is not None:
                    for j in (column, column + half):
                        x, y = g[p, j], g[q, j]
                        dx, dy = _changes(x + (p == j), y + (q == j), *left)
                        g[p, j], g[q, j] = x + dx, y + dy
            kl.barrier()
    for i, j in places:
        if turns is not None:
            kl.store(turns, (b, block, i, j), g[i, j])
        if i == j:
            kl.store(values, (b, block, i), a[i, i].real)


def _rotations(
    blocks: DispatchTensor, unsettled: DispatchTensor, width: int, unit: float, n: int, vectors: bool = True
) -> tuple[DispatchTensor, Any]:
    """The eigenvalues of [batch, pairs, w, w], and G - I. They come from matrices of order n."""
    count, pairs = blocks.shape[:2]
    values = ops.empty(blocks.shape[:3], dtypes.component(blocks.dtype), device=blocks.device)
    turns, eps = ops.empty_like(blocks) if vectors else None, ops.finfo(blocks).eps
    sweeps, tolerance = _INNER_SWEEPS if pairs > 1 else _MAX_SWEEPS, 4 * math.sqrt(max(n, 16)) * eps
    sizes: Any = {"groups": (count, pairs, 1, 1), "group": (1, 1, min(width // 2, _LINES), width // 2)}
    _diagonalise.launch(blocks, values, turns, unsettled, sweeps, tolerance, unit, eps, **sizes)
    return values, turns


@kl.kernel
def _reseat(x: kl.In, out: kl.Out, half: int, conjugate: bool) -> None:
    """All bands but the first move one place round a ring, so that each meets every other and ends where it began."""
    b, i, j = kl.global_id(0), kl.global_id(1), kl.global_id(2)
    band, last = i // half, x.shape[1] // half - 1
    source = kl.where(
        band % 2 == 0, kl.where(band == 2, 1, max(band - 2, 0)), kl.where(band == last, last - 1, band + 2)
    )
    value = x[b, source * half + i % half, j]
    out[b, i, j] = kl.where(conjugate, conj(value), value)


def _in_pairs(x: DispatchTensor, width: int) -> DispatchTensor:
    return ops.reshape(x, (len(x), -1, min(width, x.shape[1]), x.shape[2]))


def _turn(turns: DispatchTensor, x: DispatchTensor, out: DispatchTensor, conjugate: bool = False) -> None:
    """Rotate the rows of each pair of bands, and seat them in `out` for the next round."""
    width = turns.shape[-1]
    changes = ops.reshape(turns @ _in_pairs(x, width), x.shape)
    if turns.shape[1] == 1:
        x += changes
    else:
        _reseat.launch(x + changes, out, width // 2, conjugate, threads=x.shape)


def _padded(x: DispatchTensor, rows: int, columns: int) -> DispatchTensor:
    """No rotation ever mixes a row of zeros with another."""
    out = ops.zeros((len(x), rows, columns), x.dtype, device=x.device)
    out[:, : x.shape[1], : x.shape[2]] = x
    return out


def _converge(name: str, like: DispatchTensor, rounds: int, play: Callable[[DispatchTensor], None]) -> None:
    """Play whole tournaments, until one finds every block nearly diagonal."""
    unsettled = ops.empty(math.prod(like.shape[:-2]), dtypes.int32, device=like.device)
    for _ in range(_MAX_SWEEPS):
        unsettled[...] = 0
        for _ in range(rounds):
            play(unsettled)
        if like.device.backend == "meta" or not any_on_host(unsettled):
            return
    refuse(name, "did not converge", ops.reshape(unsettled, like.shape[:-2]))


def _polished(rows: DispatchTensor) -> DispatchTensor:
    """One Newton-Schulz step takes out the rounding errors that many rotations leave in orthonormal rows."""
    return rows + (identity(rows, rows.shape[1]) - rows @ adjoint(rows)) @ rows / 2


@replayed
def _eigh_round(a: DispatchTensor, rows: DispatchTensor, unsettled: DispatchTensor, width: int) -> None:
    count, n, _ = a.shape
    blocks = memory.view(a, (count, n // width, width, width), (n * n, width * (n + 1), n, 1))
    _, turns = _rotations(blocks, unsettled, width, 1.0, n)
    _turn(turns, a, a.mT, conjugate=True)
    _turn(turns, a, a)
    _turn(turns, rows, rows)


@implements(Cores.eigh, KERNELS)
def eigh(a: DispatchTensor, vectors: bool) -> tuple[DispatchTensor, ...]:
    """See `Cores.eigh`."""
    matrices, n, width = stacked(a), a.shape[-1], panels.panel_width(a)
    if n <= width:
        unused = ops.empty(len(matrices), dtypes.int32, device=a.device)
        values, rows = _rotations(matrices[:, None], unused, width, 1.0, n, vectors)
        values, rows = values[:, 0], rows[:, 0] + identity(matrices, n) if vectors else None
    else:
        size = n + -n % width
        work, rows = _padded(matrices, size, size), _padded(identity(matrices, n), size, n)
        _converge("eigh", a, 2 * size // width - 1, lambda unsettled: _eigh_round(work, rows, unsettled, width))
        rows = _polished(rows[:, :n])
        values = ops.real(ops.vecdot(rows, rows @ matrices))
    if not vectors:
        return (unstacked(ops.sort(values), a),)
    order = ops.argsort(values)
    values, rows = ops.take_along_axis(values, order), ops.take_along_axis(rows, order[..., None], axis=1)
    return unstacked(values, a), unstacked(adjoint(rows), a)


@replayed
def _svd_round(x: DispatchTensor, unsettled: DispatchTensor, width: int, n: int) -> None:
    bands = _in_pairs(x, width)[..., :n]
    _turn(_rotations(bands @ adjoint(bands), unsettled, width, ops.finfo(x).eps ** 2, n)[1], x, x)


def _tall_svd(a: DispatchTensor, vectors: bool, full: bool) -> tuple[DispatchTensor, ...]:
    """With A = Q R, and G such that the rows of G R are orthogonal: U = Q G^H, and those rows are S V^H."""
    (m, n), width = a.shape[-2:], panels.panel_width(a)
    q, r = Primitives.qr(stacked(a), vectors and full)
    size = n if n <= width else n + -n % width
    x = _padded(r[:, :n], size, 2 * n if vectors else n)
    if vectors:
        x[:, :n, n:] = identity(x, n)
    _converge("svd", a, 2 * -(-n // width) - 1, lambda unsettled: _svd_round(x, unsettled, width, n))
    rows = x[:, :n, :n]
    lengths = ops.sqrt(ops.real(ops.vecdot(rows, rows)))
    if not vectors:
        return (ops.sort(lengths, descending=True),)
    order = ops.argsort(lengths, descending=True)
    x = ops.take_along_axis(x[:, :n], order[..., None], axis=1)
    # Dividing the rows by their lengths would not give an orthonormal basis where some are zero, or only noise.
    v, triangle = Primitives.qr(adjoint(x[:, :, :n]), False)
    diagonal = memory.view(triangle, (len(x), n, 1), (triangle.strides[0], sum(triangle.strides[1:]), 1))
    u = q[:, :, :n] @ adjoint(_polished(x[:, :, n:]) if n > width else x[:, :, n:])
    u = ops.concat([u, q[:, :, n:]], axis=2) if full and m > n else u
    return ops.take_along_axis(lengths, order), u, ops.where(ops.real(diagonal) < 0, -1.0, 1.0) * adjoint(v)


@implements(Cores.svd, KERNELS)
def svd(a: DispatchTensor, vectors: bool, full: bool) -> tuple[DispatchTensor, ...]:
    """See `Cores.svd`."""
    wide = a.shape[-2] < a.shape[-1]
    values, *bases = _tall_svd(a.mT if wide else a, vectors, full)
    return tuple(unstacked(each, a) for each in (values, *([basis.mT for basis in bases[::-1]] if wide else bases)))
