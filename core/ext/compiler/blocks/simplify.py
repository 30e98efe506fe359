"""Passes that make a program smaller, or cheaper to run."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import attrs

from ext import dtypes
from ext.compiler import opcodes
from ext.compiler.blocks import ir
from ext.compiler.blocks.ir import Program, TileRewriter, shape_of
from ext.compiler.build import apply, const, into, where
from ext.compiler.ir import Node, walk
from ext.compiler.passes.simplify import Folder, folded, without_dead_code
from ext.compiler.rewrite import Rewriter


def rewritten(program: Program, rewriter: Rewriter) -> Program:
    """A program after a pass and dead-code elimination."""
    with into([]) as body:
        rewriter.block(program.body)
    kept = [body[-1], *(node for node in body[-1].blocks[0] if node.op == "yield")]
    return attrs.evolve(program, body=without_dead_code(body, kept))


def simplify(program: Program) -> Program:
    """Fold constants, merge equal instructions, and move casts before transpositions and broadcasts."""
    return rewritten(program, _Simplifier())


class _Simplifier(TileRewriter, Folder):
    def rule(self, old: Node, args: Sequence[Node]) -> Node | None:
        if old.op == "arrange":
            return self._arranged(args[0], old.attr, shape_of(old))
        if old.op == "cast":
            return self._cast(args[0], old.dtype)
        if old.op in opcodes.LANEWISE:
            simpler = folded(old, args)
            return ir.filled(simpler, shape_of(old)) if simpler else self.merged(old, args)
        return self.merged(old, args, shape_of(old)) if old.op == "iota" else None

    def _made(self, op: str, value: Node, dtype: dtypes.DType, shape: ir.Shape, attr: object = None) -> Node:
        with into([]):
            model = ir.emit(op, value, dtype=dtype, shape=shape, attr=attr)
        return (op == "cast" and folded(model, [value])) or self.merged(model, [value], shape)

    def _arranged(self, value: Node, axes: Sequence[int | None], shape: ir.Shape) -> Node:
        if value.op == "arrange":
            value, axes = value.args[0], [None if axis is None else value.attr[axis] for axis in axes]
        axes = [None if dim is ir.ONE else axis for axis, dim in zip(axes, shape)]
        if shape == shape_of(value) and all(axis == k or shape[k] is ir.ONE for k, axis in enumerate(axes)):
            return value
        return self._made("arrange", value, value.dtype, shape, tuple(axes))

    def _cast(self, value: Node, dtype: dtypes.DType) -> Node:
        if value.op == "arrange":
            return self._arranged(self._cast(value.args[0], dtype), value.attr, shape_of(value))
        return value if value.dtype is dtype else self._made("cast", value, dtype, shape_of(value))


def use_fast_maths(program: Program) -> Program:
    """Use fast maths in a GPU kernel that reads floats under 32 bits.

    Its error of an ulp or two cannot show in those.
    """
    if not any(node.op == "load" and node.dtype.is_narrow_float for node in walk(program.body)):
        return program
    return rewritten(program, _FastMaths(_decisive(program)))


def _decisive(program: Program) -> set[Node]:
    """The values that must stay exact: those that feed a rounding to integers, or a comparison."""

    def decides(node: Node) -> bool:
        if not (node.args and node.args[0].dtype.is_float):
            return False
        if node.op in opcodes.COMPARISONS:
            return not any(arg.op == "const" and abs(arg.attr) in (0, math.inf) for arg in node.args)
        return node.op in (*opcodes.ROUNDINGS, "fmod", "bitcast") or (node.op == "cast" and node.dtype.is_integer)

    nodes, found, writers = list(walk(program.body)), set[Node](), defaultdict[Node, list[Node]](list)
    for node in nodes:
        if node.op == "set":
            writers[node.args[0]].append(node)
    pending = list(filter(decides, nodes))
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += (*node.args, *writers[node])
    return found


class _FastMaths(TileRewriter):
    def __init__(self, exact: set[Node]) -> None:
        super().__init__()
        self._exact = exact
        #: The values that depend on an exponential, and so are already inexact.
        self._inexact: set[Node] = set()

    def rule(self, old: Node, args: Sequence[Node]) -> Node | None:
        shape = shape_of(old)
        if old.dtype is not dtypes.float32 or not shape or old in self._exact:
            return None
        if old.op in ("exp", "exp2") or (old.op in ("add", "sub", "mul") and self._inexact.intersection(old.args)):
            self._inexact.add(old)
        if old.op == "div" and old.args[1] in self._inexact:
            return ir.lanewise(_quotient, *args)
        if old.op == "exp":
            return ir.lanewise(lambda x: apply("exp2", x * math.log2(math.e)), args[0])
        if old.op == "sqrt":
            return ir.lanewise(lambda x: where(x.eq(0) | x.eq(math.inf), x, x * apply("rsqrt", x)), args[0])
        if old.op != "div" or (shape_of(args[1]) and (args[1].op != "arrange" or ir.is_transposition(args[1]))):
            return None
        # One reciprocal serves a whole row. The scale keeps it from overflowing, and from being subnormal.
        divisor = args[1].args[0] if shape_of(args[1]) else args[1]
        scale = ir.lanewise(_scale_for, divisor)
        factors = scale, ir.lanewise(lambda by, x: 1 / (x * by), scale, divisor)
        if shape_of(args[1]):
            factors = ir.arrange(factors[0], args[1].attr, shape), ir.arrange(factors[1], args[1].attr, shape)
        return ir.lanewise(lambda x, first, second: x * first * second, args[0], *factors)


def _quotient(x: Node, divisor: Node) -> Node:
    """Divide through a square root. Unlike a reciprocal, that is in range for every divisor."""
    root = apply("rsqrt", abs(divisor))
    return x * root * apply("copysign", root, divisor)


def _scale_for(divisor: Node) -> Node:
    size = abs(divisor)
    return where(size > 2.0**126, 0.25, where(size < 2.0**-126, 2.0**24, const(1, dtypes.float32)))
