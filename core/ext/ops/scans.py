"""Running sums and products."""

from __future__ import annotations

from typing import Any

from ext.autodiff.rules import backward
from ext.dispatch.declare import extension, implements
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DenseTensor, DispatchTensor
from ext.dtypes import DType
from ext.errors import DTypeError, ShapeError
from ext.kernels.scan import scan
from ext.kernels.sizing import running_dtype
from ext.ops import checks
from ext.ops.conversion import astype
from ext.ops.creation import empty, full
from ext.ops.gathering import around
from ext.ops.manipulation import concat, flip, reshape


def accumulated(x: DispatchTensor, dtype: DType | None) -> tuple[DispatchTensor, DType]:
    """The terms of a sum or a product, and its dtype: integers become 64 bits wide, unless a dtype is given."""
    if dtype is not None:
        x = astype(x, dtype, copy=False)
    whole = dtype is None and x.kind != "float"
    return x, checks.default_integer(x.device, x.dtype.category != "uint") if whole else x.dtype


def _doubling(x: DispatchTensor, op: str, dtype: DType) -> DispatchTensor:
    """A Hillis-Steele scan. It never divides, so its gradient is right at zeros."""
    runs, span = astype(x, running_dtype(dtype)), 1
    while span < x.shape[1]:
        earlier, later = runs[:, :-span], runs[:, span:]
        runs, span = concat([runs[:, :span], earlier + later if op == "add" else earlier * later], axis=1), 2 * span
    return astype(runs, dtype, copy=False)


@extension(autodiff=True, name="ext")
class _Scans:
    @staticmethod
    def running_sum(x: DenseTensor, dtype: DType | None = None) -> DenseTensor:
        """Along the middle axis of [outer, n, inner], by default in the dtype of `x`."""
        return _doubling(x, "add", dtype or x.dtype)

    @staticmethod
    def running_product(x: DenseTensor, dtype: DType | None = None) -> DenseTensor:
        """Along the middle axis of [outer, n, inner], by default in the dtype of `x`."""
        return _doubling(x, "mul", dtype or x.dtype)

    @staticmethod
    def cumulative_sum(
        x: DenseTensor, /, axis: int | None = None, dtype: DType | None = None, *, include_initial: bool = False
    ) -> DenseTensor:
        """The running sum along an axis, in the dtype that `sum` would use. `include_initial` prepends a 0.

        >>> ext.cumulative_sum(ext.asarray([1, 2, 3, 4])).tolist()
        [1, 3, 6, 10]
        """
        return _cumulative("cumulative_sum", x, axis, dtype, include_initial)

    @staticmethod
    def cumulative_prod(
        x: DenseTensor, /, axis: int | None = None, dtype: DType | None = None, *, include_initial: bool = False
    ) -> DenseTensor:
        """The running product along an axis. With `include_initial`, it starts with a 1.

        >>> ext.cumulative_prod(ext.asarray([1, 2, 3, 4])).tolist()
        [1, 2, 6, 24]
        """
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
    running = _Scans.running_sum if adds else _Scans.running_product
    found = reshape(running(reshape(terms, around(shape, at)), total), shape)
    if not initial:
        return found
    return concat(
        [full((*shape[:at], 1, *shape[at + 1 :]), int(not adds), dtype=total, device=x.device), found], axis=at
    )


def _scanned(x: DispatchTensor, op: str, dtype: DType | None) -> DispatchTensor:
    out = empty(x.shape, dtype=dtype or x.dtype, device=x.device)
    if x.size:
        scan(x, op, out)
    return out


implements(_Scans.running_sum, KERNELS)(lambda x, dtype: _scanned(x, "add", dtype))
implements(_Scans.running_product, KERNELS)(lambda x, dtype: _scanned(x, "mul", dtype))


@backward(_Scans.running_sum)
def _running_sum_backward(grad: DispatchTensor) -> dict[str, Any]:
    return {"x": flip(_Scans.running_sum(flip(grad, axis=1), grad.dtype), axis=1)}
