"""What a region reads: an operand with its table keys fixed, or a copy of one in shared memory."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import attrs

from ext.compiler import Node, build
from ext.compiler.runs import Run
from ext.dtypes import DType
from ext.lang.frontend import values
from ext.lang.frontend.context import current, error
from ext.lang.frontend.values import Handle
from ext.lang.frontend.views import Array
from ext.lang.threads import arrays, groups
from ext.tiles.box import RegionBox, index
from ext.tiles.reading import OperandView, finish
from ext.tiles.refusals import refuse

_MAX_HELD = 16  # vectors of a copy that wait in a thread's registers


class Window:
    """An operand within a box. A table key that is constant over the box is not one of its axes."""

    def __init__(self, box: RegionBox, view: OperandView) -> None:
        if view.spec.tensor_map and "tensor_map" not in current().properties.intrinsics:
            raise refuse("tensor_map_unsupported")
        self.view = view
        self.dtype = view.dtype
        self._settled = _settled_keys(box, view)
        self.axes = tuple(axis for axis in view.axes if axis not in self._settled)

    def read(self, at: Mapping[str, Node], along: str | None, width: int, mask: Node) -> Run:
        """As `OperandView.read`."""
        return self.view.read({**at, **self._settled}, along, width, mask)

    def array(self, dtype: DType) -> Array | None:
        """The array, if the operand is nothing but one of this dtype with a name for each axis."""
        spec, stored = self.view.spec, self.view.stored
        named = [(each.sole_axis, each.divisor.factor) for each in spec.projection.dimensions]
        bare = attrs.evolve(spec, tensor_map=False, width=1).plain and named == [(axis, 1) for axis in self.axes]
        return stored if bare and isinstance(stored, Array) and stored.dtype is stored.node.dtype is dtype else None

    def prefetch(self, at: Mapping[str, Node]) -> None:
        """As `OperandView.prefetch`."""
        self.view.prefetch({**at, **self._settled})

    def write(self, at: Mapping[str, Node], along: str | None, value: Node, mask: Node) -> None:
        """As `OperandView.write`."""
        self.view.write({**at, **self._settled}, along, build.cast(value, self.view.spec.element), mask)


def _settled_keys(box: RegionBox, view: OperandView) -> dict[str, Node]:
    placing, plan = view.spec.placing, box.plan
    if placing is None or placing.kind == "pages":
        return {}
    keys = placing.keys
    free = [key for key in keys if key not in view.spec.projection.axes]
    first = [cuts[0].level if (cuts := plan.cuts.get(key)) else None for key in keys]
    if not any(level is not None for level in first):
        return {key: index(0) for key in free}
    if len(set(first)) > 1:
        raise refuse("keys_cut_at_two_levels", keys=keys, level=min(level for level in first if level is not None))
    # A part that spans several entries keeps the key as an axis, so each of its rows still gets its own entry.
    spans = {key: each.divisor.factor for key, each in zip(keys, placing.table.projection.dimensions)}
    levels = (*view.spec.scales, *view.spec.offsets)
    sizes = {key: plan.size(key, box.depth) for key in free if not any(key in level.axes for level in levels)}
    return {key: box.origin[key] for key, size in sizes.items() if size and spans[key] % size == 0}


class SharedBuffer(Handle):
    """An operand's window, decoded in shared memory, with zeros beyond the edges. Regions inside its own read it."""

    def __init__(self, box: RegionBox, axes: Sequence[str], dtype: DType) -> None:
        if any(cut.stride and cut.level < box.depth for cuts in box.plan.cuts.values() for cut in cuts):
            raise error("staging takes a whole group, and this region already belongs to some of its threads")
        self.axes = tuple(axes)
        self.dtype = dtype
        self._sizes = [box.size(axis, "staging") for axis in axes]
        padded = list(self._sizes)
        if len(padded) > 1 and current().properties.kind == "gpu" and padded[-1] * dtype.itemsize % 32 == 0:
            padded[-1] += 16 // dtype.itemsize  # so that a column lies in different banks
        self._array = arrays.shared(tuple(padded) or (1,), dtype).trusted()
        self._box = box

    def _over(self, box: RegionBox) -> SharedBuffer:
        """The same memory, for another step of a loop."""
        moved = object.__new__(SharedBuffer)
        moved.__dict__.update(self.__dict__, _box=box)
        return moved

    def _place(self, at: Mapping[str, Node]) -> list[Node]:
        return [at[axis] - self._box.origin[axis] for axis in self.axes] or [index(0)]

    def _read(self, at: Mapping[str, Node], along: str | None, width: int) -> Node:
        if along in self.axes[:-1] and width > 1:
            return build.pack([self._read({**at, along: at[along] + k}, None, 1) for k in range(width)])
        value: Node = self._array.load(self._place(at), width if along in self.axes else 1, None)
        return value


