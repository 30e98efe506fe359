"""Evaluates annotations one by one, string annotations too, in the scope where they were written."""

from __future__ import annotations

import inspect
import sys
import typing
from collections.abc import Mapping
from typing import Any


def caller_locals(depth: int) -> Mapping[str, Any]:
    """The local names of the frame `depth` levels above the caller; nothing for a module's own frame."""
    frame = sys._getframe(depth + 1)
    return {} if frame.f_locals is frame.f_globals else dict(frame.f_locals)


def evaluate(annotation: Any, module_names: dict[str, Any], local_names: Mapping[str, Any]) -> Any:
    """An annotation with every string in it evaluated. Raises `NameError` for a name that is not defined yet."""
    if annotation is inspect.Parameter.empty:
        return Any
    if isinstance(annotation, type) and not typing.get_args(annotation):
        return annotation

    def holder() -> None: ...

    holder.__annotations__ = {"it": annotation}
    # Distinct mappings keep `typing` from reusing what a forward reference meant in another module.
    return typing.get_type_hints(holder, module_names, dict(local_names), include_extras=True)["it"]
