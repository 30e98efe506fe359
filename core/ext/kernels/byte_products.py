"""A CPU's matmul of int8 activations with integer weights, by its dot-product instructions (VNNI, AMX, Arm's `sdot`).

Each block of up to 32 values is summed in int32, and then scaled and accumulated in float32.

With a few rows it is a GEMV: vectors run along k, and the weights go from memory through registers alone. With more,
vectors run across the activations' rows, and a panel of the weights is unpacked once for many of those.
"""

from __future__ import annotations

from typing import Any

from ext import dtypes
from ext import lang as kl
from ext.backend.layout import Layout
from ext.compiler import build
from ext.compiler.blocks.linear import power_above
from ext.dispatch import memory
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import float32, int32, uint32
from ext.kernels.byte_codes import (
    BYTES,
    LANE,
    Coding,
    Integers,
    ScaleFactor,
    dot4,
    halves_of,
    lane_count,
    level_at,
    unpacked,
    vector_width,
)
from ext.kernels.lanes import interleaved, picked, prefetch, totals_of, transposed, vector_at
from ext.lang.frontend.functions import Builtin
from ext.lang.frontend.views import index_of

LONGEST = 1 << 15  # of a row; its panel must fit a group's memory
_FEW_ROWS, _PANEL, _ROWS_AT_ONCE = 8, 32, 384
_STREAMS, _AHEAD = 4, 384  # rows that a GEMV reads at once, and the lanes by which it prefetches
_AMX_ROWS, _AMX_BLOCKS = 16, 4  # of a tile; and the tile products that are started before the first is read


