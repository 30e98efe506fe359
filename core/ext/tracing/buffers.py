"""Plans memory by liveness: temporaries whose lives do not meet share a buffer, whatever their sizes."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from ext.tracing.steps import Slot

#: A buffer up to this size is kept between calls. Filling a larger one takes longer than allocating it.
MAX_KEPT_BYTES = 1 << 20


@attrs.define(eq=False)
class Shared:
    """One buffer, which is as large as the largest slot that it serves."""

    largest: Slot

    @property
    def nbytes(self) -> int:
        """Its size."""
        return _size(self.largest)


def _size(slot: Slot) -> int:
    return slot.whole.nbytes if slot.whole else 0


def planned(uses: Sequence[Sequence[Slot]], is_temporary: Callable[[Slot], bool]) -> dict[Slot, Shared]:
    """A buffer for each temporary, given the slots of each step. It is the best free fit, or the largest, grown."""
    last = {slot: position for position, slots in enumerate(uses) for slot in slots}
    free: dict[Any, list[Shared]] = defaultdict(list)
    found: dict[Slot, Shared] = {}
    for position, slots in enumerate(uses):
        pools = {slot: free[slot.device, _size(slot) > MAX_KEPT_BYTES] for slot in slots if is_temporary(slot)}
        for slot, pool in pools.items():
            if slot not in found:
                at = min(bisect.bisect_left(pool, _size(slot), key=lambda each: each.nbytes), len(pool) - 1)
                found[slot] = buffer = pool.pop(at) if pool else Shared(slot)
                buffer.largest = max(buffer.largest, slot, key=_size)
        for slot, pool in pools.items():
            if last[slot] == position:
                bisect.insort(pool, found[slot], key=lambda each: each.nbytes)
    return found
