"""Complex arithmetic, as arithmetic on pairs of reals."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from ext import dtypes
from ext.lang.frontend import values
from ext.lang.frontend.complex_functions import FUNCTIONS
from ext.lang.frontend.context import error
from ext.lang.frontend.functions import Func
from ext.lang.frontend.operators import operate as do
from ext.lang.frontend.operators import select
from ext.lang.frontend.values import Complex


def operate(op: str, *operands: Any) -> Any:
    """Apply an operator or a function to operands of which at least one is complex."""
    if op == "pow" and not isinstance(operands[1], Complex) and values.dtype_of(operands[1]).is_integer:
        return _whole_power(*operands)
    if op in ("mul", "div") and not isinstance(operands[1], Complex):
        return Complex(*(do(op, part, operands[1]) for part in operands[0]))
    if op == "mul" and not isinstance(operands[0], Complex):
        return operate(op, *reversed(operands))
    if op not in _RULES:
        raise error(f"{op} is not defined on complex numbers; take .real, .imag or abs() first")
    pairs = [operand if isinstance(operand, Complex) else _promoted(operand) for operand in operands]
    if op in ("div", "pow"):  # these first work on one operand alone, which needs the result's precision
        form = values.common([part for pair in pairs for part in pair])
        if form.dtype is dtypes.float64 and not form.weak:
            pairs = [values.cast(pair, dtypes.complex128) for pair in pairs]
    return _RULES[op](*pairs)


def _promoted(real: Any) -> Complex:
    values.common([real])
    return Complex(do("mul", real, 1.0), 0.0)


def _multiply(a: Complex, b: Complex) -> Complex:
    return Complex(
        do("sub", do("mul", a.real, b.real), do("mul", a.imag, b.imag)),
        do("add", do("mul", a.real, b.imag), do("mul", a.imag, b.real)),
    )


def _divide(a: Complex, b: Complex) -> Complex:
    # Scaling the divisor to about 1 keeps its squared length from overflowing.
    scale = do("max", do("abs", b.real), do("abs", b.imag))
    zero = do("eq", scale, 0)
    real, imag = select(zero, 1, do("div", b.real, scale)), select(zero, 0, do("div", b.imag, scale))
    length = do("add", do("mul", real, real), do("mul", imag, imag))
    product = _multiply(a, Complex(do("div", real, length), do("neg", do("div", imag, length))))
    scale = select(zero, _zero_with_slope(b), scale)
    return Complex(*(do("div", part, scale) for part in product))


def _zero_with_slope(z: Complex) -> Any:
    """+0 where z is 0. Unlike |z| it has a slope there, so a derived gradient is infinite or NaN at a pole."""
    return do("add", do("add", z.real, z.imag), 0.0)


def _elementary(function: Func, z: Complex) -> Any:
    return function(values.cast(z, dtypes.complex_of(dtypes.widened(values.common([*z, 0.0]).dtype))))


def _power(a: Complex, b: Complex) -> Any:
    # Where a is 0, each of these has the power's derivatives as well as its value.
    steep = do("sqrt", _zero_with_slope(a))
    pole = Complex(do("add", steep, math.inf), math.nan)
    at_zero = select(do("lt", 1, b.real), 0.0, select(do("lt", 0, b.real), Complex(steep, steep), pole))
    for exponent, power in enumerate((1.0, a, _multiply(a, a))):
        at_zero = select(_equal(b, Complex(exponent, 0)), power, at_zero)
    return select(_equal(a, Complex(0, 0)), at_zero, do("exp", _multiply(b, do("log", a))))


def _whole_power(z: Complex, n: Any) -> Any:
    """By repeated squaring, unless the exponent is large. That is exact for small integers, and right at 0."""
    size, power, square = do("abs", n), Complex(1.0, 0.0), z
    for bit in range(min(size.bit_length(), 7) if isinstance(size, int) else 7):
        power = select(do("ne", do("and", size, 1 << bit), 0), _multiply(power, square), power)
        square = _multiply(square, square)
    small = select(do("lt", n, 0), _divide(Complex(1.0, 0.0), power), power)
    return select(do("eq", do("shr", size, 7), 0), small, _power(z, _promoted(n)))


def _equal(a: Complex, b: Complex) -> Any:
    return do("and", do("eq", a.real, b.real), do("eq", a.imag, b.imag))


_RULES: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: Complex(do("add", a.real, b.real), do("add", a.imag, b.imag)),
    "sub": lambda a, b: Complex(do("sub", a.real, b.real), do("sub", a.imag, b.imag)),
    "neg": lambda z: Complex(do("neg", z.real), do("neg", z.imag)),
    "mul": _multiply,
    "div": _divide,
    "pow": _power,
    "eq": _equal,
    "ne": lambda a, b: do("not", _equal(a, b)),
    "abs": lambda z: do("hypot", *z),
    "round": lambda z: Complex(do("round", z.real), do("round", z.imag)),
    **{name: partial(_elementary, function) for name, function in FUNCTIONS.items()},
}
