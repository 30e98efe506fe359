"""Finds plugins and loads them one by one, so that a bad one harms only itself."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import pluggy

from ext.backend import known
from ext.backend.contract import CONTRACT, Backend, DeviceInfo, Hooks
from ext.backend.interrupts import uninterrupted
from ext.cache.imports import first_use
from ext.errors import BackendUnavailable

GROUP = "ext.plugins"
NAME = re.compile(r"[A-Za-z][A-Za-z0-9_.-]*")
FORKED = "a driver was started before this process was forked; use multiprocessing's 'spawn' start method"


class Registry:
    """The installed plugins, the backends that they gave, and why the others gave none."""

    def __init__(self) -> None:
        self.lock = first_use
        self.backends: dict[str, Backend] = {}
        self.failures: dict[str, BackendUnavailable] = {}
        self._manager = pluggy.PluginManager("ext")
        self._manager.add_hookspecs(Hooks)
        self._probes: dict[str, Sequence[DeviceInfo] | BackendUnavailable] = {}
        self._implemented: set[tuple[str, str]] = set()
        #: Whether a plugin is repeating a registration that Ctrl-C or a fork interrupted.
        self.repeating = False
        self._begun: set[tuple[str, str]] = set()
        self._loading: list[Any] = []
        self._implementing: list[tuple[str, str]] = []
        self._started: set[str] = set()  # the backends whose probe has begun, and not failed
        self._inherited: set[str] = set()  # those that a parent process started, and that did not survive the fork

    @cached_property
    def _pending(self) -> list[Any]:
        from importlib.metadata import entry_points

        # Where two plugins claim one name, the first-party one keeps it, whatever the order on disk.
        def rank(entry: Any) -> tuple[bool, str, str]:
            ours = entry.module.startswith("ext.") or entry.module == f"ext_backend_{entry.name}"
            return not ours, entry.name, entry.value

        return sorted({(entry.name, entry.value): entry for entry in entry_points(group=GROUP)}.values(), key=rank)

    def names(self) -> tuple[str, ...]:
        """The names of the installed backends and plugins, without loading any."""
        with self.lock:
            return (*self.backends, *self.failures, *(entry.name for entry in self._pending))

    @uninterrupted
    def load(self, name: str | None = None) -> None:
        """Load the plugins whose entry point has this name, or all."""
        with self.lock:
            # Loading a plugin can load others, so the list is searched afresh each time.
            while entry := next((entry for entry in self._pending if name in (None, entry.name)), None):
                self._loading.append(entry)
                self._pending.remove(entry)
                try:
                    self._register(entry.load(), f"{entry.name} ({entry.value})")
                except (Exception, SystemExit) as error:
                    self._fail(entry.name, f"its plugin {entry.value} failed to load", error)
                except BaseException:
                    self._pending.insert(0, entry)
                    raise
                finally:
                    self._loading = [each for each in self._loading if each is not entry]

    def backend(self, name: str) -> Backend:
        """The backend with this canonical name."""
        with self.lock:
            for scope in (name, None):
                if name not in self.backends and name not in self.failures:
                    self.load(scope)
            if name in self.backends:
                return self.backends[name]
            raise _about(name, self.failures.get(name) or BackendUnavailable(known.not_installed(name, self.names())))

    @uninterrupted
    def probe(self, name: str) -> Sequence[DeviceInfo]:
        """The devices of a backend, of which there is at least one. The answer is kept."""
        with self.lock:
            self.backend(name)
            self.check_fork(name)
            if name not in self._probes:
                self._probes[name] = self._probe(name)
            found = self._probes[name]
        if isinstance(found, BackendUnavailable):
            raise _about(name, found)
        return found

    def count(self, name: str) -> int:
        """How many devices a backend has now, for one that builds on it. 0 if it is unavailable for any reason."""
        with self.lock:
            try:
                self.backend(name)
            except BackendUnavailable:
                return 0
            found = () if self.is_barred(name) else self._probe(name)
        return 0 if isinstance(found, BackendUnavailable) else len(found)

    @uninterrupted
    def _probe(self, name: str) -> Sequence[DeviceInfo] | BackendUnavailable:
        running = name in self._started
        self._started.add(name)
        try:
            if found := tuple(self.backends[name].probe()):
                return found
            failure = BackendUnavailable("it found no device")
        except BackendUnavailable as error:
            failure = error
        except Exception as error:
            failure = unavailable("looking for devices failed", error)
        if not running:
            self._started.remove(name)
        return failure

    def is_barred(self, name: str) -> bool:
        """Whether this process is a forked child that must not touch a loaded backend's driver."""
        if name in self._inherited:
            return True
        if name not in self.backends or self.backends[name].survives_fork:
            return False
        # Backends share drivers, as Vulkan's and wgpu's do, so one that the parent never used could hang as well.
        return self._is_local(name) and any(map(self._is_local, self._inherited))

    def check_fork(self, name: str) -> None:
        """Raise `BackendUnavailable` if a backend is barred."""
        if self.is_barred(name):
            raise _about(name, BackendUnavailable(FORKED))

    def inherit(self, opened: Iterable[str]) -> bool:
        """In a forked child, bar the backends that the parent probed or opened. Returns whether there are any."""
        self._inherited |= {name for name in (*self._started, *opened) if not self.backends[name].survives_fork}
        return bool(self._inherited)

    def _is_local(self, name: str) -> bool:
        return type(self.backends[name]).connect is Backend.connect

    @uninterrupted
    def implement(self, backend: str) -> None:
        """Have every plugin register its implementations for `backend`."""
        with self.lock:
            self.load()
            for hook in self._manager.hook.ext_implement.get_hookimpls():
                key = (hook.plugin_name, backend)
                if key in self._implemented or key in self._implementing:
                    continue
                outer, self.repeating = self.repeating, key in self._begun
                self._begun.add(key)
                self._implementing.append(key)
                try:
                    hook.function(*[backend][: len(hook.argnames)])
                    self._implemented.add(key)
                except Exception as error:
                    self._implemented.add(key)
                    self._fail(hook.plugin_name, f"registering its implementations for {backend} failed", error)
                    warnings.warn(f"ext plugin {hook.plugin_name}: {self.failures[hook.plugin_name]}", stacklevel=2)
                finally:
                    self.repeating = outer
                    self._implementing = [each for each in self._implementing if each != key]

    def add_commands(self, commands: Any) -> None:
        """Have every plugin add its commands."""
        self.load()
        self._manager.hook.ext_commands(commands=commands)

    def _after_fork(self) -> None:
        """Work that another thread had not finished is redone when it is next needed."""
        for entry in self._loading:
            if entry not in self._pending:
                self._pending.insert(0, entry)
        self._loading, self._implementing, self.repeating = [], [], False

    def _register(self, plugin: object, label: str) -> None:
        offers = hasattr(plugin, "ext_backends")
        version = getattr(plugin, "EXT_CONTRACT", None if offers else CONTRACT)
        if version != CONTRACT:
            raise BackendUnavailable(
                f"it states EXT_CONTRACT = {version!r}, and this ext-core has contract {CONTRACT}; "
                "install versions that match"
            )
        if self._manager.is_registered(plugin):
            return
        try:
            self._manager.register(plugin, label)
            self._manager.check_pending()
            hooks = [hook for hook in self._manager.hook.ext_backends.get_hookimpls() if hook.plugin is plugin]
            if offers and not hooks:
                raise BackendUnavailable("its ext_backends is not marked with @ext.backend.hookimpl")
            added: dict[str, Backend] = {}
            for backend in [backend for hook in hooks for backend in hook.function()]:  # type: ignore[attr-defined]
                if not isinstance(backend, Backend) or not NAME.fullmatch(backend.name) or backend.name == "auto":
                    raise BackendUnavailable(f"ext_backends returned {backend!r}, not a Backend with a valid name")
                if backend.name in (*self.backends, *added, *known.ALIASES):
                    raise BackendUnavailable(f"duplicate backend: the name {backend.name!r} is already taken")
                added[backend.name] = backend
        except BaseException:
            if self._manager.has_plugin(label):
                self._manager.unregister(name=label)
            raise
        self.backends.update(added)

    def _fail(self, name: str, what: str, error: BaseException) -> None:
        while name in self.backends or name in self.failures:
            name += " (duplicate)"
        self.failures[name] = unavailable(what, error)


def unavailable(what: str, cause: BaseException) -> BackendUnavailable:
    """The error that says what failed, and keeps its real cause."""
    detail = cause if isinstance(cause, BackendUnavailable) else f"{type(cause).__name__}: {cause}"
    error = BackendUnavailable(f"{what}: {detail}")
    error.__cause__ = cause
    return error


def _about(name: str, reason: BackendUnavailable) -> BackendUnavailable:
    error = BackendUnavailable(f"backend {name!r} is unavailable: {reason}")
    error.__cause__ = reason.__cause__
    return error


registry = Registry()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=registry._after_fork)
