"""Alignment analysis: an offset's constant part, and the power of two that is known to divide it."""

from __future__ import annotations

from ext.compiler.ir import Node, apply

_ANY = 1 << 16  # the alignment of zero, which is more than any access needs
_CARRY = frozenset({"add", "sub", "neg", "min", "max", "select", "cast", "mod", "mul", "and", "shl", "shr", "floordiv"})
_CARRY |= {"or", "xor"}
_TERM_DEPTH = 7  # of the sums and products in an offset that are searched for constants


class Multiples:
    """Call it with a scalar node to get a power of two that divides it. Results are memoised."""

    def __init__(self) -> None:
        self._known: dict[Node, int] = {}

    def assume(self, node: Node, multiple: int) -> Node:
        """Assume that `node` is a multiple of `multiple`, and return the node."""
        self._known[node] = max(self(node), multiple)
        return node

    def __call__(self, node: Node) -> int:
        pending = [node]
        while pending:  # a chain of operands may be longer than Python's stack is deep
            top = pending[-1]
            operands = top.args[-2:] if top.op in _CARRY and top.dtype.is_integer else ()
            unknown = [arg for arg in operands if arg not in self._known] if top not in self._known else []
            if unknown:
                pending += unknown
            elif pending.pop() not in self._known:
                self._known[top] = min(_derive(top, [self._known[arg] for arg in operands]), _ANY)
        return self._known[node]


def constant_apart(offset: Node, emits: bool = False, depth: int = _TERM_DEPTH) -> tuple[Node, int]:
    """Split a signed offset into a node and a constant that is added to it.

    If it `emits` new instructions for the node, it also finds the constants in `(i + 1) * 4 + j`. A printer cannot.
    """
    if not depth or offset.op not in ("add", "mul") or offset.dtype.category != "int":
        return offset, 0
    a, b = offset.args[::-1] if offset.args[0].op == "const" else offset.args
    if offset.op == "add" and b.op == "const":
        rest, added = constant_apart(a, emits, depth - 1)
        return rest, added + int(b.attr)
    if not emits or (offset.op == "mul" and b.op != "const"):
        return offset, 0
    (a, first), (b, second) = (constant_apart(each, emits, depth - 1) for each in (a, b))
    added = first + second if offset.op == "add" else first * int(b.attr)
    return (apply(offset.op, a, b), added) if added else (offset, 0)


def _derive(node: Node, known: list[int]) -> int:
    if not node.dtype.is_integer:
        return 1
    if node.op == "const":
        return int(node.attr & -node.attr) or _ANY
    if not known:
        return int(node.attr) if node.op == "scalar" else 1
    by = int(node.args[-1].attr) if node.args[-1].op == "const" else -1
    if node.op == "shl":
        return known[0] << (by if 0 <= by < 16 else 0)
    if node.op in ("shr", "floordiv"):
        divisor = by if node.op == "floordiv" else 1 << by if 0 <= by <= 16 else 0
        return known[0] // divisor if divisor > 0 and known[0] % divisor == 0 else 1
    return known[0] * known[1] if node.op == "mul" else max(known) if node.op == "and" else min(known)
