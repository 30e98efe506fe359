"""The register-blocked product: a few rows of a few vectors stay in registers for the whole of the summed axis."""

from __future__ import annotations

from ext.compiler.blocks.cpu.arrays import Array, moved
from ext.compiler.blocks.cpu.values import Reader, Values
from ext.compiler.blocks.ir import shape_of
from ext.compiler.blocks.lowering import counting
from ext.compiler.build import apply, assign, emit, get, if_
from ext.compiler.ir import Node

_MOST_ROWS = 12
_SHORT_ADDEND = 6  # instructions; a longer one is not repeated for each register


def multiply(values: Values, dot: Node, target: Array) -> None:
    """Write a product to an array. One operand is read in vectors, and the other an element at a time."""
    loops, lowering, shape, axis = values.loops, values.lowering, shape_of(dot), target.axis
    narrow = values.array(dot.args[1 - axis], None)
    addends, summed = dot.args[2:], shape_of(dot.args[0])[1]
    if (
        len(lowering.analysis.cone(addends, lambda node: bool(shape_of(node)) and not values.has_array(node)))
        > _SHORT_ADDEND
    ):
        values.array(addends[0], axis)
    width = min(max(loops.lanes * 32 // dot.dtype.bits, 1), loops.padded(shape[axis]))
    vectors = max(n for n in range(1, loops.registers // 8 + 2) if loops.padded(shape[axis]) // width % n == 0)
    height = loops.padded(shape[1 - axis])
    rows = min((loops.registers - vectors - 1) // vectors, _MOST_ROWS, height)
    # A copy in an array pays only if several blocks of rows read it.
    wide = values.array(dot.args[axis], axis) if lowering.tiling.step(shape[1 - axis]) > rows else None

    def block(first_row: Node, count: int, first_column: Node) -> None:
        corner = [first_row, first_column][:: 1 if axis else -1]
        places = [[moved(moved(corner, 1 - axis, i), axis, j * width) for j in range(vectors)] for i in range(count)]
        sums = [[emit("var", dtype=dot.dtype, width=width) for _ in row] for row in places]
        with counting(lowering.spans[summed].extent) as k:
            starts = ([k, at[1]] if axis else [at[0], k] for at in places[0])
            line = [wide.load(at, width) if wide else Reader(values, width)(dot.args[axis], at, axis) for at in starts]
            for row, totals in zip(places, sums):
                factor = narrow.load([row[0][0], k] if axis else [k, row[0][1]])
                for vector, total in zip(line, totals):
                    old = get(total)
                    assign(total, apply("fma", factor, vector, old) if dot.dtype.is_float else factor * vector + old)
        reader = Reader(values, width)
        for row, totals in zip(places, sums):
            for at, total in zip(row, totals):
                target.store(at, reader(addends[0], at, axis) + get(total) if addends else get(total), width)

    extent, even = lowering.spans[shape[1 - axis]].extent, height - height % rows
    with loops.along(shape[axis], vectors * width) as column:
        with counting(apply("min", extent, even), rows) as row:
            block(row, rows, column)
        if even < lowering.tiling.step(shape[1 - axis]):
            with if_(extent > even):
                block(lowering.number(even), height - even, column)
    a, b = dot.args[:2]
    lowering.note(
        f"{a.dtype}{list(shape_of(a))} @ {b.dtype}{list(shape_of(b))}: register blocks of {rows} by {vectors} "
        f"vectors of {width} along {shape[axis]}, and no tensor cores: {dot.attr}"
    )
