"""Thin matmuls (GEMV), which are bound by memory: threads decode the long operand as they read it, a run at a time.

A sum takes its terms in any order, so each thread reads whole runs, and has accumulators of its own. Those are added
across threads once, at the end. The runs come from global memory, or from `packed_stages`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

from ext import dtypes
from ext.compiler.blocks.gpu.operands import DotOperand
from ext.compiler.blocks.gpu.pairs import (
    CODE_STEP,
    E2M1_LACKS,
    NO_ADDEND,
    doubled,
    from_nibbles,
    half_bits,
    pair_fma,
    split_scales,
    times_split,
)
from ext.compiler.blocks.gpu.registers import RegisterTile
from ext.compiler.blocks.gpu.shared import converted
from ext.compiler.blocks.gpu.tiles import TileValues
from ext.compiler.blocks.linear import Box, Linear, bits_of, log2, subsets
from ext.compiler.blocks.products import has_pairs, holds
from ext.compiler.blocks.thin import Stream
from ext.compiler.build import apply, assign, cast, const, emit, get, into, lane, pack, where
from ext.compiler.ir import Node
from ext.compiler.runs import TRUE, Dots, Run, masked, spread
from ext.dtypes import DType, float32, uint32

_ROWS_EACH = 4  # for each thread, so that it reads the short operand a quarter as much as the long one
_KEPT_FROM_STAGES = 3  # bits of the row that stay in a thread, when the long operand is in shared memory
_HALVES = 0x5410, 0x7632  # the choices of `pair_bytes` for two words' low halves, and for their high ones


def thin_matmul(tiles: TileValues, dot: Node) -> ThinMatmul:
    """The accumulators of a matmul whose attr is `Thin`, on tensor cores if they can take it."""
    stream, properties = Stream(tiles.tiling, dot), tiles.lowering.properties
    box, half = tiles.box(stream.load), dot.args[1 - stream.side].dtype
    width = min(stream.pattern.width, box.sizes[stream.axis] // 4)
    if has_pairs(half, properties) and dot.dtype is float32 and width >= 8 and box.sizes[1 - stream.axis] >= 16:
        run = _sample(tiles, stream, width, half)
        if (run.short or holds(half, run.codes.dtype)) and _groups(run) * 8 <= width:
            widths = _widths(tiles, stream, run, width) if stream.load in tiles.packed else [width]
            shared = next((each for each in widths if _share_scales(tiles, stream, each, half)), None)
            return _OnTensorCores(tiles, dot, stream, shared or widths[0], shared is not None)
    return ThinMatmul(tiles, dot, stream, min(stream.pattern.width, box.sizes[stream.axis]))


def _widths(tiles: TileValues, stream: Stream, run: Run, widest: int) -> list[int]:
    """The lengths of run to choose from in shared memory, where short reads cost no more than long ones.

    Short runs let four lanes share a block's scale. But then each decodes it, which one or two rows do not repay if the
    block has an offset too.
    """
    each = tiles.tiling.size(stream.summed) * 8 // tiles.threads.count  # so that the subgroups split k
    widths = [width for width in (32, 16, 8) if width <= max(min(16 if run.levels else widest, widest, each), 8)]
    return widths[:1] if run.offsets and tiles.tiling.size(stream.few) <= 2 else widths


def _share_scales(tiles: TileValues, stream: Stream, width: int, half: DType) -> bool:
    """Whether four consecutive runs have the same scales and offsets for their accumulators."""
    run = _sample(tiles, stream, width, half)
    moving = (arg for arg in stream.load.args if tiles.lowering.analysis.slope(arg, stream.axis))
    aligned = all(tiles.tiling.multiple(arg, stream.axis) >= 4 * width for arg in moving)
    return not (run.scale or run.offsets) or (aligned and _groups(_sample(tiles, stream, 4 * width, half)) == 1)


def _scales_pairs(run: Run, stream: Stream, half: DType) -> bool:
    """Whether a run's finest scale multiplies its codes, two at a time, rather than their accumulators."""
    if not (run.nibbles and run.scale) or run.offsets or run.scale.width > run.nibbles[0].width:
        return False
    if stream.rounds:  # float16 has too little range to hold a scale in two parts
        return stream.rounding is half is dtypes.bfloat16 and run.scale.dtype is float32
    return run.levels is not None and run.nibbles[1] == "e2m1"


