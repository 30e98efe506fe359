"""Special functions: the relatives of erf and gamma, and modified Bessel functions.

Each is one elementwise kernel. A series has as many terms as float32 or float64 needs.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ext import lang as kl
from ext.aten.lowerings.pointwise import elementwise, promoted_call
from ext.aten.lowerings.table import CallInfo, lowers
from ext.dispatch.tensor import DispatchTensor as Tensor

_ROOT_PI = math.sqrt(math.pi)
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B2, B4, ...
_SHIFT = 10  # from here on, the asymptotic series in those numbers reach float64's precision


def _erfcx_series(terms: int) -> tuple[float, tuple[float, ...]]:
    """Weideman's expansion of the Faddeeva function: its scale L, and a polynomial in (L - x) / (L + x)."""
    scale, angles = math.sqrt(terms / math.sqrt(2)), np.arange(1 - 2 * terms, 2 * terms) * math.pi / (2 * terms)
    t = scale * np.tan(angles / 2)
    samples = np.exp(-t * t) * (scale * scale + t * t)
    return scale, tuple(float(samples @ np.cos(n * angles)) / (2 * terms) for n in range(1, terms + 1))


def _zeta_beyond_1(s: int, end: int = 1000) -> float:
    tail: float = end ** (1.0 - s) / (s - 1) + end**-s / 2 + s * end ** (-1.0 - s) / 12
    return math.fsum(n**-s for n in range(2, end)) + tail


_ERFCX = {32: _erfcx_series(20), 64: _erfcx_series(42)}
#: The Taylor series of lgamma(2 + t) / t.
_LGAMMA = (1 - np.euler_gamma, *((-1) ** k * _zeta_beyond_1(k) / k for k in range(2, 28)))
_STIRLING = tuple(b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1))
_DIGAMMA = tuple(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))
_EULER_MACLAURIN = tuple(b / math.factorial(2 * k) for k, b in enumerate(_BERNOULLI, 1))


@kl.func
def _polynomial(x: Any, coefficients: Any) -> Any:
    total = kl.cast(coefficients[-1], x.dtype)
    for each in coefficients[-2::-1]:
        total = total * x + each
    return total


@kl.func
def _scaled_tail(x: Any) -> Any:
    """exp(x²) erfc(x), for x >= 0."""
    scale, coefficients = _ERFCX[x.dtype.bits]
    inverse = 1 / (scale + x)
    return (_polynomial(2 * scale * inverse - 1, coefficients) * inverse + 1 / _ROOT_PI) * inverse


@kl.func
def _gaussian(x: Any, sign: int) -> Any:
    """exp(±x²). The square of the leading bits is exact, so the exponential magnifies no rounding."""
    size = kl.minimum(abs(x), 30)
    head = kl.floor(size * 64) / 64
    return kl.exp(sign * head * head) * kl.exp(sign * (size - head) * (size + head))


@kl.elementwise
def _erfc(x: Any) -> Any:
    tail = _gaussian(x, -1) * _scaled_tail(abs(x))
    return kl.where(abs(x) < 0.5, 1 - kl.erf(x), kl.where(x < 0, 2 - tail, tail))


@kl.elementwise
def _erfcx(x: Any) -> Any:
    tail = _scaled_tail(abs(x))
    return kl.where(x < 0, 2 * _gaussian(x, 1) - tail, tail)


@kl.func
def _inverse_erf(y: Any, rest: Any) -> Any:
    """The z >= 0 with erf(z) = y and erfc(z) = rest, by Newton's method on erf near 0 and on log erfc beyond."""
    target = kl.log(rest)
    logarithm = target + kl.log1p(y)
    middle = 4.33 + logarithm / 2  # Winitzki's approximation
    z = kl.where(y < 0.5, y * (_ROOT_PI / 2), kl.sqrt(kl.sqrt(middle * middle - logarithm / 0.147) - middle))
    for _ in range(3 if y.dtype.bits == 32 else 4):
        tail = _scaled_tail(z)
        z += _ROOT_PI / 2 * kl.where(y < 0.5, (y - kl.erf(z)) * kl.exp(z * z), (kl.log(tail) - z * z - target) * tail)
    return kl.where(rest == 0, math.inf, z)


@kl.elementwise
def _erfinv(y: Any) -> Any:
    return kl.copysign(_inverse_erf(abs(y), 1 - abs(y)), y)


@kl.elementwise
def _ndtri(p: Any) -> Any:
    return kl.copysign(math.sqrt(2) * _inverse_erf(abs(2 * p - 1), 2 * kl.minimum(p, 1 - p)), p - 0.5)


