"""Thin matmuls (GEMV): a few rows of the long operand stream past the short one, and are decoded in registers."""

from __future__ import annotations

import math

from ext.compiler.blocks.cpu.arrays import LocalArray, lane_positions
from ext.compiler.blocks.cpu.values import Reader, Values
from ext.compiler.blocks.ir import shape_of
from ext.compiler.blocks.lowering import quotient
from ext.compiler.blocks.thin import Stream
from ext.compiler.build import assign, cast, counting, emit, get, if_, pick, reduce, splat, where
from ext.compiler.ir import Node
from ext.compiler.runs import Dots, Run, decoded_order

_DECODED_RUN = 64
_MOST_LINES = 4  # of either operand, in one block of registers


def _in_order(values: Values, dot: Node, stream: Stream, order: list[int]) -> LocalArray:
    """The short operand with zeros after its end, and each run shuffled once as the long one's come out of words."""
    loops, operand, width = values.loops, dot.args[1 - stream.side], len(order)
    array = loops.array(dot.dtype, (stream.few, stream.summed), 1)[0]
    with loops.over((stream.few, stream.summed), 1, width) as (line, k):
        given = Reader(values, width)(operand, [line, k] if stream.side else [k, line], stream.side)
        real = lane_positions(k, width) < values.lowering.spans[stream.summed].extent
        array.store([line, k], pick(where(real, splat(cast(given, dot.dtype), width), 0), order), width)
    return array


def multiply(values: Values, dot: Node, target: LocalArray) -> None:
    """Write a matmul whose attr is `Thin` to an array."""
    loops, lowering = values.loops, values.lowering
    stream, lanes = Stream(lowering.tiling, dot), max(loops.lanes * 32 // dot.dtype.bits, 1)
    few = lowering.tiling.step(stream.few)
    lines = -(-few // -(-few // _MOST_LINES))
    rows = min(
        _MOST_LINES // (1 + (loops.registers < 8 * lines)), loops.padded(stream.rows) & -loops.padded(stream.rows)
    )
    longest = stream.port.view._contiguous_run or (2 * lanes if stream.port.raw else _DECODED_RUN)
    width = math.gcd(longest, loops.padded(stream.summed))
    sample = lowering.tiling.sample(stream.load, stream.axis, width)
    order = list(range(width)) if stream.rounds else decoded_order(sample, width)
    short, extent = _in_order(values, dot, stream, order), lowering.spans[stream.summed].extent

    def index(row: Node, k: Node) -> list[Node]:
        return [Reader(values, 1)(arg, [row, k] if stream.axis else [k, row], None) for arg in stream.load.args]

    with loops.along(stream.rows, rows) as row, loops.along(stream.few, lines) as line:
        accumulators = {(i, j): emit("var", dtype=dot.dtype, width=lanes) for i in range(rows) for j in range(lines)}

        def add(k: Node, real: Node | None) -> None:
            back = sorted(range(width), key=order.__getitem__)
            others = [Run(pick(short.load([line + j, k], width), back)) for j in range(lines)]
            for i in range(rows):
                run = stream.run(index(row + i, k), width)
                run = run.within(real) if real else run
                if stream.pattern.axes[1 - stream.axis] is not None:
                    # The processor's own prefetcher does not follow several short rows into the next.
                    stream.port.view._prefetch(index(row + i + rows, k))
                dots = Dots(run, width, lanes, dot.dtype, uses=lines)
                for j, other in enumerate(others):
                    assign(accumulators[i, j], dots.add(other, run, get(accumulators[i, j])))

        clean = lowering.ends_with_tensor(stream.load, stream.axis)
        with counting(count := quotient(extent + (width - 1) * clean, width)) as iteration:
            add(iteration * width, None)
        if not clean:
            with if_(count * width < extent):
                add(count * width, lane_positions(count * width, width) < extent)
        for (i, j), total in accumulators.items():
            at = [line + j, row + i] if stream.side else [row + i, line + j]
            addends = (Reader(values, 1)(each, at, None) for each in dot.args[2:])
            target.store(at, sum(addends, reduce("add", get(total))))
    a, b = dot.args[:2]
    lowering.note(
        f"{a.dtype}{list(shape_of(a))} @ {b.dtype}{list(shape_of(b))}: a thin matmul, as {rows} by {lines} dot "
        f"products at once, and no tensor cores: this device is a CPU"
    )
