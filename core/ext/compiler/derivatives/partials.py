"""The derivatives of lane-wise instructions, on scalars, vectors and tiles. Each is its own transpose."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ext import dtypes
from ext.compiler.blocks import ir
from ext.compiler.blocks.products import holds
from ext.compiler.build import cast, where
from ext.compiler.ir import Node
from ext.compiler.jvp import PARTIALS
from ext.dtypes import DType


def elementwise(function: Callable[..., Node], *operands: Node) -> Node:
    """Apply a function that emits scalar code to scalars, to vectors or to tiles."""
    return ir.lanewise(function, *operands) if any(map(ir.shape_of, operands)) else function(*operands)


def plus(a: Node | None, b: Node) -> Node:
    """A sum, where None is zero."""
    return b if a is None else elementwise(Node.__add__, a, b)


def _is_given(node: Node) -> bool:
    while node.op in ("arrange", "splat", "cast"):
        node = node.args[0]
    return node.op in ("const", "scalar")


def times(change: Node, slope: Node) -> Node:
    """A product in which zero times infinity is zero. The guard is on the slope, so a derivative at zero survives."""
    return change * where(change.eq(0) & ~(abs(slope) < math.inf), 0, slope)


def over(change: Node, divisor: Node) -> Node:
    """As `times`, for a quotient."""
    return change / where(change.eq(0) & ~(abs(divisor) > 0), 1, divisor)


def scaled(node: Node, args: Sequence[Node], position: int, change: Node) -> Node | None:
    """`change` times the derivative of a lane-wise instruction by one operand; None where that is always zero.

    Zero times infinity is zero, so a branch that is not taken gives no NaN.
    """
    op = node.op
    if op == "cast":
        return change
    if op == "select":
        arms = (lambda c, d: where(c, d, 0)) if position == 1 else (lambda c, d: where(c, 0, d))
        return elementwise(arms, args[0], change) if position else None
    if op == "div":
        if position:
            return elementwise(lambda d, y, b: -times(over(d, b), y), change, node, args[1])
        quotient = Node.__truediv__ if _is_given(args[1]) else over
        return elementwise(quotient, change, args[1])
    partial = PARTIALS[op][position]
    if partial is None:
        return None
    finite = op in ("min", "max", "abs") or (op in ("mul", "fma") and position < 2 and _is_given(args[1 - position]))

    def term(own: Node, *values: Node) -> Node:
        factor = partial(*values)
        if not isinstance(factor, Node):
            return own if factor == 1 else -own
        return own * factor if finite else times(own, factor)

    return elementwise(term, change, node, *args)


def widen(value: Node, like: Node) -> Node:
    """A derivative, cast to the dtype of a value's derivatives. That is never narrower than float32."""
    return elementwise(lambda each: cast(each, dtypes.widened(like.dtype)), value)


def _narrowest(operand: Node) -> DType:
    while operand.op == "arrange" or (operand.op == "cast" and holds(operand.dtype, operand.args[0].dtype)):
        operand = operand.args[0]
    return operand.dtype


def factor_dtype(dot: Node) -> DType:
    """The operand dtype of a matmul's derivatives: 16 bits, and so on tensor cores, if the matmul's operands are."""
    sources = {_narrowest(operand) for operand in dot.args[:2]}
    halves = (each for each in (dtypes.bfloat16, dtypes.float16) if all(holds(each, own) for own in sources))
    return next(halves, dot.dtype) if dot.dtype is dtypes.float32 else dot.dtype


def rounded(tile: Node, dtype: DType) -> Node:
    """A tile, rounded to a narrower dtype."""
    return elementwise(lambda each: cast(cast(each, dtype), each.dtype), tile)
