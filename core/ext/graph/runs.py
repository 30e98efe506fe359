"""The parts of a replay: a run of launches, which is one of an engine's recordings, and an op that is called again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ext import debug, dtypes, late
from ext.backend.engine import Launch
from ext.backend.layout import Layout
from ext.dispatch import memory, table, watching
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.errors import TracingError
from ext.graph.steps import ExternCall, Launched, dense_tensors, map_dense
from ext.lang import launching
from ext.lang.launching import LaunchPlan
from ext.lang.specialise import classify

#: For each storage of a call, how many bytes later its tensors start than they did in the trace.
Shifts = Mapping[int, int]
_record = tuple.__new__


class Ready(NamedTuple):
    """A launch. `cells` number its storages, and `offsets` holds (place in `plan.sizes`, cell, bytes of a unit)."""

    step: Launched
    plan: LaunchPlan
    cells: list[int]
    buffers: list[int]
    parameters: bytes
    offsets: list[tuple[int, int, int]]

    @classmethod
    def of(cls, step: Launched, cells: list[int], arguments: int) -> Ready:
        """The first `arguments` cells may be shifted."""
        plan = step.plan
        if plan is None or (not step.is_routine and plan.own != [cells.index(cell) for cell in dict.fromkeys(cells)]):
            plan = launching.plan(step.device, step.origin, cells)
        plan.program  # noqa: B018 - a kernel that does not compile must fail here
        offsets, position = [], 0
        for layout, cell in zip(step.layouts, cells):
            if cell < arguments:
                unit = layout.dtype if step.is_routine else dtypes.component(layout.dtype)
                offsets.append((position, cell, unit.itemsize))
            position += 1 if step.is_routine else len(classify(layout, 0)[1])
        return cls(step, plan, cells, [cells[own] for own in plan.own], plan.pack(*step.numbers, *plan.sizes), offsets)

    def launch(self, storages: Sequence[Any], shifts: Shifts) -> Launch:
        """It, for one call."""
        _, plan, _, cells, parameters, offsets = self
        if shifts and offsets:
            sizes = list(plan.sizes)
            for position, cell, unit in offsets:
                sizes[position] += shifts.get(cell, 0) // unit
            parameters = plan.pack(*self.step.numbers, *sizes)
        buffers = [storages[cell].buffer for cell in cells]
        return _record(Launch, (plan.program, buffers, parameters, plan.grid, plan.group, plan.extents))


class Launches:
    """Launches in a row on one device."""

    def __init__(self, ready: Sequence[Ready], sources: Mapping[int, int], once: bool) -> None:
        """`sources` gives, for each cell whose buffer changes between calls, the cell whose address decides its own."""
        self._ready, self._once, self._device = ready, once, ready[0].step.device
        self._positions = [n for n, each in enumerate(ready) if not sources.keys().isdisjoint(each.cells)]
        self._varying = [ready[position] for position in self._positions]
        users = defaultdict(list)
        for n, each in enumerate(self._varying):
            for source in {sources[cell] for cell in each.cells if cell in sources}:
                users[source].append(n)
        #: The varying launches that each source reaches.
        self._users = dict(users)
        self._recording: Any = None
        #: Where each source started in the latest replay, if that is known to have ended.
        self._starts: list[Any] | None = None

    def __call__(self, storages: Sequence[Any], shifts: Shifts) -> None:
        device = self._device
        engine = device.engine
        if self._once or debug.level or (watching.watchers and watching.current()):
            for each in self._ready:
                given = [storages[cell] for cell in each.cells]
                launching.submit(device, each.plan, given, each.step.numbers, each.launch(storages, shifts))
            return
        if self._recording is None:
            self._recording = engine.record([each.launch(storages, shifts) for each in self._ready], self._positions)
        if not engine.remembers_addresses:
            engine.replay(self._recording, [each.launch(storages, shifts) for each in self._varying])
            return
        address, earlier, self._starts = engine.address, self._starts, None
        starts: list[Any] = [address(storages[cell].buffer) for cell in self._users]
        if shifts:
            starts = [(start, shifts[cell]) if cell in shifts else start for start, cell in zip(starts, self._users)]
        varied: list[Any] = [None] * len(self._varying)
        if starts != earlier:
            for users, now, then in zip(self._users.values(), starts, earlier or [None] * len(starts)):
                for n in users if now != then else ():
                    varied[n] = varied[n] or self._varying[n].launch(storages, shifts)
        engine.replay(self._recording, varied)
        self._starts = starts


def real(x: DispatchTensor, cells: Mapping[Any, int], storages: Sequence[Storage], shifts: Shifts) -> DispatchTensor:
    """A tensor over a slot, as one of this call."""
    cell, layout = cells[x._storage], x._layout
    if shifts and cell in shifts:
        layout = Layout.of(
            layout.shape, layout.dtype, layout.strides, layout.offset + shifts[cell] // layout.dtype.itemsize
        )
    tensor = DispatchTensor(x.device, storages[cell], layout)
    return tensor if x._node is None else tensor.track(x._node.checkpointing)


class Call:
    """An op whose work cannot be seen."""

    def __init__(self, step: ExternCall, cells: Mapping[Any, int]) -> None:
        self._step, self._cells = step, cells
        self._expected = list(dense_tensors(step.result))

    def __call__(self, storages: list[Any], shifts: Shifts) -> None:
        step, cells = self._step, self._cells
        args = map_dense(lambda x: real(x, cells, storages, shifts), step.args)
        found = list(dense_tensors(table.call(step.op, step.device, False, args)))
        if [(x.shape, x.dtype) for x in found] != [(x.shape, x.dtype) for x in self._expected]:
            raise TracingError(
                f"jit: the shape of what {step.op.name} returns depends on data, so it cannot be replayed"
            )
        for x, traced in zip(found, self._expected):
            if traced._storage in step.reads:
                continue
            if (x.strides, x._layout.offset) != (traced.strides, traced._layout.offset) and x.size:
                room = memory.allocate(x.device, Layout.of((traced._layout.end,), x.dtype))
                late.assign(same := DispatchTensor(x.device, room._storage, traced._layout), x)
                x = same
            storages[cells[traced._storage]] = x._storage
