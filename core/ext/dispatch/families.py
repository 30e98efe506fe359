"""Tracks which tensors are views of one another. A differentiable in-place write must update them all."""

from __future__ import annotations

import weakref
from typing import Any, Generic, TypeVar

from ext.backend.layout import Layout

T = TypeVar("T")


class Living(Generic[T]):
    """A weak set by identity. It is several times quicker to make and to add to than `weakref.WeakSet`."""

    __slots__ = ("_references",)

    def __init__(self) -> None:
        self._references: set[weakref.ref[T]] = set()

    def add(self, item: T) -> None:
        """Note an object for as long as it lives."""
        self._references.add(weakref.ref(item, self._references.discard))

    def items(self) -> list[T]:
        """Those that are alive."""
        return [item for reference in self._references.copy() if (item := reference()) is not None]


class Family:
    """A base tensor and its views. Either all of them are tracked, or none is.

    `layout` is the base's. A tracked family has a `node`, which is the base's latest place in the graph. An untracked
    one has `relatives`: its members, and the members of the families that `detach` connects it with.
    """

    __slots__ = ("layout", "node", "relatives")

    def __init__(self, layout: Layout, node: Any, relatives: Any) -> None:
        self.layout = layout
        self.node = node
        self.relatives = relatives


def family_of(tensor: Any) -> Family:
    """A tensor's family. One that has none yet becomes the base of a new one."""
    family: Family | None = tensor._family
    if family is None:
        family = Family(tensor._layout, tensor._node, Living() if tensor._node is None else None)
        if family.relatives is not None:
            family.relatives.add(tensor)
        tensor._family = family
    return family
