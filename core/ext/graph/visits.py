"""For each kind of Python value: which guards it needs, and which other values it leads to."""

from __future__ import annotations

import contextvars
import functools
import gc
import operator
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ext.dispatch import entries
from ext.dispatch.tensor import DispatchTensor
from ext.graph import builtin_state, origins
from ext.graph.bytecode import Use
from ext.graph.guards import Contents, Namespace, Reading, weakly
from ext.graph.origins import ObjectOrigin
from ext.lang.frontend.guards import MISSING

if TYPE_CHECKING:
    from ext.graph.state_walker import StateWalker

MAX_VALUES = 1 << 18
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, object, type(...)})
_ADDING = frozenset({"append", "appendleft", "extend", "add"})
_LAYOUT = frozenset({"shape", "ndim", "size", "dtype"})
_CACHED = type(functools.cache(id))


def visit(walker: StateWalker, value: Any, label: str, uses: set[Use]) -> bool:
    """Watch as much of a value as these uses can see. True if that is all of it."""
    cls = type(value)
    if issubclass(cls, DispatchTensor):
        walker.tensors += [(label, part, part._storage.rewritten) for part in entries.parts(value)]
    elif issubclass(cls, types.ModuleType):
        return _visit_module(walker, value, uses)
    elif cls is dict:
        return _visit_dict(walker, value, label, uses)
    elif cls in builtin_state.COLLECTIONS:
        contents = _contents(walker, value, label)
        if uses <= _ADDING:
            return False
        _read(walker, contents)
    elif cls is np.ndarray and uses <= _LAYOUT:
        walker.guard(("layout", id(value)), Reading, label, lambda: (value.shape, value.dtype))
        return False
    elif cls is types.SimpleNamespace:
        _visit_object(walker, value, label)
        walker.passed += [value] * (None in uses)
        return None in uses
    elif cls is tuple:
        _push_items(walker, value, label)
    elif cls is types.FunctionType:
        _visit_function(walker, value, label)
    elif issubclass(cls, type):
        _visit_class(walker, value)
    elif cls in weakref.ProxyTypes:
        walker.push(_behind(value), label)
    else:
        _visit_object(walker, value, label)
    return True


def _visit_module(walker: StateWalker, module: types.ModuleType, uses: set[Use]) -> bool:
    origin, named = origins.of_globals(vars(module)), {use for use in uses if isinstance(use, str)}
    space = walker.globals_guard(vars(module))
    if origin is ObjectOrigin.OURS:  # it loads its members on first use, which is no change
        space.before |= {name: getattr(module, name) for name in named - space.wanted if hasattr(module, name)}
        walker.watch(space, named)
        return False
    walker.watch(space, named | (space.before.keys() & {"__getattr__"}))
    if whole := bool(uses - named) or "__dict__" in uses:
        walker.as_object(space, origin is ObjectOrigin.USER)
    return whole


def _visit_dict(walker: StateWalker, value: dict[Any, Any], label: str, uses: set[Use]) -> bool:
    contents = _contents(walker, value, label)
    if all(isinstance(use, tuple) for use in uses):
        space = walker.guard(("items", id(value)), Namespace, label, lambda: value, "{}[{!r}]", contents.as_dict())
        walker.watch(space, [key for (key,) in uses], subscripts=True)  # type: ignore[misc, str-unpack]
        return False
    if value is sys.modules:
        for name, module in list(value.items()):
            if origins.of_module(name) is ObjectOrigin.USER:
                walker.push(module, name)
    else:
        _read(walker, contents)
    return True


def _visit_function(walker: StateWalker, function: types.FunctionType, label: str) -> None:
    code = function.__code__
    origin = origins.of_globals(function.__globals__, code.co_filename)
    if origin is ObjectOrigin.OURS:  # it may wrap a function of the user's, as `ext.grad` and an op do
        cells = [_in_closure(lambda: function, position) for position in range(len(code.co_freevars))]
        for each in filter(callable, [getattr(function, "__wrapped__", None), *cells]):
            walker.push(each, label)
        return
    if origin is ObjectOrigin.INSTALLED:
        walker.packages.add(origins.package_of(function.__globals__))
    walker.functions[id(code)].append(function)
    names, owner = vars(function), weakly(function)
    read = (lambda: owner().__dict__) if names else weakly(names)  # an empty dict keeps nothing alive
    space = walker.guard(("attributes", id(function)), Namespace, label, read)
    space.is_fixed = not names
    walker.as_object(space, origin is ObjectOrigin.USER)
    if id(code) in walker.running:
        visit_closure(walker, function)


