"""Unpacks integer weights into the bytes, scales and offsets that a CPU's dot-product instructions take.

A lane of a vector stands for 8 values of a row, which make two words of four bytes. A weight's byte holds its code plus
a bias, and each integer accumulator starts from what cancels that.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ext import lang as kl
from ext.compiler import Node, Properties, build
from ext.compiler.runs import combine, spread
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import float32, int32, uint32
from ext.kernels.lanes import vector_at
from ext.lang.frontend.context import current
from ext.lang.frontend.functions import Builtin
from ext.lang.frontend.views import Array, coordinate, index_of

LANE = 8  # values
BYTES = 0x01010101


class Plane(NamedTuple):
    """Some of the bits of each code. Flipping `flip` makes them count upwards from the least value."""

    bits: int
    flip: int


class ScaleFactor(NamedTuple):
    """One factor of a scale or an offset. An element serves `span` lanes, a power of two, or with 0 a whole row."""

    span: int
    #: Whether each byte holds two.
    nibbles: bool = False
    times: float = 1.0


class Coding(NamedTuple):
    """A value is a code times its scales, plus the product of its offsets. A code is its planes' bits, less `bias`."""

    planes: tuple[Plane, ...]
    bias: int
    scales: tuple[ScaleFactor, ...]
    offsets: tuple[ScaleFactor, ...]
    #: The kind of `dot4` that multiplies the bytes.
    kind: str = "uint8"
    #: Whether |x| multiplies the weight, or where x < 0 its complement, which is short of x * w by |x|. Then 8-bit
    #: codes cannot saturate an instruction that adds pairs of products in 16 bits.
    by_signs: bool = False

    @property
    def words_of_x(self) -> int:
        """The activations' words for each lane. `by_signs` has two of magnitudes, and then two of sign masks."""
        return 4 if self.by_signs else 2

    @property
    def block(self) -> int:
        """How many values, up to 32, have the same scales and offsets."""
        return LANE * math.gcd(4, *(each.span for each in (*self.scales, *self.offsets)))

    def on(self, properties: Properties) -> Coding:
        """The same values, as the bytes that a device's instruction takes."""
        kind = f"uint{sum(plane.bits for plane in self.planes)}"
        if f"dot4.{kind}" in properties.intrinsics:
            return self._replace(kind=kind)
        signed = self._replace(planes=(Plane(8, self.planes[0].flip ^ 128),), bias=self.bias - 128)
        if "dot4.int8" in properties.intrinsics:
            return signed._replace(kind="int8")
        return signed._replace(kind="uint7", by_signs=True)


class Integers(NamedTuple):
    """A matrix's parts. A plane has one element for each lane, or for 8 bits two."""

    planes: tuple[DispatchTensor, ...]
    scales: tuple[DispatchTensor, ...]
    offsets: tuple[DispatchTensor, ...] | None
    coding: Coding


@Builtin
def dot4(a: Sequence[Node], b: Sequence[Node], total: Any, kind: str) -> Any:
    """`total` plus the products of some words."""
    args = (build.splat(each, b[0].width) for each in (total, *itertools.chain(*zip(a, b))))
    return build.emit("dot4", *args, dtype=int32, width=b[0].width, attr=kind)


@Builtin
def halves_of(words: Node, coding: Coding) -> Any:
    """Each lane's two words of 8-bit codes: one from either half of its block, which takes the fewest shuffles."""
    each = coding.block // LANE
    return tuple(build.pick(words, (k for k in range(words.width) if k // each % 2 == half)) for half in (0, 1))


@Builtin
def _as_bytes(planes: Sequence[Node], coding: Coding) -> Any:
    """A lane's two words. For under 8 bits those have its even and its odd values."""
    if coding.planes[0].bits == 8:
        return halves_of.function(planes[0] ^ coding.planes[0].flip * BYTES, coding)
    halves: tuple[list[Node], list[Node]] = [], []
    shift = 0
    for given, (bits, flip) in zip(planes, coding.planes):
        word = build.cast(given, uint32) ^ sum(flip << bits * k for k in range(LANE))
        mask = ((1 << bits) - 1) * BYTES
        if bits < 4:  # each byte gets two neighbouring fields
            word = (word | word << 16 - 4 * bits) & ((1 << 4 * bits) - 1) * 0x10001
            word |= word << 8 - 2 * bits
        for half, own in enumerate(halves):
            up = shift - half * bits
            own.append((word << up if up >= 0 else word >> -up) & mask << shift)
        shift += bits
    return tuple(functools.reduce(Node.__or__, own) for own in halves)


@Builtin
def level_at(parts: Sequence[Array], levels: Sequence[ScaleFactor], row: Any, step: Any, inside: bool) -> Any:
    """The scale or the offset of each lane of a row's vector. Unless that is known to be `inside`, zeros lie beyond."""
    lanes, found = current().properties.vector_bytes // 4, []
    for part, (span, nibbles, times) in zip(parts[::-1], levels[::-1]):  # the coarsest have the fewest products
        each = span * (1 + nibbles)
        count = max(lanes // each, 1) if span else 1
        first = coordinate(step) * count // max(each // lanes, 1) if span else 0
        given = part.load(index_of(part, (row, first)), count, None if inside else 0)
        if nibbles:
            shifts = build.pack([build.const(k % 2 * 4, uint32) for k in range(2 * count)])
            given = spread(build.cast(given, uint32), 2 * count) >> shifts & 15
        found.append(build.cast(given, float32) * times)
    return spread(functools.reduce(functools.partial(combine, "mul"), found), lanes)


@kl.func
def lane_count() -> Any:
    """The lanes of a vector."""
    return kl.properties().vector_bytes // 4


@kl.func
def vector_width(plane: Any) -> Any:
    """The elements of a plane that make a vector."""
    return lane_count() * (2 if plane.bits == 8 else 1)


@kl.func
def unpacked(planes: Any, scales: Any, offsets: Any, coding: Any, row: Any, step: Any, inside: bool = False) -> Any:
    """The words, the scale and the offset of each lane of a row's vector."""
    places = [(a, (row, step * vector_width(form)), vector_width(form)) for a, form in zip(planes, coding.planes)]
    words = _as_bytes([vector_at(a, at, n) if inside else kl.load(a, at, width=n) for a, at, n in places], coding)
    offset = None if offsets is None else level_at(offsets, coding.offsets, row, step, inside)
    return words, level_at(scales, coding.scales, row, step, inside), offset
