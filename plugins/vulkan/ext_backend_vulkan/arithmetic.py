"""Rewrites of a lowered kernel's arithmetic, where Vulkan's instructions are weaker than the IR's.

They introduce `number_min` and `number_max`, which ignore a NaN operand.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from ext.compiler import Kernel, Node, walk
from ext.compiler.build import apply, cast, const, unsigned, where
from ext.compiler.rewrite import rewrite
from ext.dtypes import float32, uint32
from ext_backend_vulkan.features import Features

_LN2_HIGH = const(math.log(2), float32).attr
_LN2_LOW = math.log(2) - _LN2_HIGH


def adapt_arithmetic(kernel: Kernel, features: Features) -> Kernel:
    """Expand min, max, exp and 64-bit bit counts, correct divisions and roots, and fuse multiply-adds."""
    uses = Counter(arg for node in walk(kernel.body) for arg in node.args)
    extremes: dict[Node, tuple[Node, Node]] = {}

    def rule(old: Node, args: Sequence[Node]) -> Node | None:
        op = old.op
        if op in ("popcount", "clz") and old.dtype.bits == 64:
            return cast(_count_in_halves(op, unsigned(args[0])), old.dtype)
        if op in ("div", "sqrt") and old.dtype is float32 and not features.exact_division:
            return _quotient(*args) if op == "div" else _root(*args)
        if op == "exp":
            return _exp(*args)
        if op in ("min", "max"):
            return _extreme(op, args, extremes)
        if op in ("add", "sub") and old.dtype.is_float:
            # The emitter's NoContraction stops the driver from reassociating, but also from fusing.
            for side, product in enumerate(args):
                if old.args[side].op == "mul" and uses[old.args[side]] == 1:
                    (a, b), c = product.args, args[1 - side]
                    if op == "add":
                        return apply("fma", a, b, c)
                    return apply("fma", -a, b, c) if side else apply("fma", a, b, -c)
        return None

    return rewrite(kernel, rule)


def _count_in_halves(op: str, value: Node) -> Node:
    high, low = (apply(op, cast(half, uint32)) for half in (value >> 32, value))
    return high + low if op == "popcount" else where(high.eq(32), low + 32, high)


def _quotient(a: Node, b: Node) -> Node:
    """A GPU multiplies by an approximate reciprocal, so without a correction even x / x may not be 1."""
    estimate = a / b
    return _corrected(estimate, apply("fma", -estimate, b, a) / b)


def _root(x: Node) -> Node:
    estimate = apply("sqrt", x)
    return _corrected(estimate, apply("fma", -estimate, estimate, x) / (estimate + estimate))


def _corrected(estimate: Node, error: Node) -> Node:
    # The test fails for zeros, infinities and NaN, which are right as they are.
    return where(abs(error) < abs(estimate), estimate + error, estimate)


def _exp(x: Node) -> Node:
    """e^x = 2^t e^r, where r = x - t ln 2 is only the rounding error of t, so that e^r = 1 + r."""
    t = x * (1 / math.log(2))
    r = apply("fma", t, -_LN2_LOW, apply("fma", t, -_LN2_HIGH, x))
    # Where 2^t is 0 or infinite, r is large or NaN, and any positive factor will do.
    return apply("exp2", t) * apply("number_max", r + 1, 0.5)


def _extreme(op: str, args: Sequence[Node], extremes: dict[Node, tuple[Node, Node]]) -> Node:
    """NaN-propagating min or max: the hardware's, and a sum of magnitudes that is NaN only if an operand is.

    In a tree of them, only the root tests that sum. A GPU adds at twice the rate at which it compares and selects.
    """
    numbers, sums = zip(*(extremes.get(arg, (arg, arg)) for arg in args))
    doubtful = [each for each in sums if each.op != "const" or math.isnan(each.attr)]
    number = apply(f"number_{op}", *numbers)
    total = doubtful[0] if len(doubtful) == 1 else abs(sums[0]) + abs(sums[1])
    result = where(total.ne(total), total, number)
    extremes[result] = number, total
    return result
