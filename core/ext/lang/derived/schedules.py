"""Tile sizes for a backward matmul on a CPU, whose gradient may have fewer of the usual tiles than there are cores."""

from __future__ import annotations

import math

from ext.compiler import Properties, walk
from ext.compiler.blocks.host import Host
from ext.compiler.blocks.ir import Program, Schedule, shape_of
from ext.compiler.derivatives.pieces import bounds_of
from ext.compiler.ir import Block

_SIDES = ((384, 256), (192, 256), (192, 128), (96, 128), (96, 64))


def balanced(body: Block, host: Host, properties: Properties) -> Schedule:
    """The schedule with which the busiest core ends first; the default one for any other kernel or device."""
    ends = {dim: tuple(map(host, pair)) for dim, pair in bounds_of(body[-1]).items()}
    shapes = {shape_of(node) for node in walk(body) if node.op == "dot"}
    if properties.kind != "cpu" or len(shapes) != 1 or any(None in pair for pair in ends.values()):
        return Schedule()
    dims = shapes.pop()
    named = [dim for dim in Program("", body, body[-1].dtype).dims() if dim.name in (dims[0].name, dims[1].name)]
    if dims[0].name == dims[1].name or not ends.keys() >= set(dims) or any(dim.size for dim in named):
        return Schedule()
    lengths = [max(ends[dim][1] - ends[dim][0], 1) for dim in dims]
    others = math.prod(len(range(*pair, dim.size or 1)) for dim, pair in ends.items() if dim not in dims)

    def cycles(sides: tuple[int, int]) -> float:
        blocks = others * math.prod(-(-n // side) for n, side in zip(lengths, sides))
        rows, columns = map(min, lengths, sides)
        return -(-blocks // properties.compute_units) * (rows * columns * 2 / properties.vector_bytes + rows + columns)

    return Schedule(tuple(sorted(zip((dim.name for dim in dims), min(_SIDES, key=cycles)))))
