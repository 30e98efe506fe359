"""What the `cuda` and `rocm` backends share: a printer, a run-time compiler binding, an engine, BLAS and the FFT.

Only `engine`, `blas` and `fft` use CuPy, so kernels compile on a machine that has neither it nor a driver.
"""

from typing import Any

import ext


def implement(backend: str) -> None:
    """Register the vendor library's ops for a backend. The library itself loads at the first call."""
    from ext_cupy_engine.fft import VendorFft

    ext.fft.register(backend, VendorFft())

    @ext.implements("ext.primitives.matrix_product", backend)
    def matrix_product(a: Any, b: Any, engine: Any) -> Any:
        from ext_cupy_engine import blas

        return blas.matrix_product(a, b, engine)
