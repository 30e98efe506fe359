"""`ext serve`: its options, and the life of the process."""

from __future__ import annotations

import argparse
import importlib
import logging
import os
import re
import signal
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import ext
from ext.errors import ExtError, FileError, InvalidArgument
from ext_backend_remote import channels
from ext_backend_remote.server.policy import Policy

_SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?) *(?:([KMGT])(?:i?B)?|B)?", re.IGNORECASE)


def add_command(commands: Any) -> None:
    """Add `serve` to argparse's subparsers."""
    parser = commands.add_parser("serve", help=_serve.__doc__, description=_serve.__doc__)
    parser.set_defaults(run=_serve)
    add = parser.add_argument
    add("--device", action="append", help="a device to serve; repeat it for more (default: the best that works)")
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=7463, help="0 takes any free one (default: %(default)s)")
    add(
        "--import", dest="modules", action="append", default=[], metavar="MODULE", help="serve a module's or file's ops"
    )
    add("--allow-kernels", action="store_true", help="run clients' own kernels, bounds-checked")
    add("--files", type=Path, metavar="DIR", help="let ext.quant.load read inside this folder")
    add("--tls-cert", type=Path, metavar="FILE", help="the certificate chain, in PEM")
    add("--tls-key", type=Path, metavar="FILE", help="its private key, in PEM")
    add(
        "--token-file",
        type=Path,
        metavar="FILE",
        help=f"what clients must present (default: ${channels.TOKEN_VARIABLE})",
    )
    add("--insecure", action="store_true", help="listen beyond loopback without TLS and a token")
    add("--max-clients", type=int, default=64, metavar="N", help="default: %(default)s")
    add("--max-memory", type=_size, default="16GiB", metavar="SIZE", help="for each client (default: %(default)s)")
    add("--grace", type=float, default=30, metavar="SECONDS", help="to drain after SIGTERM (default: %(default)s)")


def _size(text: str) -> int:
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is no size; write one as 512MiB or 80GiB")
    return min(int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper())), 1 << 62)


def import_modules(names: Iterable[str]) -> None:
    """Import modules by name, from the working folder too, or by path. An op's id starts with its module's name."""
    for name in names:
        path = Path(name)
        folder, module = (path.parent, path.stem) if path.suffix == ".py" else (Path(), name)
        if str(folder.resolve()) not in sys.path:
            sys.path.append(str(folder.resolve()))
        try:
            found = importlib.import_module(module)
        except ExtError:
            raise
        except Exception as error:
            raise InvalidArgument(f"importing {name} failed: {type(error).__name__}: {error}") from error
        if path.suffix == ".py" and Path(found.__file__ or "").resolve() != path.resolve():
            raise InvalidArgument(f"importing {name} failed: another module is called {module!r}; rename the file")


def served_folder(path: str | os.PathLike[str] | None) -> Path | None:
    """The folder of `--files`, with its links resolved."""
    if path is not None and not os.path.isdir(path):
        raise FileError(f"serve: {os.fspath(path)} is no folder to serve files from")
    return None if path is None else Path(path).resolve()


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise FileError(f"serve: cannot read {path}: {error.strerror}") from error


def _token(arguments: argparse.Namespace) -> str | None:
    if arguments.token_file:
        return _read(arguments.token_file).decode(errors="replace").strip()
    return os.environ.get(channels.TOKEN_VARIABLE) or None


def _check(arguments: argparse.Namespace, token: str | None) -> None:
    if bool(arguments.tls_cert) != bool(arguments.tls_key):
        raise InvalidArgument("serve: --tls-cert and --tls-key go together")
    if not (channels.is_loopback(arguments.host) or arguments.insecure or (arguments.tls_cert and token)):
        raise InvalidArgument(
            f"serve: other machines can reach {arguments.host!r}, so it needs TLS (--tls-cert, --tls-key) and a token "
            f"(--token-file or ${channels.TOKEN_VARIABLE}); on a network that you trust, pass --insecure"
        )
    if not (0 <= arguments.port < 1 << 16 and 0 < arguments.max_clients <= 1 << 16 and arguments.grace >= 0):
        raise InvalidArgument("serve: --port is 0 to 65535, --max-clients 1 to 65536, and --grace at least 0")


def _serve(arguments: argparse.Namespace) -> None:
    """Serve this machine's devices to ext.device("remote://host:port")."""
    token = _token(arguments)
    _check(arguments, token)
    from ext_backend_remote.server.listening import Server, Tls, log

    tls = Tls(_read(arguments.tls_key), _read(arguments.tls_cert)) if arguments.tls_cert else None
    policy = Policy(arguments.max_memory, arguments.allow_kernels, served_folder(arguments.files))
    devices = list(dict.fromkeys(map(ext.device, arguments.device or [None])))
    os.environ["EXT_DEVICE"] = devices[0].name  # for ops that make tensors and name no device
    import_modules(arguments.modules)
    logging.basicConfig(format="%(asctime)s %(message)s")
    log.setLevel(logging.INFO)

    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, frame: signals.append(number))
    server = Server(
        devices, policy, arguments.host, arguments.port, max_clients=arguments.max_clients, token=token, tls=tls
    )
    address = channels.endpoint(arguments.host, server.port)
    print(f"serving {', '.join(map(str, devices))} at remote://{address}", flush=True)
    while not signals:
        time.sleep(0.1)  # a signal that another thread takes would not end a wait on a lock
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)  # a second one ends it at once
    log.info("draining")
    if not server.drain(arguments.grace):
        log.warning("clients were still at work after %g s", arguments.grace)
        os._exit(1)  # a thread that is inside an op cannot be stopped, and the interpreter would wait for it
