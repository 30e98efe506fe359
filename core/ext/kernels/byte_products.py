"""A CPU's matmul of int8 activations with integer weights, by its dot-product instructions (VNNI, or Arm's `sdot`).

A lane of a vector stands for 8 consecutive values of a row, which make two words of four bytes. A weight's bytes hold
its code plus a bias, and each integer sum starts from what cancels that. Scales multiply the sums in float32.

With a few rows, vectors run along the sum, and the weights go from memory through registers alone. With more, vectors
run across the activations' rows, and a panel of the weights is unpacked once for many of those.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ext import dtypes
from ext import lang as kl
from ext.backend.layout import Layout
from ext.compiler import Node, Properties, build
from ext.compiler.blocks.linear import power_above
from ext.compiler.runs import combine, spread
from ext.dispatch import memory
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import float32, int32, uint32
from ext.kernels.lanes import picked, prefetch, totals_of, transposed, vector_at
from ext.lang.frontend.context import current
from ext.lang.frontend.functions import Builtin
from ext.lang.frontend.views import Array, coordinate, index_of

LANE = 8  # values
LONGEST = 1 << 15  # of a row; its panel must fit a group's memory
_FEW_ROWS, _PANEL, _ROWS_AT_ONCE = 8, 32, 384
_AHEAD = 1024  # lanes, for prefetches
_BYTES = 0x01010101


class Plane(NamedTuple):
    """Some of the bits of each code. Flipping `flip` makes them count upwards from the least value."""

    bits: int
    flip: int


class Factor(NamedTuple):
    """A part of a scale or an offset. An element serves `span` lanes, a power of two, or with 0 a whole row."""

    span: int
    #: Whether each byte holds two.
    nibbles: bool = False
    times: float = 1.0


class Coding(NamedTuple):
    """A value is a code times its scales, plus the product of its offsets. A code is its planes' bits, less `bias`."""

    planes: tuple[Plane, ...]
    bias: int
    scales: tuple[Factor, ...]
    offsets: tuple[Factor, ...]
    #: What `dot4` is told of the bytes.
    kind: str = "uint8"
    #: Whether each code takes two bytes, for its low and its high four bits.
    halved: bool = False

    @property
    def block(self) -> int:
        """How many values, up to 32, have the same scales and offsets."""
        return LANE * math.gcd(4, *(each.span for each in (*self.scales, *self.offsets)))

    def on(self, properties: Properties) -> Coding:
        """The same values, as the bytes that a device's instruction takes."""
        kind = f"uint{sum(plane.bits for plane in self.planes)}"
        if f"dot4.{kind}" in properties.intrinsics:
            return self._replace(kind=kind)
        if "dot4.int8" in properties.intrinsics:
            return self._replace(planes=(Plane(8, self.planes[0].flip ^ 128),), bias=self.bias - 128, kind="int8")
        return self._replace(kind="uint4", halved=True)


class Integers(NamedTuple):
    """A matrix's parts. A plane has one element for each lane, or for 8 bits two."""

    planes: tuple[DispatchTensor, ...]
    scales: tuple[DispatchTensor, ...]
    offsets: tuple[DispatchTensor, ...] | None
    coding: Coding


@Builtin
def _dot4(weights: Sequence[Node], x: Sequence[Node], total: Any, kind: str) -> Any:
    """`total` plus the products of some words. If the weights have twice as many, those are low and high halves."""
    width = x[0].width

    def summed(words: Sequence[Node], start: Node) -> Node:
        args = (build.splat(each, width) for each in (start, *itertools.chain(*zip(words, x))))
        return build.emit("dot4", *args, dtype=int32, width=width, attr=kind)

    if len(weights) == len(x):
        return summed(weights, total)
    return summed(weights[::2], total) + (summed(weights[1::2], build.const(0, int32)) << 4)


@Builtin
def _as_bytes(planes: Sequence[Node], coding: Coding) -> Any:
    """A lane's two words: for 8 bits its first and last four values, and otherwise its even and its odd ones."""
    if coding.planes[0].bits == 8:
        words = planes[0] ^ coding.planes[0].flip * _BYTES
        both = [build.pick(words, range(half, words.width, 2)) for half in (0, 1)]
        return tuple(word >> down & 15 * _BYTES for word in both for down in (0, 4)) if coding.halved else tuple(both)
    halves: tuple[list[Node], list[Node]] = [], []
    shift = 0
    for given, (bits, flip) in zip(planes, coding.planes):
        word, mask = build.cast(given, uint32), ((1 << bits) - 1) * _BYTES
        if bits < 4:  # each byte gets two neighbouring fields
            word = (word | word << 16 - 4 * bits) & ((1 << 4 * bits) - 1) * 0x10001
            word |= word << 8 - 2 * bits
        for half, own in enumerate(halves):
            up = shift - half * bits
            own.append((word << up if up >= 0 else word >> -up) & mask << shift ^ flip * _BYTES << shift)
        shift += bits
    return tuple(functools.reduce(Node.__or__, own) for own in halves)


