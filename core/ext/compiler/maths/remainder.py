"""fmod by long division of the mantissas, in integers, so that it is exact even without a true fma."""

from __future__ import annotations

import math

from ext.compiler.build import assign, break_if, cast, const, get, loop, reduce, var, where
from ext.compiler.ir import Node
from ext.compiler.maths.floats import bias, bits, flip_sign, fma, fraction_bits, from_exponent


def fmod(x: Node, y: Node) -> Node:
    """x - trunc(x / y) y, with the sign of x."""
    a, b, point = abs(x), abs(y), fraction_bits(x)
    valid = (a < math.inf) & (b > 0)
    (a_field, dividend), (b_field, divisor) = _decompose(a), _decompose(b)
    # A subnormal divisor moves up to full length; the remainder moves back down.
    padding = bias(x) + point - (bits(cast(divisor, x.dtype)) >> point)
    distance = where(valid & (a >= b), a_field - b_field + padding, 0)
    rest = _shifted_remainder(dividend, distance, divisor << padding, x) >> padding
    result = cast(rest, x.dtype) * 2.0**-point * from_exponent(b_field)
    return where(valid, where(a < b, x, flip_sign(result, x)), math.nan)


def _decompose(a: Node) -> tuple[Node, Node]:
    """The integers e >= 1 and m with a = m 2^(e - bias - fraction_bits)."""
    field = bits(a) >> fraction_bits(a)
    field = where(field < 1, 1, field)
    return field, bits(a) - (field - 1 << fraction_bits(a))


def _shifted_remainder(dividend: Node, distance: Node, divisor: Node, like: Node) -> Node:
    """dividend 2^distance mod divisor, for a dividend below twice the divisor.

    An iteration brings down 18 bits (float32) or 47 (float64). That is few enough for a float estimate of the
    quotient to be off by less than 1, so the signed remainder fits a word although the products wrap.
    """
    stride = fraction_bits(like) - 5
    magic = const(3 << fraction_bits(like) - 1, like.dtype, like.width)
    inverse = 1 / cast(divisor, like.dtype)
    remainder, left = var(dividend), var(distance)
    with loop():
        rest, count = get(remainder), get(left)
        step = where(count > stride, stride, count)
        estimate = fma(cast(rest, like.dtype), inverse * from_exponent(step + bias(like)), magic)
        assign(remainder, (rest << step) - (bits(estimate) - bits(magic)) * divisor)
        assign(left, count - step)
        break_if(reduce("and", count <= stride))
    rest = get(remainder)
    return where(rest < 0, rest + divisor, rest)
