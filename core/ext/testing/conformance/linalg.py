"""Cholesky and LU, by their residuals. The norms in `arrays` go through QR and Jacobi's method."""

from __future__ import annotations

import numpy as np

from ext import Device, linalg
from ext.errors import LinAlgError
from ext.testing.checks import assert_close
from ext.testing.conformance.common import put, raises, sample
from ext.testing.suite import case


@case
def cholesky_factors_or_names_the_matrix(device: Device) -> None:
    x = sample((3, 7, 7))
    a = x @ x.mT + np.eye(7, dtype="f")
    assert_close(linalg.cholesky(put(device, a)), np.linalg.cholesky(a), rtol=1e-4, atol=1e-5)
    a[2, 4, 4] = -1
    with raises(LinAlgError, "matrix [2]"):
        linalg.cholesky(put(device, a))


@case
def a_solve_pivots(device: Device) -> None:
    a, b = sample((3, 7, 7)) * (1 - np.eye(7, dtype="f")), sample((3, 7, 2), seed=1)
    assert_close(a @ linalg.solve(put(device, a), put(device, b)).numpy(), b, rtol=0, atol=1e-4)
