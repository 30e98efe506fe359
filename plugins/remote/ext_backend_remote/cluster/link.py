"""Frames as calls of a Ray actor."""

from __future__ import annotations

import queue
import threading
from collections.abc import Iterator
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from ext.errors import RemoteError
from ext_backend_remote.cluster.worker import summary

_MAX_IN_FLIGHT = 64
_POLL_SECONDS = 0.25  # closing must be noticed while a call is out


class ActorLink:
    """The transport to one worker. Closing it ends the worker."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._room = threading.Semaphore(_MAX_IN_FLIGHT)
        self._closed = False

    def exchange(self, frames: Iterator[bytes]) -> Iterator[bytes]:
        threading.Thread(target=self._send, args=(frames,), name="ext pool", daemon=True).start()
        while (call := self._calls.get()) is not None:
            yield from self._replies(call)
            self._room.release()
        raise RemoteError("Ray has been shut down, and the pool's tensors with it")

    def close(self) -> None:
        self._closed = True
        self._calls.put(None)
        self._room.release()
        if ray.is_initialized():
            ray.kill(self._actor)

    def _send(self, frames: Iterator[bytes]) -> None:
        try:
            for frame in frames:
                self._room.acquire()
                if self._closed or not ray.is_initialized():  # a call would start a new cluster
                    break
                self._calls.put(self._actor.feed.remote(frame))
        finally:
            self._calls.put(None)

    def _replies(self, call: Any) -> list[bytes]:
        while not self._closed and ray.is_initialized():
            try:
                replies: list[bytes] = ray.get(call, timeout=_POLL_SECONDS)
            except GetTimeoutError:
                continue
            except RayError as error:
                raise RemoteError(f"the worker is lost, and its tensors with it ({summary(error)})") from None
            return replies
        return []
