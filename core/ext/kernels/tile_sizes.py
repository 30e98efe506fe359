"""Chooses a matmul's tiles, and how far to split its sum, by estimating each choice's time.

The compiler never looks at lengths, so that one kernel serves them all. A matmul's lengths range so widely that it is
worth a few kernels. The choice follows from the shape and the device alone, and so never changes between runs.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ext.compiler import Properties
from ext.compiler.blocks.linear import power_above
from ext.compiler.blocks.products import THIN, THIN_DECODED, has_pairs
from ext.dtypes import DType
from ext.kernels.factors import Traits

#: The parts of a split sum are multiples of this, which keeps each one's start aligned.
SPAN_UNIT = 256
_LONGEST_SUM = 1 << 15  # in one float32 accumulator; the parts of a longer one are added like NumPy's, in pairs


class Tiles(NamedTuple):
    """A schedule. What is None, the compiler picks."""

    m: int
    n: int
    k: int | None = None
    subgroups: int | None = None
    stages: int | None = None
    #: Whether n gives the rows of the instruction.
    flipped: bool = False
    thin: bool = False
    #: The length of each part of the sum, in `SPAN_UNIT`s; 0 if it is not split.
    span: int = 0


class _Machine(NamedTuple):
    """One multiprocessor or core, in cycles."""

    multiply_adds: float
    #: Bytes from the cache that the units share, and values decoded, in one cycle.
    bytes: float
    decoded: float
    #: Cycles from asking for a tile to having it, and for a launch.
    latency: float
    launch: float


def _machine(properties: Properties, dtype: DType) -> _Machine:
    if properties.kind == "cpu":
        return _Machine(properties.vector_bytes / 2, 8, 2, 0, 30_000)
    if not _has_units(properties, dtype):
        return _Machine(100, 40, 16, 1000, 5000)
    return _Machine((2048 if "wgmma" in properties.intrinsics else 900) * 2 / dtype.itemsize, 55, 20, 1200, 4500)


def _has_units(properties: Properties, dtype: DType) -> bool:
    return any(each.input is dtype for each in properties.matrix) and dtype.bits < 32


def _thin(properties: Properties, dtype: DType, lengths: tuple[int, int], a: Traits, b: Traits) -> Tiles | None:
    """The tiles of a thin product, if one side is short and the other lies along the summed axis."""
    side = int(lengths[1] >= lengths[0])
    long, rows, few = (a, b)[side], lengths[side], lengths[1 - side]
    on_units = has_pairs(dtype, properties)
    if (
        not long.along_k
        or long.depth < 32
        or few > (THIN_DECODED if on_units and long.decoded else THIN)
        or a.block
        or b.block
    ):
        return None
    few = max(few, 1) if properties.kind == "cpu" else power_above(few if on_units else min(few, 4))
    scarce = rows < 64 * properties.compute_units and long.depth * long.bytes >= 1024
    lines = max(min(16 if scarce and properties.kind == "gpu" else 32, power_above(rows)), few)
    return Tiles(*((few, lines) if side else (lines, few)), thin=True)


def _wide(properties: Properties, dtype: DType, lengths: tuple[int, int], a: Traits, b: Traits) -> Iterator[Tiles]:
    """The tiles that are worth estimating."""
    (m, n), step = lengths, math.gcd(a.block, b.block, 128) if a.block or b.block else None
    if properties.kind == "cpu":
        yield from (Tiles(rows, columns, step) for rows, columns in ((384, 256), (192, 256), (192, 128), (96, 64)))
        return
    units = [each for each in properties.matrix if each.input is dtype and dtype.bits < 32]
    if not (units and "wgmma" in properties.intrinsics):
        roomy = dtype.bits <= 32 and not step
        sides = [(128, 128)] * roomy + [(64, 64), (16, 64), (64, 16), (16, 16)]
        yield from (Tiles(rows, columns, step) for rows, columns in sides)
        return
    flipped = b.decoded or (m < n and m <= 64)
    promoted = dtype.bits == 8 and (dtype.is_float or bool(step))  # it holds two sets of sums
    sides = [(128, 256)] * (not promoted) + [(128, 128), (64, 128), (64, 64)]
    few = power_above(max(m if flipped else n, 16))
    for rows, columns in sides + [(128, 64)] * b.decoded + [(rows, few) for rows in (128, 64) if few < 64]:
        depth = step or (256 // dtype.itemsize if columns <= 64 else None)
        yield Tiles(*((columns, rows) if flipped else (rows, columns)), depth, flipped=flipped)


def _cycles(machine: _Machine, units: int, blocks: int, tiles: Tiles, depth: int, a: Traits, b: Traits) -> float:
    """The busiest unit's time. The memory's own time is the same for every choice, and is left out."""
    moved, decoded = tiles.m * a.bytes + tiles.n * b.bytes, tiles.m * a.decoded + tiles.n * b.decoded
    step = max(tiles.m * tiles.n / machine.multiply_adds, moved / machine.bytes, decoded / machine.decoded)
    step += 0.15 * (moved / machine.bytes + decoded / machine.decoded)
    ends = tiles.m * tiles.n / 8 + machine.latency
    alone = depth * max(step, machine.latency / 256) + 2 * ends
    turns = -(-blocks // units)
    return max(turns * (depth * step + ends), alone)


def candidates(
    properties: Properties, dtype: DType, count: int, m: int, n: int, a: Traits, b: Traits
) -> Iterator[tuple[float, Tiles]]:
    """Each choice for `count` products of m rows and n columns, after its estimate."""
    machine, units, length = _machine(properties, dtype), properties.compute_units, -(-a.depth // SPAN_UNIT)
    thin = _thin(properties, dtype, (m, n), a, b)
    fewest = -(-a.depth // _LONGEST_SUM) if a.depth > 2 * _LONGEST_SUM else 1
    for tiles in [thin] if thin else _wide(properties, dtype, (m, n), a, b):
        blocks = count * -(-m // tiles.m) * -(-n // tiles.n)
        own = tiles._replace(m=min(tiles.m, m), n=min(tiles.n, n)) if properties.kind == "cpu" else tiles
        wanted = (
            (1, 2, 3, 4, 6, 8, units // blocks, 2 * units // blocks)
            if blocks < (units / 2 if thin else 2 * units)
            else (1,)
        )
        for span in dict.fromkeys(-(-length // max(each, fewest)) for each in wanted):
            parts = -(-length // span) if span else 1
            cycles = _cycles(machine, units, blocks * parts, own, min(span * SPAN_UNIT, a.depth), a, b)
            if parts > 1:
                cycles += machine.launch + 8 * parts * count * m * n / (machine.bytes / 3 * units)
            yield cycles, tiles._replace(span=span if parts > 1 else 0)


@functools.lru_cache(maxsize=4096)
def choose(properties: Properties, dtype: DType, count: int, m: int, n: int, a: Traits, b: Traits) -> Tiles:
    """The choice with the least estimate."""
    return min(candidates(properties, dtype, count, m, n, a, b), key=lambda each: each[0])[1]


@functools.lru_cache(maxsize=4096)
def for_groups(properties: Properties, dtype: DType, count: int, mean: float, n: int, a: Traits, b: Traits) -> Tiles:
    """The tiles for `count` groups of about `mean` rows. Their lengths vary, so each ends in a half-empty tile."""
    most, machine = math.ceil(mean + 2 * math.sqrt(mean)) if mean > 1 else 1, _machine(properties, dtype)

    def cycles(tiles: Tiles) -> float:
        blocks = math.ceil(count * (1 if most <= tiles.m else max(mean / tiles.m + 0.5, 1)) * -(-n // tiles.n))
        return _cycles(machine, properties.compute_units, blocks, tiles, a.depth, a, b)

    return _thin(properties, dtype, (most, max(n, most)), a, b) or min(
        _wide(properties, dtype, (most, n), a, b), key=cycles
    )


def rivals_a_library(properties: Properties, dtype: DType, m: int, n: int, k: int) -> bool:
    """Whether a product is so near a vendor's speed that fusing what follows it is a gain."""
    if properties.kind == "cpu":
        return dtype.name == "float32" and min(m, n) >= 64 and k <= 1024
    return "wgmma" in properties.intrinsics and dtype.bits == 16 and dtype.is_float and k <= 4096
