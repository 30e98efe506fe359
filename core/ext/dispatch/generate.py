"""Compiles the small functions that are generated for each op."""

from __future__ import annotations

import linecache
import types
from collections.abc import Sequence
from typing import Any


def define(head: str, body: Sequence[str], label: str, namespace: dict[str, Any]) -> types.FunctionType:
    """The function with this `def` line and these statements, whose text tracebacks can show."""
    lines = [f"{head}:\n", *(f"    {line}\n" for line in body)]
    filename = f"<ext {label}>"
    linecache.cache[filename] = (0, None, lines, filename)
    made: dict[str, types.FunctionType] = {}
    exec(compile("".join(lines), filename, "exec"), namespace, made)
    return made.popitem()[1]
