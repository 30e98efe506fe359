"""Plans memory by liveness: temporaries whose lives do not meet share a buffer, whatever their sizes."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from ext import dtypes
from ext.backend.layout import Layout
from ext.backend.opened import Device
from ext.dispatch import memory
from ext.dispatch.tensor import Storage
from ext.tracing.steps import Slot

#: A buffer up to this size is kept between calls. Filling a larger one takes longer than allocating it.
MAX_KEPT_BYTES = 1 << 20
_ALIGNMENT = 512


@attrs.define(eq=False)
class Shared:
    """One buffer, which is as large as the largest slot that it serves."""

    largest: Slot

    @property
    def nbytes(self) -> int:
        """Its size."""
        return self.largest.nbytes


def planned(uses: Sequence[Sequence[Slot]], is_temporary: Callable[[Slot], bool]) -> dict[Slot, Shared]:
    """A buffer for each temporary, given the slots of each step. It is the best free fit, or the largest, grown."""
    last = {slot: position for position, slots in enumerate(uses) for slot in slots}
    free: dict[Any, list[Shared]] = defaultdict(list)
    found: dict[Slot, Shared] = {}
    for position, slots in enumerate(uses):
        pools = {slot: free[slot.device, slot.nbytes > MAX_KEPT_BYTES] for slot in slots if is_temporary(slot)}
        for slot, pool in pools.items():
            if slot not in found:
                at = min(bisect.bisect_left(pool, slot.nbytes, key=lambda each: each.nbytes), len(pool) - 1)
                found[slot] = buffer = pool.pop(at) if pool else Shared(slot)
                buffer.largest = max(buffer.largest, slot, key=lambda each: each.nbytes)
        for slot, pool in pools.items():
            if last[slot] == position:
                bisect.insort(pool, found[slot], key=lambda each: each.nbytes)
    return found


class Arena:
    """The large buffers of one device, as parts of one allocation that lasts for a call.

    A pool usually gives it the same address each time, so a recording that holds addresses needs no update.
    """

    def __init__(self, device: Device) -> None:
        self.device, self.nbytes = device, 0
        #: The allocation during a call, and the buffers that have been cut from it.
        self.whole: Any = None
        self.cut: dict[int, Any] = {}

    def part(self, nbytes: int) -> Storage | None:
        """Make room for one more buffer, if one allocation can hold that too."""
        start = -(-self.nbytes // _ALIGNMENT) * _ALIGNMENT
        if start + nbytes > self.device.properties.max_buffer_bytes:
            return None
        self.nbytes = start + nbytes
        return _Part(self, start, nbytes)

    def open(self) -> Storage:
        """Allocate it for a call."""
        storage = memory.allocate(self.device, Layout.of((self.nbytes,), dtypes.uint8))._storage
        self.whole, self.cut = storage.buffer, {}
        return storage

    def close(self) -> None:
        """Let go of it."""
        self.whole, self.cut = None, {}


class _Part(Storage):
    __slots__ = ("_arena", "_start", "_nbytes")

    def __init__(self, arena: Arena, start: int, nbytes: int) -> None:
        self._arena, self._start, self._nbytes = arena, start, nbytes
        self.version, self.rewritten, self.kept = 0, 0, None

    @property
    def buffer(self) -> Any:
        arena = self._arena
        if (found := arena.cut.get(self._start)) is None:
            engine = arena.device.engine
            start = engine.address(arena.whole) + self._start
            found = arena.cut[self._start] = engine.import_memory(start, self._nbytes, arena.whole)
        return found
