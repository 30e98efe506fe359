"""Bounds-check elimination: splits a counted loop into iterations that are proved in bounds, and then the rest.

An index that only grows with the counter is in bounds for a range of iterations if it is in bounds at both ends, and
has not wrapped between them.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

from ext import dtypes
from ext.compiler import opcodes
from ext.compiler.build import assign, break_if, const, get, if_, loop, reduce, unsigned, var, where
from ext.compiler.ir import Kernel, Node, runs_once, walk
from ext.compiler.rewrite import DONE, Rewriter

_MAX_INSTRUCTIONS = 2000  # the longest loop that is worth a second copy
_MAX_SLOPE = 1 << 20
_JOINS = ("and", "splat", "pick")


def split_interiors(kernel: Kernel) -> Kernel:
    """Put an unchecked copy before each innermost counted loop. It runs as many iterations as are proved in bounds."""
    outer, checks = Rewriter(), _bounds_checks(kernel)

    def rule(old: Node, args: Sequence[Node]) -> Node | None:
        if old.op == "loop" and (found := _Counted.of(old, checks)):
            found.emit_interior(outer.value)
        return None

    outer.rule = rule  # type: ignore[method-assign]
    return outer.kernel(kernel)


def _bounds_checks(kernel: Kernel) -> set[Node]:
    """The conditions that are made of bounds checks, which compare signed indices as unsigned."""
    found: set[Node] = set()
    for node in walk(kernel.body):
        if node.op == "lt" and node.args[0].dtype.category == "uint":
            sides = [arg.args[0] if arg.op == "splat" else arg for arg in node.args]
            if all(n.op == "const" or (n.op == "cast" and n.args[0].dtype.category == "int") for n in sides):
                found.add(node)
        elif node.op in _JOINS and found.issuperset(node.args):
            found.add(node)
    return found


class _Counted:
    """A loop whose only exit is `head`, taken when `iteration`, which goes up by one, reaches `count`."""

    def __init__(self, body: list[Node], head: Node, iteration: Node, count: Node, checks: set[Node]) -> None:
        self.body, self.head, self.iteration, self.count = body, head, iteration, count
        self.inside = set(nodes := list(walk(body)))
        changing = {node.args[0] for node in nodes if node.op == "set"}
        #: For each value that only grows with the counter, a bound on its slope. It is 0 for a loop invariant.
        self.slopes: dict[Node, int] = {iteration: 1}
        self.proved: dict[Node, None] = {}
        self.shifted: list[Node] = []
        top = set(body)
        for node in nodes:
            self.proved |= {arg: None for arg in node.args if arg not in self.inside and arg in checks}
            slopes = [self.slope(arg) for arg in node.args]
            constant = node.op == "read" and node.args[0].attr == "read" and node in top
            steady = node.op in opcodes.PURE or constant or (node.op == "get" and node.args[0] not in changing)
            derived = node.op in _JOINS and all(arg in self.proved for arg in node.args)
            if derived or (node.op == "lt" and node in checks and slopes[0] is not None and slopes[1] == 0):
                self.proved[node] = None
            if steady and all(slope == 0 for slope in slopes):
                self.slopes[node] = 0
            elif node.dtype.is_integer and (slope := self._growth(node, slopes)) and slope <= _MAX_SLOPE:
                self.slopes[node] = slope

    @classmethod
    def of(cls, node: Node, checks: set[Node]) -> _Counted | None:
        body = node.blocks[0]
        nodes = list(walk(body))
        if runs_once(node) or len(nodes) > _MAX_INSTRUCTIONS or sum(each.op == "break" for each in nodes) != 1:
            return None
        if any(each.op in ("loop", "barrier") or each.op in opcodes.SUBGROUP for each in nodes):
            return None
        head = next((each for each in body if each.blocks or each.op in ("read", "write", "atomic")), None)
        if head is None or head.op != "if" or head.blocks[1] or not runs_once(head):
            return None
        test = head.args[0]
        if test.op == "le":
            count, iteration = test.args
        elif test.op == "not" and test.args[0].op == "lt":
            iteration, count = test.args[0].args
        else:
            return None
        if iteration.op != "get" or iteration not in body or not iteration.dtype.is_integer:
            return None
        steps = [each for each in nodes if each.op == "set" and each.args[0] is iteration.args[0]]
        if len(steps) != 1 or steps[0] not in body:
            return None
        step = steps[0].args[1]
        if step.op != "add" or step.args[0] is not iteration or (step.args[1].op, step.args[1].attr) != ("const", 1):
            return None
        found = cls(body, head, iteration, count, checks)
        varying = any(check.op == "lt" and found.slope(check.args[0]) for check in found.proved)
        return found if varying and found.slope(count) == 0 else None

    def slope(self, node: Node) -> int | None:
        return self.slopes.get(node) if node in self.inside else 0

    def _growth(self, node: Node, slopes: list[int | None]) -> int | None:
        op, args = node.op, node.args
        if op == "select":
            return slopes[1] if args[0] in self.proved else None
        known = [slope for slope in slopes if slope is not None]
        if len(known) < len(args) or not args:
            return None
        by = args[-1].attr if args[-1].op == "const" else -1
        same_bits = op == "cast" and args[0].dtype.bits == node.dtype.bits
        if op in ("add", "splat") or (op == "sub" and not known[1]) or same_bits:
            return sum(known)
        if (op == "shr" and 0 <= by < 32) or (op == "floordiv" and by > 0):
            self.shifted.append(args[0])
            return known[0]
        return known[0] * by if op == "mul" and by > 0 else known[0] << by if op == "shl" and 0 <= by < 20 else None

    def emit_interior(self, outer: Callable[[Node], Node]) -> None:
        counter = outer(self.iteration.args[0])
        start = get(counter)
        limit = var(start)
        count = self._at(start, outer, until=self.head)(self.count)
        with if_((start < count) & (unsigned(count - start) < (1 << 31) // max(self.slopes.values()))):
            first = self._at(start, outer)
            # A ragged edge affects only the last iteration.
            whole, most = (self._holds(first, self._at(count - back, outer)) for back in (1, 2))
            assign(limit, where(whole, count, where(most, count - 1, start)))
        end, copier = get(limit), Rewriter()
        true = {check: const(True, dtypes.bool, check.width) for check in self.proved}
        copier.new = {arg: outer(arg) for node in self.inside for arg in node.args if arg not in self.inside} | true
        copier.rule = lambda old, args: DONE if old is self.head else true.get(old)  # type: ignore[method-assign]
        with loop():
            break_if(get(counter) >= end)
            copier.block(self.body)

    def _at(self, iteration: Node, outer: Callable[[Node], Node], until: Node | None = None) -> Callable[[Node], Node]:
        """A function that emits a value of the body, as it is in one iteration. Unused values are dropped later."""
        known = {self.iteration: iteration}

        def value(node: Node) -> Node:
            return known[node] if node in self.inside else outer(node)

        for node in itertools.takewhile(lambda each: each is not until, walk(self.body)):
            if node is not self.iteration and (node in self.slopes or node in self.proved):
                known[node] = Rewriter().copy(node, [value(arg) for arg in node.args])
        return value

    def _holds(self, first: Callable[[Node], Node], last: Callable[[Node], Node]) -> Node:
        checks = [check for check in self.proved if check.op == "lt" or check not in self.inside]
        ordered = [*self.shifted, *(check.args[0] for check in checks if check in self.inside)]
        tests = [last(check) for check in checks] + [first(node) <= last(node) for node in ordered if self.slope(node)]
        return functools.reduce(Node.__and__, (reduce("and", test) for test in tests))
