"""Differentiable in-place writes, in which the target or the value is tracked.

The memory is written as usual, so every alias sees the new values. The target's family then gets a new node. Anything
that a backward rule saved from that memory is copied out first.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ext import late
from ext.autodiff import saving
from ext.autodiff.graph import Argument, AutogradNode, Leaf
from ext.autodiff.views import Subregion, member_node, node_of, one_to_one
from ext.dispatch import memory
from ext.dispatch.families import Family, family_of
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.errors import NoGradient, TrackingMismatch

if TYPE_CHECKING:
    from ext.autodiff.totals import Total

_REMEDY = "write to ext.asarray(x, copy=True), or compute a new tensor"


class Write(AutogradNode):
    """The node of a base after a write. Its parents are the old base and the value, where those are tracked.

    It receives its gradient as a `Total`, changes only the written region, and passes the `Total` on.
    """

    __slots__ = ("has_base", "has_value", "place", "index", "last", "adds")
    copyable = True

    has_base: bool
    has_value: bool
    place: Subregion
    index: DispatchTensor | None
    last: DispatchTensor | None
    adds: bool

    def pull(self, gradient: Total, wanted: Sequence[bool], tracked: bool) -> Sequence[Any]:
        index, share = self.index, None
        if index is None and not self.adds and self.place.region is self.place.frame:
            return [None] * self.has_base + [gradient.value()] * self.has_value
        part = gradient.part(self.place)
        if self.has_value and wanted[-1]:
            share = part if index is None else late.pick(part, index)
            if self.last is not None:
                own = late.arange(self.last.shape[1], device=part.device)
                share = late.where(self.last == own[:, None], share, 0)
            share = late.astype(share, self.layout.dtype, copy=share is part)
        if self.has_base and wanted[0] and not self.adds:
            write(part, 0, index)
        return [gradient] * self.has_base + [share] * self.has_value


def prepare(subject: str, target: DispatchTensor, value: Any) -> None:
    """Refuse a write that cannot be differentiated, and make the target's memory safe to change."""
    nodes = [node_of(each) for each in (target, value) if getattr(each, "tracked", False)]
    if nodes[0].checkpointing != nodes[-1].checkpointing:
        raise TrackingMismatch(
            f"{subject}: the target is tracked with checkpointing={nodes[0].checkpointing!r} and the value with "
            f"{nodes[-1].checkpointing!r}; track both with one strategy"
        )
    family = family_of(target)
    if isinstance(family.node, Leaf | Argument):
        raise NoGradient(
            f"{subject}: the target came from .track() or is an argument of ext.grad, or is a view of such a tensor, "
            f"and would lose its gradient; {_REMEDY}"
        )
    if not one_to_one(family.layout):
        raise NoGradient(f"{subject}: this write has a gradient, and the target's elements overlap; {_REMEDY}")
    if isinstance(target._storage, memory.Twin):
        raise NoGradient(f"{subject}: this write has a gradient, and the target is an argument of ext.jit; {_REMEDY}")
    saving.preserve(target._storage)
    if target._storage.aliased or (family.node is None and holders(target) > len(family.relatives.items())):
        raise NoGradient(
            f"{subject}: this write has a gradient, and the target shares its memory with a tracked tensor, another "
            f"library or a tensor that is not known as its view; {_REMEDY}"
        )


def holders(tensor: DispatchTensor) -> int:
    """How many objects refer to a tensor's storage, including the tensor itself."""
    return _references(tensor) - _ALONE + 1


def _references(tensor: DispatchTensor) -> int:
    return sys.getrefcount(tensor._storage)


_ALONE = _references(DispatchTensor(None, Storage(None), None))  # type: ignore[arg-type]


def write(
    target: DispatchTensor,
    value: Any,
    index: DispatchTensor | None = None,
    last: DispatchTensor | None = None,
    adds: bool = False,
) -> None:
    """`ops.gathering.put`, recorded if a tensor is tracked. A tracked value has the shape and dtype of its region."""
    tensor = isinstance(value, DispatchTensor)
    source = node_of(value) if tensor and value.tracked else None
    if not source and not target.tracked:
        late.put(target, value, index, last, adds)
        return
    saving.preserve(target._storage)
    late.put(target._untracked(), value._untracked() if tensor else value, index, last, adds)
    record(target, source, index, last, adds)


def record(
    target: DispatchTensor,
    value: AutogradNode | None,
    index: DispatchTensor | None = None,
    last: DispatchTensor | None = None,
    adds: bool = False,
) -> None:
    """Record a write that has been made. The value either has a node, or is constant."""
    family = family_of(target)
    parents = [each for each in (family.node, value) if each is not None]
    node = Write(parents, family.layout, parents[0].checkpointing)
    node.has_base, node.has_value = family.node is not None, value is not None
    node.place, node.index, node.last, node.adds = Subregion(family.layout, target._layout), index, last, adds
    family.node, target._storage.rewritten = node, node.time
    if not node.has_base:
        _start_tracking(family)


def _start_tracking(family: Family) -> None:
    for member in family.relatives.items():
        if member._family is family:
            member._plain = DispatchTensor(member.device, member._storage, member._layout)
            member._node = member_node(family, member._layout)
    family.relatives = None


def overwrite(subject: str, target: DispatchTensor, value: DispatchTensor) -> None:
    """The last step of `target += ...` and similar operators, where the result is tracked."""
    if level := value.device.level:
        target = level.enter(target, True)
    prepare(subject, target, value)
    write(target, late.astype(value, target.dtype, copy=False))
