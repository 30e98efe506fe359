"""What each lane-wise instruction computes, in NumPy: the definition that every backend must match."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ext import dtypes
from ext.compiler.ir import Node
from ext.dtypes import DType

Array: TypeAlias = Any  # an ndarray, or the NumPy scalar that a ufunc makes of a 0-d one

FP8_MAX = {dtypes.float8_e4m3fn: 448.0, dtypes.float8_e5m2: 57344.0}


def convert(x: Array, dtype: DType) -> Array:
    """Cast by the language's rules. Float to int truncates and saturates, with NaN as 0; fp8 saturates.

    >>> from ext.compiler.evaluate import convert
    >>> convert(np.array([2.7, 1e9, np.nan]), ext.int8).tolist()
    [2, 127, 0]
    """
    x = np.asarray(x)
    source = dtypes.as_dtype(x.dtype)
    if source is dtype:
        return x
    if source.is_narrow_float:
        x = x.astype(np.float32)
    if dtype is dtypes.bool:
        return x != 0
    with np.errstate(all="ignore"):
        if dtype.is_narrow_float:
            x = _round_to_odd(x) if source is dtypes.float64 else x.astype(np.float32)
            if dtype in FP8_MAX:
                kept = np.isinf(x) & (dtype is dtypes.float8_e5m2)
                x = np.where(kept, x, np.clip(x, -FP8_MAX[dtype], FP8_MAX[dtype]))
        elif source.is_float and dtype.is_integer:
            low, high = (dtype.dtype.type(bound) for bound in dtypes.int_range(dtype))
            above, below = x >= float(int(high) + 1), x <= float(low)
            whole = np.where(above | below | np.isnan(x), 0, x).astype(dtype.dtype)
            return np.where(above, high, np.where(below, low, whole))
        return np.asarray(x).astype(dtype.dtype)


def _round_to_odd(x: Array) -> Array:
    # Rounding twice to nearest can land on the wrong side of a tie; rounding first to odd cannot.
    near = x.astype(np.float32)
    toward_zero = near.view(np.uint32) - (np.abs(near) > np.abs(x)).astype(np.uint32)
    return np.asarray(toward_zero | (near != x).astype(np.uint32)).view(np.float32)


def _bits(x: Array) -> Array:
    return np.asarray(x).view(f"u{x.dtype.itemsize}")


def _shift(ufunc: np.ufunc, x: Array, count: Array) -> Array:
    width = 8 * x.dtype.itemsize
    within = _bits(count) < width
    beyond = x >> (width - 1) >> 1 if ufunc is np.right_shift else np.zeros_like(x)
    return np.where(within, ufunc(x, np.where(within, count, 0)), beyond)


def _power(x: Array, y: Array) -> Array:
    if x.dtype.kind == "f":
        # NumPy takes a square root for a scalar exponent of 0.5, which differs from pow at -0 and -inf.
        return np.where((y == 0.5) & ((x == 0) | np.isinf(x)), np.abs(x), np.power(x, y))
    unit = np.where(np.abs(x) == 1, np.power(x, y & 1), 0)
    return np.where(y < 0, unit, np.power(x, np.maximum(y, 0)))


def _leading_zeros(x: Array) -> Array:
    smeared = _bits(x)
    for step in range((8 * x.dtype.itemsize).bit_length() - 1):
        smeared = smeared | smeared >> (1 << step)
    return np.bitwise_count(~smeared)


def _fma(a: Array, b: Array, c: Array) -> Array:
    if a.dtype == np.float32:
        product, addend = a.astype(np.float64) * b, c.astype(np.float64)
        total = product + addend
        part = total - product
        error = (product - (total - part)) + (addend - part)
        # Nudging an inexact even sum to its odd neighbour makes the second rounding harmless.
        even = np.isfinite(total) & (error != 0) & (_bits(total) & 1 == 0)
        return np.where(even, np.nextafter(total, np.copysign(np.inf, error)), total)
    # Dekker's exact product and Knuth's exact sum, wherever neither overflows.
    a_high, b_high = ((x * 134217729.0) - ((x * 134217729.0) - x) for x in (a, b))
    a_low, b_low, product = a - a_high, b - b_high, a * b
    error = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    total = product + c
    part = total - product
    correction = ((product - (total - part)) + (c - part)) + error
    return np.where(np.isfinite(correction) & (correction != 0), total + correction, total)


FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in ("add", "abs", "sqrt", "floor", "ceil", "trunc", "copysign")},
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "hypot")},
    **{name: getattr(np, name) for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "fmod")},
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "floordiv": np.floor_divide,
    "udiv": np.floor_divide,
    "mod": np.remainder,
    "urem": np.remainder,
    "pow": _power,
    "min": np.minimum,
    "max": np.maximum,
    "round": np.rint,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "fma": _fma,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": lambda x, count: _shift(np.left_shift, x, count),
    "shr": lambda x, count: _shift(np.right_shift, x, count),
    "popcount": lambda x: np.bitwise_count(_bits(x)),
    "clz": _leading_zeros,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "select": np.where,
    "from_half": lambda bits: np.asarray(bits).astype(np.uint16).view(np.float16),
    "from_e4m3": lambda bits: np.asarray(bits).astype(np.uint8).view(dtypes.float8_e4m3fn.dtype),
    "to_half": lambda x: np.asarray(x).astype(np.float16).view(np.uint16),
    "to_bfloat": lambda x: np.asarray(x).astype(dtypes.bfloat16.dtype).view(np.uint16),
}


def evaluate(node: Node, operands: Sequence[Array]) -> Array:
    """The result of a lane-wise instruction. The caller silences NumPy's floating-point warnings."""
    if node.op == "cast":
        return np.asarray(convert(operands[0], node.dtype))
    if node.op == "bitcast":
        return np.asarray(operands[0]).view(node.dtype.dtype)
    return np.asarray(FUNCTIONS[node.op](*operands), dtype=node.dtype.dtype)
