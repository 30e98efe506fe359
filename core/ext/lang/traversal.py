"""Assigns the elements of an elementwise kernel to threads, so that accesses are vectorised or coalesced."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ext.backend.layout import Layout
from ext.compiler import Node, Properties, build
from ext.compiler.arguments import View
from ext.lang.frontend.context import current
from ext.lang.frontend.values import bare
from ext.lang.launching import Grid
from ext.lang.specialise import classify
from ext.lang.threads import arrays, groups

_SECTOR_BYTES = 32  # the smallest transfer between a GPU's caches
_TILE_THREADS = 256
_CPU_TILES = 8
_CPU_SHORT_ROW = 4
_FEWEST_SHIFTED = 4  # inputs; fewer do not repay another compiled variant
_WORTH_TILES = 1 << 14  # elements; fewer do not repay the longer compile time


class Traversal(NamedTuple):
    """A thread takes `repeats` vectors of `width` elements, spaced along `axis`.

    With `rows`, a group takes a tile of the last two axes, with that many rows for each repeat. `run` neighbouring
    threads then go down a column, so that a transposed input and the output are both accessed in whole sectors.

    With `transposed`, a CPU's group is one subgroup, and takes `repeats` square tiles down the last two axes. The
    tensors that `transposed` names are read along their own rows, and transposed in registers.

    The input tensors that `shifted` names differ only in their offsets, as a stencil's do. They share their address
    arithmetic, and no access has a mask.
    """

    width: int = 1
    repeats: int = 1
    axis: int = 0
    rows: int = 0
    run: int = 0
    transposed: tuple[int, ...] = ()
    shifted: tuple[int, ...] = ()

    @property
    def is_ragged(self) -> bool:
        """Whether a thread may go out of bounds."""
        return self.width > 1 or (self.repeats > 1 and not self.shifted) or self.rows > 0 or bool(self.transposed)

    def places(self, shape: Sequence[Node]) -> list[tuple[Node, ...]]:
        """In a kernel: the index of each of this thread's vectors."""
        axes = range(current().rank)
        if self.rows:
            index, own = [bare(groups.group_id(axis)) for axis in axes], bare(groups.local_index())
            columns, apart = _TILE_THREADS // self.rows, self.rows
            index[-2] = index[-2] * (self.rows * self.repeats) + own // (self.run * columns) * self.run + own % self.run
            index[-1] = index[-1] * columns + own // self.run % columns
        else:
            index, apart = [bare(groups.global_id(axis)) for axis in axes], bare(groups.global_size(self.axis))

        def later(at: Node, repeat: int) -> Node:
            """With no masks, a thread that is past the edge computes its first element again."""
            own = at + apart * repeat
            return build.where(own < shape[self.axis], own, at) if self.shifted else own

        moved = (
            [later(at, repeat) if repeat and axis == self.axis else at for axis, at in enumerate(index)]
            for repeat in range(self.repeats)
        )
        return [(*outer, last * self.width) for *outer, last in moved]


def in_tiles(way: Traversal, inputs: Sequence[Any], compute: Callable[[tuple[Node, ...], list[Any]], None]) -> None:
    """With `transposed` tensors: emit `compute(index, loaded inputs)` for each of this thread's elements."""
    side, lane, index = groups.subgroup_size(), bare(groups.local_index()), current().index
    *outer, top, left = (bare(groups.group_id(axis)) for axis in range(current().rank))
    views, own, left = [each for each in inputs if isinstance(each, View)], build.cast(lane, index), left * side
    top *= side * way.repeats
    with build.counting(build.apply("min", top + side * way.repeats, views[0].shape[-2]), side, top) as row:
        tiles = {}
        for view in (views[position] for position in way.transposed):
            values = _transposed([view.load((*outer, row + own, left + k), 1, 0) for k in range(side)], lane)
            tile = tiles[id(view)] = arrays.shared((side, side), values[0].dtype).trusted()
            for line, value in enumerate(values):
                tile.store((build.const(line, index), own), value, intended=False)
        with build.counting(build.apply("min", views[0].shape[-2] - row, side)) as k:
            at = (*outer, row + k, left + own)
            places = [(tiles[id(each)], (k, own), None) if id(each) in tiles else (each, at, 0) for each in inputs]
            compute(at, [x.load(place, 1, default) if isinstance(x, View) else x for x, place, default in places])


def unmasked(way: Traversal, arguments: Sequence[Any]) -> list[Any]:
    """With `shifted` tensors: the inputs and then the outputs, with no bounds checks."""
    views: list[Any] = [each for each in arguments if isinstance(each, View)]
    first = views[way.shifted[0]]
    own = {id(view): (view.shaped_by(first) if k in way.shifted else view).trusted() for k, view in enumerate(views)}
    return [own.get(id(each), each) for each in arguments]


def _transposed(values: list[Node], lane: Node) -> list[Node]:
    """Lane j's value k becomes lane k's value j. Each step swaps one bit of the two."""
    for bit in (1 << level for level in range(len(values).bit_length() - 1)):
        upper = (lane & bit).ne(0)
        for low in (k for k in range(len(values)) if not k & bit):
            a, b = (bare(groups.subgroup_shuffle(values[k], lane ^ bit)) for k in (low, low + bit))
            values[low], values[low + bit] = (
                build.where(upper, b, values[low]),
                build.where(upper, values[low + bit], a),
            )
    return values


