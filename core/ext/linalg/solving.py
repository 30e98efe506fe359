"""Linear systems, inverses, determinants, ranks and powers."""

from __future__ import annotations

from typing import Any, NamedTuple

from ext import dtypes, ops
from ext import lang as kl
from ext.autodiff.rules import backward
from ext.dispatch.declare import extension, implements
from ext.dispatch.table import KERNELS
from ext.dispatch.tensor import DenseTensor, DispatchTensor, FloatTensor, IntTensor
from ext.errors import InvalidArgument, ShapeError
from ext.lang.pointwise import broadcast_shapes
from ext.linalg.arguments import matrices, of_empty, require_matrices, solvable
from ext.linalg.factors import svd, svdvals
from ext.linalg.primitives import Primitives, adjoint, identity
from ext.ops import checks
from ext.ops.statistics import rounded_back


class SlogdetResult(NamedTuple):
    """What `slogdet` returns."""

    sign: DispatchTensor
    logabsdet: DispatchTensor


def _solve(a: DispatchTensor, b: DispatchTensor) -> DispatchTensor:
    if a.shape[:-2] == b.shape[:-2] and b.size:
        return Primitives.solve(a, b)
    batch = broadcast_shapes("solve", [a.shape[:-2], b.shape[:-2]])
    b = ops.broadcast_to(b, (*batch, *b.shape[-2:]))
    if not b.size:
        return a @ b
    if a.ndim > 2:
        return Primitives.solve(ops.broadcast_to(a, (*batch, *a.shape[-2:])), b)
    columns = ops.moveaxis(b, -2, 0)  # so that the matrix is factored once
    return ops.moveaxis(ops.reshape(Primitives.solve(a, ops.reshape(columns, (len(a), -1))), columns.shape), 0, -2)


def _significant(subject: str, s: DispatchTensor, a: DispatchTensor, rtol: Any) -> DispatchTensor:
    """Which singular values are above the cutoff. NaN counts as above, so that it propagates to the result."""
    if rtol is None:
        rtol = max(a.shape[-2:]) * ops.finfo(a).eps
    elif isinstance(rtol, DispatchTensor):
        broadcast_shapes(subject, [rtol.shape, a.shape[:-2]])
        rtol = rtol[..., None]
    elif not checks.real(subject, "rtol", rtol) >= 0:
        raise InvalidArgument(f"{subject}: rtol={rtol} must not be negative")
    return ops.logical_not(s <= s[..., :1] * rtol)


