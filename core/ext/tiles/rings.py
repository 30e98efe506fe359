"""The tile product whose factors the hardware copies to shared memory by itself, several steps ahead."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ext.compiler import Node, build, opcodes
from ext.dtypes import DType
from ext.lang.frontend.context import current
from ext.lang.frontend.views import Array
from ext.lang.threads import arrays, groups
from ext.tiles.box import Box, counting, index
from ext.tiles.fragments import Fragments, element
from ext.tiles.sources import Source, Window
from ext.tiles.tile import Holding, Tile


def multiply(box: Box, factors: Sequence[Source], over: Sequence[str], result: Holding, dtype: DType) -> Tile | None:
    """The product, if the box's next level is a loop of three or more stages over plain, aligned matrices."""
    plan, k = box.plan, over[0]
    windows = [each for each in factors if isinstance(each, Window) and _is_aligned(each.array(dtype))]
    if "ring" not in current().properties.intrinsics or len(windows) < 2 or len(over) > 1 or len(box.cuts(k)) != 1:
        return None
    level = plan.levels[box.cuts(k)[0].level]
    if level is not plan.levels[box.depth] or level.stages < 3 or len(level.sizes) > 1:
        return None
    if plan.thread_count(box.depth - 1) != plan.thread_count() or any(k not in each.axes[-2:] for each in windows):
        return None
    m, n = (next((axis for axis in each.axes[-2:] if axis != k), k) for each in windows)
    own = n not in windows[0].axes and m not in windows[1].axes and Fragments.matching(box, result, m, n, dtype)
    sizes = [[plan.size(axis, box.depth + 1) or 0 for axis in each.axes[-2:]] for each in windows]
    if not own or own.shape[1] % 16 or any(rows % 16 or rows > 256 or columns % 64 for rows, columns in sizes):
        return None

    stages, limit = level.stages, box.extents[k]
    groups.barrier()  # an earlier product may still be reading
    rings = [_ring(each, dtype, stages, size, each.axes.index(k), limit) for each, size in zip(windows, sizes)]
    total, count = own.zeros(), box.turns(over)
    corners = [own.corner(box, axis) for axis in (m, n)]

    def fill(block: Node, turn: Node) -> None:
        origin = box.descend(over, turn).origin
        for ring, window in zip(rings, windows):
            build.emit("ring_fill", ring, block, *(origin[axis] for axis in window.axes))

    def advance(block: Node) -> None:
        build.assign(previous, block)
        build.assign(following, build.where(block.eq(stages - 1), 0, block + 1))

    for stage in range(stages - 1):
        fill(index(stage), index(stage))
    previous, following = build.var(index(stages - 1)), build.var(index(0))
    with counting(count) as turn:
        block = build.get(following)
        build.emit("ring_wait", block, *rings, attr=stages - 2)
        build.emit("ring_multiply", total, *rings, block, *corners, attr=tuple(each.axes[-1] != k for each in windows))
        groups.barrier()  # now every subgroup is done with the previous block
        fill(build.get(previous), turn + (stages - 1))
        advance(block)
    for _ in range(stages - 1):  # these lie beyond the end, but no copy may outlive the group
        block = build.get(following)
        build.emit("ring_wait", block, *rings, attr=0)
        advance(block)
    build.emit("fragments_wait", total)
    return own.tile(result, functools.partial(element, total))


def _is_aligned(array: Array | None) -> bool:
    if array is None or len(array.shape) < 2:
        return False
    offset, *strides, last = array.node.args[1], *array.node.args[2 + len(array.shape) :]
    return (last.op, last.attr) == ("const", 1) and all(current().multiple(each) >= 8 for each in (offset, *strides))


def _ring(window: Window, dtype: DType, blocks: int, size: Sequence[int], axis: int, limit: Node) -> Node:
    rows, columns = size
    memory = arrays.shared(blocks * rows * columns + opcodes.RING_SPARE_BYTES // dtype.itemsize, dtype).node.args[0]
    attr = (dtype.name, blocks, rows, columns, axis, window.view.spec.tensor_map)
    return build.emit("ring", memory, limit, *window.view.stored.node.args, dtype=current().index, attr=attr)
