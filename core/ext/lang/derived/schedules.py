"""Tile sizes for the matmuls of a backward pass. They reuse the built-in matmul's heuristics."""

from __future__ import annotations

import math

from ext.compiler import Properties, opcodes, walk
from ext.compiler.blocks.host import Host
from ext.compiler.blocks.ir import Program, Schedule, shape_of
from ext.compiler.blocks.tile_sizes import tiles_for_gradient
from ext.compiler.derivatives.partials import factor_dtype
from ext.compiler.derivatives.pieces import bounds_of
from ext.compiler.ir import Block


def for_matmul(body: Block, host: Host, properties: Properties) -> Schedule:
    """A matmul's schedule if each block computes one tile of a matmul, else the default schedule."""
    nodes = list(walk(body))
    dots = [node for node in nodes if node.op == "dot"]
    ends = {dim: tuple(map(host, pair)) for node in nodes for dim, pair in bounds_of(node).items()}
    if len(set(map(shape_of, dots))) != 1:
        return Schedule()
    dims, dtype, parallel = (*shape_of(dots[0]), shape_of(dots[0].args[0])[1]), factor_dtype(dots[0]), body[-1].attr
    warpgroups = "wgmma" in properties.intrinsics and dtype.bits == 16 and len(dots) == 1
    names = [dim.name for dim in dims]
    named = [dim for dim in Program("", body, dtype).dims() if dim.name in names]
    if not (warpgroups or properties.kind == "cpu") or len(named) != 3 or any(dim.size for dim in named):
        return Schedule()
    if len(set(names)) < 3 or not set(dims[:2]) <= set(parallel) or any(None in ends[dim] for dim in parallel):
        return Schedule()
    m, n = (max(ends[dim][1] - ends[dim][0], 1) for dim in dims[:2])
    count = math.prod(len(range(ends[dim][0], ends[dim][1], dim.size or 1)) for dim in parallel if dim not in dims)
    depth = 1024 if None in ends[dims[2]] else max(ends[dims[2]][1] - ends[dims[2]][0], 1)
    busy = any(node.op in opcodes.MATHS_UNARY and len(shape_of(node)) > 1 for node in nodes)
    tiles = tiles_for_gradient(properties, dtype, count, m, n, depth, busy)
    sizes = ((name, size) for name, size in zip(names, tiles) if size)
    return Schedule(tuple(sorted(sizes)), tiles.subgroups, tiles.stages)
