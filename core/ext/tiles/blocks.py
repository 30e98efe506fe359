"""`Region.multiply` on a GPU, as a front to the block compiler, which picks the pipeline and the instructions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ext import dtypes
from ext.compiler import Node, build
from ext.compiler.arguments import View
from ext.compiler.blocks.embedding import EmbeddedOperand, embed_product
from ext.compiler.blocks.gpu.registers import Pools
from ext.compiler.blocks.ir import Schedule
from ext.compiler.blocks.linear import log2
from ext.compiler.blocks.lowering import quotient
from ext.compiler.blocks.products import THIN, THIN_DECODED
from ext.compiler.blocks.schedule import subgroup_width
from ext.compiler.runs import TRUE, Run
from ext.dtypes import DType
from ext.lang.frontend.context import current
from ext.tiles.box import RegionBox, RegisterLayout, index
from ext.tiles.reading import finish
from ext.tiles.sources import Window
from ext.tiles.tile import Tile

_QUAD = 128  # the smallest scale block that can be applied to a tensor-core accumulator at no cost


class _Depth:
    """The reduction axes, flattened into one. If there are several, the innermost is padded to whole vectors."""

    def __init__(self, box: RegionBox, over: Sequence[str], inner: str) -> None:
        self._box, self.inner, self._outer = box, inner, [axis for axis in over if axis != inner]
        self._lengths = {axis: self._length(axis) for axis in over}
        step = next((cut.size for cut in box.cuts(inner)), 1)
        self.run = step & -step if self._outer else 1 << 16
        self._padded = quotient(self._lengths[inner] + (self.run - 1), self.run) * self.run
        self.bounds = box.origin[inner], box.origin[inner] + self._lengths[inner]
        if self._outer:
            self.bounds = index(0), math.prod((self._lengths[axis] for axis in self._outer), start=self._padded)

    def _length(self, axis: str) -> Node:
        left, size = self._box.extents[axis] - self._box.origin[axis], self._box.plan.size(axis, self._box.depth)
        return left if size is None else build.apply("max", build.apply("min", left, size), 0)

    def coordinates(self, k: Node) -> dict[str, Node]:
        if not self._outer:
            return {self.inner: k}
        rest = quotient(k, self._padded)
        at = {self.inner: k - rest * self._padded}
        for axis in self._outer[:0:-1]:
            rest, at[axis] = quotient(rest, self._lengths[axis]), rest % self._lengths[axis]
        return {axis: self._box.origin[axis] + offset for axis, offset in (at | {self._outer[0]: rest}).items()}


class _Matrix(View):
    """A window viewed as a matrix of rows and k, transposed if needed to keep its last axis contiguous."""

    def __init__(self, box: RegionBox, window: Window, rows: Sequence[str], depth: _Depth) -> None:
        self._box, self._window, self._rows, self._depth = box, window, rows, depth
        self.dtype, self.shape, self._along = window.dtype, (None, None), window.axes[-1]
        self.by_rows = self._along in rows
        longest = box.size(self._along, "a product") if self.by_rows else depth.run if self._along == depth.inner else 1
        self._run_length = min(window.view._run_length, longest)

    def _run(self, index: Sequence[Node], width: int) -> Run:
        (row, k), box = index[::-1] if self.by_rows else index, self._box
        at = self._depth.coordinates(k)
        mask = box.inside(at, self._along, width) if len(at) > 1 else TRUE
        for axis in reversed(self._rows):
            size = box.size(axis, "a product")
            at[axis], row = box.origin[axis] + (row & size - 1), row >> log2(size)
        return self._window.read({**box.origin, **at}, self._along, width, mask)

    def load(self, index: Sequence[Node], width: int, default: Any, dtype: DType | None = None) -> Any:
        return finish(self._run(index, width), width, default, dtype)

    def store(self, index: Sequence[Node], value: Any, intended: bool) -> None:
        raise NotImplementedError

    def atomic(self, kind: str, index: Sequence[Node], *operands: Any) -> Node:
        raise NotImplementedError


def _factor(
    box: RegionBox, window: Window, rows: Sequence[str], depth: _Depth, dtype: DType, others: int
) -> EmbeddedOperand:
    count, array = math.prod(box.size(axis, "a product") for axis in rows), window.array(window.dtype)
    if array and len(rows) == 1 and depth.run >> 16:
        array._is_tensor_map = window.view.spec.tensor_map

        def subscript(row: Node, k: Node) -> list[Node]:
            at = {**box.origin, rows[0]: row + box.origin[rows[0]], depth.inner: k}
            return [at[axis] for axis in window.axes]

        return EmbeddedOperand(array, count, subscript, window.dtype, dtype)
    view = _Matrix(box, window, rows, depth)
    if window.view.spec.encoded and view._run_length > 1 and not view.by_rows and others <= THIN_DECODED:
        with build.into([]):
            run = view._run([index(0), index(0)], min(_QUAD, depth.run))
        if run.short and (others <= THIN // 2 or all(each.width == 1 for each in (run.scale, *run.offsets) if each)):
            dtype = dtypes.promote(window.dtype, dtype)  # its scales can be applied to the accumulator
    return EmbeddedOperand(view, count, lambda row, k: (k, row) if view.by_rows else (row, k), window.dtype, dtype)


def multiply(
    box: RegionBox, factors: Sequence[Window], over: Sequence[str], result: RegisterLayout, dtype: DType, total: DType
) -> Tile | None:
    """The matmul, if the levels have stages or subgroups and the result is a matrix with power-of-two tiles."""
    plan, properties, levels = box.plan, current().properties, box.plan.levels[box.depth :]
    threads, sizes = plan.thread_count(), {axis: box.size(axis, "a product") for axis in result.axes}
    rows = [[axis for axis in each.axes if sizes.get(axis, 1) > 1] for each in factors]
    whole = threads == plan.thread_count(box.depth - 1) >= subgroup_width(properties)
    powers = [threads, *sizes.values(), *(cut.size for axis in sizes for cut in box.cuts(axis))]
    wanted = any(level.stages or level.kind == "subgroups" for level in levels)
    if not (wanted and whole) or set(rows[0]) & set(rows[1]) or any(n.bit_count() != 1 for n in powers):
        return None

    def offsets(position: dict[str, int]) -> tuple[int, int]:
        found = [0, 0]
        for side in (0, 1):
            for axis in rows[side]:
                found[side] = found[side] * sizes[axis] + position.get(axis, 0)
        return found[0], found[1]

    layout = [(0, 0)] * log2(threads)
    for axis in sizes:
        for cut in box.parallel([axis]):
            first, count = log2(cut.stride or 1), log2(cut.count or 1)
            layout[first : first + count] = (offsets({axis: cut.size << bit}) for bit in range(count))
    depth = _Depth(box, over, next((each.axes[-1] for each in factors if each.axes[-1] in over), over[-1]))
    counts = [math.prod(sizes[axis] for axis in each) for each in rows]
    rounded = dtype if dtype.is_float else total
    both = [_factor(box, factors[side], rows[side], depth, rounded, counts[1 - side]) for side in (0, 1)]
    staged = next((level for level in levels if level.stages), None)
    step = math.prod(size for axis, size in staged.sizes if axis in over) if staged else 0
    stages = min(max(staged.stages, 2), 8) if staged else None
    schedule = Schedule((("k", max(step, 8)),) if step else (), threads // subgroup_width(properties), stages)
    pools = current().kept.setdefault(Pools, Pools())
    sums = embed_product(both, depth.bounds, total, layout, schedule, properties, pools)
    if sums is None:
        return None
    along = result.along or ""
    return Tile._of(
        result, lambda at: build.pack([sums[offsets({**at, along: at.get(along, 0) + k})] for k in range(result.width)])
    )
