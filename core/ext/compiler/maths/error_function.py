"""erf: a polynomial near zero, and beyond 1 a polynomial for the logarithm of 1 - erf."""

from __future__ import annotations

from ext.compiler.build import apply, where
from ext.compiler.ir import Node
from ext.compiler.maths import polynomials
from ext.compiler.maths.floats import by_dtype, clamp, flip_sign, fma, horner


def erf(x: Node) -> Node:
    """erf x, which rounds to 1 from the end of the fitted interval on."""
    a = abs(x)
    near = fma(a, horner(a * a, polynomials.ERF), a)
    far = 1 - apply("exp", horner(clamp(a, 1, by_dtype(x, 4, 6)) - 1, polynomials.LOG_ERFC))
    return flip_sign(where(a < 1, near, far), x)
