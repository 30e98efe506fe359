"""What a plugin offers: its hooks, and the `Backend` objects that they return."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import pluggy

from ext.backend.engine import Engine
from ext.compiler import Compiler
from ext.errors import BackendUnavailable

#: A plugin module states the version that it was written for, as the literal in `EXT_CONTRACT = 1`.
CONTRACT = 1

#: The ops that a backend without a compiler implements, so that every op made of ops runs on it.
PRIMITIVES = tuple(
    f"ext.primitives.{name}"
    for name in ("assign", "lanewise", "reduce", "matrix_product", "gather", "scatter", "scatter_add")
)

hookimpl = pluggy.HookimplMarker("ext")
_hookspec = pluggy.HookspecMarker("ext")


class DeviceInfo(NamedTuple):
    """One device that a backend can open.

    >>> ext.backend.DeviceInfo("Example GPU", api="vulkan").software
    False
    """

    description: str
    #: The graphics API that reaches it, if any: "vulkan", "metal", "dx12" or "opengl".
    api: str | None = None
    #: A GPU API that runs on the host's processor, or an interpreter.
    software: bool = False


class Backend(ABC):
    """A family of devices. Making one starts no driver: that waits for `probe`.

    >>> from ext.backend import Backend, DeviceInfo, HostEngine
    >>> class Plugin(Backend):
    ...     name = "mine"
    ...     def probe(self):
    ...         return [DeviceInfo("host memory", software=True)]
    ...     def open(self, index):
    ...         return HostEngine(ext.compiler.Properties())
    >>> Plugin().probe()[0].description
    'host memory'
    """

    #: What users call it. The plugin's entry point should have the same name, so that it loads alone.
    name: str
    #: The language tag of its compiler; None if it has only a library.
    language: str | None = None
    #: Automatic choice takes hardware before software, then the highest priority. cpu has 40; None is never chosen.
    priority: int | None = 30
    #: The real hardware that it has run on.
    verified_on: str | None = None
    #: The emulators and software drivers that it has run on.
    emulated_on: str | None = None
    #: For the support matrix: how each tested target has run, such as "on hardware" or "under emulation".
    tested_targets: Mapping[str, str] = MappingProxyType({})
    #: Whether a forked child may use a device that its parent had opened.
    survives_fork: bool = False

    @abstractmethod
    def probe(self) -> Sequence[DeviceInfo]:
        """The devices, best first. Raise `BackendUnavailable`, with the cause and the remedy, if there are none."""

    @abstractmethod
    def open(self, index: int) -> Engine:
        """Start an engine on one of the devices that `probe` listed."""

    def is_verified(self, index: int) -> bool:
        """Whether it has run on a device's vendor and driver. If not, automatic choice first runs trial kernels."""
        return bool(self.verified_on)

    def connect(self, address: str, options: Mapping[str, Any]) -> tuple[DeviceInfo, Engine]:
        """Start an engine on the device "NAME://address". `options` are the other arguments of `ext.device`."""
        raise BackendUnavailable(f"{self.name} has no devices at addresses; name one as '{self.name}:0'")

    def targets(self) -> Mapping[str, Callable[[], Compiler]]:
        """Compilers that work with no device, by architecture; the default first."""
        return {}

    def catch_all(self, op: Any) -> Callable[..., Any] | None:
        """A fallback for an op with no implementation for this backend. It is tried before the op's kernel.

        It is called with the device and the op's arguments, as ext tensors, and may return `NotImplemented`.
        """
        return None


class Hooks:
    """A plugin module defines any of these, under `@hookimpl`. One with none may still declare extensions.

    >>> @ext.backend.hookimpl  # at the top level of a plugin's module; one of the `Hooks`
    ... def ext_commands(commands):
    ...     commands.add_parser("hello").set_defaults(run=lambda arguments: print("hello"))
    """

    @_hookspec
    def ext_backends(self) -> Sequence[Backend]:
        """The backends that this plugin adds."""
        raise NotImplementedError

    @_hookspec
    def ext_implement(self, backend: str) -> None:
        """Register implementations for `backend`. It runs once, before the first op is routed there."""

    @_hookspec
    def ext_commands(self, commands: Any) -> None:
        """Add to the `ext` command, through argparse's subparsers. Each sets a default `run(arguments)`."""
