"""Barriers between the gangs of a group, which take turns on one core.

A gang runs until it meets a barrier, and then gives way to the next. When all have come that far, each in
turn resumes there. What a gang needs after a barrier lives in the group's frame instead of in registers.
"""

from __future__ import annotations

from bisect import bisect
from collections.abc import Iterator
from contextlib import contextmanager

from ext.compiler import Kernel, Node, opcodes
from ext.compiler.ir import Block, runs_once
from ext_backend_cpu.codegen.strides import spans
from ext_backend_cpu.codegen.text import I8, I32, POINTER, Function, Type, Value, constant

FRAME = Value(POINTER, "%frame")


def live_across_barriers(kernel: Kernel) -> set[Node]:
    """The values and variables that are made before some barrier and may be used after it."""
    span = spans(kernel.body)
    barriers = sorted(span[node].start for node in span if node.op == "barrier")
    found: set[Node] = set()

    def visit(block: Block, loops: list[range]) -> None:
        for node in block:
            for arg in node.args:
                if arg in span and arg.op not in opcodes.IDENTITIES:
                    made = span[arg].start
                    # A use in a loop comes again after all of the loop's barriers.
                    used = next((loop.stop for loop in loops if made not in loop), span[node].start + 1)
                    if bisect(barriers, made) < bisect(barriers, used - 1):
                        found.add(arg)
            repeats = node.op == "loop" and not runs_once(node)
            for inner in node.blocks:
                visit(inner, [*loops, span[node]] if repeats else loops)

    if barriers:
        visit(kernel.body, [])
    return found


class GangLoop:
    """The loop over a group's gangs."""

    def __init__(self, f: Function, gangs: int, barriers: bool) -> None:
        self.count = gangs
        #: Whether one gang starts before another has finished.
        self.interleaved = barriers and gangs > 1
        self.frame_bytes = 0
        #: The number of the gang whose turn it is.
        self.gang = constant(I32, 0)
        self._f = f
        self._homes: dict[Node, int] = {}
        self._resumes: list[str] = []
        self._reached = f.slot(I32)
        self._give_way, self._dispatch = f.label(), f.label()

    @contextmanager
    def loop(self) -> Iterator[None]:
        """Run the context's code for each gang. It computes what every iteration needs, then calls `begin`."""
        f, zero = self._f, constant(I32, 0)
        if self.count == 1:
            yield
            return
        phase, counter = f.variable(zero), f.slot(I32)
        round_, iteration, more, finished, end = (f.label() for _ in range(5))
        f.enter(round_)
        f.store(zero, counter)
        f.enter(iteration)
        self.gang = f.load(I32, counter)
        yield
        self._stop(0)
        f.begin(self._dispatch)
        cases = " ".join(f"i32 {number}, label %{label}" for number, label in enumerate(self._resumes))
        f.do(f"switch {f.load(I32, phase)}, label %{self._resumes[0]} [{cases}]")
        f.begin(self._give_way)
        following = f.binary("add nuw nsw", self.gang, 1)
        f.store(following, counter)
        f.branch(f.binary("icmp ult", following, self.count), more, finished)
        f.begin(more)
        f.repeat(iteration)
        f.begin(finished)
        reached = f.load(I32, self._reached)
        f.store(reached, phase)
        f.branch(f.binary("icmp eq", reached, 0), end, round_)
        f.begin(end)

    def begin(self) -> None:
        """Mark the start of the kernel's own code."""
        if self.count > 1:
            self._f.jump(self._dispatch)
            self._resume()

    def barrier(self) -> None:
        """Let the other gangs catch up. The lanes of one gang are always in step."""
        if self.count > 1:
            self._stop(len(self._resumes))
            self._resume()

    def home(self, node: Node, type: Type) -> Value:
        """Where the present gang keeps one of the `live_across_barriers`."""
        f, size = self._f, max(type.bits * type.lanes // 8, 1)
        if node not in self._homes:
            self._homes[node] = self.frame_bytes + -self.frame_bytes % min(size, 64)
            self.frame_bytes = self._homes[node] + size * self.count
        return f.offset(f.offset(FRAME, I8, self._homes[node]), I8, f.binary("mul nuw nsw", self.gang, size))

    def _stop(self, phase: int) -> None:
        self._f.store(constant(I32, phase), self._reached)
        self._f.jump(self._give_way)

    def _resume(self) -> None:
        self._resumes.append(self._f.label())
        self._f.begin(self._resumes[-1])