@Builtin
def _level(parts: Sequence[Array], factors: Sequence[Factor], row: Any, turn: Any, inside: bool) -> Any:
    """The scale or the offset of each lane of a row's vector. Unless that is known to be `inside`, zeros lie beyond."""
    lanes, found = current().properties.vector_bytes // 4, []
    for part, (span, nibbles, times) in zip(parts[::-1], factors[::-1]):  # the coarsest have the fewest products
        each = span * (1 + nibbles)
        count = max(lanes // each, 1) if span else 1
        first = coordinate(turn) * count // max(each // lanes, 1) if span else 0
        given = part.load(index_of(part, (row, first)), count, None if inside else 0)
        if nibbles:
            shifts = build.pack([build.const(k % 2 * 4, uint32) for k in range(2 * count)])
            given = spread(build.cast(given, uint32), 2 * count) >> shifts & 15
        found.append(build.cast(given, float32) * times)
    return spread(functools.reduce(functools.partial(combine, "mul"), found), lanes)


@kl.func
def _lanes() -> Any:
    return kl.properties().vector_bytes // 4


@kl.func
def _width(plane: Any) -> Any:
    """The elements of a plane that make a vector."""
    return _lanes() * (2 if plane.bits == 8 else 1)


@kl.func
def _weights(planes: Any, scales: Any, offsets: Any, coding: Any, row: Any, turn: Any, inside: bool = False) -> Any:
    """The two words, the scale and the offset of each lane of a row's vector."""
    places = [(plane, (row, turn * _width(form)), _width(form)) for plane, form in zip(planes, coding.planes)]
    words = _as_bytes([vector_at(a, at, n) if inside else kl.load(a, at, width=n) for a, at, n in places], coding)
    offset = None if offsets is None else _level(offsets, coding.offsets, row, turn, inside)
    return words, _level(scales, coding.scales, row, turn, inside), offset


@kl.kernel
def _arrange(
    codes: kl.In,
    scales: tuple[kl.In, ...],
    words: kl.Out,
    starts: kl.Out,
    factors: kl.Out,
    sums: kl.Out | None,
    factors_of_x: kl.Const[tuple[Factor, ...]],
    coding: kl.Const[Coding],
    merged: kl.Const[int],
) -> None:
    """The activations' words in the weights' order; and for each `merged` lanes, their start, scale and real sum."""
    tile, row, lanes = kl.group_id(0), kl.group_id(1), _lanes()
    for turn in range(words.shape[3] // lanes):
        given = kl.load(codes, (tile * words.shape[1] + row, turn * 2 * lanes), width=2 * lanes)
        a, b = picked(given, 0, 2 * lanes, 2), picked(given, 1, 2 * lanes, 2)
        if coding.planes[0].bits < 8:
            a, b = a & 0xFF00FF | b << 8 & 0xFF00FF00, a >> 8 & 0xFF00FF | b & 0xFF00FF00
            a, b = [each & 0xFF0000FF | each >> 8 & 0xFF00 | each << 8 & 0xFF0000 for each in (a, b)]
        total = _dot4([kl.cast(_BYTES, uint32)] * 2, (a, b), kl.cast(0, int32), "uint1")
        for half, word in enumerate((a, b)):
            kl.store(words, (tile, row, half, turn * lanes), word)
        together = sum([picked(total, k, lanes, merged) for k in range(merged)])
        scale = picked(_level(scales, factors_of_x, tile * words.shape[1] + row, turn, False), 0, lanes, merged)
        at = (tile, row, turn * (lanes // merged))
        kl.store(starts, at, together * -coding.bias)
        kl.store(factors, at, scale)
        if sums is not None:
            kl.store(sums, at, kl.cast(together, float32) * scale)


@kl.kernel(unchecked=True)
def _stream(
    x: tuple[kl.In, ...],
    planes: tuple[kl.In, ...],
    scales: tuple[kl.In, ...],
    offsets: tuple[kl.In, ...] | None,
    bias: kl.In | None,
    out: kl.Out,
    coding: kl.Const[Coding],
    lines: kl.Const[int],
) -> None:
    """A group multiplies some rows of the weights, in the order of their memory, by a tile of the activations."""
    tile, lanes = kl.group_id(1), _lanes()
    whole, partial = planes[0].shape[1] // _width(coding.planes[0]), kl.shared((lines, lanes, lanes), float32)

    def step(totals: Any, row: Any, turn: Any, inside: bool) -> Any:
        for plane, form in zip(planes, coding.planes):  # the processor's own prefetcher stops at each page
            for start in kl.unroll(0, _width(form), 512 // plane.dtype.bits):
                prefetch(plane, (row, turn * _width(form) + (start + _AHEAD * _width(form) // lanes)))
        weights = _weights(planes, scales, offsets, coding, row, turn, inside)
        own = [[vector_at(x[0], (tile, j, half, turn * lanes), lanes) for half in (0, 1)] for j in range(lines)]
        rest = [[vector_at(each, (tile, j, turn * lanes), lanes) for each in x[1:]] for j in range(lines)]
        return [_added(totals[j], weights, own[j], rest[j], coding) for j in range(lines)]

    for first in range(kl.group_id(0) * _PANEL, min((kl.group_id(0) + 1) * _PANEL, out.shape[1]), lanes):
        for row in range(first, min(first + lanes, out.shape[1])):
            totals: Any = [kl.vector(kl.cast(0, float32), width=lanes)] * lines
            for turn in range(whole):
                totals = step(totals, row, turn, True)
            if whole * lanes < x[0].shape[3]:
                totals = step(totals, row, whole, False)
            for j in kl.unroll(lines):
                partial[j, row - first, 0] = totals[j]
        for line in range(lines):
            found = totals_of([vector_at(partial, (line, i, 0), lanes) for i in range(lanes)])
            added = found if bias is None else found + kl.load(bias, first, width=lanes)
            kl.store(out, (tile * lines + line, first), added)


@kl.func
def _added(total: Any, weights: Any, words: Any, rest: Any, coding: Any) -> Any:
    codes, scale, offset = weights
    whole = _dot4(codes, words, rest[0], coding.kind)
    total = kl.fma(kl.cast(whole, float32), scale * rest[1], total)
    return total if offset is None else kl.fma(offset, rest[2], total)


@kl.func
def _register_block(x: Any, tile: Any, panel: Any, first: Any, coding: Any, vectors: int, rows: int) -> Any:
    """The sums of `rows` of a panel with a tile of the activations, which is so many vectors across."""
    lanes, each, (codes, scales, offsets) = _lanes(), coding.block // LANE, panel
    totals: Any = [[kl.vector(kl.cast(0, float32), width=lanes)] * vectors] * rows

    def line(part: Any, number: Any, v: int) -> Any:
        return vector_at(part, (tile, (number * vectors + v) * lanes), lanes)

    for block in range(x[1].shape[1] // (vectors * lanes)):
        starts = [line(x[1], block, v) for v in range(vectors)]
        own = [[line(x[0], 2 * each * block + k, v) for k in range(2 * each)] for v in range(vectors)]
        words = [
            [
                codes[first + i, k % codes.shape[1], block * each + k // codes.shape[1]]
                for k in range(each * codes.shape[1])
            ]
            for i in range(rows)
        ]
        whole = [[_dot4(row, a, start, coding.kind) for a, start in zip(own, starts)] for row in words]
        rest = [[line(part, block, v) for v in range(vectors)] for part in x[2:]]
        totals = [
            [
                kl.fma(kl.cast(whole[i][v], float32) * rest[0][v], scales[first + i, block], totals[i][v])
                for v in range(vectors)
            ]
            for i in range(rows)
        ]
        if offsets is not None:
            totals = [
                [kl.fma(rest[1][v], offsets[first + i, block], totals[i][v]) for v in range(vectors)]
                for i in range(rows)
            ]
    return totals


@kl.kernel(unchecked=True)
def _by_panels(
    x: tuple[kl.In, ...],
    planes: tuple[kl.In, ...],
    scales: tuple[kl.In, ...],
    offsets: tuple[kl.In, ...] | None,
    bias: kl.In | None,
    out: kl.Out,
    tiles: int,
    coding: kl.Const[Coding],
    vectors: kl.Const[int],
    rows: kl.Const[int],
    room: kl.Const[int],
) -> None:
    """A group multiplies a panel of the weights, which has `room` for so many lanes, by some tiles."""
    lanes, each, top = _lanes(), coding.block // LANE, kl.group_id(1) * _PANEL
    # A line more keeps the rows in different sets of the cache.
    codes, own_scales = (
        kl.shared((_PANEL, 4 if coding.halved else 2, room + 16), uint32),
        kl.shared((_PANEL, room // each + 16), float32),
    )
    own_offsets = None if offsets is None else kl.shared((_PANEL, room // each + 16), float32)
    square = kl.shared((lanes, vectors * lanes), float32)
    for row in range(_PANEL):
        for turn in range(-(-x[0].shape[1] // (2 * vectors * lanes * lanes))):
            words, scale, offset = _weights(planes, scales, offsets, coding, top + row, turn)
            for half in kl.unroll(len(words)):
                codes[row, half, turn * lanes] = words[half]
            own_scales[row, turn * (lanes // each)] = picked(scale, 0, lanes, each)
            if own_offsets is not None:
                own_offsets[row, turn * (lanes // each)] = picked(offset, 0, lanes, each)
    for tile in range(kl.group_id(0) * tiles, min((kl.group_id(0) + 1) * tiles, x[0].shape[0])):
        for first in range(0, min(_PANEL, out.shape[1] - top), lanes):
            for row in range(0, lanes, rows):
                totals = _register_block(x, tile, (codes, own_scales, own_offsets), first + row, coding, vectors, rows)
                for i in kl.unroll(rows):
                    for v in kl.unroll(vectors):
                        square[row + i, v * lanes] = totals[i][v]
            for part in range(vectors):
                found = transposed([vector_at(square, (i, part * lanes), lanes) for i in range(lanes)])
                for j in kl.unroll(lanes):
                    added = found[j] if bias is None else found[j] + kl.load(bias, top + first, width=lanes)
                    kl.store(out, ((tile * vectors + part) * lanes + j, top + first), added)


_stream._fusing(out=math.inf)
_by_panels._fusing(out=math.inf)


def multiply_into(out: DispatchTensor, x: Integers, w: Integers, depth: int, bias: DispatchTensor | None) -> None:
    """`out = x @ w.T + bias`, for int8 `x`. Their rows have `depth` values, which are whole blocks."""
    (m, n), properties, coding = out.shape, out.device.properties, w.coding.on(out.device.properties)
    lanes, few = properties.vector_bytes // 4, m <= _FEW_ROWS
    registers = 32 if lanes != 8 else 16
    vectors = min(-(-m // lanes), 3 if registers == 32 else 1)
    lines, merged = (-(-m // -(-m // 4)), 1) if few else (vectors * lanes, coding.block // LANE)
    count, padded = -(-m // lines), -(-depth // (LANE * lanes)) * lanes

    def part(dtype: dtypes.DType, *inner: int) -> DispatchTensor:
        """As [tiles, lines, *inner], whose axes lie in the order in which the product reads them."""
        whole = memory.allocate(
            out.device, Layout.of((count, lines, *inner) if few else (count, *inner[::-1], lines), dtype)
        )
        return whole if few else memory.view(whole, (count, lines, *inner), (whole.strides[0], *whole.strides[:0:-1]))

    levels = (int32, float32, *[float32] * (w.offsets is not None))
    parts = [part(uint32, 2, padded), *(part(dtype, padded // merged) for dtype in levels)]
    given = x.planes[0], x.scales, *[*parts, None][:4]
    _arrange.launch(*given, x.coding.scales, coding, merged, groups=(count, lines), group=(1, 1))
    weights, panels = (w.planes, w.scales, w.offsets, bias, out), -(-n // _PANEL)
    if few:
        _stream.launch(parts, *weights, coding, lines, groups=(panels, count), group=(1, 1))
        return
    lengths = (2 * depth // LANE, *[depth // coding.block] * len(levels))
    parts = [memory.view(each, (count, length * lines), (each.strides[0], 1)) for each, length in zip(parts, lengths)]
    shares = min(max(-(-m // _ROWS_AT_ONCE), -(-4 * (properties.compute_units - 1) // panels)), count)
    tiles, rows = -(-count // shares), min(8 if vectors == 1 else 4, lanes)
    sizes = tiles, coding, vectors, rows, max(power_above(padded), 256)
    _by_panels.launch(parts, *weights, *sizes, groups=(-(-count // tiles), panels), group=(1, 1))
