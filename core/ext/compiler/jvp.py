"""Forward-mode differentiation of IR: each float gets a tangent, through variables, branches and loops."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import TypeAlias

from ext.compiler.build import apply, assign, cast, const, emit, where
from ext.compiler.ir import Block, Node, Term
from ext.compiler.rewrite import Rewriter
from ext.dtypes import widened
from ext.errors import NoGradient, show_lines


def _share(wins: Node, tie: Node, like: Node) -> Node:
    return where(tie, 0.5, cast(wins, like.dtype))


def _rsqrt(x: Node) -> Node:
    return apply("rsqrt", x)


def _over_squared_length(x: Node, other: Node) -> Node:
    """x / (x^2 + other^2), with no overflow; 0 at the origin."""
    length = apply("hypot", x, other)
    return where(length.eq(0), 0, x / length / length)


# Opcode -> one function for each operand, from (result, *operands) to the partial derivative.
Partials: TypeAlias = tuple[Callable[..., Term] | None, ...]
PARTIALS: dict[str, Partials] = {
    "add": (lambda y, a, b: 1, lambda y, a, b: 1),
    "sub": (lambda y, a, b: 1, lambda y, a, b: -1),
    "neg": (lambda y, a: -1,),
    "mul": (lambda y, a, b: b, lambda y, a, b: a),
    "fma": (lambda y, a, b, c: b, lambda y, a, b, c: a, lambda y, a, b, c: 1),
    "mod": (lambda y, a, b: 1, lambda y, a, b: -(a // b)),
    "fmod": (lambda y, a, b: 1, lambda y, a, b: -apply("round", (a - y) / b)),
    "pow": (
        lambda y, a, b: where(b.eq(0), 0, b * apply("pow", a, b - 1)),
        lambda y, a, b: where(a.eq(0) & (b >= 0), 0, y * apply("log", a)),
    ),
    "abs": (lambda y, a: where(abs(a) > 0, apply("copysign", 1, a), 0),),
    "copysign": (lambda y, a, b: where(a.eq(0), 0, apply("copysign", 1, a) * apply("copysign", 1, b)), None),
    "min": (lambda y, a, b: _share(~(a > b), a.eq(b), y), lambda y, a, b: _share(~(b > a), a.eq(b), y)),
    "max": (lambda y, a, b: _share(~(a < b), a.eq(b), y), lambda y, a, b: _share(~(b < a), a.eq(b), y)),
    "sqrt": (lambda y, a: 0.5 / y,),
    "rsqrt": (lambda y, a: -0.5 * y * y * y,),
    "exp": (lambda y, a: y,),
    "exp2": (lambda y, a: y * math.log(2),),
    "expm1": (lambda y, a: apply("exp", a),),
    "log": (lambda y, a: 1 / a,),
    "log2": (lambda y, a: (1 / math.log(2)) / a,),
    "log10": (lambda y, a: (1 / math.log(10)) / a,),
    "log1p": (lambda y, a: 1 / (1 + a),),
    "erf": (lambda y, a: apply("exp", -(a * a)) * (2 / math.sqrt(math.pi)),),
    "sin": (lambda y, a: apply("cos", a),),
    "cos": (lambda y, a: -apply("sin", a),),
    "tan": (lambda y, a: 1 + y * y,),
    "asin": (lambda y, a: _rsqrt((1 - a) * (1 + a)),),
    "acos": (lambda y, a: -_rsqrt((1 - a) * (1 + a)),),
    "atan": (lambda y, a: 1 / (1 + a * a),),
    "sinh": (lambda y, a: apply("cosh", a),),
    "cosh": (lambda y, a: apply("sinh", a),),
    "tanh": (lambda y, a: (1 - y) * (1 + y),),
    "asinh": (lambda y, a: 1 / apply("hypot", a, 1),),
    "acosh": (lambda y, a: _rsqrt(a - 1) * _rsqrt(a + 1),),
    "atanh": (lambda y, a: 1 / ((1 - a) * (1 + a)),),
    "atan2": (
        lambda y, a, b: _over_squared_length(b, a),
        lambda y, a, b: -_over_squared_length(a, b),
    ),
    "hypot": (lambda y, a, b: where(y.eq(0), 0, a / y), lambda y, a, b: where(y.eq(0), 0, b / y)),
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), (None,)),
    "floordiv": (None, None),
}
_LINEAR = frozenset({"splat", "pack", "extract", "get", "select", "load"})


def tangents(block: Block, seeds: Mapping[Node, Node], results: Sequence[Node]) -> list[Node]:
    """Emit `block` again with tangents, given those of some values from outside it. Returns the results' tangents."""
    deriver = _Deriver(seeds)
    deriver.block(block)
    return [deriver.tangent_or_zero(deriver.value(result)) for result in results]


def _finite(x: Node) -> Node:
    return abs(x) < math.inf


