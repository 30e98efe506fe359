"""Rewrites of a lowered kernel's arithmetic, where Vulkan's instructions fall short of the IR's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ext.compiler import Kernel, Node, walk
from ext.compiler.build import apply, cast, unsigned, where
from ext.compiler.rewrite import rewrite
from ext.dtypes import float32, uint32
from ext_backend_vulkan.features import Features


def adapt(kernel: Kernel, features: Features) -> Kernel:
    """Split 64-bit counts of bits, correct divisions and roots, and fuse products into sums."""
    uses = Counter(arg for node in walk(kernel.body) for arg in node.args)

    def rule(old: Node, args: Sequence[Node]) -> Node | None:
        if old.op in ("popcount", "clz") and old.dtype.bits == 64:
            return cast(_count_in_halves(old.op, unsigned(args[0])), old.dtype)
        if old.op in ("div", "sqrt") and old.dtype is float32 and not features.exact_division:
            return _quotient(*args) if old.op == "div" else _root(*args)
        if old.op in ("add", "sub") and old.dtype.is_float:
            # The emitter forbids the driver to reassociate, and the same mark forbids it to fuse.
            for side, product in enumerate(args):
                if old.args[side].op == "mul" and uses[old.args[side]] == 1:
                    (a, b), c = product.args, args[1 - side]
                    if old.op == "add":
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
