"""Finds the barriers that must order buffer memory too. That is a fence across the device, and slow."""

from __future__ import annotations

from collections import defaultdict

from ext.compiler import Kernel, Node, walk


def ordering_buffers(kernel: Kernel) -> set[Node]:
    """The barriers that can run between two accesses to one buffer, of which at least one writes."""
    # Within a loop everything both precedes and follows everything else, so all of it gets one time.
    times: dict[Node, int] = {}
    accesses: dict[Node, list[int]] = defaultdict(list)
    writes: dict[Node, list[int]] = defaultdict(list)
    for position, node in enumerate(walk(kernel.body)):
        if node not in times:
            times |= dict.fromkeys(walk([node]) if node.op == "loop" else [node], position)
        if node.args and node.args[0].op == "buffer":
            accesses[node.args[0]].append(times[node])
            if not node.op.startswith("read") and node.attr != "load":
                writes[node.args[0]].append(times[node])
    spans = [
        span
        for buffer, written in writes.items()
        for span in ((written[0], accesses[buffer][-1]), (accesses[buffer][0], written[-1]))
    ]
    return {
        node
        for node, time in times.items()
        if node.op == "barrier" and any(first <= time <= last for first, last in spans)
    }
