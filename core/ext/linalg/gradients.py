"""The primitives' gradients. They are made of ops, so they can be differentiated again.

A singular vector or a complex eigenvector has a free phase, and the extra columns of a full basis may be rotated among
themselves. A loss that depends on that choice has no gradient, and gets NaN.
"""

from __future__ import annotations

import contextlib
import math
from typing import Any

from ext import dtypes, ops
from ext.autodiff.rules import backward
from ext.dispatch.declare import extension, shapes
from ext.dispatch.tensor import DispatchTensor, FloatTensor, Like
from ext.errors import LinAlgError
from ext.linalg.primitives import Primitives, adjoint, any_on_host

Shares = dict[str, Any]

_DEPENDS = 1e-2  # a derivative along a free choice that is too large to be rounding error


def _eye(x: DispatchTensor) -> DispatchTensor:
    return ops.eye(x.shape[-1], dtype=dtypes.bool, device=x.device)


def _diagonal(x: DispatchTensor) -> DispatchTensor:
    return ops.sum(ops.where(_eye(x), x, 0), axis=-1)


def _nan_if_dependent(share: DispatchTensor, slope: DispatchTensor, grad: DispatchTensor) -> DispatchTensor:
    slope, size = (ops.max(ops.abs(each.detach()), axis=(-2, -1), keepdims=True) for each in (slope, grad))
    return share * ops.where(slope > _DEPENDS * (1 + size), math.nan, 1.0)


def _used(vectors_grad: DispatchTensor) -> DispatchTensor:
    """Which columns the loss depends on, as a row."""
    return ops.any(vectors_grad != 0, axis=-2, keepdims=True)


def _over(x: DispatchTensor, divisor: DispatchTensor, matters: DispatchTensor) -> DispatchTensor:
    """`x / divisor`, but 0 where the divisor is 0 and nothing depends on the quotient."""
    idle = (divisor == 0) & ~matters
    return ops.where(idle, 0, x / ops.where(idle, 1, divisor))


def _over_gaps(x: DispatchTensor, values: DispatchTensor, used: DispatchTensor) -> DispatchTensor:
    """x[i, j] / (values[j] - values[i]) off the diagonal. Equal values matter only if the loss uses their vectors."""
    return _over(x, values[..., None, :] - values[..., None], (used | used.mT) & ~_eye(x))


def _without_extra_columns(basis: DispatchTensor, grad: DispatchTensor, k: int) -> tuple[DispatchTensor, ...]:
    """The first k columns, and a gradient for them that also accounts for the others, which span their complement."""
    if basis.shape[-1] == k:
        return basis, grad
    extra, extra_grad = basis[..., k:], grad[..., k:]
    share, inner = grad[..., :k] - extra @ (adjoint(extra_grad) @ basis[..., :k]), adjoint(extra) @ extra_grad
    return basis[..., :k], _nan_if_dependent(share, inner - adjoint(inner), extra_grad)


def _divided_from_right(x: DispatchTensor, lower: DispatchTensor) -> DispatchTensor:
    """x L^-1."""
    return Primitives.solve_triangular(lower.mT, x.mT, True).mT


@backward(Primitives.cholesky)
def _cholesky_backward(grad: DispatchTensor, out: DispatchTensor) -> Shares:
    inner = ops.tril(adjoint(out) @ ops.tril(grad))
    inner = (inner + adjoint(inner)) * ops.where(_eye(out), 0.25, 0.5)
    return {"a": _divided_from_right(Primitives.solve_triangular(adjoint(out), inner, True), out)}


@backward(Primitives.solve)
def _solve_backward(grad: DispatchTensor, out: DispatchTensor, a: DispatchTensor, needs: frozenset[str]) -> Shares:
    share = Primitives.solve(adjoint(a), grad)
    return {"a": -share @ adjoint(out) if "a" in needs else None, "b": share}


@backward(Primitives.inv)
def _inv_backward(grad: DispatchTensor, out: DispatchTensor) -> Shares:
    return {"a": -adjoint(out) @ grad @ adjoint(out)}


@backward(Primitives.solve_triangular)
def _triangular_backward(grad: DispatchTensor, out: DispatchTensor, a: DispatchTensor, upper: bool) -> Shares:
    share = Primitives.solve_triangular(adjoint(a), grad, not upper)
    return {"a": (ops.triu if upper else ops.tril)(-share @ adjoint(out)), "b": share}


@extension(autodiff=True, name="ext.linalg")
class _Adjugate:
    @staticmethod
    def adjugate(a: FloatTensor) -> FloatTensor:
        """det(a) times the inverse, which has a limit at a singular matrix too."""
        det = Primitives.det(a)
        if not any_on_host(ops.abs(det) < ops.finfo(a).smallest_normal):
            with contextlib.suppress(LinAlgError):
                return det[..., None, None] * Primitives.inv(a)
        s, u, vh = Primitives.svd(a, True, False)
        others = ops.prod(ops.where(_eye(a), 1, s[..., None, :]), axis=-1)
        return Primitives.det(u @ vh)[..., None, None] * (adjoint(vh) * others[..., None, :]) @ adjoint(u)


