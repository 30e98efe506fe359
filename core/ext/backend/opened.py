"""Devices: opening one by name, listing them, and ending them."""

from __future__ import annotations

import ctypes
import itertools
import os
import re
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from ext.backend import known, selection, trust
from ext.backend.contract import DeviceInfo
from ext.backend.engine import Engine
from ext.backend.interrupts import uninterrupted
from ext.backend.plugins import FORKED, NAME, registry, unavailable
from ext.cache import Memo
from ext.errors import BackendUnavailable, ExtError, InvalidArgument

_SPEC = re.compile(rf"({NAME.pattern})(?::([0-9]{{1,9}}))?")
_ADDRESS = re.compile(rf"({NAME.pattern})://(.*)", re.DOTALL)


class _Reports(threading.local):
    """What one thread's kernels report on one device."""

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
        # Launches that are ready to run, by everything that decided them.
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
            if _open.get((self.backend, self.index)) is not self:
                return
            self._end("it has been closed, and its tensors with it; call ext.device(...) for a new one")
        try:
            engine.synchronize()
        finally:
            self._plans.clear()
            engine.cache.clear()
            engine.close()

    def _end(self, reason: str) -> None:
        del _open[self.backend, self.index]
        _chosen.clear()
        self._reports = _Reports()
        self.engine = _Ended(f"device {self} is unavailable: {reason}")  # type: ignore[assignment]

    def __reduce__(self) -> tuple[Any, ...]:
        return device, (self.name,)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"ext.device({self.name!r})"


class _Ended:
    def __init__(self, message: str) -> None:
        self._message = message

    def __getattr__(self, name: str) -> NoReturn:
        raise BackendUnavailable(self._message)


class BackendStatus(NamedTuple):
    """An installed backend. `verified_on` is the hardware that it has run on; None if it has only been compiled.

    >>> status = next(each for each in ext.backends() if each.name == "ndarray")
    >>> type(status).__name__, status.available
    ('BackendStatus', True)
    """

    name: str
    available: bool
    reason: str | None
    verified_on: str | None


_open: dict[tuple[str, int], Device] = {}
_connections: weakref.WeakValueDictionary[tuple[Any, ...], Device] = weakref.WeakValueDictionary()
_connection_numbers = itertools.count()
_chosen: Memo[tuple[object, ...], Device] = Memo(256)


def device(
    spec: str | Device | None = None,
    *,
    api: str | None = None,
    compiler: str | None = None,
    token: str | None = None,
    ca: str | os.PathLike[str] | None = None,
) -> Device:
    """The device called "backend", "backend:index" or "auto". With none: `EXT_DEVICE`, else the best that works.

    `api` ("vulkan", "metal", "dx12", "opengl") and `compiler` ("spirv", "msl", "wgsl", ...) narrow the choice.
    A device at an address, "remote://host:port/cuda:0", may need a `token`, and a `ca` file to trust its server by.

    >>> ext.device("ndarray").name
    'ndarray:0'
    """
    if isinstance(spec, Device):
        if api is None and compiler is None and token is None and ca is None:
            return spec
        spec = spec.name
    if spec is None:
        spec = os.environ.get("EXT_DEVICE") or "auto"
    if not all(isinstance(text, str) for text in (spec, *(each for each in (api, compiler) if each is not None))):
        raise InvalidArgument(f"device: expected names, got {spec!r}, api={api!r} and compiler={compiler!r}")
    key = (spec, api, compiler)
    if "://" in spec:
        return _connected(spec.strip(), key[1:], token, ca)
    if token is not None or ca is not None:
        raise InvalidArgument(f"device: token= and ca= are for a device at an address, and {spec!r} is none")
    found = _chosen.get(key) or _sole_connection(spec)
    if found is None:
        with registry.lock:
            found = _chosen.put(key, _choose(spec, *(None if text == "auto" else text for text in (api, compiler))))
    return found


def _connected(spec: str, narrowed: tuple[str | None, ...], token: Any, ca: Any) -> Device:
    """A name with no credentials means the connection that is open, if there is one."""
    match = _ADDRESS.fullmatch(spec)
    if not match or any(narrowed) or not isinstance(token, str | None) or not isinstance(ca, str | os.PathLike | None):
        raise InvalidArgument("device: write an address as 'remote://host:port', with only token= and ca= as strings")
    name, options = known.canonical(match[1]), {"token": token, "ca": None if ca is None else os.fspath(ca)}
    key, bare = (name, match[2], *options.values()), (name, match[2], None, None)
    if (found := _connections.get(key)) and _open.get((name, found.index)) is found:
        return found
    registry.check_fork(name)
    info, engine = registry.backend(name).connect(match[2], options)  # it may take seconds, so it holds no lock
    with registry.lock:
        if not ((found := _connections.get(key)) and _open.get((name, found.index)) is found):
            found = Device(name, next(_connection_numbers), info, engine, match[2])
            _open[name, found.index] = _connections[key] = _connections[bare] = found
            return found
    engine.close()
    return found


