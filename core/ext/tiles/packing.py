"""The formats of values packed in uint32 words, first value in the low bits, and the IR that decodes them."""

from __future__ import annotations

from typing import Literal, NamedTuple

from ext import dtypes
from ext.compiler import Node, build
from ext.compiler.build import bitcast, cast, const, lane, pack, pick, where
from ext.dtypes import float32, int32, uint32
from ext.lang.context import current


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


def shifted(words: Node, field: Field, count: int) -> Node:
    """The first `count` values, each in the low bits of a lane, under whatever followed it in its word."""
    spread = pick(words, (k // field.per_word for k in range(count)))
    return spread >> pack([const(k % field.per_word * field.bits, uint32) for k in range(count)])


def codes(words: Node, field: Field, count: int) -> Node:
    """The bits of the first `count` values."""
    return shifted(words, field, count) & (1 << field.bits) - 1


def look_up(table: Node, words: Node, field: Field, count: int) -> Node:
    """The lanes of a vector of 2^bits floats that the first `count` values name."""
    return build.emit("lookup", table, shifted(words, field, count), dtype=float32, width=count)


def decode(words: Node, field: Field, count: int) -> tuple[Node, float]:
    """The first `count` values, as float32 lanes that still need multiplying by a power of two."""
    if field.name == "ue8m0":
        code = codes(words, field, count)
        # The least scale is subnormal, and the greatest code is NaN.
        return bitcast(code << 23 | where(code.eq(0) | code.eq(255), const(1 << 22, uint32), 0), float32), 1.0
    if not field.finite:
        dtype = dtypes.float8_e4m3fn if field.name == "e4m3" else dtypes.float8_e5m2
        return cast(bitcast(cast(shifted(words, field, count), dtypes.uint8), dtype), float32), 1.0
    if in_vectors(count):
        return _decode_vector(words, field, count), 1.0
    places = [(lane(words, k // field.per_word), k % field.per_word * field.bits) for k in range(count)]
    if field.name == "e2m1":
        return pack([_e2m1_as_half(word, shift) for word, shift in places]), 2.0**14
    return pack([_integer(word, shift, field) for word, shift in places]), 1.0


def _decode_vector(words: Node, field: Field, count: int) -> Node:
    size = 1 << field.bits
    if field.name == "e2m1" or size <= current().properties.vector_bytes // 4 == 16:
        integers = [code - size * (field.kind == "int" and 2 * code >= size) for code in range(size)]
        table = pack([const(value, float32) for value in (E2M1 if field.name == "e2m1" else integers)])
        return look_up(table, words, field, count)
    if field.kind == "uint":
        return cast(cast(codes(words, field, count), int32), float32)
    spread = cast(pick(words, (k // field.per_word for k in range(count))), int32)
    spare = 32 - field.bits
    return cast(spread << pack([const(spare - k * field.bits % 32, int32) for k in range(count)]) >> spare, float32)


def _integer(word: Node, shift: int, field: Field) -> Node:
    """Left where it is in a float's mantissa, under the right exponent, a field counts in ones: no conversion."""
    if shift + field.bits > 23:
        drop = min(shift, 16)
        word, shift = word >> drop, shift - drop
    if shift + field.bits > 23:
        word, shift = word >> shift, 0
    half = (field.kind == "int") << field.bits - 1
    pattern = (word & (1 << field.bits) - 1 << shift) ^ (150 - shift << 23 | half << shift)
    return bitcast(pattern, float32) - float((1 << 23 - shift) + half)


def _e2m1_as_half(word: Node, shift: int) -> Node:
    """The value over 2^14 is the float16 with the same sign, exponent and mantissa. A word's halves share it."""
    low = shift % 16
    moved = word << 9 - low if low <= 9 else word >> low - 9
    pair = moved & 0x0E000E00 | word << 12 - low & 0x80008000
    return cast(bitcast(cast(pair >> shift - low, dtypes.uint16), dtypes.float16), float32)
