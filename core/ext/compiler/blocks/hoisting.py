"""Hoists loop-invariant integer divisions. Vendors' compilers do not, since a division may trap."""

from __future__ import annotations

from ext.compiler import opcodes
from ext.compiler.ir import Block, Node, walk


def hoist_divisions(block: Block) -> Block:
    """The block, edited in place."""
    result: Block = []
    for node in block:
        for inner in node.blocks:
            hoist_divisions(inner)
        if node.op == "loop":
            result += (moved := _invariant(node.blocks[0]))
            _remove(node.blocks[0], set(moved))
        result.append(node)
    block[:] = result
    return block


def _invariant(body: Block) -> Block:
    """A loop's invariant divisions, with their operands."""
    nodes, changing = list(walk(body)), set[Node]()
    for node in nodes:
        if node.op not in opcodes.LANEWISE or not changing.isdisjoint(node.args):
            changing.add(node)
    wanted = {node for node in nodes if node.op in ("floordiv", "mod") and node not in changing}
    for node in reversed(nodes):
        wanted.update(node.args if node in wanted else ())
    return [node for node in nodes if node in wanted]


def _remove(block: Block, nodes: set[Node]) -> None:
    block[:] = [node for node in block if node not in nodes]
    for node in block if nodes else ():
        for inner in node.blocks:
            _remove(inner, nodes)
