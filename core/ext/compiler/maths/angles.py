"""Argument reduction: an angle as a number of quarter turns and a remainder of at most about pi/4."""

from __future__ import annotations

import math
from itertools import pairwise

from ext.compiler.build import assign, cast, const, get, if_, reduce, unsigned, var, where
from ext.compiler.ir import Node
from ext.compiler.maths.constants import PI, high_low, split
from ext.compiler.maths.floats import bias, bits, by_dtype, fma, fraction_bits, nearest, two_product, two_sum


def reduce_angle(a: Node) -> tuple[Node, Node, Node]:
    """n, high and low with a = n pi/2 + high + low, for a >= 0. Only n's two lowest bits have meaning."""
    parts = _subtract_multiple(a)
    variables = [var(part) for part in parts]
    huge = a > by_dtype(a, 1e5, 1e8)
    with if_(reduce("or", huge)):
        chosen = huge & (a < math.inf)
        for variable, exact, part in zip(variables, _payne_hanek(a), parts):
            assign(variable, where(chosen, exact, part))
    quadrant, high, low = map(get, variables)
    return quadrant, high, low


def _subtract_multiple(a: Node) -> tuple[Node, Node, Node]:
    """Cody and Waite's method, for n < 2^16 (float32) or 2^26 (float64). Infinity leaves a NaN in `low`."""
    widths: tuple[int, ...] = by_dtype(a, (8, 8, 4, 24, 24), (26, 26, 53, 53))
    *short, middle, last = split(PI / 2, *widths)
    n, quadrant = nearest(a, float(2 / PI))
    # These steps are exact even where an fma is split: the parts are short, and end above the ulp of 1/2.
    for part in short:
        a = fma(n, -part, a)
    product, product_error = two_product(n, -middle)
    high, error = two_sum(a, product)
    return quadrant, high, error + fma(n, -last, product_error)


def _payne_hanek(a: Node) -> tuple[Node, Node, Node]:
    """Payne-Hanek reduction of any large angle, in integer words of the float's size.

    With a = m 2^e for an integer m, the first e bits of 1 / 2pi add only whole turns. The next three words, times m,
    give the fraction of a turn. Two words of that survive the worst cancellation, which is 32 bits in float32 and 64 in
    float64.
    """
    size, point = a.dtype.bits, fraction_bits(a)
    mantissa = unsigned(a) & (1 << point) - 1 | 1 << point
    first, second, third = _window((unsigned(a) >> point) + (size - bias(a) - point), bias(a) + size - point)
    partial = mantissa * second
    lower = partial + _multiply_high(mantissa, third)
    upper = mantissa * first + _multiply_high(mantissa, second) + cast(lower < partial, lower.dtype)

    quadrant = (upper + (1 << size - 3)) >> size - 2
    upper = upper - (quadrant << size - 2)
    # The signed fraction, in three pieces that each convert exactly.
    quarter, half = size // 4, size // 2
    top = bits(upper) >> quarter
    middle = bits((upper & (1 << quarter) - 1) << half | lower >> half)
    bottom = bits(lower & (1 << half) - 1)
    turns, turns_low = two_sum(
        cast(top, a.dtype) * 2.0 ** (quarter - size), cast(middle, a.dtype) * 2.0 ** (-size - half)
    )
    turns_low = fma(cast(bottom, a.dtype), 2.0 ** (-2 * size), turns_low)

    turn, turn_low = high_low(2 * PI, a.dtype)
    high, low = two_product(turns, turn)
    return bits(quadrant), *two_sum(high, fma(turns_low, turn, fma(turns, turn_low, low)))


def _window(start: Node, last_start: int) -> list[Node]:
    """Three words of the binary fraction 1 / 2pi, from bit `start`, counting one word of zeros in front."""
    size = start.dtype.bits
    count = last_start // size + 4
    digits = (1 << size * (count - 1)) // (2 * PI)
    table = [const(digits >> size * place, start.dtype) for place in reversed(range(count))]
    words = table[:4]
    index, shift = start >> size.bit_length() - 1, start & size - 1
    for position in range(1, count - 3):
        here = index.eq(position)
        words = [where(here, entry, word) for entry, word in zip(table[position:], words)]
    return [word << shift | following >> size - shift for word, following in pairwise(words)]


def _multiply_high(a: Node, b: Node) -> Node:
    """The upper word of an unsigned product."""
    half = a.dtype.bits // 2
    mask = (1 << half) - 1
    a_high, a_low, b_high, b_low = a >> half, a & mask, b >> half, b & mask
    first = a_high * b_low + (a_low * b_low >> half)
    second = a_low * b_high + (first & mask)
    return a_high * b_high + (first >> half) + (second >> half)
