"""Turns `a @ b` into `(b.T @ a.T).T` if only b is decoded, since `wgmma` takes only its left operand in registers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ext.compiler.blocks import ir
from ext.compiler.blocks.analysis import Analysis, viewed
from ext.compiler.blocks.ir import Program, TileRewriter, shape_of
from ext.compiler.blocks.simplify import rewritten, simplify
from ext.compiler.ir import Node
from ext.compiler.properties import MatrixInstruction


def flip_products(program: Program, sizes: Mapping[str, int]) -> Program:
    """Swap the operands of such matmuls, and transpose their accumulators with them."""
    analysis = Analysis(program)

    def pays(dot: Node) -> bool:
        (a, b), columns = map(viewed, dot.args[:2]), shape_of(dot)[1]
        decoded = b.op == "cast" and b.args[0].op == "load" and not analysis.port(b.args[0]).raw
        decoded = decoded and b.args[0].dtype.bits >= 32 and shape_of(b)[0] is columns
        halves = isinstance(dot.attr, MatrixInstruction) and dot.attr.input.bits == 16
        tall = (columns.size or sizes.get(columns.name, 64)) >= 64
        return halves and tall and decoded and a.op == "load" and bool(analysis.port(a).raw)

    dots = [node for node in analysis.nodes if node.op == "dot"]
    if not dots or not all(map(pays, dots)):  # results that are combined should share a layout
        return program
    updates = (user for dot in dots for user in analysis.users[dot] if user.op == "set")
    return simplify(rewritten(program, _Flipper({update.args[0] for update in updates})))


def _transposed(node: Node) -> Node:
    return ir.arrange(node, (1, 0), shape_of(node)[::-1]) if shape_of(node) else node


class _Flipper(TileRewriter):
    def __init__(self, variables: set[Node]) -> None:
        super().__init__()
        self._variables = variables

    def rule(self, old: Node, args: Sequence[Node]) -> Node | None:
        if old.op == "dot":
            args = [_transposed(arg) for arg in (args[1], args[0], *args[2:])]
        elif old.op == "set" and old.args[0] in self._variables:
            args = [args[0], _transposed(args[1]), *args[2:]]
        elif old not in self._variables and not (old.op == "get" and old.args[0] in self._variables):
            return None
        node = ir.emit(old.op, *args, dtype=old.dtype, shape=shape_of(old)[::-1], attr=old.attr)
        return _transposed(node) if old.op in ("dot", "get") else node