def _sole_connection(name: str) -> Device | None:
    """What a backend's bare name means if its devices are at addresses: `EXT_DEVICE`, or the one that is open."""
    if (default := os.environ.get("EXT_DEVICE", "")).startswith(f"{name}://"):
        return device(default)
    found = [each for each in list(_open.values()) if each.name.startswith(f"{name}://")]
    if len(found) > 1:
        raise InvalidArgument(f"device: {name!r} could be {' or '.join(map(str, found))}; name one, or set EXT_DEVICE")
    return found[0] if found else None


def _choose(spec: str, api: str | None, compiler: str | None) -> Device:
    match = _SPEC.fullmatch(spec.strip())
    if not match or (match[1] == "auto" and match[2]):
        raise InvalidArgument(f"device: cannot read {spec!r}; write 'auto', a backend, or 'backend:index' ('cuda:0')")
    name = known.canonical(match[1])
    if name != "auto" and api is None and compiler is None:
        return _opened(name, int(match[2] or 0))
    registry.load()
    platform_api = "metal" if sys.platform == "darwin" else "vulkan"
    for backend, index in selection.candidates(
        registry.backends, registry.probe, name=name, api=api, compiler=compiler, platform_api=platform_api
    ):
        if name != "auto":
            if match[2] is None or index == int(match[2]):
                return _opened(backend, index)
            continue
        try:
            found = _opened(backend, index)
            if objection := trust.objection(found):
                raise BackendUnavailable(objection)
        except Exception as error:
            warnings.warn(f"ext passed over {backend}:{index}: {error}", stacklevel=3)
            continue
        if backend == "ndarray":
            warnings.warn(
                "ext found no compiled backend, so kernels will run in its slow interpreter; "
                f"{known.install_hint('cpu')}, or set EXT_DEVICE=ndarray",
                stacklevel=3,
            )
        return found
    raise AssertionError("selection ends by raising")


@uninterrupted
def _opened(name: str, index: int) -> Device:
    if (name, index) not in _open:
        infos = registry.probe(name)
        if index >= len(infos):
            raise BackendUnavailable(f"there is no device {name}:{index}; the last is {name}:{len(infos) - 1}")
        try:
            engine = registry.backend(name).open(index)
        except ExtError:
            raise
        except Exception as error:
            raise unavailable(f"device {name}:{index} failed to start", error) from error
        _open[name, index] = Device(name, index, infos[index], engine)
    return _open[name, index]


def running() -> list[Device]:
    """The devices that are open."""
    return list(_open.values())


def backends() -> list[BackendStatus]:
    """Every installed backend and every plugin that failed, with the reason for each that cannot be used.

    >>> "ndarray" in [each.name for each in ext.backends() if each.available]
    True
    """
    registry.load()
    found = [BackendStatus(name, False, str(error), None) for name, error in registry.failures.items()]
    for name, backend in list(registry.backends.items()):
        reason = None
        try:
            registry.probe(name)
        except BackendUnavailable as error:
            reason = str(error).partition("is unavailable: ")[2]
        found.append(BackendStatus(name, reason is None, reason, backend.verified_on))
    return sorted(found, key=lambda status: status.name)


def devices() -> list[Device]:
    """Every device that can compute, opened. `meta` holds no data, and is not among them.

    >>> ext.device("ndarray") in ext.devices()
    True
    """
    found = []
    for status in backends():
        if status.available and status.name != "meta":
            for index in range(len(registry.probe(status.name))):
                try:
                    found.append(device(f"{status.name}:{index}"))
                except BackendUnavailable as error:
                    warnings.warn(str(error), stacklevel=2)
    return found


def _skip_native_exit_handlers() -> None:
    """A driver's would wait for threads that a child lacks. Handlers run last first, once Python has finished."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)


def _after_fork() -> None:
    if not registry.inherit(backend for backend, _ in _open):
        return
    for found in list(_open.values()):
        if registry.is_barred(found.backend):
            # A driver's state must not be touched after a fork, so it is not freed, even at exit.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(found.engine))
            found._end(FORKED)
    _skip_native_exit_handlers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
