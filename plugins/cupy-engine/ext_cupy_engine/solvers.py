"""The primitives of `ext.linalg` through cuSOLVER or hipSOLVER.

Most routines take one matrix at a time, so small matrices and large batches are left to the portable kernels.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import cupy
import cupyx
import cupyx.cusolver
import numpy as np
from cupy_backends.cuda.api import runtime
from cupy_backends.cuda.libs import cublas, cusolver

from ext.errors import DeviceError, LinAlgError
from ext.linalg.primitives import NOT_DEFINITE, SINGULAR, failure
from ext_cupy_engine import cusolver64

_PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}
_INT_MAX = 2**31 - 1
_FEW_COLUMNS = 64

#: For each primitive, the smallest order at which the library beats the portable kernels on one matrix.
LEAST_ORDER = {"cholesky": 100, "lu": 400, "solve_triangular": 33, "qr": 33, "eigh": 33, "svd": 33, "eig": 0}


def _when_faster(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(a: Any, *rest: Any) -> Any:
            count, (m, n) = math.prod(a.shape[:-2]), a.shape[-2:]
            if min(m, n) < LEAST_ORDER[name] * count or m * n > _INT_MAX:
                return NotImplemented
            try:
                return function(a, *rest)
            except (cusolver.CUSOLVERError, cublas.CUBLASError) as error:
                raise DeviceError(f"{name}: the vendor's library reported {error} for shape {a.shape}") from error

        return call

    return decorate


def _routine(name: str, a: Any) -> Any:
    return getattr(cusolver, _PREFIXES[a.dtype.char] + name)


def _by_columns(a: Any) -> Any:
    """A column-major copy, with one batch axis."""
    return a.swapaxes(-2, -1).copy("C").reshape(-1, a.shape[-1], a.shape[-2])


def _each(function: Callable[..., Any], *arrays: Any) -> tuple[Any, ...]:
    """The results of a function for each matrix, stacked."""
    batch = arrays[0].shape[:-2]
    if not batch:
        return tuple(function(*arrays))
    results = [function(*(each[place] for each in arrays)) for place in np.ndindex(batch)]
    return tuple(cupy.stack(parts).reshape(*batch, *parts[0].shape) for parts in zip(*results))


def _converged(name: str, function: Callable[..., Any], a: Any) -> tuple[Any, ...]:
    try:
        with cupyx.errstate(linalg="raise"):
            return _each(function, a)
    except np.linalg.LinAlgError as error:
        raise LinAlgError(f"{name}: the vendor's solver did not converge") from error


def _refuse(name: str, problem: str, failed: Any, a: Any) -> None:
    if (found := failed.get()).any():
        raise failure(name, problem, found.reshape(a.shape[:-2]))


# It zeroes what lies before the diagonal, and reports a diagonal that is not finite: the library lets that pass.
_finish_cholesky = cupy.ElementwiseKernel(
    "int64 n",
    "T x, raw int32 info",
    """
    const unsigned int place = i % (n * n), column = place / (unsigned int)n, row = place - column * n;
    if (row < column) x = 0;
    else if (row == column && !isfinite(abs(x))) info[i / (n * n)] = 1;
    """,
    "ext_finish_cholesky",
)


@_when_faster("cholesky")
def cholesky(a: Any) -> Any:
    """See the primitive."""
    x, n, handle, lower = (
        _by_columns(a),
        a.shape[-1],
        cupy.cuda.device.get_cusolver_handle(),
        cublas.CUBLAS_FILL_MODE_LOWER,
    )
    info = cupy.empty(len(x), np.int32)
    size = _routine("potrf_bufferSize", a)(handle, lower, n, x.data.ptr, n)
    work = cupy.empty(size, a.dtype)
    for k, matrix in enumerate(x):
        _routine("potrf", a)(handle, lower, n, matrix.data.ptr, n, work.data.ptr, size, info.data.ptr + 4 * k)
    _finish_cholesky(n, x, info)
    _refuse("cholesky", NOT_DEFINITE, info, a)
    return x.reshape(a.shape).swapaxes(-2, -1)


def _lu(a: Any) -> tuple[Any, Any, Any]:
    """The column-major factors, the 1-based swaps, and which matrices have a zero pivot."""
    x, n, handle = _by_columns(a), a.shape[-1], cupy.cuda.device.get_cusolver_handle()
    swaps, info = cupy.empty((len(x), n), np.int32), cupy.empty(len(x), np.int32)
    work = cupy.empty(_routine("getrf_bufferSize", a)(handle, n, n, x.data.ptr, n), a.dtype)
    for k, (matrix, own) in enumerate(zip(x, swaps)):
        _routine("getrf", a)(handle, n, n, matrix.data.ptr, n, work.data.ptr, own.data.ptr, info.data.ptr + 4 * k)
    return x, swaps, info


# Where each row was before the swaps.
_origins = cupy.ElementwiseKernel(
    "raw int32 swaps, int32 n",
    "int32 origin",
    """
    int row = i;
    for (int j = n - 1; j >= 0; --j) {
        const int other = swaps[j] - 1;
        row = row == j ? other : row == other ? j : row;
    }
    origin = row;
    """,
    "ext_origins",
)


def _solve_many(lu: Any, swaps: Any, b: Any) -> list[Any]:
    """`getrs` makes its swaps one after another, which is slow for many columns. This gathers the rows once."""
    from cupyx.scipy.linalg import solve_triangular

    x = b[_origins(swaps, len(swaps), size=len(swaps))]
    x = solve_triangular(lu, x, lower=True, unit_diagonal=True, overwrite_b=True)
    return [solve_triangular(lu, x, overwrite_b=True)]


@_when_faster("lu")
def solve(a: Any, b: Any) -> Any:
    """See the primitive."""
    (factors, swaps, info), (n, k) = _lu(a), b.shape[-2:]
    if k > _FEW_COLUMNS:
        (x,) = _each(_solve_many, factors.reshape(a.shape).swapaxes(-2, -1), swaps.reshape(a.shape[:-1]), b)
    else:
        x, handle, unused = _by_columns(b), cupy.cuda.device.get_cusolver_handle(), cupy.empty(1, np.int32)
        for matrix, own, side in zip(factors, swaps, x):
            pointers = (matrix.data.ptr, n, own.data.ptr, side.data.ptr, n, unused.data.ptr)
            _routine("getrs", a)(handle, cublas.CUBLAS_OP_N, n, k, *pointers)
        x = x.reshape(*b.shape[:-2], k, n).swapaxes(-2, -1)
    _refuse("solve", SINGULAR, info, a)
    return x


@_when_faster("lu")
def pivots(a: Any) -> Any:
    """See `Cores.pivots`."""
    factors, swaps, _ = _lu(a)
    diagonal = factors.diagonal(0, 1, 2)
    return cupy.where(swaps == cupy.arange(1, a.shape[-1] + 1), diagonal, -diagonal).reshape(a.shape[:-1])


@_when_faster("solve_triangular")
def solve_triangular(a: Any, b: Any, upper: bool) -> Any:
    """See the primitive."""
    from cupyx.scipy import linalg

    return _each(lambda matrix, side: [linalg.solve_triangular(matrix, side, lower=not upper)], a, b)[0]


@_when_faster("qr")
def qr(a: Any, complete: bool) -> tuple[Any, ...]:
    """See `Cores.qr`."""
    return _each(lambda matrix: cupy.linalg.qr(matrix, "complete" if complete else "reduced"), a)


@_when_faster("eigh")
def _eigh_of_each(a: Any, vectors: bool) -> tuple[Any, ...]:
    return _converged("eigh", cupy.linalg.eigh if vectors else lambda x: [cupy.linalg.eigvalsh(x)], a)


def _are_orthonormal(q: Any) -> bool:
    """Freivalds' test, for square matrices."""
    n = q.shape[-1]
    probe = cupy.asarray(np.random.default_rng(0).choice([-1, 1], (n, 1)).astype(q.dtype))
    rows = q.swapaxes(-2, -1)
    return bool(abs(q @ (rows @ probe).conj() - probe).max() <= 40 * math.sqrt(n) * np.finfo(q.dtype).eps)


