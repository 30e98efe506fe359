"""A call's arguments and results as trees, and the key that the arguments give a trace."""

from __future__ import annotations

import enum
import inspect
import numbers
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from ext.backend.opened import Device
from ext.dispatch import trees
from ext.dispatch.quantized import PackedTensor
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.dtypes import DType
from ext.errors import KindMismatch
from ext.lang.guards import Identity, snapshot
from ext.lang.parameters import NARROW_LIMIT
from ext.tracing.steps import map_dense

_EXACT = frozenset({int, bool, str, type(None)})
#: What nothing can change, so that a replay may return it again.
CONSTANTS = (type(None), numbers.Number, np.generic, str, bytes, range, slice, enum.Enum, DType, Device, type)


def children(value: Any) -> list[tuple[Any, Any]] | None:
    """As `trees.children`; None for a leaf. A record that has more than its fields is one, and keeps its identity."""
    found = list(trees.children(value))
    if isinstance(value, list | tuple | dict):
        return found
    extra = found and trees.field_names(type(value)) and getattr(value, "__dict__", {}).keys() - dict(found).keys()
    return None if extra or not found else found


def mapped(function: Callable[[DispatchTensor], Any], value: Any) -> Any:
    """A copy of a tree, with a function applied to each dense tensor."""
    if isinstance(value, DispatchTensor):
        return map_dense(function, value)
    found = children(value)
    if not found:
        return value.copy() if isinstance(value, list | dict) else value
    return trees.rebuilt(value, {step: mapped(function, child) for step, child in found})


def leaves(value: Any) -> list[Any]:
    """All in a tree that is no container."""
    found = children(value)
    return [value] if found is None else [leaf for _, child in found for leaf in leaves(child)]


def named(function: Callable[..., Any], args: Any, kwargs: Any) -> list[tuple[str, Any]]:
    """Each argument of a call, with a name for messages."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    names = code.co_varnames[inspect.ismethod(function) : code.co_argcount] if code else ()
    return [*((names[n] if n < len(names) else f"args[{n}]", each) for n, each in enumerate(args)), *kwargs.items()]


class Copies:
    """A traced function gets copies of its arguments' trees. What it does to a record must reach the caller's."""

    def __init__(self, originals: Any, copies: Any) -> None:
        #: Each record, and each container in one, with its copy and what that held at first.
        self._pairs: list[tuple[Any, Any, dict[Any, Any]]] = []
        #: The original of every part, by the id of its copy.
        self._originals: dict[int, tuple[Any, Any]] = {}
        self._pair(originals, copies, False)

    def _pair(self, original: Any, copy: Any, in_record: bool) -> None:
        self._originals[id(copy)] = original, copy
        found = children(original)
        if found is None:
            return
        in_record |= trees.field_names(type(original)) is not None
        if in_record and copy is not original and not isinstance(copy, tuple):
            self._pairs.append((original, copy, _parts(copy)))
        for (_, child), (_, twin) in zip(found, trees.children(copy)):
            self._pair(child, twin, in_record)

    def write_back(self, outside: Callable[[DispatchTensor], DispatchTensor]) -> str | None:
        """Make the changes to the originals, and give the class of one that changed. `outside` converts a tensor."""

        def own(value: Any) -> Any:
            return self._originals[id(value)][0] if id(value) in self._originals else mapped(outside, value)

        changed = None
        for original, copy, before in self._pairs:
            now = _parts(copy)
            if list(now) == list(before) and all(
                now[step] is before[step] or _equal(now[step], before[step]) for step in now
            ):
                continue
            changed = type(original).__name__
            if isinstance(original, list):
                original[:] = map(own, copy)
            elif isinstance(copy, dict):
                original.clear()
                original.update({key: own(item) for key, item in copy.items()})
            else:
                for name in before.keys() - now.keys():
                    object.__delattr__(original, name)
                for name, value in now.items():
                    object.__setattr__(original, name, own(value))
        return changed


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, list | dict):
        return dict(trees.children(value))
    fields = (name for name in trees.field_names(type(value)) or () if hasattr(value, name))
    return {name: getattr(value, name) for name in fields} | getattr(value, "__dict__", {})


def _equal(a: Any, b: Any) -> bool:
    return isinstance(a, CONSTANTS) and snapshot(a) == snapshot(b)


class Signature:
    """A call's arguments, taken apart. A batch cut from a larger tensor has the same `key` wherever it starts."""

    __slots__ = ("key", "cells", "starts", "nodes")

    def __init__(self, arguments: Any) -> None:
        self.key: list[Any] = []
        #: The number of each storage.
        self.cells: dict[Storage, int] = {}
        #: By that number, the bytes that `key` leaves out of each offset. They are a multiple of 16.
        self.starts: dict[int, int] = {}
        #: The number of each tracked tensor's place in its graph.
        self.nodes: dict[Any, int] = {}
        self._add(arguments)

    def _add(self, values: Any) -> None:
        key, cells = self.key, self.cells
        for value in values:
            cls = value.__class__
            if cls is DispatchTensor:
                layout, count = value._layout, len(cells)
                cell, offset = cells.setdefault(value._storage, count), layout.offset
                if offset and cell == count and 2 * layout.end < NARROW_LIMIT:
                    self.starts[cell] = offset * layout.dtype.itemsize & -16
                if self.starts and cell in self.starts:
                    near = 2 * layout.end < NARROW_LIMIT
                    offset = offset - self.starts[cell] // layout.dtype.itemsize if near else (offset,)
                key += (value.device, layout.shape, layout.strides, layout.dtype, offset, cell)
                if (node := value._node) is not None:
                    key += (node.checkpointing, self.nodes.setdefault(node, len(self.nodes)))
            elif cls in _EXACT:
                key += (cls, value)
            elif cls is tuple or cls is list:
                key += (cls, len(value))
                self._add(value)
            elif cls is PackedTensor:
                key += (value.scheme, value.shape, value.dtype)
                self._add(value.parts.values())
            elif (found := children(value)) is not None:
                key += (cls, tuple(step for step, _ in found))
                self._add(child for _, child in found)
            else:
                key.append(_plain(value))


class _Weak(weakref.ref[Any]):
    """An object by identity, which it does not keep alive."""

    def __hash__(self) -> int:
        return self.number  # type: ignore[attr-defined, no-any-return]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Weak) and other() is self() and (self is other or self() is not None)


def _plain(value: Any) -> Any:
    cls: Any = type(value)
    if isinstance(value, float | complex | np.generic):
        return snapshot(value)
    if isinstance(value, slice):
        return cls, repr(value)
    attributes = None if isinstance(value, (*CONSTANTS, types.MethodType)) else getattr(value, "__dict__", None)
    mutable = attributes is not None and cls.__hash__ is None
    if mutable or cls.__eq__ is object.__eq__ or trees.field_names(cls) is not None:
        if not hasattr(value, "__weakref__"):
            return Identity(value)
        reference: Any = _Weak(value)
        reference.number = id(value)
        return reference
    try:
        hash(value)
    except TypeError:
        raise KindMismatch(
            f"jit: a plain argument is part of a trace's key, and {cls.__name__} cannot be hashed; "
            "convert arrays with ext.asarray"
        ) from None
    # Guards watch the traced object only, and its == may ignore what the function reads.
    return cls, value, attributes and snapshot(attributes)
