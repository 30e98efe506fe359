"""Pads the rows of temporaries, for a library's matmul that needs them aligned."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import attrs

from ext.backend.layout import Layout
from ext.dispatch.tensor import DispatchTensor
from ext.graph import reindexing
from ext.graph.kernel_selection import is_library_matmul
from ext.graph.steps import LaunchStep, Place, PointwiseStep, ReductionStep, Slot, Step, TileStep, map_dense
from ext.kernels import reducers
from ext.lang.parameters import Group
from ext.lang.routines import RoutinePlan

_KINDS = ("gpu",)  # a CPU's BLAS copies its operands anyway
_NEEDED_BYTES, _BEST_BYTES = 16, 128
_SHORTEST_ROW, _MIN_BYTES = 64, 1 << 18


class _Unmovable(Exception):
    """A step takes the temporary as something other than rows."""


def with_aligned_rows(steps: Sequence[Step]) -> list[Step]:
    """The steps, with a padded slot in place of each such temporary that all its users take row by row."""
    rows: dict[Slot, Layout] = {}
    for step in steps:
        if isinstance(step, LaunchStep) and is_library_matmul(step) and step.device.properties.kind in _KINDS:
            for slot, x in zip(step.slots, step.layouts):
                length, size = max(x.strides[-2:]), x.dtype.itemsize
                large = slot.nbytes >= _MIN_BYTES and length >= _SHORTEST_ROW and not slot.nbytes % (length * size)
                if large and length * size % _NEEDED_BYTES and not slot.lasting:
                    rows[slot] = Layout.of((slot.nbytes // size // length, length), x.dtype)
    users: dict[Slot, list[int]] = defaultdict(list)
    for position, step in enumerate(steps if rows else ()):
        for slot in (step.reads | step.writes) & rows.keys():
            users[slot].append(position)
    found = list(steps)
    for slot, matrix in rows.items():
        padded = _Padded(slot, matrix)
        try:
            changes = {position: padded.step(found[position]) for position in users[slot]}
        except _Unmovable:
            continue
        for position, step in changes.items():
            found[position] = step
    return found


class _Padded:
    def __init__(self, slot: Slot, matrix: Layout) -> None:
        (count, self._length), unit = matrix.shape, _BEST_BYTES // matrix.dtype.itemsize
        self._old, self._anchor, self._pitch = slot, Place.of(slot, matrix), (self._length // unit + 1) * unit
        self._new = Slot(slot.device, "allocated", Layout.of((count, self._pitch), matrix.dtype))

    def _place(self, place: Place) -> Place:
        if place.slot is not self._old:
            return place
        if not (move := reindexing.onto(self._anchor, place)):
            raise _Unmovable
        return move(self._anchor._replace(slot=self._new, strides=(self._pitch, 1)))

    def _layout(self, x: Layout) -> Layout:
        moved = self._place(Place.of(self._old, x))
        strides = tuple(new if n > 1 else old for n, new, old in zip(x.shape, moved.strides, x.strides))
        return Layout.of(x.shape, x.dtype, strides, moved.offset)

    def _tensor(self, x: DispatchTensor) -> DispatchTensor:
        return DispatchTensor(x.device, self._new, self._layout(x._layout)) if x._storage is self._old else x

    def step(self, step: Step) -> Step:
        """A step, on the padded slot."""
        if isinstance(step, PointwiseStep):
            own = next(each for each in (*step.loads, *(p for p, _ in step.outputs)) if each.slot is self._old)
            return reindexing.moved(reindexing.moved(step, reindexing.splitting(self._anchor, own)), self._place)
        if isinstance(step, ReductionStep) and step.target.slot is not self._old:
            split, (source, axes) = reindexing.splitting(self._anchor, step.source), (step.source, step.axes)
            marks = split(source._replace(strides=tuple(int(k in axes) for k in range(len(source.shape))))).strides
            if marks.count(0) > len(source.shape) - len(axes) or (
                step.fold in reducers.POSITIONS and len(marks) > len(source.shape)
            ):
                raise _Unmovable
            return attrs.evolve(
                step, source=self._place(split(source)), axes=tuple(k for k, n in enumerate(marks) if n)
            )
        if isinstance(step, TileStep):
            return attrs.evolve(step, source=map_dense(self._tensor, step.source), target=self._place(step.target))
        if not isinstance(step, LaunchStep) or not _takes_any_strides(step):
            raise _Unmovable
        given = iter(step.slots)
        tokens = [
            self._layout(x) if isinstance(x, Layout) and next(given) is self._old else x for x in step.origin.tokens
        ]
        slots: Any = [self._new if slot is self._old else slot for slot in step.slots]
        plan = None
        if isinstance(step.plan, RoutinePlan):
            prepare = step.plan.prepare
            plan = RoutinePlan(step.origin.subject, tokens, prepare(step.device.engine, *tokens), prepare)
        writes = frozenset(self._new if slot is self._old else slot for slot in step.writes)
        return attrs.evolve(
            step, origin=step.origin._replace(tokens=tuple(tokens)), slots=slots, writes=writes, plan=plan
        )


def _takes_any_strides(step: LaunchStep) -> bool:
    """Another's kernel, or an operand, may have been given strides as numbers."""
    if step.is_routine:
        return is_library_matmul(step)
    plain = not any(isinstance(token, Group) and token[0] is not None for token in step.origin.tokens)
    return plain and str(getattr(step.origin.function.function, "__module__", "")).startswith("ext.kernels.")
