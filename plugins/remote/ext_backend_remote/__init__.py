"""The `remote` backend and the `ext serve` command. Importing it loads neither gRPC nor Ray."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ext.backend import Backend, DeviceInfo, Engine, hookimpl
from ext.errors import BackendUnavailable

EXT_CONTRACT = 1

_NO_DEVICES = "it has no local devices; connect to a server with ext.device('remote://host:port')"


class RemoteBackend(Backend):
    """Devices in other processes. A buffer is a handle, and an op is a message."""

    name = "remote"
    language = "remote-ir"
    priority = None
    verified_on = "needs no hardware"

    def probe(self) -> Sequence[DeviceInfo]:
        raise BackendUnavailable(_NO_DEVICES)

    def open(self, index: int) -> Engine:
        raise BackendUnavailable(_NO_DEVICES)

    def connect(self, address: str, options: Mapping[str, Any]) -> tuple[DeviceInfo, Engine]:
        try:
            from ext_backend_remote.client.dialling import dial
        except ImportError as error:
            raise BackendUnavailable(f"remote needs grpcio and msgspec; install them ({error})") from error
        engine = dial(address, options.get("token"), options.get("ca"))
        return engine.info, engine

    def catch_all(self, op: Any) -> Callable[..., Any] | None:
        if op.options.views:
            return None
        from ext_backend_remote.client.calls import shipper

        return shipper(op)


@hookimpl
def ext_backends() -> list[Backend]:
    """The hook through which `ext` finds the backend."""
    return [RemoteBackend()]


@hookimpl
def ext_commands(commands: Any) -> None:
    """The hook that adds `ext serve`."""
    from ext_backend_remote.server.command import add_command

    add_command(commands)
