"""Block kernels for groups that go through their reduced axis once, tile by tile: totals, column sums, losses.

A block takes a span of the longest reduced axis. If that leaves several states for each result, it stores them, and a
second group merges those in order and runs the epilogue. So results are reproducible bit for bit.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import attrs

from ext import dtypes
from ext.backend.layout import Layout, row_major
from ext.compiler.blocks.ir import Schedule
from ext.dtypes import DType
from ext.graph.block_source import MAX_UNROLLED, Index, Writer, running_dtype_of
from ext.graph.expressions import Load, Reduction, Value, substituted
from ext.graph.groups import simplified, size_of
from ext.graph.steps import FusedGroup, LaunchStep, Place, Slot
from ext.kernels import reducers
from ext.kernels.sizing import power_of_two, tile_size

_MAX_STEPS = 256  # tiles in one running sum, whose rounding error grows with them
_LEAST_GPU_TILE, _GPU_TILE, _CPU_TILE = 1024, 2048, 8192  # elements
_RUN_BYTES = 256  # of a row, in a GPU's tile that goes down columns
_BLOCKS_PER_UNIT = 16
_SHORT_AXIS = 16  # elements, up to which a length is compiled in
_LONG_ROW = 256  # elements, from which a CPU sums along each row faster than down the columns
_FEW_STEPS = 16  # tiles, which cost about as much as a second launch


class _Tiling(NamedTuple):
    """The axis that a block loops over, and the one beside it in a tile, with their tile sizes."""

    main: int
    depth: int
    side: int | None
    width: int
    #: The tiles along `main` that one block takes.
    span: int
    #: The reduced axes that one block covers: `main`, or all of a window's.
    inner: tuple[int, ...]
    #: The tile sizes of further axes, which fill a GPU's block where `main` and `side` are both short.
    heights: dict[int, int]


def _is_simple(reduction: Reduction) -> bool:
    """Whether its state is a single value."""
    return reduction.fold not in (*reducers.POSITIONS, *reducers.MOMENTS)


def is_window(group: FusedGroup) -> bool:
    """Whether it reduces several short axes, as pooling by `reshape` does. One kernel then unrolls them all."""
    reduced = group.reductions[0].axes
    extents, stores_terms = [group.shape[k] for k in reduced], any(reduced[0] in p.axes for p, _ in group.outputs)
    short = len(extents) > 1 and max(extents) <= MAX_UNROLLED and math.prod(extents) <= _SHORT_AXIS
    return short and not stores_terms and all(map(_is_simple, group.reductions))


def _on_cpu(length: int, across: int, along: bool, simple: bool, streams: int) -> tuple[int, int]:
    """A tile's depth and width. Down columns, each row of each tensor is a stream, and a CPU prefetches only a few."""
    if along:
        depth = min(power_of_two(length), _CPU_TILE // 4)
        return depth, min(power_of_two(across), _CPU_TILE // depth, 256)
    width, rows = min(power_of_two(across), _CPU_TILE // (2 if simple else 4)), 8 // min(streams, 2) if simple else 16
    return min(power_of_two(length), max(_CPU_TILE // 4 // width, rows), 256), width


def _on_gpu(length: int, across: int, along: bool, simple: bool, room: int, wanted: int) -> tuple[int, int]:
    """The depth and the width of a tile of `room` elements. `wanted` is the best width."""
    if along:
        depth = tile_size(length, room // min(wanted, 4), 128) if simple else min(power_of_two(length), room)
        return depth, min(room // depth, max(wanted, 512 // depth), power_of_two(across))
    width = tile_size(across, max(wanted, room // power_of_two(length)), 32)
    return min(power_of_two(length), room // width), width


def _tiling(group: FusedGroup) -> _Tiling:
    shape, properties, largest = group.shape, group.device.properties, max(group.places, key=size_of)
    order = sorted(range(len(shape)), key=lambda k: abs(largest.strides[k]) or math.inf)
    reduced = group.reductions[0].axes
    by_rows = properties.kind == "cpu" and order[0] in reduced and shape[order[0]] >= _LONG_ROW
    main = order[0] if by_rows else max(reduced, key=shape.__getitem__)
    inner = reduced if is_window(group) else (main,)
    along, side, length = order[0] in inner, next((k for k in order if k not in inner), None), shape[main]
    across = 1 if side is None else shape[side]
    # A state with several parts is merged across threads at each tile, so it needs larger tiles and fewer blocks.
    simple = all(map(_is_simple, group.reductions))
    count, wanted = math.prod(shape) // length, properties.compute_units * _BLOCKS_PER_UNIT // (1 if simple else 2)
    heights: dict[int, int] = {}
    if properties.kind == "cpu":
        streams = sum(2 * size_of(place) > size_of(largest) for place in group.places)
        depth, width = _on_cpu(length, across, along, simple, streams)
    else:
        most = _LEAST_GPU_TILE if any(r.states for r in group.reductions) else _GPU_TILE * (1 if simple else 2)
        room = min(max(power_of_two(count * length // wanted), _LEAST_GPU_TILE), most)
        run = _RUN_BYTES // largest.dtype.itemsize if room > _LEAST_GPU_TILE else 8
        best = power_of_two(min(-(-count // wanted), across)) if along else run
        depth, width = _on_gpu(length, across, along, simple, room, best)
        spare = room // (width * math.prod(power_of_two(shape[k]) for k in inner))
        outer = max((k for k in order if k not in (*reduced, side)), key=shape.__getitem__, default=None)
        if outer is not None and spare > 1 and length <= _SHORT_AXIS:
            heights[outer] = min(spare, power_of_two(shape[outer]))
    steps, blocks = -(-length // depth), count // across * -(-across // width)
    parts = 1 if steps <= _FEW_STEPS or 2 * blocks > wanted else -(-wanted // blocks)
    return _Tiling(main, depth, side, width, min(-(-steps // parts), _MAX_STEPS), inner, heights)


class _StreamWriter(Writer):
    """If `is_partial`, each output whose value is a reduction takes the next part of its state."""

    def __init__(self, group: FusedGroup, tiling: _Tiling, is_partial: bool) -> None:
        super().__init__(group)
        self._tiling, self._is_partial = tiling, is_partial
        self._tiled = {} if tiling.side is None else {tiling.side: tiling.width, **tiling.heights}
        varying = ((k, value) for k, (place, value) in enumerate(group.outputs) if tiling.main in place.axes)
        #: The outputs that are stored at each element.
        self._kept = [position for position, value in varying if not isinstance(value, Reduction)]
        merges = any(each.states for each in group.reductions)
        self._loops = is_partial or merges or group.shape[tiling.main] > _SHORT_AXIS

    def schedule(self) -> Schedule:
        sizes = ((f"i{k}", size) for k, size in self._tiled.items())
        return Schedule((*sizes, *[("k", self._tiling.depth)] * self._loops))

    def _may_unroll(self, value: Reduction) -> bool:
        """Not beside a stored term, which would be computed a second time and might round another way."""
        return _is_simple(value) and not self._kept

    def _held_dtype(self, value: Reduction) -> DType:
        """The sum of a block's small integers fits in 32 bits."""
        small = value.fold == "add" and not value.dtype.is_float and not value.source.is_float
        return dtypes.int32 if small and value.source.bits <= 8 else running_dtype_of(value)

    def text(self) -> str:
        main, side, inner = self._tiling.main, self._tiling.side, self._tiling.inner
        axes = [k for k in range(len(self._group.shape)) if k not in inner]
        indices = {k: Index(f"i{k}", 0, k in self._tiled) for k in axes}
        loops = {f"i{k}": f"{'kl.tiles' if k in self._tiled else 'range'}({self._extent(k)})" for k in axes}
        if self._loops:
            loops |= self._loop(indices | {main: Index("part", 0, False)})
        else:
            for position in range(len(self._group.outputs)):
                self._store(position, indices | dict.fromkeys(inner, Index(":", 0)), 0)
        last = f"i{side}" if side is not None and side > main else "part"  # so that neighbouring blocks read together
        return self._function(dict(sorted(loops.items(), key=lambda each: each[0] == last)))

    def _loop(self, outer: dict[int, Index]) -> dict[str, str]:
        """Emit the loop over tiles and the stores after it. Returns the grid's axis of splits, if there is one."""
        group, main, depth = self._group, self._tiling.main, self._tiling.depth
        inner, length, size = outer | {main: Index("k", 1)}, self._extent(main), f"(integers[0] * {depth})"
        states = {each: self._new_state(each, main, outer, 0) for each in group.reductions}
        self._blocks.append(body := list[str]())
        for each, state in states.items():
            self._accumulate(each, main, inner, state)
        for position in self._kept:
            self._store(position, inner, 1)
        bounds = f"part * {size}, part * {size} + min({size}, {length} - part * {size})" if self._is_partial else length
        self._blocks[0] += (f"for k in kl.tiles({bounds}):", *(f"    {line}" for line in body))

        others = [position for position in range(len(group.outputs)) if position not in self._kept]
        if not self._is_partial:
            self._states = states
            for position in others:
                self._store(position, outer, 0)
            return {}
        parts = {each: iter(state) for each, state in states.items()}
        for position in others:
            place, value = group.outputs[position]
            assert isinstance(value, Reduction)
            self._blocks[0].append(f"out[{position}][{self._subscript(place, outer)}] = {next(parts[value])}")
        self.integers.append(self._tiling.span)
        return {"part": f"range(({length} - 1) // {size} + 1)"}


def launches_of(group: FusedGroup) -> list[LaunchStep]:
    """The launches of a group that has no `stream_obstacle`."""
    tiling, reduced = _tiling(group), group.reductions[0].axes
    parts = -(-group.shape[tiling.main] // (tiling.depth * tiling.span))
    if parts == 1 and tiling.inner == reduced:
        return [_StreamWriter(group, tiling, False).launch()]
    shape = tuple(parts if k == tiling.main else n for k, n in enumerate(group.shape))
    states = {each: _state_places(group, each, shape) for each in group.reductions}
    kept = [each for each in group.outputs if tiling.main in each[0].axes]
    first = attrs.evolve(group, outputs=(*kept, *((place, r) for r, places in states.items() for place in places)))

    def merging(reduction: Reduction) -> Value:
        head, *rest = map(Load, states[reduction])
        return attrs.evolve(reduction, value=head, source=head.place.dtype, states=(head, *rest) if rest else ())

    results = [each for each in group.outputs if each not in kept]
    merged = {each: merging(each) for each in states}
    values = substituted([v for _, v in results], lambda load: Load(load.place._replace(shape=shape)), known=merged)
    outputs = tuple(zip((place._replace(shape=shape) for place, _ in results), values))
    second = simplified(attrs.evolve(group, outputs=outputs))
    return [_StreamWriter(first, tiling, True).launch(), *launches_of(second)]


def _state_places(group: FusedGroup, reduction: Reduction, shape: tuple[int, ...]) -> list[Place]:
    """A new temporary for each part of a reduction's state. The axes that are left to reduce lie together."""
    inner = len(shape) - 1 in reduction.axes
    order = sorted(range(len(shape)), key=lambda k: (k in reduction.axes) == inner)
    strides = dict(zip(order, row_major(tuple(shape[k] for k in order))))
    types = reducers.state_dtypes(reduction.fold, running_dtype_of(reduction), reduction.dtype)
    layouts = [Layout.of(shape, dtype, tuple(strides[k] for k in range(len(shape)))) for dtype in types]
    return [Place.of(Slot(group.device, "allocated", Layout.of((x.size,), x.dtype)), x) for x in layouts]
