"""Hermitian eigenvalues and the SVD, by Jacobi's methods.

A small matrix takes one kernel, in shared memory. A larger one is split into bands of rows, which are paired in
round-robin order. For `eigh`, each pair's diagonal block is diagonalised. For the SVD it is the pair's Gram matrix,
which is recomputed each round so that small singular values are not lost. Matmuls apply the rotations.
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
from ext.linalg.portable.panels import conj, load_row, stacked, store_row, unstacked
from ext.linalg.primitives import Cores, Primitives, adjoint, any_on_host, identity, refuse

_MAX_SWEEPS = 60  # convergence is quadratic, and takes about ten
_INNER_SWEEPS = 2  # for a block that later rounds will change again


@kl.func
def _pair(seat: Any, round_number: Any, count: Any) -> Any:
    """The pair at one seat, in one round of a round-robin among `count`. Further seats get indices past `count`."""
    last = count - 1
    p, q = round_number + seat, round_number - seat
    p, q = kl.where(p < last, p, p - last), kl.where(seat == 0, last, kl.where(q < 0, q + last, q))
    return kl.where(2 * seat < count, p, 2 * seat), kl.where(2 * seat < count, q, 2 * seat + 1)


@kl.func
def _rotation(first: Any, second: Any, between: Any, needed: Any) -> Any:
    """The sine and the versine that diagonalise a Hermitian 2x2 matrix, and how far that moves its diagonal."""
    size, gap = abs(between), second - first
    tangent = kl.where(needed, 2 * size / (gap + kl.copysign(kl.hypot(gap, 2 * size), gap)), 0)
    cosine = kl.rsqrt(1 + tangent * tangent)
    sine = tangent * cosine
    return kl.where(needed, between / size * sine, 0), sine * sine / (1 + cosine), tangent * size


@kl.func
def _changes(x: Any, y: Any, sine: Any, versine: Any) -> Any:
    """What a rotation adds to two numbers.

    Applying a small one directly would round its cosine to 1, and grow vectors.
    """
    return -(sine * y + versine * x), conj(sine) * x - versine * y


@kl.func
def _rotated(x: Any, y: Any, sine: Any, versine: Any) -> Any:
    dx, dy = _changes(x, y, sine, versine)
    return x + dx, y + dy


@kl.func
def _exceeds(a: Any, p: Any, q: Any, tolerance: Any, unit: Any, negligible: Any) -> Any:
    """Whether an element is significant relative to its two diagonal ones, or to `unit` if those are smaller."""
    size, first, second = abs(a[p, q]), abs(a[p, p].real), abs(a[q, q].real)
    return size > tolerance * max(kl.sqrt(first) * kl.sqrt(second), unit) and size > negligible


@kl.kernel(unchecked=True)
def _diagonalise(
    blocks: kl.In,
    values: kl.Out,
    rotations: kl.Out | None,
    unsettled: kl.InOut,
    sweeps: int,
    tolerance: float,
    unit: float,
    eps: float,
) -> None:
    """Finds G - I, where G A G^H is diagonal. It flags a matrix whose block was not already diagonal to `tolerance`.

    A thread holds the two rows of one pair and the two columns of another. The two lines of threads in a subgroup take
    rows in different shared-memory banks.
    """
    b, block, line, column = kl.group_id(0), kl.group_id(1), kl.local_id(2), kl.local_id(3)
    half, n, real = kl.group_size(3), blocks.shape[2], values.dtype
    a, g = [kl.shared((2 * half, 2 * half + 2), blocks.dtype) for _ in range(2)]
    sines, versines, shifts = kl.shared(half, blocks.dtype), kl.shared(half, real), kl.shared(half, real)
    row = line % 2 * (half // 2) + line // 2
    places = [(row + i, column + j) for i in (0, half) for j in (0, half)]
    for i, j in places:  # products leave a skew part, which no rotation could remove
        a[i, j], g[i, j] = (kl.load(blocks, (b, block, i, j)) + conj(kl.load(blocks, (b, block, j, i)))) / 2, 0
    kl.barrier()
    negligible, count = kl.cast(eps, real) ** 4, n + n % 2
    if any(i > j and _exceeds(a, i, j, tolerance, unit, negligible) for i, j in places):
        unsettled[b] = 1
    for _ in range(sweeps):
        busy = any(i > j and _exceeds(a, i, j, eps, 0.0, negligible) for i, j in places)
        if kl.group_max(kl.cast(busy, dtypes.int32)) == 0:
            break
        for round_number in range(count - 1):
            (p, q), (u, v) = _pair(row, round_number, count), _pair(column, round_number, count)
            if line == 0:
                needed = _exceeds(a, u, v, eps / 2, 0.0, negligible / 2)
                sines[column], versines[column], shifts[column] = _rotation(a[u, u].real, a[v, v].real, a[u, v], needed)
            kl.barrier()
            left, right = (sines[row], versines[row]), (conj(sines[column]), versines[column])
            if row != column:
                (pu, qu), (pv, qv) = _rotated(a[p, u], a[q, u], *left), _rotated(a[p, v], a[q, v], *left)
                (a[p, u], a[p, v]), (a[q, u], a[q, v]) = _rotated(pu, pv, *right), _rotated(qu, qv, *right)
            else:
                a[p, p], a[q, q] = a[p, p].real - shifts[row], a[q, q].real + shifts[row]
                a[p, q] = a[q, p] = 0
            if rotations is not None:
                for j in (column, column + half):
                    x, y = g[p, j], g[q, j]
                    dx, dy = _changes(x + (p == j), y + (q == j), *left)
                    g[p, j], g[q, j] = x + dx, y + dy
            kl.barrier()
    for i, j in places:
        if rotations is not None:
            kl.store(rotations, (b, block, i, j), g[i, j])
        if i == j:
            kl.store(values, (b, block, i), a[i, i].real)


def _rotations(
    blocks: DispatchTensor, unsettled: DispatchTensor, width: int, unit: float, n: int, vectors: bool = True
) -> tuple[DispatchTensor, Any]:
    """The eigenvalues of [batch, pairs, w, w], and G - I. They come from matrices of order n."""
    count, pairs = blocks.shape[:2]
    values = ops.empty(blocks.shape[:3], dtypes.component(blocks.dtype), device=blocks.device)
    rotations, eps = ops.empty_like(blocks) if vectors else None, ops.finfo(blocks).eps
    sweeps, tolerance = _INNER_SWEEPS if pairs > 1 else _MAX_SWEEPS, 4 * math.sqrt(max(n, 16)) * eps
    sizes: Any = {"groups": (count, pairs, 1, 1), "group": (1, 1, width // 2, width // 2)}
    _diagonalise.launch(blocks, values, rotations, unsettled, sweeps, tolerance, unit, eps, **sizes)
    return values, rotations


@kl.kernel
def _reseat(x: kl.In, out: kl.Out, half: int, conjugate: bool) -> None:
    """Rotate all bands but the first by one place, so that each meets every other and ends where it began."""
    b, i, j = kl.global_id(0), kl.global_id(1), kl.global_id(2)
    band, last = i // half, x.shape[1] // half - 1
    source = kl.where(
        band % 2 == 0, kl.where(band == 2, 1, max(band - 2, 0)), kl.where(band == last, last - 1, band + 2)
    )
    value = x[b, source * half + i % half, j]
    out[b, i, j] = kl.where(conjugate, conj(value), value)


def _in_pairs(x: DispatchTensor, width: int) -> DispatchTensor:
    return ops.reshape(x, (len(x), -1, min(width, x.shape[1]), x.shape[2]))


def _rotate_bands(rotations: DispatchTensor, x: DispatchTensor, out: DispatchTensor, conjugate: bool = False) -> None:
    """Rotate the rows of each pair of bands, and place them in `out` for the next round."""
    width = rotations.shape[-1]
    changes = ops.reshape(rotations @ _in_pairs(x, width), x.shape)
    if rotations.shape[1] == 1:
        x += changes
    else:
        _reseat.launch(x + changes, out, width // 2, conjugate, threads=x.shape)


def _padded(x: DispatchTensor, rows: int, columns: int) -> DispatchTensor:
    """Pad with zeros. No rotation ever mixes a row of zeros with another row."""
    out = ops.zeros((len(x), rows, columns), x.dtype, device=x.device)
    out[:, : x.shape[1], : x.shape[2]] = x
    return out


def _converge(name: str, like: DispatchTensor, rounds: int, play: Callable[[DispatchTensor], None]) -> None:
    """Run whole sweeps, until one finds every block nearly diagonal."""
    unsettled = ops.empty(math.prod(like.shape[:-2]), dtypes.int32, device=like.device)
    for _ in range(_MAX_SWEEPS):
        unsettled[...] = 0
        for _ in range(rounds):
            play(unsettled)
        if like.device.backend == "meta" or not any_on_host(unsettled):
            return
    refuse(name, "did not converge", unsettled, like)


def _polished(rows: DispatchTensor) -> DispatchTensor:
    """One Newton-Schulz step removes the rounding errors that many rotations leave in orthonormal rows."""
    return rows + (identity(rows, rows.shape[1]) - rows @ adjoint(rows)) @ rows / 2


@replayed
def _eigh_round(a: DispatchTensor, rows: DispatchTensor, unsettled: DispatchTensor, width: int) -> None:
    count, n, _ = a.shape
    blocks = memory.view(a, (count, n // width, width, width), (n * n, width * (n + 1), n, 1))
    _, rotations = _rotations(blocks, unsettled, width, 1.0, n)
    _rotate_bands(rotations, a, a.mT, conjugate=True)
    _rotate_bands(rotations, a, a)
    _rotate_bands(rotations, rows, rows)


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


@kl.func
def _square(x: Any) -> Any:
    return (x * conj(x)).real


@kl.kernel(unchecked=True)
def _orthogonalise(
    a: kl.In,
    values: kl.Out,
    rotations: kl.Out | None,
    units: kl.Out | None,
    flags: kl.Out,
    tolerance: float,
    eps: float,
) -> None:
    """Hestenes' one-sided method: G A has orthogonal rows. It gives their norms, G, and the normalised rows.

    The longest row comes first. A line of threads holds a pair of rows. `flags` gets whether the method did not
    converge, and whether a row is too short to have a direction.
    """
    b, seat, lane, half, lanes = kl.group_id(0), kl.local_id(1), kl.local_id(2), kl.group_size(1), kl.group_size(2)
    n, width, real = a.shape[1], 2 * half, values.dtype
    x, sums = kl.shared((width, 2 * width + 4), a.dtype), kl.shared((half, 3, lanes), a.dtype)
    each, negligible, count = width // lanes, kl.cast(eps, real) ** 4, n + n % 2
    start, busy = lane * each, 0
    for i in (seat, seat + half):
        store_row(x, (i, start), load_row(a, (b, i, start), each))
        store_row(x, (i, width + start), [kl.cast(start + k == i, a.dtype) for k in range(each)])
    kl.barrier()
    for _ in range(_MAX_SWEEPS):
        turned = False
        for round_number in range(count - 1):
            p, q = _pair(seat, round_number, count)
            pairs = tuple(zip(load_row(x, (p, start), each), load_row(x, (q, start), each)))
            for k, part in enumerate(zip(*[(_square(u), _square(v), u * conj(v)) for u, v in pairs])):
                sums[seat, k, lane] = sum(part)
            kl.barrier()
            first, second, between = [sum(load_row(sums, (seat, k, 0), lanes)) for k in range(3)]
            bound = tolerance * kl.sqrt(first.real) * kl.sqrt(second.real)
            if abs(between) > bound and min(first.real, second.real) > negligible:
                (sine, versine, _), turned = _rotation(first.real, second.real, between, True), True
                for at in (start,) if rotations is None else (start, width + start):
                    pairs = tuple(zip(load_row(x, (p, at), each), load_row(x, (q, at), each)))
                    for i, new in zip((p, q), zip(*[_rotated(u, v, sine, versine) for u, v in pairs])):
                        store_row(x, (i, at), new)
            kl.barrier()
        busy = kl.group_max(kl.cast(turned, dtypes.int32))
        if busy == 0:
            break
    for k in kl.unroll(2):
        sums[seat, k, lane] = sum([_square(u) for u in load_row(x, (seat + k * half, start), each)])
    kl.barrier()
    squares = kl.shared(width, real)
    if lane < 2:
        squares[seat + lane * half] = sum(load_row(sums, (seat, lane, 0), lanes)).real
    kl.barrier()
    for i in (seat, seat + half):
        own, rank = squares[i], 0
        for k in range(n):
            rank += squares[k] > own or (squares[k] == own and k < i)
        if i < n and lane == 0:
            values[b, rank] = kl.sqrt(own)
            if rank == n - 1:
                flags[0, b], flags[1, b] = busy, kl.cast(own <= negligible, flags.dtype)
        if rotations is not None and units is not None and i < n:
            scale = kl.where(own > 0, 1 / kl.sqrt(own), 0)
            store_row(units, (b, rank, start), [u * scale for u in load_row(x, (i, start), each)])
            store_row(rotations, (b, rank, start), load_row(x, (i, width + start), each))


def _completed(rows: DispatchTensor) -> DispatchTensor:
    """Orthonormal rows along these orthogonal ones. The last of those may be zero, or only noise."""
    v, triangle = Primitives.qr(adjoint(rows), False)
    diagonal = memory.view(triangle, (*rows.shape[:2], 1), (triangle.strides[0], sum(triangle.strides[1:]), 1))
    return ops.where(ops.real(diagonal) < 0, -1.0, 1.0) * adjoint(v)


def _small_svd(a: DispatchTensor, vectors: bool, like: DispatchTensor) -> tuple[DispatchTensor, ...]:
    """S, and G and V^H if asked for, of square matrices of one panel."""
    width, eps = panels.panel_width(a), ops.finfo(a).eps
    values = ops.empty(a.shape[:2], dtypes.component(a.dtype), device=a.device)
    rotations, units = (ops.empty_like(a), ops.empty_like(a)) if vectors else (None, None)
    flags = ops.empty((2, len(a)), dtypes.int32, device=a.device)
    sizes: Any = {"groups": (len(a), 1, 1), "group": (1, width // 2, width // 4)}
    _orthogonalise.launch(a, values, rotations, units, flags, math.sqrt(width) * eps, eps, **sizes)
    if flagged := a.device.backend != "meta" and any_on_host(flags):
        refuse("svd", "did not converge", flags[0], like)
    return (
        (values,)
        if rotations is None or units is None
        else (values, rotations, _completed(units) if flagged else units)
    )


@replayed
def _svd_round(x: DispatchTensor, unsettled: DispatchTensor, width: int, n: int) -> None:
    bands = _in_pairs(x, width)[..., :n]
    _rotate_bands(_rotations(bands @ adjoint(bands), unsettled, width, ops.finfo(x).eps ** 2, n)[1], x, x)


def _large_svd(a: DispatchTensor, vectors: bool, like: DispatchTensor) -> tuple[DispatchTensor, ...]:
    """As `_small_svd`, by bands."""
    n, width = a.shape[1], panels.panel_width(a)
    x = _padded(a, n + -n % width, 2 * n if vectors else n)
    if vectors:
        x[:, :n, n:] = identity(x, n)
    _converge("svd", like, 2 * -(-n // width) - 1, lambda unsettled: _svd_round(x, unsettled, width, n))
    rows = x[:, :n, :n]
    lengths = ops.sqrt(ops.real(ops.vecdot(rows, rows)))
    if not vectors:
        return (ops.sort(lengths, descending=True),)
    order = ops.argsort(lengths, descending=True)
    x = ops.take_along_axis(x[:, :n], order[..., None], axis=1)
    return ops.take_along_axis(lengths, order), _polished(x[:, :, n:]), _completed(x[:, :, :n])


def _tall_svd(a: DispatchTensor, vectors: bool, full: bool) -> tuple[DispatchTensor, ...]:
    """With A = Q R, and G such that the rows of G R are orthogonal: U = Q G^H, and those rows are S V^H."""
    (m, n), small = a.shape[-2:], a.shape[-1] <= panels.panel_width(a)
    q, r = (None, stacked(a)) if small and m == n else Primitives.qr(stacked(a), vectors and full)
    values, *bases = (_small_svd if small else _large_svd)(r[:, :n], vectors, a)
    if not vectors:
        return (values,)
    u = adjoint(bases[0]) if q is None else q[:, :, :n] @ adjoint(bases[0])
    return values, ops.concat([u, q[:, :, n:]], axis=2) if q is not None and full and m > n else u, bases[1]


@implements(Cores.svd, KERNELS)
def svd(a: DispatchTensor, vectors: bool, full: bool) -> tuple[DispatchTensor, ...]:
    """See `Cores.svd`."""
    wide = a.shape[-2] < a.shape[-1]
    values, *bases = _tall_svd(a.mT if wide else a, vectors, full)
    return tuple(unstacked(each, a) for each in (values, *([basis.mT for basis in bases[::-1]] if wide else bases)))
