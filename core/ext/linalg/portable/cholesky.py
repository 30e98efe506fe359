"""Cholesky's factorisation: recursive by halves, down to a panel whose rows fit in registers."""

from __future__ import annotations

import math

from ext import dtypes, ops
from ext import lang as kl
from ext.dispatch.declare import implements
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DispatchTensor
from ext.lang.recording import replayed
from ext.linalg.portable import panels
from ext.linalg.portable.panels import conj, load_row, stacked, subtract_product, unstacked
from ext.linalg.primitives import NOT_DEFINITE, Primitives, adjoint, refuse


@kl.kernel
def _cholesky_panel(a: kl.In, out: kl.Out, failed: kl.Out, width: kl.Const[int]) -> None:
    """Each thread holds a row. Every group refactors the diagonal block, and then its own share of the rows.

    Each step shifts the row left by one, so that a run-time loop finds its values in fixed registers.
    """
    b, part, me, height = kl.group_id(0), kl.group_id(1), kl.local_index(), kl.group_size(1)
    i, columns = kl.where(me < width, me, me + part * (height - width)), kl.shared((2, width), a.dtype)
    row = load_row(a, (b, i, 0), width)
    root = row[0].real
    for j in range(a.shape[2]):
        if me < width:
            columns[j & 1, me - j & width - 1] = row[0]
        kl.barrier()
        column = load_row(columns, (j & 1, 0), width)
        root = kl.where(0 < column[0].real < math.inf, kl.sqrt(column[0].real), math.nan)  # NaN reaches later pivots
        value = row[0] / root
        if part == 0 or me >= width:
            kl.store(out, (b, i, j), kl.where(i > j, value, kl.where(i == j, root, 0)))
        factor = value / root
        row = (*[x - factor * conj(y) for x, y in zip(row[1:], column[1:])], row[-1])
    if part == 0 and me == 0:
        failed[b] = kl.cast(kl.isnan(root), failed.dtype)


def _factor(work: DispatchTensor, out: DispatchTensor, failed: DispatchTensor, width: int) -> None:
    """Factors some columns, from their diagonal down."""
    count, height, n = work.shape
    if n <= width:
        groups = count, max((height - 1) // width, 1)
        _cholesky_panel.launch(work, out, failed, width, groups=groups, group=(1, 2 * width))
        return
    half = panels.first_half(n, width)
    _factor(work[:, :, :half], out[:, :, :half], failed, width)
    subtract_product(work[:, half:, half:], out[:, half:, :half], adjoint(out[:, half:n, :half]), lower=True)
    _factor(work[:, half:, half:], out[:, half:, half:], failed, width)


@replayed
def _cholesky(a: DispatchTensor, failed: DispatchTensor) -> DispatchTensor:
    """The result is column-major, so that neighbouring threads write neighbouring elements."""
    (count, n, _), width = a.shape, panels.panel_width(a)
    if n <= width:
        _cholesky_panel.launch(a, out := ops.empty_like(a).mT, failed, width, groups=(count, 1), group=(1, width))
    else:
        _factor(panels.workspace(a), out := ops.zeros_like(a).mT, failed, width)
    return out


@implements(Primitives.cholesky, KERNELS)
def cholesky(a: DispatchTensor) -> DispatchTensor:
    """See the primitive."""
    failed = ops.empty((math.prod(a.shape[:-2]),), dtypes.int32, device=a.device)
    out = _cholesky(stacked(a), failed)
    refuse("cholesky", NOT_DEFINITE, failed, a)
    return unstacked(out, a)
