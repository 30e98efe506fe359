"""Matrix and tensor products. Our matmul kernel serves them where a backend has no library for the dtype."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ext import dtypes
from ext.autodiff.rules import backward
from ext.dispatch import memory
from ext.dispatch.declare import extension, implements
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DenseTensor, DispatchTensor
from ext.errors import ShapeError
from ext.kernels.reduce import fold
from ext.lang.pointwise import broadcast_shapes
from ext.lang.recording import replayed
from ext.ops import checks, reductions
from ext.ops.arithmetic import conj
from ext.ops.conversion import astype
from ext.ops.creation import empty, zeros
from ext.ops.manipulation import broadcast_to, moveaxis, reshape
from ext.ops.primitives import Primitives, assign
from ext.ops.reduce_paths import is_native

_WORTH_BATCHING = 64  # rows


@implements(Primitives.matrix_product, KERNELS)
@replayed
def _run_product(a: DispatchTensor, b: DispatchTensor) -> DispatchTensor:
    out = empty((*a.shape[:-1], b.shape[-1]), dtype=a.dtype, device=a.device)
    if a.dtype.is_complex:
        (p, q), (r, s) = ([memory.component(each, part) for part in (0, 1)] for each in (a, b))
        assign(memory.component(out, 0), Primitives.matrix_product(p, r) - Primitives.matrix_product(q, s))
        assign(memory.component(out, 1), Primitives.matrix_product(p, s) + Primitives.matrix_product(q, r))
    else:
        product_into(out, a, b)
    return out


def product_into(out: DispatchTensor, a: DispatchTensor, b: DispatchTensor) -> None:
    """The `matrix_product` of real tensors, through the matmul kernel."""
    from ext.kernels.matmul import multiply_into
    from ext.kernels.matmul_operands import operand_of

    multiply_into(out, operand_of(a), operand_of(b, transposed=True), a.dtype)


@extension(autodiff=True, name="ext")
class _Products:
    @staticmethod
    def matmul(x1: DenseTensor, x2: DenseTensor, /) -> DenseTensor:
        """`x1 @ x2`: matrices in the last two axes, broadcast over the rest. Either may be a vector.

        >>> ext.matmul(ext.asarray([[1.0, 2.0], [3.0, 4.0]]), ext.asarray([10.0, 1.0])).tolist()
        [12.0, 34.0]
        """
        if not x1.shape or not x2.shape or x1.shape[-1] != x2.shape[-2:][0]:
            raise ShapeError(f"matmul: shapes {x1.shape} and {x2.shape} do not share their inner extent")
        dtype = dtypes.promote(x1.dtype, x2.dtype)
        if dtype is dtypes.bool:
            return matmul(*(astype(each, dtypes.float32) for each in (x1, x2))) > 0
        if x1.ndim == x2.ndim == 2 and x1.dtype is x2.dtype and x1.size and x2.size:
            return Primitives.matrix_product(x1, x2)
        if dtype.is_narrow_float and x1.dtype is not x2.dtype:  # the integers might overflow it
            return astype(matmul(*(astype(each, dtypes.float32) for each in (x1, x2))), dtype)
        a, b = (astype(each, dtype, copy=False) for each in _as_matrices(x1, x2))
        batch = broadcast_shapes("matmul", [a.shape[:-2], b.shape[:-2]])
        shape = (*batch, *x1.shape[-2:-1], *x2.shape[1:][-1:])
        if not (a.size and b.size):
            return zeros(shape, dtype=dtype, device=a.device)
        # One large matmul beats many small ones, but is worth a copy only if those have few rows.
        if b.ndim == 2 and (a._layout.contiguous or a.shape[-2] < _WORTH_BATCHING):
            return reshape(Primitives.matrix_product(reshape(a, (-1, a.shape[-1])), b), shape)
        return reshape(
            Primitives.matrix_product(*(broadcast_to(each, (*batch, *each.shape[-2:])) for each in (a, b))),
            shape,
        )

    @staticmethod
    def tensordot(
        x1: DenseTensor, x2: DenseTensor, /, axes: int | tuple[Sequence[int], Sequence[int]] = 2
    ) -> DenseTensor:
        """The sum of products over the last `axes` axes of `x1` and the first of `x2`, or over two lists of axes.

        >>> ext.tensordot(ext.ones((2, 3, 4)), ext.ones((3, 4)), axes=2).tolist()
        [12.0, 12.0]
        """
        if isinstance(axes, Sequence) and len(axes) == 2:
            given: Any = axes
        else:
            (count,) = checks.shape_of("tensordot", [axes])
            given = range(-count, 0), range(count)
        left, right = (checks.axes_of("tensordot", each, x.ndim) for each, x in zip(given, (x1, x2)))
        summed = [x1.shape[axis] for axis in left]
        if summed != [x2.shape[axis] for axis in right]:
            raise ShapeError(f"tensordot: shapes {x1.shape} and {x2.shape} differ on the axes {left} and {right}")
        a = moveaxis(x1, left, tuple(range(-len(left), 0)))
        b = moveaxis(x2, right, tuple(range(len(right))))
        rows, columns, k = a.shape[: a.ndim - len(left)], b.shape[len(right) :], math.prod(summed)
        return reshape(matmul(reshape(a, (math.prod(rows), k)), reshape(b, (k, math.prod(columns)))), rows + columns)

    @staticmethod
    def vecdot(x1: DenseTensor, x2: DenseTensor, /, *, axis: int = -1) -> DenseTensor:
        """The sum of `conj(x1) * x2` along an axis, broadcast over the others.

        >>> ext.vecdot(ext.asarray([1.0, 2.0]), ext.asarray([3.0, 4.0])).item()
        11.0
        """
        a, b = (moveaxis(x, checks.axis_of("vecdot", axis, x.ndim), -1) for x in (x1, x2))
        if a.shape[-1] != b.shape[-1]:
            raise ShapeError(f"vecdot: shapes {x1.shape} and {x2.shape} differ on axis {axis}")
        dtype = dtypes.promote(a.dtype, b.dtype)
        terms = astype(conj(a) if a.dtype.is_complex else a, dtypes.widened(dtype), copy=False) * b
        return astype(reductions.sum(terms, axis=-1, dtype=terms.dtype), dtype, copy=False)

    @staticmethod
    def outer(x1: DenseTensor, x2: DenseTensor, /) -> DenseTensor:
        """The product of each element of one vector with each of another.

        >>> ext.linalg.outer(ext.asarray([1, 2]), ext.asarray([10, 20])).tolist()
        [[10, 20], [20, 40]]
        """
        if x1.ndim != 1 or x2.ndim != 1:
            raise ShapeError(f"outer needs two vectors, got shapes {x1.shape} and {x2.shape}")
        return reshape(x1, (x1.size, 1)) * x2


matmul = _Products.matmul
tensordot = _Products.tensordot
vecdot = _Products.vecdot
outer = _Products.outer


@implements(vecdot, KERNELS)
def _vecdot(x1: DispatchTensor, x2: DispatchTensor, axis: int) -> Any:
    """Real tensors with the same strides take one pass."""
    alike = (x1.shape, x1.strides, x1.dtype) == (x2.shape, x2.strides, x2.dtype)
    if not (alike and x1.size and x1.dtype.is_float) or is_native(Primitives.reduce, x1):
        return NotImplemented
    return fold(x1, "dot", (checks.axis_of("vecdot", axis, x1.ndim),), [x1.dtype], other=x2)[0]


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
        if b.ndim == 2 and a.ndim > 2:  # summing over the batch inside the matmul avoids a gradient of x2 for each item
            a, grad = (reshape(each, (math.prod(each.shape[:-1]), each.shape[-1])) for each in (a, grad))
        share = _adjoint(a) @ grad
        shares["x2"] = reshape(share, share.shape[:-1]) if x2.ndim == 1 else share
    return shares
