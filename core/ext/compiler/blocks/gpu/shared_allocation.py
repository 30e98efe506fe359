"""Allocates shared memory by liveness, and inserts a barrier wherever two accesses need one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ext.compiler.blocks.gpu.shared import SharedRegion
from ext.compiler.build import const
from ext.compiler.ir import Block, Node, walk
from ext.dtypes import DType


def placed(body: Block, lasting: Sequence[SharedRegion], fences: bool, pools: dict[DType, Node]) -> Block:
    """Replace the body's `touch` nodes by barriers, and place its regions in these arrays, which grow to fit.

    With `fences`, the async proxy (TMA or `wgmma`) also accesses the regions.
    """
    lifetimes: dict[SharedRegion, tuple[int, int]] = {}
    end = _measure(body, 0, lifetimes)
    offsets = _allocate(lifetimes | dict.fromkeys(lasting, (0, end)))
    _Barriers(offsets, fences).block(body, _Pending(), [])
    _strip(body)
    for region, offset in offsets.items():
        pool = pools.setdefault(region.memory.dtype, Node("shared", region.memory.dtype, attr=0))
        pool.attr = max(pool.attr, offset + region.memory.attr)
    starts = {region.memory: offset for region, offset in offsets.items()}
    views = {arg for node in walk(body) for arg in node.args if arg.op == "view" and arg.args[0] in starts}
    for view in views:
        memory, first, *rest = view.args
        view.args = (pools[memory.dtype], const(starts[memory] + first.attr, first.dtype), *rest)
    return body


def _strip(block: Block) -> None:
    block[:] = [node for node in block if node.op != "touch"]
    for node in block:
        for inner in node.blocks:
            _strip(inner)


def _measure(block: Block, clock: int, lifetimes: dict[SharedRegion, tuple[int, int]]) -> int:
    """Compute each region's live range. A region that is live into a loop stays live until the loop ends."""
    for node in block:
        if node.op == "touch":
            clock += 1
            for region in (each for part in node.attr for each in part if isinstance(each, SharedRegion)):
                lifetimes[region] = lifetimes.get(region, (clock,))[0], clock
        entry = clock
        for inner in node.blocks:
            clock = _measure(inner, clock, lifetimes)
        if node.op == "loop":
            lifetimes |= {each: (first, clock) for each, (first, last) in lifetimes.items() if first <= entry < last}
    return clock


def _allocate(lifetimes: dict[SharedRegion, tuple[int, int]]) -> dict[SharedRegion, int]:
    """First fit, the largest region first."""
    offsets: dict[SharedRegion, int] = {}
    for region in sorted(lifetimes, key=lambda each: -each.memory.attr):
        (first, last), offset = lifetimes[region], 0
        for other in sorted(offsets, key=offsets.__getitem__):
            rival = (
                other.memory.dtype is region.memory.dtype
                and lifetimes[other][0] <= last
                and first <= lifetimes[other][1]
            )
            if rival and offsets[other] < offset + region.memory.attr:
                offset = max(offset, offsets[other] + other.memory.attr)
                offset += -offset % region.alignment
        offsets[region] = offset
    return offsets


class _Pending(NamedTuple):
    """What has been read and written since the last barrier, and read since the last fence."""

    reads: frozenset[object] = frozenset()
    writes: frozenset[object] = frozenset()
    #: A read may be unfinished after a barrier. It is ordered before threads' writes, but not before a copy's.
    unfenced: frozenset[object] = frozenset()

    def joined(self, *others: _Pending) -> _Pending:
        return _Pending(*(own.union(*rest) for own, *rest in zip(self, *others)))


class _Barriers:
    def __init__(self, offsets: dict[SharedRegion, int], fences: bool) -> None:
        self._offsets, self._fences = offsets, fences

    def _overlap(self, a: object, b: object) -> bool:
        if not (isinstance(a, SharedRegion) and isinstance(b, SharedRegion)) or a.memory.dtype is not b.memory.dtype:
            return a is b
        return bool(-a.memory.attr < self._offsets[a] - self._offsets[b] < b.memory.attr)

    def _conflicts(self, touch: Node, pending: _Pending) -> bool:
        reads, writes, claims, _ = touch.attr
        # A barrier separates this write from the last reads of the same half.
        older = pending.reads.difference(
            each for each in writes if isinstance(each, SharedRegion) and each.is_double_buffered
        )
        pairs = ((reads, pending.writes), ((*writes, *claims), older | pending.writes), (claims, pending.unfenced))
        return any(self._overlap(a, b) for new, old in pairs for a in new for b in old)

    def block(self, block: Block, pending: _Pending, breaks: list[_Pending]) -> _Pending:
        """Add barriers to a block. What is pending at each `break` is appended to `breaks`."""
        result: Block = []
        for node in block:
            touches = [node] if node.op == "touch" else self._leading(node) if node.op == "loop" else []
            if any(self._conflicts(each, pending) for each in touches):
                result.append(Node("barrier", trace=node.trace))
            if node.op == "barrier" or (result and result[-1].op == "barrier"):
                written = any(isinstance(each, SharedRegion) for each in pending.writes)
                overtaken = any(self._overlap(a, b) for each in touches for a in each.attr[2] for b in pending.unfenced)
                at = len(result) - (node.op != "barrier")
                fenced = bool(at) and result[at - 1].op == "fence_async"
                if self._fences and (written or overtaken) and not fenced:
                    result.insert(at, Node("fence_async"))
                pending = _Pending(unfenced=frozenset() if fenced or written or overtaken else pending.unfenced)
            result.append(node)
            if node.op == "touch":
                reads, writes, claims, _ = node.attr
                pending = pending.joined(
                    _Pending(frozenset((*reads, *claims)), frozenset(writes), frozenset(reads if self._fences else ()))
                )
            elif node.op == "if":
                then, otherwise = (self.block(side, pending, breaks) for side in node.blocks)
                pending = then.joined(otherwise)
            elif node.op == "loop":
                pending = self._loop(node.blocks[0], pending)
            elif node.op == "break":
                breaks.append(pending)
        block[:] = result
        return pending

    def _leading(self, loop: Node) -> list[Node]:
        """A loop's touches up to its first barrier. One barrier before the loop is cheaper than one in it."""
        found = []
        for node in walk(loop.blocks[0]):
            if node.op == "barrier":
                break
            found += [node] * (node.op == "touch")
        return found

    def _loop(self, body: Block, pending: _Pending) -> _Pending:
        while True:
            breaks: list[_Pending] = []
            again = pending.joined(self.block(body, pending, breaks))
            if again == pending:
                return _Pending().joined(*breaks)
            pending = again
