"""The cost model that chooses a matmul's tile sizes and its split-K factor.

A block kernel is not specialised on lengths, so one kernel serves them all. A matmul's shapes vary so widely that a few
kernels are worthwhile. The choice depends only on the shape and the device, so it never changes between runs.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ext.compiler import Properties
from ext.compiler.blocks import tile_tables
from ext.compiler.blocks.linear import power_above
from ext.compiler.blocks.products import THIN, THIN_DECODED, has_fragments, has_pairs
from ext.compiler.blocks.tile_tables import MatmulSchedule, TileOption
from ext.dtypes import DType

#: The length of a k split is a multiple of this, which keeps each split's start aligned.
SPAN_UNIT = 256
_LONGEST_SUM = 1 << 15  # terms in one float32 accumulator; a longer k is split, and the splits are added pairwise
_STAGE_BYTES = 27 << 10  # the most of a GEMV's long operand in one pipeline stage
_L2_PANELS = 48 << 10  # elements of the operand that a CPU packs into panels


class Traits(NamedTuple):
    """The properties of an operand that affect the tile sizes."""

    depth: int
    #: The size of one value in memory.
    bytes: float
    #: Whether memory is contiguous along k, and whether threads must decode the values.
    along_k: bool
    decoded: bool
    #: The block size of its separate scales; 0 for one scale per row.
    block: int = 0


#: The cycles that a second launch adds. Then bytes per cycle per multiprocessor: for loads, and for split-K.
_LAUNCH, _MEMORY, _PARTS = {"gpu": 2600, "cpu": 30_000}, 11, 9
#: An H200's peak bytes per cycle per multiprocessor, and the factor on our estimate at which cuBLAS breaks even.
_PEAK_MEMORY, _BREAK_EVEN = 17, 0.955


def _thin(
    properties: Properties, dtype: DType, count: int, lengths: tuple[int, int], a: Traits, b: Traits
) -> MatmulSchedule | None:
    """The schedule of a GEMV, if one operand has few rows and the other is contiguous along k."""
    side = int(lengths[1] >= lengths[0])
    long, rows, few = (a, b)[side], lengths[side], lengths[1 - side]
    on_units = has_pairs(dtype, properties)
    # Without pairs, a GEMV decodes for multiply-adds, which lose to a tile on tensor cores from five rows up.
    tiled = any(each.input is dtype and has_fragments(each, properties) for each in properties.matrix)
    most = THIN if not long.decoded else THIN_DECODED if on_units else THIN // 2 if tiled else THIN
    if (
        not long.along_k
        or long.depth < 32
        or few > most
        or (dtype.bits == 8 and any(each.input is dtype for each in properties.matrix))
        or a.block
        or b.block
    ):
        return None
    few = max(few, 1) if properties.kind == "cpu" else power_above(few if on_units else min(few, 4))
    if properties.kind == "cpu":
        lines = max(min(32, power_above(rows)), few)
        return MatmulSchedule(*((few, lines) if side else (lines, few)), thin=True)
    staged = on_units and streams_by_tma(properties, long.depth) and (long.decoded or few > 1)
    if staged:
        lines, step, subgroups = _staged(properties.compute_units, count * rows, few, long)
    else:
        lines, step, subgroups = _streaming(properties.compute_units, on_units, rows, few, long)
    lines = max(min(lines, power_above(rows)), few)
    stages = 1 if "tma" in properties.intrinsics and not staged else None
    return MatmulSchedule(*((few, lines) if side else (lines, few)), step, subgroups, stages, thin=True)


def streams_by_tma(properties: Properties, depth: int) -> bool:
    """Whether a GEMV's long operand can go through shared memory, in any format. Its rows must be aligned."""
    return "tma" in properties.intrinsics and depth % 64 == 0