@kl.elementwise
def _lgamma(x: Any) -> Any:
    """Small arguments reduce to [1.5, 2.5], which keeps the zeros at 1 and 2 exact. Negative ones are reflected."""
    size = abs(x)
    whole = kl.round(size)
    t, product = size - whole, kl.cast(1, x.dtype)
    for k in kl.unroll(2, _SHIFT):
        product *= kl.where(k < whole, k + t, 1)
    near = t * _polynomial(t, _LGAMMA[: 13 if x.dtype.bits == 32 else None])
    near += kl.where(whole < 2, -kl.log1p(t), 0) + kl.where(whole == 0, -1, 1) * kl.log(
        kl.where(whole == 0, t, product)
    )
    far = (size - 0.5) * (kl.log(size) - 1) + (math.log(2 * math.pi) - 1) / 2
    found = kl.where(whole <= _SHIFT, near, far + _polynomial(1 / (size * size), _STIRLING) / size)
    reflected = -kl.log(size) - kl.log(abs(kl.sin(math.pi * t)) / math.pi) - found
    return kl.where(kl.isinf(x) | ((x <= 0) & (t == 0)), math.inf, kl.where(x < 0, reflected, found))


@kl.elementwise
def _digamma(x: Any) -> Any:
    start = kl.where(x < 0, 1 - x, x)
    shifted = start + _SHIFT
    square = 1 / (shifted * shifted)
    found = kl.log(shifted) - 0.5 / shifted - square * _polynomial(square, _DIGAMMA)
    for k in kl.unroll(_SHIFT):
        found -= 1 / (start + (_SHIFT - 1 - k))
    fraction = x - kl.round(x)
    reflected = kl.where(fraction == 0, math.nan, found - math.pi / kl.tan(math.pi * fraction))
    return kl.where(x == 0, -1 / x, kl.where(x < 0, reflected, found))


@kl.func
def _positive_zeta(s: Any, q: Any) -> Any:
    shifted = q + _SHIFT
    power = kl.pow(shifted, -s)
    total, term = kl.pow(shifted, 1 - s) / (s - 1) + power / 2, power * s / shifted
    for k, coefficient in enumerate(_EULER_MACLAURIN):
        total += coefficient * term
        term = term * (s + (2 * k + 1)) / shifted * (s + (2 * k + 2)) / shifted
    for n in range(_SHIFT):
        total += kl.pow(q + (_SHIFT - 1 - n), -s)
    return total


@kl.elementwise
def _zeta(s: Any, q: Any) -> Any:
    """Hurwitz's. For q < 0 it is the sum over all integers, less the terms before q."""
    s, q = kl.cast(s, (s + q).dtype), kl.cast(q, (s + q).dtype)
    found = _positive_zeta(s, kl.where(q > 0, q, 1 - q))
    if q <= 0:
        found = _positive_zeta(s, q - kl.floor(q)) + (1 - 2 * (s % 2)) * (_positive_zeta(s, kl.ceil(q) - q) - found)
        found = kl.where(q == kl.floor(q), math.inf, kl.where(s == kl.floor(s), found, math.nan))
    return kl.where(s == 1, math.inf, kl.where(s < 1, math.nan, found))


@kl.elementwise
def _scaled_zeta(x: Any, s: float, factor: float) -> Any:
    return factor * _zeta(s, x)


@lowers("polygamma", when=lambda call, order, x: 0 <= order < 34)  # a larger factorial overflows float32
def _polygamma(call: CallInfo, order: int, x: Tensor) -> Tensor:
    factor = (-1.0) ** (order + 1) * math.factorial(order)
    return promoted_call(call, (lambda each: _scaled_zeta(each, order + 1.0, factor)) if order else _digamma, x)


@kl.elementwise
def _bessel_i(x: Any, order: kl.Const[int], scaled: kl.Const[bool]) -> Any:
    """I0 or I1, times exp(-|x|) if `scaled`: the power series, or the asymptotic one beyond a limit."""
    (limit, terms), size = (9, 18) if x.dtype.bits == 32 else (19, 36), abs(x)
    near = far = kl.cast(1, x.dtype)
    for k in kl.unroll(terms, 0, -1):
        near = 1 + near * (size * size) * (0.25 / (k * (k + order)))
        far = 1 + far * (1 / size) * (((2 * k - 1) ** 2 - 4 * order) / (8 * k))
    near, far = near * (size / 2 if order else 1), far / (math.sqrt(2 * math.pi) * kl.sqrt(size))
    found = (
        kl.where(size < limit, near * kl.exp(-size), far)
        if scaled
        else kl.where(size < limit, near, far * kl.exp(size))
    )
    return kl.copysign(found, x) if order else found


elementwise("erfc prims::erfc", _erfc)
elementwise("special_erfcx prims::erfcx", _erfcx)
elementwise("erfinv prims::erf_inv", _erfinv)
elementwise("special_ndtri prims::ndtri", _ndtri)
elementwise("lgamma prims::lgamma", _lgamma)
elementwise("digamma prims::digamma", _digamma)
elementwise("special_zeta special_zeta.other_scalar special_zeta.self_scalar prims::zeta", _zeta, 2)
elementwise("i0 special_modified_bessel_i0 prims::bessel_i0", lambda x: _bessel_i(x, 0, False))
elementwise("special_i1 special_modified_bessel_i1 prims::bessel_i1", lambda x: _bessel_i(x, 1, False))
elementwise("special_i0e prims::bessel_i0e", lambda x: _bessel_i(x, 0, True))
elementwise("special_i1e prims::bessel_i1e", lambda x: _bessel_i(x, 1, True))
