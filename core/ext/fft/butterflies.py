"""Butterflies: transforms of a few points in one thread's registers, unrolled at compile time."""

from __future__ import annotations

import cmath
import functools
import math
from collections.abc import Sequence
from typing import Any

from ext.lang.frontend.functions import Builtin
from ext.lang.frontend.operators import operate
from ext.lang.frontend.values import Complex

_add, _sub, _mul, _neg = (functools.partial(operate, op) for op in ("add", "sub", "mul", "neg"))


def _product(a: Complex, b: Complex) -> Complex:
    real = operate("fma", a.real, b.real, _neg(_mul(a.imag, b.imag)))
    return Complex(real, operate("fma", a.real, b.imag, _mul(a.imag, b.real)))


@Builtin
def times(a: Any, b: Any) -> Any:
    """A complex product in four instructions. `a` may be real."""
    return _product(a, b) if isinstance(a, Complex) else Complex(_mul(a, b.real), _mul(a, b.imag))


def _twiddled(x: Complex, k: int, n: int) -> Complex:
    """x exp(-2 pi i k / n). Quarter turns are exact and free."""
    if 4 * k % n:
        w = cmath.exp(-2j * math.pi * k / n)
        return _product(x, Complex(w.real, w.imag))
    for _ in range(4 * k // n % 4):
        x = Complex(x.imag, _neg(x.real))
    return x


def _odd_prime(x: Sequence[Complex]) -> list[Complex]:
    """Values k and n - k share their sums of cosines and of sines."""
    n = len(x)
    half = range(1, n // 2 + 1)
    sums, differences = ([op(x[j], x[n - j]) for j in half] for op in (_add, _sub))
    out = [functools.reduce(_add, sums, x[0])] * n

    def weighted(terms: Sequence[Complex], wave: Any, k: int, start: Complex | None) -> Complex:
        for j, term in zip(half, terms):
            weight = wave(2 * math.pi * (j * k % n) / n)
            parts = (
                (operate("fma", a, weight, b) for a, b in zip(term, start))
                if start
                else (_mul(a, weight) for a in term)
            )
            start = Complex(*parts)
        assert start
        return start

    for k in half:
        even, odd = weighted(sums, math.cos, k, x[0]), _twiddled(weighted(differences, math.sin, k, None), 1, 4)
        out[k], out[n - k] = _add(even, odd), _sub(even, odd)
    return out


def _dft(x: Sequence[Complex]) -> list[Complex]:
    n = len(x)
    if n <= 2:
        return list(x) if n == 1 else [_add(*x), _sub(*x)]
    factor = next((each for each in (4, 2, 3, 5) if n % each == 0 and each < n), None)
    if factor is None:
        return _odd_prime(x)
    parts = [_dft(x[start::factor]) for start in range(factor)]
    columns = [_dft([_twiddled(part[k], j * k, n) for j, part in enumerate(parts)]) for k in range(n // factor)]
    return [column[j] for j in range(factor) for column in columns]


@Builtin
def dft(x: Sequence[Complex]) -> Any:
    """The forward transform of a tuple of complex numbers."""
    return tuple(_dft(x))
