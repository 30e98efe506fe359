"""The tile product on a device's matrix units: each subgroup multiplies its blocks of two stages."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

from ext import dtypes
from ext.compiler import MatrixInstruction, Node, build
from ext.dtypes import DType
from ext.lang.frontend import values
from ext.lang.frontend.context import current
from ext.lang.threads import arrays, groups
from ext.tiles.box import Box, counting, digit, index
from ext.tiles.runs import TRUE
from ext.tiles.sources import Stage, Staged, Window
from ext.tiles.tile import Holding, Tile


class MatrixSums:
    """A subgroup's accumulator over the axes `m` and `n`, summed along `k`. All other axes have one element here."""

    def __init__(self, top: Box, axes: tuple[str, str, str], level: int, instruction: MatrixInstruction) -> None:
        self.dtype = instruction.input
        self._top, self._level, self._instruction = top, level, instruction
        self._m, self._n, self._k = axes
        self._shape = tuple(top.plan.size(axis, level + 1) or 0 for axis in axes[:2])
        self._staged_bytes = 0
        self._total = build.emit("matrix", dtype=dtypes.float32, attr=self._shape)

    @classmethod
    def if_possible(
        cls, top: Box, a: Window | Staged, b: Window | Staged, over: Sequence[str], dtype: DType, staged: int
    ) -> MatrixSums | None:
        """The sums, if the levels after the staged one, number `staged`, give whole instructions to whole subgroups."""
        plan, properties = top.plan, current().properties
        level = staged + 1
        if level == len(plan.levels) or plan.levels[level].kind != "subgroups" or top.parallel(over):
            return None
        if plan.thread_count(level) != properties.subgroup_size or Staged in (type(a), type(b)):
            return None
        left, right = ([axis for axis in each.axes if plan.size(axis, level) != 1] for each in (a, b))
        k = [axis for axis in left if axis in over]
        m, n = ([axis for axis in each if axis not in over] for each in (left, right))
        if not (len(m) == len(n) == len(k) == 1) or m == n or a.axes[-1] not in left or b.axes[-1] not in right:
            return None
        sizes = [plan.size(m[0], level + 1), plan.size(n[0], level + 1), plan.size(k[0], level)]
        for each in sorted(properties.matrix, key=lambda each: (each.input is not dtype, -each.m * each.n * each.k)):
            takes = (
                each.accumulator is dtypes.float32 and dtype.is_float and each.input in (dtype, dtypes.widened(dtype))
            )
            if takes and all(size and size % unit == 0 for size, unit in zip(sizes, (each.m, each.n, each.k))):
                return cls(top, (m[0], n[0], k[0]), level, each)
        return None

    def _own(self, axis: str) -> Node:
        """Which block of an axis this subgroup has."""
        return sum((digit(cut) for cut in self._top.parallel([axis]) if cut.level == self._level), index(0))

    def _blocks(self, stage: Stage, axis: str, length: int) -> tuple[Node, Node]:
        """A stage's copies as a view of blocks that are `length` long on an axis, and this subgroup's block."""
        memory, sizes = stage._array.node.args[0], stage._array.node.args[2:]
        copies, (between, *rest) = sizes[0], sizes[len(sizes) // 2 :]
        strides = {name: stride.attr for name, stride in zip(stage.axes, rest)}
        extents = {axis: length, self._k: stage._sizes[stage.axes.index(self._k)]}
        order = (axis, self._k) if axis == self._m else (self._k, axis)
        # Copies and blocks lie at different distances, so the view has a block at every multiple of 16 bytes.
        unit, step = 16 // stage.dtype.itemsize, length * strides[axis]
        last = (copies.attr - 1) * between.attr + (stage._sizes[stage.axes.index(axis)] // length - 1) * step
        numbers = (0, last // unit + 1, *(extents[name] for name in order), unit, *(strides[name] for name in order))
        view = Node("view", memory.dtype, args=(memory, *map(index, numbers)), attr=False)
        return view, stage._copy * (between.attr // unit) + self._own(axis) * (step // unit)

    def add(self, step: Box, factors: Sequence[Window | Staged]) -> None:
        """Add the product of one step's stages."""
        a, b = (factor.stage for factor in factors if isinstance(factor, Staged))
        self._staged_bytes = sum(each._array.node.args[0].attr for each in (a, b)) * self.dtype.itemsize
        build.emit(
            "matrix_add",
            self._total,
            *self._blocks(a, self._m, self._shape[0]),
            *self._blocks(b, self._n, self._shape[1]),
        )

    def finish(self, result: Holding) -> Tile:
        """The sums as a tile. Where they lie is the hardware's secret, so they go through shared memory, in strips."""
        top, (rows, columns), m, n = self._top, self._shape, self._m, self._n
        inner = {axis: [cut for cut in top.parallel([axis]) if cut.level > self._level] for axis in (m, n)}
        corner = {axis: sum((digit(cut) * cut.size for cut in cuts), index(0)) for axis, cuts in inner.items()}
        reach = sum(((cut.count or 1) - 1) * cut.size for cut in inner[m])
        offsets = result.shares[result.axes.index(m)].offsets
        heights = range(self._instruction.m, rows + 1, self._instruction.m)
        height = next(h for h in heights if rows % h == 0 and all(offset % h + reach < h for offset in offsets))
        count = top.plan.thread_count() // current().properties.subgroup_size
        # Subgroups take turns if the stages have left too little room for them all.
        room = (current().properties.max_shared_bytes - self._staged_bytes) // (4 * height * (columns + 4))
        together = next(each for each in range(max(min(room, count), 1), 0, -1) if count % each == 0)
        board = arrays.shared((together, height, columns + 4), dtypes.float32).trusted()
        strip = Node(
            "view", dtypes.float32, args=(*board.node.args[:4], index(columns), *board.node.args[5:]), attr=False
        )
        subgroup, width = values.bare(groups.subgroup_id()), result.width if result.along == n else 1
        found = {(at[m], at[n]): build.emit("var", dtype=dtypes.float32, width=width) for at in result.positions()}
        for first in range(0, rows, height):
            with counting(index(count // together)) if together < count else nullcontext(index(0)) as turn:
                groups.barrier()
                with build.if_(own := (subgroup // together).eq(turn) if together < count else TRUE):
                    build.emit("matrix_store", self._total, strip, subgroup % together, attr=first)
                groups.barrier()
                with build.if_(own):
                    for (row, column), variable in found.items():
                        if first <= row < first + height:
                            place = [subgroup % together, corner[m] + (row - first), corner[n] + column]
                            build.assign(variable, board.load(place, width, None))
        return Tile._of(result, lambda position: build.get(found[position[m], position[n]]))
