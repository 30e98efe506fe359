"""A matmul of two views as a block program, lowered inside a thread kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ext import dtypes
from ext.compiler import opcodes
from ext.compiler.arguments import View
from ext.compiler.blocks import ir, pipeline
from ext.compiler.blocks.gpu.lowering import GpuLowering
from ext.compiler.blocks.gpu.registers import Pools
from ext.compiler.blocks.host import Facts, Host
from ext.compiler.blocks.ir import Access, Dim, Program, Schedule
from ext.compiler.blocks.schedule import Scheduler
from ext.compiler.blocks.tiling import Tiling
from ext.compiler.build import const, emit, into
from ext.compiler.ir import Node, cursor
from ext.compiler.properties import Properties
from ext.dtypes import DType
from ext.errors import ResourceLimit


class EmbeddedOperand(NamedTuple):
    """A matmul operand: `rows` rows of a view. `at` makes a subscript from a row and a position along k."""

    view: View
    rows: int
    at: Callable[[Node, Node], Sequence[Node]]
    #: The dtype that the view yields, and the dtype that it is rounded to.
    element: DType
    rounded: DType


def _operand(factor: EmbeddedOperand, rows: Dim, depth: Dim, index: DType) -> Node:
    """A [rows, depth] tile."""
    shape, start = (rows, depth), emit("start", dtype=index, attr=depth)
    along = ir.lanewise(Node.__add__, ir.emit("iota", dtype=index, shape=(depth,)), start)
    places = (
        ir.arrange(ir.emit("iota", dtype=index, shape=(rows,)), (0, None), shape),
        ir.arrange(along, (None, 0), shape),
    )
    parameters = [Node("parameter", index) for _ in places]
    with into([]) as block:
        subscript = factor.at(*parameters)
    value = ir.on_tiles(block, dict(zip(parameters, places)))
    load = ir.emit("load", *map(value, subscript), dtype=factor.element, shape=shape, attr=Access(factor.view))
    return ir.emit("cast", load, dtype=factor.rounded, shape=shape)


def _program(factors: Sequence[EmbeddedOperand], bounds: Sequence[Node], total: DType, layout: object) -> Program:
    index, depth = bounds[0].dtype, Dim("k", None, site="k")
    shape = tuple(Dim(str(each.rows), each.rows, const(each.rows, index), each.rows) for each in factors)
    with into([]) as body, into(emit("grid", attr=(), blocks=([],)).blocks[0]):
        sums = ir.emit("var", dtype=total, shape=shape)
        with into(emit("for", *bounds, attr=depth, blocks=([],)).blocks[0]):
            tiles = (_operand(factor, rows, depth, index) for factor, rows in zip(factors, shape))
            a, b = (ir.emit("cast", each, dtype=total, shape=ir.shape_of(each)) for each in tiles)
            product = ir.emit("dot", a, ir.arrange(b, (1, 0), (depth, shape[1])), dtype=total, shape=shape)
            so_far = ir.emit("get", sums, dtype=total, shape=shape)
            ir.emit("set", sums, ir.lanewise(Node.__add__, so_far, product), shape=shape)
        ir.emit("yield", ir.emit("get", sums, dtype=total, shape=shape), shape=shape, attr=layout)
    return Program("Region.multiply", body, index)


def embed_product(
    factors: Sequence[EmbeddedOperand],
    bounds: Sequence[Node],
    total: DType,
    layout: Sequence[tuple[int, int]],
    schedule: Schedule,
    properties: Properties,
    pools: Pools,
) -> dict[tuple[int, int], Node] | None:
    """Emit a matmul for the whole group, and return each thread's accumulators by offset. None if it does not fit.

    `layout` gives, for each bit of a thread's index, the rows and columns by which it moves those accumulators.
    """
    analysis = pipeline.prepare(_program(factors, bounds, total, tuple(layout)), schedule, properties)
    outer = (arg for node in analysis.nodes for arg in node.args if arg not in analysis.position)
    scalars = {node: node for node in outer if node.op not in opcodes.LEAVES}
    try:
        for choice in Scheduler(analysis, schedule, properties):
            if any(dim.extent for dim in choice.steps):
                return None
            sizes, maps = {array: array.attr for array in pools.arrays.values()}, dict(pools.maps)
            tiling = Tiling(analysis, choice.steps)
            lowering = GpuLowering(tiling, properties, Facts(Host({})), choice.threads, choice.stages, pools)
            lowering.scalars |= scalars
            body = lowering.run()
            if sum(array.attr * dtype.itemsize for dtype, array in pools.arrays.items()) <= properties.max_shared_bytes:
                fence = [Node("fence_async")] * ("wgmma" in properties.intrinsics and dtypes.uint32 in pools.arrays)
                if choice.resident > 1 and "resident" in properties.intrinsics and choice.stages == 1:
                    cursor.block.append(Node("resident", attr=choice.resident))
                cursor.block += [*fence, Node("barrier"), *body]  # an earlier matmul may still be using the pools
                return lowering.yielded
            pools.maps = maps
            for array in pools.arrays.values():
                array.attr = sizes.get(array, 0)
    except ResourceLimit:
        pass
    return None
