"""Opens a device by name, and lists the backends and devices."""

from __future__ import annotations

import itertools
import os
import re
import sys
import warnings
import weakref
from typing import Any, NamedTuple

from ext.backend import forks, known, selection, trust
from ext.backend.device import Device, chosen, opened, running
from ext.backend.interrupts import uninterrupted
from ext.backend.plugins import NAME, registry, unavailable
from ext.errors import BackendUnavailable, ExtError, InvalidArgument

_SPEC = re.compile(rf"({NAME.pattern})(?::([0-9]{{1,9}}))?")
_ADDRESS = re.compile(rf"({NAME.pattern})://(.*)", re.DOTALL)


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


_connections: weakref.WeakValueDictionary[tuple[Any, ...], Device] = weakref.WeakValueDictionary()
_connection_numbers = itertools.count()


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
    found = chosen.get(key) or _sole_connection(spec)
    if found is None:
        with registry.lock:
            found = chosen.put(key, _choose(spec, *(None if text == "auto" else text for text in (api, compiler))))
    return found


def _connected(spec: str, narrowed: tuple[str | None, ...], token: Any, ca: Any) -> Device:
    """A name with no credentials means the connection that is open, if there is one."""
    match = _ADDRESS.fullmatch(spec)
    if not match or any(narrowed) or not isinstance(token, str | None) or not isinstance(ca, str | os.PathLike | None):
        raise InvalidArgument("device: write an address as 'remote://host:port', with only token= and ca= as strings")
    name, options = known.canonical(match[1]), {"token": token, "ca": None if ca is None else os.fspath(ca)}
    key, bare = (name, match[2], *options.values()), (name, match[2], None, None)
    if (found := _connections.get(key)) and opened.get((name, found.index)) is found:
        return found
    registry.check_fork(name)
    info, engine = registry.backend(name).connect(match[2], options)  # it may take seconds, so it holds no lock
    with registry.lock:
        if not ((found := _connections.get(key)) and opened.get((name, found.index)) is found):
            found = Device(name, next(_connection_numbers), info, engine, match[2])
            opened[name, found.index] = _connections[key] = _connections[bare] = found
            return found
    engine.close()
    return found


def _sole_connection(name: str) -> Device | None:
    """Resolve the bare name of a remote backend: to `EXT_DEVICE`, or else to its only open connection."""
    if (default := os.environ.get("EXT_DEVICE", "")).startswith(f"{name}://"):
        return device(default)
    found = [each for each in running() if each.name.startswith(f"{name}://")]
    if len(found) > 1:
        raise InvalidArgument(f"device: {name!r} could be {' or '.join(map(str, found))}; name one, or set EXT_DEVICE")
    return found[0] if found else None


def _choose(spec: str, api: str | None, compiler: str | None) -> Device:
    match = _SPEC.fullmatch(spec.strip())
    if not match or (match[1] == "auto" and match[2]):
        raise InvalidArgument(f"device: cannot read {spec!r}; write 'auto', a backend, or 'backend:index' ('cuda:0')")
    name = known.canonical(match[1])
    if name != "auto" and api is None and compiler is None:
        return _open(name, int(match[2] or 0))
    registry.load()
    platform_api = "metal" if sys.platform == "darwin" else "vulkan"
    for backend, index in selection.candidates(
        registry.backends, registry.probe, name=name, api=api, compiler=compiler, platform_api=platform_api
    ):
        if name != "auto":
            if match[2] is None or index == int(match[2]):
                return _open(backend, index)
            continue
        try:
            found = _open(backend, index)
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
def _open(name: str, index: int) -> Device:
    if (name, index) not in opened:
        infos = registry.probe(name)
        if index >= len(infos):
            raise BackendUnavailable(f"there is no device {name}:{index}; the last is {name}:{len(infos) - 1}")
        try:
            engine = registry.backend(name).open(index)
        except ExtError:
            raise
        except Exception as error:
            raise unavailable(f"device {name}:{index} failed to start", error) from error
        opened[name, index] = Device(name, index, infos[index], engine)
    return opened[name, index]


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


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=forks.end_drivers)
