"""A device with a running engine, and the set of those that are open."""

from __future__ import annotations

import pkgutil
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from ext.backend.contract import DeviceInfo
from ext.backend.engine import Engine
from ext.backend.plugins import registry
from ext.cache import Memo
from ext.errors import BackendUnavailable


class _Reports(threading.local):
    """The errors that one thread's kernels report on one device."""

    #: Raises what they have reported; set while there may be something to report.
    check: Callable[[], None] | None = None
    #: Where they write it.
    buffer: Any = None


class Device:
    """One device with a running engine. Get it from `ext.device`; equal devices are one object.

    >>> device: ext.Device = ext.device("ndarray")
    >>> device.backend, device.index
    ('ndarray', 0)
    >>> ext.zeros(2, device=device).device is device
    True
    """

    def __init__(self, backend: str, index: int, info: DeviceInfo, engine: Engine, address: str | None = None) -> None:
        self.backend = backend
        #: Its key in each op's rows of the table.
        self.row = backend
        #: The call of `ext.vmap` or `ext.jvp` whose view of a device this is. See `ext.dispatch.levels`.
        self.level: Any = None
        self.index = index
        self.name = f"{backend}:{index}" if address is None else f"{backend}://{address}"
        self.description = info.description
        self.api = info.api
        self._software = info.software
        self.engine = engine
        self.properties = engine.properties
        # Prepared launches, keyed by everything that they depend on.
        self._plans: Memo[tuple[Any, ...], Any] = Memo(4096)
        self._reports = _Reports()

    @property
    def root(self) -> Device:
        """The real device, if this is a transform's view of one."""
        return self

    @property
    def _check(self) -> Callable[[], None] | None:
        return self._reports.check

    def synchronize(self) -> None:
        """Wait for all queued work, and raise any error that this thread's part of it reported."""
        self.engine.synchronize()
        if self._check:
            self._check()

    def close(self) -> None:
        """End the engine and free its caches. Its tensors become unusable; `ext.device` starts a new engine."""
        with registry.lock:
            engine = self.engine
            if opened.get((self.backend, self.index)) is not self:
                return
            self._end("it has been closed, and its tensors with it; call ext.device(...) for a new one")
        try:
            engine.synchronize()
        finally:
            self._plans.clear()
            engine.cache.clear()
            engine.close()

    def _end(self, reason: str) -> None:
        del opened[self.backend, self.index]
        chosen.clear()
        self._reports = _Reports()
        self.engine = _Ended(f"device {self} is unavailable: {reason}")  # type: ignore[assignment]

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name("ext:device"), (self.name,)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"ext.device({self.name!r})"


class _Ended:
    def __init__(self, message: str) -> None:
        self._message = message

    def __getattr__(self, name: str) -> NoReturn:
        raise BackendUnavailable(self._message)


#: The open devices by backend and index, and what `ext.device` has answered for each request.
opened: dict[tuple[str, int], Device] = {}
chosen: Memo[tuple[object, ...], Device] = Memo(256)


def running() -> list[Device]:
    """The devices that are open."""
    return list(opened.values())
