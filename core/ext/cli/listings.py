"""`ext backends`, `ext devices` and `ext ops`."""

from __future__ import annotations

import argparse
import importlib
import json
import sys
from typing import Any

import attrs

import ext
from ext.backend import PRIMITIVES
from ext.backend.plugins import registry
from ext.cli import support
from ext.cli.common import add_command, import_user_code, print_table
from ext.dispatch import declare, table
from ext.serving import LIBRARIES


def add_commands(commands: Any) -> None:
    """Add this module's commands."""
    for name, run in (("backends", _backends), ("devices", _devices), ("ops", _ops)):
        parser = add_command(commands, name, run)
        formats = parser.add_mutually_exclusive_group()
        formats.add_argument("--json", action="store_true", help="print a list of objects, each with a name")
        if name == "devices":
            parser.add_argument("names", nargs="*", metavar="DEVICE", help="only these, such as remote://host:port")
    formats.add_argument("--markdown", action="store_true", help="print the support matrix, by family of ops")
    parser.add_argument("--all", action="store_true", help="also list private ops")
    parser.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="also list the ops of a module or file",
    )


def _show(arguments: argparse.Namespace, items: list[dict[str, Any]], rows: list[list[object]]) -> None:
    if arguments.json:
        print(json.dumps(items, indent=2))
    else:
        print_table(rows)


def _backends(arguments: argparse.Namespace) -> None:
    """List the installed backends, and why any is unavailable."""
    found = ext.backends()
    rows: list[list[object]] = [["backend", "has run on", "status"]]
    for each in found:
        hardware = each.verified_on or ("no hardware: compiled only" if each.name in registry.backends else "-")
        rows.append([each.name, hardware, "available" if each.available else f"unavailable: {each.reason}"])
    _show(arguments, [each._asdict() for each in found], rows)


def _named(name: str) -> list[ext.Device]:
    """A device, or all those of a server whose address names none."""
    first = ext.device(name)
    return [ext.device(each) for each in first.engine.siblings()] or [first]


def described(device: ext.Device) -> dict[str, Any]:
    """A device and its properties, as JSON can hold them."""
    compiler, properties = device.engine.compiler, attrs.asdict(device.properties, recurse=False)
    properties["intrinsics"] = sorted(device.properties.intrinsics)
    properties["dtypes"] = sorted(dtype.name for dtype in device.properties.dtypes)
    properties["matrix"] = [f"{each.input} {each.m}x{each.n}x{each.k}" for each in device.properties.matrix]
    facts = {"name": device.name, "api": device.api, "compiler": compiler and compiler.language}
    return {**facts, "description": device.description, "backend": device.backend, "properties": properties}


def _devices(arguments: argparse.Namespace) -> None:
    """List the devices that work."""
    items = list(map(described, [each for name in arguments.names for each in _named(name)] or ext.devices()))
    columns = ("name", "api", "compiler", "description")
    rows: list[list[object]] = [[item[key] or "-" for key in columns] for item in items]
    _show(arguments, items, [["device", *columns[1:]], *rows])


def _is_public(id: str) -> bool:
    """A built-in op is public if a library exports its name, or if the plugin contract names it."""
    name = id.rpartition(".")[2]
    if id.startswith("ext.") and id not in (*PRIMITIVES, "ext.fft.transform"):
        return any(name in library.__all__ for library in (ext, ext.nn, ext.quant, ext.fft, ext.linalg, ext.random))
    return not name.startswith("_")


def _ops(arguments: argparse.Namespace) -> None:
    """Show the table: which entry serves each op on each backend."""
    registry.load()
    loaded = [
        *map(importlib.import_module, LIBRARIES),
        *map(import_user_code, arguments.modules),
    ]
    backends = sorted(registry.backends)
    for backend in backends:
        registry.implement(backend)
    for name, error in registry.failures.items():
        print(f"ext: the ops of {name} may be missing: {error}", file=sys.stderr)
    if arguments.markdown:
        print(support.page())
        return
    items: list[dict[str, Any]] = []
    for name, op in sorted(declare.OPS.items()):
        if not (arguments.all or _is_public(name)):
            continue
        plain, tracked = (
            {b: [r.label for r in table.routes(op, b, autodiff)] for b in backends} for autodiff in (False, True)
        )
        items.append({"name": name, "backends": plain, "tracked": tracked})
    rows: list[list[object]] = [["op", *backends, "gradient"]]
    for item in items:
        gradients = dict.fromkeys(labels[0] for labels in item["tracked"].values() if labels)
        rows.append(
            [
                item["name"],
                *(next(iter(item["backends"][b]), "-") for b in backends),
                ", ".join(gradients) or "-",
            ]
        )
    del loaded  # the ops live as long as their modules
    _show(arguments, items, rows)
