"""The formats of values packed in uint32 words, first value in the low bits, and the IR that decodes them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Literal, NamedTuple

from ext import dtypes
from ext.compiler import Node, build
from ext.compiler.build import bitcast, cast, const, lane, pack, pick, where
from ext.dtypes import DType, float32, uint32
from ext.lang.frontend.context import current


class Field(NamedTuple):
    """One packed format. A value never straddles a word, so a word may have bits to spare."""

    name: str
    bits: int
    kind: Literal["int", "uint", "float"]

    @property
    def per_word(self) -> int:
        """The values in one word."""
        return 32 // self.bits

    @property
    def finite(self) -> bool:
        """Whether every code is a finite number."""
        return self.kind != "float" or self.name == "e2m1"


FIELDS = {
    field.name: field
    for field in (
        *(Field(f"int{bits}", bits, "int") for bits in (8, 4, 2)),
        *(Field(name, 4 if name == "e2m1" else 8, "float") for name in ("e2m1", "e4m3", "e5m2", "ue8m0")),
        *(Field(f"uint{bits}", bits, "uint") for bits in range(1, 17)),
    )
}
KNOWN = "int8, int4, int2, e2m1, e4m3, e5m2, ue8m0, or uint1 to uint16"
E2M1 = tuple(sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))


def in_vectors(count: int) -> bool:
    """Whether to decode whole vectors at once. A GPU's lanes are scalars, and each can have constants of its own."""
    return count >= 4 and current().properties.kind == "cpu"


def decoding_order(field: Field, count: int, lanes: int) -> list[int]:
    """The cheapest order to decode values in registers of `lanes`. Each lane keeps reading the same word."""
    words = count // field.per_word
    if count <= lanes or count % field.per_word:
        return list(range(count))
    span = min(words, lanes)
    steps = span * field.per_word // lanes
    return [
        (first + k % span) * field.per_word + k // span * steps + step
        for first in range(0, words, span)
        for step in range(steps)
        for k in range(lanes)
    ]


def _by_lane(words: Node, field: Field, count: int, finish: Callable[[Node, list[int]], Node]) -> Node:
    """Apply `finish` to each value's word and bit offset. A dot product can skip restoring the order."""
    order = decoding_order(field, count, current().properties.vector_bytes // 4 if in_vectors(count) else count)
    found = finish(pick(words, (k // field.per_word for k in order)), [k % field.per_word * field.bits for k in order])
    return pick(found, sorted(range(count), key=order.__getitem__))


def _constants(numbers: Iterable[float], dtype: DType = uint32) -> Node:
    return pack([const(number, dtype) for number in numbers])


def codes(words: Node, field: Field, count: int) -> Node:
    """The bits of the first `count` values."""
    return _by_lane(words, field, count, lambda own, bits: own >> _constants(bits) & (1 << field.bits) - 1)


def look_up(table: Node, words: Node, field: Field, count: int) -> Node:
    """Look up the first `count` codes in a vector of 2^bits floats."""

    def finish(own: Node, bits: list[int]) -> Node:
        return build.emit("lookup", table, own >> _constants(bits), dtype=float32, width=count)

    return _by_lane(words, field, count, finish)


def decode(words: Node, field: Field, count: int) -> tuple[Node, float]:
    """The first `count` values, as float32 lanes that still need multiplying by a power of two."""
    if field.kind != "float" and field.bits <= 4 and in_vectors(count) and current().properties.vector_bytes == 64:
        size = 1 << field.bits  # a table in one register takes fewer instructions, and fewer constants
        table = (code - size * (field.kind == "int" and 2 * code >= size) for code in range(size))
        return look_up(_constants(table, float32), words, field, count), 1.0
    if field.name != "e2m1":
        return _by_lane(words, field, count, partial(_integers if field.finite else _bytes, field)), 1.0
    if in_vectors(count):
        return look_up(_constants(E2M1, float32), words, field, count), 1.0
    places = [(lane(words, k // field.per_word), k % field.per_word * field.bits) for k in range(count)]
    return pack([_e2m1_as_half(word, shift) for word, shift in places]), 2.0**14


def _bytes(field: Field, words: Node, bits: list[int]) -> Node:
    code = words >> _constants(bits) & 0xFF
    if field.name == "ue8m0":  # the least is subnormal, and the greatest NaN
        return bitcast(code << 23 | where(code.eq(0) | code.eq(255), const(1 << 22, uint32), 0), float32)
    dtype = dtypes.float8_e4m3fn if field.name == "e4m3" else dtypes.float8_e5m2
    return cast(bitcast(cast(code, dtypes.uint8), dtype), float32)


def _integers(field: Field, words: Node, bits: list[int]) -> Node:
    """Decode without a conversion: mask a field into a float's mantissa, under the exponent that makes its unit 1."""
    stays = [bit % 16 if bit % 16 + field.bits <= 23 else 0 for bit in bits]
    half = (field.kind == "int") << field.bits - 1
    moved = words >> _constants(bit - at for bit, at in zip(bits, stays))
    own = moved & _constants((1 << field.bits) - 1 << at for at in stays)
    pattern = own ^ _constants(150 - at << 23 | half << at for at in stays)
    return bitcast(pattern, float32) - _constants(((1 << 23 - at) + half for at in stays), float32)


def _e2m1_as_half(word: Node, shift: int) -> Node:
    """The value over 2^14 is the float16 with the same sign, exponent and mantissa. A word's halves share it."""
    low = shift % 16
    moved = word << 9 - low if low <= 9 else word >> low - 9
    pair = moved & 0x0E000E00 | word << 12 - low & 0x80008000
    return cast(bitcast(cast(pair >> shift - low, dtypes.uint16), dtypes.float16), float32)
