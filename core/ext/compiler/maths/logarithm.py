"""Logarithms: with x = 2^k (1 + f) and s = f / (2 + f), ln x = k ln 2 + 2 atanh s."""

from __future__ import annotations

import math
from fractions import Fraction

from ext import dtypes
from ext.compiler.build import cast, const, where
from ext.compiler.ir import Node
from ext.compiler.maths import polynomials
from ext.compiler.maths.constants import LN2, LN10, high_low
from ext.compiler.maths.floats import (
    bias,
    bits,
    by_dtype,
    fma,
    fraction_bits,
    from_bits,
    from_exponent,
    horner,
    two_product,
    two_sum,
)


def log(x: Node) -> Node:
    """ln x."""
    return _with_limits(x, _natural(*_decompose(x)))


def log2(x: Node) -> Node:
    """The logarithm to base 2, exact at powers of two."""
    k, f = _decompose(x)
    high, low = high_low(1 / LN2, x.dtype)
    return _with_limits(x, k + fma(f, high, fma(f, low, _tail(f) * high)))


def log10(x: Node) -> Node:
    """The logarithm to base 10."""
    k, f = _decompose(x)
    high, low = high_low(1 / LN10, x.dtype)
    step_high, step_low = high_low(LN2 / LN10, x.dtype, short=True)
    small = fma(k, step_low, fma(f, low, _tail(f) * high))
    return _with_limits(x, fma(k, step_high, fma(f, high, small)))


def log1p(x: Node, doubled: Node | None = None) -> Node:
    """ln(1 + x), plus ln 2 in the lanes of `doubled`."""
    total = x + 1
    exponent, mantissa = _split(total)
    # f = (1 + x) 2^-k - 1 is computed from x, since 1 + x has lost its low bits. For a huge x, the 1 is negligible.
    scale = from_exponent(bias(x) - exponent)
    f = where(x < 2.0**60, fma(x, scale, scale - 1), mantissa - 1)
    k = _to_float(exponent, x)
    if doubled is not None:
        k = where(doubled, k + 1, k)
    return where(x.eq(0), x, _with_limits(total, _natural(k, f)))


def log_as_sum(x: Node) -> tuple[Node, Node]:
    """ln x as a high and a low part, with about 10 bits more than one float holds."""
    k, f = _decompose(x)
    inverse = 1 / (f + 2)
    s = f * inverse
    s_low = fma(-s, f, fma(s, -2, f)) * inverse
    # 2 atanh s = 2 s + 2/3 s^3 + s^5 P(s^2). The first two terms need both parts.
    z, z_low = two_product(s, s)
    cube, cube_low = two_product(s, z)
    ratio, ratio_low = high_low(Fraction(2, 3), x.dtype)
    term, low = two_product(cube, ratio)
    low = fma(fma(s, z_low, cube_low), ratio, low)
    # s_low contributes through the derivative, 2 / (1 - z).
    low = fma(s_low + s_low, fma(z, z + 1, 1), low)
    low = fma(cube, fma(z, horner(z, polynomials.ATANH_TAIL), ratio_low), low)
    ln2, ln2_low = high_low(LN2, x.dtype, short=True)
    series, series_error = two_sum(s + s, term)
    high, error = two_sum(k * ln2, series)
    high, low = two_sum(high, fma(k, ln2_low, low + series_error + error))
    return _with_limits(x, high), low


def _split(x: Node) -> tuple[Node, Node]:
    """The integer k and the m in [sqrt(1/2), sqrt 2) with x = 2^k m, for a positive normal x."""
    root_half = by_dtype(x, 0x3F3504F3, 0x3FE6A09E667F3BCD)
    exponent = (bits(x) - root_half) >> fraction_bits(x)
    return exponent, from_bits(bits(x) - (exponent << fraction_bits(x)))


def _to_float(exponent: Node, like: Node) -> Node:
    # Few vector units convert 64-bit integers.
    return cast(cast(exponent, dtypes.int32), like.dtype)


def _decompose(x: Node) -> tuple[Node, Node]:
    """k and f, both exact, for a positive finite x."""
    subnormal, shift = x < 2.0 ** (1 - bias(x)), fraction_bits(x)
    exponent, mantissa = _split(where(subnormal, x * 2.0**shift, x))
    k = _to_float(exponent, x)
    return where(subnormal, k - shift, k), mantissa - 1


def _tail(f: Node) -> Node:
    """ln(1 + f) - f. As 2 s = f - s f, the division's error reaches only this small part."""
    s = f / (f + 2)
    z = s * s
    return s * fma(z, horner(z, polynomials.ATANH), -f)


def _natural(k: Node, f: Node) -> Node:
    high, low = high_low(LN2, f.dtype, short=True)
    return fma(k, high, f) + fma(k, low, _tail(f))


def _with_limits(x: Node, result: Node) -> Node:
    """`result` where x is positive and finite, and the logarithm's special values elsewhere."""
    not_positive = where(x.eq(0), -math.inf, const(math.nan, x.dtype))
    return where(x > 0, where(x < math.inf, result, x), not_positive)
