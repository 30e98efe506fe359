"""One client's session, whatever carries it: frames go in, and replies come out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

import ext
from ext import serving
from ext.errors import BackendUnavailable, InvalidArgument, RemoteError, Unsupported
from ext_backend_remote import protocol
from ext_backend_remote.failures import failure_of
from ext_backend_remote.protocol import (
    Allocate,
    Ask,
    Call,
    Data,
    Done,
    Free,
    Hello,
    Keep,
    Load,
    Read,
    Repeat,
    Request,
    Run,
    Sync,
    Welcome,
    Write,
    encode,
)
from ext_backend_remote.server.holdings import Held, Holdings
from ext_backend_remote.server.policy import Policy
from ext_backend_remote.server.running import Runner, is_served
from ext_backend_remote.server.sequences import Sequences


def served_ops() -> frozenset[str]:
    """The ids of the ops that this process offers."""
    return frozenset(id for id in serving.op_ids() if is_served(serving.find_op(id)))


class Session:
    """One thread at a time feeds it. Only a broken protocol raises, with `RemoteError`, and that ends it."""

    holdings: Holdings

    def __init__(self, devices: Sequence[ext.Device], policy: Policy, ops: frozenset[str]) -> None:
        self._devices = devices
        self._policy = policy
        self._ops = ops
        self._runner: Runner | None = None
        self._sequences = Sequences()

    def feed(self, frame: bytes) -> Iterator[bytes]:
        """Run a frame's requests, giving each reply as soon as it is ready."""
        for request in protocol.decode_requests(frame):
            runner = self._runner
            if runner is None:
                yield self._greet(request)
            elif type(request) is Call:
                runner.call(request)
            elif type(request) is Free:
                self.holdings.free(request.handle)
                self._sequences.free(request.handle)
            elif isinstance(request, Repeat):
                self._repeat(request, runner)
            elif isinstance(request, Keep):
                self._sequences.keep(request)
            elif isinstance(request, Ask):
                yield runner.ask(request)
            elif isinstance(request, Read | Sync):
                yield from self._answer(request)
            elif isinstance(request, Allocate | Write | Load | Run):
                self._obey(request)
            else:
                raise RemoteError("a session has only one Hello")

    def close(self) -> None:
        """Free all that the client holds."""
        if self._runner:
            self._runner = None
            self._sequences.clear()
            self.holdings.clear()
            self.holdings.device.engine.trim()

    def _greet(self, request: Request) -> bytes:
        if not isinstance(request, Hello):
            raise RemoteError("a session starts with Hello")
        if request.version != protocol.VERSION:
            versions = f"the server speaks protocol version {protocol.VERSION}, and the client {request.version}"
            return encode(failure_of(RemoteError(f"{versions}; install one release of ext-backend-remote on both")))
        names = [device.name for device in self._devices]
        asked = request.device or names[0]
        device = next((each for each in self._devices if each.name in (asked, f"{asked}:0")), None)
        if device is None:
            return encode(failure_of(BackendUnavailable(f"the server has no {asked!r:.80}; it has {', '.join(names)}")))
        self.holdings = Holdings(device, self._policy.max_memory)
        self._runner = Runner(self.holdings, self._policy)
        properties = attrs.evolve(
            device.properties,
            max_buffer_bytes=min(device.properties.max_buffer_bytes, self._policy.max_memory),
            intrinsics=frozenset(),  # a client's kernel that used one would be refused
        )
        description = f"{device}, {device.description}"
        return encode(
            Welcome(protocol.VERSION, description, device.api, properties, names, self._ops, self._no_kernels())
        )

    def _no_kernels(self) -> str | None:
        if self.holdings.device.engine.compiler is None:
            return f"the server's {self.holdings.device} has no compiler"
        if not self._policy.allow_kernels:
            return "the server runs a client's own kernels only when it is started with --allow-kernels"
        return None

    def _repeat(self, request: Repeat, runner: Runner) -> None:
        for each in self._sequences.expand(request, runner, self.holdings.device):
            if isinstance(each, Call):
                runner.call(each)
            elif isinstance(each, Free):
                self.holdings.free(each.handle)
            else:
                self._obey(each)

    def _obey(self, request: Allocate | Write | Load | Run) -> None:
        holdings = self.holdings
        try:
            match request:
                case Allocate():
                    holdings.add(request.handle, Held(request.nbytes))
                case Write():
                    holdings.write(request.handle, request.offset, request.data)
                case Load():
                    if reason := self._no_kernels():
                        raise Unsupported(f"{request.name}: {reason}")
                    holdings.require_room(len(request.text))
                    kernel = serving.ForeignKernel(holdings.device, request.text, request.name)
                    holdings.add(request.handle, Held(len(request.text), kernel=kernel))
                case Run():
                    kernel, sizes = holdings.kernel(request.kernel), list(map(holdings.size, request.buffers))
                    kernel.launch([holdings.storage(each, 0) for each in request.buffers], sizes, request.parameters)
        except Exception as error:
            if isinstance(request, Run):
                holdings.poison(error, "a kernel's launch", request.buffers, request.written)
            else:
                origin = f"compiling {request.name}" if isinstance(request, Load) else "making a tensor"
                holdings.poison(error, origin, (), [request.handle])

    def _answer(self, request: Read | Sync) -> Iterator[bytes]:
        holdings = self.holdings
        try:
            if isinstance(request, Sync):
                holdings.device.engine.synchronize()
                yield encode((request.report and holdings.take_unreported()) or Done(holdings.used))
                return
            end = request.offset + request.nbytes
            holdings.storage(request.handle, end)
            if not request.nbytes:
                raise InvalidArgument("a read has at least one byte")
            for start in range(request.offset, end, protocol.CHUNK_BYTES):
                chunk = holdings.read(request.handle, start, min(protocol.CHUNK_BYTES, end - start))
                yield protocol.encode_bulk(Data(protocol.NO_DATA), chunk)
        except Exception as error:
            yield encode(holdings.report(holdings.fault_of(error, "waiting for the device")))
