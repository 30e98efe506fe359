"""The elementary functions of a complex number, with C99's values at infinities, NaN and on the branch cuts.

Only non-finite values take special paths, so derived gradients are also right on the axes.
"""

from __future__ import annotations

import math
from typing import Any

from ext.lang.frontend import mathematics as m
from ext.lang.frontend.functions import func

INF, NAN = math.inf, math.nan


@func
def _times(size: Any, factor: Any) -> Any:
    """A product that is zero if `factor` is zero, even if `size` is infinite or NaN."""
    return m.where((factor == 0) & ~m.isfinite(size), factor * m.copysign(1.0, size), size * factor)


@func
def _limit(x: Any) -> Any:
    """Beyond this, exp overflows."""
    return 709.0 if x.dtype.bits == 64 else 88.0


@func
def _magnitude(x: Any) -> Any:
    """|x|, whose derivative at 0 is 1."""
    return m.where(x < 0, -x, x)


@func
def _modulus(x: Any, y: Any) -> Any:
    """hypot(x, y), whose derivatives at 0 are 1, so that those of its logarithm are infinite."""
    return m.where((x == 0) & (y == 0), x + y, m.hypot(x, y))


@func
def exp(z: Any) -> Any:
    x, y = z.real, z.imag
    large = x > _limit(x)  # exp(x) overflows, but its product with the cosine may not
    size = m.exp(m.where(large, x * 0.5, x))
    again = m.where(large, size, 1)
    found = complex(size * m.cos(y) * again, m.where((y == 0) & ~m.isfinite(size), y, size * m.sin(y) * again))
    return m.where(m.isinf(x) & ~m.isfinite(y), complex(size, m.where(x > 0, NAN, 0)), found)


@func
def expm1(z: Any) -> Any:
    half, whole = m.sin(z.imag * 0.5), exp(z)
    near = m.expm1(z.real) * m.cos(z.imag) + (0 - 2 * half * half)
    return complex(m.where(abs(z.real) < 1, near, whole.real - 1), whole.imag)


@func
def log(z: Any) -> Any:
    shrink = max(abs(z.real), abs(z.imag)) > 1e38  # the modulus itself might overflow
    scale = m.where(shrink, 0.5, 1.0)
    size = m.log(_modulus(z.real * scale, z.imag * scale)) + m.where(shrink, math.log(2), 0)
    return complex(size, m.atan2(z.imag, z.real))


@func
def log1p(z: Any) -> Any:
    x, y = z.real, z.imag
    far = log(complex(1 + x, y))
    return complex(m.where(max(abs(x), abs(y)) < 0.5, 0.5 * m.log1p(x * (2 + x) + y * y), far.real), far.imag)


@func
def log2(z: Any) -> Any:
    return log(z) * (1 / math.log(2))


@func
def log10(z: Any) -> Any:
    return log(z) * (1 / math.log(10))


@func
def sqrt(z: Any) -> Any:
    """The larger part of the root comes from a sum with no cancellation, and the other from y = 2 * re * im."""
    x, y = z.real, z.imag
    scale = m.where(max(abs(x), abs(y)) > 1, 0.25, 4.0)
    large = m.sqrt((_magnitude(x) * scale + m.hypot(x * scale, y * scale)) * 0.5) * m.where(scale < 1, 2.0, 0.5)
    small, side = m.where(large == 0, y, y / (large * 2)), m.copysign(1.0, y)
    root = m.where(x < 0, complex(small * side, large * side), complex(large, small))
    return m.where(m.isinf(y), complex(INF, y), root)


@func
def _hyperbolic(z: Any, real: Any, imag: Any, odd: bool) -> Any:
    """cosh(z), or sinh(z) if `odd`. `real` and `imag` are the functions of x that multiply cos y and sin y."""
    x, y = z.real, z.imag
    cos, sin = m.cos(y), m.sin(y)
    vanishing = (x == 0) & ~m.isfinite(y)
    first = m.where(vanishing & odd, x, real * cos)
    found = complex(first, m.where(vanishing & (not odd), x, _times(imag, sin)))
    half, sign = m.exp(abs(x) * 0.5), m.copysign(1.0, x)
    far = complex(
        half * 0.5 * cos * half * (sign if odd else 1), _times(half, _times(half * 0.5, sin)) * (1 if odd else sign)
    )
    return m.where(m.isinf(x) & ~m.isfinite(y), complex(real, NAN), m.where(abs(x) > _limit(x), far, found))


