"""What both ends of a gRPC channel agree on: which hosts are this machine, and what a token looks like."""

from __future__ import annotations

import ipaddress

from ext.errors import InvalidArgument

TOKEN_VARIABLE = "EXT_REMOTE_TOKEN"
CA_VARIABLE = "EXT_REMOTE_CA"


def is_loopback(host: str) -> bool:
    """Whether a host is certain to be this machine. No name is looked up."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def endpoint(host: str, port: int) -> str:
    """A host and a port as gRPC writes them. "localhost" is not left to a resolver."""
    host = "127.0.0.1" if host.lower() == "localhost" else host.strip("[]")
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def authorization(token: str) -> str:
    """The value of the header that carries a token."""
    if not 0 < len(token) <= 4096 or not all("!" <= character <= "~" for character in token):
        raise InvalidArgument("a token is 1 to 4096 printable ASCII characters, with no spaces")
    return f"Bearer {token}"
