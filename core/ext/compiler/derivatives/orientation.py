"""Rewrites `(a @ b).T` as `b.T @ a.T`, so that threads need not shuffle registers."""

from __future__ import annotations

from ext.compiler.blocks import ir
from ext.compiler.blocks.ir import shape_of
from ext.compiler.build import into
from ext.compiler.derivatives.dataflow import CodeStructure
from ext.compiler.derivatives.tiles import product, transposed
from ext.compiler.ir import Block, Node, cursor


def shown(node: Node) -> Node:
    """A value before it was transposed, broadcast or widened."""
    while node.op == "arrange" or (node.op == "cast" and node.args[0].dtype.is_narrow_float):
        node = node.args[0]
    return node


def _is_transposed(node: Node) -> bool:
    return node.op == "arrange" and node.attr == (1, 0) and len(shape_of(node.args[0])) == 2


def orient(body: Block, everywhere: bool) -> None:
    """Edit a program. With `everywhere`, it looks through elementwise work, and puts a chained matmul on the left."""
    structure = CodeStructure(body)
    for block in [inner for node in structure.nodes for inner in node.blocks]:
        _Orienter(block, structure, everywhere).run()


class _Orienter:
    def __init__(self, block: Block, structure: CodeStructure, everywhere: bool) -> None:
        self._block, self._structure, self._everywhere = block, structure, everywhere
        self._own = set(block)
        self._flipped: dict[Node, Node] = {}
        #: The matrices that come from a matmul of this block.
        self._chained: set[Node] = set()
        for node in block:
            if len(shape_of(node)) == 2 and (node.op == "dot" or not self._chained.isdisjoint(node.args)):
                self._chained.add(node)

    def run(self) -> None:
        """Edit the block."""
        with into([]) as result:
            for node in self._block:
                cursor.trace = node.trace
                if self._everywhere and node.op == "atomic" and self._is_backward(node.args[0]):
                    node.args = tuple(map(self._flip, node.args))
                    node.shape = shape_of(node)[::-1]  # type: ignore[attr-defined]
                else:
                    node.args = tuple(map(self._upright, node.args))
                result.append(node)
        self._block[:] = result

    def _upright(self, node: Node) -> Node:
        return self._flip(node.args[0]) if _is_transposed(node) and node in self._chained else node

    def _is_backward(self, value: Node) -> bool:
        """Whether a value is a matmul of which only the right operand comes from another matmul."""
        while value.op == "add":
            value = value.args[0]
        return value.op == "dot" and [arg in self._chained for arg in value.args] == [False, True]

    def _flip(self, node: Node) -> Node:
        if shape_of(node) and node not in self._flipped:
            self._flipped[node] = made = self._transposed(node)
            self._chained.update([made] * (node in self._chained))
        return self._flipped.get(node, node)

    def _transposed(self, node: Node) -> Node:
        shape = shape_of(node)[::-1]
        if _is_transposed(node):
            return node.args[0]
        if node.op == "arrange":
            return ir.emit("arrange", *node.args, dtype=node.dtype, shape=shape, attr=node.attr[::-1])
        own = node not in self._structure.position or node in self._own
        if own and (self._everywhere or len(self._structure.users[node]) == 1):
            if node.op == "dot":
                return product(*map(self._flip if self._everywhere else transposed, node.args[::-1]))
            if node.op in ir.PURE and shown(node).op != "load" and (self._everywhere or node.op == "add"):
                return ir.emit(node.op, *map(self._flip, node.args), dtype=node.dtype, shape=shape)
        return transposed(node)
