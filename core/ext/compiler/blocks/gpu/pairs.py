"""Decodes and scales four-bit codes two at a time, as the float16x2 or bfloat16x2 words that tensor cores take."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ext import dtypes
from ext.compiler.build import bitcast, const, emit, lane
from ext.compiler.ir import Node
from ext.dtypes import DType, float32, uint32

NO_ADDEND = 0x8000  # minus zero
E2M1_LACKS = {dtypes.float16: 2.0**14, dtypes.bfloat16: 2.0**126}
_LEAST = {dtypes.float16: 2.0**-24, dtypes.bfloat16: 2.0**-133}
CODE_STEP = {dtypes.float16: 2.0**-9, dtypes.bfloat16: 2.0**-6}  # the least value, times the greatest power of two


def half_bits(value: float, half: DType) -> int:
    """The bits of a number in a 16-bit float."""
    return int(np.array(value, half.dtype).view(np.uint16))


def pair_fma(pair: Node, times: Node | int, plus: Node | int, half: DType) -> Node:
    """A multiply-add of pairs. A number is the bits of both halves."""
    terms = (each if isinstance(each, Node) else const(each * 0x10001, uint32) for each in (times, plus))
    return emit("pair_fma", pair, *terms, dtype=uint32, attr=half.name)


def doubled(scale: Node, half: DType, count: int) -> list[Node]:
    """For each of a run's `count` pairs, its scale in both halves of a word."""
    words = [emit("pair", lane(scale, k), lane(scale, k), dtype=uint32, attr=half.name) for k in range(scale.width)]
    return [words[k * scale.width // count] for k in range(count)]


def scaled_pairs(pairs: Sequence[Node], scale: Node, half: DType) -> list[Node]:
    """Codes times a float32 scale, in bfloat16. The scale goes in as its first 8 bits, and its next 8."""
    high = bitcast(bitcast(scale, uint32) & 0xFFFF0000, float32)
    parts = zip(pairs, doubled(high, half, len(pairs)), doubled(scale - high, half, len(pairs)))
    return [pair_fma(pair, first, pair_fma(pair, rest, NO_ADDEND, half), half) for pair, first, rest in parts]


def from_nibbles(word: Node, packing: str, half: DType) -> list[Node]:
    """A word's values k and k + 4, for each k. They come out too small by a power of two."""
    if packing != "e2m1":
        # Any eight low bits are a subnormal half, or in bfloat16 just above those. So one shift serves four pairs.
        bias, pairs = 8 * (packing == "int4"), []
        for k, bits in enumerate((word, word, word >> 8, word >> 8)):
            up, step = 4 * (k % 2), CODE_STEP[half]
            field = bits & 0x000F000F << up ^ bias * 0x10001 << up
            pairs.append(
                pair_fma(field, half_bits(step / _LEAST[half] / 2**up, half), half_bits(-bias * step, half), half)
            )
        return pairs

    def merged(magnitudes: Node, signs: Node, mask: int) -> Node:
        return signs ^ (magnitudes ^ signs) & mask * 0x10001

    # Two values at a time get their signs as far from their magnitudes as a half has them.
    if half is dtypes.float16:
        even, odd = merged(word << 1, word << 4, 0x0E0E), merged(word >> 3, word, 0x0E0E)
        return [each & 0x8E008E00 for each in (even << 8, odd << 8, even, odd)]
    low, high = merged(word << 2, word << 8, 0x01DC), merged(word >> 6, word, 0x01DC)
    return [each & 0x81C081C0 for each in (low << 4, low, high << 4, high)]
