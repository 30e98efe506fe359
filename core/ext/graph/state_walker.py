"""Walks the Python state that the functions of a trace can reach, and copies each part before they can change it.

The roots are the function, its arguments, and the globals and closures of each function that runs. From an object the
walk follows every attribute that any of those functions names, or all of them if one computes a name. It goes further
each time that another function starts.
"""

from __future__ import annotations

import builtins
import functools
import gc
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ext.backend.device import Device
from ext.dispatch import trees
from ext.dispatch.tensor import DispatchTensor
from ext.graph import builtin_state, origins, signatures, visits
from ext.graph.bytecode import Name, Use, names_in
from ext.graph.closures import Closures
from ext.graph.guards import Guard, GuardedVariable, Namespace, StateGuards
from ext.graph.visits import ATOMS, MAX_VALUES

_STANDARD_BUILTINS = frozenset(name for name, value in vars(builtins).items() if callable(value))
_NOT_HOLDERS = (type, types.ModuleType, types.FunctionType, types.FrameType, DispatchTensor, Device)


class StateWalker:
    """Make it before the function runs, tell it of each function that starts, and then take its `guards`."""

    def __init__(self, exposed: Callable[..., None] = lambda lent_only=False: None) -> None:
        #: Called when the function can reach something through which it might use a tensor's memory: see `Tracer`.
        self.exposed = exposed
        #: The first thing met that cannot be watched.
        self.unwatchable: str | None = None
        self._guards: dict[Any, Any] = {}
        #: By id, with its label. Keeping each value alive keeps the ids apart.
        self._seen: dict[int, tuple[Any, str]] = {}
        #: The ids of the values that have been visited in full, and of those that have been opened.
        self._visited: set[int] = set()
        self._opened: set[int] = set()
        self.pending: list[tuple[Any, str, Name | None]] = []
        self.tensors: list[tuple[str, DispatchTensor, Any]] = []

        self.running: dict[int, types.CodeType] = {}
        self.functions: dict[int, list[types.FunctionType]] = defaultdict(list)  # by the id of their code
        self._entered: set[tuple[int, int]] = set()
        self._inner_codes: set[int] = set()
        self._closures = Closures()
        self.packages: set[str] = set()
        self._attributes: set[str] = set()
        self._any_attribute = self._compares = False
        #: Each `SimpleNamespace` that code passes on whole.
        self.passed: list[Any] = []
        self._uses: dict[Name | None, set[Use]] = defaultdict(set, {None: {None}})
        #: What was found under each name, and must be visited again when that has another use.
        self._found: dict[Name | None, dict[int, Any]] = defaultdict(dict)
        #: The namespaces in which every attribute's name is looked up, and whether a computed one is too.
        self._objects: dict[Namespace, bool] = {}
        self.opaque: list[tuple[str, set[str]]] = []

    def add_argument(self, value: Any, label: str) -> None:
        """Start from an argument. A trace's key holds the items and fields of a tree, but not its classes."""
        if isinstance(value, DispatchTensor):
            return
        found = signatures.children(value)
        self.add(value if found is None else type(value), label)
        for step, child in found or ():
            self.add_argument(child, trees.show((label, step)))
        for name, extra in signatures.extras(value).items():
            self.add(extra, f"{label}.{name}")

    def add(self, value: Any, label: str) -> None:
        """Start from a value, of which anything may be used."""
        self.push(value, label)
        self._walk()

    def give_up(self, what: str) -> None:
        """Note something that cannot be watched."""
        self.unwatchable = self.unwatchable or what
        self.exposed()

    def leads_to(self, code: types.CodeType, names: Mapping[str, Any]) -> bool:
        """Whether a library's function that `ext` calls is one of the user's choosing."""
        return id(code) in self.functions or origins.package_of(names) in self.packages

    def calls_builtin(self, function: Any) -> None:
        """An observed function calls one that is not written in Python."""
        if name := builtin_state.impure_name(function):
            self.give_up(f"what {name}() gives")

    def enter(self, code: types.CodeType, names: dict[str, Any], general: bool) -> None:
        """A function is about to run. If it is `general`, the attributes that it computes are left to `open`."""
        if (id(code), id(names)) in self._entered:
            return
        self._entered.add((id(code), id(names)))
        self.activate(code, names, general)
        if code.co_freevars and id(code) not in self.functions and id(code) not in self._inner_codes:
            # It came from somewhere that is not walked, such as an op's rules.
            functions = self._closures.of(code, self._seen.values())
            for function in functions:
                self.push(function, code.co_name)
            if not functions:
                self.give_up(f"the closure of {code.co_qualname}, which gc.freeze() hides")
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
            if id(value) in self._opened:
                continue
            self._opened.add(id(value))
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
        for label, entry_points in self.opaque:
            if self._any_attribute or any(name.startswith("__") or name in self._attributes for name in entry_points):
                self.give_up(label)
        for space in self._objects:
            space.wanted |= self._attributes
        for space in self._guards.values():
            if isinstance(space, Namespace) and space.special:
                space.wanted |= {name for name in space.special if self._matters(space.before[name])}
        return StateGuards(self._guards.values(), self.tensors)

    def _matters(self, method: Any) -> bool:
        """A special method that did not run would not run after it was replaced, either."""
        return type(method) is not types.FunctionType or id(method.__code__) in self.running

    def activate(self, code: types.CodeType, names: dict[str, Any], general: bool) -> None:
        """Follow the names in some code."""
        used = names_in(code)
        self.running[id(code)] = code
        self._inner_codes.update(id(each) for each in code.co_consts if isinstance(each, types.CodeType))
        self._use(used.uses)
        self.use_attributes(used.attributes)
        if used.any_attribute and not general:
            self.use_any_attribute()
        self._compares |= used.compares and not general
        space = self.globals_guard(names)
        self.watch(space, used.globals)
        self.watch(self.globals_guard(vars(builtins)), used.globals - space.before.keys() - _STANDARD_BUILTINS)
        if used.any_variable and not general:
            self._watch_all(space)
        for name in used.imports:
            module = self.variable(("import", name), name, functools.partial(sys.modules.get, name))
            self.push(module, name)
        for function in self.functions.get(id(code), ()):
            visits.visit_closure(self, function)

    def _use(self, uses: Iterable[tuple[Name, Use]]) -> None:
        for name, use in uses:
            if use not in self._uses[name]:
                self._uses[name].add(use)
                self.pending += [(value, "", name) for value in self._found[name].values()]

    def use_attributes(self, attributes: Iterable[str]) -> None:
        """Watch these attributes on every object."""
        if new := set(attributes) - self._attributes:
            self._attributes |= new
            for space in self._objects:
                self.watch(space, space.before.keys() & new)

    def use_any_attribute(self) -> None:
        """Watch every attribute of every object."""
        if not self._any_attribute:
            self._any_attribute = True
            for space, opens in self._objects.items():
                if opens:
                    self._watch_all(space)

    def push(self, value: Any, label: str, name: Name | None = None) -> None:
        """Queue a value that was found under a name. With none, anything of it may be used."""
        if type(value) not in ATOMS:
            self.pending.append((value, label, name))

    def _walk(self) -> None:
        while self.pending:
            batch, self.pending = self.pending, []  # breadth first, so that labels are short
            for value, label, name in batch:
                label = self._seen.setdefault(id(value), (value, label))[1]
                if len(self._seen) > MAX_VALUES:
                    return self.give_up(f"{label}, as over {MAX_VALUES} values lie on the way to it")
                if id(value) in self._visited:
                    continue
                self._found[name][id(value)] = value
                try:
                    if visits.visit(self, value, label, self._uses[name]):
                        self._visited.add(id(value))
                except Exception as error:  # it must not surface in the user's function, which did not cause it
                    self.give_up(f"{label}, which raises {error!r} when it is inspected")
        while self._compares and self.passed:
            self.open([self.passed.pop()])

    def as_object(self, space: Namespace, opens: bool) -> None:
        """Look every attribute's name up in a namespace, and if it `opens`, computed ones too."""
        self._objects[space] = opens
        self.watch(space, space.before.keys() & self._attributes)
        if opens and self._any_attribute:
            self._watch_all(space)

    def globals_guard(self, names: dict[str, Any]) -> Namespace:
        """The guard on a module's globals."""
        label = str(names.get("__name__"))
        form = "{1}" if label == "__main__" else "{}.{}"
        space: Namespace = self.guard(("globals", id(names)), Namespace, label, lambda: names, form)
        space.is_fixed = True
        return space

    def watch(self, space: Namespace, keys: Iterable[Any], subscripts: bool = False) -> None:
        """Watch some keys of a namespace, and queue their values."""
        for key in set(keys) - space.wanted:
            space.wanted.add(key)
            self.push(space.before.get(key), space.label_of(key), (key,) if subscripts else key)

    def _watch_all(self, space: Any) -> None:
        if not space.is_open:
            space.is_open = True
            keys = [key for key in space.before if not str(key).startswith(("__", "_abc_"))]
            space.wanted.update(keys)
            for key in keys:
                self.push(space.before[key], space.label_of(key))

    def variable(self, key: Any, label: str, read: Callable[[], Any]) -> Any:
        """Watch one place, and give the value that it had when it was first reached."""
        return self.guard(key, GuardedVariable, label, read).before

    def guard(self, key: Any, kind: Callable[..., Guard], *args: Any) -> Any:
        """The guard under a key, which is made the first time."""
        if key not in self._guards:
            self._guards[key] = kind(*args)
        return self._guards[key]
