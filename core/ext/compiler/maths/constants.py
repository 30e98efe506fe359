"""Mathematical constants as long fractions, and their splitting into floats."""

from __future__ import annotations

import math
from fractions import Fraction

from ext.dtypes import DType


def _odd_series(n: int, sign: int, bits: int) -> Fraction:
    """atanh(1/n) for sign 1 and atan(1/n) for sign -1, to nearly `bits` bits."""
    total, power, k = 0, (1 << bits) // n, 0
    while power:
        total += sign**k * (power // (2 * k + 1))
        power //= n * n
        k += 1
    return Fraction(total, 1 << bits)


# Machin's formula. Reducing the largest float64 angle reads 1216 bits.
PI = 16 * _odd_series(5, -1, 1280) - 4 * _odd_series(239, -1, 1280)
# ln((n + 1) / (n - 1)) = 2 atanh(1/n), and 10 = 2^3 * 5/4.
LN2 = 2 * _odd_series(3, 1, 160)
LN10 = 3 * LN2 + 2 * _odd_series(9, 1, 160)


def split(value: Fraction, *widths: int) -> list[float]:
    """Floats whose sum approaches `value`, each with at most its width in significant bits."""
    parts = []
    for width in widths:
        mantissa, exponent = math.frexp(value)
        parts.append(math.ldexp(round(math.ldexp(mantissa, width)), exponent - width))
        value -= Fraction(parts[-1])
    return parts


def high_low(value: Fraction, dtype: DType, *, short: bool = False) -> list[float]:
    """`value` as a sum of two floats. A `short` high part times any exponent of `dtype` is exact."""
    precision, exponent_bits = (24, 8) if dtype.bits == 32 else (53, 11)
    return split(value, precision - exponent_bits * short, precision)
