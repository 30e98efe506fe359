"""`ext doctor` and `ext cache`."""

from __future__ import annotations

import argparse
import json
import os
import platform
import warnings
from pathlib import Path
from typing import Any

import numpy as np

import ext
from ext.backend import trust
from ext.backend.known import install_hint
from ext.backend.plugins import registry
from ext.cache import DiskCache
from ext.cli.common import add_command
from ext.errors import InvalidArgument


def add_commands(commands: Any) -> None:
    """Add this module's commands."""
    parser = add_command(commands, "doctor", _doctor)
    parser.add_argument(
        "--report",
        type=Path,
        metavar="FILE",
        help="also write versions, devices, conformance results and a short benchmark as JSON; nothing is sent",
    )
    parser.add_argument("--device", action="append", help="check and time only this; by default all hardware")
    parser.add_argument("-k", dest="words", action="append", metavar="TEXT", help="only cases whose name has this text")
    parser = add_command(commands, "cache", _cache)
    parser.add_argument("action", nargs="?", choices=("info", "clear"), default="info")
    parser.add_argument("--json", action="store_true", help="print one object")


def _doctor(arguments: argparse.Namespace) -> int:
    """Try some kernels on every device, and say what is wrong. Exits with 1 if something is broken."""
    if not arguments.report and (arguments.device or arguments.words):
        raise InvalidArgument("doctor: --device and -k go with --report FILE")
    print(f"ext {ext.__version__}, Python {platform.python_version()}, NumPy {np.__version__}, {platform.platform()}")
    for name, value in sorted(os.environ.items()):
        if name.startswith("EXT_") and "TOKEN" not in name:
            print(f"{name}={value}")
    statuses, broken = ext.backends(), False
    trials: dict[str, str | None] = {}
    for status in statuses:
        if not status.available:
            broken |= status.name in registry.failures
            print(f"{'BROKEN' if status.name in registry.failures else 'absent'}  {status.name}: {status.reason}")
        elif status.name != "meta":
            for index, info in enumerate(registry.probe(status.name)):
                problem = trials[f"{status.name}:{index}"] = _try(f"{status.name}:{index}")
                broken |= problem is not None
                print(f"{'BROKEN' if problem else 'ok    '}  {status.name}:{index}: {problem or info.description}")
    if not any(status.name == "cpu" for status in statuses):
        print(f"advice  {install_hint('cpu')}, or kernels on the host run in the slow interpreter")
    folder = DiskCache.from_environment().folder
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    writable = existing.is_dir() and os.access(existing, os.W_OK)
    print(
        f"ok      cache: {folder}"
        if writable
        else f"advice  {folder} cannot be written, so each process compiles anew; set EXT_CACHE_DIR"
    )
    with warnings.catch_warnings(action="ignore"):
        print(f"default device: {ext.device()}")
    if arguments.report:
        from ext.cli import report

        chosen = [name if "://" in name else ext.device(name).name for name in arguments.device or ()]
        if strangers := [name for name in chosen if name not in trials]:
            raise InvalidArgument(f"doctor: a report is about this machine's devices, and {strangers[0]} is not one")
        broken |= not report.write(arguments.report, trials, chosen, arguments.words or ())
    return int(broken)


def _try(name: str) -> str | None:
    try:
        return trust.run_trial(ext.device(name))
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def _cache(arguments: argparse.Namespace) -> None:
    """Show or clear the disk cache of compiled kernels."""
    cache = DiskCache.from_environment()
    if arguments.action == "clear":
        cache.clear()
    entries, size = cache.usage()
    if arguments.json:
        print(
            json.dumps({"folder": str(cache.folder), "entries": entries, "bytes": size, "max_bytes": cache.max_bytes})
        )
    else:
        print(f"{cache.folder}: {entries} entries, {size} of at most {cache.max_bytes} bytes")
