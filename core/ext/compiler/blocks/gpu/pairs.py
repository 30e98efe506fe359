"""Decodes and scales four-bit codes two at a time, as the float16x2 or bfloat16x2 words that tensor cores take."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ext import dtypes
from ext.compiler.blocks.gpu.registers import Threads
from ext.compiler.build import bitcast, const, emit, lane, pack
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


def from_bytes(threads: Threads, word: Node, packing: str, half: DType) -> list[Node]:
    """The two values of each of a word's bytes, times `code_unit`."""
    if packing == "e2m1":
        apart = word & 0xF0F00F0F | word >> 12 & 0x0000F0F0 | word << 12 & 0x0F0F0000
        found, power = from_nibbles(apart, packing, half), half_bits(E2M1_LACKS[half], half)
        return [pair_fma(found[k], power, NO_ADDEND, half) for k in (0, 2, 1, 3)]
    bias, step = 8 * (packing == "int4"), CODE_STEP[half]
    low, high = (word & 0x0F0F0F0F << up ^ bias * 0x01010101 << up for up in (0, 4))
    times = threads.pinned(sum(half_bits(step / _LEAST[half] / 16**k, half) << 16 * k for k in (0, 1)))
    # A choice of 8 repeats the sign of `low`'s first byte, which gives a zero byte.
    fields = (emit("pair_bytes", low, high, const(0x8480 + 0x101 * k, uint32), dtype=uint32) for k in range(4))
    return [pair_fma(field, times, half_bits(-bias * step, half), half) for field in fields]


def code_unit(packing: str, half: DType) -> float:
    """The ratio of the values from `from_bytes` to a run's codes."""
    return 2.0**14 if packing == "e2m1" else CODE_STEP[half]


def split_scales(scale: Node, half: DType) -> Node:
    """Each float32 scale as a pair: its first 8 bits, and its next 8."""
    high = bitcast(bitcast(scale, uint32) & 0xFFFF0000, float32)
    parts = ((lane(high, k), lane(scale - high, k)) for k in range(scale.width))
    return pack([emit("pair", *each, dtype=uint32, attr=half.name) for each in parts])


def times_split(pairs: Sequence[Node], scales: Node, half: DType) -> list[Node]:
    """Codes times the `split_scales` of their run."""
    found = []
    for k, pair in enumerate(pairs):
        word = lane(scales, k * scales.width // len(pairs))
        high, low = (emit("pair_bytes", word, word, const(each, uint32), dtype=uint32) for each in (0x1010, 0x3232))
        found.append(pair_fma(pair, high, pair_fma(pair, low, NO_ADDEND, half), half))
    return found
