"""Makes one thread do the work of several rows of the grid, so that what they all read is read once.

In a naive matrix product, this turns one load for each multiplication into one for every few.
"""

from __future__ import annotations

import attrs

from ext import dtypes
from ext.compiler import Kernel, Node, walk
from ext.compiler.build import const, emit, into, where
from ext.compiler.ir import Block, runs_once
from ext_backend_cpu.codegen.strides import Strides


def own_to_each_row(kernel: Kernel, strides: Strides) -> set[Node]:
    """The instructions that differ between rows, if rows can and should be merged; else none."""
    nodes, axis = list(walk(kernel.body)), len(kernel.extents) - 2
    own = {node for node in nodes if node.op == "write" or (node.op, node.attr) == ("thread_id", axis)}
    if axis < 0 or kernel.arrays or any(node.op == "atomic" for node in nodes):
        return set()
    count = 0
    while count != len(own):
        count = len(own)
        for node in nodes:
            if not own.isdisjoint(node.args):
                own.update((node, node.args[0]) if node.op == "set" else (node,))
    loops = (node for node in nodes if node.op == "loop" and not runs_once(node))
    reads = (node for loop in loops for node in walk(loop.blocks[0]) if node.op == "read")
    shared = any(node not in own and node.args[0].attr == "read" and strides.of(node) is None for node in reads)
    return own if shared and not any(node.op == "if" for node in own) else set()


def merge_rows(kernel: Kernel, own: set[Node], rows: int) -> Kernel:
    """The kernel for a grid whose last axis but one is `rows` times shorter.

    Rows past the end repeat the last one, so that they read only what it does, and they write nothing.
    """
    extent = kernel.extents[-2]
    copies: list[dict[Node, Node]] = [{} for _ in range(rows)]

    def copy(block: Block) -> None:
        for old in block:
            if old.op == "thread_id" and old in own:
                for row, new in enumerate(copies):
                    new[old] = ids[row]
                continue
            for row, new in enumerate(copies if old in own else copies[:1]):
                args = [new.get(arg) or copies[0].get(arg, arg) for arg in old.args]
                if old.op == "write":
                    args[2] &= exists[row]
                blocks: tuple[Block, ...] = tuple([] for _ in old.blocks)
                new[old] = emit(old.op, *args, dtype=old.dtype, attr=old.attr, blocks=blocks)
                for source, target in zip(old.blocks, blocks):
                    with into(target):
                        copy(source)

    with into([]) as body:
        first = emit("thread_id", dtype=kernel.index, attr=len(kernel.extents) - 2) * rows
        exists = [first + row < extent if row else const(True, dtypes.bool) for row in range(rows)]
        ids = [where(exists[row], first + row, extent - 1) for row in range(rows)]
        copy(kernel.body)
    return attrs.evolve(kernel, body=body)
