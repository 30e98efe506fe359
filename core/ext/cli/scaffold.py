"""`ext new-backend NAME`: a package to start a backend from."""

from __future__ import annotations

import argparse
import re
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

from ext.backend import CONTRACT, known
from ext.cli.common import add_command
from ext.errors import InvalidArgument


def add_commands(commands: Any) -> None:
    """Add this module's command."""
    parser = add_command(commands, "new-backend", _new_backend)
    parser.add_argument("name", help="what users will call it, such as my-gpu")
    parser.add_argument("--library", action="store_true", help="for a device that has a library of ops and no compiler")
    parser.add_argument("--directory", default=".", help="where to put the package's folder")


def _new_backend(arguments: argparse.Namespace) -> None:
    """Write the package ext-backend-NAME, which installs and passes `ext check` as it is."""
    name = arguments.name
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name):
        raise InvalidArgument(f"{name!r} cannot name a backend; use lower-case letters, digits, - and _, as in my-gpu")
    if name in (*known.KNOWN, *known.ALIASES, "auto"):
        raise InvalidArgument(f"the name {name!r} is taken; choose another")
    folder, module = Path(arguments.directory, f"ext-backend-{name}"), f"ext_backend_{name.replace('-', '_')}"
    kind = "library" if arguments.library else "compiler"
    files = {
        "pyproject.toml": "pyproject.toml",
        "README.md": "README.md",
        f"{module}/__init__.py": f"{kind}_plugin.py",
        f"{module}/{'ops' if arguments.library else 'engine'}.py": f"{kind}_body.py",
    }
    try:
        folder.mkdir(parents=True)
        (folder / module).mkdir()
        for path, source in files.items():
            template = resources.files(__package__).joinpath("templates", f"{source}.in").read_text()
            (folder / path).write_text(Template(template).substitute(name=name, module=module, contract=CONTRACT))
    except OSError as error:
        raise InvalidArgument(f"cannot create {folder}: {error.strerror}") from error
    print(f"Wrote {folder}. Next:\n  pip install -e {folder.resolve()}\n  ext check {name}")