def _staged(units: int, rows: int, few: int, long: Traits) -> tuple[int, int | None, int | None]:
    """As `_streaming`, where TMA streams the long operand.

    Tall tiles share the short operand best. The grid is one wave, of one or two groups for each multiprocessor.
    """
    alone, paired = (max(-(-rows // (16 * each * units)), 1) * 16 for each in (1, 2))
    lines = alone if alone <= 48 else paired if paired <= 128 else 64
    step = min(power_above(int(_STAGE_BYTES / long.bytes)) // 2 // power_above(lines), 8192 // few)
    while step > 256 and -long.depth % step > long.depth // 8:
        step //= 2
    return lines, max(step, 128), 8 if step >= 512 and (few <= THIN or rows <= lines * units) else 4


def _streaming(units: int, on_units: bool, rows: int, few: int, long: Traits) -> tuple[int, int | None, int | None]:
    """For a GEMV that reads into registers: its long operand's rows per group, its step along k and its subgroups."""
    if not long.decoded:  # for one row, multiply-adds on a few long runs get the most out of memory
        return (4, None, 4) if on_units and few == 1 and long.depth >= 4096 else (16, None, None)
    if rows < (32 if on_units else 64) * units and long.depth * long.bytes >= 1024:
        return 16, None, None
    if not on_units or rows <= 64 * units:
        return 32, None, None
    # A multiprocessor holds four small groups or two large ones, and four save a second wave.
    return 32, 512 if few >= THIN and long.bytes < 1 else None, 4


def _wide(properties: Properties, dtype: DType, lengths: tuple[int, int], a: Traits, b: Traits) -> list[TileOption]:
    """The options that are worth estimating."""
    step = math.gcd(a.block, b.block, 128) if a.block or b.block else None
    units = [each for each in properties.matrix if each.input is dtype and dtype.bits < 32]
    if units and "wgmma" in properties.intrinsics:
        dense = tile_tables.HALVES + tile_tables.BETWEEN * a.along_k
        table = tile_tables.BYTES if dtype.bits == 8 else tile_tables.DECODED if b.decoded else dense
        return [each._replace(tiles=each.tiles._replace(k=step or each.tiles.k)) for each in table]
    if properties.kind == "cpu":
        options = _on_cpu(properties.vector_bytes // 4, lengths, a, b, step)
        if properties.max_shared_bytes >= 4 << 20:
            return options
        # An OpenCL driver may offer only a core's cache. The compiler then picks a step along k that fits.
        fitting = (each for each in options if 24 * each.tiles.m * each.tiles.n <= properties.max_shared_bytes)
        return [each._replace(tiles=each.tiles._replace(k=step)) for each in fitting] or [
            TileOption(MatmulSchedule(16, 16, step), 1, 1)
        ]
    opaque = units and not has_fragments(units[0], properties)
    alike = (
        properties.subgroup_size == 32 and properties.max_shared_bytes >= 48 << 10 and properties.max_group_size >= 256
    )
    if alike and not (step or opaque or a.decoded):
        copies = "async_copy" in properties.intrinsics
        if units and dtype.bits == 16 and not copies:
            return tile_tables.DECODED_FRAGMENTS if b.decoded else tile_tables.FRAGMENTS
        if dtype.name == "float32" and not b.decoded:
            return tile_tables.COPIED_FLOATS if copies else tile_tables.FLOATS
    roomy = properties.max_group_size >= 256 and properties.max_shared_bytes >= (64 if opaque else 32) << 10
    roomy &= dtype.bits <= 32 and not step
    sides, rate = [(128, 128)] * roomy + [(64, 64), (16, 64), (64, 16), (16, 16)], 900 if units else 80

    def option(rows: int, columns: int) -> TileOption:
        cycles = rows * columns / rate + (rows * (1 + 2 * a.decoded) + columns * (1 + 2 * b.decoded)) / 8
        return TileOption(MatmulSchedule(rows, columns, step), cycles + 55, cycles)

    return [option(*each) for each in sides]


def _on_cpu(lanes: int, lengths: tuple[int, int], a: Traits, b: Traits, step: int | None) -> list[TileOption]:
    """Vectors run along a tile's shorter side, where both operands lie along k. Loops stop at the edge."""
    m, n = lengths
    if m <= 16 and not (b.along_k or b.decoded or step):
        # A few long runs of the weights at a time, which the processor prefetches.
        widths = (4096, 1024, 256) if m <= 4 else (1024, 256)
        strips = (MatmulSchedule(max(m, 1) if m <= 4 else 16, each, 8 if m <= 4 else 16) for each in widths)
        return [TileOption(each, *[min(each.n, n) / 2 + 100] * 2) for each in strips]

    def option(tiles: MatmulSchedule, rows: float, transposed: int) -> TileOption:
        columns = n / max(-(-n // tiles.n), 1)
        moved = rows * (1 + 2 * a.decoded) + columns * (1 + 2 * b.decoded) + 4 * transposed
        return TileOption(tiles, *[rows * columns / (2 * lanes) + moved / 4] * 2)

    sides = (384, 256), (192, 192), (192, 128), (96, 64)
    options = [
        option(MatmulSchedule(*each, step), m / max(-(-m // each[0]), 1), min(each[1], n) * b.along_k) for each in sides
    ]
    if b.along_k and n > m and not step:  # along the few rows, so that the larger operand is never transposed
        rows = m + -m % lanes
        for side in [each * lanes for each in (1, 2, 6, 12, 24) if m <= each * lanes <= 192][:1]:
            depth = min(_L2_PANELS // side, 1024)
            options += [option(MatmulSchedule(side, each, depth), rows, rows) for each in (384, 192, 96) if each > side]
    return options


def _cycles(option: TileOption, units: int, blocks: int, depth: int) -> float:
    """The cycles of the busiest multiprocessor."""
    turns = -(-blocks // units)
    return depth * max(option.alone, turns * option.shared) + turns * option.tiles.m * option.tiles.n / 5


def candidates(
    properties: Properties, dtype: DType, count: int, m: int, n: int, a: Traits, b: Traits
) -> Iterator[tuple[float, MatmulSchedule]]:
    """Each (estimated cycles, schedule) for a batch of `count` matmuls with m rows and n columns."""
    units, length = properties.compute_units, -(-a.depth // SPAN_UNIT)
    thin = _thin(properties, dtype, count, (m, n), a, b)
    fewest = -(-a.depth // _LONGEST_SUM) if a.depth > 2 * _LONGEST_SUM else 1
    memory = count * a.depth * (m * a.bytes + n * b.bytes) / (_MEMORY * units)
    rate = (thin.m * a.bytes + thin.n * b.bytes) / _MEMORY if thin else 0
    for option in [TileOption(thin, rate, rate)] if thin else _wide(properties, dtype, (m, n), a, b):
        blocks = count * -(-m // option.tiles.m) * -(-n // option.tiles.n)
        sparse = blocks < (units / 2 if thin else 1.5 * units if "wgmma" in properties.intrinsics else 3 * units)
        wanted = (1, 2, 3, 4, 6, 8, *(waves * units // blocks for waves in (1, 2, 4))) if sparse else (1,)
        for span in dict.fromkeys(-(-length // max(each, fewest)) for each in wanted):
            parts = -(-length // span) if span else 1
            cycles = _cycles(option, units, blocks * parts, min(span * SPAN_UNIT, a.depth))
            cycles = (cycles**4 + memory**4) ** 0.25  # the longer of the two, which overlap imperfectly
            if parts > 1:
                cycles += _LAUNCH[properties.kind] + 4 * parts * count * m * n / (_PARTS * units)
            yield cycles, option.tiles._replace(span=span if parts > 1 else 0)


@functools.lru_cache(maxsize=4096)
def choose(properties: Properties, dtype: DType, count: int, m: int, n: int, a: Traits, b: Traits) -> MatmulSchedule:
    """The choice with the least estimate."""
    return min(candidates(properties, dtype, count, m, n, a, b), key=lambda each: each[0])[1]


@functools.lru_cache(maxsize=4096)
def for_groups(
    properties: Properties, dtype: DType, count: int, mean: float, n: int, a: Traits, b: Traits
) -> MatmulSchedule:
    """The tiles for `count` groups of about `mean` rows. Their lengths vary, so each ends in a half-empty tile."""
    most = math.ceil(mean + 2 * math.sqrt(mean)) if mean > 1 else 1

    def cycles(option: TileOption) -> float:
        each = 1 if most <= option.tiles.m else max(mean / option.tiles.m + 0.5, 1)
        return _cycles(option, properties.compute_units, math.ceil(count * each * -(-n // option.tiles.n)), a.depth)

    thin = _thin(properties, dtype, count, (most, max(n, most)), a, b)
    return thin or min(_wide(properties, dtype, (most, n), a, b), key=cycles).tiles


def tiles_for_gradient(
    properties: Properties, dtype: DType, count: int, m: int, n: int, k: int, busy: bool
) -> MatmulSchedule:
    """The schedule of a derived kernel: no split-K, no swap. A `busy` epilogue needs two resident groups to hide it."""
    dense = Traits(k, dtype.itemsize, along_k=False, decoded=False)
    options = [each for each in _wide(properties, dtype, (m, n), dense, dense) if not each.tiles.flipped]
    if busy and properties.kind == "gpu":
        options = [each for each in options if each.tiles.m * each.tiles.n <= 128 * 128]

    def cycles(option: TileOption) -> float:
        return _cycles(option, properties.compute_units, count * -(-m // option.tiles.m) * -(-n // option.tiles.n), k)

    return min(options, key=cycles).tiles


def rivals_a_library(properties: Properties, dtype: DType, count: int, m: int, n: int, k: int) -> bool:
    """Whether our product with a fused epilogue beats a vendor's product followed by an elementwise kernel.

    The vendor's is assumed to run at the peak rate. Ours loses where its last wave leaves multiprocessors idle.
    """
    if properties.kind == "cpu":
        return dtype.name == "float32" and min(m, n) >= 64 and k <= 256
    if not ("wgmma" in properties.intrinsics and dtype.bits == 16 and dtype.is_float):
        return False
    dense, best, units = Traits(k, 2, along_k=True, decoded=False), tile_tables.HALVES[0], properties.compute_units
    arithmetic, bandwidth = m * n * k * best.alone / (best.tiles.m * best.tiles.n * units), _PEAK_MEMORY * units
    theirs = count * (max(arithmetic, 2 * (m + n) * k / bandwidth) + 4 * m * n / bandwidth) + _LAUNCH["gpu"]
    return _BREAK_EVEN * min(cycles for cycles, _ in candidates(properties, dtype, count, m, n, dense, dense)) <= theirs