@extension(autodiff=True, name="ext.linalg")
class _Solving:
    @staticmethod
    def solve(x1: DenseTensor, x2: DenseTensor, /) -> FloatTensor:
        """x of `x1 @ x = x2`, where `x2` is one vector or matrices. A singular matrix raises `LinAlgError`.

        >>> ext.linalg.solve(ext.asarray([[2.0, 1.0], [1.0, 2.0]]), ext.asarray([4.0, 5.0])).tolist()
        [1.0, 2.0]
        """
        require_matrices("solve", x1, square=True)
        if x2.shape[-2:][:1] != x1.shape[-1:]:
            raise ShapeError(f"solve: matrices of shape {x1.shape} do not fit a right-hand side of shape {x2.shape}")
        dtype = dtypes.promote(x1.dtype, x2.dtype)
        a, b = ops.astype(x1, solvable(dtype), copy=False), ops.astype(x2, solvable(dtype), copy=False)
        x = _solve(a, b) if b.ndim > 1 else ops.reshape(_solve(a, ops.reshape(b, (b.size, 1))), a.shape[:-1])
        return ops.astype(x, dtype) if dtype.is_narrow_float else x

    @staticmethod
    def inv(x: DenseTensor, /) -> FloatTensor:
        """The inverse of each matrix. A singular one raises `LinAlgError`.

        >>> ext.linalg.inv(ext.asarray([[2.0, 0.0], [0.0, 4.0]])).tolist()
        [[0.5, 0.0], [0.0, 0.25]]
        """
        a = matrices("inv", x, square=True)
        return rounded_back(Primitives.inv(a) if a.size else a, x)

    @staticmethod
    def det(x: DenseTensor, /) -> FloatTensor:
        """The determinant of each matrix.

        >>> ext.linalg.det(ext.asarray([[2.0, 1.0], [1.0, 2.0]])).item()
        3.0
        """
        a = matrices("det", x, square=True)
        found = Primitives.det(a) if a.size else of_empty(a, ops.ones(a.shape[:-2], a.dtype, device=a.device))
        return rounded_back(found, x)

    @staticmethod
    def slogdet(x: DenseTensor, /) -> tuple[FloatTensor, FloatTensor]:
        """`(sign, logabsdet)` of each determinant, which cannot overflow. A singular matrix gives 0 and -inf.

        >>> sign, log = ext.linalg.slogdet(ext.asarray([[2.0, 0.0], [0.0, 4.0]]))
        >>> sign.item(), log.item()
        (1.0, 2.0794)
        """
        a = matrices("slogdet", x, square=True)
        sign, logarithm = Primitives.slogdet(a) if a.size else (det(a), ops.real(det(a)) - 1)
        return SlogdetResult(rounded_back(sign, x), rounded_back(logarithm, x))

    @staticmethod
    def pinv(x: DenseTensor, /, *, rtol: FloatTensor | float | None = None) -> FloatTensor:
        """The pseudo-inverse.

        Singular values up to `rtol` times the largest count as 0. `rtol` defaults to max(m, n) eps.

        >>> ext.linalg.pinv(ext.asarray([[1.0, 1.0]])).tolist()
        [[0.5], [0.5]]
        """
        a = matrices("pinv", x)
        u, s, vh = svd(a, full_matrices=False)
        weights = ops.where(_significant("pinv", s, a, rtol), 1 / s, 0)
        return rounded_back((adjoint(vh) * weights[..., None, :]) @ adjoint(u), x)

    @staticmethod
    def matrix_rank(x: DenseTensor, /, *, rtol: FloatTensor | float | None = None) -> IntTensor:
        """How many singular values `pinv` would keep. A matrix that is not finite gets -1.

        >>> ext.linalg.matrix_rank(ext.ones((3, 3))).item()
        1
        """
        a = matrices("matrix_rank", x)
        s = svdvals(a)
        return ops.where(ops.any(ops.isnan(s), axis=-1), -1, ops.sum(_significant("matrix_rank", s, a, rtol), axis=-1))

    @staticmethod
    def matrix_power(x: DenseTensor, n: int, /) -> DenseTensor:
        """Each matrix times itself n times, by squaring. A negative n takes the inverse first.

        >>> ext.linalg.matrix_power(ext.asarray([[1, 1], [1, 0]]), 5).tolist()
        [[8, 5], [5, 3]]
        """
        require_matrices("matrix_power", x, square=True)
        (count,) = checks.integers("matrix_power", "n", [n])
        if not count:
            return ops.where(ops.eye(x.shape[-1], device=x.device) == 2, x, identity(x, x.shape[-1]))
        base = ops.astype(x, dtypes.widened(x.dtype), copy=False) if x.dtype.is_narrow_float else x
        power = base = inv(base) if count < 0 else base
        for bit in bin(abs(count))[3:]:
            power = power @ power @ base if bit == "1" else power @ power
        return rounded_back(power, x)

    @staticmethod
    def cross(x1: DenseTensor, x2: DenseTensor, /, axis: int = -1) -> DenseTensor:
        """The cross product of vectors of three elements along an axis, broadcast over the others.

        >>> ext.linalg.cross(ext.asarray([1, 0, 0]), ext.asarray([0, 1, 0])).tolist()
        [0, 0, 1]
        """
        a, b = (ops.moveaxis(x, checks.axis_of("cross", axis, x.ndim), -1) for x in (x1, x2))
        if a.shape[-1] != 3 or b.shape[-1] != 3:
            raise ShapeError(f"cross needs three elements along axis {axis}, got shapes {x1.shape} and {x2.shape}")
        dtype = dtypes.promote(a.dtype, b.dtype)
        a, b = (ops.astype(x, dtypes.widened(dtype), copy=False) for x in (a, b))
        parts = [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
        return ops.astype(ops.stack(parts, axis=axis), dtype, copy=False)


solve = _Solving.solve
inv = _Solving.inv
det = _Solving.det
slogdet = _Solving.slogdet
pinv = _Solving.pinv
matrix_rank = _Solving.matrix_rank
matrix_power = _Solving.matrix_power
cross = _Solving.cross


@kl.kernel
def _crossed(a: kl.In, b: kl.In, out: kl.Out) -> None:
    row = kl.global_id()
    u, v = [[each[row, k] for k in range(3)] for each in (a, b)]
    for k in kl.unroll(3):
        out[row, k] = u[k - 2] * v[k - 1] - u[k - 1] * v[k - 2]


@implements(cross, KERNELS)
def _cross(x1: DispatchTensor, x2: DispatchTensor, axis: int) -> Any:
    """Floats of one shape and dtype take one pass."""
    alike = (x1.shape, x1.dtype) == (x2.shape, x2.dtype) and x1.dtype.is_float and x1.shape[-1:] == (3,)
    if not alike or checks.axis_of("cross", axis, x1.ndim) != x1.ndim - 1:
        return NotImplemented
    out = ops.empty_like(x1)
    _crossed.launch(*(ops.reshape(each, (x1.size // 3, 3)) for each in (x1, x2, out)), threads=x1.size // 3)
    return out


@backward(pinv)
def _pinv_backward(grad: DispatchTensor, out: DispatchTensor, x: DispatchTensor) -> dict[str, Any]:
    """Golub and Pereyra's rule for a constant rank. Unlike the SVD's, it holds at equal singular values."""
    a, p, g = (matrices("pinv", each) for each in (x, out, grad))
    if tall := a.shape[-2] > a.shape[-1]:  # every square product then has the shorter side
        a, p, g = a.mT, p.mT, g.mT
    ph, gh = adjoint(p), adjoint(g)
    ghp, range_part = gh @ p, (ph @ p) @ gh
    share = -(ph @ g) @ ph + (ghp - (a @ p) @ ghp) @ ph + range_part - (range_part @ p) @ a
    return {"x": share.mT if tall else share, "rtol": None}
