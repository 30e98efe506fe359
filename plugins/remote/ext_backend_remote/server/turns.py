"""Clients take turns on a device, an op at a time, so that its one report of bad indices reaches the right client."""

from __future__ import annotations

import asyncio
import selectors
import threading
from collections.abc import Callable, Sequence
from typing import Any

import ext
from ext import serving

_locks: dict[ext.Device, threading.Lock] = {}


class Turn:
    """One session's hold on a device, as a context. An async op lets go of it while it waits."""

    def __init__(self, device: ext.Device) -> None:
        self._device = device
        self._lock = _locks.setdefault(device, threading.Lock())
        self._reported: list[Exception] = []

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._collect()
        self._lock.release()

    def run(self, entry: Callable[..., Any], args: Sequence[Any], is_async: bool) -> Any:
        """Call an op, inside the context. An error that its kernels report is raised ahead of any that it caused."""
        self._reported.clear()
        try:
            if not is_async:
                return entry(self._device, *args)
            with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(_Yielding(self))) as runner:
                return runner.run(entry(self._device, *args))
        finally:
            self._collect()
            if self._reported:
                raise self._reported.pop(0)

    def _collect(self) -> None:
        try:
            serving.raise_reported(self._device)
        except Exception as error:
            self._reported.append(error)


class _Yielding(selectors.DefaultSelector):
    def __init__(self, turn: Turn) -> None:
        super().__init__()
        self._turn = turn

    def select(self, timeout: float | None = None) -> Any:
        self._turn.__exit__()
        try:
            return super().select(timeout)
        finally:
            self._turn.__enter__()
