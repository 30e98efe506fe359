"""Runs a matmul's epilogue one vector at a time.

Tiles are computed one instruction after another. Beside an accumulator, their temporaries would not fit in registers.
"""

from __future__ import annotations

from collections.abc import Collection

from ext.compiler import opcodes
from ext.compiler.blocks import ir
from ext.compiler.blocks.analysis import Analysis, is_view, viewed
from ext.compiler.ir import Block, Node, walk


def joint_stores(analysis: Analysis, epilogue: Collection[Node]) -> list[Node]:
    """The stores that end a kernel with one matmul, if they have an epilogue and their order is free."""
    body = analysis.program.grid.blocks[0]
    stores = [node for node in analysis.nodes if node.op in ir.WRITES]
    if sum(node.op == "dot" for node in analysis.nodes) != 1 or not stores or any(node not in body for node in stores):
        return []
    shape, buffers = ir.shape_of(stores[0]), [buffer for node in stores for buffer in analysis.port(node).written]
    alike = all(node.op == "store" and ir.shape_of(node) == shape for node in stores)
    between = body[body.index(stores[0]) : body.index(stores[-1])]
    free = len(set(buffers)) == len(buffers) and all(node.op in ir.PURE or node in stores for node in between)
    operands = {viewed(arg) for node in epilogue if not is_view(node) for arg in node.args if ir.shape_of(arg) == shape}
    computes = len(stores) > 1 or any(node.op == "load" or node.dtype.is_narrow_float for node in operands)
    return stores if shape and alike and free and computes else []


def sunk(body: Block) -> Block:
    """The body, edited in place. What only the stores in an `epilogue` need moves down to its first use."""
    for block in (body, *(inner for node in walk(body) for inner in node.blocks)):
        if marker := next((node for node in block if node.op == "epilogue"), None):
            at = block.index(marker)
            movable = _movable(body, block[:at], marker)
            staying = [node for node in block[:at] if node not in movable]
            block[: at + 1] = [*staying, *_in_order(marker, movable)]
    return body


def _movable(body: Block, before: Block, marker: Node) -> set[Node]:
    inside = set(walk(marker.blocks[0]))
    candidates = {node for node in before if node.op in opcodes.PURE or _is_steady_load(node)}
    pending = [arg for node in walk(body) if node not in inside and node not in candidates for arg in _operands(node)]
    while pending:
        if (node := pending.pop()) in candidates:
            candidates.remove(node)
            pending += _operands(node)
    return candidates


def _is_steady_load(node: Node) -> bool:
    return node.op == "load" and node.args[0].args[0].op == "buffer" and node.args[0].args[0].attr == "read"


def _in_order(marker: Node, waiting: set[Node]) -> Block:
    found: Block = []
    for statement in marker.blocks[0]:
        pending = [arg for node in walk([statement]) for arg in _operands(node)][::-1]
        while pending:
            top = pending[-1]
            if top in waiting and (lacking := [arg for arg in _operands(top) if arg in waiting]):
                pending += reversed(lacking)
            elif pending.pop() in waiting:
                waiting.remove(top)
                found.append(top)
        found.append(statement)
    return found


def _operands(node: Node) -> list[Node]:
    """With those of its view, which is in no block."""
    return [each for arg in node.args for each in (arg.args if arg.op == "view" else (arg,))]
