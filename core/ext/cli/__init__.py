"""The `ext` command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any

import ext
from ext.backend.plugins import registry
from ext.cli import bench, check, compiling, listings, maintenance, scaffold


def make_parser() -> tuple[argparse.ArgumentParser, Any]:
    """The parser of the core's commands, and its subparsers, to which plugins add."""
    parser = argparse.ArgumentParser(prog="ext", description=ext.__doc__)
    parser.add_argument("--version", action="version", version=f"ext {ext.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (listings, maintenance, compiling, check, bench, scaffold):
        module.add_commands(commands)
    return parser, commands


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return the exit status: 1 for a failure, 2 for bad usage."""
    parser, commands = make_parser()
    argv = sys.argv[1:] if argv is None else argv
    if not argv or argv[0] not in commands.choices:  # the core's own commands need not wait for the plugins to load
        registry.add_commands(commands)
    arguments = parser.parse_args(argv)
    try:
        status: int = arguments.run(arguments) or 0
        sys.stdout.flush()
    except ext.ExtError as error:
        print(f"ext: {type(error).__name__}: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as in `ext ops | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    return status
