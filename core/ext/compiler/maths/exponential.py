"""Exponentials: a power of two, made from bits, times a polynomial in the reduced argument."""

from __future__ import annotations

from ext.compiler.build import where
from ext.compiler.ir import Node
from ext.compiler.maths import polynomials
from ext.compiler.maths.constants import LN2, high_low
from ext.compiler.maths.floats import (
    bias,
    by_dtype,
    clamp,
    fma,
    from_exponent,
    horner,
    nearest,
    two_sum,
)


def exp(x: Node) -> Node:
    """e^x."""
    # At the lower bound the scale is exactly 0, so masked logits avoid the processor's slow underflow.
    bound = float(2 * bias(x) * LN2)
    fraction, scale = exp_factors(clamp(x, -bound, bound))
    return fraction * scale * scale


def exp_factors(x: Node) -> tuple[Node, Node]:
    """p in [1/2, 2] and a power of two s with e^x = p s^2, for |x| <= 2 bias ln 2.

    No single float scales to both subnormal and overflowing results. Reducing by 2 ln 2 makes the two
    factors equal, which saves three integer instructions for one more term.
    """
    high, low = high_low(2 * LN2, x.dtype, short=True)
    n, field = nearest(x, float(1 / (2 * LN2)), bias(x))
    r = fma(n, -low, fma(n, -high, x))
    return fma(fma(horner(r, polynomials.EXP_WIDE), r, 1), r, 1), from_exponent(field)


def exp2(x: Node) -> Node:
    """2^x, exact at whole numbers."""
    x = clamp(x, -2 * bias(x), 2 * bias(x))
    n, fields = nearest(x, 1, 2 * bias(x))
    r = x - n
    return _scale(fma(horner(r, polynomials.EXP2), r, 1), fields)


def expm1(x: Node) -> Node:
    """e^x - 1 = 2^n (e^r - 1) + (2^n - 1), computed at half size because 2^n alone may overflow."""
    head, tail, field = _reduce(clamp(x, -40, by_dtype(x, 89, 710)), None, bias(x) - 1)
    half = from_exponent(field)
    result = fma(half, tail, fma(half, head, half - 0.5)) * 2
    return where(abs(x) < 2.0**-60, x, result)


def exp_of_sum(high: Node, low: Node) -> Node:
    """e^(high + low) for a tiny `low`. It is accurate enough that exact powers round to their exact values."""
    bound = by_dtype(high, 128, 1024)
    low = where(abs(high) < bound, low, 0)
    head, tail, fields = _reduce(clamp(high, -bound, bound), low, 2 * bias(high))
    total, error = two_sum(1, head)
    return _scale(total + (error + tail), fields)


def _reduce(x: Node, extra: Node | None, offset: int) -> tuple[Node, Node, Node]:
    """head, tail and the bits of n + offset, with e^(x + extra) = 2^n (1 + head + tail) and head exact."""
    high, low = high_low(LN2, x.dtype, short=True)
    n, field = nearest(x, float(1 / LN2), offset)
    head, rest = fma(n, -high, x), n * -low if extra is None else fma(n, -low, extra)
    r = head + rest
    return head, fma(r * r, horner(r, polynomials.EXPM1), rest), field


def _scale(x: Node, fields: Node) -> Node:
    """x 2^n from the bits of n + 2 bias, in two steps of which only the second can round."""
    half = fields >> 1
    return x * from_exponent(half) * from_exponent(fields - half)
