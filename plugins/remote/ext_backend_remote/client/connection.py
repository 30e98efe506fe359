"""One session's traffic: requests are queued, sent in batches by one thread, and answered through another."""

from __future__ import annotations

import atexit
import contextlib
import os
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

from ext.errors import RemoteError, ResourceLimit
from ext_backend_remote import protocol
from ext_backend_remote.failures import error_of
from ext_backend_remote.protocol import Failure, Free, Request, encode

# A request that nobody waits for is delayed this long, so that others can share its frame.
_LINGER_SECONDS = 0.001
_BATCH_BYTES = 1 << 16
# A caller may run ahead of the transport by twice this.
_WINDOW_BYTES = 1 << 20

#: What a reply's reader returns while it expects more of them.
MORE = object()


class Link(Protocol):
    """A transport of frames, reliable and in order."""

    def exchange(self, frames: Iterator[bytes]) -> Iterator[bytes]:
        """Send frames from another thread, as they come, and give the replies. A loss raises `RemoteError`."""

    def close(self) -> None:
        """Hang up."""


class Traffic(NamedTuple):
    """What a connection has carried."""

    round_trips: int
    frames_sent: int
    bytes_sent: int
    bytes_received: int


class _Frame(NamedTuple):
    """A request that is too large to be worth batching."""

    data: bytes


