"""The factorisations in the kernel language, for every backend with a compiler. Importing this registers them."""

from ext.linalg.portable import elimination, householder, jacobi, scaling

__all__ = ["elimination", "householder", "jacobi", "scaling"]
