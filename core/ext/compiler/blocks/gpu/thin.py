"""Thin products, which are bound by memory: the long operand goes from there to its sums through registers alone.

A sum takes its terms in any order, so each thread reads whole runs, and has partial sums of its own. Those are added
across threads once, at the end.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

from ext import dtypes
from ext.compiler.blocks.gpu.operands import Operand
from ext.compiler.blocks.gpu.registers import Held
from ext.compiler.blocks.gpu.shared import converted
from ext.compiler.blocks.gpu.tiles import Tiles
from ext.compiler.blocks.linear import Box, Linear, bits_of, log2, subsets
from ext.compiler.blocks.products import has_pairs, holds
from ext.compiler.blocks.thin import Stream
from ext.compiler.build import apply, assign, cast, const, emit, get, lane, pack, where
from ext.compiler.ir import Node
from ext.compiler.runs import Dots, Run, spread
from ext.dtypes import DType, float32, uint32

_ROWS_EACH = 4  # for each thread, so that it reads the short operand a quarter as much as the long one
_ONES = {dtypes.float16: 0x3C00, dtypes.bfloat16: 0x3F80}
_COUNTING = {dtypes.float16: 0x6400, dtypes.bfloat16: 0x4300}  # the power of two whose last bit counts one


def thin_product(tiles: Tiles, dot: Node) -> ThinProduct:
    """The sums of a product whose attr is `Thin`, on tensor cores if they can take it."""
    stream, properties = Stream(tiles.tiling, dot), tiles.lowering.properties
    box, half = tiles.box(stream.load), dot.args[1 - stream.side].dtype
    width = min(stream.pattern.width, box.sizes[stream.axis] // 4)
    if has_pairs(half, properties) and dot.dtype is float32 and width >= 8 and box.sizes[1 - stream.axis] >= 16:
        run = stream.sample(width)
        if (run.short or holds(half, run.codes.dtype)) and _groups(run) * 8 <= width:
            aligned = all(
                multiple >= 4 * width
                for multiple, arg in zip(stream.multiples, stream.load.args)
                if tiles.lowering.analysis.slope(arg, stream.axis)
            )
            shared = not (run.scale or run.offsets) or (aligned and _groups(stream.sample(4 * width)) == 1)
            return _OnTensorCores(tiles, dot, stream, width, shared)
    return ThinProduct(tiles, dot, stream, min(stream.pattern.width, box.sizes[stream.axis]))


def _groups(run: Run) -> int:
    """How many parts of a run have scales or offsets of their own."""
    return max((part.width for part in (run.scale, *run.offsets) if part), default=1)


class ThinProduct:
    """With multiply-adds. Positions are those of a box of the summed axis, the long side's rows and the short's."""

    how = "a thin product, by multiply-adds and no tensor cores: it is bound by memory"

    def __init__(self, tiles: Tiles, dot: Node, stream: Stream, width: int) -> None:
        self._tiles, self._dot, self._stream, self._width = tiles, dot, stream, width
        self._box = tiles.tiling.box((stream.summed, stream.rows, stream.few))
        along, rows, few = (self._box.bits(axis) for axis in range(3))
        along = along[log2(width) :]
        lanes = self._lanes(along, rows, few)
        spare = [*along, *rows[::-1]] if len(rows) <= self._kept() else [*rows[self._kept() :], *along, *rows[::-1]]
        subgroups = [*dict.fromkeys(spare), *[0] * tiles.threads.bits][: tiles.threads.bits - len(lanes[0])]
        #: The layouts of the long operand, of the short one, and of the partial sums.
        self._long, self._short, self._sums = (Linear((*own, *subgroups)) for own in lanes)
        keys = (key for key in self._box.keys(self._sums) if not key & self._box.mask(0))
        self._totals = {key: emit("var", dtype=dot.dtype) for key in keys}

    def _kept(self) -> int:
        return log2(_ROWS_EACH)

    def _lanes(self, along: list[int], rows: list[int], few: list[int]) -> tuple[list[int], list[int], list[int]]:
        """The first bits of the three layouts. It takes those that it uses out of the lists."""
        lanes = [(along or rows or [0]).pop(0) for _ in range(min(self._tiles.threads.bits, 5))]
        return lanes, lanes, lanes

    def _onto(self, box: Box, summed: int, other: int) -> Linear:
        """From a position to that in a matrix whose axis `summed` is the summed one, and whose other is ours."""
        return self._box.onto(box, (summed, *(1 - summed if axis == other else None for axis in (1, 2))))

    def _runs(self) -> dict[int, Run]:
        """The long operand, by the position of each run's first value."""
        tiles, stream, width = self._tiles, self._stream, self._width
        load, positions = stream.load, self._onto(tiles.box(stream.load), stream.axis, 1)
        layout = self._long.then(positions)

        def read() -> dict[int, Run]:
            return {keys[0]: stream.run(index, width) for keys, index in tiles.vectors(load, layout, width)}

        with tiles.beside(load):
            runs = tiles.fetched(load, layout, read)
        for first in runs if stream.axis in tiles.unbounded(load) else ():
            keys = subsets(tiles.box(load).bits(stream.axis)[: log2(width)])
            tests = [tiles.real(load, layout, first | key, [stream.axis]) for key in keys]
            if any(tests):
                runs[first] = runs[first].within(pack([test or const(True, dtypes.bool) for test in tests]))
        firsts = (key for key in self._box.keys(self._long) if not key & self._box.mask(2))
        return {key: runs[positions(key)] for key in firsts if positions(key) in runs}

    def _values(self, operand: Operand) -> dict[int, list[Node]]:
        """The short operand, likewise."""
        positions = self._onto(operand.box, operand.summed, 2)
        values, zero = operand.held(self._short.then(positions)).values, const(0, operand.node.dtype)
        run = subsets(self._box.bits(0)[: log2(self._width)])
        firsts = (key for key in self._box.keys(self._short) if not key & (self._box.mask(1) | run[-1]))
        return {first: [values.get(positions(first | key), zero) for key in run] for first in firsts}

    def add(self, a: Operand, b: Operand) -> None:
        """Add a product."""
        box, runs, dtype = self._box, self._runs(), self._dot.dtype
        others = {key: Run(pack(own)) for key, own in self._values((b, a)[self._stream.side]).items()}
        totals = {key: get(total) for key, total in self._totals.items()}
        sample, few = next(iter(runs.values())), {key & box.mask(2) for key in others}
        dots = Dots(sample, self._width, 1, dtype, uses=len(few))
        for first, run in runs.items():
            for line in few:
                key = first & box.mask(1) | line
                totals[key] = dots.add(others[first & box.mask(0) | line], run, totals[key])
        for key, total in totals.items():
            assign(self._totals[key], total)

    def read(self) -> dict[int, Node]:
        """The sums, in the product's layout."""
        tiles, threads, layout, side = self._tiles, self._tiles.threads, self._sums, self._stream.side
        values = {key: get(total) for key, total in self._totals.items()}
        for position, bit in enumerate(layout[: threads.lane_bits]):
            if bit & self._box.mask(0):
                values = {key: value + threads.shuffle(value, 1 << position) for key, value in values.items()}
                layout = layout.without(bit)
        # The result's own positions, with the bits that are left of the summed axis above them.
        box, home, left = tiles.box(self._dot), tiles.layouts.homes[self._dot], bits_of(layout.span & self._box.mask(0))
        positions = self._box.onto(box, (None, side, 1 - side))
        above = {bit: box.count << k for k, bit in enumerate(left)}
        source = Linear(above.get(bit) or positions(bit) for bit in layout)
        parts, keys = subsets(above.values()), box.keys(home)
        held = Held(source, {positions(key): value for key, value in values.items()})
        moved = converted(threads, held, home, [key | part for key in keys for part in parts]).values
        return {key: functools.reduce(Node.__add__, (moved[key | part] for part in parts)) for key in keys}


