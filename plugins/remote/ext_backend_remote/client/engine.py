"""The engine of a remote device: its buffers are handles, and its compiler serialises."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from ext.backend import DeviceInfo, Engine, Launch
from ext.compiler import Compiler, Kernel, serial
from ext.errors import RemoteError
from ext_backend_remote import protocol
from ext_backend_remote.client.connection import MORE, Connection, Link, Traffic
from ext_backend_remote.client.handles import Handle, new_number
from ext_backend_remote.client.repeating import Repeater
from ext_backend_remote.protocol import Allocate, Data, Hello, Load, Read, Run, Sync, Welcome, Write

_BULK_BYTES = 1 << 16


class _Program(NamedTuple):
    handle: Handle
    written: list[int]


class Serialiser(Compiler):
    """Leaves compiling to the server."""

    language = "remote-ir"
    extension = "ir"
    cacheable = False

    def source(self, kernel: Kernel) -> str:
        return serial.listing(kernel)

    def compile(self, kernel: Kernel) -> bytes:
        return serial.dumps(kernel).encode()

    def version(self) -> str:
        return str(serial.FORMAT_VERSION)


class RemoteEngine(Engine):
    """One session on one of a server's devices. Only `read`, `synchronize` and `bytes_in_use` wait for it."""

    def __init__(self, link: Link, name: str, device: str | None, patience: float | None) -> None:
        self.connection = Connection(link, name)
        try:
            welcome = self._greet(device, patience)
        except BaseException:
            self.connection.close()
            raise
        properties = attrs.evolve(welcome.properties)  # decoding skips the __init__ that sets up its hash
        super().__init__(properties if welcome.no_kernels else Serialiser(properties))
        self.info = DeviceInfo(welcome.description, welcome.api)
        #: The ids of the ops that the server has.
        self.ops = welcome.ops
        self.no_kernels = welcome.no_kernels
        #: How `calls` sends the ops that it has seen.
        self.plans: dict[Any, Any] = {}
        self._repeater = Repeater(self.connection)
        self._siblings = [] if device else [f"{name.rstrip('/')}/{each}" for each in welcome.devices]

    def _greet(self, device: str | None, patience: float | None) -> Welcome:
        name = self.connection.name
        try:
            welcome = self.connection.request(Hello(protocol.VERSION, device), lambda reply: reply).result(patience)
        except TimeoutError:
            raise RemoteError(f"{name}: no answer in {patience} s; check that `ext serve` runs there") from None
        if not isinstance(self.connection.opened(welcome), Welcome) or welcome.version != protocol.VERSION:
            raise RemoteError(f"{name}: the server does not speak protocol version {protocol.VERSION}")
        return welcome  # type: ignore[no-any-return]

    def allocate(self, nbytes: int) -> Handle:
        handle = Handle(self.connection, new_number())
        self.connection.post(Allocate(handle.number, nbytes))
        return handle

    def write(self, buffer: Handle, data: NDArray[np.uint8]) -> None:
        if data.size < _BULK_BYTES:
            self.connection.post(Write(buffer.number, 0, data.data))
            return
        for offset in range(0, data.size, protocol.CHUNK_BYTES):
            chunk = data[offset : offset + protocol.CHUNK_BYTES].data
            self.connection.post_frame(protocol.encode_bulk([Write(buffer.number, offset, protocol.NO_DATA)], chunk))

    def read(self, buffer: Handle, offset: int, nbytes: int) -> NDArray[np.uint8]:
        out, filled = np.empty(nbytes, np.uint8), 0

        def take(reply: Data) -> object:
            nonlocal filled
            out.data[filled : filled + len(reply.data)] = reply.data
            filled += len(reply.data)
            return MORE if filled < nbytes else None

        self.connection.ask(Read(buffer.number, offset, nbytes), take)
        return out

    def load(self, kernel: Kernel, code: bytes) -> _Program:
        handle = Handle(self.connection, new_number())
        self.connection.post(Load(handle.number, kernel.name[:256], code.decode()))
        return _Program(handle, [position for position, node in enumerate(kernel.buffers) if node.attr == "write"])

    def launch(self, launch: Launch) -> None:
        handle, written = launch.program
        buffers = [buffer.number for buffer in launch.buffers]
        self.connection.post(Run(handle.number, buffers, launch.parameters, [buffers[each] for each in written]))

    def repeat(self, memo: dict[Any, Any], buffers: Sequence[Any], run: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        return self._repeater.repeat(memo, buffers, run)

    def synchronize(self) -> None:
        self.connection.ask(Sync(report=True), lambda done: done.bytes_in_use)

    def bytes_in_use(self) -> int:
        """What this client holds on the server."""
        return int(self.connection.ask(Sync(report=False), lambda done: done.bytes_in_use))

    def traffic(self) -> Traffic:
        """The round trips, frames and bytes of this connection so far."""
        return self.connection.traffic()

    def siblings(self) -> Sequence[str]:
        return self._siblings

    def close(self) -> None:
        self.connection.close()
