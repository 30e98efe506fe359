"""Plans memory by liveness: temporaries whose lives do not meet share a buffer, whatever their sizes."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import attrs

from ext import dtypes
from ext.backend.device import Device
from ext.backend.layout import Layout
from ext.dispatch import memory
from ext.dispatch.tensor import Storage
from ext.graph.steps import Slot

#: A buffer up to this size is kept between calls. Filling a larger one takes longer than allocating it.
MAX_KEPT_BYTES = 1 << 20
_ALIGNMENT = 512


@attrs.define(eq=False)
class ReusedBuffer:
    """One buffer, which is as large as the largest slot that it serves."""

    largest: Slot

    @property
    def nbytes(self) -> int:
        """Its size."""
        return self.largest.nbytes


def planned(uses: Sequence[Sequence[Slot]], is_temporary: Callable[[Slot], bool]) -> dict[Slot, ReusedBuffer]:
    """A buffer for each temporary, given the slots of each step. It is the best free fit, or the largest, grown."""
    last = {slot: position for position, slots in enumerate(uses) for slot in slots}
    free: dict[Any, list[ReusedBuffer]] = defaultdict(list)
    found: dict[Slot, ReusedBuffer] = {}
    for position, slots in enumerate(uses):
        pools = {slot: free[slot.device, slot.nbytes > MAX_KEPT_BYTES] for slot in slots if is_temporary(slot)}
        for slot, pool in pools.items():
            if slot not in found:
                at = min(bisect.bisect_left(pool, slot.nbytes, key=lambda each: each.nbytes), len(pool) - 1)
                found[slot] = buffer = pool.pop(at) if pool else ReusedBuffer(slot)
                buffer.largest = max(buffer.largest, slot, key=lambda each: each.nbytes)
        for slot, pool in pools.items():
            if last[slot] == position:
                bisect.insort(pool, found[slot], key=lambda each: each.nbytes)
    return found


def packed(uses: Sequence[Sequence[Slot]], slots: Collection[Slot]) -> tuple[dict[Slot, int], int]:
    """An offset for each of some slots, and the bytes that they need. Each takes the smallest gap that holds it."""
    last = {slot: position for position, used in enumerate(uses) for slot in used}
    sizes = {slot: -(-slot.nbytes // _ALIGNMENT) * _ALIGNMENT for slot in slots}
    offsets, gaps, end = dict[Slot, int](), [(0, 1 << 62)], 0  # each gap's start and stop, in order
    for position, used in enumerate(uses):
        own = [slot for slot in dict.fromkeys(used) if slot in sizes]
        for slot in (slot for slot in own if slot not in offsets):
            _, at = min((stop - start, n) for n, (start, stop) in enumerate(gaps) if stop - start >= sizes[slot])
            offsets[slot], stop = gaps[at]
            start = offsets[slot] + sizes[slot]
            gaps[at : at + 1], end = [(start, stop)] * (start < stop), max(end, start)
        for slot in (slot for slot in own if last[slot] == position):
            start, stop = offsets[slot], offsets[slot] + sizes[slot]
            at = bisect.bisect_left(gaps, (start, stop))
            stop = gaps.pop(at)[1] if gaps[at][0] == stop else stop
            if at and gaps[at - 1][1] == start:
                start = gaps.pop(at := at - 1)[0]
            gaps.insert(at, (start, stop))
    return offsets, end


class Arena(Storage):
    """The large temporaries of one device, as parts of one allocation that lasts for a call.

    A pool usually gives it the same address each time, so a recording that holds addresses needs no update.
    """

    __slots__ = ("device", "_layout", "_views")

    def __init__(self, device: Device, nbytes: int) -> None:
        super().__init__(None)
        self.device, self._layout = device, Layout.of((nbytes,), dtypes.uint8)
        #: The buffers that this call has made of its spans.
        self._views: dict[tuple[int, int], Any] = {}

    def part(self, start: int, nbytes: int) -> Storage:
        """Some of its bytes, in whichever call is running."""
        return _Part(self, (start, nbytes))

    def view(self, span: tuple[int, int]) -> Any:
        """The buffer of a part, given its start and size, during this call."""
        if (found := self._views.get(span)) is None:
            engine = self.device.engine
            found = self._views[span] = engine.import_memory(
                engine.address(self.buffer) + span[0], span[1], self.buffer
            )
        return found

    def open(self) -> None:
        """Allocate it for a call."""
        self.buffer = memory.allocate(self.device, self._layout)._storage.buffer

    def close(self) -> None:
        """Free it."""
        self.buffer, self._views = None, {}


class _Part(Storage):
    __slots__ = ("_arena", "_span")

    def __init__(self, arena: Arena, span: tuple[int, int]) -> None:
        self._arena, self._span = arena, span
        self.version, self.rewritten, self.kept = 0, 0, None

    @property
    def buffer(self) -> Any:
        return self._arena.view(self._span)