class _OnTensorCores(ThinProduct):
    """With `mma` m16n8k16, on codes whose scales multiply the sums. Four lanes share a row, each with its own run.

    The instruction adds up all four. Where their scales differ, each lane gets two of the eight columns to itself, and
    gives zeros to the others.
    """

    how = "a thin product, by mma m16n8k16 straight from memory"

    def __init__(self, tiles: Tiles, dot: Node, stream: Stream, width: int, shared_scales: bool) -> None:
        self._shared, self._half = shared_scales, dot.args[1 - stream.side].dtype
        units = tiles.lowering.properties.matrix
        self._unit = next(k for k, unit in enumerate(units) if unit.input is self._half)
        super().__init__(tiles, dot, stream, width)

    def _lanes(self, along: list[int], rows: list[int], few: list[int]) -> tuple[list[int], list[int], list[int]]:
        quad, lines = [along.pop(0) for _ in range(2)], [rows.pop(0) for _ in range(3)]
        self._lower = rows.pop(0)  # the rows eight further down
        columns = [*few[: 3 if self._shared else 1], 0, 0, 0][:3]
        self._second, self._columns = columns[0], sum(columns)
        return [*quad, *lines], [*quad, *columns], [*(columns[1:] if self._shared else quad), *lines]

    def _kept(self) -> int:
        return log2(_ROWS_EACH) - 1

    def add(self, a: Operand, b: Operand) -> None:
        box, threads, runs = self._box, self._tiles.threads, self._runs()
        sample = next(iter(runs.values()))
        # Four bits come out of a word most cheaply together with those sixteen further on.
        starts = range(0, self._width, 8 if sample.nibbles else 2)
        order = (
            [(k + n, k + n + 4) for k in starts for n in range(4)] if sample.nibbles else [(k, k + 1) for k in starts]
        )
        own = where(((threads.id >> 3 ^ threads.id) & 3).eq(0), const(-1 % (1 << 32), uint32), 0)
        others: dict[int, list[Node]] = {}
        for first, values in self._values((b, a)[self._stream.side]).items():
            words = [threads.pack([values[k] for k in pair]) for pair in order]
            others[first] = words if self._shared else [word & own for word in words]
        totals = {key: get(total) for key, total in self._totals.items()}
        count, ones = _groups(sample), [const(_ONES[self._half] * 0x10001, uint32)] * len(order)
        each = len(order) // count
        plain_sums = functools.cache(lambda key, group: self._summed([ones, ones], others[key], group, each, ()))
        for first in (key for key in runs if not key & self._lower):
            both = [runs[first], runs.get(first | self._lower, runs[first])]
            pairs, factors = zip(*(self._pairs(run, order) for run in both))
            for line in dict.fromkeys(key & box.mask(2) for key in others):
                other, corner = first & box.mask(0) | line, first & box.mask(1) | line
                keys = [corner | down | across for down in (0, self._lower) for across in (0, self._second)]
                real = [(k, key) for k, key in enumerate(keys) if key in totals and key not in keys[:k]]
                if not (sample.scale or sample.offsets) and factors[0] == 1:
                    start = [totals.get(key, const(0, float32)) for key in keys]
                    sums = self._summed(pairs, others[other], 0, len(order), start)
                    totals |= {key: sums[k] for k, key in real}
                    continue
                for group in range(count):
                    sums = self._summed(pairs, others[other], group, each, ())
                    for k, key in real:
                        run = both[k // 2]
                        scale = _part(run.scale, group, count) if run.scale else const(1, float32)
                        totals[key] = apply("fma", sums[k], scale * factors[k // 2], totals[key])
                        for offset in run.offsets:
                            totals[key] = apply(
                                "fma", plain_sums(other, group)[k], _part(offset, group, count), totals[key]
                            )
        for key, total in totals.items():
            assign(self._totals[key], total)

    def _summed(
        self, rows: Sequence[Sequence[Node]], columns: Sequence[Node], group: int, each: int, start: Iterable[Node]
    ) -> list[Node]:
        """A thread's four sums over one group of `each` words."""
        sums = [emit("var", dtype=float32) for _ in range(4)]
        for total, value in zip(sums, start):
            assign(total, value)
        for k in range(group * each, (group + 1) * each, 2):
            emit("mma", *sums, *(row[k + j] for j in (0, 1) for row in rows), *columns[k : k + 2], attr=self._unit)
        return list(map(get, sums))

    def _pairs(self, run: Run, order: Sequence[tuple[int, int]]) -> tuple[list[Node], float]:
        """A run's codes as pairs of halves, and the factor that those still lack."""
        if run.nibbles:
            words, packing = run.nibbles
            found = [pair for k in range(words.width) for pair in _from_nibbles(lane(words, k), packing, self._half)]
            return found, run.factor / (2.0**14 if packing == "e2m1" and self._half is dtypes.bfloat16 else 1)
        codes = spread(run.codes, self._width)
        if codes.op == "cast" and codes.dtype is self._half:  # so that two are rounded at once
            codes = codes.args[0]
        pairs = ([cast(lane(codes, k), self._half) for k in pair] for pair in order)
        return [self._tiles.threads.pack(pair) for pair in pairs], run.factor


def _part(level: Node, group: int, count: int) -> Node:
    return cast(lane(level, group * level.width // count), float32)


def _from_nibbles(word: Node, packing: str, half: DType) -> list[Node]:
    """A word's values k and k + 4, for each k. In float16, e2m1 comes out divided by 2^14, as `Run.codes` has it."""

    def fused(pair: Node, times: int, plus: int) -> Node:
        constants = (const(bits * 0x10001, uint32) for bits in (times, plus))
        return emit("pair_fma", pair, *constants, dtype=uint32, attr=half.name)

    if packing != "e2m1":  # as the low bits of a float's mantissa, less that float with a code of zero
        zero = _COUNTING[half] | 8 * (packing == "int4")
        return [fused(word >> 4 * k & 0x000F000F ^ zero * 0x10001, _ONES[half], zero | 0x8000) for k in range(4)]
    if half is dtypes.float16:
        return [
            (word << 9 - 4 * k if k < 3 else word >> 3) & 0x0E000E00 | word << 12 - 4 * k & 0x80008000 for k in range(4)
        ]
    # One multiplication moves both the magnitude and the sign. The result is the value over 2^126.
    moved = (
        (byte & 0x000F000F << shift) * (0x1040 >> shift) & 0x81C081C0 for byte in (word, word >> 8) for shift in (0, 4)
    )
    return [fused(pair, 126 + 127 << 7, 0x8000) for pair in moved]
