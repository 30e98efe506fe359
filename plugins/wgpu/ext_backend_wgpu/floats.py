"""Keeps float arithmetic's meaning under shader compilers, which may assume that there is no NaN or infinity.

It adds two instructions: `opaque(value)`, which hides a value's origin from the shader compiler, and
`to_halves(low, high)`, which is two `to_half` in one word.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ext.compiler import Kernel, Node
from ext.compiler.build import apply, cast, emit, unsigned, where
from ext.compiler.rewrite import rewrite
from ext.dtypes import float32, uint32
from ext_backend_wgpu.dialect import Dialect


def guard_floats(kernel: Kernel, dialect: Dialect) -> Kernel:
    """Rewrite the instructions of a lowered kernel that a driver would fold or approximate."""

    def rule(old: Node, args: Sequence[Node]) -> Node | None:
        op = old.op
        if op == "or":
            low, high = _half_at(args[0], 0), _half_at(args[1], 16)
            return emit("to_halves", low, high, dtype=uint32) if low and high else None
        if not args or not args[0].dtype.is_float:
            return None
        if op in ("eq", "ne") and args[0] is args[1]:
            return _is_nan(args[0]) if op == "ne" else ~_is_nan(args[0])
        if op == "ne":
            # naga translates != to the ordered comparison, which is false of NaN.
            return ~args[0].eq(args[1])
        if op == "cast" and old.dtype is float32:
            # Mesa drops a narrowing cast that a widening one follows.
            return emit("opaque", cast(args[0], float32), dtype=float32)
        if op == "div" and old.dtype is float32 and not dialect.exact_division:
            return _divide(*args)
        if op in ("mul", "fma") and any(map(_is_zero, args)):
            # x * 0 would become 0, and fma(a, b, 0) a product that a later sum absorbs unrounded.
            hidden = (emit("opaque", arg, dtype=arg.dtype) if _is_zero(arg) else arg for arg in args)
            return apply(op, *hidden)
        return None

    return rewrite(kernel, rule)


def _is_zero(node: Node) -> bool:
    return node.op == "const" and node.attr == 0


def _is_nan(x: Node) -> Node:
    infinity = 0x7F800000 if x.dtype is float32 else 0x7FF << 52
    return unsigned(x) << 1 > infinity << 1


def _divide(a: Node, b: Node) -> Node:
    """A GPU multiplies by an approximate reciprocal. One Newton step makes an exact quotient come out exact."""
    quotient = a / b
    if b.op == "const" and abs(math.frexp(b.attr)[0]) == 0.5:
        return quotient
    residual = apply("fma", -quotient, b, a)
    better = apply("fma", residual, 1 / b, quotient)
    # The step would lose the sign of a zero, and make NaN of an infinity.
    finite = unsigned(better) << 1 < 0xFF000000
    return where(finite & (abs(residual) > 0), better, quotient)


def _half_at(word: Node, shift: int) -> Node | None:
    """The float whose `to_half` this word holds at `shift`, in the form in which core packs a vector."""
    for op, operand in [("shl", shift)] * bool(shift) + [("and", 0xFFFF)]:
        if word.op != op or word.args[1].op != "const" or word.args[1].attr != operand:
            return None
        word = word.args[0]
    return word.args[0] if word.op == "to_half" else None
