"""Functions of a square root: rsqrt and hypot."""

from __future__ import annotations

import math

from ext.compiler.build import apply, const, where
from ext.compiler.ir import Node
from ext.compiler.maths.floats import bias, bits, by_dtype, fma, fraction_bits, from_bits


def rsqrt(x: Node) -> Node:
    """1 / sqrt x."""
    return 1 / apply("sqrt", x)


def hypot(x: Node, y: Node) -> Node:
    """sqrt(x^2 + y^2), scaled by a power of two where the larger square would overflow or underflow."""
    a, b = abs(x), abs(y)
    swap = a < b
    large, small = where(swap, b, a), where(swap, a, b)
    limit, step = by_dtype(x, (2.0**50, 2.0**95), (2.0**400, 2.0**760))
    scale = where(large > limit, 1 / step, where(large < 1 / limit, step, const(1, x.dtype)))
    inverse = from_bits((bias(x) * 2 << fraction_bits(x)) - bits(scale))
    large, small = large * scale, small * scale
    result = apply("sqrt", fma(large, large, small * small)) * inverse
    return where(a.eq(math.inf) | b.eq(math.inf), math.inf, result)
