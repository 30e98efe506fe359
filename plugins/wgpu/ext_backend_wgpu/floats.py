"""Keeps float arithmetic's meaning under shader compilers, which may assume that there is no NaN or infinity.

It adds `opaque(value)`, which hides a value's origin from the shader compiler, and `to_halves(low, high)`, which
is two `to_half` in one word. `from_half` gains an attr, the half of the word that it reads, and afterwards min
and max need not pass NaN on.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ext import dtypes
from ext.compiler import Kernel, Node, walk
from ext.compiler.build import apply, cast, emit, unsigned, where
from ext.compiler.rewrite import Rewriter
from ext.dtypes import float32, uint32
from ext_backend_wgpu.dialect import Dialect


def guard_floats(kernel: Kernel, dialect: Dialect) -> Kernel:
    """Rewrite the instructions of a lowered kernel that a driver would fold or approximate."""
    return _Guard(kernel, dialect).kernel(kernel)


class _Guard(Rewriter):
    def __init__(self, kernel: Kernel, dialect: Dialect) -> None:
        super().__init__()
        self._refines = not dialect.exact_rounding
        choices = (
            node for node in walk(kernel.body) if node.op == "if" or (node.op == "select" and node.dtype.is_float)
        )
        conditions = (node.args[0] for node in choices)
        self._choosing = {node.args[0] if node.op == "not" else node for node in conditions}
        #: For each min or max, the driver's own result and a number that is NaN if any operand was.
        self._extremes: dict[Node, tuple[Node, Node]] = {}

    def rule(self, old: Node, args: Sequence[Node]) -> Node | None:
        if old.op == "or":
            low, high = _half_at(args[0], 0), _half_at(args[1], 16)
            return emit("to_halves", low, high, dtype=uint32) if low and high else None
        if old.op == "from_half":
            word = _operand(args[0], "and", 0xFFFF) or args[0]
            upper = _operand(word, "shr", 16)
            return emit("from_half", upper or word, dtype=float32, attr="y" if upper else "x")
        return self._on_floats(old, args) if args and args[0].dtype.is_float else None

    def _on_floats(self, old: Node, args: Sequence[Node]) -> Node | None:
        op, a, b = old.op, args[0], args[-1]
        if op in ("eq", "ne") and a is b:
            return _is_nan(a) if op == "ne" else ~_is_nan(a)
        if op == "ne":
            # naga translates != to the ordered comparison, which is false of NaN.
            return ~a.eq(b)
        if op in ("lt", "le") and old in self._choosing:
            # NVIDIA makes `c if x < c else x` a maximum, which drops NaN. Hiding a constant costs nothing.
            return apply(op, opaque(a), b) if a.op == "const" else apply(op, a, opaque(b))
        if op in ("min", "max"):
            return self._extreme(op, a, b)
        # Drivers drop a narrowing conversion that a widening one follows.
        if op == "cast" and old.dtype is float32:
            return opaque(cast(a, float32))
        if op == "to_half":
            return opaque(emit(op, a, dtype=uint32))
        if op in ("mul", "fma") and any(map(_is_zero, args)):
            # x * 0 would become 0, and fma(a, b, 0) a product that a later sum absorbs unrounded.
            return apply(op, *(opaque(arg) if _is_zero(arg) else arg for arg in args))
        if op in ("add", "sub", "div"):
            # x - x, -x + x and x / x would become 0, 0 and 1, also for an infinity.
            cancels = without_sign(a) is without_sign(b) and not (op == "add" and a is b)
            b = opaque(b) if cancels else b
            if op != "div" or _is_power_of_two(b):
                return apply(op, a, b)
            # x / 3 would become a product with the rounded 1/3.
            return _quotient(a, b) if self._refines and a.dtype is float32 else a / opaque(b)
        return _root(a) if op == "sqrt" and self._refines and a.dtype is float32 else None

    def _extreme(self, op: str, *operands: Node) -> Node:
        """A sum of magnitudes is NaN only if a term is, so a chain of these needs one test, at its end."""
        values, witnesses = [], []
        for operand in operands:
            value, witness = self._extremes.get(operand, (operand, None))
            values.append(value)
            if operand.op != "const" or math.isnan(operand.attr):
                witnesses.append(witness or abs(operand))
        found = apply(op, *values)
        if not witnesses:
            return found
        total = sum(witnesses[1:], witnesses[0])
        result = where(_is_nan(total), total, found)
        self._extremes[result] = found, total
        return result


def opaque(value: Node) -> Node:
    """The same value, of which the shader compiler knows nothing."""
    return emit("opaque", value, dtype=value.dtype)


def without_sign(node: Node) -> Node:
    """The value before any negations."""
    while node.op == "neg":
        node = node.args[0]
    return node


def _is_zero(node: Node) -> bool:
    return node.op == "const" and node.attr == 0


def _is_power_of_two(node: Node) -> bool:
    return node.op == "const" and abs(math.frexp(node.attr)[0]) == 0.5


def _is_nan(x: Node) -> Node:
    infinity = 0x7FF << 52 if x.dtype is dtypes.float64 else 0xFF << 23
    return unsigned(x) << 1 > infinity << 1


def _quotient(a: Node, b: Node) -> Node:
    quotient = opaque(a / b)  # or the residual, a - (a / b) * b, would become 0
    return _corrected(quotient, apply("fma", -quotient, b, a), 1 / b)


def _root(x: Node) -> Node:
    root = opaque(apply("sqrt", x))
    return _corrected(root, apply("fma", -root, root, x), 0.5 / root)


def _corrected(estimate: Node, residual: Node, slope: Node) -> Node:
    """One step of Newton's method, after which a result that is a float comes out exact."""
    better = apply("fma", residual, slope, estimate)
    # The step would make NaN of an infinity, and lose the sign of a zero.
    finite = unsigned(better) << 1 < 0xFF << 24
    return where(finite & (abs(residual) > 0), better, estimate)


def _operand(word: Node, op: str, constant: int) -> Node | None:
    """x, if a uint32 is `op(x, constant)`."""
    matches = word.op == op and word.dtype is uint32 and word.args[1].op == "const" and word.args[1].attr == constant
    return word.args[0] if matches else None


def _half_at(word: Node, shift: int) -> Node | None:
    """The float whose `to_half` this word holds at `shift`, in the form in which core packs a vector."""
    masked = _operand(word, "shl", shift) if shift else word
    hidden = masked and _operand(masked, "and", 0xFFFF)
    return hidden.args[0].args[0] if hidden and hidden.op == "opaque" and hidden.args[0].op == "to_half" else None
