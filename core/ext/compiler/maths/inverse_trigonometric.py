"""asin, acos, atan and atan2: a polynomial on a short interval, and reflections for the rest."""

from __future__ import annotations

from fractions import Fraction

from ext.compiler.build import apply, where
from ext.compiler.ir import Node
from ext.compiler.maths import polynomials
from ext.compiler.maths.constants import PI, high_low
from ext.compiler.maths.floats import bits, flip_sign, fma, odd_series


def asin(x: Node) -> Node:
    """asin x."""
    steep, angle = _asin_or_acos(abs(x))
    return flip_sign(where(steep, _subtract_from(PI / 2, angle), angle), x)


def acos(x: Node) -> Node:
    """acos x."""
    steep, angle = _asin_or_acos(abs(x))
    outer = where(x < 0, _subtract_from(PI, angle), angle)
    return where(steep, outer, _subtract_from(PI / 2, flip_sign(angle, x)))


def atan(x: Node) -> Node:
    """atan x."""
    a = abs(x)
    steep = a > 1
    return flip_sign(_first_quadrant(where(steep, 1 / a, a), steep), x)


def atan2(y: Node, x: Node) -> Node:
    """The angle of the point (x, y)."""
    rise, run = abs(y), abs(x)
    steep = rise > run
    ratio = where(steep, run, rise) / where(steep, rise, run)
    # 0 / 0 counts as 0, and inf / inf as 1.
    ratio = where(rise.eq(run), where(run.eq(0), run, 1), ratio)
    angle = _first_quadrant(ratio, steep)
    return flip_sign(where(bits(x) < 0, _subtract_from(PI, angle), angle), y)


def _asin_or_acos(a: Node) -> tuple[Node, Node]:
    """Whether a > 1/2; and there acos a = 2 asin sqrt((1 - a) / 2), elsewhere asin a."""
    steep = a > 0.5
    z = where(steep, fma(a, -0.5, 0.5), a * a)
    return steep, odd_series(where(steep, apply("sqrt", z) * 2, a), z, polynomials.ASIN)


def _first_quadrant(ratio: Node, steep: Node) -> Node:
    """atan(ratio) for a ratio in [0, 1], or atan(1 / ratio) in the lanes of `steep`."""
    angle = odd_series(ratio, ratio * ratio, polynomials.ATAN)
    return where(steep, _subtract_from(PI / 2, angle), angle)


def _subtract_from(constant: Fraction, angle: Node) -> Node:
    high, low = high_low(constant, angle.dtype)
    return high - (angle - low)
