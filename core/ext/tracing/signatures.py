"""What decides a trace: the arguments' layouts and plain values, and what the function names from outside."""

from __future__ import annotations

import dis
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ext.dispatch import trees
from ext.dispatch.quantized import PackedTensor
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.errors import KindMismatch
from ext.lang.guards import snapshot
from ext.lang.parameters import NARROW_LIMIT

_EXACT = frozenset({int, bool, str, type(None)})


class Signature:
    """A call's arguments, taken apart. A batch cut from a larger tensor has the same `key` wherever it starts."""

    __slots__ = ("key", "cells", "starts", "derived")

    def __init__(self, arguments: Any) -> None:
        self.key: list[Any] = []
        #: The number of each storage.
        self.cells: dict[Storage, int] = {}
        #: By that number, the bytes that `key` leaves out of each offset. They are a multiple of 16.
        self.starts: dict[int, int] = {}
        #: Whether a tensor is the result of tracked ops.
        self.derived = False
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
                    offset = offset - self.starts[cell] // layout.dtype.itemsize, 2 * layout.end < NARROW_LIMIT
                    offset = offset[0] if offset[1] else (layout.offset,)
                key += (value.device, layout.shape, layout.strides, layout.dtype, offset, cell)
                if value._node is not None:
                    key.append(value._node.checkpointing)
                    self.derived |= bool(value._node.parents)
            elif cls in _EXACT:
                key += (cls, value)
            elif cls is tuple or cls is list:
                key += (cls, len(value))
                self._add(value)
            elif cls is PackedTensor:
                key += (value.scheme, value.shape, value.dtype)
                self._add(value.parts.values())
            elif children := list(trees.children(value)):
                key += (cls, tuple(step for step, _ in children))
                self._add(child for _, child in children)
            else:
                key.append(_plain(value))


def _plain(value: Any) -> Any:
    if isinstance(value, float | complex | dict | slice):
        return type(value), repr(value)
    try:
        hash(value)
    except TypeError:
        raise KindMismatch(
            f"jit: a plain argument is part of a trace's key, and {type(value).__name__} cannot be hashed; "
            "convert arrays with ext.asarray"
        ) from None
    return snapshot(value) if hasattr(value, "dtype") and hasattr(value, "tobytes") else (type(value), value)


def watch_names(function: Any) -> Callable[[], bool]:
    """Tells whether the numbers and tensors that a function and its helpers name, and never assign, are unchanged."""
    watched: list[tuple[Callable[[], Any], Callable[[], Any]]] = []
    found = list(_reached(function, {}))
    assigned = {(id(each.__globals__), name) for each in found for name in _names(each.__code__, "STORE_")}
    for each in found:
        for name, read in _outside(each):
            value = read()
            if (id(each.__globals__), name) in assigned:
                continue
            if isinstance(value, DispatchTensor):
                watched.append((read, weakref.ref(value)))
            elif isinstance(value, int | float | complex | str):
                watched.append((read, lambda value=value: value))  # type: ignore[misc]

    def hold() -> bool:
        for read, then in watched:
            now, before = read(), then()
            if now is not before and (isinstance(now, DispatchTensor) or snapshot(now) != snapshot(before)):
                return False
        return True

    return hold


def _names(code: types.CodeType, prefix: str) -> Iterator[str]:
    """The globals and enclosing variables that some code loads or stores."""
    for each in dis.get_instructions(code):
        if each.opname == prefix + "GLOBAL" or (each.opname == prefix + "DEREF" and each.argval in code.co_freevars):
            yield each.argval
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner, prefix)


def _outside(function: types.FunctionType) -> Iterator[tuple[str, Callable[[], Any]]]:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))

    def contents(cell: types.CellType) -> Any:
        try:
            return cell.cell_contents
        except ValueError:
            return None

    for name in dict.fromkeys(_names(function.__code__, "LOAD_")):
        if name in cells:
            yield name, types.MethodType(contents, cells[name])
        else:
            yield name, types.MethodType(function.__globals__.get, name)


def _reached(function: Any, seen: dict[Any, None]) -> Iterator[types.FunctionType]:
    """A function, and those that it names from its own module. One of ours, such as `ext.grad`'s, leads to any."""
    function = getattr(function, "__func__", function)
    if not isinstance(function, types.FunctionType) or function in seen or hasattr(function, "__ext_op__"):
        return
    seen[function] = None
    ours = str(function.__globals__.get("__name__")).partition(".")[0] == "ext"
    if not ours:
        yield function
    for name, read in _outside(function):
        value = read()
        if name in function.__code__.co_freevars or (
            not ours and getattr(value, "__globals__", 0) is function.__globals__
        ):
            yield from _reached(value, seen)
