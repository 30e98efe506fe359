"""The factorisations that a backend's library may serve. `portable` has kernels for all but the general `eig`.

The public ops have checked the arguments. They are matrices in the last two axes, not empty, with one batch shape and
one dtype: float32, float64, complex64 or complex128.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ext import dtypes, ops
from ext.dispatch import watching
from ext.dispatch.declare import extension, shapes
from ext.dispatch.tensor import DispatchTensor, FloatTensor, Like
from ext.errors import LinAlgError, Unsupported

SINGULAR = "is singular"
NOT_DEFINITE = "is not positive definite"


@extension(autodiff=True, name="ext.linalg.primitives")
class _Primitives:
    @staticmethod
    def cholesky(a: FloatTensor) -> FloatTensor:
        """L of a = L L^H, from the lower triangle. It raises `LinAlgError` unless a is finite and positive definite."""
        raise NotImplementedError

    @staticmethod
    def solve(a: FloatTensor, b: FloatTensor) -> FloatTensor:
        """x of a x = b, by LU with partial pivoting. It raises `LinAlgError` at a pivot of zero."""
        raise NotImplementedError

    @staticmethod
    def inv(a: FloatTensor) -> FloatTensor:
        """`solve` for the identity."""
        return _Primitives.solve(a, identity(a, a.shape[-1]))

    @staticmethod
    def solve_triangular(a: FloatTensor, b: FloatTensor, upper: bool) -> FloatTensor:
        """x of a x = b, from one triangle of a. A zero on the diagonal gives infinities or NaN."""
        raise NotImplementedError

    @staticmethod
    def det(a: FloatTensor) -> FloatTensor:
        """The determinant, from the same LU factors that `solve` uses."""
        raise NotImplementedError

    @staticmethod
    def slogdet(a: FloatTensor) -> tuple[FloatTensor, FloatTensor]:
        """The determinant's sign, and the logarithm of its magnitude."""
        raise NotImplementedError

    @staticmethod
    def qr(a: FloatTensor, complete: bool) -> tuple[FloatTensor, FloatTensor]:
        """Q and R, whose diagonal is real."""
        raise NotImplementedError

    @staticmethod
    def eigh(a: FloatTensor, vectors: bool) -> tuple[FloatTensor, ...]:
        """Ascending eigenvalues from the lower triangle, then the vectors if asked for. NaN unless a is finite."""
        raise NotImplementedError

    @staticmethod
    def svd(a: FloatTensor, vectors: bool, full: bool) -> tuple[FloatTensor, ...]:
        """Descending singular values, then U and V^H if asked for. NaN unless a is finite."""
        raise NotImplementedError

    @staticmethod
    def eig(a: FloatTensor, vectors: bool) -> tuple[FloatTensor, ...]:
        """Complex eigenvalues, then unit eigenvectors if asked for. NaN unless a is finite."""
        raise NotImplementedError


@extension(name="ext.linalg.cores")
class _Cores:
    """The inner solvers, which get scaled and finite matrices. So a GPU's library need not handle NaN or overflow."""

    @staticmethod
    def pivots(a: FloatTensor) -> FloatTensor:
        """The diagonal of the LU factors, negated wherever rows were swapped."""
        raise NotImplementedError

    @staticmethod
    def qr(a: FloatTensor, complete: bool) -> tuple[FloatTensor, FloatTensor]:
        """As the primitive, for matrices whose greatest element in each column is about 1, or 0, or NaN."""
        raise NotImplementedError

    @staticmethod
    def eigh(a: FloatTensor, vectors: bool) -> tuple[FloatTensor, ...]:
        """As the primitive, for Hermitian matrices whose greatest element is about 1, or 0."""
        raise NotImplementedError

    @staticmethod
    def svd(a: FloatTensor, vectors: bool, full: bool) -> tuple[FloatTensor, ...]:
        """As the primitive, for matrices whose greatest element is about 1, or 0."""
        raise NotImplementedError

    @staticmethod
    def eig(a: FloatTensor, vectors: bool) -> tuple[FloatTensor, ...]:
        """As the primitive, for matrices whose greatest element is about 1, or 0."""
        raise Unsupported(
            f"eig: {a.device.backend} has no solver for general eigenvalue problems; "
            "use eigh for Hermitian matrices, or move the tensor with .to('cpu')"
        )


Primitives, Cores = _Primitives, _Cores


def failure(name: str, problem: str, failed: Any) -> LinAlgError:
    """The error for the first matrix that a NumPy mask of the batch's shape marks."""
    which = f"matrix {np.argwhere(failed)[0].tolist()} of the batch" if np.ndim(failed) else "the matrix"
    return LinAlgError(f"{name}: {which} {problem}")


def any_on_host(mask: DispatchTensor) -> bool:
    """Read a mask back. Under `ext.jit`, each replay then repeats the whole call of the op that reads it."""
    watching.tell("unseen")
    with watching.only():
        return bool((mask if mask.size <= 1 << 16 else ops.any(mask)).numpy().any())


def refuse(name: str, problem: str, failed: DispatchTensor, a: DispatchTensor) -> None:
    """Raise `failure` if a mask, with an element for each matrix of `a`, marks any."""
    if failed.device.backend != "meta" and any_on_host(failed):
        with watching.only():
            raise failure(name, problem, failed.numpy().reshape(a.shape[:-2]))


def adjoint(x: DispatchTensor) -> DispatchTensor:
    """The conjugate transpose."""
    return (ops.conj(x) if x.dtype.is_complex else x).mT


def identity(like: DispatchTensor, rows: int, columns: int | None = None) -> DispatchTensor:
    """A read-only identity matrix for each matrix of `like`."""
    one = ops.eye(rows, columns, dtype=like.dtype, device=like.device)
    return ops.broadcast_to(one, (*like.shape[:-2], *one.shape))


@shapes(_Cores.eig)
def _eig_shapes(a: DispatchTensor, vectors: bool) -> tuple[Like, ...]:
    dtype = dtypes.complex_of(dtypes.component(a.dtype))
    return (Like(a.shape[:-1], dtype), Like(a.shape, dtype))[: 1 + vectors]
