"""Portable maths: each function of `opcodes.MATHS_UNARY` and `MATHS_BINARY` in basic instructions.

With a true fma, the exponentials, logarithms, sin and cos are within 2 ulp over the whole range, fmod is
exact, and the rest are within 4 ulp. Special values follow C99's Annex F. A float32 expansion uses no 64-bit
type, and none uses memory. Only fmod and the reduction of huge angles branch.
"""

from __future__ import annotations

from collections.abc import Callable

from ext.compiler.ir import Node
from ext.compiler.maths import (
    algebraic,
    error_function,
    exponential,
    hyperbolic,
    inverse_trigonometric,
    logarithm,
    power,
    remainder,
    trigonometric,
)

__all__ = ["expand"]

_EXPANSIONS: dict[str, Callable[..., Node]] = {
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "log": logarithm.log,
    "log2": logarithm.log2,
    "log10": logarithm.log10,
    "log1p": logarithm.log1p,
    "pow": power.power,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "asin": inverse_trigonometric.asin,
    "acos": inverse_trigonometric.acos,
    "atan": inverse_trigonometric.atan,
    "atan2": inverse_trigonometric.atan2,
    "sinh": hyperbolic.sinh,
    "cosh": hyperbolic.cosh,
    "tanh": hyperbolic.tanh,
    "asinh": hyperbolic.asinh,
    "acosh": hyperbolic.acosh,
    "atanh": hyperbolic.atanh,
    "erf": error_function.erf,
    "rsqrt": algebraic.rsqrt,
    "hypot": algebraic.hypot,
    "fmod": remainder.fmod,
}


def expand(op: str, *args: Node) -> Node:
    """Emit the function `op` on float32 or float64 operands of any width."""
    return _EXPANSIONS[op](*args)
