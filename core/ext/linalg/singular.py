"""Singular values and their first two derivatives, which stay finite where values are equal or zero.

A backend with no SVD gets Jacobi's one-sided method, made of ops: pairs of rows are rotated until all are orthogonal.
"""

from __future__ import annotations

from typing import Any

from ext import dtypes, ops
from ext import lang as kl
from ext.autodiff.rules import backward, forward
from ext.dispatch import table
from ext.dispatch.declare import extension, op_of, shapes
from ext.dispatch.tensor import DispatchTensor, FloatTensor, Like
from ext.errors import NoGradient
from ext.linalg.primitives import Primitives, adjoint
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
    # Round-robin order: all rows but the first rotate, so that each meets every other and returns to its place.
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


@extension(autodiff=True, name="ext.linalg")
class _Singular:
    @staticmethod
    def decomposed(x: FloatTensor) -> tuple[FloatTensor, FloatTensor, FloatTensor]:
        """S, U^H and V^H of x = U S V^H, which has no more rows than columns. Only S is differentiable."""
        if not _has_svd(x):
            return _orthogonal(x)
        values, u, vh = Primitives.svd(x, True, False)
        return values, adjoint(u), ops.where(values[..., None] == 0, 0, vh)

    @staticmethod
    def recomposed(x: FloatTensor, weights: FloatTensor, parts: tuple[FloatTensor, ...]) -> FloatTensor:
        """U diag(weights) V^H, given the `decomposed` parts of x: the gradient of its singular values."""
        return adjoint(parts[1]) @ (weights[..., None] * parts[2])


def _has_svd(x: DispatchTensor) -> bool:
    return bool(x.size and table.routes(op_of(Primitives.svd), x.device.backend, False))


def singular_values(x: DispatchTensor) -> DispatchTensor:
    """The singular values of the matrices in the last two axes, descending."""
    if _has_svd(x) and not x._followed():
        return Primitives.svd(x, False, False)[0]
    return ops.sort(_Singular.decomposed(x if x.shape[-2] <= x.shape[-1] else x.mT)[0], descending=True)


@shapes(_Singular.decomposed)
def _shapes(x: DispatchTensor) -> tuple[Like, ...]:
    square = (*x.shape[:-1], x.shape[-2])
    return Like(x.shape[:-1], dtypes.component(x.dtype)), Like(square, x.dtype), Like(x.shape, x.dtype)


@backward(_Singular.decomposed)
def _decomposed_backward(grad: Any, out: Any, x: DispatchTensor) -> dict[str, Any]:
    return {"x": _Singular.recomposed(x, grad[0], tuple(part.detach() for part in out))}


@forward(_Singular.recomposed)
def _recomposed(x: DispatchTensor, weights: DispatchTensor, parts: Any) -> tuple[DispatchTensor, Any]:
    """The parts are saved, so a third derivative, which would need their gradients, is refused."""
    if x._followed():
        raise NoGradient("singular values have no third derivative, and no second one in forward mode alone")
    return _Singular.recomposed(x, weights, parts), parts


def _ratio(a: DispatchTensor, b: DispatchTensor) -> DispatchTensor:
    return ops.where(a == 0, 0, a / b)


@backward(_Singular.recomposed)
def _recomposed_backward(grad: DispatchTensor, saved: Any, weights: DispatchTensor) -> dict[str, Any]:
    """In the bases U and V, the Hermitian part, the skew part and what lies outside V each have their own factor."""
    values, left, right = saved
    turned = left @ grad
    inner = turned @ adjoint(right)
    w, s = weights[..., None], values[..., None]
    hermitian = (inner + adjoint(inner)) / 2 * _ratio(w - w.mT, s - s.mT)
    skew = (inner - adjoint(inner)) / 2 * _ratio(w + w.mT, s + s.mT)
    share = (hermitian + skew) @ right
    if right.shape[-2] < right.shape[-1]:
        share = share + _ratio(w, s) * (turned - inner @ right)
    return {"x": adjoint(left) @ share, "weights": ops.real(ops.vecdot(right, turned))}