def visit_closure(walker: StateWalker, function: types.FunctionType) -> None:
    owner, code = weakly(function), function.__code__
    for position, (name, cell) in enumerate(zip(code.co_freevars, function.__closure__ or ())):
        read = functools.partial(_in_closure, owner, position)
        walker.push(walker.variable(("cell", id(cell)), name, read), name, name)
    fields = ["__code__"] + ["__defaults__"] * bool(function.__defaults__)
    for field in fields + ["__kwdefaults__"] * bool(code.co_kwonlyargcount):
        label = f"{function.__name__}.{field}"
        value = walker.variable((field, id(function)), label, lambda field=field: getattr(owner(), field, None))  # type: ignore[misc]
        walker.push(None if value is code else value, label)


def _visit_class(walker: StateWalker, cls: type) -> None:
    origin = origins.of_module(cls.__module__)
    if builtin_state.is_fixed(cls) or origin is ObjectOrigin.OURS:
        return
    owner = weakly(cls)
    space = walker.guard(("attributes", id(cls)), Namespace, cls.__name__, lambda: owner().__dict__)
    space.special = {name for name, member in space.before.items() if _is_special_method(name, member)}
    space.is_class = True
    walker.as_object(space, origin in (ObjectOrigin.USER, ObjectOrigin.INSTALLED))
    for name in space.special:
        walker.push(space.before[name], f"{cls.__name__}.{name}")
    for other in (*cls.__bases__, type(cls)):
        walker.push(other, other.__name__)


def _visit_object(walker: StateWalker, value: Any, label: str) -> None:
    cls = type(value)
    origin = origins.of_module(cls.__module__)
    if origin is ObjectOrigin.OURS and not issubclass(cls, (functools.partial, tuple)):
        walker.push(getattr(value, "__dict__", {}).get("__wrapped__"), label)
        return
    if cls in (staticmethod, classmethod):
        return walker.push(value.__func__, label)
    walker.push(cls, cls.__name__)
    _attributes_of(walker, value, label, origin is not ObjectOrigin.QUIET)
    if base := builtin_state.compiled_base(cls):
        _visit_compiled(walker, value, base, label)


def _visit_compiled(walker: StateWalker, value: Any, base: type, label: str) -> None:
    if issubclass(base, (dict, *builtin_state.COLLECTIONS)):
        _read(walker, _contents(walker, value, label))
        walker.push(getattr(value, "default_factory", None) if "default_factory" in vars(base) else None, label)
    elif issubclass(base, tuple | frozenset):
        _push_items(walker, base.__iter__(value), label)
    elif issubclass(base, builtin_state.WRAPPERS):
        _visit_wrapper(walker, value, label)
    elif base in (operator.attrgetter, operator.methodcaller):
        walker.use_any_attribute()
    elif issubclass(base, weakref.ref):
        walker.push(walker.variable(("target", id(value)), label, value), label)
    elif base is contextvars.ContextVar and value.name == "numpy.ufunc.extobj":
        # Each `np.errstate` sets it to a new opaque object, so compare the settings.
        walker.guard(("state", id(value)), Reading, "np.geterr()", np.geterr)
    elif base is contextvars.ContextVar:
        walker.push(walker.variable(("context", id(value)), label, functools.partial(_in_context, value)), label)
    elif base is _CACHED:
        walker.guard(("state", id(value)), Reading, f"the cache of {label}", lambda: value.cache_info().currsize)
        _visit_cache(walker, value, label)
    elif not builtin_state.is_inert(value, base):
        if builtin_state.is_memory(value):
            walker.exposed(lent_only=builtin_state.owns_its_memory(value))
        if read := builtin_state.reader(value, base):
            walker.guard(("state", id(value)), Reading, label, read)
            if isinstance(value, np.ndarray) and value.dtype == object:
                _push_items(walker, value.flat, label)
        elif isinstance(value, np.ndarray):
            walker.give_up(f"{label}, a writeable array of over {builtin_state.MAX_ARRAY_BYTES >> 20} MiB")
        else:
            walker.opaque.append((f"{label}, of type {type(value).__name__}", builtin_state.entry_points(type(value))))