@func
def cosh(z: Any) -> Any:
    return _hyperbolic(z, m.cosh(z.real), m.sinh(z.real), False)


@func
def sinh(z: Any) -> Any:
    return _hyperbolic(z, m.sinh(z.real), m.cosh(z.real), True)


@func
def tanh(z: Any) -> Any:
    """Kahan's formula. Far from the imaginary axis, it returns the limit."""
    x, y = z.real, z.imag
    t, s = m.tan(y), m.sinh(x)
    beta = 1 + t * t
    near = complex(beta * m.sqrt(1 + s * s) * s, t) / (1 + beta * s * s)
    near = complex(m.where((x == 0) & ~m.isfinite(y), x, near.real), m.where((y == 0) & m.isnan(x), y, near.imag))
    fading = m.where(m.isinf(x), m.copysign(0.0, y), 4 * m.sin(y) * m.cos(y) * m.exp(-2 * abs(x)))
    return m.where(m.isinf(x) | ((abs(x) > 20) & m.isfinite(y)), complex(m.copysign(1.0, x), fading), near)


@func
def _huge(z: Any) -> Any:
    """Whether z is so large that the inverse functions reduce to logarithms."""
    return (abs(z.real) > 1e18) | (abs(z.imag) > 1e18)


@func
def acos(z: Any) -> Any:
    x, y = z.real, z.imag
    a, b = sqrt(complex(1 - x, -y)), sqrt(complex(1 + x, y))
    near = complex(2 * m.atan2(a.real, b.real), m.asinh(b.real * a.imag - b.imag * a.real))
    far = log(complex(x, _magnitude(y)))
    found = m.where(_huge(z), complex(abs(far.imag), -m.copysign(far.real + math.log(2), y)), near)
    return m.where((x == 0) & m.isnan(y), complex(math.pi / 2, NAN), found)


@func
def acosh(z: Any) -> Any:
    """i acos(z) or its negative, whichever has a non-negative real part."""
    angle, side = acos(z), m.where(m.isnan(z.imag), 1, m.copysign(1.0, z.imag))
    real = m.where(m.isinf(angle.imag), INF, -angle.imag * side)
    return complex(real, angle.real * side)


@func
def asinh(z: Any) -> Any:
    x, y = z.real, z.imag
    a, b = sqrt(complex(1 + y, -x)), sqrt(complex(1 - y, x))
    near = complex(m.asinh(a.real * b.imag - b.real * a.imag), m.atan2(y, a.real * b.real - a.imag * b.imag))
    side = m.copysign(1.0, x)
    far = log(complex(x * side, y))
    found = m.where(_huge(z), complex((far.real + math.log(2)) * side, far.imag), near)
    return m.where(m.isnan(x) & (y == 0), z, found)


@func
def atanh(z: Any) -> Any:
    side = m.copysign(1.0, z.real)
    x, y = z.real * side, z.imag
    gap = _modulus(1 - x, y)
    real = m.where(gap < 0.5, 0.5 * (m.log(m.hypot(1 + x, y)) - m.log(gap)), 0.25 * m.log1p(4 * x / (gap * gap)))
    near = complex(m.where((x == 0) & m.isnan(y), x, real) * side, 0.5 * m.atan2(2 * y, (1 - x) * (1 + x) - y * y))
    fading = m.where(m.isinf(x) | m.isinf(y), 0, x / gap / gap)
    far = complex(fading * side, m.where(m.isnan(y), y, m.copysign(math.pi / 2, y)))
    return m.where((_huge(z) & ~m.isnan(gap)) | m.isinf(x) | m.isinf(y), far, near)


@func
def _rotated(function: Any, z: Any) -> Any:
    """-i function(i z)."""
    found = function(complex(-z.imag, z.real))
    return complex(found.imag, -found.real)


@func
def sin(z: Any) -> Any:
    return _rotated(sinh, z)


@func
def cos(z: Any) -> Any:
    return cosh(complex(-z.imag, z.real))


@func
def tan(z: Any) -> Any:
    return _rotated(tanh, z)


@func
def asin(z: Any) -> Any:
    return _rotated(asinh, z)


@func
def atan(z: Any) -> Any:
    return _rotated(atanh, z)


FUNCTIONS = {
    each.name: each
    for each in (
        exp,
        expm1,
        log,
        log1p,
        log2,
        log10,
        sqrt,
        *(sin, cos, tan, sinh, cosh, tanh),
        *(asin, acos, atan, asinh, acosh, atanh),
    )
}
