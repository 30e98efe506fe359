"""What the expansions share: the bits of a float, error-free arithmetic and Horner's rule."""

from __future__ import annotations

from typing import TypeVar

from ext import dtypes
from ext.compiler.build import apply, bitcast, cast, where
from ext.compiler.ir import Node, Term
from ext.compiler.maths.polynomials import Polynomial

T = TypeVar("T")


def by_dtype(x: Node, float32: T, float64: T) -> T:
    """Choose between two values by the dtype of x."""
    return float32 if x.dtype.bits == 32 else float64


def fraction_bits(x: Node) -> int:
    """How many bits lie below the exponent field."""
    return by_dtype(x, 23, 52)


def bias(x: Node) -> int:
    """The exponent field of 1.0."""
    return by_dtype(x, 127, 1023)


def bits(x: Node) -> Node:
    """A float's bits, as a signed integer."""
    return bitcast(x, by_dtype(x, dtypes.int32, dtypes.int64))


def from_bits(pattern: Node) -> Node:
    """The float with these bits."""
    return bitcast(pattern, by_dtype(pattern, dtypes.float32, dtypes.float64))


def from_exponent(field: Node) -> Node:
    """2^(field - bias), or 0 for a field of 0. Bits above the field and the sign are ignored."""
    return from_bits(field << fraction_bits(field))


def flip_sign(x: Node, source: Node) -> Node:
    """x, negated where the top bit of the float or integer `source` is set."""
    return from_bits(bits(x) ^ (bits(source) & (1 << x.dtype.bits - 1)))


def at_most(x: Node, high: float) -> Node:
    """The minimum, in the form that is one instruction on x86. NaN propagates."""
    return where(x > high, high, x)


def clamp(x: Node, low: float, high: float) -> Node:
    """x clamped between two bounds. NaN propagates."""
    return at_most(where(x < low, low, x), high)


def fma(a: Term, b: Term, c: Term) -> Node:
    """a b + c, rounded once."""
    return apply("fma", a, b, c)


def nearest(x: Node, factor: Term, offset: int = 0) -> tuple[Node, Node]:
    """The whole number n nearest to x factor, and an integer whose low 22 bits are those of n + offset.

    Adding 1.5 * 2^fraction_bits rounds a small number and leaves it in the low bits. Subtracting that again
    would be undone by a compiler that reassociates, so n is converted from the bits, or for float64, whose
    integers convert slowly, rounded directly.
    """
    magic = (3 << fraction_bits(x) - 1) + offset
    if x.dtype is dtypes.float64:
        n = apply("round", x * factor)
        return n, bits(n + magic)
    pattern = bits(fma(x, factor, magic))
    return cast(pattern - (0x4B400000 + offset), x.dtype), pattern


def two_product(a: Node, b: Term) -> tuple[Node, Node]:
    """The rounded product and its rounding error."""
    # A plain product could be contracted into a later sum, which would count the error twice.
    product = fma(a, b, 0)
    return product, fma(a, b, -product)


def two_sum(a: Term, b: Node) -> tuple[Node, Node]:
    """The rounded sum and its rounding error, if a is a multiple of b's ulp, as it is when |a| >= |b|."""
    total = a + b
    return total, (a - total) + b


def horner(x: Node, polynomial: Polynomial) -> Node:
    """The polynomial's value at x."""
    *lower, second, top = by_dtype(x, polynomial.float32, polynomial.float64)
    total = fma(x, top, second)
    for coefficient in reversed(lower):
        total = fma(total, x, coefficient)
    return total


def odd_series(x: Node, square: Node, polynomial: Polynomial) -> Node:
    """x + x^3 P(x^2)."""
    return fma(x * square, horner(square, polynomial), x)
