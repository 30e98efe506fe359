"""Walks the Python state that the functions of a trace can reach, and copies each part before they can change it.

The roots are the function, its arguments, and the globals and closures of each function that runs. From an object the
walk follows every attribute that any of those functions names, or all of them if one computes a name. It goes further
each time that another function starts.
"""

from __future__ import annotations

import builtins
import contextvars
import functools
import gc
import operator
import sys
import threading
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ext.backend.opened import Device
from ext.dispatch import entries, trees
from ext.dispatch.tensor import DispatchTensor
from ext.lang.guards import MISSING
from ext.tracing import builtin_state, origins, signatures
from ext.tracing.bytecode import Name, Use, names_in
from ext.tracing.guards import Contents, Guard, Namespace, Reading, StateGuards, Variable, weakly
from ext.tracing.origins import Origin

_MAX_VALUES = 1 << 18
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, object, type(...)})
_ADDING = frozenset({"append", "appendleft", "extend", "add"})
_LAYOUT = frozenset({"shape", "ndim", "size", "dtype"})
_NOT_HOLDERS = (type, types.ModuleType, types.FunctionType, types.FrameType, DispatchTensor, Device)
_CACHED = type(functools.cache(id))


class Reach:
    """Make it before the function runs, tell it of each function that starts, and then take its `guards`."""

    def __init__(self) -> None:
        #: The first thing met that cannot be watched.
        self.unwatchable: str | None = None
        self._guards: dict[Any, Any] = {}
        #: By id, with its label. Keeping each value alive keeps the ids apart.
        self._seen: dict[int, tuple[Any, str]] = {}
        self._done: set[tuple[str, int]] = set()
        self._pending: list[tuple[Any, str, Name | None]] = []
        self._tensors: list[tuple[str, DispatchTensor, Any]] = []

        self._running: dict[int, types.CodeType] = {}
        self._functions: dict[int, list[types.FunctionType]] = defaultdict(list)  # by the id of their code
        self._inner_codes: set[int] = set()
        self._packages: set[str] = set()
        self._attributes: set[str] = set()
        self._any_attribute = self._compares = False
        #: Each `SimpleNamespace` that code passes on whole.
        self._passed: list[Any] = []
        self._uses: dict[Name | None, set[Use]] = defaultdict(set, {None: {None}})
        #: What was found under each name, and must be visited again when that has another use.
        self._found: dict[Name | None, dict[int, Any]] = defaultdict(dict)
        #: The namespaces in which every attribute's name is looked up, and whether a computed one is too.
        self._objects: dict[Namespace, bool] = {}
        self._opaque: list[tuple[str, set[str]]] = []

    def add_argument(self, value: Any, label: str) -> None:
        """Start from an argument. A trace's key holds the items and fields of a tree, but not its classes."""
        if isinstance(value, DispatchTensor):
            return
        found = signatures.children(value)
        self.add(value if found is None else type(value), label)
        for step, child in found or ():
            self.add_argument(child, trees.show((label, step)))

    def add(self, value: Any, label: str) -> None:
        """Start from a value, of which anything may be used."""
        self._push(value, label)
        self._walk()

    def give_up(self, what: str) -> None:
        """Note something that cannot be watched."""
        self.unwatchable = self.unwatchable or what

    def leads_to(self, code: types.CodeType, names: Mapping[str, Any]) -> bool:
        """Whether a library's function that `ext` calls is one of the user's choosing."""
        return id(code) in self._functions or origins.package_of(names) in self._packages

    def computes_names(self, code: types.CodeType) -> bool:
        """Whether some code may take an attribute that it does not name."""
        return names_in(code).any_attribute

    def calls_builtin(self, function: Any) -> None:
        """An observed function calls one that is not written in Python."""
        if name := builtin_state.impure_name(function):
            self.give_up(f"what {name}() gives")

    def enter(self, code: types.CodeType, names: dict[str, Any], general: bool) -> None:
        """A function is about to run. If it is `general`, the attributes that it computes are left to `open`."""
        if ("run", id(code) ^ id(names) << 64) in self._done:
            return
        self._done.add(("run", id(code) ^ id(names) << 64))
        self._enter(code, names, general)
        if code.co_freevars and id(code) not in self._functions and id(code) not in self._inner_codes:
            for function in gc.get_referrers(code):  # it came from somewhere that is not walked, such as an op's rules
                if isinstance(function, types.FunctionType):
                    self._push(function, code.co_name)
        self._walk()

    def open(self, values: Iterable[Any]) -> None:
        """Watch every attribute of those values that have been reached, and of all that they hold."""
        pending, new = list(values), {}
        while pending:
            value = pending.pop()
            if id(value) not in self._seen:  # the traced call made it, and may have put older objects in it
                if id(value) not in new and not isinstance(value, _NOT_HOLDERS):
                    new[id(value)] = value
                    pending += gc.get_referents(value)
                continue
            if not self._first("open", value):
                continue
            if isinstance(value, tuple | list | dict):
                pending += value.values() if isinstance(value, dict) else value
            for owner in () if isinstance(value, types.ModuleType) else (value, *type(value).__mro__):
                for kind in ("attributes", "slots"):
                    if self._objects.get(space := self._guards.get((kind, id(owner)))):  # type: ignore[arg-type]
                        self._watch_all(space)
                        pending += space.before.values() if owner is value else ()  # type: ignore[union-attr]
            self._walk()

    def guards(self) -> StateGuards:
        """The guards on all that was reached, once the function has returned."""
        for label, entry_points in self._opaque:
            if self._any_attribute or any(name.startswith("__") or name in self._attributes for name in entry_points):
                self.give_up(label)
        for space in self._objects:
            space.wanted |= self._attributes
        for space in self._guards.values():
            if isinstance(space, Namespace) and space.special:
                space.wanted |= {name for name in space.special if self._matters(space.before[name])}
        return StateGuards(self._guards.values(), self._tensors)

    def _matters(self, method: Any) -> bool:
        """A special method that did not run would not run after it was replaced, either."""
        return type(method) is not types.FunctionType or id(method.__code__) in self._running

    def _enter(self, code: types.CodeType, names: dict[str, Any], general: bool) -> None:
        used = names_in(code)
        self._running[id(code)] = code
        self._inner_codes.update(id(each) for each in code.co_consts if isinstance(each, types.CodeType))
        self._use(used.uses)
        self._name(used.attributes)
        if used.any_attribute and not general:
            self._name_any()
        self._compares |= used.compares and not general
        space = self._module(names)
        self._watch(space, used.globals)
        self._watch(self._module(vars(builtins)), used.globals - space.before.keys() - _STANDARD_BUILTINS)
        if used.any_variable and not general:
            self._watch_all(space)
        for name in used.imports:
            module = self._variable(("import", name), name, functools.partial(sys.modules.get, name))
            self._push(module, name)
        for function in self._functions.get(id(code), ()):
            self._closure(function)

    def _use(self, uses: Iterable[tuple[Name, Use]]) -> None:
        for name, use in uses:
            if use not in self._uses[name]:
                self._uses[name].add(use)
                self._pending += [(value, "", name) for value in self._found[name].values()]

    def _name(self, attributes: Iterable[str]) -> None:
        if new := set(attributes) - self._attributes:
            self._attributes |= new
            for space in self._objects:
                self._watch(space, space.before.keys() & new)

    def _name_any(self) -> None:
        if not self._any_attribute:
            self._any_attribute = True
            for space, opens in self._objects.items():
                if opens:
                    self._watch_all(space)

    def _push(self, value: Any, label: str, name: Name | None = None) -> None:
        if type(value) not in _ATOMS:
            self._pending.append((value, label, name))

    def _first(self, task: str, value: Any) -> bool:
        key = task, id(value)
        return key not in self._done and not self._done.add(key)  # type: ignore[func-returns-value]

    def _walk(self) -> None:
        while self._pending:
            batch, self._pending = self._pending, []  # breadth first, so that labels are short
            for value, label, name in batch:
                label = self._seen.setdefault(id(value), (value, label))[1]
                if len(self._seen) > _MAX_VALUES:
                    return self.give_up(f"{label}, as over {_MAX_VALUES} values lie on the way to it")
                if ("visit", id(value)) not in self._done:
                    self._found[name][id(value)] = value
                    if self._visit(value, label, self._uses[name]):
                        self._done.add(("visit", id(value)))
        while self._compares and self._passed:
            self.open([self._passed.pop()])

    def _visit(self, value: Any, label: str, uses: set[Use]) -> bool:
        """Watch as much of a value as these uses can see. True if that is all of it."""
        cls = type(value)
        if issubclass(cls, DispatchTensor):
            self._tensors += [(label, part, part._node) for part in entries.parts(value)]
        elif issubclass(cls, types.ModuleType):
            return self._visit_module(value, uses)
        elif cls is dict:
            return self._visit_dict(value, label, uses)
        elif cls in builtin_state.COLLECTIONS:
            contents = self._contents(value, label)
            if uses <= _ADDING:
                return False
            self._read(contents)
        elif cls is np.ndarray and uses <= _LAYOUT:
            self._guard(("layout", id(value)), Reading, label, lambda: (value.shape, value.dtype))
            return False
        elif cls is types.SimpleNamespace:
            self._visit_object(value, label)
            self._passed += [value] * (None in uses)
            return None in uses
        elif cls is tuple:
            self._push_items(value, label)
        elif cls is types.FunctionType:
            self._visit_function(value, label)
        elif issubclass(cls, type):
            self._visit_class(value)
        elif cls in weakref.ProxyTypes:
            self._push(_behind(value), label)
        else:
            self._visit_object(value, label)
        return True

    def _visit_module(self, module: types.ModuleType, uses: set[Use]) -> bool:
        origin, named = origins.of_globals(vars(module)), {use for use in uses if isinstance(use, str)}
        space = self._module(vars(module))
        if origin is Origin.OURS:  # it loads its members on first use, which is no change
            space.before |= {name: getattr(module, name) for name in named - space.wanted if hasattr(module, name)}
            self._watch(space, named)
            return False
        self._watch(space, named | (space.before.keys() & {"__getattr__"}))
        if whole := bool(uses - named) or "__dict__" in uses:
            self._as_object(space, origin is Origin.USER)
        return whole

    def _visit_dict(self, value: dict[Any, Any], label: str, uses: set[Use]) -> bool:
        contents = self._contents(value, label)
        if all(isinstance(use, tuple) for use in uses):
            space = self._guard(("items", id(value)), Namespace, label, lambda: value, "{}[{!r}]", contents.as_dict())
            self._watch(space, [key for (key,) in uses], subscripts=True)  # type: ignore[misc, str-unpack]
            return False
        if value is sys.modules:
            for name, module in list(value.items()):
                if origins.of_module(name) is Origin.USER:
                    self._push(module, name)
        else:
            self._read(contents)
        return True

    def _visit_function(self, function: types.FunctionType, label: str) -> None:
        code = function.__code__
        origin = origins.of_globals(function.__globals__, code.co_filename)
        if origin is Origin.OURS:  # it may wrap a function of the user's, as `ext.grad` and an op do
            inner = [getattr(function, "__wrapped__", None), *map(_in_cell, function.__closure__ or ())]
            for each in filter(callable, inner):
                self._push(each, label)
            return
        if origin is Origin.INSTALLED:
            self._packages.add(origins.package_of(function.__globals__))
        self._functions[id(code)].append(function)
        names, owner = vars(function), weakly(function)
        read = (lambda: owner().__dict__) if names else weakly(names)  # an empty dict keeps nothing alive
        space = self._guard(("attributes", id(function)), Namespace, label, read)
        space.is_fixed = not names
        self._as_object(space, origin is Origin.USER)
        if id(code) in self._running:
            self._closure(function)

    def _closure(self, function: types.FunctionType) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            self._push(self._variable(("cell", id(cell)), name, functools.partial(_in_cell, cell)), name, name)
        owner, code = weakly(function), function.__code__
        fields = ["__code__"] + ["__defaults__"] * bool(function.__defaults__)
        for field in fields + ["__kwdefaults__"] * bool(code.co_kwonlyargcount):
            label = f"{function.__name__}.{field}"
            value = self._variable((field, id(function)), label, lambda field=field: getattr(owner(), field, None))  # type: ignore[misc]
            self._push(None if value is code else value, label)

    def _visit_class(self, cls: type) -> None:
        origin = origins.of_module(cls.__module__)
        if builtin_state.is_fixed(cls) or origin is Origin.OURS:
            return
        owner = weakly(cls)
        space = self._guard(("attributes", id(cls)), Namespace, cls.__name__, lambda: owner().__dict__)
        space.special = {name for name, member in space.before.items() if _is_special_method(name, member)}
        space.is_class = True
        self._as_object(space, origin in (Origin.USER, Origin.INSTALLED))
        for name in space.special:
            self._push(space.before[name], f"{cls.__name__}.{name}")
        for other in (*cls.__bases__, type(cls)):
            self._push(other, other.__name__)

    def _visit_object(self, value: Any, label: str) -> None:
        cls = type(value)
        origin = origins.of_module(cls.__module__)
        if origin is Origin.OURS and not issubclass(cls, (functools.partial, tuple)):
            self._push(getattr(value, "__dict__", {}).get("__wrapped__"), label)
            return
        if cls in (staticmethod, classmethod):
            return self._push(value.__func__, label)
        self._push(cls, cls.__name__)
        self._attributes_of(value, label, origin is not Origin.QUIET)
        if base := builtin_state.compiled_base(cls):
            self._visit_compiled(value, base, label)

    def _visit_compiled(self, value: Any, base: type, label: str) -> None:
        if issubclass(base, (dict, *builtin_state.COLLECTIONS)):
            self._read(self._contents(value, label))
            self._push(getattr(value, "default_factory", None) if "default_factory" in vars(base) else None, label)
        elif issubclass(base, tuple | frozenset):
            self._push_items(base.__iter__(value), label)  # type: ignore[arg-type]
        elif issubclass(base, builtin_state.WRAPPERS):
            self._visit_wrapper(value, label)
        elif base in (operator.attrgetter, operator.methodcaller):
            self._name_any()
        elif issubclass(base, weakref.ref):
            self._push(self._variable(("target", id(value)), label, value), label)
        elif base is contextvars.ContextVar:
            self._push(self._variable(("context", id(value)), label, functools.partial(_in_context, value)), label)
        elif base is _CACHED:
            self._guard(("state", id(value)), Reading, f"the cache of {label}", lambda: value.cache_info().currsize)
            self._visit_cache(value, label)
        elif not builtin_state.is_inert(value, base):
            if read := builtin_state.reader(value, base):
                self._guard(("state", id(value)), Reading, label, read)
                if isinstance(value, np.ndarray) and value.dtype == object:
                    self._push_items(value.flat, label)
            elif isinstance(value, np.ndarray):
                self.give_up(f"{label}, a writeable array of over {builtin_state.MAX_ARRAY_BYTES >> 20} MiB")
            else:
                self._opaque.append(
                    (f"{label}, of type {type(value).__name__}", builtin_state.entry_points(type(value)))
                )

    def _visit_cache(self, cached: Any, label: str) -> None:
        """A hit runs no code, so the function counts as running, and the stored results as reached."""
        function = cached.__wrapped__
        self._push(function, label)
        if isinstance(function, types.FunctionType) and origins.of_globals(function.__globals__) is Origin.USER:
            self._enter(function.__code__, function.__globals__, False)
        results = [each for each in gc.get_referents(cached) if each is not vars(cached)]
        stored = [item for each in results for item in (each.values() if type(each) is dict else [each])]
        self._push_items([each for each in stored if type(each).__name__ != "_lru_list_elem"], f"{label}()")

    def _visit_wrapper(self, value: Any, label: str) -> None:
        if isinstance(value, functools.partial) and isinstance(value.func, types.BuiltinFunctionType):
            self.calls_builtin(value.func)  # no event tells of a call that compiled code makes
        if isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
            if not isinstance(value.__self__, types.ModuleType):
                self._name([value.__name__])
                self._push(value.__self__, f"{label}.__self__")
        elif isinstance(value, types.MethodType):
            self._push(value.__func__, label)
            self._push(value.__self__, type(value.__self__).__name__)
        else:
            for each in gc.get_referents(value):
                self._push(each, label)

    def _attributes_of(self, value: Any, label: str, opens: bool) -> None:
        cls, owner = type(value), weakly(value)
        if cls.__dictoffset__ or issubclass(cls, threading.local):
            space = self._guard(("attributes", id(value)), Namespace, label, lambda: owner().__dict__)
            self._as_object(space, opens)
        if builtin_state.is_fixed(cls):
            return
        if origins.of_module(cls.__module__) is Origin.USER:
            self._variable(("class", id(value)), f"{label}.__class__", lambda: type(owner()))
        slots = {
            name: member
            for base in reversed(cls.__mro__)
            if "__slots__" in vars(base)
            for name, member in vars(base).items()
            if type(member) is types.MemberDescriptorType
        }
        if slots:
            self._as_object(self._guard(("slots", id(value)), Namespace, label, lambda: _slots(owner(), slots)), opens)

    def _as_object(self, space: Namespace, opens: bool) -> None:
        self._objects[space] = opens
        self._watch(space, space.before.keys() & self._attributes)
        if opens and self._any_attribute:
            self._watch_all(space)

    def _module(self, names: dict[str, Any]) -> Namespace:
        label = str(names.get("__name__"))
        form = "{1}" if label == "__main__" else "{}.{}"
        space: Namespace = self._guard(("globals", id(names)), Namespace, label, lambda: names, form)
        space.is_fixed = True
        return space

    def _watch(self, space: Namespace, keys: Iterable[Any], subscripts: bool = False) -> None:
        for key in set(keys) - space.wanted:
            space.wanted.add(key)
            self._push(space.before.get(key), space.label_of(key), (key,) if subscripts else key)

    def _watch_all(self, space: Any) -> None:
        if not space.is_open:
            space.is_open = True
            keys = [key for key in space.before if not str(key).startswith(("__", "_abc_"))]
            space.wanted.update(keys)
            for key in keys:
                self._push(space.before[key], space.label_of(key))

    def _contents(self, container: Any, label: str) -> Contents:
        contents: Contents = self._guard(("contents", id(container)), Contents, label, container)
        return contents

    def _read(self, contents: Contents) -> None:
        contents.is_read = True
        if len(contents.before) > _MAX_VALUES:
            return self.give_up(f"{contents.label}, which holds over {_MAX_VALUES} values")
        if not isinstance(contents.container, dict):
            return self._push_items(contents.before, contents.label)
        for key, item in contents.as_dict().items():
            self._push(key, f"a key of {contents.label}")
            if type(item) not in _ATOMS:
                self._push(item, f"{contents.label}[{repr(key) if type(key) in _ATOMS else '...'}]")

    def _push_items(self, items: Iterable[Any], label: str) -> None:
        self._pending += [(item, f"{label}[{n}]", None) for n, item in enumerate(items) if type(item) not in _ATOMS]

    def _variable(self, key: Any, label: str, read: Callable[[], Any]) -> Any:
        return self._guard(key, Variable, label, read).before

    def _guard(self, key: Any, kind: Callable[..., Guard], *args: Any) -> Any:
        if key not in self._guards:
            self._guards[key] = kind(*args)
        return self._guards[key]


_STANDARD_BUILTINS = frozenset(name for name, value in vars(builtins).items() if callable(value))


def _is_special_method(name: Any, member: Any) -> bool:
    works = callable(member) or hasattr(type(member), "__get__")
    return str(name).startswith("__") and works and type(member) is not types.GetSetDescriptorType


def _in_cell(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _in_context(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return MISSING


def _behind(proxy: Any) -> Any:
    try:
        return proxy.__getattribute__.__self__
    except ReferenceError:
        return None


def _slots(owner: Any, members: Mapping[str, Any]) -> dict[str, Any]:
    found = {}
    for name, member in members.items():
        try:
            found[name] = member.__get__(owner)
        except (AttributeError, TypeError):  # it is unset, or the owner has ended
            continue
    return found
