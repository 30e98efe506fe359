"""Programmatic dependent launch: in a graph, a kernel starts while the previous one still runs.

It waits for that one before it touches memory, and only then lets the next one start. So at most two overlap. A kernel
may start to copy the tensors that it streams even before the wait, unless the previous kernel writes them.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ext.compiler import Kernel, Node, walk

FIRST_CAPABILITY = 90
LET_NEXT_START = 'asm volatile("griddepcontrol.launch_dependents;");'

# Compilers move `const __restrict__` loads across the wait, but not above an opaque branch.
_WAIT = (
    "unsigned undecided;",
    'asm volatile("griddepcontrol.wait; mov.u32 %0, %%dynamic_smem_size;" : "=r"(undecided) :: "memory");',
    "if (undecided == ~0u) return;",
)
# An SM changes its split of L1 and shared memory only when it is idle. So a kernel with much shared memory does not let
# the next start early, since that one would be left with little L1. Groups of one warp, as in decoding, are an
# exception: they wait on latency, and the gap between kernels costs them more.
_MOST_SHARED_FOR_OVERLAP = 8 << 10


def wait_lines(kernel: Kernel) -> list[str]:
    """The wait. The next kernel may start right after it, unless this one names a better time."""
    chooses = any(node.op == "let_next_start" for node in walk(kernel.body))
    small = kernel.array_bytes("shared") <= _MOST_SHARED_FOR_OVERLAP or kernel.group == (32,)
    return [*_WAIT, *[LET_NEXT_START] * (small and not chooses)]


def streamed_buffers(kernel: Kernel) -> set[Node]:
    """The buffers that TMA reads before the kernel's first `streams_started`."""
    nodes = list(walk(kernel.body))
    before = list(itertools.takewhile(lambda node: node.op != "streams_started", nodes))
    return {node.args[4].args[0] for node in before if node.op == "tma_load"} if len(before) < len(nodes) else set()


def waits(block: list[Node]) -> list[tuple[list[Node], int]]:
    """Where a body waits: each place is a block, and a position in it. Every thread passes one.

    A kernel with asynchronous copies first sets up its mbarriers, and starts its streams.
    """
    if not any(node.op == "mbarrier_init" for node in walk(block)):
        return [(block, 0)]
    streams = any(node.op == "streams_started" for node in block)

    def must_wait(node: Node) -> bool:
        memories = (arg.args[0] if arg.op == "view" else arg for arg in node.args)
        touches = any(each.op == "buffer" for each in memories) and not (streams and node.op == "tma_load")
        return touches or node.op in ("streams_started", "let_next_start")

    first = next((k for k, node in enumerate(block) if any(map(must_wait, walk([node])))), 0)
    if first == len(block) - 1 and block[first].op == "if":
        return [place for side in block[first].blocks for place in waits(side)]
    return [(block, first)]


class BufferUses(NamedTuple):
    """The positions of a kernel's buffers that it may read before its wait, and of those that it writes."""

    early: list[int]
    written: list[int]

    @classmethod
    def of(cls, kernel: Kernel) -> BufferUses:
        """Those of a kernel."""
        streamed, numbered = streamed_buffers(kernel), list(enumerate(kernel.buffers))
        return cls([k for k, each in numbered if each in streamed], [k for k, each in numbered if each.attr == "write"])


def spans(buffers: Sequence[Any], positions: Sequence[int]) -> list[tuple[int, int]]:
    """The start and the end of some of a launch's buffers."""
    return [(buffers[k].ptr, buffers[k].ptr + buffers[k].size) for k in positions]


def are_disjoint(some: Sequence[tuple[int, int]], others: Sequence[tuple[int, int]]) -> bool:
    """Whether two lists of spans have no byte in common."""
    return not any(start < other_end and other_start < end for start, end in some for other_start, other_end in others)
