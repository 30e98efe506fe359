"""Whose code a module or a class is, which decides how closely a trace watches it."""

from __future__ import annotations

import enum
import os
import sys
import sysconfig
from collections.abc import Mapping
from typing import Any

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = (sysconfig.get_path("stdlib"), os.path.dirname(os.__file__), "<frozen ")
# What these do is output, or fills their own caches.
_QUIET = frozenset(
    {"importlib", "logging", "warnings", "_py_warnings", "traceback", "re", "typing", "abc", "pdb", "bdb"}
)


class ObjectOrigin(enum.Enum):
    """From the least watched to the most."""

    #: A backend, or a standard module that only reports or caches. Nor is anything that it calls watched.
    QUIET = enum.auto()
    #: `ext`, whose kernels have guards of their own.
    OURS = enum.auto()
    #: The rest of the standard library, and NumPy.
    STANDARD = enum.auto()
    #: Any other installed package.
    INSTALLED = enum.auto()
    USER = enum.auto()


def package_of(names: Mapping[str, Any]) -> str:
    """The top-level package of the module that has these globals."""
    return str(names.get("__name__")).partition(".")[0]


def of_globals(names: Mapping[str, Any], code_file: str = "") -> ObjectOrigin:
    """The origin of the module that has these globals. Generated code may have only its `code_file` to go by."""
    package, file = package_of(names), str(names.get("__file__") or code_file)
    installed = "site-packages" in file or "dist-packages" in file
    if package == "ext" or file.startswith((_PACKAGE, "<ext ")):
        return (
            ObjectOrigin.USER if str(names.get("__name__")).startswith("ext.testing.conformance") else ObjectOrigin.OURS
        )
    if package.startswith(("ext_backend_", "ext_cupy_engine", "_pydev", "pydevd")) or "<frozen importlib" in code_file:
        return ObjectOrigin.QUIET
    if package in sys.stdlib_module_names and not installed and (not file or file.startswith(_STANDARD)):
        return ObjectOrigin.QUIET if package in _QUIET else ObjectOrigin.STANDARD
    if package in ("numpy", "ml_dtypes") or package.startswith("namedtuple_"):
        return ObjectOrigin.STANDARD
    return ObjectOrigin.INSTALLED if installed else ObjectOrigin.USER


def of_module(name: Any) -> ObjectOrigin:
    """The origin of the module of this name, such as a class's `__module__`."""
    return of_globals(getattr(sys.modules.get(name) if isinstance(name, str) else None, "__dict__", {"__name__": name}))
