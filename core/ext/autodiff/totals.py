"""The backward pass, and the accumulation of the gradients that reach each node."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from ext import dtypes, late
from ext.autodiff.graph import AutogradNode
from ext.autodiff.views import Patch, Subregion, member_node, node_of, one_to_one, view_at
from ext.autodiff.writes import Write, write
from ext.backend.device import Device
from ext.backend.layout import Layout, are_disjoint
from ext.dispatch import levels, memory
from ext.dispatch.families import family_of
from ext.dispatch.tensor import DispatchTensor
from ext.dispatch.watching import backward_pass

_MOST_COMPARED = 16  # the most interleaved parts that are tested for overlap


class Total:
    """The accumulated gradient of one tensor. Floats under 32 bits are added in float32, and rounded once.

    The first contribution is held unchanged. After the second, `tensor` is `owned`: nothing else uses it, so it is
    updated in place. Disjoint parts, as after a split, wait in `parts`. If nothing else arrives, they are only copied.
    """

    __slots__ = ("dtype", "tensor", "owned", "parts", "reach")

    def __init__(self, dtype: dtypes.DType) -> None:
        self.dtype = dtype
        self.tensor: Any = None
        self.owned = False
        self.parts: list[Patch] = []
        #: The range of the frame's memory that `parts` span.
        self.reach = 0, 0

    def add(self, share: DispatchTensor | Patch | Total) -> None:
        """Add a contribution. If that is another `Total`, it is consumed."""
        if isinstance(share, Patch) and self._may_wait(share):
            self.parts.append(share)
            return
        for each in (self, share):
            if isinstance(each, Total) and each.parts:
                each._place_parts(dtypes.widened(self.dtype))
        if isinstance(share, Patch):
            adds = self.tensor is not None or share.indices is not None
            part = self.part(share.place, share.values.device)
            write(part, late.astype(share.values, part.dtype, copy=False), share.indices, adds=adds)
            return
        tensor, owned = (share.tensor, share.owned) if isinstance(share, Total) else (share, False)
        if self.tensor is not None:
            if self.dtype.is_narrow_float:
                self.tensor = late.astype(self.tensor, dtypes.float32, copy=False)
            tensor, owned = late.add(self.tensor, tensor), True
        self.tensor, self.owned = tensor, owned

    def _may_wait(self, patch: Patch) -> bool:
        (frame, region), parts = patch.place, self.parts
        if self.tensor is not None or patch.indices is not None or not one_to_one(region):
            return False
        if not parts:
            self.reach = region.start, region.end
            return True
        (start, end), self.reach = self.reach, (min(self.reach[0], region.start), max(self.reach[1], region.end))
        compared = len(parts) < _MOST_COMPARED and all(are_disjoint(each.place.region, region) for each in parts)
        return parts[0].place.frame is frame and (compared or region.end <= start or end <= region.start)

    def _place_parts(self, dtype: dtypes.DType) -> None:
        parts, self.parts, frame = self.parts, [], self.parts[0].place.frame
        self.tensor, self.owned = _laid_out_as(frame, parts[0].values.device, dtype), True
        if sum(each.place.region.size for each in parts) < frame.size:
            write(self.tensor, 0)
        for place, _, values in parts:
            write(self.part(place), late.astype(values, dtype, copy=False))

    def part(self, place: Subregion, device: Device | None = None) -> DispatchTensor:
        """A writable view of one region of the sum. `device` is needed before the first contribution."""
        if self.parts:
            self._place_parts(dtypes.widened(self.dtype))
        (frame, region), earlier = place, self.tensor
        if not self.owned or not (earlier._layout.contiguous if frame.contiguous else earlier.strides == frame.strides):
            self.tensor, self.owned = _laid_out_as(frame, device or earlier.device, dtypes.widened(frame.dtype)), True
            write(self.tensor, 0 if earlier is None else late.astype(earlier, self.tensor.dtype, copy=False))
        whole, shift = self.tensor, region.offset - frame.offset
        if not whole.tracked:
            return memory.view(whole, region.shape, region.strides, shift)
        layout = Layout.of(region.shape, whole.dtype, region.strides, whole._layout.offset + shift)
        return view_at(whole, layout, member_node(family_of(whole), layout))

    def value(self) -> DispatchTensor:
        """The sum, in its tensor's dtype."""
        if self.parts:
            self._place_parts(self.dtype)
        tensor: DispatchTensor = self.tensor
        if tensor._node is not None:
            node_of(tensor)
        return tensor if tensor._layout.dtype is self.dtype else late.astype(tensor, self.dtype)


def _laid_out_as(frame: Layout, device: Device, dtype: dtypes.DType) -> DispatchTensor:
    """An uninitialised accumulator with the frame's strides, so that every view of the frame is a view of it too."""
    if frame.contiguous:
        return memory.allocate(device, Layout.of(frame.shape, dtype))
    room = memory.allocate(device, Layout.of((frame.end - frame.start,), dtype))
    return DispatchTensor(
        device, room._storage, Layout.of(frame.shape, dtype, frame.strides, frame.offset - frame.start)
    )


def backpropagate(
    seeds: Sequence[tuple[AutogradNode, DispatchTensor]],
    order: Sequence[AutogradNode],
    targets: Collection[AutogradNode],
    tracked: bool,
    since: int = 0,
) -> dict[AutogradNode, DispatchTensor]:
    """The gradient of each target that the seeds reach. `order` is the seeds' ancestry, back to `since`."""
    level = levels.innermost(seed for _, seed in seeds)
    useful = set(targets)
    for node in order:
        if not useful.isdisjoint(node.parents):
            useful.add(node)
    totals: dict[AutogradNode, Any] = {}

    def accumulate(node: AutogradNode, share: Any) -> None:
        if share.__class__ is dict:  # by result, for a call with several
            merged = totals.setdefault(node, {})
            for position, part in share.items():
                merged.setdefault(position, Total(part.dtype)).add(part)
        else:
            if level and share.__class__ is DispatchTensor:  # so that later contributions can be added in place
                share = level.enter(share)
            (totals.get(node) or totals.setdefault(node, Total(node.layout.dtype))).add(share)

    with backward_pass():
        for node, seed in seeds:
            accumulate(node, seed)
        reached = {}
        for node in reversed(order):
            gradient = totals.pop(node, None)
            if gradient is None:
                continue
            if gradient.__class__ is dict:
                gradient = {position: total.value() for position, total in gradient.items()}
            elif node.__class__ is not Write:
                gradient = gradient.value()
            if node in targets:
                reached[node] = gradient
            wanted = [parent in useful for parent in node.parents]
            if any(wanted) and node.time >= since:
                for parent, want, share in zip(node.parents, wanted, node.pull(gradient, wanted, tracked)):
                    if want and share is not None:
                        accumulate(parent, share)
    return reached