def _for_accumulators(run: Run, stream: Stream, half: DType) -> Run:
    """An unrounded run, with only the scales that are left for the accumulators."""
    if _scales_pairs(run, stream, half):
        return run._replace(scale=None if stream.rounds or not run.levels else run.levels[1])
    return Run(cast(run.value(stream.load.dtype), stream.rounding)) if stream.rounding and stream.rounds else run


def _sample(tiles: TileValues, stream: Stream, width: int, half: DType) -> Run:
    with into([]):
        return _for_accumulators(tiles.tiling.sample(stream.load, stream.axis, width), stream, half)


def _groups(run: Run) -> int:
    """How many parts of a run have scales or offsets of their own."""
    return max((part.width for part in (run.scale, *run.offsets) if part), default=1)


class ThinMatmul:
    """With multiply-adds. Positions are those of a box of the summed axis, the long side's rows and the short's."""

    how = "a thin matmul, by multiply-adds and no tensor cores: it is bound by memory"
    _rounded = True
    #: What the accumulators are multiplied by at the end, rather than each code.
    _lacking = 1.0

    def __init__(self, tiles: TileValues, dot: Node, stream: Stream, width: int) -> None:
        self._tiles, self._dot, self._stream, self._width = tiles, dot, stream, width
        self._box = tiles.tiling.box((stream.summed, stream.rows, stream.few))
        along, rows, few = (self._box.bits(axis) for axis in range(3))
        along = along[log2(width) :]
        lanes = self._lanes(along, rows, few)
        spare = [*along, *rows[::-1]] if len(rows) <= self._kept() else [*rows[self._kept() :], *along, *rows[::-1]]
        if stream.load in tiles.packed:  # subgroups that split k read different parts of the short operand
            spare = [*rows[_KEPT_FROM_STAGES:], *along[::-1], *rows[::-1]]
        subgroups = [*dict.fromkeys(spare), *[0] * tiles.threads.bits][: tiles.threads.bits - len(lanes[0])]
        #: The layouts of the long operand, of the short one, and of the accumulators.
        self._long, self._short, self._accumulators = (Linear((*own, *subgroups)) for own in lanes)
        keys = (key for key in self._box.keys(self._accumulators) if not key & self._box.mask(0))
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
            if load in tiles.packed:
                return tiles.packed[load](layout, width, self._rounded)
            vectors = tiles.vectors(load, layout, width)
            return {keys[0]: stream.run(index, width, self._rounded) for keys, index in vectors}

        with tiles.beside(load):
            runs = tiles.fetched(load, layout, read)
        for first in runs if stream.axis in tiles.unbounded(load) else ():
            keys = subsets(tiles.box(load).bits(stream.axis)[: log2(width)])
            tests = [tiles.real(load, layout, first | key, [stream.axis]) for key in keys]
            if any(tests):
                runs[first] = self._cut(runs[first], pack([test or TRUE for test in tests]), layout, first)
        firsts = (key for key in self._box.keys(self._long) if not key & self._box.mask(2))
        return {key: runs[positions(key)] for key in firsts if positions(key) in runs}

    def _cut(self, run: Run, mask: Node, layout: Linear, first: int) -> Run:
        """A run that may reach beyond the end of the sum."""
        return run.within(mask)

    def _values(self, operand: DotOperand) -> dict[int, list[Node]]:
        """The short operand, likewise."""
        positions = self._onto(operand.box, operand.summed, 2)
        values, zero = operand.held(self._short.then(positions)).values, const(0, operand.node.dtype)
        run = subsets(self._box.bits(0)[: log2(self._width)])
        firsts = (key for key in self._box.keys(self._short) if not key & (self._box.mask(1) | run[-1]))
        return {first: [values.get(positions(first | key), zero) for key in run] for first in firsts}

    def add(self, a: DotOperand, b: DotOperand) -> None:
        """Add a matmul."""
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
        """The accumulators, reduced across threads, in the matmul's layout."""
        tiles, threads, layout, side = self._tiles, self._tiles.threads, self._accumulators, self._stream.side
        values = {key: get(total) * self._lacking for key, total in self._totals.items()}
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
        held = RegisterTile(source, {positions(key): value for key, value in values.items()})
        moved = converted(threads, held, home, [key | part for key in keys for part in parts]).values
        return {key: functools.reduce(Node.__add__, (moved[key | part] for part in parts)) for key in keys}


