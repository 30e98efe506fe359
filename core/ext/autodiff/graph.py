"""The autodiff graph."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from operator import attrgetter
from typing import Any

from ext.backend.device import Device
from ext.backend.layout import Layout
from ext.dispatch import levels
from ext.dispatch.tensor import DispatchTensor
from ext.errors import InvalidArgument, KindMismatch

STRATEGIES = ("none", "balanced")
_clock = itertools.count()


def now() -> int:
    """A timestamp later than every existing node's, and earlier than every future one's."""
    return next(_clock)


class AutogradNode:
    """The origin of a tracked tensor. The base class passes its gradient to its parents unchanged."""

    __slots__ = ("parents", "layout", "checkpointing", "time")

    #: Whether a copy with other tensors and nodes in its slots gives the first derivative of another call.
    copyable = False

    def __init__(self, parents: Sequence[AutogradNode], layout: Layout, checkpointing: str) -> None:
        self.parents = parents
        self.layout = layout
        self.checkpointing = checkpointing
        self.time = next(_clock)  # later than every parent's

    def pull(self, gradient: Any, wanted: Sequence[bool], tracked: bool) -> Sequence[Any]:
        """Each parent's gradient, or None for zero. With `tracked`, the backward pass is itself recorded."""
        return [gradient] * len(self.parents)


class Leaf(AutogradNode):
    """The node that `track` makes."""

    __slots__ = ("device",)
    copyable = True

    def __init__(self, tensor: DispatchTensor, checkpointing: str) -> None:
        super().__init__((), tensor._layout, checkpointing)
        self.device = tensor.device


class InputNode(Leaf):
    """The node that `vjp` makes for an untracked argument."""

    __slots__ = ()


class Argument(AutogradNode):
    """The node that `vjp` makes for a tracked argument. It keeps this derivative separate from outer ones."""

    __slots__ = ()


class Move(AutogradNode):
    """A copy to another device, whose gradient is copied back."""

    __slots__ = ("source",)
    copyable = True

    def __init__(self, parent: AutogradNode, source: Device) -> None:
        super().__init__((parent,), parent.layout, parent.checkpointing)
        self.source = source

    def pull(self, gradient: Any, wanted: Sequence[bool], tracked: bool) -> Sequence[Any]:
        return [gradient.to(self.source)]


def attach(tensor: DispatchTensor, node: AutogradNode) -> DispatchTensor:
    """A tensor with the same data, attached to `node`."""
    tracked = DispatchTensor(tensor.device, tensor._storage, tensor._layout)
    tracked._node = node
    tracked._plain = tensor if tensor._node is None else tensor._plain
    return tracked


def track(tensor: DispatchTensor, checkpointing: str, kind: type[Leaf] = Leaf) -> DispatchTensor:
    """See `DispatchTensor.track`."""
    if tensor.kind != "float":
        raise KindMismatch(f"track: only float tensors have gradients, and this one is {tensor.kind} ({tensor.dtype})")
    if checkpointing not in STRATEGIES:
        raise InvalidArgument(f"track: checkpointing={checkpointing!r} is unknown; use 'none' or 'balanced'")
    if level := levels.current():
        tensor = level.enter(tensor.detach() if kind is Leaf else tensor)
    return attach(tensor, kind(tensor, checkpointing))


def ancestry(roots: Collection[AutogradNode], since: int = 0) -> list[AutogradNode]:
    """The roots and all their ancestors, oldest first. The walk stops at nodes that are older than `since`."""
    found, pending = set(roots), list(roots)
    while pending:
        node = pending.pop()
        for parent in node.parents if node.time >= since else ():
            if parent not in found:
                found.add(parent)
                pending.append(parent)
    return sorted(found, key=attrgetter("time"))
