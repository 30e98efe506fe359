"""Affine index expressions, which prove that two threads or blocks cannot access the same element."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import TypeAlias

from ext.compiler.blocks.ir import shape_of
from ext.compiler.ir import Node

#: The coefficient of each term. The key is None for the constant, ("iota", axis) for the position along a tile's axis,
#: (opcode, attr) for an id or a piece's start, and a node for anything else.
Affine: TypeAlias = dict[Hashable, int]
_NAMED = frozenset({"thread_id", "group_id", "local_index", "start"})


def affine(node: Node) -> Affine:
    """An integer as an affine expression."""
    op, args = node.op, node.args
    if op == "const":
        return {None: int(node.attr)} if node.attr else {}
    if op in _NAMED or op == "iota":
        return {(op, 0 if op == "iota" else node.attr): 1}
    if op == "arrange":
        moved: dict[Hashable, Hashable] = {
            ("iota", old): ("iota", new) for new, old in enumerate(node.attr) if old is not None
        }
        terms = affine(args[0])
        if not any(isinstance(term, Node) and shape_of(term) for term in terms):
            kept = (term for term in terms if term in moved or not _is_iota(term))
            return {moved.get(term, term): terms[term] for term in kept}
    elif op == "cast" and args[0].dtype.is_integer and min(node.dtype.bits, args[0].dtype.bits) >= 32:
        return affine(args[0])
    elif op in ("add", "sub", "neg") and node.dtype.bits >= 32:
        return difference({} if op == "neg" else affine(args[0]), affine(args[-1]), 1 if op != "add" else -1)
    elif op == "mul" and node.dtype.bits >= 32:
        for factor, other in (map(affine, args), map(affine, args[::-1])):
            if factor.keys() <= {None}:
                return difference({}, other, -factor.get(None, 0))
    return {node: 1}


def _is_iota(term: Hashable) -> bool:
    return isinstance(term, tuple) and term[0] == "iota"


def difference(a: Affine, b: Affine, times: int = 1) -> Affine:
    """`a - times * b`."""
    total = Counter(a)
    total.subtract({term: factor * times for term, factor in b.items()})
    return {term: factor for term, factor in total.items() if factor}


def distance(a: Node, b: Node) -> int | None:
    """`a - b`, if that is a constant."""
    apart = difference(affine(a), affine(b))
    return apart.get(None, 0) if apart.keys() <= {None} else None
