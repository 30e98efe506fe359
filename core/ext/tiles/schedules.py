"""How the tile product is cut up on each kind of device. Each function lists candidates, the default first."""

from __future__ import annotations

import functools
from typing import TypeAlias

from ext import dtypes
from ext.compiler import Properties
from ext.dtypes import DType
from ext.tiles.space import Level, groups, loop, subgroups, threads

Candidates: TypeAlias = list[tuple[Level, ...]]

#: Packed values that a CPU decodes at once.
RUN = 64
_HALVES = (dtypes.float16, dtypes.bfloat16)


def rivals_a_library(properties: Properties, dtype: DType, m: int, n: int, k: int) -> bool:
    """Whether a product is so near a vendor's speed that fusing what follows it is a gain."""
    if properties.kind == "cpu":
        return dtype is dtypes.float32 and min(m, n) >= 64 and k <= 2048
    whole = m * n >= 128 * 256 * properties.compute_units and not (m % 8 or n % 8 or k % 8)
    return "wide_multiply" in properties.intrinsics and dtype in _HALVES and whole and k <= 4096


def panel(properties: Properties, dtype: DType, columns: int) -> int:
    """The columns of a CPU's block of sums, which is as large as its registers hold."""
    lanes = properties.vector_bytes // max(dtype.itemsize, 4)
    return min(lanes * (4 if properties.vector_bytes == 64 else 2), max(columns, lanes))


@functools.lru_cache(maxsize=256)
def cpu_outer(width: int, rows: int) -> Candidates:
    """One thread a group, which adds an outer product for each `k`."""
    steps = loop(k=64, stages=1), loop(k=1)
    return [(groups(t=1, n=width, m=m), *steps) for m in dict.fromkeys((min(rows, 6), min(rows, 4)))]


@functools.lru_cache(maxsize=256)
def cpu_panels(width: int, narrow: bool) -> Candidates:
    """The same, for a second factor that has been copied to panels of this width."""
    return [(groups(t=1, n=width, m=m), loop(k=k)) for m, k in ((8 if narrow else 6, 1), (4, 1), (4, 2))]


@functools.lru_cache(maxsize=256)
def cpu_dots(properties: Properties, packed: bool, dtype: DType, rows: int, few: bool) -> Candidates:
    """One thread a group, for factors that both lie along `k`."""
    lanes, roomy = properties.vector_bytes // max(dtype.itemsize, 4), properties.vector_bytes == 64
    m, step = min(rows, 4), loop(k=RUN if packed or rows < 4 else lanes)
    counts = (4, 2) if roomy or rows < 4 else (2,)
    # Groups that follow each other share whichever factor the cache cannot keep whole.
    return [(groups(t=1, n=n, m=m) if few and rows > 4 else groups(t=1, m=m, n=n), step) for n in counts]


@functools.lru_cache(maxsize=256)
def few_rows(properties: Properties, packed: bool, dtype: DType, rows: int, depth: int) -> Candidates:
    """Memory-bound: each team of threads streams a few rows of `b`, 16 bytes a thread."""
    run = 32 if packed else max(16 // dtype.itemsize, 1)
    team = min(max(properties.subgroup_size, 32), max(depth // run, 4))
    return [
        (groups(t=1, n=n * 128 // team, m=min(rows, 4)), subgroups(n=n), loop(k=team * run), threads(k=run))
        for n in ((4, 2, 1) if packed else (2, 4, 1))
    ]


@functools.lru_cache(maxsize=256)
def streamed(rows: int, columns: int, depth: int) -> Candidates:
    """Memory-bound, on matrix units: subgroups share out `k`, and each streams some rows of `b`."""
    m = 8 if rows <= 8 else 16

    def levels(n: int, along: int) -> tuple[Level, ...]:
        parts = loop(k=128 * min(along, max(depth // 128, 1))), subgroups(n=n, k=128)
        return groups(t=1, n=n, m=m), *parts, loop(n=8, m=8), threads(n=1, m=2)

    wide = [(32, 8), (32, 4)] if rows <= 8 else [(32, 4), (32, 8)]
    # Few columns are cut finer, so that every unit has some.
    return [levels(*each) for each in ([*wide, (16, 8), (64, 4)] if columns >= 8192 else [(16, 8), *wide])]


@functools.lru_cache(maxsize=256)
def ringed(properties: Properties, rows: int, columns: int) -> Candidates:
    """Compute-bound, with asynchronous copies: the largest tiles that still fill the device come first."""
    wide = "wide_multiply" in properties.intrinsics
    # A tile, a subgroup's block of it, and the stages.
    sizes = [(128, 256, 16, 256, 4), (128, 128, 16, 128, 3), (64, 128, 16, 128, 4), (64, 64, 16, 64, 4)] * wide
    sizes += [(128, 128, 64, 32, 3), (64, 64, 32, 32, 3)]
    lanes = loop(m=8, n=32), threads(m=1, n=8)
    filling = [each for each in sizes if 8 * rows * columns >= 7 * each[0] * each[1] * properties.compute_units]
    return [
        (groups(t=1, m=m, n=n), loop(k=64, stages=s), subgroups(m=height, n=width), *lanes)
        for m, n, height, width, s in dict.fromkeys([*filling, sizes[3 if wide else -1], *sizes])
    ]


@functools.lru_cache(maxsize=256)
def many_rows(properties: Properties, dtype: DType, rows: int, columns: int) -> Candidates:
    """Compute-bound: the factors go through shared memory, to matrix units or to a block of registers a thread."""
    size, large = properties.subgroup_size, min(rows, columns) >= 1024
    small = groups(t=1, m=16, n=32), loop(k=32, stages=2), loop(k=4), threads(m=1, n=4)
    if rows * columns <= 1 << 14:  # so few tiles that only latency counts
        return [small]
    inputs = (dtype, dtypes.widened(dtype)) if dtype.is_float else ()
    units = [each for each in properties.matrix if each.input in inputs and each.accumulator is dtypes.float32]
    medium = (min(max(rows, 32 if units else 16), 64), 64)
    if units and 8 <= size <= 64:
        depth = 64 // min(each.input.itemsize for each in units)

        def on_units(m: int, n: int, height: int, width: int, stages: int) -> tuple[Level, ...]:
            each = 4 if n < 128 else 8
            lanes = loop(m=max(size // (width // each), 1)), threads(m=1, n=each)
            return groups(t=1, m=m, n=n), loop(k=depth, stages=stages), subgroups(m=height, n=width), *lanes

        # Few sums a thread let many threads hide each other's waits.
        order = [on_units(*medium, medium[0] // 2, 32, 2), on_units(128, 128, 64, 32, 2), on_units(128, 256, 64, 32, 1)]
        return order[::-1] if large else order

    def in_registers(m: int, n: int) -> tuple[Level, ...]:
        each = min(m // 16, 4)
        return (
            groups(t=1, m=m, n=n),
            loop(k=16 if m == 128 else 8, stages=2),
            loop(m=16 * each, n=64),
            threads(m=each, n=4),
        )

    tiles = [(128, 128), medium] if large and dtype.itemsize <= 4 else [medium, (128, 128)]
    return [*(in_registers(*each) for each in tiles), small]