class _Deriver(Rewriter):
    """Emits tangents. They are never narrower than float32, so rounding a value does not round its derivative."""

    def __init__(self, seeds: Mapping[Node, Node]) -> None:
        super().__init__()
        self._tangents = dict(seeds)  # by new node; a missing one is zero
        self._rates: dict[Node, Node] = {}

    def tangent_or_zero(self, node: Node) -> Node:
        return self._tangents.get(node) or const(0, widened(node.dtype), node.width)

    def rule(self, old: Node, args: Sequence[Node]) -> Node | None:
        if old.blocks:
            return None
        node = self.copy(old, args)
        if tangent := self._derive(node):
            self._tangents[node] = tangent
            if rate := self._rate(node):
                self._rates[node] = rate
        return node

    def _rate(self, node: Node) -> Node | None:
        """The logarithmic derivative, tangent / value, of sums and products of exponentials.

        The tangent of 1 + exp(10 * x) overflows before its value does. This ratio never overflows, and it is all that a
        logarithm or a quotient needs.
        """
        if node.op in ("exp", "exp2"):
            return self._tangents[node.args[0]] * (1 if node.op == "exp" else math.log(2))
        moving = [(k, arg) for k, arg in enumerate(node.args) if arg in self._tangents]
        if node.op not in ("add", "sub", "mul", "neg") or any(arg not in self._rates for _, arg in moving):
            return None
        if node.op in ("mul", "neg"):
            return reduce(Node.__add__, (self._rates[arg] for _, arg in moving))
        parts = ((-arg if node.op == "sub" and k else arg, self._rates[arg]) for k, arg in moving)
        return reduce(Node.__add__, (_scaled(rate, _fraction(part, node)) for part, rate in parts))

    def _derive(self, node: Node) -> Node | None:
        op, args, dtype = node.op, node.args, widened(node.dtype)
        if op == "var" and dtype.is_float:
            return emit("var", dtype=dtype, width=node.width)
        if op == "local" and dtype.is_float:
            return Node("local", dtype, attr=node.attr)
        known = [self._tangents.get(arg) for arg in args]
        if not any(known):
            return None
        if op == "bitcast":
            lines = show_lines(node.trace)
            raise NoGradient(f"a bit cast of a float has no derivative; add an @ext.backward rule{lines}")
        if op == "set":
            assign(self._tangents[args[0]], self.tangent_or_zero(args[1]))
        elif op == "store":
            emit(op, self._tangents[args[0]], self.tangent_or_zero(args[1]), *args[2:], attr=node.attr)
        if not dtype.is_float:
            return None
        if op == "view":
            return Node(op, dtype, args=(self._tangents[args[0]], *args[1:]), attr=node.attr)
        if op == "cast":
            return cast(self._tangents[args[0]], dtype)
        if op in _LINEAR or (op, node.attr) == ("reduce", "add"):
            operands = (self.tangent_or_zero(arg) if arg.dtype.is_float else arg for arg in args)
            return emit(op, *operands, dtype=dtype, width=node.width, attr=node.attr)
        if op == "reduce":
            chosen = cast(args[0].eq(node), dtype)
            total = emit(op, chosen * self._tangents[args[0]], dtype=dtype, attr="add")
            return total / emit(op, chosen, dtype=dtype, attr="add")
        if op == "div":
            return self._quotient(node, *args)
        if op in ("log", "log1p") and (rate := self._rates.get(args[0])):
            return rate if op == "log" else _scaled(rate, _fraction(args[0], 1 + args[0]))
        terms = [_scaled(t, partial(node, *args)) for t, partial in zip(known, PARTIALS[op]) if t and partial]
        return reduce(Node.__add__, terms) if terms else None

    def _quotient(self, y: Node, a: Node, b: Node) -> Node:
        terms = []
        if da := self._tangents.get(a):
            terms.append(_scaled(self._rates[a], y) if a in self._rates else _scaled(da, 1 / b))
        if db := self._tangents.get(b):
            # db / b comes first: for a large b, y / b alone would underflow.
            terms.append(-_scaled(self._rates.get(b) or where(db.eq(0) & b.eq(0), 0, db / b), y))
        return reduce(Node.__add__, terms)


def _fraction(part: Node, whole: Node) -> Node:
    return where(part.eq(whole) & ~_finite(part), 1, part / whole)


def _scaled(tangent: Node, factor: Term) -> Node:
    if not isinstance(factor, Node):
        return tangent if factor == 1 else -tangent
    if tangent.op == "const" and tangent.attr:
        return tangent * factor
    # Zero times infinity is zero here: a constant branch stays constant, and so does 1 / (1 + exp(1000)).
    return where(factor.eq(0) & ~_finite(tangent), 0, tangent) * where(tangent.eq(0) & ~_finite(factor), 0, factor)
