"""Conversions between float32 and the bits of the smaller float formats, in integer arithmetic."""

from __future__ import annotations

from typing import NamedTuple

from ext import dtypes
from ext.compiler.build import apply, bitcast, cast, const, emit, unsigned, where
from ext.compiler.ir import Node
from ext.dtypes import DType, float32, uint32


class _Format(NamedTuple):
    mantissa: int  # stored mantissa bits
    bias: int
    largest: int  # the code of the largest finite value
    overflow: int  # the code that larger values get
    nan: int


_FORMATS = {
    dtypes.float16: _Format(10, 15, 0x7BFF, 0x7C00, 0x7E00),
    dtypes.float8_e5m2: _Format(2, 15, 0x7B, 0x7B, 0x7E),
    dtypes.float8_e4m3fn: _Format(3, 7, 0x7E, 0x7E, 0x7F),
}
_INFINITY = 0x7F800000


def decode(bits: Node, dtype: DType) -> Node:
    """The float32 value of a code."""
    if dtype is dtypes.bfloat16:
        return bitcast(bits << 16, float32)
    form = _FORMATS[dtype]
    sign = 1 << dtype.bits - 1
    code = bits & sign - 1
    normal = (code << 23 - form.mantissa) + (127 - form.bias << 23)
    subnormal = unsigned(cast(code, float32) * 2.0 ** (1 - form.bias - form.mantissa))
    special = const(_INFINITY | 1 << 22, uint32)
    if dtype is not dtypes.float8_e4m3fn:
        special = code << 23 - form.mantissa | _INFINITY
    magnitude = where(code > form.largest, special, where(code < 1 << form.mantissa, subnormal, normal))
    return bitcast(magnitude | (bits & sign) << 32 - dtype.bits, float32)


def decode_through_half(bits: Node, dtype: DType) -> Node:
    """`decode`, for a target that converts float16 itself. Every 8-bit value is a float16 times a power of two."""
    half = bits if dtype is dtypes.float16 else bits << 8
    if dtype is not dtypes.float8_e4m3fn:
        return emit("from_half", half, dtype=float32, width=bits.width)
    magnitude = bits & 0x7F
    half = where(magnitude.eq(0x7F), 0x7E00, magnitude << 7) | half & 0x8000
    return emit("from_half", half, dtype=float32, width=bits.width) * 256.0


def encode(value: Node, dtype: DType) -> Node:
    """The code nearest to a float32, ties to even. The 8-bit formats saturate, but e5m2 keeps an infinity."""
    bits = unsigned(value)
    magnitude = bits & 0x7FFFFFFF
    if dtype is dtypes.bfloat16:
        return where(magnitude > _INFINITY, bits >> 16 | 0x40, _shift_rounding(bits, 16))
    form = _FORMATS[dtype]
    normal = _shift_rounding(magnitude - (127 - form.bias << 23), 23 - form.mantissa)
    steps = apply("round", bitcast(magnitude, float32) * 2.0 ** (form.bias - 1 + form.mantissa))
    subnormal = unsigned(steps + 2.0**23) & 0xFFFF  # the sum's low mantissa bits are the rounded integer
    code = where(magnitude < 128 - form.bias << 23, subnormal, apply("min", normal, form.overflow))
    if dtype is dtypes.float8_e5m2:
        code = where(magnitude.eq(_INFINITY), form.largest + 1, code)
    return where(magnitude > _INFINITY, form.nan, code) | (bits >> 31) << dtype.bits - 1


def round_to_odd(value: Node) -> Node:
    """A float64 as a float32, rounded to odd. Rounding that again gives the same result as one direct rounding."""
    near = cast(value, float32)
    back = cast(near, dtypes.float64)
    toward_zero = unsigned(near) - cast(abs(back) > abs(value), uint32)
    return bitcast(toward_zero | cast(back.ne(value), uint32), float32)


def _shift_rounding(bits: Node, count: int) -> Node:
    return bits + ((1 << count - 1) - 1) + (bits >> count & 1) >> count
