"""The primitives of `ext.linalg` through NumPy's LAPACK, for backends whose arrays are NumPy's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import ext

Array = Any


def _raising(name: str, problem: str, function: Callable[..., Any], a: Array, *rest: Array) -> Any:
    """NumPy does not say which matrix failed, so after an error this tries each one."""
    try:
        with np.errstate(all="ignore"):
            return function(a, *rest)
    except np.linalg.LinAlgError:
        from ext.linalg.primitives import failure

        failed = np.zeros(a.shape[:-2], bool)
        for place in np.ndindex(failed.shape):
            try:
                with np.errstate(all="ignore"):
                    function(a[place], *(each[place] for each in rest))
            except np.linalg.LinAlgError:
                failed[place] = True
                break
        raise failure(name, problem, failed) from None


def _where_finite(name: str, function: Callable[[Array], Any], a: Array) -> tuple[Array, ...]:
    """Call LAPACK only on the finite matrices, since an infinity can make it loop forever."""
    if np.isfinite(a).all():
        return tuple(_raising(name, "did not converge", function, a))
    bad = ~np.isfinite(a).all(axis=(-2, -1))
    results = _where_finite(name, function, np.where(bad[..., None, None], 0, a))
    for each in results:
        each[bad] = np.nan
    return results


def _finite_cholesky(a: Array) -> Array:
    lower = np.linalg.cholesky(a)
    if not np.isfinite(lower.diagonal(0, -2, -1)).all():
        raise np.linalg.LinAlgError
    return lower


def _cholesky(a: Array) -> Array:
    return _raising("cholesky", "is not positive definite", _finite_cholesky, a)


def _solve(a: Array, b: Array) -> Array:
    return _raising("solve", "is singular", np.linalg.solve, a, b)


def _inv(a: Array) -> Array:
    return _raising("inv", "is singular", np.linalg.inv, a)


def _solve_triangular(a: Array, b: Array, upper: bool) -> Array:
    """LU swaps no rows of an upper triangle, and a lower triangle is an upper one reversed."""
    if not upper:
        return _solve_triangular(a[..., ::-1, ::-1], b[..., ::-1, :], True)[..., ::-1, :].copy()
    triangle = np.triu(a)
    diagonal = np.einsum("...ii->...i", triangle)
    diagonal[diagonal == 0] = np.nan
    return _solve(triangle, b)


def _det(a: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(np.linalg.det(a))


def _slogdet(a: Array) -> tuple[Array, ...]:
    with np.errstate(all="ignore"):
        return tuple(map(np.asarray, np.linalg.slogdet(a)))


def _qr(a: Array, complete: bool) -> tuple[Array, ...]:
    with np.errstate(all="ignore"):
        return tuple(np.linalg.qr(a, "complete" if complete else "reduced"))


def _eigh(a: Array, vectors: bool) -> tuple[Array, ...]:
    lower = a if np.isfinite(a).all() else np.tril(a)
    return _where_finite("eigh", np.linalg.eigh if vectors else lambda x: [np.linalg.eigvalsh(x)], lower)


def _svd(a: Array, vectors: bool, full: bool) -> tuple[Array, ...]:
    if not vectors:
        return _where_finite("svd", lambda x: [np.linalg.svdvals(x)], a)
    u, s, vh = _where_finite("svd", lambda x: np.linalg.svd(x, full), a)
    return s, u, vh


def _eig(a: Array, vectors: bool) -> tuple[Array, ...]:
    found = _where_finite("eig", np.linalg.eig if vectors else lambda x: [np.linalg.eigvals(x)], a)
    return tuple(each.astype(np.result_type(a, np.complex64), copy=False) for each in found)


def register(backend: str, wrap: Callable[[Any], Any] = lambda function: function) -> None:
    """Make NumPy serve the primitives on a backend. `ext.linalg` itself loads at its first use."""
    for function in (_cholesky, _solve, _inv, _solve_triangular, _det, _slogdet, _qr, _eigh, _svd, _eig):
        ext.implements(f"ext.linalg.primitives.{function.__name__[1:]}", backend)(wrap(function))