def _transposed_axis(layouts: Sequence[Layout]) -> int | None:
    """The axis along which some tensor is contiguous, if that tensor is strided along the last axis."""
    for layout in layouts:
        if abs(layout.strides[-1]) > 1 and 1 in map(abs, layout.strides):
            return list(map(abs, layout.strides)).index(1)
    return None


def _moved(layout: Layout, axis: int) -> Layout:
    """The layout with this axis moved to second last."""
    shape, strides = (
        (*each[:axis], *each[axis + 1 : -1], each[axis], each[-1]) for each in (layout.shape, layout.strides)
    )
    return Layout.of(shape, layout.dtype, strides, layout.offset)


def _swapped(layout: Layout) -> Layout:
    shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (layout.shape, layout.strides))
    return Layout.of(shape, layout.dtype, strides, layout.offset)


def _shifted(layouts: Sequence[Layout]) -> tuple[int, ...]:
    """The positions of the most layouts that have one dtype and the same strides, if there are enough."""
    kinds = [(layout.dtype, layout.strides) for layout in layouts]
    common = max(kinds, key=kinds.count, default=None)
    positions = tuple(k for k, kind in enumerate(kinds) if kind == common)
    return positions if len(positions) >= _FEWEST_SHIFTED else ()


def chosen(
    layouts: list[Layout], outputs: int, loops: bool, properties: Properties
) -> tuple[list[Layout], Traversal, Grid]:
    """Choose the axis order, the traversal and the grid, for layouts of one shape. The outputs come last."""
    fast_axis = _transposed_axis(layouts)
    if fast_axis is not None:
        layouts = [_moved(layout, fast_axis) for layout in layouts]
    shape = layouts[0].shape
    side = properties.subgroup_size
    worth = len(shape) > 1 and min(shape[-2:]) >= side > 1 and math.prod(shape) >= _WORTH_TILES
    if properties.kind == "cpu" and worth and not loops and layouts[-1].strides[-1] == 1:
        strided = [abs(x.strides[-1]) > 1 == x.strides[-2] and not x.dtype.is_complex for x in layouts[:-outputs]]
        if any(strided):
            way = Traversal(repeats=_CPU_TILES, transposed=tuple(k for k, each in enumerate(strided) if each))
            counts = (*shape[:-2], -(-shape[-2] // (side * way.repeats)), -(-shape[-1] // side))
            return layouts, way, Grid(counts, (*[1] * (len(shape) - 1), side))
    short = len(shape) > 1 and shape[-1] <= _CPU_SHORT_ROW < shape[-2] // side and math.prod(shape) >= _WORTH_TILES
    if properties.kind == "cpu" and short and not loops:  # lanes go down the rows, and each takes a whole one
        return (
            list(map(_swapped, layouts)),
            Traversal(1, shape[-1], len(shape) - 2),
            Grid((*shape[:-2], 1, shape[-2]), None),
        )
    # A CPU vectorises across threads. Threads past a ragged end compute on zeros, on which a loop might never finish.
    if properties.kind == "cpu" or loops or not all(shape):
        return layouts, Traversal(), Grid(shape, None)
    itemsize = max(layout.dtype.itemsize for layout in layouts if layout.strides[-1] or layout is layouts[-1])
    widest = min(max(properties.vector_bytes // itemsize, 1), 8)
    along = [layout for layout in layouts if layout.strides[-1] == 1]
    largest = max((layout.dtype.itemsize for layout in along), default=0)
    aligned = all(classify(layout, 0)[0].aligned for layout in along if layout.dtype.itemsize == largest)
    width = widest if along and aligned and (shape[-1] >= 8 * widest or not shape[-1] % widest) else 1
    if fast_axis is not None and properties.max_group_size >= _TILE_THREADS:
        rows = min(1 << (shape[-2] - 1).bit_length(), 32 if width > 1 else 8)
        if (columns := _TILE_THREADS // rows * width) <= 2 * shape[-1]:
            repeats = min(2 if width > 1 else 8, 1 << (-(-shape[-2] // rows) - 1).bit_length())
            run = min(rows, min(_SECTOR_BYTES // itemsize, 16) if width > 1 else 4)
            counts = (*shape[:-2], -(-shape[-2] // (rows * repeats)), -(-shape[-1] // columns))
            way = Traversal(width, repeats, len(shape) - 2, rows, run)
            return layouts, way, Grid(counts, (*[1] * (len(shape) - 1), _TILE_THREADS))
    if width > 1 and all(layout.strides[-1] in (0, 1) for layout in layouts):
        return layouts, Traversal(width), Grid((*shape[:-1], -(-shape[-1] // width)), None)
    axis = max(range(len(shape)), key=shape.__getitem__)
    repeats = widest if shape[axis] >= 8 * widest else 1
    extents = tuple(-(-extent // repeats) if k == axis else extent for k, extent in enumerate(shape))
    way = Traversal(1, repeats, axis if repeats > 1 else 0, shifted=_shifted(layouts[:-outputs]))
    return layouts, way, Grid(extents, None)
