"""The state of objects and functions that are not written in Python: how to read it, or that it cannot be read."""

from __future__ import annotations

import array
import collections
import ctypes
import functools
import io
import mmap
import operator
import os
import pickle
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ext.graph import origins
from ext.graph.origins import ObjectOrigin

#: Comparing a larger array on every call would take longer than most replays.
MAX_ARRAY_BYTES = 1 << 24

_views: tuple[Any, ...] = ({}.keys(), {}.values(), {}.items())
#: These only hold references, which never change.
WRAPPERS = (
    types.MethodType, types.BuiltinMethodType, types.MethodWrapperType, types.MappingProxyType, functools.partial,
    property, staticmethod, classmethod, slice, operator.itemgetter, *map(type, _views),
)  # fmt: skip
COLLECTIONS = (list, set, collections.deque)
#: These have no state that a result could depend on, or only attributes.
_INERT = (
    types.SimpleNamespace, types.MemberDescriptorType, types.GetSetDescriptorType, types.MethodDescriptorType,
    types.WrapperDescriptorType, types.ClassMethodDescriptorType, threading.local, type(threading.Lock()),
    type(threading.RLock()), BaseException, np.ufunc, type(collections.namedtuple("Any", "field").field),  # type: ignore[attr-defined]
)  # fmt: skip
#: The methods that syntax calls, with no name in the code.
_IMPLICIT = frozenset(
    {"__call__", "__getitem__", "__iter__", "__len__", "__contains__", "__bool__", "__float__", "__int__", "__index__"}
)
_IMPURE_MODULES = frozenset({"time", os.name, "io", "_io", "_socket", "select", "_locale", "_uuid"})
_IMPURE_NAMES = frozenset(
    {"input", "now", "utcnow", "today", "fromfile", "getcontext", "start_new_thread", "start_joinable_thread"}
)
_HARMLESS_NAMES = frozenset({"sleep", "fspath", "getpid", "cpu_count", "text_encoding", "_path_normpath"})
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def is_fixed(cls: type) -> bool:
    """Whether nothing can set a class's attributes."""
    return bool(cls.__flags__ & _IMMUTABLE_TYPE or not cls.__flags__ & _HEAP_TYPE)


def compiled_base(cls: type) -> type | None:
    """The first of a class and its bases whose instances have fields that are not Python attributes."""
    for base in cls.__mro__:
        compiled = is_fixed(base) or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        if compiled and base.__basicsize__ > object.__basicsize__:
            return base
    return None


def is_inert(value: Any, base: type) -> bool:
    """Whether an object of a compiled class has no state of its own to watch."""
    if issubclass(base, _INERT) or _is_immutable(value):
        return True
    if isinstance(value, io.IOBase):
        return value is sys.stdout or value is sys.stderr or value.closed or not value.readable()
    return callable(value) and origins.of_module(getattr(value, "__module__", base.__module__)) is ObjectOrigin.STANDARD


def _is_immutable(value: Any) -> bool:
    """By convention it is, if compiled code hashes it by its value."""
    methods = (vars(cls)["__hash__"] for cls in type(value).__mro__ if "__hash__" in vars(cls))
    method: Any = next(each for each in methods if not isinstance(each, types.FunctionType))
    if method in (None, object.__hash__) or isinstance(value, memoryview | np.void):
        return False
    try:
        method.__get__(value)()
    except TypeError:
        return False
    return True


def reader(value: Any, base: type) -> Callable[[], Any] | None:
    """What gives the present state of an object of a compiled class, to compare with ==. None if nothing can."""
    if isinstance(value, np.ndarray):
        if _is_frozen(value):
            return lambda: (value.shape, value.dtype, value.flags.writeable)
        if value.nbytes > MAX_ARRAY_BYTES:
            return None
        return lambda: (value.shape, value.dtype, np.ndarray.tobytes(value))
    if isinstance(value, memoryview | np.void):
        return value.tobytes
    if isinstance(value, Iterator) or origins.of_module(base.__module__) is not ObjectOrigin.STANDARD:
        return None
    getstate = getattr(base, "getstate", None)  # a subclass of `random.Random` need not be picklable
    read = functools.partial(getstate or pickle.dumps, value)
    try:
        read()
    except Exception:  # each class has its own way to refuse
        return None
    return read


def is_memory(value: Any) -> bool:
    """Whether this is another library's array, or a buffer."""
    buffers = (memoryview, bytearray, mmap.mmap, array.array, ctypes.Array)
    return isinstance(value, buffers) or any(hasattr(type(value), name) for name in ("__dlpack__", "__array__"))


def owns_its_memory(value: Any) -> bool:
    """Whether an array's memory surely comes from no tensor."""
    while isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray):
        value = value.base
    return value.flags.owndata if isinstance(value, np.ndarray) else isinstance(value, bytearray | array.array)


def _is_frozen(value: Any) -> bool:
    while isinstance(value, np.ndarray):
        if value.flags.writeable:
            return False
        value = value.base
    return value is None or isinstance(value, bytes | mmap.mmap)


def entry_points(cls: type) -> set[str]:
    """The compiled methods and fields through which code could learn the state of an instance."""
    written = (types.FunctionType, property, staticmethod, classmethod)
    return {
        name
        for base in cls.__mro__[:-1]
        for name, member in vars(base).items()
        if not isinstance(member, written) and (name in _IMPLICIT or name == "__next__" or not name.startswith("__"))
    }


def impure_name(function: Any) -> str | None:
    """The name of a built-in function whose result may depend on more than its arguments; None for any other."""
    module, name = getattr(function, "__module__", None), function.__name__
    if name in _IMPURE_NAMES or (module in _IMPURE_MODULES and name not in _HARMLESS_NAMES):
        return f"{module}.{name}" if module else str(function.__qualname__)
    foreign = module is not None and origins.of_module(module) in (ObjectOrigin.INSTALLED, ObjectOrigin.USER)
    return f"{module}.{name}" if foreign else None
