"""Batching: the grid gets a leading axis, which indexes the batched tensors."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from ext.compiler.blocks import ir
from ext.compiler.blocks.ir import Access, Dim
from ext.compiler.build import const, emit, into
from ext.compiler.derivatives.control import Copier
from ext.compiler.derivatives.dataflow import is_read, live_in, pruned
from ext.compiler.derivatives.memories import Tensors, index_of, is_tiled
from ext.compiler.ir import Block, Node, walk


def within_grid(body: Block) -> Block:
    """Move the code before the grid into it, so that each block computes what it needs."""
    *prologue, grid = body
    with into([]) as result:
        (outer := Copier()).emit(prologue)
        with into(outer.head(grid).blocks[0]):
            Copier({dim: outer[dim] for dim in grid.attr}).emit([*prologue, *grid.blocks[0]])
    return result


def _views(node: Node, tensors: Tensors) -> list[tuple[Any, Any]]:
    views = [node.attr.view] if is_tiled(node) else [arg for arg in node.args if arg.op == "view"]
    return [(view, tensors.behind(view, node.op in ir.WRITES)) for view in views]


def obstacle(body: Block, tensors: Tensors, batched: Collection[int]) -> str | None:
    """Why one launch cannot serve a whole batch; None if it can."""
    for node in walk(body):
        for _, memory in _views(node, tensors):
            plain = node.op in (*ir.ACCESSES, "inside", "prefetch") and not isinstance(memory, frozenset)
            if not plain and set(batched) & (memory if isinstance(memory, frozenset) else {memory}):
                return "a batched tensor is part of an operand"
    if body and body[-1].op == "grid":
        bounds = live_in(body[:-1], tensors, body[-1].args.__contains__)
        if any(is_read(k, bounds) for k in batched):
            return "its grid's size is read from a batched tensor"
    return None


def _indexed(block: Block, tensors: Tensors, wholes: Mapping[int, Any], position: Node) -> None:
    for node in walk(block):
        for view, memory in _views(node, tensors):
            if memory not in wholes:
                continue
            index = index_of(node) if node.op in ir.ACCESSES else node.args[1:]
            head, whole = list(node.args[: len(node.args) - len(index)]), wholes[memory]
            if is_tiled(node):
                node.attr = Access(whole, node.attr.detail)
            else:
                head[0] = Node("view", view.dtype, args=whole.node.args, attr=view.attr)
            node.args = (*head, position, *index)


def batch_threads(body: Block, tensors: Tensors, wholes: Mapping[int, Any], grouped: bool) -> Block:
    """Batch a thread kernel's body, in place. `wholes` maps each batched tensor to its array with the batch axis."""
    for node in walk(body):
        if node.op in ("thread_id", "group_id"):
            node.attr += 1
    position = Node("group_id" if grouped else "thread_id", tensors.index, attr=0)
    _indexed(body, tensors, wholes, position)
    return [position, *body]


def batch_blocks(body: Block, tensors: Tensors, wholes: Mapping[int, Any]) -> Block:
    """As `batch_threads`, for a block kernel."""
    *prologue, grid = within_grid(body)
    prologue, dim = pruned(prologue, tensors, grid.args.__contains__), Dim("batch", 1)
    with into([]) as start:
        position = emit("start", dtype=tensors.index, attr=dim)
    _indexed(grid.blocks[0], tensors, wholes, position)
    grid.args = (const(0, tensors.index), next(iter(wholes.values())).shape[0], *grid.args)
    grid.attr, grid.blocks = (dim, *grid.attr), (start + grid.blocks[0],)
    return [*prologue, grid]
