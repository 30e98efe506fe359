"""Alignment analysis: an offset's constant part, and the power of two that is known to divide it."""

from __future__ import annotations

from ext.compiler.ir import Node

_ANY = 1 << 16  # the alignment of zero, which is more than any access needs
_CARRY = frozenset({"add", "sub", "neg", "min", "max", "select", "cast", "mod", "mul", "and", "shl", "shr", "floordiv"})
_CARRY |= {"or", "xor"}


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


def constant_apart(offset: Node) -> tuple[Node, int]:
    """Split a signed offset into a node and a constant that is added to it."""
    added = 0
    while offset.op == "add" and offset.dtype.category == "int":
        fixed = next((each for each in offset.args if each.op == "const"), None)
        if fixed is None:
            break
        added, offset = added + int(fixed.attr), offset.args[offset.args[0] is fixed]
    return offset, added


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
