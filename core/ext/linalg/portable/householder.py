"""QR by Householder reflections. A panel's reflections are applied together, as I - V T V^H."""

from __future__ import annotations

from ext import lang as kl
from ext import ops
from ext.dispatch.declare import implements
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DispatchTensor
from ext.lang.recording import replayed
from ext.linalg.portable import panels
from ext.linalg.portable.panels import conj, stacked, subtract_product, unstacked
from ext.linalg.primitives import Cores, adjoint, identity

_IN_FLIGHT = 8  # loads that a thread starts before it waits for the first
_CHUNK = 1024  # the fewest rows for each group, when a tall matrix is split


@kl.kernel
def _qr_panel(panel: kl.InOut, r: kl.Out, t: kl.Out, negligible: float, staged: kl.Const[bool]) -> None:
    """Turns a panel into V. A thread holds part of a column, and keeps V's columns unscaled until the end."""
    b, lane, c = kl.group_id(0), kl.local_id(1), kl.local_id(2)
    lanes, width, (_, height, count) = kl.group_size(1), kl.group_size(2), panel.shape
    work, own = (kl.shared((1, width, width), panel.dtype), 0) if staged else (panel, b)
    partial = kl.shared((lanes, width), panel.dtype)
    # V^H V above the diagonal, each reflection's tau on it, and later the transpose of T below it.
    inner = kl.shared((width, width + 1), panel.dtype)
    if staged:
        for i in range(lane, width, lanes):
            work[0, i, c] = kl.load(panel, (b, i, c))
    kl.barrier()
    own_scale = zero = kl.cast(0, panel.dtype)
    for j in range(count):
        dot = zero
        for first in range(j + 1 + lane, height, lanes * _IN_FLIGHT):
            rows = [first + lanes * k for k in range(_IN_FLIGHT)]
            dot += sum([conj(kl.load(work, (own, i, j))) * kl.load(work, (own, i, c)) for i in rows])
        partial[lane, c] = dot
        kl.barrier()
        dot, below = sum([partial[k, c] for k in range(lanes)]), sum([partial[k, j].real for k in range(lanes)])
        alpha, top, clear = work[own, j, j], kl.load(work, (own, j, c)), below <= negligible
        beta = -kl.copysign(kl.hypot(abs(alpha), kl.where(clear, 0, kl.sqrt(below))), alpha.real)
        idle = clear and alpha == alpha.real
        tau, scale = kl.where(idle, 0, (beta - alpha) / beta), kl.where(clear, 0, 1 / (alpha - beta))
        overlap = top + conj(scale) * dot  # v^H times this thread's column
        own_scale = kl.where(c == j, scale, own_scale)
        if lane == 0 and c < count:
            diagonal = kl.where(idle, alpha, beta)
            r[b, j, c] = kl.where(c < j, 0, kl.where(c == j, diagonal, top - conj(tau) * overlap))
            if c <= j:
                inner[c, j] = kl.where(c == j, tau, conj(own_scale * overlap))
        if j < c < count:
            factor = conj(tau) * overlap * scale
            for first in range(j + 1 + lane, height, lanes * _IN_FLIGHT):
                rows = [first + lanes * k for k in range(_IN_FLIGHT)]
                new = [kl.load(work, (own, i, c)) - kl.load(work, (own, i, j)) * factor for i in rows]
                for i, value in zip(rows, new):
                    kl.store(work, (own, i, c), value)
        kl.barrier()
    if c < count:
        for i in range(lane, height, lanes):
            panel[b, i, c] = kl.where(i > c, work[own, i, c] * own_scale, kl.where(i == c, 1, zero))
        if lane == 0:
            for j in range(count):
                total = zero
                for k in range(c, j):
                    total += inner[k, c] * inner[k, j]
                if j > c:
                    inner[j, c] = -inner[j, j] * total
                t[b, c, j] = inner[j, c] if j >= c else zero


@replayed
def _factor(work: DispatchTensor, r: DispatchTensor, columns: int) -> DispatchTensor:
    """Fills the upper triangle of R, and returns the first columns of Q."""
    (count, m, n), width, blocks = work.shape, panels.panel_width(work), []
    negligible = ops.finfo(work).eps ** 4  # a square relative to a column's largest element, well above underflow
    for start in range(0, min(m, n), width):
        stop = min(start + width, m, n)
        v, rest = work[:, start:, start:stop], work[:, start:, stop:]
        t = ops.empty((count, stop - start, stop - start), work.dtype, device=work.device)
        lanes = min(4 if m - start <= 8 * width else width, max(panels.largest_group(work) // width, 1))
        diagonal, staged = r[:, start:stop, start:stop], m - start <= width
        _qr_panel.launch(v, diagonal, t, negligible, staged, groups=(count, 1, 1), group=(1, lanes, width))
        if rest.size:
            subtract_product(rest, v, adjoint(t) @ (adjoint(v) @ rest))
            r[:, start:stop, stop:] = work[:, start:stop, stop:]
        blocks.append((start, v, t))
    q = ops.asarray(identity(work, m, columns), copy=True)
    for start, v, t in reversed(blocks):
        subtract_product(q[:, start:, start:], v, t @ (adjoint(v) @ q[:, start:, start:]))
    return q


def _reduced_in_chunks(a: DispatchTensor, height: int) -> tuple[DispatchTensor, DispatchTensor]:
    """TSQR: factor each chunk of rows, then their stacked R factors with the rows that were left over."""
    count, m, n = a.shape
    chunks = m // height
    local, tops = _stacked_qr(ops.reshape(a[:, : chunks * height], (count * chunks, height, n)), False)
    joint, r = _stacked_qr(ops.concat([ops.reshape(tops, (count, -1, n)), a[:, chunks * height :]], axis=1), False)
    q = ops.reshape(local @ ops.reshape(joint[:, : chunks * n], (count * chunks, n, n)), (count, -1, n))
    return ops.concat([q, joint[:, chunks * n :]], axis=1), r


def _stacked_qr(a: DispatchTensor, complete: bool) -> tuple[DispatchTensor, DispatchTensor]:
    count, m, n = a.shape
    if not complete and m >= 2 * (height := max(_CHUNK, 4 * n)):
        return _reduced_in_chunks(a, height)
    columns = m if complete else min(m, n)
    r = ops.zeros((count, columns, n), a.dtype, device=a.device)
    return _factor(ops.asarray(a, copy=True), r, columns), r


@implements(Cores.qr, KERNELS)
def qr(a: DispatchTensor, complete: bool) -> tuple[DispatchTensor, DispatchTensor]:
    """See `Cores.qr`."""
    q, r = _stacked_qr(stacked(a), complete)
    return unstacked(q, a), unstacked(r, a)
