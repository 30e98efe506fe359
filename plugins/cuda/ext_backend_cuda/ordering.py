"""Preserves the instruction order of a pipelined loop, which ptxas would give up to save registers."""

from __future__ import annotations

from ext.compiler import Kernel, Node, opcodes, walk

_MOVABLE = opcodes.LANEWISE | {"pair", "pair_fma", "pair_bytes"}


def early_reads(kernel: Kernel) -> set[Node]:
    """The prefetching reads in loops that issue `wgmma`. They must not sink to the iteration that uses them."""
    loops = (node for node in walk(kernel.body) if node.op == "loop")
    hot = (loop for loop in loops if any(node.op == "wgmma" for node in loop.blocks[0]))
    reads = (node for loop in hot for node in walk(loop.blocks[0]) if node.op in ("read", "read_words"))
    return {node for node in reads if node.args[0].op == "buffer" and node.args[0].attr == "read"}


def interleave(kernel: Kernel) -> None:
    """Compute each operand of a `wgmma` just before it, so that this overlaps the previous `wgmma`.

    If an operand is computed before the wait for the previous iteration's `wgmma`, ptxas reuses the register that this
    one is still reading. A plain `mov` does not prevent that. So a `wgmma_word` keeps its attr None, and becomes a
    `mov`, only where an arithmetic instruction makes its value right there.
    """
    for block in [block for node in walk(kernel.body) for block in node.blocks]:
        if any(node.op == "wgmma_word" for node in block):
            block[:] = _on_demand(block)


def _on_demand(block: list[Node]) -> list[Node]:
    waiting, ordered = {node for node in block if node.op in _MOVABLE}, list[Node]()
    position = {node: k for k, node in enumerate(block)}
    for node in [node for node in block if node not in waiting]:
        needed, pending = [], [arg for each in walk([node]) for arg in each.args]
        while pending:
            if (top := pending.pop()) in waiting:
                waiting.remove(top)
                needed.append(top)
                pending += top.args
        if node.op == "wgmma_word" and not (node.args[0] in needed and node.args[0].op in ("pair", "pair_fma")):
            node.attr = "opaque"
        ordered += (*sorted(needed, key=position.__getitem__), node)
    return ordered