@shapes(_Adjugate.adjugate)
def _adjugate_shapes(a: DispatchTensor) -> Like:
    return Like(a.shape, a.dtype)


@backward(_Adjugate.adjugate)
def _adjugate_backward(grad: DispatchTensor, out: DispatchTensor, a: DispatchTensor) -> Shares:
    inverse = adjoint(Primitives.inv(a))
    along = ops.sum(ops.conj(out) * grad, axis=(-2, -1), keepdims=True)
    return {"a": along * inverse - adjoint(out) @ grad @ inverse}


@backward(Primitives.det)
def _det_backward(grad: DispatchTensor, a: DispatchTensor) -> Shares:
    return {"a": grad[..., None, None] * adjoint(_Adjugate.adjugate(a))}


@backward(Primitives.slogdet)
def _slogdet_backward(grad: Any, out: Any, a: DispatchTensor) -> Shares:
    weight = grad[1] + 1j * ops.imag(ops.conj(out[0]) * grad[0]) if a.dtype.is_complex else grad[1]
    return {"a": weight[..., None, None] * adjoint(Primitives.inv(a))}


@backward(Primitives.qr)
def _qr_backward(grad: Any, out: Any) -> Shares:
    k = min(out[0].shape[-2], out[1].shape[-1])
    (q, q_grad), r, r_grad = _without_extra_columns(out[0], grad[0], k), out[1][..., :k, :], grad[1][..., :k, :]
    wide = r.shape[-1] > k
    if wide:  # the columns after the square part are Q^H times those of the matrix
        q_grad = q_grad + q @ (r[..., k:] @ adjoint(r_grad[..., k:]))
    inner = ops.tril(r[..., :k] @ adjoint(ops.triu(r_grad[..., :k])) - adjoint(q_grad) @ q)
    inner = (inner + adjoint(inner)) * ops.where(_eye(inner), 0.5, 1.0)
    share = _divided_from_right(q_grad + q @ inner, adjoint(r[..., :k]))
    return {"a": ops.concat([share, q @ r_grad[..., k:]], axis=-1) if wide else share}


@backward(Primitives.eigh)
def _eigh_backward(grad: Any, out: Any) -> Shares:
    values, v = out
    inner = adjoint(v) @ grad[1]
    core = _over_gaps((inner - adjoint(inner)) / 2, values, _used(grad[1]))
    share = v @ ops.where(_eye(v), grad[0][..., None], core) @ adjoint(v)
    return {
        "a": _nan_if_dependent(share, ops.imag(_diagonal(inner))[..., None], grad[1]) if v.dtype.is_complex else share
    }


@backward(Primitives.eig)
def _eig_backward(grad: Any, out: Any) -> Shares:
    values, v = out
    inner = adjoint(v) @ grad[1]
    along = _diagonal(inner)[..., None, :]
    core = _over_gaps(inner - adjoint(v) @ (v * ops.real(along)), ops.conj(values), _used(grad[1]))
    share = Primitives.solve(adjoint(v), ops.where(_eye(v), grad[0][..., None], core) @ adjoint(v))
    return {"a": _nan_if_dependent(share, ops.imag(along), grad[1])}


@backward(Primitives.svd)
def _svd_backward(grad: Any, out: Any) -> Shares:
    values, k = out[0], out[0].shape[-1]
    u, u_grad = _without_extra_columns(out[1], grad[1], k)
    v, v_grad = _without_extra_columns(adjoint(out[2]), adjoint(grad[2]), k)
    left, right, s = adjoint(u) @ u_grad, adjoint(v) @ v_grad, values[..., None, :]
    j, h, used = left - adjoint(left), right - adjoint(right), _used(u_grad) | _used(v_grad)
    # (j s_j + s_i h) / (s_j^2 - s_i^2), in a form with no squares. The second term covers the phases too.
    skew = _over((j - h) / 2, s + s.mT, (used | used.mT) & (~_eye(j) | u.dtype.is_complex))
    core = _over_gaps((j + h) / 2, values, used) + skew + ops.where(_eye(j), grad[0][..., None], 0)
    share = u @ core
    if u.shape[-2] > k:
        share = share + _over(u_grad - u @ left, s, _used(u_grad))
    share = share @ adjoint(v)
    if v.shape[-2] > k:
        share = share + u @ adjoint(_over(v_grad - v @ right, s, _used(v_grad)))
    return {"a": _nan_if_dependent(share, _diagonal(j + h)[..., None], u_grad) if u.dtype.is_complex else share}