class WindowCopy:
    """Copies a window to shared memory, with its vectors dealt round-robin to the group's threads."""

    def __init__(self, window: Window, stage: SharedBuffer) -> None:
        self._window, self._stage = window, stage
        self._sizes = [stage._sizes[stage.axes.index(axis)] for axis in window.axes]
        self._threads: int = groups.group_size(None)
        properties, last = current().properties, (self._sizes or [1])[-1]
        wanted = 32 if window.view.spec.encoded else 16 // window.dtype.itemsize
        fair = 1 << max(math.prod(self._sizes) // self._threads, 1).bit_length() - 1
        self._width = min(64 if properties.kind == "cpu" else wanted, last & -last, fair)
        self._count = math.prod(self._sizes) // self._width
        self._trip_count: int = -(-self._count // self._threads)

    def whole(self, box: RegionBox) -> None:
        """Copy a box. Where registers allow, all the reads come first, so that they overlap."""
        if self._trip_count <= _MAX_HELD:
            for iteration, value in [
                (index(iteration), self._read(box, index(iteration))) for iteration in range(self._trip_count)
            ]:
                self._write(box, iteration, value)
            return
        with build.counting(index(self._trip_count)) as iteration:
            self._write(box, iteration, self._read(box, iteration))

    def _number(self, iteration: Node) -> Node:
        own: Node = values.bare(groups.local_index())
        return iteration * self._threads + own

    def _coordinates(self, box: RegionBox, iteration: Node) -> dict[str, Node]:
        at, rest, unit = {}, self._number(iteration), self._width
        for axis, size in reversed(list(zip(self._window.axes, self._sizes))):
            at[axis] = box.origin[axis] + rest % (size // unit) * unit
            rest, unit = rest // (size // unit), 1
        return at

    def _read(self, box: RegionBox, iteration: Node) -> Node:
        at, along = self._coordinates(box, iteration), (self._window.axes or (None,))[-1]
        run = self._window.read(at, along, self._width, box.inside(at, along, self._width))
        value: Node = finish(run, self._width, 0, self._stage.dtype)
        return value

    def _write(self, box: RegionBox, iteration: Node, value: Node) -> None:
        stage, at = self._stage._over(box), self._coordinates(box, iteration)
        with build.if_(self._number(iteration) < self._count if self._count % self._threads else index(0).eq(0)):
            if stage.axes[-1:] == self._window.axes[-1:]:
                stage._array.store(stage._place(at), value, False)
                return
            along = self._window.axes[-1]
            for k in range(self._width):
                stage._array.store(stage._place({**at, along: at[along] + k}), build.lane(value, k), False)


class Staged:
    """A shared-memory buffer with a `Window`'s interface. Its masked elements are already zero."""

    def __init__(self, stage: SharedBuffer) -> None:
        self.stage = stage
        self.axes, self.dtype = stage.axes, stage.dtype

    def read(self, at: Mapping[str, Node], along: str | None, width: int, mask: Node) -> Run:
        """As `OperandView.read`."""
        return Run(self.stage._read(at, along, width), mask)


Source: TypeAlias = Window | Staged


def source_in(box: RegionBox, given: Any, what: str) -> Source:
    """An operand or a shared-memory buffer, restricted to a box."""
    if isinstance(given, OperandView):
        window = Window(box, given)
        for axis in window.axes:
            if axis not in box.plan.axes:
                raise refuse("axis_missing", what="an operand", axis=axis, axes=box.plan.axes)
        return window
    if not isinstance(given, SharedBuffer):
        raise error(f"{what} needs named axes, and got {values.describe(given)}; pass the tensor as a tiles.Operand")
    outer: RegionBox | None = box
    while outer and outer is not given._box:
        outer = outer.parent
    if outer is None:
        raise error("a stage is read by the region that made it and by those inside; stage the operand again here")
    return Staged(given)
