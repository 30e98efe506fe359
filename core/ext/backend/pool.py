"""A pool of device memory in size classes, for engines whose driver has none."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

M = TypeVar("M")


class Pooled(Generic[M]):
    """A buffer from a pool. Its memory goes back there when the last reference to it goes."""

    __slots__ = ("memory", "nbytes", "_returned", "__weakref__")

    def __init__(self, memory: M, nbytes: int, returned: Callable[[tuple[M, int]], None]) -> None:
        self.memory = memory
        self.nbytes = nbytes
        self._returned = returned

    def __del__(self) -> None:
        self._returned((self.memory, self.nbytes))


class Pool(Generic[M]):
    """Reuses memory at once, which is safe on one in-order queue. Call it under the engine's lock.

    A buffer can die at any moment and in any thread, so dying only appends to a queue, which the next call drains.
    `destroy` must not free memory that queued work still uses. Memory must not free itself in a `__del__` of its own,
    which runs together with its buffer's when both die in a reference cycle.
    """

    def __init__(
        self,
        create: Callable[[int], M],
        destroy: Callable[[M], None],
        *,
        max_spare_bytes: int = 1 << 30,
        max_buffer_bytes: int = 1 << 62,
    ) -> None:
        self._create = create
        self._destroy = destroy
        self._max_spare_bytes = max_spare_bytes
        self._max_buffer_bytes = max_buffer_bytes
        self._returned: deque[tuple[M, int]] = deque()
        self._spare: dict[int, list[M]] = {}  # the class that was used longest ago comes first
        self._spare_bytes = self._used_bytes = 0

    def allocate(self, nbytes: int) -> Pooled[M]:
        """A buffer of at least `nbytes`: a multiple of 256, with four classes to each doubling."""
        step = max(256, 1 << max(nbytes.bit_length() - 3, 0))
        size = max(nbytes, min(-(-nbytes // step) * step, self._max_buffer_bytes), 256)
        if self._returned:
            self._drain()
        spare = self._spare.get(size)
        if spare:
            memory = spare.pop()
            self._spare_bytes -= size
        else:
            self._shrink(self._max_spare_bytes)
            memory = self._create(size)
        self._used_bytes += size
        return Pooled(memory, size, self._returned.append)

    def bytes_in_use(self) -> int:
        """The size of the buffers that are alive."""
        self._drain()
        return self._used_bytes

    def trim(self) -> None:
        """Destroy all spare memory."""
        self._drain()
        self._shrink(0)

    def _drain(self) -> None:
        while self._returned:
            memory, size = self._returned.popleft()
            spare = self._spare[size] = self._spare.pop(size, [])
            spare.append(memory)
            self._spare_bytes += size
            self._used_bytes -= size

    def _shrink(self, limit: int) -> None:
        while self._spare_bytes > limit:
            size = next(iter(self._spare))
            for memory in self._spare.pop(size):
                self._spare_bytes -= size
                self._destroy(memory)
