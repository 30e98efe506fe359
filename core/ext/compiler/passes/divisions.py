"""Shares one reciprocal among float32 divisions by the same value. Each quotient is still correctly rounded.

With r = 1 / d and q = x r, the quotient is q - (q d - x) r, if nothing overflows or underflows (Brisebarre, Muller and
Raina, 2004). A GPU's own division tests for that and branches at each element. Here one branch serves them all.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence

from ext.compiler.build import apply, assign, const, get, if_else, unsigned, var
from ext.compiler.ir import Block, Kernel, Node, cursor, walk
from ext.compiler.rewrite import Rewriter
from ext.dtypes import float32

_FEWEST = 4  # divisions, which pay for the reciprocal
_DIVISOR, _DIVIDEND = 40, 80  # the largest binary exponents, of either sign, that take the fast path


def _is_division(node: Node) -> bool:
    return node.op == "div" and node.dtype is float32 and node.width == 1 and node.args[1].op != "const"


def _runs(block: Block) -> Iterator[list[Node]]:
    """The divisions by each value that come before the first use of one of their quotients."""
    runs: dict[Node, list[Node]] = {}
    waiting: set[Node] = set()
    for node in block:
        for arg in (arg for each in walk([node]) for arg in each.args) if waiting else ():
            if arg in waiting:
                waiting.difference_update(run := runs.pop(arg.args[1]))
                yield run
        if _is_division(node):
            runs.setdefault(node.args[1], []).append(node)
            waiting.add(node)
    yield from runs.values()


def _quotients(dividends: Sequence[Node], divisor: Node) -> list[Node]:
    """A negative divisor takes the slow path too, because the correction would lose the sign of a zero."""
    in_range = (divisor > 2.0**-_DIVISOR) & (divisor < 2.0**_DIVISOR)
    in_range &= functools.reduce(operator.add, map(abs, dividends)) < 2.0**_DIVIDEND
    for x in dividends:  # doubling drops the sign, and a zero then wraps around
        in_range &= unsigned(x.args[0] if x.op == "neg" else x) * 2 - 1 >= 127 - _DIVIDEND << 24
    results, (fast, slow) = [var(const(0, float32)) for _ in dividends], if_else(in_range)
    with fast:
        reciprocal = 1 / divisor
        for result, x in zip(results, dividends):
            estimate = x * reciprocal
            assign(result, apply("fma", -apply("fma", estimate, divisor, -x), reciprocal, estimate))
    with slow:
        for result, x in zip(results, dividends):
            assign(result, x / divisor)
    return list(map(get, results))


class _Sharing(Rewriter):
    def block(self, block: Block) -> None:
        runs = {node: run for run in _runs(block) if len(run) >= _FEWEST for node in run}
        for old in block:
            if old not in runs:
                super().block([old])
            elif old is (run := runs[old])[-1]:
                cursor.trace = old.trace
                self.new.update(
                    zip(run, _quotients([self.value(each.args[0]) for each in run], self.value(old.args[1])))
                )


def share_reciprocals(kernel: Kernel) -> Kernel:
    """For a target whose `fma` and `div` are correctly rounded."""
    return _Sharing().kernel(kernel) if sum(map(_is_division, walk(kernel.body))) >= _FEWEST else kernel
