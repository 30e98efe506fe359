"""Estimates the registers and the shared memory that some tile sizes need, without lowering anything."""

from __future__ import annotations

import math
from collections import defaultdict

from ext.compiler.blocks import ir
from ext.compiler.blocks.analysis import viewed
from ext.compiler.blocks.gpu.loops import is_double_buffered, is_hot, pipelined
from ext.compiler.blocks.ir import shape_of
from ext.compiler.blocks.products import Thin, by_outer_products, is_held, updated_by, uses_fragments
from ext.compiler.blocks.tiling import Tiling
from ext.compiler.ir import Node
from ext.compiler.properties import MatrixInstruction, Properties


def _words(node: Node, tiling: Tiling) -> int:
    return math.prod(tiling.box(shape_of(node)).reach) * max(node.dtype.bits // 32, 1)


def largest_tile(tiling: Tiling) -> int:
    """The 32-bit words of the largest tile that is reduced, sorted, written or held in a variable."""
    nodes = tiling.analysis.nodes
    taken = [node.args[node.op == "set"] for node in nodes if node.op in (*ir.FOLDS, *ir.WRITES, "sort", "set")]
    return max((_words(node, tiling) for node in taken), default=1)


def registers(tiling: Tiling, properties: Properties) -> int:
    """The peak number of 32-bit words that a block's tiles take."""
    analysis = tiling.analysis
    variables = [node for node in analysis.nodes if node.op == "var" and shape_of(node)]
    ends = {node: max(analysis.position[user] for user in (node, *analysis.users[node])) for node in variables}

    def carried(site: Node) -> int:
        return sum(
            _words(each, tiling)
            for each in variables
            if analysis.position[each] < analysis.position[site] <= ends[each]
        )

    loops: dict[Node | None, list[Node]] = defaultdict(list)
    for node in analysis.nodes:
        loops[analysis.loop_of(node)] += [node] * (node.op == "dot")
    found = [largest_tile(tiling)]
    for dots in filter(None, loops.values()):
        in_place = (dot for dot in dots if isinstance(dot.attr, MatrixInstruction) or by_outer_products(dot, tiling))
        results = set(dots).difference(dot for dot in in_place if updated_by(dot, analysis))
        bases = (viewed(arg) for dot in dots if not isinstance(dot.attr, Thin) for arg in dot.args[:2])
        computed = [base for base in bases if base.op != "load"]
        operands = max((_words(each, tiling) for each in computed), default=0) // 2
        operands += sum(_words(dot.args[0], tiling) // 2 for dot in dots if is_held(dot, tiling, properties))
        found.append(carried(dots[0]) + sum(_words(dot, tiling) for dot in results) + operands)
    share = 2 if any(loops.values()) else 1  # next to matmuls, a reduction's operand is read one part at a time
    found += (carried(node) + _words(node.args[0], tiling) // share for node in analysis.nodes if node.op in ir.FOLDS)
    return max(found)


def shared_bytes(tiling: Tiling, properties: Properties, stages: int) -> int:
    """The peak shared memory of the matmuls' operands."""
    analysis = tiling.analysis
    sizes: dict[Node | None, dict[Node, int]] = defaultdict(dict)
    for dot in (node for node in analysis.nodes if node.op == "dot" and not isinstance(node.attr, Thin)):
        for side, operand in enumerate(dot.args[:2]):
            base = viewed(operand)
            chained = side == 0 and any(node.op == "dot" for node in analysis.cone([base], lambda node: True))
            held = side == 0 and is_held(dot, tiling, properties)
            if not (held or (chained and uses_fragments(dot, properties))):
                copies = stages if is_double_buffered(dot, base, analysis, properties) else 1
                size = (dot if isinstance(dot.attr, str) else operand).dtype.itemsize
                sizes[analysis.loop_of(base)][base] = tiling.box(shape_of(base)).count * size * copies
        if isinstance(dot.attr, MatrixInstruction) and not uses_fragments(dot, properties):
            owner = None if updated_by(dot, analysis) else analysis.loop_of(dot)
            sizes[owner][analysis.program.grid] = 4 * min(tiling.box(shape_of(dot)).count, 4096)
    for loop in filter(is_hot, analysis.nodes):
        for load in pipelined(loop, tiling, properties):
            sizes[loop][load] = tiling.box(shape_of(load)).count * load.dtype.itemsize * stages

    def within(loop: Node | None) -> int:
        outer = (None, loop, *analysis.around(loop)) if loop else (None,)
        return sum(sum(sizes.get(each, {}).values()) for each in outer)

    return max(map(within, (None, *sizes)))