@kl.kernel
def _pack_activations(
    codes: kl.In,
    scales: tuple[kl.In, ...],
    words: kl.Out,
    starts: kl.Out,
    factors: kl.Out,
    sums: kl.Out | None,
    levels: kl.Const[tuple[ScaleFactor, ...]],
    coding: kl.Const[Coding],
    merged: kl.Const[int],
) -> None:
    """The activations' words in the weights' order; and for each `merged` lanes, their start, scale and real sum."""
    tile, row, lanes = kl.group_id(0), kl.group_id(1), lane_count()
    ones, zero = [kl.vector(kl.cast(BYTES, uint32), width=lanes)] * 2, kl.cast(0, int32)
    for step in range(words.shape[3] // lanes):
        given = kl.load(codes, (tile * words.shape[1] + row, step * 2 * lanes), width=2 * lanes)
        if coding.planes[0].bits < 8:  # the even and the odd values
            a, b = picked(given, 0, 2 * lanes, 2), picked(given, 1, 2 * lanes, 2)
            a, b = a & 0xFF00FF | b << 8 & 0xFF00FF00, a >> 8 & 0xFF00FF | b & 0xFF00FF00
            own = [each & 0xFF0000FF | each >> 8 & 0xFF00 | each << 8 & 0xFF0000 for each in (a, b)]
        else:
            own = halves_of(given, coding)
        total = dot4(ones, own, zero, "uint1")
        start = total * -coding.bias
        if coding.by_signs:
            signs = [each >> 7 & BYTES for each in own]
            start -= dot4(signs, own, zero, "uint1")
            own = [(each ^ sign * 255) + sign for each, sign in zip(own, signs)] + [sign * 255 for sign in signs]
        start, total = [sum([picked(each, k, lanes, merged) for k in range(merged)]) for each in (start, total)]
        for k, word in enumerate(own):
            kl.store(words, (tile, row, k, step * lanes), word)
        scale = picked(level_at(scales, levels, tile * words.shape[1] + row, step, False), 0, lanes, merged)
        at = (tile, row, step * (lanes // merged))
        kl.store(starts, at, start)
        kl.store(factors, at, scale)
        if sums is not None:
            kl.store(sums, at, kl.cast(total, float32) * scale)


@kl.kernel(unchecked=True)
def _int8_gemv(
    x: tuple[kl.In, ...],
    planes: tuple[kl.In, ...],
    scales: tuple[kl.In, ...],
    offsets: tuple[kl.In, ...] | None,
    bias: kl.In | None,
    out: kl.Out,
    coding: kl.Const[Coding],
    lines: kl.Const[int],
    streams: kl.Const[int],
) -> None:
    """A group multiplies a vector's worth of weight rows from each of several streams by `lines` of the activations.

    The streams lie far apart and each is read in order, since a core draws more bandwidth from several than from one.
    """
    tile, lanes, words = kl.group_id(1), lane_count(), coding.words_of_x
    whole = planes[0].shape[1] // vector_width(coding.planes[0])
    partial = kl.shared((streams, lines, lanes, lanes), float32)

    def first_row(stream: Any) -> Any:
        return (kl.group_id(0) + stream * kl.group_count(0)) * lanes

    def advanced(totals: Any, row: Any, step: Any, inside: bool) -> Any:
        for plane, form in zip(planes, coding.planes):  # the processor's own prefetcher stops at each page
            for start in kl.unroll(0, vector_width(form), 512 // plane.dtype.bits):
                prefetch(plane, (row, step * vector_width(form) + (start + _AHEAD * vector_width(form) // lanes)))
        weights = unpacked(planes, scales, offsets, coding, row, step, inside)
        own = [[vector_at(x[0], (tile, j, k, step * lanes), lanes) for k in range(words)] for j in range(lines)]
        rest = [[vector_at(each, (tile, j, step * lanes), lanes) for each in x[1:]] for j in range(lines)]
        return [_accumulated(totals[j], weights, own[j], rest[j], coding) for j in range(lines)]

    for i in range(lanes):
        rows = [min(first_row(s) + i, out.shape[1] - 1) for s in range(streams)]
        totals: Any = [[kl.vector(kl.cast(0, float32), width=lanes)] * lines] * streams
        for step in range(whole):
            totals = [advanced(own, row, step, True) for own, row in zip(totals, rows)]
        if whole * lanes < x[0].shape[3]:
            totals = [advanced(own, row, whole, False) for own, row in zip(totals, rows)]
        for s in kl.unroll(streams):
            for j in kl.unroll(lines):
                partial[s, j, i, 0] = totals[s][j]
    for stream in range(streams):
        for line in range(lines):
            found = totals_of([vector_at(partial, (stream, line, i, 0), lanes) for i in range(lanes)])
            added = found if bias is None else found + kl.load(bias, first_row(stream), width=lanes)
            kl.store(out, (tile * lines + line, first_row(stream)), added)


@kl.func
def _dot(codes: Any, words: Any, start: Any, coding: Any) -> Any:
    """`start` plus the integer products of some lanes' words."""
    if not coding.by_signs:
        return dot4(codes, words, start, coding.kind)
    sizes, signs = [[words[k // 2 * 4 + k % 2 + by] for k in range(len(codes))] for by in (0, 2)]
    return dot4(sizes, [code ^ sign for code, sign in zip(codes, signs)], start, coding.kind)


@kl.func
def _accumulated(total: Any, weights: Any, words: Any, rest: Any, coding: Any) -> Any:
    codes, scale, offset = weights
    whole = _dot(codes, words, rest[0], coding)
    total = kl.fma(kl.cast(whole, float32), scale * rest[1], total)
    return total if offset is None else kl.fma(offset, rest[2], total)


@kl.func
def _line(part: Any, tile: Any, number: Any, v: int = 0, vectors: int = 1) -> Any:
    return vector_at(part, (tile, (number * vectors + v) * lane_count()), lane_count())


@kl.func
def _scaled_into(totals: Any, whole: Any, x: Any, tile: Any, panel: Any, first: Any, block: Any) -> Any:
    """Accumulators [row][vector], plus one block's integer products times their scales."""
    (_, scales, offsets), rows, vectors = panel, len(whole), len(whole[0])
    rest = [[_line(part, tile, block, v, vectors) for v in range(vectors)] for part in x[2:]]

    def added(i: int, v: int) -> Any:
        total = kl.fma(kl.cast(whole[i][v], float32) * rest[0][v], scales[first + i, block], totals[i][v])
        return total if offsets is None else kl.fma(rest[1][v], offsets[first + i, block], total)

    return [[added(i, v) for v in range(vectors)] for i in range(rows)]


@kl.func
def _by_vectors(x: Any, tile: Any, panel: Any, first: Any, coding: Any, vectors: int, rows: int) -> Any:
    """The product of `rows` of a panel with a tile of the activations, which is so many vectors across."""
    lanes, each, codes = lane_count(), coding.block // LANE, panel[0]
    count = each * coding.words_of_x
    totals: Any = [[kl.vector(kl.cast(0, float32), width=lanes)] * vectors] * rows
    for block in range(x[1].shape[1] // (vectors * lanes)):
        starts = [_line(x[1], tile, block, v, vectors) for v in range(vectors)]
        own = [[_line(x[0], tile, block * count + k, v, vectors) for k in range(count)] for v in range(vectors)]
        words = [[codes[first + i, k % 2, block * each + k // 2] for k in range(2 * each)] for i in range(rows)]
        whole = [[_dot(row, a, start, coding) for a, start in zip(own, starts)] for row in words]
        totals = _scaled_into(totals, whole, x, tile, panel, first, block)
    return totals


@Builtin
def _amx_dot(*places: tuple[Any, Any], pitch: int) -> None:
    flat = [each for array, index in places for each in (array.node, *index_of(array, index))]
    build.emit("amx_dot", *flat, attr=pitch)


@kl.func
def _by_amx(x: Any, tile: Any, panel: Any, first: Any, sums: Any) -> Any:
    """The product of a tile register's worth of a panel's rows with as many of the activations, in blocks of 32."""
    lanes, codes = lane_count(), panel[0]
    totals: Any = [[kl.vector(kl.cast(0, float32), width=lanes)]] * _AMX_ROWS
    blocks = x[1].shape[1] // lanes
    for start in range(0, blocks, _AMX_BLOCKS):
        for k in kl.unroll(_AMX_BLOCKS):
            word = min(start + k, blocks - 1) * 8
            places = (sums, (k, 0, 0)), (codes, (first, 0, word)), (x[0], (tile, word * lanes))
            _amx_dot(*places, pitch=codes.shape[2])
        for block in range(start, min(start + _AMX_BLOCKS, blocks)):
            shift = _line(x[1], tile, block)
            whole = [[vector_at(sums, (block - start, i, 0), lanes) + shift] for i in range(_AMX_ROWS)]
            totals = _scaled_into(totals, whole, x, tile, panel, first, block)
    return totals


@kl.kernel(unchecked=True)
def _int8_gemm(
    x: tuple[kl.In, ...],
    planes: tuple[kl.In, ...],
    scales: tuple[kl.In, ...],
    offsets: tuple[kl.In, ...] | None,
    bias: kl.In | None,
    out: kl.Out,
    tiles: int,
    coding: kl.Const[Coding],
    vectors: kl.Const[int],
    room: kl.Const[int],
    amx: kl.Const[bool],
) -> None:
    """A group multiplies a panel of the weights, which has `room` for so many lanes, by some tiles."""
    lanes, each, top = lane_count(), coding.block // LANE, kl.group_id(1) * _PANEL
    rows = _AMX_ROWS if amx else min(8 if vectors == 1 else 4, lanes)
    # A cache line of padding keeps the rows in different sets of the cache.
    shape = (1, 2 * room + 16) if amx else (2, room + 16)
    codes, own_scales = kl.shared((_PANEL, *shape), uint32), kl.shared((_PANEL, room // each + 16), float32)
    own_offsets = None if offsets is None else kl.shared((_PANEL, room // each + 16), float32)
    panel, square = (codes, own_scales, own_offsets), kl.shared((lanes, vectors * lanes), float32)
    sums = kl.shared((_AMX_BLOCKS, _AMX_ROWS, lanes), int32) if amx else None
    for row in range(_PANEL):
        for step in range(-(-x[0].shape[1] // (coding.words_of_x * vectors * lanes * lanes))):
            words, scale, offset = unpacked(planes, scales, offsets, coding, top + row, step)
            for half, word in enumerate([interleaved(*words)] if amx else words):
                codes[row, half, step * word.width] = word
            own_scales[row, step * (lanes // each)] = picked(scale, 0, lanes, each)
            if own_offsets is not None:
                own_offsets[row, step * (lanes // each)] = picked(offset, 0, lanes, each)
    for tile in range(kl.group_id(0) * tiles, min((kl.group_id(0) + 1) * tiles, x[0].shape[0])):
        for first in range(0, min(_PANEL, out.shape[1] - top), lanes):
            for row in range(0, lanes, rows):
                if amx:
                    totals = _by_amx(x, tile, panel, first + row, sums)
                else:
                    totals = _by_vectors(x, tile, panel, first + row, coding, vectors, rows)
                for i in kl.unroll(rows):
                    for v in kl.unroll(vectors):
                        square[row + i, v * lanes] = totals[i][v]
            for part in range(vectors):
                found = transposed([vector_at(square, (i, part * lanes), lanes) for i in range(lanes)])
                for j in kl.unroll(lanes):
                    added = found[j] if bias is None else found[j] + kl.load(bias, top + first, width=lanes)
                    kl.store(out, ((tile * vectors + part) * lanes + j, top + first), added)


def multiply_into(out: DispatchTensor, x: Integers, w: Integers, depth: int, bias: DispatchTensor | None) -> None:
    """`out = x @ w.T + bias`, for int8 `x`. Their rows have `depth` values, which are whole blocks."""
    (m, n), properties = out.shape, out.device.properties
    lanes, few = properties.vector_bytes // 4, m <= _FEW_ROWS
    coding = w.coding.on(properties)
    amx = not few and coding.block == 32 and "amx" in properties.intrinsics and out.device.engine._enable("amx")
    vectors = min(-(-m // lanes), 1 if amx or lanes == 8 else 3)  # with 8 lanes there are only 16 registers
    lines, merged = (-(-m // -(-m // 4)), 1) if few else (vectors * lanes, coding.block // LANE)
    count, padded = -(-m // lines), -(-depth // (LANE * lanes)) * lanes

    def part(dtype: dtypes.DType, *inner: int) -> DispatchTensor:
        """As [tiles, lines, *inner], whose axes lie in the order in which the product reads them."""
        whole = memory.allocate(
            out.device, Layout.of((count, lines, *inner) if few else (count, *inner[::-1], lines), dtype)
        )
        return whole if few else memory.view(whole, (count, lines, *inner), (whole.strides[0], *whole.strides[:0:-1]))

    levels = (int32, float32, *[float32] * (w.offsets is not None))
    parts = [part(uint32, coding.words_of_x, padded), *(part(dtype, padded // merged) for dtype in levels)]
    given = x.planes[0], x.scales, *[*parts, None][:4]
    _pack_activations.launch(*given, x.coding.scales, coding, merged, groups=(count, lines), group=(1, 1))
    weights, panels = (w.planes, w.scales, w.offsets, bias, out), -(-n // _PANEL)
    if few:
        streams = _STREAMS // lines
        groups = -(-n // (streams * lanes)), count
        _int8_gemv.launch(parts, *weights, coding, lines, streams, groups=groups, group=(1, 1))
        return
    lengths = (coding.words_of_x * depth // LANE, *[depth // coding.block] * len(levels))
    parts = [memory.view(each, (count, length * lines), (each.strides[0], 1)) for each, length in zip(parts, lengths)]
    shares = min(max(-(-m // _ROWS_AT_ONCE), -(-4 * (properties.compute_units - 1) // panels)), count)
    tiles = -(-count // shares)
    sizes = tiles, coding, vectors, max(power_above(padded), 256), amx
    _int8_gemm.launch(parts, *weights, *sizes, groups=(-(-count // tiles), panels), group=(1, 1))