class Connection:
    """Any thread may use it. Once it is lost, every pending and later call raises the first cause."""

    def __init__(self, link: Link, name: str) -> None:
        self.name = name
        #: For each thread, a callback that sees each request that the thread sends.
        self.listeners: dict[int, Callable[[Request], None]] = {}
        self._link = link
        self._process = os.getpid()
        self._outbox: deque[bytes | _Frame | threading.Event] = deque()
        # Its `put` is safe in a finalizer. True means that somebody is waiting.
        self._wake: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._woken = False
        self._waiting: deque[tuple[Future[Any], Callable[[Any], Any]]] = deque()
        self._lock = threading.Lock()
        self._lost: str | None = None
        self._window = 0
        self._last_mark: threading.Event | None = None
        self._round_trips = self._frames_sent = self._bytes_sent = self._bytes_received = 0
        self._receiver = threading.Thread(target=self._receive, name=f"ext {name}", daemon=True)
        self._receiver.start()
        _connections.add(self)

    def traffic(self) -> Traffic:
        """The counts so far."""
        return Traffic(self._round_trips, self._frames_sent, self._bytes_sent, self._bytes_received)

    def post(self, request: Request) -> None:
        """Queue a request that has no answer. It waits only while the transport is far behind."""
        if self._lost:
            raise RemoteError(self._lost)
        if self.listeners:
            self._show(request)
        data = encode(request)
        self._outbox.append(data if len(data) < _BATCH_BYTES else _Frame(_checked(protocol.frame_of([data]))))
        if not self._woken:
            self._woken = True
            self._wake.put(False)
        self._window += len(data)
        if self._window > _WINDOW_BYTES:
            self._throttle()

    def post_frame(self, data: bytes) -> None:
        """As `post`, for a whole frame."""
        if self._lost:
            raise RemoteError(self._lost)
        if threading.get_ident() in self.listeners:
            for request in protocol.decode_requests(data):
                self._show(request)
        self._outbox.append(_Frame(data))
        self._wake.put(True)
        self._window += len(data)
        if self._window > _WINDOW_BYTES:
            self._throttle()

    def free(self, handle: int) -> None:
        """Queue a `Free`. It takes no lock and raises nothing, since any allocation in any thread may cause it."""
        if not self._lost:
            if self.listeners:
                self._show(Free(handle))
            self._outbox.append(encode(Free(handle)))
            if not self._woken:
                self._woken = True
                self._wake.put(False)

    def request(self, request: Request, read: Callable[[Any], Any]) -> Future[Any]:
        """Send a request now. The future gets a `Failure`, or what `read` makes of the reply in another thread."""
        self._show(request)
        data, future = encode(request), Future[Any]()
        item = data if len(data) < _BATCH_BYTES else _Frame(_checked(protocol.frame_of([data])))
        future.set_running_or_notify_cancel()  # its reply will come, even if the caller stops waiting
        with self._lock:
            if self._lost:
                raise RemoteError(self._lost)
            self._round_trips += 1
            self._waiting.append((future, read))
            self._outbox.append(item)
        self._wake.put(True)
        return future

    def ask(self, request: Request, read: Callable[[Any], Any]) -> Any:
        """Send a request, and wait for what `read` makes of its reply."""
        return self.opened(self.request(request, read).result())

    def opened(self, outcome: Any) -> Any:
        """The value in a request's future. A failure is raised."""
        if isinstance(outcome, Failure):
            raise error_of(outcome, self.name)
        return outcome

    def flush(self) -> None:
        """Wait until the transport has taken all that is queued."""
        self._await(self._mark())

    def close(self) -> None:
        """Hang up. The server frees all that the session holds."""
        if os.getpid() == self._process:
            self._lose(f"the connection to {self.name} has been closed")
            self._receiver.join(timeout=5)

    def _show(self, request: Request) -> None:
        if listener := self.listeners.get(threading.get_ident()):
            listener(request)

    def _mark(self) -> threading.Event:
        mark = threading.Event()
        self._outbox.append(mark)
        self._wake.put(True)
        return mark

    def _await(self, mark: threading.Event) -> None:
        while not self._lost and not mark.wait(0.1):
            pass
        if self._lost:
            raise RemoteError(self._lost)

    def _throttle(self) -> None:
        self._window = 0
        previous, self._last_mark = self._last_mark, self._mark()
        if previous:
            self._await(previous)

    def _frames(self) -> Iterator[bytes]:
        while not self._lost:
            if not self._wake.get():
                with contextlib.suppress(queue.Empty):
                    self._wake.get(timeout=_LINGER_SECONDS)
            self._woken = False
            for frame in self._drain():
                self._frames_sent += 1
                self._bytes_sent += len(frame)
                yield frame

    def _drain(self) -> Iterator[bytes]:
        outbox, size = self._outbox, 0
        batch: list[bytes] = []
        while outbox and not self._lost:
            item = outbox.popleft()
            if isinstance(item, bytes):
                batch.append(item)
                size += len(item)
                if size < _BATCH_BYTES and len(batch) < protocol.MAX_FRAME_REQUESTS:
                    continue
            if batch:
                yield protocol.frame_of(batch)
                batch, size = [], 0
            if isinstance(item, _Frame):
                yield item.data
            elif isinstance(item, threading.Event):
                item.set()
        if batch:
            yield protocol.frame_of(batch)

    def _receive(self) -> None:
        cause = "the server ended the session"
        try:
            for frame in self._link.exchange(self._frames()):
                self._bytes_received += len(frame)
                self._deliver(protocol.decode_reply(frame))
        except RemoteError as error:
            cause = str(error)
        except Exception as error:
            cause = f"the server broke the protocol ({type(error).__name__}: {error})"
        self._lose(f"{self.name}: {cause}")

    def _deliver(self, reply: protocol.Reply) -> None:
        future, read = self._waiting[0]
        outcome = reply if isinstance(reply, Failure) else read(reply)
        if outcome is not MORE:
            with self._lock:
                if not self._lost:
                    self._waiting.popleft()
                    future.set_result(outcome)

    def _lose(self, message: str) -> None:
        with self._lock:
            if self._lost:
                return
            self._lost = message
            while self._waiting:
                self._waiting.popleft()[0].set_exception(RemoteError(message))
        self._wake.put(True)
        self._link.close()


def _checked(frame: bytes) -> bytes:
    if len(frame) > protocol.MAX_FRAME_BYTES:
        raise ResourceLimit(
            f"a message to a remote device has {len(frame)} bytes, and may have {protocol.MAX_FRAME_BYTES}; "
            "pass large data as tensors"
        )
    return frame


_connections: weakref.WeakSet[Connection] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    # The transports' threads must not be inside their native code when the interpreter ends.
    for connection in list(_connections):
        connection.close()
