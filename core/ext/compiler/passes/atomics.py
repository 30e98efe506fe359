"""Atomics on floats that the target lacks become compare-exchange loops on the bits."""

from __future__ import annotations

from collections.abc import Sequence

from ext import dtypes
from ext.compiler.build import apply, assign, bitcast, break_if, const, emit, get, if_, loop, unsigned, var
from ext.compiler.ir import Kernel, Node
from ext.compiler.passes.options import Lowering
from ext.compiler.rewrite import rewrite


def lower_atomics(kernel: Kernel, options: Lowering) -> Kernel:
    """Leave integer atomics, and the float additions that are native."""

    def rule(old: Node, args: Sequence[Node]) -> Node | None:
        if old.op != "atomic" or not old.dtype.is_float:
            return None
        if old.attr == "add" and options.has("atomic_add", old.dtype):
            return None
        memory, offset, mask, value, *expected = args
        bits = dtypes.integer(old.dtype.bits, signed=False)

        def swap(mask: Node, new: Node, before: Node) -> Node:
            return emit("atomic", memory, offset, mask, unsigned(new), before, dtype=bits, attr="compare_exchange")

        if expected:
            return bitcast(swap(mask, value, unsigned(expected[0])), old.dtype)
        guess = var(const(0, bits))
        with if_(mask), loop():
            before = get(guess)
            new = value if old.attr == "exchange" else apply(old.attr, bitcast(before, old.dtype), value)
            found = swap(const(True, dtypes.bool), new, before)
            break_if(found.eq(before))
            assign(guess, found)
        return bitcast(get(guess), old.dtype)

    return rewrite(kernel, rule)
