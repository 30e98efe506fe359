"""Constant folding, algebraic identities, common subexpressions and dead code."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

import attrs
import numpy as np

from ext import dtypes
from ext.compiler import opcodes
from ext.compiler.build import const, lane, pick, splat
from ext.compiler.evaluate import evaluate
from ext.compiler.ir import Block, Kernel, Node
from ext.compiler.rewrite import DONE, Rewriter


def simplify(kernel: Kernel) -> Kernel:
    """An equivalent kernel with fewer instructions. Floating-point results do not change."""
    simpler = Folder().kernel(kernel)
    return attrs.evolve(simpler, body=without_dead_code(simpler.body))


class Folder(Rewriter):
    """Folds constants, and merges equal instructions."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[Hashable, Node] = {}

    def block(self, block: Block) -> None:
        visible = len(self._known)
        super().block(block)
        while len(self._known) > visible:
            self._known.popitem()

    def rule(self, old: Node, args: Sequence[Node]) -> Node | None:
        if old.op == "if" and args[0].op == "const":
            super().block(old.blocks[0 if args[0].attr else 1])
            return DONE
        if old.op not in opcodes.PURE and not _reads_constant_memory(old):
            return None
        return folded(old, args) or self.merged(old, args)

    def merged(self, old: Node, args: Sequence[Node], detail: Hashable = None) -> Node:
        """An equal instruction that is in scope, or else a copy. `detail` must be equal too."""
        operands = [(arg.dtype, arg.width, repr(arg.attr)) if arg.op == "const" else arg for arg in args]
        key = (old.op, old.dtype, old.width, old.attr, detail, *operands)
        if key not in self._known:
            self._known[key] = self.copy(old, args)
        return self._known[key]


def folded(old: Node, args: Sequence[Node]) -> Node | None:
    """A pure instruction's result, if it follows from the operands with no instruction."""
    return _fold(old, args) or _identity(old, args)


def _reads_constant_memory(node: Node) -> bool:
    return node.op == "load" and node.args[0].args[0].attr == "read"


def _fold(old: Node, args: Sequence[Node]) -> Node | None:
    if old.op not in opcodes.LANEWISE or any(arg.op != "const" for arg in args):
        return None
    with np.errstate(all="ignore"):
        value = evaluate(old, [np.asarray(arg.attr, arg.dtype.dtype) for arg in args]).item()
    # A constant cannot hold a NaN's sign and payload.
    return None if old.op == "bitcast" and value != value else const(value, old.dtype, old.width)


def _identity(old: Node, args: Sequence[Node]) -> Node | None:
    op = old.op
    if op == "select" and (args[0].op == "const" or args[1] is args[2]):
        return args[1] if args[0].attr else args[2]
    if op == "splat" and args[0].op == "const":
        return splat(args[0], old.width)
    if op == "extract" and args[0].op in ("const", "pack", "splat"):
        return lane(args[0], old.attr)
    if op == "pick" and args[0].op in ("const", "pack", "splat"):
        return pick(args[0], old.attr)
    if op in ("cast", "bitcast") and args[0].op == op and args[0].args[0].dtype is old.dtype:
        integers = old.dtype.is_integer and args[0].dtype.is_integer and args[0].dtype.bits >= old.dtype.bits
        widened = old.dtype.is_narrow_float and args[0].dtype is dtypes.float32
        return args[0].args[0] if op == "bitcast" or integers or widened else None
    if op == "not" and args[0].op == "not":
        return args[0].args[0]
    if len(args) != 2 or op not in opcodes.ARITHMETIC:
        return None
    value, other = args
    if value.op == "const" and op in ("add", "mul", "and", "or", "xor"):
        value, other = other, value
    if other.op != "const":
        return None
    if op in ("mul", "div", "udiv", "floordiv") and other.attr == 1 and not (op == "floordiv" and old.dtype.is_float):
        return value
    if old.dtype.is_float:
        return None
    if other.attr == 0:
        return value if op in ("add", "sub", "or", "xor", "shl", "shr") else other if op in ("mul", "and") else None
    if value.dtype is dtypes.bool:
        return {"and": value, "or": other}.get(op)
    return None


def without_dead_code(body: Block, results: Sequence[Node] = ()) -> Block:
    """Remove, in place, the instructions that have no side effect and feed none of `results`."""
    assignments: dict[Node, list[Node]] = defaultdict(list)
    parent: dict[Node, Node] = {}
    pending = list(results)

    def scan(block: Block, owner: Node | None) -> None:
        for node in block:
            if owner:
                parent[node] = owner
            if node.op == "set":
                assignments[node.args[0]].append(node)
            elif node.op in opcodes.EFFECTS:
                pending.append(node)
            for inner in node.blocks:
                scan(inner, node)

    def prune(block: Block) -> Block:
        block[:] = [node for node in block if node in live]
        for node in block:
            for inner in node.blocks:
                prune(inner)
        return block

    scan(body, None)
    live: set[Node] = set()
    while pending:
        node = pending.pop()
        if node not in live:
            live.add(node)
            pending += node.args
            pending += assignments.get(node, ())
            if node in parent:
                pending.append(parent[node])
    return prune(body)
