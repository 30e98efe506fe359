"""Connects to an address over gRPC, and returns an engine."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc

from ext.errors import FileError, InvalidArgument, RemoteError
from ext_backend_remote import channels, protocol
from ext_backend_remote.client.connection import Link
from ext_backend_remote.client.engine import RemoteEngine

_ADDRESS = re.compile(r"([A-Za-z0-9._-]+|\[[0-9A-Fa-f:.]+\]):([0-9]{1,5})(?:/([A-Za-z0-9_:-]+)?)?")
_GREETING_SECONDS = 8

_OPTIONS = (
    ("grpc.max_receive_message_length", protocol.MAX_REPLY_BYTES),
    # gRPC's own threads answer pings, so a busy server is not mistaken for a frozen one.
    ("grpc.keepalive_time_ms", 1000),
    ("grpc.keepalive_timeout_ms", 4000),
    ("grpc.http2.ping_timeout_ms", 4000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.enable_retries", 0),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
)

#: Links that are already made, by the address that will be asked for. A pool offers its workers here.
offered: dict[str, Link] = {}


def dial(address: str, token: str | None, ca: str | None) -> RemoteEngine:
    """An engine on "host:port" or "host:port/device"."""
    if link := offered.pop(address, None):
        return RemoteEngine(link, f"remote://{address}", None, None)
    match = _ADDRESS.fullmatch(address)
    if not match or not 0 < int(match[2]) < 1 << 16:
        # The address is not shown, since it may contain a token.
        raise InvalidArgument(
            "device: write the address as 'remote://host:port' or 'remote://host:port/cuda:0', and a token as token="
        )
    host, port, device = match.groups()
    link = GrpcLink(
        host, int(port), token or os.environ.get(channels.TOKEN_VARIABLE), ca or os.environ.get(channels.CA_VARIABLE)
    )
    return RemoteEngine(link, f"remote://{address}", device, _GREETING_SECONDS)


class GrpcLink:
    """One stream on a channel of its own. A token leaves this machine only under TLS."""

    def __init__(self, host: str, port: int, token: str | None, ca: str | None) -> None:
        self._metadata = (("authorization", channels.authorization(token)),) if token else ()
        self._secure = bool(ca or (token and not channels.is_loopback(host)))
        self._answered = False
        target = f"dns:///{channels.endpoint(host, port)}"
        if self._secure:
            options: Any = (*_OPTIONS, ("grpc.default_authority", f"{host}:{port}"))
            self._channel = grpc.secure_channel(target, grpc.ssl_channel_credentials(_roots(ca)), options)
        else:
            self._channel = grpc.insecure_channel(target, _OPTIONS)

    def exchange(self, frames: Iterator[bytes]) -> Iterator[bytes]:
        session: Any = self._channel.stream_stream(f"/{protocol.SERVICE}/{protocol.METHOD}")
        try:
            for frame in session(frames, metadata=self._metadata):
                self._answered = True
                yield frame
        except grpc.RpcError as error:
            raise RemoteError(self._explain(error.code(), error.details())) from None

    def close(self) -> None:
        self._channel.close()

    def _explain(self, code: grpc.StatusCode, details: str | None) -> str:
        if self._answered:
            return f"the connection is lost, and its tensors with it ({details})"
        if code is not grpc.StatusCode.UNAVAILABLE:
            return f"the server refused the connection: {details}"
        remedy = "has a certificate that ca= vouches for" if self._secure else "needs no TLS; if it does, pass ca="
        return f"cannot connect ({details}); check that `ext serve` runs there, and {remedy}"


def _roots(ca: str | None) -> bytes | None:
    try:
        return Path(ca).expanduser().read_bytes() if ca else None
    except OSError as error:
        raise FileError(f"device: cannot read the ca file {ca}: {error.strerror}") from error
