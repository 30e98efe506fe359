"""x^y = e^(y ln |x|). The exponent is held in two floats, because the exponential magnifies its error."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from ext.compiler.build import apply, where
from ext.compiler.ir import Node
from ext.compiler.maths.exponential import exp_of_sum
from ext.compiler.maths.floats import flip_sign, fma, two_product
from ext.compiler.maths.logarithm import log_as_sum


def _whole_power(x: Node, n: int) -> Node:
    """By repeated squaring, in two floats, because each step would double the error."""
    base = abs(x) if n > 0 else 1 / abs(x)
    base_low = None if n > 0 else base * fma(-base, abs(x), 1)
    high, low = base, base_low
    for bit in f"{abs(n):b}"[1:]:
        square, error = two_product(high, high)
        high, low = square, error if low is None else fma(high + high, low, error)
        if bit == "1":
            product, error = two_product(high, base)
            high, low = product, fma(low, base, error if base_low is None else fma(high, base_low, error))
    assert low is not None
    size = where((high > 0) & (high < math.inf), high + low, high)
    return flip_sign(size, x) if n % 2 else size


# Constant exponents for which plain arithmetic meets the same error bound and special cases.
_SHORTCUTS: dict[float, Callable[[Node], Node]] = {
    **{n: partial(_whole_power, n=n) for n in (*range(-32, -1), *range(5, 33))},
    -1: lambda x: 1 / x,
    # A WebGPU driver may drop an `abs` that follows a square root, and so keep the sign of -0.0.
    0.5: lambda x: where((x < 0) & (x > -math.inf), math.nan, apply("sqrt", abs(x))),
    -0.5: lambda x: 1 / _SHORTCUTS[0.5](x),
    1: lambda x: x,
    1.5: lambda x: abs(x) * _SHORTCUTS[0.5](x),
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
}


def has_shortcut(exponent: Node) -> bool:
    """Whether a few instructions give this power, which is then faster than a target's own `pow`."""
    return exponent.op == "const" and exponent.attr in _SHORTCUTS


def power(x: Node, y: Node) -> Node:
    """x^y."""
    if has_shortcut(y):
        return _SHORTCUTS[y.attr](x)
    base = abs(x)
    log_high, log_low = log_as_sum(base)
    high, low = two_product(y, log_high)
    result = exp_of_sum(high, fma(y, log_low, low))

    half = y * 0.5
    whole = apply("trunc", y).eq(y)
    odd = whole & apply("trunc", half).ne(half)
    result = where(y.eq(0) | x.eq(1) | (base.eq(1) & whole), 1, result)
    result = where(odd, flip_sign(result, x), result)
    return where((x < 0) & (x > -math.inf) & ~whole, math.nan, result)
