"""What the commands share: adding one, printing a table, and importing the user's code."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from ext.errors import ExtError, InvalidArgument


def add_command(commands: Any, name: str, run: Callable[[argparse.Namespace], int | None]) -> argparse.ArgumentParser:
    """Add a command that the docstring of `run` describes."""
    parser: argparse.ArgumentParser = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
    parser.set_defaults(run=run)
    return parser


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """Print rows in aligned columns."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows)]
    for row in rows:
        print("  ".join(str(cell).ljust(width) for cell, width in zip(row, widths)).rstrip())


def import_user_code(name: str) -> ModuleType:
    """Import a Python file by its path, or a module by its name."""
    path = Path(name)
    try:
        if path.suffix != ".py":
            sys.path.append(str(Path.cwd()))  # `python -m ext` looks here, and the installed script would not
            return importlib.import_module(name)
        spec = importlib.util.spec_from_file_location(path.stem, path.resolve())
        if not path.is_file() or spec is None or spec.loader is None:
            raise InvalidArgument(f"there is no file {name}")
        module = importlib.util.module_from_spec(spec)
        sys.modules.setdefault(path.stem, module)
        sys.path.insert(0, str(path.resolve().parent))
        spec.loader.exec_module(module)
    except ExtError:
        raise
    except Exception as error:
        raise InvalidArgument(f"importing {name} failed: {type(error).__name__}: {error}") from error
    return module
