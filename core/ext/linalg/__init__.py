"""The Array API's `linalg`: products, norms, factorisations and solvers, on batches of real or complex matrices."""

import typing as _typing

from ext.linalg import gradients, portable  # noqa: F401 - they register the rules and the kernels
from ext.linalg.factors import cholesky, eig, eigh, eigvals, eigvalsh, qr, svd, svdvals
from ext.linalg.norms import diagonal, matrix_norm, trace, vector_norm
from ext.linalg.solving import cross, det, inv, matrix_power, matrix_rank, pinv, slogdet, solve
from ext.ops.manipulation import matrix_transpose
from ext.ops.products import matmul, outer, tensordot, vecdot
from ext.suggestions import refusing as _refusing

__all__ = [
    "cholesky", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh", "inv", "matmul", "matrix_norm",
    "matrix_power", "matrix_rank", "matrix_transpose", "outer", "pinv", "qr", "slogdet", "solve", "svd", "svdvals",
    "tensordot", "trace", "vecdot", "vector_norm",
]  # fmt: skip

if not _typing.TYPE_CHECKING:  # a type checker should still report a misspelt name
    __getattr__ = _refusing(__name__)
