"""Guards on the Python values that a kernel captured. If one changes, the kernel is recompiled."""

from __future__ import annotations

import builtins
import math
import types
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ext.dispatch import trees
from ext.dtypes import DType

MISSING = object()
# Source text runs in a copy of its caller's namespace. This key holds the real globals, and the text's own names.
CALLER = "__ext_caller__"


def snapshot(value: Any) -> tuple[Any, ...]:
    """A key that distinguishes any two values that could compile differently: 1, 1.0 and True, or 0.0 and -0.0."""
    cls: Any = type(value)
    if isinstance(value, float | complex):
        return cls, repr(value)
    if isinstance(value, list | tuple):
        return cls, tuple(map(snapshot, value))
    if isinstance(value, dict):
        return cls, tuple((snapshot(key), snapshot(item)) for key, item in value.items())
    if isinstance(value, np.ndarray | np.generic):
        return cls, value.dtype, value.shape, value.tobytes()
    if isinstance(value, set | frozenset):
        return cls, frozenset(map(snapshot, value))
    if isinstance(value, int | str | bytes | range | types.MethodType | types.BuiltinMethodType):
        return cls, value
    # A record is keyed by its fields, since its own == may equate values that compile differently.
    fields = trees.field_names(cls) if cls.__eq__ is not object.__eq__ else None
    return cls, Identity(value) if fields is None else snapshot([getattr(value, name) for name in fields])


class Identity:
    """Makes any object hashable by identity, and keeps it alive."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value


def _can_change(value: Any) -> bool:
    return isinstance(value, list | dict | set | np.ndarray) or (
        isinstance(value, tuple) and any(map(_can_change, value))
    )


def is_lazy_import(value: Any) -> bool:
    """Whether this is an unresolved `lazy import` (Python 3.15). It resolves when code loads it as a global."""
    return type(value) is getattr(types, "LazyImportType", None)


def _is_ours(module_name: Any) -> bool:
    return isinstance(module_name, str) and module_name.partition(".")[0] == "ext"


class Guards:
    """Reads captured values, and later checks that none has changed."""

    __slots__ = ("_names", "_others")

    def __init__(self) -> None:
        self._names: dict[Hashable, tuple[dict[str, Any], str, Any]] = {}
        self._others: dict[Hashable, tuple[Callable[[], Any], Any, Hashable]] = {}

    def hold(self) -> bool:
        """Whether compiling again would read the same values."""
        for names, name, value in self._names.values():
            if names.get(name, MISSING) is not value:
                return False
        for read, fixed, key in self._others.values():
            now = read()
            if now is not fixed and snapshot(now) != key:
                return False
        return True

    def extend(self, other: Guards) -> None:
        """Add the guards of `other`."""
        self._names |= other._names
        self._others |= other._others

    def global_name(self, names: dict[str, Any], name: str) -> Any:
        """A global or a built-in; `MISSING` if there is neither."""
        live, own = names.get(CALLER, (names, ()))
        if name not in own and (name in live or name not in names):
            names = live
        value = names.get(name, MISSING)
        if is_lazy_import(value):
            value = names[name] = value.resolve()
        if _is_ours(names.get("__name__")):
            pass
        elif isinstance(value, types.ModuleType) or value is MISSING:
            self._names[id(names), name] = (names, name, value)
        else:
            self._watch((id(names), name), lambda: names.get(name, MISSING))
        return getattr(builtins, name, MISSING) if value is MISSING else value

    def cell(self, cell: types.CellType) -> Any:
        """A variable of an enclosing function; `MISSING` if it has no value yet."""

        def read() -> Any:
            try:
                return cell.cell_contents
            except ValueError:
                return MISSING

        return self._watch(id(cell), read)

    def attribute(self, owner: Any, name: str) -> Any:
        """An attribute of a compile-time object; `MISSING` if it has none."""
        library = isinstance(owner, types.ModuleType) and (owner in (math, np) or _is_ours(owner.__name__))
        if library or isinstance(owner, int | float | complex | str | tuple | DType):
            return getattr(owner, name, MISSING)
        return self._watch((id(owner), name), lambda: getattr(owner, name, MISSING))

    def contents(self, value: Any) -> Any:
        """Guard the contents of a mutable object."""
        return self._watch(id(value), lambda: value) if _can_change(value) else value

    def _watch(self, place: Hashable, read: Callable[[], Any]) -> Any:
        value = read()
        self._others[place] = (read, object() if _can_change(value) else value, snapshot(value))
        return value
