"""Factorisations: Cholesky, QR, eigenvalues and the SVD."""

from __future__ import annotations

from typing import Literal, NamedTuple

from ext import dtypes, ops
from ext.dispatch.declare import extension
from ext.dispatch.tensor import DenseTensor, DispatchTensor, FloatTensor
from ext.dtypes import DType
from ext.errors import InvalidArgument
from ext.linalg.arguments import matrices, of_empty
from ext.linalg.primitives import Primitives, adjoint, identity
from ext.linalg.singular import singular_values
from ext.ops import checks
from ext.ops.statistics import rounded_back


class QRResult(NamedTuple):
    """What `qr` returns."""

    Q: DispatchTensor
    R: DispatchTensor


class EigResult(NamedTuple):
    """What `eig` and `eigh` return."""

    eigenvalues: DispatchTensor
    eigenvectors: DispatchTensor


class SVDResult(NamedTuple):
    """What `svd` returns."""

    U: DispatchTensor
    S: DispatchTensor
    Vh: DispatchTensor


def _no_values(a: DispatchTensor, dtype: DType) -> DispatchTensor:
    return of_empty(a, ops.empty((*a.shape[:-2], min(a.shape[-2:])), dtype, device=a.device))


def _eigenpairs(subject: str, x: DispatchTensor, hermitian: bool, vectors: bool) -> tuple[DispatchTensor, ...]:
    a = matrices(subject, x, square=True)
    if a.size:  # the gradient of the values needs the vectors
        found = (Primitives.eigh if hermitian else Primitives.eig)(a, vectors or a._followed())
    else:
        real = dtypes.component(a.dtype)
        dtype = real if hermitian else dtypes.complex_of(real)
        found = _no_values(a, dtype), ops.astype(a, dtypes.promote(dtype, a.dtype))
    return tuple(rounded_back(each, x) for each in found) if hermitian and a is not x else found


@extension(autodiff=True, name="ext.linalg")
class _Factors:
    @staticmethod
    def cholesky(x: DenseTensor, /, *, upper: bool = False) -> FloatTensor:
        """L of `x = L L^H` from the lower triangle; with `upper`, U of `x = U^H U` from the upper one.

        It raises `LinAlgError` unless each matrix is finite and positive definite.

        >>> ext.linalg.cholesky(ext.asarray([[4.0, 2.0], [2.0, 10.0]])).tolist()
        [[2.0, 0.0], [1.0, 3.0]]
        """
        a = matrices("cholesky", x, square=True)
        if checks.flag("cholesky", "upper", upper) and a.size:
            return rounded_back(adjoint(Primitives.cholesky(adjoint(a))), x)
        return rounded_back(Primitives.cholesky(a) if a.size else a, x)

    @staticmethod
    def qr(x: DenseTensor, /, mode: Literal["reduced", "complete"] = "reduced") -> tuple[FloatTensor, FloatTensor]:
        """`(Q, R)`: orthonormal columns times an upper triangle. Q has min(m, n) columns, or m if "complete".

        >>> q, r = ext.linalg.qr(ext.ones((5, 2)))
        >>> q.shape, r.shape, ext.allclose(q @ r, ext.ones((5, 2)))
        ((5, 2), (2, 2), True)
        """
        if mode not in ("reduced", "complete"):
            raise InvalidArgument(f"qr: mode={mode!r} is unknown; use 'reduced' or 'complete'")
        a = matrices("qr", x)
        if a.size:
            q, r = Primitives.qr(a, mode == "complete")
        else:
            k = a.shape[-2] if mode == "complete" else min(a.shape[-2:])
            q, r = of_empty(a, identity(a, a.shape[-2], k)), a[..., :k, :]
        return QRResult(rounded_back(q, x), rounded_back(r, x))

    @staticmethod
    def eigh(x: DenseTensor, /) -> tuple[FloatTensor, FloatTensor]:
        """`(eigenvalues, eigenvectors)` of Hermitian matrices, from the lower triangle: ascending, and as columns.

        >>> values, vectors = ext.linalg.eigh(ext.asarray([[2.0, 1.0], [1.0, 2.0]]))
        >>> values.tolist()
        [1.0, 3.0]
        >>> (vectors * values @ vectors.mT).tolist()
        [[2.0, 1.0], [1.0, 2.0]]
        """
        return EigResult(*_eigenpairs("eigh", x, hermitian=True, vectors=True))

    @staticmethod
    def eigvalsh(x: DenseTensor, /) -> FloatTensor:
        """The eigenvalues of `eigh`.

        >>> ext.linalg.eigvalsh(ext.asarray([[2.0, 1.0], [1.0, 2.0]])).tolist()
        [1.0, 3.0]
        """
        return _eigenpairs("eigvalsh", x, hermitian=True, vectors=False)[0]

    @staticmethod
    def eig(x: DenseTensor, /) -> tuple[FloatTensor, FloatTensor]:
        """Complex `(eigenvalues, eigenvectors)` in no order, as unit columns. It runs on `cpu` and `cuda`.

        >>> x = ext.asarray([[0.0, -1.0], [1.0, 0.0]])
        >>> values, vectors = ext.linalg.eig(x)
        >>> ext.allclose(x @ vectors, vectors * values, atol=1e-6)
        True
        """
        return EigResult(*_eigenpairs("eig", x, hermitian=False, vectors=True))

    @staticmethod
    def eigvals(x: DenseTensor, /) -> FloatTensor:
        """The eigenvalues of `eig`.

        >>> ext.sort(ext.imag(ext.linalg.eigvals(ext.asarray([[0.0, -1.0], [1.0, 0.0]])))).tolist()
        [-1.0, 1.0]
        """
        return _eigenpairs("eigvals", x, hermitian=False, vectors=False)[0]

    @staticmethod
    def svd(x: DenseTensor, /, full_matrices: bool = True) -> tuple[FloatTensor, FloatTensor, FloatTensor]:
        """`(U, S, Vh)`, with S descending. U and Vh are square, or have min(m, n) vectors without `full_matrices`.

        >>> u, s, vh = ext.linalg.svd(ext.asarray([[2.0, 1.0], [1.0, 2.0]]))
        >>> s.tolist()
        [3.0, 1.0]
        >>> (u * s @ vh).tolist()
        [[2.0, 1.0], [1.0, 2.0]]
        """
        a, full = matrices("svd", x), checks.flag("svd", "full_matrices", full_matrices)
        if a.size:
            s, u, vh = Primitives.svd(a, True, full)
        else:
            k, s = None if full else min(a.shape[-2:]), _no_values(a, dtypes.component(a.dtype))
            u, vh = of_empty(a, identity(a, a.shape[-2], k)), of_empty(a, identity(a, a.shape[-1], k).mT)
        return SVDResult(rounded_back(u, x), rounded_back(s, x), rounded_back(vh, x))

    @staticmethod
    def svdvals(x: DenseTensor, /) -> FloatTensor:
        """The singular values, descending.

        >>> ext.linalg.svdvals(ext.asarray([[2.0, 1.0], [1.0, 2.0]])).tolist()
        [3.0, 1.0]
        """
        a = matrices("svdvals", x)
        return rounded_back(singular_values(a) if a.size else _no_values(a, dtypes.component(a.dtype)), x)


cholesky = _Factors.cholesky
qr = _Factors.qr
eigh = _Factors.eigh
eigvalsh = _Factors.eigvalsh
eig = _Factors.eig
eigvals = _Factors.eigvals
svd = _Factors.svd
svdvals = _Factors.svdvals