def eigh(a: Any, vectors: bool) -> Any:
    """See `Cores.eigh`. The library's complex vectors are not always orthonormal: then the portable kernels serve."""
    if a.ndim == 2 or a.shape[-1] < LEAST_ORDER["eigh"] or a.size > _INT_MAX or not cusolver64.has("syevBatched"):
        found = _eigh_of_each(a, vectors)
    else:
        values, info = cusolver64.syev_batched(x := _by_columns(a), vectors)
        _refuse("eigh", "did not converge", info, a)
        found = (values.reshape(a.shape[:-1]), x.reshape(a.shape).swapaxes(-2, -1))[: 1 + vectors]
    suspect = found is not NotImplemented and vectors and a.dtype.kind == "c"
    return NotImplemented if suspect and not _are_orthonormal(found[1]) else found


def _svd_of_one(a: Any, vectors: bool, full: bool) -> Any:
    """The polar decomposition is about four times as fast as the QR iteration, but fails on a singular matrix."""
    if cusolver64.has("gesvdp") and (found := cusolver64.gesvdp(a, vectors, full)):
        return found
    if not vectors:
        return [cupy.linalg.svd(a, compute_uv=False)]
    u, s, vh = cupy.linalg.svd(a, full)
    return s, u, vh


@_when_faster("svd")
def svd(a: Any, vectors: bool, full: bool) -> tuple[Any, ...]:
    """See `Cores.svd`."""
    return _converged("svd", lambda x: _svd_of_one(x, vectors, full), a)


@_when_faster("eig")
def eig(a: Any, vectors: bool) -> Any:
    """See `Cores.eig`. hipSOLVER has none."""
    if runtime.is_hip or not hasattr(cupy.linalg, "eig") or not cupyx.cusolver.check_availability("geev"):
        return NotImplemented
    return _converged("eig", cupy.linalg.eig if vectors else lambda x: [cupy.linalg.eigvals(x)], a)
