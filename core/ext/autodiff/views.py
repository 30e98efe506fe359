"""Tracked views, and reads of a part of a tensor. A family is a base tensor and its views.

A view's gradient goes straight to its region of its base's gradient, so its cost is proportional to the view's size.
After a write to the base, each view gets a new node when it is next used.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ext import late
from ext.autodiff.graph import AutogradNode, attach
from ext.autodiff.saving import Saved
from ext.backend.layout import Layout
from ext.dispatch.families import Family, family_of
from ext.dispatch.spec import Op
from ext.dispatch.tensor import DispatchTensor
from ext.errors import NoGradient

#: The ops whose backward rule only undoes a view, so that their results may join their argument's family.
PURE_VIEWS: set[Op] = set()


class Subregion(NamedTuple):
    """The elements of `region`, in a tensor that is laid out as `frame`. Both are layouts over one storage."""

    frame: Layout
    region: Layout


class Patch(NamedTuple):
    """A gradient that is zero outside a region. With `indices`, `values` are added there as by `scatter_add`."""

    place: Subregion
    indices: DispatchTensor | None
    values: DispatchTensor


class Read(AutogradNode):
    """A view of its parent or, with an index, what `gather` takes from that view."""

    __slots__ = ("place", "index")
    copyable = True

    def __init__(
        self, parent: AutogradNode, layout: Layout, place: Subregion, index: DispatchTensor | None = None
    ) -> None:
        super().__init__((parent,), layout, parent.checkpointing)
        self.place = place
        self.index = None if index is None else Saved(index)

    def pull(self, gradient: Any, wanted: Sequence[bool], tracked: bool) -> Sequence[Any]:
        frame, region = self.place
        if region.overlaps_itself:  # a broadcast
            shape = tuple(n if stride else 1 for n, stride in zip(region.shape, region.strides))
            region, gradient = (
                Layout.of(shape, region.dtype, region.strides, region.offset),
                late.sum_to(gradient, shape),
            )
        index = None if self.index is None else self.index.restore("indexing: an index", False)
        return [Patch(Subregion(frame, region), index, gradient)]


def node_of(tensor: DispatchTensor) -> AutogradNode:
    """A tracked tensor's node, after the latest differentiable write to its memory."""
    node: AutogradNode = tensor._node
    rewritten = tensor._storage.rewritten
    if node.time >= rewritten:
        return node
    family = tensor._family
    if family is None or family.node.time != rewritten:
        raise NoGradient(
            "a tensor has been changed by a write to another that shares its memory and has a history of its own, as "
            "after .track(), in ext.grad or from a custom view op; write to ext.asarray(x, copy=True)"
        )
    node = tensor._node = member_node(family, tensor._layout)
    return node


def member_node(family: Family, layout: Layout) -> AutogradNode:
    """The node of a member of a tracked family."""
    node: AutogradNode = family.node
    return node if layout is family.layout else Read(node, layout, Subregion(family.layout, layout))


def one_to_one(layout: Layout) -> bool:
    """Whether each stride exceeds the span of the smaller ones, so that no two indices name one element."""
    reach = 0
    for stride, extent in sorted((abs(stride), n) for stride, n in zip(layout.strides, layout.shape) if n > 1):
        if stride <= reach:
            return not layout.size
        reach += stride * (extent - 1)
    return True


def locate(tensor: DispatchTensor) -> tuple[AutogradNode, Subregion]:
    """The node that receives the gradient of any part of a tracked tensor, and the tensor's region in that gradient."""
    node, family = node_of(tensor), family_of(tensor)
    base = family.layout
    dense = base.contiguous or (base.end - base.start == base.size and one_to_one(base))
    if dense and not tensor._layout.overlaps_itself:
        return family.node, Subregion(base, tensor._layout)
    compact = Layout.of(tensor.shape, tensor.dtype)
    return node, Subregion(compact, compact)


def view_at(tensor: DispatchTensor, layout: Layout, node: AutogradNode) -> DispatchTensor:
    """A view in a tracked tensor's family, attached to `node`."""
    view = attach(DispatchTensor(tensor.device, tensor._storage, layout), node)
    view._family = family_of(tensor)
    return view
