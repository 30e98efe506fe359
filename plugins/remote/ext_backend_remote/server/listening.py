"""The gRPC server: who may connect, a thread for each session, health checks and draining."""

from __future__ import annotations

import hmac
import logging
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

import ext
from ext.errors import InvalidArgument, RemoteError
from ext_backend_remote import channels, protocol
from ext_backend_remote.server.policy import Policy
from ext_backend_remote.server.session import Session, served_ops

log = logging.getLogger("ext.serve")

_SPARE_THREADS = 8  # for refusals and health checks, when every client's place is taken
_QUIET_SECONDS = 1.0

_OPTIONS = (
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", protocol.MAX_FRAME_BYTES),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.http2.max_ping_strikes", 0),
)


class Tls(NamedTuple):
    """A private key and its certificate chain, in PEM."""

    key: bytes
    chain: bytes

    def __repr__(self) -> str:
        return "Tls(...)"


class Server:
    """It listens from the moment that it is made."""

    def __init__(
        self,
        devices: Sequence[ext.Device],
        policy: Policy,
        host: str,
        port: int,
        *,
        max_clients: int,
        token: str | None = None,
        tls: Tls | None = None,
    ) -> None:
        self._devices, self._policy, self._ops = devices, policy, served_ops()
        self._max_clients = max_clients
        self._authorization = None if token is None else channels.authorization(token).encode()
        self._lock = threading.Lock()
        #: For each session, the time since which it has been idle; None while it is busy.
        self._idle_since: dict[Session, float | None] = {}
        self._draining = False

        handlers: Any = {protocol.METHOD: grpc.stream_stream_rpc_method_handler(self._serve)}
        self._grpc = grpc.server(
            ThreadPoolExecutor(max_clients + _SPARE_THREADS, "ext session"),
            [grpc.method_handlers_generic_handler(protocol.SERVICE, handlers)],
            options=_OPTIONS,
            maximum_concurrent_rpcs=max_clients + 16 * _SPARE_THREADS,
        )
        self._health = health.HealthServicer()
        self._health.set(protocol.SERVICE, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        address = channels.endpoint(host, port)
        try:
            if tls:
                self.port = self._grpc.add_secure_port(address, grpc.ssl_server_credentials([(tls.key, tls.chain)]))
            else:
                self.port = self._grpc.add_insecure_port(address)
        except RuntimeError:
            causes = "the port is taken, or the host is not this machine" + ", or the TLS files are bad" * bool(tls)
            raise InvalidArgument(f"serve: cannot listen on {address}: {causes}") from None
        self._grpc.start()

    def drain(self, grace: float) -> bool:
        """Refuse new clients, and stop once the others are idle or the time is up. Returns whether they were idle."""
        with self._lock:
            self._draining = True
        self._health.enter_graceful_shutdown()
        deadline = time.monotonic() + grace
        while not (quiet := self._is_quiet()) and time.monotonic() < deadline:
            time.sleep(0.05)
        self._grpc.stop(0).wait(2)
        return quiet

    def _is_quiet(self) -> bool:
        with self._lock:
            return all(since and time.monotonic() - since > _QUIET_SECONDS for since in self._idle_since.values())

    def _admit(self, session: Session, context: Any) -> tuple[grpc.StatusCode, str] | None:
        """Admit a session, or say why it is refused."""
        given = dict(context.invocation_metadata()).get("authorization", "")
        if self._authorization and not hmac.compare_digest(given.encode(), self._authorization):
            return grpc.StatusCode.UNAUTHENTICATED, "the token is wrong or missing; pass token="
        with self._lock:
            if self._draining:
                return grpc.StatusCode.FAILED_PRECONDITION, "it is shutting down"
            if len(self._idle_since) >= self._max_clients:
                return grpc.StatusCode.RESOURCE_EXHAUSTED, f"it has {self._max_clients} clients, its --max-clients"
            self._idle_since[session] = time.monotonic()
        return None

    def _serve(self, frames: Iterator[bytes], context: Any) -> Iterator[bytes]:
        session, peer = Session(self._devices, self._policy, self._ops), context.peer()
        if refusal := self._admit(session, context):
            log.warning("refused %s: %s", peer, refusal[1])
            context.abort(*refusal)
        log.info("%s connected", peer)
        try:
            for frame in frames:
                self._idle_since[session] = None
                yield from session.feed(frame)
                self._idle_since[session] = time.monotonic()
        except RemoteError as error:
            log.warning("%s broke the protocol", peer)
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:512])
        except grpc.RpcError:
            pass  # the client has gone
        finally:
            with self._lock:
                del self._idle_since[session]
            session.close()
            log.info("%s left", peer)
