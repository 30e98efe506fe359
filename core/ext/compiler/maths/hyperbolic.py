"""Hyperbolic functions and their inverses, computed on |x| so that their symmetry is exact."""

from __future__ import annotations

import math

from ext.compiler.build import apply, where
from ext.compiler.ir import Node
from ext.compiler.maths import polynomials
from ext.compiler.maths.constants import LN2
from ext.compiler.maths.exponential import exp_factors
from ext.compiler.maths.floats import (
    at_most,
    bias,
    by_dtype,
    flip_sign,
    fma,
    from_exponent,
    horner,
    nearest,
    odd_series,
)
from ext.compiler.maths.logarithm import log1p

# Past this, asinh x and acosh x are ln 2x and ln 2(x + 1) to full precision; below it x^2 cannot overflow.
_LARGE = 2.0**60


def sinh(x: Node) -> Node:
    """(e^x - e^-x) / 2, or a polynomial where that would cancel."""
    a = abs(x)
    half = _half_exp(a)
    return flip_sign(where(a < 1, odd_series(a, a * a, polynomials.SINH), half - 0.25 / half), x)


def cosh(x: Node) -> Node:
    """(e^x + e^-x) / 2."""
    half = _half_exp(abs(x))
    return half + 0.25 / half


def tanh(x: Node) -> Node:
    """(e^2x - 1) / (e^2x + 1), with one division and no second formula for small x.

    Write e^2x = s e^2r with s a power of two, and v = (r coth r + r) / 2. Then e^2r = v / (v - r), so
    tanh x = ((s - 1) v + r) / ((s + 1) v - r). The result is so insensitive to r at large x that one float
    of ln 2 is enough.
    """
    a = at_most(abs(x), by_dtype(x, 10, 20))
    n, field = nearest(a, float(2 / LN2), bias(x))
    r, s = fma(n, float(-LN2 / 2), a), from_exponent(field)
    v = fma(fma(horner(r * r, polynomials.COTH), r, 0.5), r, 0.5)
    return flip_sign(fma(s - 1, v, r) / fma(s + 1, v, -r), x)


def asinh(x: Node) -> Node:
    """ln(x + sqrt(x^2 + 1)) = log1p(x + x^2 / (1 + sqrt(x^2 + 1)))."""
    a = abs(x)
    large = a > _LARGE
    excess = fma(a, a / (1 + apply("sqrt", fma(a, a, 1))), a)
    return flip_sign(log1p(where(large, a, excess), doubled=large), x)


def acosh(x: Node) -> Node:
    """ln(x + sqrt(x^2 - 1)) = log1p(t + sqrt(t^2 + 2 t)) with t = x - 1."""
    t, large = x - 1, x > _LARGE
    excess = t + apply("sqrt", fma(t, t, t + t))
    return where(x < 1, math.nan, log1p(where(large, x, excess), doubled=large))


def atanh(x: Node) -> Node:
    """ln((1 + x) / (1 - x)) / 2 = log1p(2 x / (1 - x)) / 2."""
    a = abs(x)
    return flip_sign(apply("log1p", (a + a) / (1 - a)) * 0.5, x)


def _half_exp(a: Node) -> Node:
    """e^a / 2 for a >= 0, which stays finite a little longer than e^a."""
    fraction, scale = exp_factors(at_most(a, bias(a)))
    return fraction * scale * (scale * 0.5)
