"""Stores a sequence of requests on the server, so that one message can replay them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

from ext_backend_remote import protocol
from ext_backend_remote.client.connection import Connection
from ext_backend_remote.client.handles import Handle, new_number
from ext_backend_remote.protocol import Allocate, Call, Free, Keep, Load, Repeat, Request, Run, Write

_MAX_BYTES = protocol.MAX_FRAME_BYTES - 64  # the rest of a `Keep` and of its frame


class _Capture:
    """What one thread sends during a run."""

    def __init__(self) -> None:
        self.requests: list[Request] = []
        #: The handles that it has made and not freed.
        self.made: set[int] = set()
        #: Whether every such run must be sent in full.
        self.hopeless = False
        self._written = 0

    def see(self, request: Request) -> None:
        match request:
            case Allocate():
                self.made.add(request.handle)
            case Call():
                self.made.update(request.outputs)
            case Free() if request.handle in self.made:
                self.made.remove(request.handle)
            case Free():  # the garbage collector may drop anything here
                return
            case Write() if self._written + len(request.data) <= _MAX_BYTES:
                self._written += len(request.data)
                request = Write(request.handle, request.offset, memoryview(bytes(request.data)))
            case Run() | Load():
                pass
            case _:
                self.hopeless = True
        if not self.hopeless:
            self.requests.append(request)


class _Kept(Handle):
    __slots__ = ("results", "_sizes")

    def __init__(self, connection: Connection, results: int, nbytes: int, sizes: dict[int, int]) -> None:
        super().__init__(connection, new_number())
        self.results, self._sizes = results, sizes
        sizes[self.number] = nbytes

    def __del__(self) -> None:
        super().__del__()
        self._sizes.pop(self.number, None)  # only now, so that the server never holds more than is counted here


class Repeater:
    """One connection's sequences. Work that cannot be kept, or that there is no room for, is sent in full."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sizes: dict[int, int] = {}
        self._lock = threading.Lock()

    def repeat(self, memo: dict[Any, Any], buffers: Sequence[Any], run: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        """As `Engine.repeat`. The memo holds the sequence, or None if there will never be one."""
        connection, thread = self._connection, threading.get_ident()
        if thread in connection.listeners:  # the outer sequence includes this work
            return run()
        if kept := memo.get(self):
            results = [Handle(connection, new_number()) for _ in range(kept.results)]
            connection.post(Repeat(kept.number, [each.number for each in (*buffers, *results)]))
            return results
        if self in memo:
            return run()
        capture = _Capture()
        try:
            connection.listeners[thread] = capture.see
            made = run()
        finally:
            connection.listeners.pop(thread, None)
        self._keep(memo, capture, buffers, made)
        return made

    def _keep(self, memo: dict[Any, Any], capture: _Capture, buffers: Sequence[Any], results: Sequence[Any]) -> None:
        connection, handles = self._connection, [*buffers, *results]
        if capture.hopeless or not all(isinstance(each, Handle) and each.connection is connection for each in handles):
            memo[self] = None
            return
        numbers = [each.number for each in handles]
        # Temporaries have the same numbers in every repeat, so none may outlive it. A later run finds its caches full.
        outlived = capture.made != set(numbers[len(buffers) :]) or Load in map(type, capture.requests)
        if outlived or len(set(numbers)) < len(numbers):
            return
        script = protocol.encode((numbers, capture.requests))
        if len(script) > _MAX_BYTES:
            memo[self] = None
            return
        with self._lock:
            sizes = self._sizes.copy()
            if not protocol.may_keep(len(sizes) + 1, sum(sizes.values()) + len(script)):
                return
            kept = _Kept(connection, len(results), len(script), self._sizes)
        connection.post(Keep(kept.number, script))
        memo[self] = kept
