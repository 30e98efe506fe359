"""The matrix product, and the portable kernel that serves it where a backend has no library for the dtype."""

from __future__ import annotations

import math
from typing import Any

from ext import dtypes
from ext import lang as kl
from ext.autodiff.rules import backward
from ext.dispatch.declare import extension, implements
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DenseTensor, DispatchTensor
from ext.errors import DTypeError, ShapeError
from ext.lang.pointwise import broadcast_shapes
from ext.ops.arithmetic import conj
from ext.ops.conversion import astype
from ext.ops.creation import empty, zeros
from ext.ops.manipulation import broadcast_to, reshape
from ext.ops.primitives import Primitives

_ROWS = 8  # for each thread, so that one element of `b` serves several products
_PIECE = 512  # terms in one running sum: rounding error grows with it


@kl.kernel
def _product(a: kl.In, b: kl.In, out: kl.Out) -> None:
    batch, top, j = kl.global_id(0), kl.global_id(1) * _ROWS, kl.global_id(2)
    zero = kl.cast(0, kl.widened(out.dtype))
    totals = (zero,) * _ROWS
    for start in range(0, a.shape[2], _PIECE):
        sums = (zero,) * _ROWS
        for k in range(start, min(start + _PIECE, a.shape[2])):
            right = b[batch, k, j]
            sums = tuple(part + kl.load(a, (batch, top + r, k)) * right for r, part in enumerate(sums))
        totals = tuple(total + part for total, part in zip(totals, sums))
    for r, total in enumerate(totals):
        kl.store(out, (batch, top + r, j), total)


@implements(Primitives.matrix_product, KERNELS)
def _run_product(a: DispatchTensor, b: DispatchTensor) -> DispatchTensor:
    *batch, m, k = a.shape
    count, n = math.prod(batch), b.shape[-1]
    out = empty((count, m, n), dtype=a.dtype, device=a.device)
    _product.launch(reshape(a, (count, m, k)), reshape(b, (count, k, n)), out, threads=(count, -(-m // _ROWS), n))
    return reshape(out, (*batch, m, n))


@extension(autodiff=True, name="ext")
class _Products:
    @staticmethod
    def matmul(x1: DenseTensor, x2: DenseTensor, /) -> DenseTensor:
        """`x1 @ x2`: matrices in the last two axes, broadcast over the rest. Either may be a vector."""
        if not x1.shape or not x2.shape or x1.shape[-1] != x2.shape[-2:][0]:
            raise ShapeError(f"matmul: shapes {x1.shape} and {x2.shape} do not share their inner extent")
        dtype = dtypes.promote(x1.dtype, x2.dtype)
        if dtype is dtypes.bool:
            raise DTypeError("matmul is not defined on bool; convert with ext.astype")
        if x1.ndim == x2.ndim == 2 and x1.dtype is x2.dtype and x1.size and x2.size:
            return Primitives.matrix_product(x1, x2)
        if dtype.is_narrow_float and x1.dtype is not x2.dtype:  # the integers might overflow it
            return astype(matmul(*(astype(each, dtypes.float32) for each in (x1, x2))), dtype)
        a, b = (astype(each, dtype, copy=False) for each in _as_matrices(x1, x2))
        batch = broadcast_shapes("matmul", [a.shape[:-2], b.shape[:-2]])
        shape = (*batch, *x1.shape[-2:-1], *x2.shape[1:][-1:])
        if not (a.size and b.size):
            return zeros(shape, dtype=dtype, device=a.device)
        if b.ndim == 2:  # one large product, not many small ones
            return reshape(Primitives.matrix_product(reshape(a, (-1, a.shape[-1])), b), shape)
        return reshape(
            Primitives.matrix_product(*(broadcast_to(each, (*batch, *each.shape[-2:])) for each in (a, b))),
            shape,
        )


matmul = _Products.matmul


def _as_matrices(x1: DispatchTensor, x2: DispatchTensor) -> tuple[DispatchTensor, DispatchTensor]:
    return (reshape(x1, (1, x1.size)) if x1.ndim == 1 else x1), (reshape(x2, (x2.size, 1)) if x2.ndim == 1 else x2)


def _adjoint(x: DispatchTensor) -> DispatchTensor:
    return (conj(x) if x.dtype.is_complex else x).mT


@backward(matmul)
def _matmul_backward(
    grad: DispatchTensor, x1: DispatchTensor, x2: DispatchTensor, needs: frozenset[str]
) -> dict[str, Any]:
    a, b = _as_matrices(x1, x2)
    if x1.ndim == 1 or x2.ndim == 1:
        grad = reshape(grad, (*broadcast_shapes("matmul", [a.shape[:-2], b.shape[:-2]]), a.shape[-2], b.shape[-1]))
    shares = {}
    if "x1" in needs:
        shares["x1"] = grad @ _adjoint(b)
    if "x2" in needs:
        if b.ndim == 2 and a.ndim > 2:  # summing over the batch inside the product needs no copy of x2 for each item
            a, grad = (reshape(each, (math.prod(each.shape[:-1]), each.shape[-1])) for each in (a, grad))
        share = _adjoint(a) @ grad
        shares["x2"] = reshape(share, share.shape[:-1]) if x2.ndim == 1 else share
    return shares
