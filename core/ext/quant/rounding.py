"""The nearest code of each packing, and the search for the scale under which a block loses least by that rounding."""

from __future__ import annotations

import math
from typing import Any

from ext import dtypes
from ext import lang as kl
from ext.dtypes import float32, int32, uint32
from ext.tiles.packing import FIELDS

_FP8 = {"e4m3": dtypes.float8_e4m3fn, "e5m2": dtypes.float8_e5m2}
# A search takes a block's extreme value to an extreme code times 1 + _STEP * n, for each n here.
_STEP, _FIRST, _LAST = 0.02, -8, 8


@kl.func
def bits_of_fp8(value: Any, dtype: Any) -> Any:
    """The code of the nearest value."""
    return kl.cast(kl.bitcast(kl.cast(value, dtype), dtypes.uint8), uint32)


@kl.func
def _integer_range(packing: str) -> tuple[int, int]:
    least = -(1 << FIELDS[packing].bits - 1) if FIELDS[packing].kind == "int" else 0
    return least, least + (1 << FIELDS[packing].bits) - 1


@kl.func
def _nearest_e2m1(x: Any) -> tuple[Any, Any]:
    """Its steps are 0.5 below 2, 1 below 4 and 2 above, and each range starts at an even code."""
    size = abs(x)
    code = kl.where(size < 2, kl.round(size * 2), kl.where(size < 4, kl.round(size) + 2, kl.round(size * 0.5) + 4))
    code = min(code, 7)
    value = kl.where(code < 4, code * 0.5, kl.where(code < 6, code - 2, 2 * code - 8))
    return kl.cast(code, uint32) | kl.bitcast(x, uint32) >> 28 & 8, kl.where(x < 0, -value, value)


@kl.func
def _nearest_entry(x: Any, codebook: Any, bits: int) -> tuple[Any, Any]:
    best, value = kl.cast(0, int32), codebook[0]
    for entry in range(1, 1 << bits):
        own, distance = abs(codebook[entry] - x), abs(value - x)
        closer = (own < distance) | ((own == distance) & (entry % 2 == 0) & (best & 1 == 1))
        best, value = kl.where(closer, kl.cast(entry, int32), best), kl.where(closer, codebook[entry], value)
    return kl.cast(best, uint32), value


@kl.func
def nearest(x: Any, packing: str, codebook: Any) -> Any:
    """The nearest code, and its value."""
    if codebook is not None:
        return _nearest_entry(x, codebook, FIELDS[packing].bits)
    if packing == "e2m1":
        return _nearest_e2m1(x)
    if packing in _FP8:
        value = kl.cast(min(max(x, -57344), 57344), _FP8[packing])
        return bits_of_fp8(value, _FP8[packing]), kl.cast(value, float32)
    least, most = _integer_range(packing)
    whole = min(max(kl.round(x), least), most)
    return kl.cast(kl.cast(whole, int32) & most - least, uint32), whole


@kl.func
def _code_range(packing: str, codebook: Any, largest: Any) -> Any:
    if codebook is None and FIELDS[packing].kind == "float":
        return -largest, largest
    if codebook is None:
        return _integer_range(packing)
    least, most = codebook[0], codebook[0]
    for entry in range(1, codebook.shape[0]):
        least, most = min(least, codebook[entry]), max(most, codebook[entry])
    return least, most


@kl.func
def searched(
    w: Any,
    row: Any,
    first: Any,
    stop: Any,
    low: Any,
    high: Any,
    packing: str,
    codebook: Any,
    largest: Any,
    offset: bool,
) -> tuple[Any, Any]:
    """The scale and the offset of a block of finite values from `low` to `high`, which are not all equal to the offset.

    Each trial rounds the block, and fits the scale and any offset to those codes by least squares. A scale may
    be negative, since the codes of one sign can reach further. Values are in units of the block's range meanwhile.
    """
    count, (least, most) = kl.cast(stop - first, float32), _code_range(packing, codebook, largest)
    origin, unit = (low, high - low) if offset else (0, kl.where(high >= -low, high, low))
    best, scale, shift = kl.cast(-math.inf, float32), kl.cast(0, float32), kl.cast(0, float32)
    for trial in range(2 * _FIRST, 2 * _LAST + 2):
        gain = 1 + _STEP * kl.cast(trial >> 1, float32)
        reach = kl.where(trial & 1 == 0 or offset, kl.cast(most, float32), kl.cast(least, float32)) * gain
        start = kl.where(trial & 1 == 0, 0, most - reach) if offset else 0
        q_sum = u_sum = qq = qu = kl.cast(0, float32)
        for k in range(first, stop):
            u = (kl.cast(w[row, k], float32) - origin) / unit
            q = nearest(u * reach + start, packing, codebook)[1]
            q_sum, u_sum, qq, qu = q_sum + q, u_sum + u, qq + q * q, qu + q * u
        if offset:
            qq, qu = qq - q_sum * q_sum / count, qu - q_sum * u_sum / count
        if qq > 0 and qu * qu / qq > best:  # by so much the squared error falls
            best, scale = qu * qu / qq, qu / qq
            shift = (u_sum - scale * q_sum) / count
    return scale * unit, origin + shift * unit
