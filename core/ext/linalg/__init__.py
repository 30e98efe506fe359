"""The products, norms and traces of the Array API's `linalg`. It has no factorisations or solvers."""

from ext.linalg.norms import diagonal, matrix_norm, trace, vector_norm
from ext.ops.manipulation import matrix_transpose
from ext.ops.products import matmul, outer, tensordot, vecdot

__all__ = [
    "diagonal",
    "matmul",
    "matrix_norm",
    "matrix_transpose",
    "outer",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]
