"""Projections from named coordinates to a buffer's indices: floor((sum of coefficient * axis + offset) / divisor)."""

from __future__ import annotations

import ast
import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import attrs

from ext.compiler import Node, build
from ext.lang.frontend.context import current
from ext.tiles.refusals import refuse

_SLOT = "_given"


class Coefficient(NamedTuple):
    """`factor`, times the run-time number at `slot` if there is one."""

    factor: int
    slot: int | None = None

    def node(self, given: Sequence[Node]) -> Node:
        """The number in a kernel."""
        return build.const(self.factor, current().index) if self.slot is None else given[self.slot] * self.factor


ONE = Coefficient(1)


@attrs.frozen
class Dimension:
    """One index of the buffer. A term with no axis is an offset."""

    terms: tuple[tuple[str | None, Coefficient], ...]
    divisor: Coefficient = ONE

    @property
    def axes(self) -> tuple[str, ...]:
        """The axes that move this index."""
        return tuple(axis for axis, _ in self.terms if axis)

    @property
    def sole_axis(self) -> str | None:
        """The axis, if this index is nothing but one axis over a constant."""
        plain = len(self.terms) == 1 and self.terms[0][1] == ONE and self.divisor.slot is None
        return self.terms[0][0] if plain else None

    def numerator(self, at: Mapping[str, Node], given: Sequence[Node]) -> Node:
        """The index before its division."""
        terms = (at[axis] * number.node(given) if axis else number.node(given) for axis, number in self.terms)
        return functools.reduce(Node.__add__, terms)


@attrs.frozen(cache_hash=True)
class Projection:
    """The axes of an operand in the order of its subscripts, and each index of its buffer in terms of them."""

    axes: tuple[str, ...]
    dimensions: tuple[Dimension, ...]
    slots: int = 0


def names(text: str) -> tuple[str, ...]:
    """Axis names, which commas or spaces separate."""
    return tuple(text.replace(",", " ").split())


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Projection:
    """Read "n, k // 32", or with the axes named first, "m, n -> n". Each `?` is a run-time number."""
    head, arrow, body = text.rpartition("->")
    counter = itertools.count()
    body = re.sub(r"\?", lambda _: f" {_SLOT}{next(counter)} ", body).strip().rstrip(",")
    try:
        tree = ast.parse(f"[{body}]", mode="eval").body
        if not isinstance(tree, ast.List):
            raise ValueError("expected indices with commas between them")
        dimensions = tuple(map(_dimension, tree.elts))
        used = tuple(dict.fromkeys(axis for dimension in dimensions for axis in dimension.axes))
        axes = names(head) if arrow else used
        if len(set(axes)) < len(axes) or not all(map(str.isidentifier, axes)) or not set(used) <= set(axes):
            raise ValueError("the names before -> must be distinct, and include every axis after it")
    except (SyntaxError, ValueError, RecursionError) as problem:
        raise refuse("projection_unreadable", text=text, problem=getattr(problem, "msg", str(problem))) from None
    return Projection(axes, dimensions, next(counter))


def _dimension(node: ast.expr) -> Dimension:
    if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.FloorDiv)):
        return Dimension(_terms(node))
    (axis, divisor), *more = _terms(node.right)
    if axis or more or divisor.factor < 1 or (divisor.slot is not None and divisor.factor != 1):
        raise ValueError("a divisor is a positive integer, or ?")
    return Dimension(_terms(node.left), divisor)


def _terms(node: ast.expr, sign: int = 1) -> tuple[tuple[str | None, Coefficient], ...]:
    match node:
        case ast.Constant(value=int(value)) if abs(value) < 1 << 31:
            return ((None, Coefficient(sign * value)),)
        case ast.Name(id=name) if name.startswith(_SLOT) and name[len(_SLOT) :].isdigit():
            return ((None, Coefficient(sign, int(name[len(_SLOT) :]))),)
        case ast.Name(id=name):
            return ((name, Coefficient(sign)),)
        case ast.UnaryOp(op=ast.USub()):
            return _terms(node.operand, -sign)
        case ast.BinOp(op=ast.Add() | ast.Sub()):
            return _terms(node.left, sign) + _terms(node.right, -sign if isinstance(node.op, ast.Sub) else sign)
        case ast.BinOp(op=ast.Mult()):
            products = []
            for (a, x), (b, y) in itertools.product(_terms(node.left, sign), _terms(node.right)):
                if (a and b) or None not in (x.slot, y.slot) or abs(x.factor * y.factor) >> 31:
                    raise ValueError("a product has at most one axis and one ?, and fits in 32 bits")
                products.append((a or b, Coefficient(x.factor * y.factor, y.slot if x.slot is None else x.slot)))
            return tuple(products)
    raise ValueError("an index is a sum of multiples of axes and 32-bit integers, with at most one // around it all")


def within(first: Node, extent: Node, width: int = 1) -> Node:
    """Which of `width` coordinates from `first` on lie in [0, extent)."""
    multiple = current().multiple
    step = min(width, multiple(first), multiple(extent))
    lanes = build.pack([build.const(k, first.dtype) for k in range(0, width, step)])
    return build.unsigned(first + lanes) < build.unsigned(extent)
