"""What the `cuda` and `rocm` backends share: a printer, a run-time compiler binding, an engine and libraries.

Only `engine` and the libraries' modules use CuPy, so kernels compile on a machine that has neither it nor a driver.
"""

from functools import partial
from typing import Any

import ext
from ext.dispatch.declare import when_declared

_SOLVERS = (
    "primitives.cholesky", "primitives.solve", "primitives.solve_triangular", "cores.pivots", "cores.qr",
    "cores.eigh", "cores.svd", "cores.eig",
)  # fmt: skip


def implement(backend: str) -> None:
    """Register the vendor library's ops for a backend. The library itself loads at the first call."""
    from ext_cupy_engine.fft import VendorFft

    ext.fft.register(backend, VendorFft(keeps_input=backend == "cuda"))

    @ext.implements("ext.primitives.matrix_product", backend, native=False)
    def matrix_product(a: Any, b: Any) -> Any:
        from ext_cupy_engine import blas

        return blas.matrix_product(a, b)

    for name in _SOLVERS:
        when_declared(f"ext.linalg.{name}", partial(_implement_solver, backend))


def _implement_solver(backend: str, op: Any) -> None:
    def call(*args: Any) -> Any:
        from ext_cupy_engine import solvers

        return getattr(solvers, op.name)(*args)

    call.__signature__ = op.signature  # type: ignore[attr-defined]
    ext.implements(op.id, backend)(call)
