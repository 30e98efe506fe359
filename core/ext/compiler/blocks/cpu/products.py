"""The matmul's microkernel: a few rows of a few vectors stay in registers for the whole of k."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ext.compiler.blocks.cpu.arrays import LocalArray, moved
from ext.compiler.blocks.cpu.packing import PackedOperand
from ext.compiler.blocks.cpu.values import Reader, Values
from ext.compiler.blocks.ir import shape_of
from ext.compiler.blocks.lowering import quotient
from ext.compiler.build import apply, assign, counting, emit, get, if_
from ext.compiler.ir import Node
from ext.compiler.runs import multiply_add

_MOST_ROWS = 12
_SHORT_ADDEND = 6  # instructions; a longer one is not repeated for each register
_UNPACKED_BYTES = 1 << 14  # a wide operand up to this size stays in L1 as it is


def multiply(values: Values, dot: Node, target: LocalArray) -> None:
    """Write a matmul to an array."""
    lowering, addends = values.lowering, dot.args[2:]
    inlined = lowering.analysis.cone(addends, lambda node: bool(shape_of(node)) and not values.has_array(node))
    if len(inlined) > _SHORT_ADDEND:
        values.array(addends[0], target.axis)
    matmul = _Matmul(values, dot, target)
    if matmul.panels:
        matmul.by_rows(matmul.panels)
    else:
        matmul.by_columns()
    (a, b), along = dot.args[:2], shape_of(dot)[target.axis]
    lowering.note(
        f"{a.dtype}{list(shape_of(a))} @ {b.dtype}{list(shape_of(b))}: register blocks of {matmul.rows} by "
        f"{matmul.vectors} vectors of {matmul.width} along {along}, and no tensor cores: {dot.attr}"
    )


class _Matmul:
    """The wide operand gives the columns, and is read in vectors. The narrow one gives the rows, and is broadcast."""

    def __init__(self, values: Values, dot: Node, target: LocalArray) -> None:
        self._values, self._dot, self._target, self._axis = values, dot, target, target.axis
        self._down, self._across = shape_of(dot)[1 - target.axis], shape_of(dot)[target.axis]
        self._summed, loops = shape_of(dot.args[0])[1], values.loops
        self._height, self._breadth = values.lowering.tiling.step(self._down), loops.padded(self._across)
        self.width = min(max(loops.lanes * 32 // dot.dtype.bits, 1), self._breadth)
        count, usual = self._breadth // self.width, loops.registers // 8
        large = self._breadth * loops.padded(self._summed) * dot.dtype.itemsize > _UNPACKED_BYTES
        wide, self._narrow = (PackedOperand.of(values, dot, side) for side in (target.axis, 1 - target.axis))
        packs = large and self._narrow and self._height > _MOST_ROWS
        self.panels = wide.panels(min(usual, count) * self.width) if wide and packs else None
        self.vectors = min(usual, count) if self.panels else max(n for n in range(1, usual + 2) if count % n == 0)
        self.rows = min((loops.registers - self.vectors - 1) // self.vectors, _MOST_ROWS, loops.padded(self._down))

    def by_columns(self) -> None:
        """Each strip of columns meets all the rows."""
        values, args = self._values, self._dot.args
        narrow = values.array(args[1 - self._axis], None)
        # A copy in an array pays only if several blocks of rows read it.
        wide = values.array(args[self._axis], self._axis) if self._height > self.rows else None
        with values.loops.along(self._across, self.vectors * self.width) as column:
            for row, count in self._row_blocks():
                self._block(narrow, wide, row, column, count, self.vectors)

    def by_rows(self, panels: Callable[[Node], LocalArray]) -> None:
        """Each band of rows meets all the panels. Single vectors take the last few columns."""
        values, step, breadth = self._values, self.vectors * self.width, self._breadth
        operand = self._narrow if self._narrow and self._narrow.along_k else None
        extent = values.lowering.spans[self._across].extent
        # Where a band has enough blocks, each of them prefetches one cache line of every row of the next band.
        line = operand.per_line if operand else 0
        paced = breadth // step * line >= values.loops.padded(self._summed)
        bands = operand.bands(self.rows, prefetches=not paced) if operand else None
        stop = apply("min", extent - self.vectors // 2 * self.width, breadth - breadth % step)
        for row, count in self._row_blocks():
            narrow = bands(row) if bands else values.array(self._dot.args[1 - self._axis], None)
            with counting(stop, step) as column:
                if operand and paced:
                    for i in range(self.rows):
                        operand.prefetch(row + self.rows + i, quotient(column, step) * line)
                self._block(narrow, panels(column), row, column, count, self.vectors)
            if self.vectors > 1:
                with counting(extent, self.width, start=(last := stop + -stop % step)) as column:
                    self._block(narrow, panels(last), row, column, count, 1)

    def _row_blocks(self) -> Iterator[tuple[Node, int]]:
        """The first row and the height of the full blocks, inside their loop, and then of a shorter last one."""
        lowering, padded = self._values.lowering, self._values.loops.padded(self._down)
        extent, even = lowering.spans[self._down].extent, padded - padded % self.rows
        with counting(apply("min", extent, even), self.rows) as row:
            yield row, self.rows
        if even < self._height:
            with if_(extent > even):
                yield lowering.number(even), padded - even

    def _block(
        self, narrow: LocalArray, wide: LocalArray | None, row: Node, column: Node, rows: int, vectors: int
    ) -> None:
        values, dot, axis, width = self._values, self._dot, self._axis, self.width
        corner = [row, column] if axis else [column, row]
        places = [[moved(moved(corner, 1 - axis, i), axis, j * width) for j in range(vectors)] for i in range(rows)]
        totals = [[emit("var", dtype=dot.dtype, width=width) for _ in line] for line in places]
        with counting(values.lowering.spans[self._summed].extent) as k:
            starts = ([k, at[1]] if axis else [at[0], k] for at in places[0])
            loaded = [
                wide.load(at, width) if wide else Reader(values, width)(dot.args[axis], at, axis) for at in starts
            ]
            for line, own in zip(places, totals):
                scalar = narrow.load([line[0][0], k] if axis else [k, line[0][1]])
                for vector, total in zip(loaded, own):
                    assign(total, multiply_add(scalar, vector, get(total)))
        reader = Reader(values, width)
        for line, own in zip(places, totals):
            for at, total in zip(line, own):
                self._target.store(
                    at, reader(dot.args[2], at, axis) + get(total) if dot.args[2:] else get(total), width
                )
