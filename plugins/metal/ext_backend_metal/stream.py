"""Batches a queue's commands into command buffers, and reports how those ended."""

from __future__ import annotations

from collections import deque
from typing import Any

import Metal  # type: ignore[import-not-found]

from ext.errors import DeviceError, OutOfMemory

_BATCH_COMMANDS = 64
_BATCH_BYTES = 64 << 20  # of staging buffers, which a command buffer keeps until it is released
_MAX_IN_FLIGHT = 8


class Stream:
    """Commands run in order: an encoder's dispatches are serial, and Metal tracks hazards between encoders.

    A command buffer retains what it uses. Call every method under the engine's lock and an autorelease pool.
    """

    def __init__(self, queue: Any) -> None:
        self._queue = queue
        self._open: Any = None
        self._encoder: Any = None
        self._commands = self._bytes = 0
        self._in_flight: deque[Any] = deque()

    @property
    def idle(self) -> bool:
        """Whether all work is known to be done."""
        return self._open is None and not self._in_flight

    def compute_encoder(self) -> Any:
        """Where the next dispatch goes; call `count` after it."""
        if self._encoder is None:
            self._encoder = _required(self._command_buffer().computeCommandEncoder(), "a compute encoder")
        return self._encoder

    def copy(self, source: Any, offset: int, target: Any, nbytes: int) -> None:
        """Queue a copy to the start of `target`. On macOS `offset` and `nbytes` must be multiples of 4."""
        self._end_encoding()
        blit = _required(self._command_buffer().blitCommandEncoder(), "a blit encoder")
        try:
            blit.copyFromBuffer_sourceOffset_toBuffer_destinationOffset_size_(source, offset, target, 0, nbytes)
        finally:
            blit.endEncoding()
        self._bytes += nbytes
        self.count()

    def count(self) -> None:
        """Note one more command, and submit the batch if that fills it."""
        self._commands += 1
        if self._commands >= _BATCH_COMMANDS or self._bytes >= _BATCH_BYTES:
            self._commit()
            self._wait(_MAX_IN_FLIGHT)

    def finish(self) -> None:
        """Submit everything and wait for it."""
        self._commit()
        self._wait(0)

    def _command_buffer(self) -> Any:
        if self._open is None:
            self._open = _required(self._queue.commandBuffer(), "a command buffer")
        return self._open

    def _end_encoding(self) -> None:
        if self._encoder is not None:
            self._encoder.endEncoding()
            self._encoder = None

    def _commit(self) -> None:
        if self._open is not None:
            self._end_encoding()
            self._open.commit()
            self._in_flight.append(self._open)
            self._open, self._commands, self._bytes = None, 0, 0

    def _wait(self, remaining: int) -> None:
        errors = []
        while len(self._in_flight) > remaining:
            self._in_flight[0].waitUntilCompleted()
            done = self._in_flight.popleft()
            if done.status() == Metal.MTLCommandBufferStatusError:
                errors.append(done.error())
        if errors:
            kind = OutOfMemory if errors[0].code() == Metal.MTLCommandBufferErrorOutOfMemory else DeviceError
            raise kind(f"metal: queued work failed, and its results are lost: {errors[0].localizedDescription()}")


def _required(made: Any, what: str) -> Any:
    if made is None:
        raise DeviceError(f"metal: the driver could not make {what}")
    return made
