"""Rewrites that move and convert 16-bit values in whole words, and keep roundings to float16 from being undone.

Afterwards `from_half` takes a word, and its attr says which half; `to_half` takes one or two floats.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from ext.compiler import Kernel, Node, opcodes, walk
from ext.compiler.build import emit
from ext.compiler.passes.long_bits import opaque_zero
from ext.compiler.rewrite import rewrite
from ext.dtypes import float32, uint32


def adapt_halves(kernel: Kernel) -> Kernel:
    """Convert in place within a word, where lowering shifts and masks each half."""
    assigned: dict[Node, list[Node]] = defaultdict(list)
    ops = set()
    for node in walk(kernel.body):
        ops.add(node.op)
        if node.op == "set":
            assigned[node.args[0]].append(node.args[1])

    def rule(old: Node, args: Sequence[Node]) -> Node | None:
        if old.op == "from_half":
            word = _unmasked(args[0])
            high = _has_constant(word, "shr", 16)
            word = word.args[0] if high else word
            if "to_half" in ops and not _is_input(old.args[0], assigned):
                # NVIDIA's compiler drops a rounding to float16 that is widened again, whatever it is told.
                word |= opaque_zero(kernel, uint32)
            return emit("from_half", word, dtype=float32, attr=int(high))
        if old.op == "or" and _has_constant(args[1], "shl", 16):
            pair = _unmasked(args[0]), _unmasked(args[1].args[0])
            if all(half.op == "to_half" and len(half.args) == 1 for half in pair):
                return emit("to_half", *(half.args[0] for half in pair), dtype=uint32)
        return None

    return rewrite(kernel, rule) if ops & {"from_half", "to_half"} else kernel


def _has_constant(node: Node, op: str, value: int) -> bool:
    return node.op == op and node.args[1].op == "const" and node.args[1].attr == value


def _unmasked(node: Node) -> Node:
    return node.args[0] if _has_constant(node, "and", 0xFFFF) else node


def _is_input(bits: Node, assigned: Mapping[Node, list[Node]]) -> bool:
    """Whether bits come from read-only buffers alone, and so cannot be something that this kernel rounded."""
    pending, seen = [bits], {bits}
    while pending:
        node = pending.pop()
        if node.args and node.args[0].op in opcodes.MEMORIES:
            if node.args[0].attr != "read":
                return False
        elif node.op == "to_half":
            return False
        else:
            sources = {*node.args, *assigned.get(node, ())} - seen
            seen |= sources
            pending += sources
    return True
