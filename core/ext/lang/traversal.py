"""Which elements each thread of an elementwise kernel takes, so that a GPU's accesses are wide or coalesced."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ext.backend.layout import Layout
from ext.compiler import Node, Properties
from ext.lang.frontend.context import current
from ext.lang.frontend.values import bare
from ext.lang.launching import Grid
from ext.lang.specialise import classify
from ext.lang.threads import groups

_SECTOR_BYTES = 32  # the least that a GPU moves between its caches
_TILE_THREADS = 256


class Traversal(NamedTuple):
    """A thread takes `repeats` vectors of `width` elements, which lie apart along `axis`.

    With `rows`, a group takes a tile of the last two axes, of so many rows for each repeat. `run` neighbouring threads
    then go down a column, so that a transposed input and the output are both accessed in whole sectors.
    """

    width: int = 1
    repeats: int = 1
    axis: int = 0
    rows: int = 0
    run: int = 0

    @property
    def is_ragged(self) -> bool:
        """Whether a thread may reach beyond the tensors."""
        return self.width > 1 or self.repeats > 1 or self.rows > 0

    def places(self) -> list[tuple[Node, ...]]:
        """In a kernel: the index of each of this thread's vectors."""
        axes = range(current().rank)
        if self.rows:
            index, own = [bare(groups.group_id(axis)) for axis in axes], bare(groups.local_index())
            columns, apart = _TILE_THREADS // self.rows, self.rows
            index[-2] = index[-2] * (self.rows * self.repeats) + own // (self.run * columns) * self.run + own % self.run
            index[-1] = index[-1] * columns + own // self.run % columns
        else:
            index, apart = [bare(groups.global_id(axis)) for axis in axes], bare(groups.global_size(self.axis))
        moved = (
            [at + apart * repeat if repeat and axis == self.axis else at for axis, at in enumerate(index)]
            for repeat in range(self.repeats)
        )
        return [(*outer, last * self.width) for *outer, last in moved]


def _transposed_axis(layouts: Sequence[Layout]) -> int | None:
    """The axis along which some tensor is contiguous, if it jumps along the last."""
    for layout in layouts:
        if abs(layout.strides[-1]) > 1 and 1 in map(abs, layout.strides):
            return list(map(abs, layout.strides)).index(1)
    return None


def _moved(layout: Layout, axis: int) -> Layout:
    """With this axis second to last."""
    shape, strides = (
        (*each[:axis], *each[axis + 1 : -1], each[axis], each[-1]) for each in (layout.shape, layout.strides)
    )
    return Layout.of(shape, layout.dtype, strides, layout.offset)


def chosen(layouts: list[Layout], loops: bool, properties: Properties) -> tuple[list[Layout], Traversal, Grid]:
    """For layouts of one shape: the same with their axes in the order of the launch, its traversal and its grid."""
    turned = _transposed_axis(layouts)
    if turned is not None:
        layouts = [_moved(layout, turned) for layout in layouts]
    shape = layouts[0].shape
    # A CPU vectorises by itself. Threads beyond a ragged end compute on zeros, on which a loop might never finish.
    if properties.kind == "cpu" or loops or not all(shape):
        return layouts, Traversal(), Grid(shape, None)
    itemsize = max(layout.dtype.itemsize for layout in layouts if layout.strides[-1] or layout is layouts[-1])
    widest = min(max(properties.vector_bytes // itemsize, 1), 8)
    along = [layout for layout in layouts if layout.strides[-1] == 1]
    largest = max((layout.dtype.itemsize for layout in along), default=0)
    aligned = all(classify(layout, 0)[0].aligned for layout in along if layout.dtype.itemsize == largest)
    width = widest if along and aligned and (shape[-1] >= 8 * widest or not shape[-1] % widest) else 1
    if turned is not None and properties.max_group_size >= _TILE_THREADS:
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
    return layouts, Traversal(1, repeats, axis if repeats > 1 else 0), Grid(extents, None)