def _visit_cache(walker: StateWalker, cached: Any, label: str) -> None:
    """A hit runs no code, so the function counts as running, and the stored results as reached."""
    function = cached.__wrapped__
    walker.push(function, label)
    if isinstance(function, types.FunctionType) and origins.of_globals(function.__globals__) is ObjectOrigin.USER:
        walker.activate(function.__code__, function.__globals__, False)
    results = [each for each in gc.get_referents(cached) if each is not vars(cached)]
    stored = [item for each in results for item in (each.values() if type(each) is dict else [each])]
    _push_items(walker, [each for each in stored if type(each).__name__ != "_lru_list_elem"], f"{label}()")


def _visit_wrapper(walker: StateWalker, value: Any, label: str) -> None:
    if isinstance(value, functools.partial) and isinstance(value.func, types.BuiltinFunctionType):
        walker.calls_builtin(value.func)  # no event tells of a call that compiled code makes
    if isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
        if not isinstance(value.__self__, types.ModuleType):
            walker.use_attributes([value.__name__])
            walker.push(value.__self__, f"{label}.__self__")
    elif isinstance(value, types.MethodType):
        walker.push(value.__func__, label)
        walker.push(value.__self__, type(value.__self__).__name__)
    else:
        for each in gc.get_referents(value):
            walker.push(each, label)


def _attributes_of(walker: StateWalker, value: Any, label: str, opens: bool) -> None:
    cls, owner = type(value), weakly(value)
    if cls.__dictoffset__ or issubclass(cls, threading.local):
        space = walker.guard(("attributes", id(value)), Namespace, label, lambda: owner().__dict__)
        walker.as_object(space, opens)
    if builtin_state.is_fixed(cls):
        return
    if origins.of_module(cls.__module__) is ObjectOrigin.USER:
        walker.variable(("class", id(value)), f"{label}.__class__", lambda: type(owner()))
    slots = {
        name: member
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType
    }
    if slots:
        walker.as_object(walker.guard(("slots", id(value)), Namespace, label, lambda: _slots(owner(), slots)), opens)


def _contents(walker: StateWalker, container: Any, label: str) -> Contents:
    contents: Contents = walker.guard(("contents", id(container)), Contents, label, container)
    return contents


def _read(walker: StateWalker, contents: Contents) -> None:
    contents.is_read = True
    if len(contents.before) > MAX_VALUES:
        return walker.give_up(f"{contents.label}, which holds over {MAX_VALUES} values")
    if not isinstance(contents.container, dict):
        return _push_items(walker, contents.before, contents.label)
    for key, item in contents.as_dict().items():
        walker.push(key, f"a key of {contents.label}")
        if type(item) not in ATOMS:
            walker.push(item, f"{contents.label}[{repr(key) if type(key) in ATOMS else '...'}]")


def _push_items(walker: StateWalker, items: Iterable[Any], label: str) -> None:
    walker.pending += [(item, f"{label}[{n}]", None) for n, item in enumerate(items) if type(item) not in ATOMS]


def _is_special_method(name: Any, member: Any) -> bool:
    works = callable(member) or hasattr(type(member), "__get__")
    return str(name).startswith("__") and works and type(member) is not types.GetSetDescriptorType


def _in_closure(function: Callable[[], Any], position: int) -> Any:
    try:
        return function().__closure__[position].cell_contents
    except (ValueError, AttributeError):  # it is unset, or the function has been freed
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
        except (AttributeError, TypeError):  # it is unset, or the owner has been freed
            continue
    return found
