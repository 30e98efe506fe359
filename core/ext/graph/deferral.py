"""While a function is traced, its tensors get no memory and its kernels do not run until something needs their values.

Usually nothing does, and the first call runs only the fused program.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ext.backend.device import Device
from ext.backend.layout import Layout
from ext.dispatch import memory, watching
from ext.dispatch.tensor import Storage


class Deferred(Storage):
    """Asking for its buffer calls `flush`, which runs the steps that wait, if any of them has touched it."""

    __slots__ = ("made", "flush", "_device", "_whole")

    def __init__(self, device: Device, whole: Layout) -> None:
        self._device, self._whole = device, whole
        self.version, self.rewritten, self.kept = 0, 0, None
        #: The storage that holds its buffer, once it has one.
        self.made: Storage | None = None
        self.flush: Callable[[], None] | None = None

    def allocated(self) -> Storage:
        """`made`, with uninitialised memory if there is none yet."""
        if self.made is None:
            with watching.only():
                self.made = memory.allocate(self._device, self._whole)._storage
        return self.made

    @property
    def identity(self) -> int:
        return self.made.identity if self.made else id(self)

    @property
    def buffer(self) -> Any:
        if self.flush:
            self.flush()
        return self.allocated().buffer
