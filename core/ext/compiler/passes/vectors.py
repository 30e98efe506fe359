"""Scalarises vectors for targets that lack them, and expands the moves between lanes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ext.compiler import opcodes
from ext.compiler.build import apply, assign, cast, emit, get, lane, pack, splat, where
from ext.compiler.ir import Kernel, Node, walk
from ext.compiler.passes.options import Lowering
from ext.compiler.rewrite import DONE, rewrite
from ext.dtypes import int32


def lower_lanes(kernel: Kernel, options: Lowering) -> Kernel:
    """Expand `pick`, `lookup` and `dot4`, unless the target keeps them."""
    native = options.native if options.vectors else set()
    lacking = {"pick", "lookup", "dot4"} - native

    def rule(old: Node, args: Sequence[Node]) -> Node | None:
        if old.op not in lacking or f"{old.op}.{old.attr}" in native:
            return None
        if old.op == "dot4":
            words, mask = [cast(each, int32) for each in args[1:]], -1 if old.attr == "int8" else 255
            places = itertools.product(zip(words[::2], words[1::2]), (0, 8, 16, 24))
            return sum(((a << up >> 24 & mask) * (b << up >> 24) for (a, b), up in places), args[0])
        if old.op == "pick":
            return pack([lane(args[0], position) for position in old.attr])
        entries, bit = [lane(args[0], k) for k in range(args[0].width)], 1
        while len(entries) > 1:
            odd = (args[1] & bit).ne(0)
            entries, bit = [where(odd, b, a) for a, b in zip(entries[::2], entries[1::2])], 2 * bit
        return splat(entries[0], old.width)

    return rewrite(kernel, rule) if any(node.op in lacking for node in walk(kernel.body)) else kernel


def scalarise(kernel: Kernel) -> Kernel:
    """Each vector result is repacked from its lanes; simplification then drops the packs that nothing needs."""
    variables: dict[Node, list[Node]] = {}

    def rule(old: Node, args: Sequence[Node]) -> Node | None:
        op, lanes = old.op, range(old.width)
        if op == "extract":
            return lane(args[0], old.attr)
        if op == "reduce":
            values = [lane(args[0], k) for k in range(args[0].width)]
            while len(values) > 1:
                half = len(values) // 2
                values = [apply(old.attr, a, b) for a, b in zip(values[:half], values[half:])]
            return values[0]
        if op == "set" and old.args[0] in variables:
            for k, variable in enumerate(variables[old.args[0]]):
                assign(variable, lane(args[1], k))
            return DONE
        if old.width == 1:
            return None
        if op == "var":
            variables[old] = [emit("var", dtype=old.dtype) for _ in lanes]
            return DONE
        if op == "get":
            return pack([get(variable) for variable in variables[old.args[0]]])
        if op in opcodes.LANEWISE:
            return pack([emit(op, *(lane(arg, k) for arg in args), dtype=old.dtype) for k in lanes])
        return None

    return rewrite(kernel, rule)