class _OnTensorCores(ThinMatmul):
    """With `mma` m16n8k16, on codes whose scales multiply the accumulators. Four lanes share a row, a run each.

    The instruction adds up all four. Where their scales differ, each lane gets two of the eight columns to itself, and
    gives zeros to the others.
    """

    how = "a thin matmul, by mma m16n8k16 on its codes"
    _rounded = False

    def __init__(self, tiles: TileValues, dot: Node, stream: Stream, width: int, shared_scales: bool) -> None:
        self._shared, self._half = shared_scales, dot.args[1 - stream.side].dtype
        units = tiles.lowering.properties.matrix
        self._unit = next(k for k, unit in enumerate(units) if unit.input is self._half)
        super().__init__(tiles, dot, stream, width)

    def _lanes(self, along: list[int], rows: list[int], few: list[int]) -> tuple[list[int], list[int], list[int]]:
        quad, lines = [along.pop(0) for _ in range(2)], [rows.pop(0) for _ in range(3)]
        if self._stream.load in self._tiles.packed:  # the lanes that read at once then meet different banks
            lines.reverse()
        self._lower = rows.pop(0)  # the rows eight further down
        columns = [*few[: 3 if self._shared else 1], 0, 0, 0][:3]
        if self._stream.load in self._tiles.packed and self._width == 8 and all(columns):
            columns.reverse()  # likewise
        self._second = columns[0]
        return [*quad, *lines], [*quad, *columns], [*(columns[1:] if self._shared else quad), *lines]

    def _kept(self) -> int:
        return log2(_ROWS_EACH) - 1

    def _cut(self, run: Run, mask: Node, layout: Linear, first: int) -> Run:
        """Nibbles are finite, and meet zeros. A scale that four lanes share counts if the first of them does."""
        cut = run.within(mask)._replace(nibbles=run.nibbles)
        if not self._shared:
            return cut
        real = self._tiles.real(self._stream.load, Linear((0, 0, *layout[2:])), first, [self._stream.axis]) or TRUE
        if not _scales_pairs(run, self._stream, self._half):
            offsets = tuple(masked(real, each) for each in run.offsets)
            return cut._replace(scale=run.scale and masked(real, run.scale), offsets=offsets)
        return cut._replace(levels=cut.levels and (cut.levels[0], cut.levels[1] and masked(real, cut.levels[1])))

    def add(self, a: DotOperand, b: DotOperand) -> None:
        box, threads, given = self._box, self._tiles.threads, self._runs()
        runs = {key: _for_accumulators(run, self._stream, self._half) for key, run in given.items()}
        sample = next(iter(runs.values()))
        # Four bits come out of a word most cheaply together with those sixteen further on.
        starts = range(0, self._width, 8 if sample.nibbles else 2)
        order = (
            [(k + n, k + n + 4) for k in starts for n in range(4)] if sample.nibbles else [(k, k + 1) for k in starts]
        )
        own = where(((threads.id >> 3 ^ threads.id) & 3).eq(0), const(-1 % (1 << 32), uint32), 0)
        others: dict[int, list[Node]] = {}
        for first, values in self._values((b, a)[self._stream.side]).items():
            words = [threads.pack(values[k : k + 2]) for k in range(0, self._width, 2)]
            if sample.nibbles:
                words = [
                    emit("pair_bytes", words[a // 2], words[b // 2], const(_HALVES[a % 2], uint32), dtype=uint32)
                    for a, b in order
                ]
            others[first] = words if self._shared else [word & own for word in words]
        totals = {key: get(total) for key, total in self._totals.items()}
        unscaled = not (sample.scale or sample.offsets)
        unit = CODE_STEP[self._half] if sample.nibbles and sample.nibbles[1] != "e2m1" else 1.0  # that of the codes
        count, ones = _groups(sample), [const(half_bits(unit, self._half) * 0x10001, uint32)] * len(order)
        each = len(order) // count
        plain_sums = functools.cache(lambda key, group: self._summed([ones, ones], others[key], group, each, ()))
        for first in (key for key in runs if not key & self._lower):
            rows = first, first | self._lower if first | self._lower in runs else first
            both = [runs[key] for key in rows]
            pairs, factors = zip(*(self._pairs(given[key], runs[key], order) for key in rows))
            self._lacking = factors[0] if unscaled else 1 / unit
            for line in dict.fromkeys(key & box.mask(2) for key in others):
                other, corner = first & box.mask(0) | line, first & box.mask(1) | line
                keys = [corner | down | across for down in (0, self._lower) for across in (0, self._second)]
                real = [(k, key) for k, key in enumerate(keys) if key in totals and key not in keys[:k]]
                if unscaled:
                    start = [totals.get(key, const(0, float32)) for key in keys]
                    sums = self._summed(pairs, others[other], 0, len(order), start)
                    totals |= {key: sums[k] for k, key in real}
                    continue
                for group in range(count):
                    sums = self._summed(pairs, others[other], group, each, ())
                    for k, key in real:
                        run = both[k // 2]
                        scale = _part(run.scale, group, count) if run.scale else const(1, float32)
                        totals[key] = apply("fma", sums[k], scale * (factors[k // 2] * unit), totals[key])
                        for offset in run.offsets:
                            totals[key] = apply(
                                "fma", plain_sums(other, group)[k], _part(offset, group, count), totals[key]
                            )
        for key, total in totals.items():
            assign(self._totals[key], total)

    def _summed(
        self, rows: Sequence[Sequence[Node]], columns: Sequence[Node], group: int, each: int, start: Iterable[Node]
    ) -> list[Node]:
        """A thread's four accumulators over one group of `each` words."""
        sums = [emit("var", dtype=float32) for _ in range(4)]
        for total, value in zip(sums, start):
            assign(total, value)
        for k in range(group * each, (group + 1) * each, 2):
            emit("mma", *sums, *(row[k + j] for j in (0, 1) for row in rows), *columns[k : k + 2], attr=self._unit)
        return list(map(get, sums))

    def _pairs(self, given: Run, run: Run, order: Sequence[tuple[int, int]]) -> tuple[list[Node], float]:
        """A run's codes as pairs of halves, and the factor that those still lack. `given` has all its scales."""
        if run.nibbles:
            (words, packing), half = run.nibbles, self._half
            found = [pair for k in range(words.width) for pair in from_nibbles(lane(words, k), packing, half)]
            lacking = E2M1_LACKS[half] if packing == "e2m1" else 1.0
            factor, scaled = (
                run.factor / (2.0**14 if packing == "e2m1" else CODE_STEP[half]),
                _scales_pairs(given, self._stream, half),
            )
            if scaled and given.levels and not self._stream.rounds:
                # The products are exact. The greatest e4m3 is under 2^9, and must stay finite.
                scales = doubled(given.levels[0] * (lacking / 2**8), half, len(found))
                return [pair_fma(pair, scale, NO_ADDEND, half) for pair, scale in zip(found, scales)], factor * 2**8
            if lacking != 1:
                power = doubled(const(lacking, float32), half, 1)[0]
                found = [pair_fma(pair, power, NO_ADDEND, half) for pair in found]
            if scaled and given.scale:
                return times_split(found, split_scales(given.scale * factor, half), half), 1.0
            return found, factor
        codes = spread(run.codes, self._width)
        if codes.op == "cast" and codes.dtype is self._half:  # so that two are rounded at once
            codes = codes.args[0]
        pairs = ([cast(lane(codes, k), self._half) for k in pair] for pair in order)
        return [self._tiles.threads.pack(pair) for pair in pairs], run.factor


def _part(level: Node, group: int, count: int) -> Node:
    return cast(lane(level, group * level.width // count), float32)
