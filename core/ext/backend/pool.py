"""A pool of device memory in size classes, for engines whose driver has none."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

M = TypeVar("M")


class Pooled(Generic[M]):
    """A buffer from a pool. Its memory goes back there when the last reference to it goes.

    >>> buffer: ext.backend.Pooled = ext.backend.Pool(bytearray, bytearray.clear).allocate(100)
    >>> buffer.nbytes, type(buffer.memory)
    (256, <class 'bytearray'>)
    """

    __slots__ = ("memory", "nbytes", "__weakref__")

    def __init__(self, memory: M, nbytes: int) -> None:
        self.memory = memory
        self.nbytes = nbytes


class Pool(Generic[M]):
    """Reuses memory at once, which is safe on one in-order queue. Call it under the engine's lock.

    A buffer can die at any moment and in any thread, so dying only appends to a queue, which the next call drains.
    That runs no Python, which would swallow a Ctrl-C, and no call comes between a change and its count.
    `destroy` must not free memory that queued work still uses.

    >>> pool = ext.backend.Pool(create=bytearray, destroy=bytearray.clear)
    >>> buffer = pool.allocate(1000)
    >>> pool.bytes_in_use()
    1024
    >>> del buffer
    >>> pool.bytes_in_use()
    0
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
        self._lent: dict[weakref.ref[Pooled[M]], tuple[M, int]] = {}
        self._returned: deque[weakref.ref[Pooled[M]]] = deque()
        self._spare: dict[int, list[M]] = {}  # the class that was used longest ago comes first
        self._spare_bytes = self._used_bytes = 0

    def allocate(self, nbytes: int) -> Pooled[M]:
        """A buffer of at least `nbytes`: a multiple of 256, with four classes to each doubling."""
        step = max(256, 1 << max(nbytes.bit_length() - 3, 0))
        size = max(nbytes, min(-(-nbytes // step) * step, self._max_buffer_bytes), 256)
        if self._returned:
            self._drain()
        spare = self._spare.get(size)
        if not spare:
            self._shrink(self._max_spare_bytes)
            spare = self._spare[size] = [self._create(size)]
            self._spare_bytes += size
        pooled = Pooled(spare[-1], size)
        self._lent[weakref.ref(pooled, self._returned.append)] = spare[-1], size
        del spare[-1]
        self._spare_bytes -= size
        self._used_bytes += size
        return pooled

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
            reference = self._returned[0]
            if reference in self._lent:
                memory, size = self._lent[reference]
                spare = self._spare.setdefault(size, [])
                del self._lent[reference], self._spare[size]
                spare += [memory]
                self._spare[size] = spare
                self._spare_bytes += size
                self._used_bytes -= size
            del self._returned[0]

    def _shrink(self, limit: int) -> None:
        while self._spare_bytes > limit:
            size, spare = next(iter(self._spare.items()))
            while spare:
                memory = spare[-1]
                del spare[-1]
                self._spare_bytes -= size
                self._destroy(memory)
            del self._spare[size]
