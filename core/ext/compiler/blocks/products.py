"""Chooses each product's instruction, and lets it accumulate in place."""

from __future__ import annotations

from collections.abc import Sequence

from ext import dtypes
from ext.compiler.blocks import ir
from ext.compiler.blocks.analysis import Analysis
from ext.compiler.blocks.ir import Program, TileRewriter, shape_of
from ext.compiler.blocks.simplify import rewritten, simplify
from ext.compiler.ir import Node
from ext.compiler.properties import MatrixInstruction, Properties
from ext.dtypes import DType


def holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of one dtype is a value of another."""
    if wide is narrow or narrow is dtypes.bool:
        return True
    if wide.is_float:
        return wide.bits > narrow.bits and (narrow.is_float or narrow.bits < 32)
    return wide.is_integer and narrow.is_integer and all(dtypes.fits(n, wide) for n in dtypes.int_range(narrow))


def source_of(node: Node) -> Node:
    """An operand before the casts that only widened it."""
    if node.op == "arrange":
        inner = source_of(node.args[0])
        return node if inner is node.args[0] else ir.arrange(inner, node.attr, shape_of(node))
    return source_of(node.args[0]) if node.op == "cast" and holds(node.dtype, node.args[0].dtype) else node


def choose_products(program: Program, properties: Properties) -> Program:
    """Give each `dot` its attr and its narrowest operands, and merge it with the addition that follows."""
    program = simplify(rewritten(program, _Chooser(Analysis(program), properties)))
    analysis = Analysis(program)
    for dot in analysis.nodes:
        user, *others = analysis.users[dot] or [dot]
        if dot.op == "dot" and user.op == "set" and not others and analysis.parent[user] is analysis.parent[dot]:
            (block,) = (block for block in analysis.parent[dot].blocks if dot in block)
            between = analysis.nodes[analysis.position[dot] : analysis.position[user]]
            if not any(node.op == "break" or user.args[0] in node.args for node in between):
                block.remove(user)
                block.insert(block.index(dot) + 1, user)
    return program


def updated_by(dot: Node, analysis: Analysis) -> Node | None:
    """The `set` that takes a product's result at once, if that is its only use."""
    following = analysis.nodes[analysis.position[dot] + 1 :][:1]
    taken = analysis.users[dot] == following and following[0].op == "set" and following[0].args[0].attr is None
    return following[0] if taken and analysis.parent[following[0]] is analysis.parent[dot] else None


class _Chooser(TileRewriter):
    def __init__(self, analysis: Analysis, properties: Properties) -> None:
        super().__init__()
        self._analysis, self._properties = analysis, properties

    def rule(self, old: Node, args: Sequence[Node]) -> Node | None:
        if old.op == "dot":
            a, b = args if self._properties.kind == "cpu" else map(source_of, args)
            choice = self._instruction(old, a, b)
            if isinstance(choice, MatrixInstruction):
                a, b = (ir.emit("cast", each, dtype=choice.input, shape=shape_of(each)) for each in (a, b))
            return ir.emit("dot", a, b, dtype=old.dtype, shape=shape_of(old), attr=choice)
        for side in (1, 0) if old.op == "add" else ():
            product, analysis = old.args[side], self._analysis
            alone = analysis.users[product] == [old] and old.args[1 - side] is not product
            if product.op == "dot" and alone and analysis.parent.get(product) is analysis.parent.get(old):
                addend = ir.filled(args[1 - side], shape_of(old))
                return ir.emit(
                    "dot", *args[side].args, addend, dtype=old.dtype, shape=shape_of(old), attr=args[side].attr
                )
        return None

    def _instruction(self, dot: Node, a: Node, b: Node) -> MatrixInstruction | str:
        properties = self._properties
        if properties.kind == "cpu":
            return "this device is a CPU"
        # What takes float32 is TF32 on some devices, and they do not say so.
        offered = [each for each in properties.matrix if each.input.bits < 32]
        offered = [each for each in offered if each.accumulator is dtypes.float32 or has_fragments(each, properties)]
        if not offered:
            return "this device has none"
        if ir.ONE in (*shape_of(a), *shape_of(b)):
            return "an operand has only one row or column"
        serving = [
            each
            for each in offered
            if each.accumulator is dot.dtype and holds(each.input, a.dtype) and holds(each.input, b.dtype)
        ]
        if serving:
            return min(serving, key=lambda each: -(a.dtype, b.dtype).count(each.input))
        taken = " or ".join(dict.fromkeys(str(each.input) for each in offered))
        return f"its operands are {a.dtype} and {b.dtype}; load both from {taken}, or cast them with .astype"


def has_fragments(instruction: MatrixInstruction, properties: Properties) -> bool:
    """Whether an instruction takes its operands in registers, in layouts that are known."""
    return "mma" in properties.intrinsics and instruction.c_layout is not None
