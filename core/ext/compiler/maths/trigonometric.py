"""sin, cos and tan, from the sine and cosine of the reduced angle."""

from __future__ import annotations

from ext.compiler.build import where
from ext.compiler.ir import Node
from ext.compiler.maths import polynomials
from ext.compiler.maths.angles import reduce_angle
from ext.compiler.maths.floats import bits, flip_sign, fma, horner


def sin(x: Node) -> Node:
    """sin x."""
    return flip_sign(_in_quadrant(*_sine_and_cosine(x)), x)


def cos(x: Node) -> Node:
    """cos x = sin(|x| + pi/2)."""
    quadrant, sine, cosine = _sine_and_cosine(x)
    return _in_quadrant(quadrant + 1, sine, cosine)


def tan(x: Node) -> Node:
    """tan x, which in odd quadrants is -cot r."""
    quadrant, sine, cosine = _sine_and_cosine(x)
    even = (quadrant & 1).eq(0)
    ratio = where(even, sine, cosine) / where(even, cosine, sine)
    return flip_sign(ratio, bits(x) ^ quadrant << x.dtype.bits - 1)


def _sine_and_cosine(x: Node) -> tuple[Node, Node, Node]:
    """n, sin r and cos r, where |x| = n pi/2 + r."""
    quadrant, high, low = reduce_angle(abs(x))
    z = fma(high, high, high * (low + low))
    sine = high + fma(high * z, horner(z, polynomials.SIN), low)
    return quadrant, sine, fma(z, horner(z, polynomials.COS), 1)


def _in_quadrant(quadrant: Node, sine: Node, cosine: Node) -> Node:
    """sin(n pi/2 + r)."""
    return flip_sign(where((quadrant & 1).eq(0), sine, cosine), quadrant << sine.dtype.bits - 2)
