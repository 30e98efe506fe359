"""The Python state that a function can reach, watched so that a trace ends when that changes.

From the function and its plain arguments it follows globals, closures, containers, and the attributes whose names stand
in the code that it has met. It reads the code of no installed library but the function's own.
"""

from __future__ import annotations

import dis
import functools
import inspect
import operator
import sysconfig
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ext.dispatch.tensor import DispatchTensor
from ext.lang.guards import MISSING, snapshot
from ext.tracing.signatures import CONSTANTS

_MAX_ITEMS = 4096  # of a container that is looked into
_MAX_PLACES = 1 << 14
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def _weakly(value: Any) -> Callable[[], Any]:
    """What gives the value back. A tensor or a model is not kept alive."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _attribute(owner: Callable[[], Any], name: str) -> Any:
    found = owner()
    value = getattr(found, "__dict__", {}).get(name, MISSING)
    if value is MISSING:
        value = inspect.getattr_static(found, name, MISSING)
    return getattr(found, name, MISSING) if isinstance(value, types.MemberDescriptorType) else value


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _holds_tensors(value: Any) -> bool:
    nested = isinstance(value, list | tuple | dict) and any(map(_holds_tensors, _items(value)[-_MAX_ITEMS:]))
    return nested or isinstance(value, DispatchTensor)


def _same(now: Any, then: Any) -> bool:
    return now is then or (isinstance(now, CONSTANTS) and snapshot(now) == snapshot(then))


class Surroundings:
    """Make it before the function runs, and `settle` it afterwards."""

    def __init__(self, function: Any, arguments: Sequence[Any]) -> None:
        self._places: list[tuple[Callable[[], Any], Callable[[], Any]]] = []
        self._containers: list[tuple[Any, list[Any]]] = []
        self._package = str(getattr(function, "__module__", "")).partition(".")[0]
        self._seen: dict[int, Any] = {}
        self._names = {"__call__": None}
        #: Each object, with how many of the names have been looked up on it.
        self._objects: list[list[Any]] = []
        self._pending = [function, *arguments]
        while self._pending and len(self._places) < _MAX_PLACES:
            while self._pending:
                self._visit(self._pending.pop())
            for entry in self._objects:
                self._look_up(entry[0], list(self._names)[entry[1] :])
                entry[1] = len(self._names)
        del self._objects, self._pending

    def settle(self) -> bool:
        """Stop watching what the function itself has changed, such as a counter. False if that holds a tensor."""
        self._seen.clear()
        places = [(read, then) for read, then in self._places if not _same(read(), then())]
        containers = [each for each in self._containers if not _is_unchanged(*each)]
        changed = [value for read, then in places for value in (read(), then())] + [each[0] for each in containers]
        self._places = [each for each in self._places if each not in places]
        self._containers = [each for each in self._containers if not any(each is other for other in containers)]
        return not any(map(_holds_tensors, changed))

    def hold(self) -> bool:
        """Whether the rest is as it was."""
        for read, then in self._places:
            if (now := read()) is not (before := then()) and not _same(now, before):
                return False
            if before is None and then.__class__ is weakref.ref:
                return False
        return all(_is_unchanged(*each) for each in self._containers)

    def _watch(self, read: Callable[[], Any]) -> None:
        value = read()
        if not isinstance(value, types.ModuleType) and value is not MISSING:
            self._places.append((read, _weakly(value)))
        self._pending.append(value)

    def _is_library(self, module: Any, file: Any) -> bool:
        package = str(module).partition(".")[0]
        return package == "ext" or (package != self._package and (not file or str(file).startswith(_LIBRARIES)))

    def _visit(self, value: Any) -> None:
        if id(value) in self._seen or isinstance(value, (DispatchTensor, np.ndarray, *CONSTANTS[:-1])):
            return
        self._seen[id(value)] = value
        if isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.MethodType):
            self._pending += [value.__func__, value.__self__]
        elif isinstance(value, functools.partial):
            self._pending += [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, property | staticmethod | classmethod):
            self._pending.append(getattr(value, "fget", None) or getattr(value, "__func__", None))
        elif isinstance(value, list | tuple | dict):
            if len(value) <= _MAX_ITEMS:
                self._containers += [(value, _items(value))] * (not isinstance(value, tuple))
                self._pending += _items(value)
        elif isinstance(value, types.ModuleType):
            if not self._is_library(value.__name__, getattr(value, "__file__", None)):
                self._objects.append([value, 0])
        elif type(value).__module__.partition(".")[0] == "ext":
            self._pending.append(getattr(value, "__wrapped__", None))
        else:
            self._objects.append([value, 0])

    def _visit_function(self, function: types.FunctionType) -> None:
        code, cells = function.__code__, function.__closure__ or ()
        if hasattr(function, "__ext_op__"):
            return
        if self._is_library(function.__globals__.get("__name__"), code.co_filename):
            self._pending += filter(callable, map(_contents, cells))  # it may wrap a function of the user's
            return
        for cell in cells:
            self._watch(functools.partial(_contents, cell))
        self._pending += function.__defaults__ or ()
        names, attributes = _names_in(code)
        self._names |= dict.fromkeys(attributes)
        for name in names:
            self._watch(functools.partial(function.__globals__.get, name, MISSING))

    def _look_up(self, owner: Any, names: Sequence[str]) -> None:
        held = _weakly(owner)
        for name in names:
            value = _attribute(held, name)
            if name in getattr(owner, "__dict__", ()) or not hasattr(value, "__get__"):
                self._watch(functools.partial(_attribute, held, name))
            else:  # a method
                self._pending.append(value)


def _is_unchanged(container: Any, items: list[Any]) -> bool:
    now = _items(container)
    return len(now) == len(items) and (all(map(operator.is_, now, items)) or all(map(_same, now, items)))


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals and the attributes that some code uses."""

    def instructions(each: types.CodeType) -> Iterator[dis.Instruction]:
        yield from dis.get_instructions(each)
        for inner in each.co_consts:
            yield from instructions(inner) if isinstance(inner, types.CodeType) else ()

    found = list(instructions(code))
    names = frozenset(each.argval for each in found if each.opname.endswith("_GLOBAL"))
    return names, frozenset(each.argval for each in found if each.opname.endswith(("_ATTR", "_METHOD")))
