"""Running sums and products. A long axis is cut into pieces, whose totals are scanned in turn."""

from __future__ import annotations

from typing import Any

from ext import lang as kl
from ext.autodiff.rules import backward
from ext.dispatch.declare import extension, implements
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DenseTensor, DispatchTensor
from ext.dtypes import DType
from ext.errors import DTypeError, ShapeError
from ext.lang.recording import replayed
from ext.ops import checks
from ext.ops.conversion import astype
from ext.ops.creation import empty, full
from ext.ops.folding import combine, running_dtype
from ext.ops.gathering import around
from ext.ops.manipulation import concat, flip, reshape


def accumulated(x: DispatchTensor, dtype: DType | None) -> tuple[DispatchTensor, DType]:
    """The terms of a sum or a product, and its dtype: integers become 64 bits wide, unless a dtype is given."""
    if dtype is not None:
        x = astype(x, dtype, copy=False)
    whole = dtype is None and x.kind != "float"
    return x, checks.default_integer(x.device, x.dtype.category != "uint") if whole else x.dtype


def _doubling(x: DispatchTensor, op: str) -> DispatchTensor:
    """Each step joins every run to the one before it. It divides by nothing, so its gradient is right at zeros."""
    runs, span = astype(x, running_dtype(x.dtype)), 1
    while span < x.shape[1]:
        earlier, later = runs[:, :-span], runs[:, span:]
        runs, span = concat([runs[:, :span], earlier + later if op == "add" else earlier * later], axis=1), 2 * span
    return astype(runs, x.dtype, copy=False)


@extension(autodiff=True, name="ext")
class _Scans:
    @staticmethod
    def running_sum(x: DenseTensor) -> DenseTensor:
        """Along the middle axis of [outer, n, inner]."""
        return _doubling(x, "add")

    @staticmethod
    def running_product(x: DenseTensor) -> DenseTensor:
        """Along the middle axis of [outer, n, inner]."""
        return _doubling(x, "mul")

    @staticmethod
    def cumulative_sum(
        x: DenseTensor, /, axis: int | None = None, dtype: DType | None = None, *, include_initial: bool = False
    ) -> DenseTensor:
        """The sums up to each element along an axis, in the dtype that `sum` would use; perhaps after a 0."""
        return _cumulative("cumulative_sum", x, axis, dtype, include_initial)

    @staticmethod
    def cumulative_prod(
        x: DenseTensor, /, axis: int | None = None, dtype: DType | None = None, *, include_initial: bool = False
    ) -> DenseTensor:
        """The products up to each element along an axis; perhaps after a 1."""
        return _cumulative("cumulative_prod", x, axis, dtype, include_initial)


cumulative_sum = _Scans.cumulative_sum
cumulative_prod = _Scans.cumulative_prod


def _cumulative(
    subject: str, x: DispatchTensor, axis: int | None, dtype: DType | None, initial: bool
) -> DispatchTensor:
    if axis is None and x.ndim > 1:
        raise ShapeError(f"{subject}: a tensor of shape {x.shape} needs an axis")
    terms, total = accumulated(x if x.ndim else reshape(x, 1), dtype)
    if total.category == "bool":
        raise DTypeError(f"{subject} is not defined in {total}")
    at, shape, adds = checks.axis_of(subject, axis or 0, terms.ndim), terms.shape, subject == "cumulative_sum"
    scan = _Scans.running_sum if adds else _Scans.running_product
    found = reshape(scan(reshape(astype(terms, total, copy=False), around(shape, at))), shape)
    if not initial:
        return found
    return concat(
        [full((*shape[:at], 1, *shape[at + 1 :]), int(not adds), dtype=total, device=x.device), found], axis=at
    )


@kl.kernel
def _scan_pieces(
    x: kl.In,
    before: kl.In | None,
    out: kl.Out,
    piece: int,
    op: kl.Const[str],
    totals: kl.Const[bool],
    dtype: kl.Const[DType],
) -> None:
    """One thread for each piece of each column. It writes the piece's total, or its scan after those `before`."""
    o, part, i = kl.global_id(0), kl.global_id(1), kl.global_id(2)
    start, total = part * piece, kl.cast(0, dtype)
    for k in range(start, start + min(piece, x.shape[1] - start)):
        total = kl.cast(x[o, k, i], dtype) if k == start else combine(op, total, kl.cast(x[o, k, i], dtype))
        if not totals:
            out[o, k, i] = total if before is None or part == 0 else combine(op, before[o, part - 1, i], total)
    if totals:
        out[o, part, i] = total


@replayed
def _scan(x: DispatchTensor, op: str) -> DispatchTensor:
    (outer, n, inner), dtype = x.shape, running_dtype(x.dtype)
    piece = 256 if x.device.properties.kind == "cpu" else 32
    threads, before = (outer, -(-n // piece), inner), None
    if n > piece:
        totals = empty(threads, dtype=dtype, device=x.device)
        _scan_pieces.launch(x, None, totals, piece, op, True, dtype, threads=threads)
        before = _scan(totals, op)
    out = empty(x.shape, dtype=x.dtype, device=x.device)
    _scan_pieces.launch(x, before, out, piece, op, False, dtype, threads=threads)
    return out


implements(_Scans.running_sum, KERNELS)(lambda x: _scan(x, "add"))
implements(_Scans.running_product, KERNELS)(lambda x: _scan(x, "mul"))


@backward(_Scans.running_sum)
def _running_sum_backward(grad: DispatchTensor) -> dict[str, Any]:
    return {"x": flip(_Scans.running_sum(flip(grad, axis=1)), axis=1)}
