"""A call's arguments and results as trees, and the key that the arguments give a trace."""

from __future__ import annotations

import copy
import enum
import inspect
import numbers
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from ext.autodiff.views import node_of
from ext.backend.device import Device
from ext.dispatch import entries, trees
from ext.dispatch.quantized import PackedTensor
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.dtypes import DType
from ext.errors import KindMismatch
from ext.graph.steps import map_dense
from ext.lang.frontend.guards import Identity, snapshot
from ext.lang.parameters import NARROW_LIMIT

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


def extras(value: Any) -> dict[str, Any]:
    """The attributes that an instance of a subclass of list, tuple or dict has beside its items."""
    found = getattr(value, "__dict__", {}) if isinstance(value, list | tuple | dict) else {}
    return {} if found is value else found


def mapped(function: Callable[[DispatchTensor], Any], value: Any) -> Any:
    """A copy of a tree, with a function applied to each dense tensor."""
    if (cls := value.__class__) is DispatchTensor:  # the usual cases, written out
        return function(value)
    if cls is list or cls is tuple:
        return cls([mapped(function, item) for item in value])
    if cls is dict:
        return {key: mapped(function, item) for key, item in value.items()}
    if isinstance(value, DispatchTensor):
        return map_dense(function, value)
    found = children(value)
    if not found:
        return copy.copy(value) if isinstance(value, list | dict) else value
    return trees.rebuilt(value, {step: mapped(function, child) for step, child in found})


def leaves(value: Any) -> list[Any]:
    """All in a tree that is no container."""
    found = children(value)
    return [value] if found is None else [leaf for _, child in found for leaf in leaves(child)]


def tensors_of(value: Any) -> list[DispatchTensor]:
    """The dense tensors of a tree, in the order in which `mapped` meets them."""
    return [part for leaf in leaves(value) if isinstance(leaf, DispatchTensor) for part in entries.parts(leaf)]


def named(function: Callable[..., Any], args: Any, kwargs: Any) -> list[tuple[str, Any]]:
    """Each argument of a call, with a name for messages."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    names = code.co_varnames[inspect.ismethod(function) : code.co_argcount] if code else ()
    return [*((names[n] if n < len(names) else f"args[{n}]", each) for n, each in enumerate(args)), *kwargs.items()]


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
                if value._node is not None:
                    node = node_of(value)
                    key += (node.checkpointing, not node.parents, self.nodes.setdefault(node, len(self.nodes)))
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
                if cls is not dict and (attributes := extras(value)):
                    key.append(snapshot(attributes))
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
