"""The factorisations in the kernel language, for every backend with a compiler. Importing this registers them."""

from ext.linalg.portable import cholesky, elimination, householder, jacobi, scaling

__all__ = ["cholesky", "elimination", "householder", "jacobi", "scaling"]
