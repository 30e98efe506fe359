"""The autodiff graph, and the backward pass over it."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from operator import attrgetter
from typing import Any

from ext import late
from ext.backend.layout import Layout
from ext.dispatch.tensor import DispatchTensor
from ext.errors import InvalidArgument, KindMismatch

STRATEGIES = ("none", "balanced")
_clock = itertools.count()


def now() -> int:
    """A time after every node's so far, and before every later one's."""
    return next(_clock)


class Node:
    """Where a tracked tensor came from. As it stands it passes its gradient to its parents unchanged."""

    __slots__ = ("parents", "layout", "checkpointing", "time")

    def __init__(self, parents: Sequence[Node], layout: Layout, checkpointing: str) -> None:
        self.parents = parents
        self.layout = layout
        self.checkpointing = checkpointing
        self.time = next(_clock)  # later than every parent's

    def pull(self, gradient: Any, wanted: Sequence[bool], tracked: bool) -> Sequence[Any]:
        """Each parent's share of the gradient, or None for zero. With `tracked`, the work is itself recorded."""
        return [gradient] * len(self.parents)


class Leaf(Node):
    """Where `track` starts."""

    __slots__ = ("device",)

    def __init__(self, tensor: DispatchTensor, checkpointing: str) -> None:
        super().__init__((), tensor._layout, checkpointing)
        self.device = tensor.device


class Move(Node):
    """A copy to another device, whose gradient is copied back."""

    __slots__ = ("source",)

    def __init__(self, tensor: DispatchTensor) -> None:
        super().__init__((tensor._node,), tensor._layout, tensor._node.checkpointing)
        self.source = tensor.device

    def pull(self, gradient: Any, wanted: Sequence[bool], tracked: bool) -> Sequence[Any]:
        return [gradient.to(self.source)]


def attach(tensor: DispatchTensor, node: Node) -> DispatchTensor:
    """The same data, standing at `node`."""
    tracked = DispatchTensor(tensor.device, tensor._storage, tensor._layout)
    tracked._node = node
    tracked._plain = tensor if tensor._node is None else tensor._plain
    return tracked


def track(tensor: DispatchTensor, checkpointing: str) -> DispatchTensor:
    """See `DispatchTensor.track`."""
    if tensor.kind != "float":
        raise KindMismatch(f"track: only float tensors have gradients, and this one is {tensor.kind} ({tensor.dtype})")
    if checkpointing not in STRATEGIES:
        raise InvalidArgument(f"track: checkpointing={checkpointing!r} is unknown; use 'none' or 'balanced'")
    return attach(tensor, Leaf(tensor, checkpointing))


def ancestry(roots: Collection[Node]) -> list[Node]:
    """The roots and every node behind them, oldest first."""
    found, pending = set(roots), list(roots)
    while pending:
        for parent in pending.pop().parents:
            if parent not in found:
                found.add(parent)
                pending.append(parent)
    return sorted(found, key=attrgetter("time"))


def backpropagate(
    seeds: Sequence[tuple[Node, DispatchTensor]],
    order: Sequence[Node],
    targets: Collection[Node],
    tracked: bool,
) -> dict[Node, DispatchTensor]:
    """The gradient at each target that one reaches. `order` is the seeds' ancestry."""
    useful = set(targets)
    for node in order:
        if not useful.isdisjoint(node.parents):
            useful.add(node)
    totals: dict[Node, Any] = {}

    def accumulate(node: Node, share: Any) -> None:
        earlier = totals.get(node)
        if isinstance(share, dict):  # by result, for a call with several
            totals[node] = merged = earlier or {}
            for position, part in share.items():
                merged[position] = late.add(merged[position], part) if position in merged else part
        else:
            totals[node] = share if earlier is None else late.add(earlier, share)

    for node, seed in seeds:
        accumulate(node, seed)
    reached = {}
    for node in reversed(order):
        gradient = totals.pop(node, None)
        if gradient is None:
            continue
        if node in targets:
            reached[node] = gradient
        wanted = [parent in useful for parent in node.parents]
        if any(wanted):
            for parent, want, share in zip(node.parents, wanted, node.pull(gradient, wanted, tracked)):
                if want and share is not None:
                    accumulate(parent, share)
    return reached
