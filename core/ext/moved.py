"""Modules that have moved since a release. Their old paths still import, for programs and for pickles."""

from __future__ import annotations

import importlib
import sys
import types
from typing import Any

#: Each old module, and those that now hold its names.
_HOMES = {
    "ext.backend.opened": ["ext.backend.lookup"],
    "ext.lang.functions": ["ext.lang.frontend.functions"],
    "ext.lang.kernels": ["ext.lang.threads.kernels"],
    "ext.lang.lifting": ["ext.lang.elementwise_ops"],
    "ext.nn.attention": ["ext.nn.sdpa"],
    "ext.nn.weighted": ["ext.nn.linear_layers"],
    "ext.tracing": ["ext.graph"],
    "ext.tracing.function": ["ext.graph.function"],
    "ext.tracing.profiling": ["ext.graph.profiling"],
}


class _Moved(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        for home in () if name.startswith("__") else map(importlib.import_module, _HOMES[self.__name__]):
            if hasattr(home, name):
                return getattr(home, name)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


def install() -> None:
    """Register the old paths in `sys.modules`. Importing one then cannot replace a function of the same name."""
    for old in _HOMES:
        module, (package, _, name) = sys.modules.setdefault(old, _Moved(old)), old.rpartition(".")
        if package in sys.modules:
            vars(sys.modules[package]).setdefault(name, module)
