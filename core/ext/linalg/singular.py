"""Singular values, for the matrix norms that need them: Jacobi's one-sided method, made of ops.

Pairs of rows are turned until all are orthogonal. Their lengths are then the singular values.
"""

from __future__ import annotations

from typing import Any

from ext import dtypes, ops
from ext import lang as kl
from ext.autodiff.rules import backward, forward
from ext.dispatch.declare import extension, shapes
from ext.dispatch.tensor import DispatchTensor, FloatTensor, Like
from ext.ops.statistics import squared_size

_MAX_SWEEPS = 40  # it converges quadratically, in about ten


@kl.elementwise
def _rotation(aa: Any, bb: Any, ab: Any, tolerance: Any) -> Any:
    """The cosine, and the sine times a phase, that make two rows orthogonal; and whether they were not yet."""
    size = abs(ab)
    needed = (size > tolerance * kl.sqrt(aa) * kl.sqrt(bb)) & (min(aa, bb) > tolerance**4)
    ratio = (bb - aa) / (2 * size)
    tangent = kl.where(needed, kl.copysign(1.0, ratio) / (abs(ratio) + kl.hypot(1.0, ratio)), 0)
    cosine = 1 / kl.hypot(1.0, tangent)
    return cosine, kl.where(needed, ab / size, 0) * (tangent * cosine), needed


def _orthogonal(x: DispatchTensor) -> tuple[DispatchTensor, DispatchTensor, DispatchTensor]:
    """For matrices with no more rows than columns: the singular values, Q, and the unit rows of Q @ x."""
    *batch, count, n = x.shape
    unit = ops.max(ops.abs(x), axis=(-2, -1), keepdims=True) if x.size else ops.ones((*batch, 1, 1), device=x.device)
    unit = ops.where(unit > 0, unit, 1)
    half = (count + 1) // 2
    rows = ops.zeros((*batch, 2 * half, n + count), dtype=x.dtype, device=x.device)
    rows[..., :count, :n], rows[..., n:] = x / unit, ops.eye(2 * half, count, dtype=x.dtype, device=x.device)
    # As at a tournament, all but the first move round, so that each meets every other and then is back in its place.
    ring = [*range(1, half), *range(2 * half - 1, half - 1, -1)]
    source = dict(zip(ring, ring[-1:] + ring[:-1]))
    following = ops.asarray([source.get(place, 0) for place in range(2 * half)], dtype=dtypes.int32, device=x.device)
    for _ in range(_MAX_SWEEPS * (count > 1 and x.size > 0)):
        turned = ops.asarray(False, device=x.device)
        for _ in ring:
            a, b = rows[..., :half, :], rows[..., half:, :]
            squares = (ops.sum(squared_size(each[..., :n]), axis=-1, keepdims=True) for each in (a, b))
            cos, sin, needed = _rotation(*squares, ops.vecdot(a[..., :n], b[..., :n])[..., None], ops.finfo(x).eps * 4)
            rows = ops.take(ops.concat([cos * a - ops.conj(sin) * b, sin * a + cos * b], axis=-2), following, axis=-2)
            turned = turned | ops.any(needed)
        if not turned:
            break
    lengths = ops.sqrt(ops.sum(squared_size(rows[..., :count, :n]), axis=-1, keepdims=True))
    return (lengths * unit)[..., 0], rows[..., :count, n:], rows[..., :count, :n] / ops.where(lengths > 0, lengths, 1)


def _wide(x: DispatchTensor | Like) -> bool:
    return x.shape[-2] <= x.shape[-1]


@extension(autodiff=True, name="ext.linalg")
class _Singular:
    @staticmethod
    def singular_values(x: FloatTensor) -> FloatTensor:
        """Of the matrices in the last two axes, in no order."""
        return _orthogonal(x if _wide(x) else x.mT)[0]


singular_values = _Singular.singular_values


@shapes(singular_values)
def _shape(x: DispatchTensor) -> Like:
    return Like((*x.shape[:-2], min(x.shape[-2:])), dtypes.component(x.dtype))


@forward(singular_values)
def _with_vectors(x: DispatchTensor) -> Any:
    values, *vectors = _orthogonal(x if _wide(x) else x.mT)
    return values, vectors


@backward(singular_values)
def _backward(grad: DispatchTensor, saved: Any, x: Like) -> dict[str, Any]:
    turns, directions = saved
    share = ops.conj(turns).mT @ (grad[..., None] * directions)
    return {"x": share if _wide(x) else share.mT}
