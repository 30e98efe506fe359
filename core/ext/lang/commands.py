"""Command lists: recorded allocations, launches and host calls, which can be replayed on other storages.

Eager ops (`recording.py`) and `ext.jit` both replay through a `CommandList`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs

from ext import debug
from ext.backend.device import Device
from ext.backend.engine import Launch
from ext.backend.layout import Layout
from ext.dispatch import memory, watching
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.lang import launching
from ext.lang.launching import LaunchPlan

#: For each argument's cell, how many bytes later its tensors start than they did when they were recorded.
Shifts: TypeAlias = Mapping[int, int]
_new_tuple = tuple.__new__


@attrs.define(eq=False)
class LaunchCommand:
    """A launch on the storages in some cells."""

    device: Device
    plan: LaunchPlan
    cells: Sequence[int]
    numbers: Sequence[Any]
    #: For each tensor that may be shifted: the position of its offset in `plan.sizes`, its cell, and its item size.
    offsets: Sequence[tuple[int, int, int]] = ()
    #: The cell of each of the kernel's buffers.
    buffers: list[int] = attrs.field(init=False)
    parameters: bytes = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self.buffers = [self.cells[position] for position in self.plan.own]
        self.parameters = self.plan.pack(*self.numbers, *self.plan.sizes)

    def bound(self, storages: Sequence[Any], shifts: Shifts) -> Launch:
        """What the engine takes, for one call."""
        plan, parameters = self.plan, self.parameters
        if shifts and self.offsets:
            sizes = list(plan.sizes)
            for position, cell, itemsize in self.offsets:
                sizes[position] += shifts.get(cell, 0) // itemsize
            parameters = plan.pack(*self.numbers, *sizes)
        buffers = [storages[cell].buffer for cell in self.buffers]
        return _new_tuple(Launch, (plan.program, buffers, parameters, plan.grid, plan.group, plan.extents))

    def run(self, storages: list[Any], shifts: Shifts) -> None:
        """Launch it, in sight of any watchers."""
        for position in self.plan.written:
            storages[self.cells[position]].version += 1
        launch = self.bound(storages, shifts)
        if watching.watchers or debug.level:
            launching.submit(self.device, self.plan, [storages[cell] for cell in self.cells], self.numbers, launch)
        else:
            self.device.engine.launch(launch)


class LaunchBatch:
    """Consecutive launches on one device, as one of its engine's recordings, such as a CUDA graph.

    An engine's recording serves one thread at a time.
    """

    def __init__(self, launches: Sequence[LaunchCommand], bases: Mapping[int, int]) -> None:
        """`bases` gives, for each cell whose buffer changes between calls, the cell whose address decides its own."""
        self.cells = {cell for each in launches for cell in each.cells}
        self._launches, self._device = launches, launches[0].device
        self._positions = [n for n, each in enumerate(launches) if not bases.keys().isdisjoint(each.cells)]
        self._varying = [launches[position] for position in self._positions]
        users = defaultdict(list)
        for n, each in enumerate(self._varying):
            for base in {bases[cell] for cell in each.cells if cell in bases}:
                users[base].append(n)
        #: The varying launches that each base reaches.
        self._users = dict(users)
        self._recording: Any = None
        #: The address of each base in the latest replay, unless that failed.
        self._addresses: list[Any] | None = None

    def run(self, storages: list[Any], shifts: Shifts) -> None:
        """Replay the recording. Watchers and the debug log see the launches one by one instead."""
        if debug.level or (watching.watchers and watching.current()):
            for each in self._launches:
                each.run(storages, shifts)
            return
        engine = self._device.engine
        if self._recording is None:
            self._recording = engine.record([each.bound(storages, shifts) for each in self._launches], self._positions)
        if not engine.remembers_addresses:
            engine.replay(self._recording, [each.bound(storages, shifts) for each in self._varying])
            return
        address, earlier, self._addresses = engine.address, self._addresses, None
        addresses: list[Any] = [address(storages[cell].buffer) for cell in self._users]
        if shifts:
            addresses = [(at, shifts[cell]) if cell in shifts else at for at, cell in zip(addresses, self._users)]
        varied: list[Any] = [None] * len(self._varying)
        if addresses != earlier:
            for users, now, then in zip(self._users.values(), addresses, earlier or [None] * len(addresses)):
                for n in users if now != then else ():
                    varied[n] = varied[n] or self._varying[n].bound(storages, shifts)
        engine.replay(self._recording, varied)
        self._addresses = addresses


class HostCommand(NamedTuple):
    """A Python function of a call's storages and shifts, with the cells that it reads or fills."""

    run: Callable[[list[Any], Shifts], object]
    cells: Collection[int]


class Callback(NamedTuple):
    """One of `Watcher`'s notifications, whose first argument is a function to call on the host."""

    event: str
    args: tuple[Any, ...]
    cells: Collection[int] = ()

    def run(self, storages: list[Any], shifts: Shifts) -> None:
        """Notify the watchers, and call it."""
        watching.tell(self.event, *self.args)
        self.args[0]()


Command: TypeAlias = LaunchCommand | LaunchBatch | HostCommand | Callback


class Allocation(NamedTuple):
    """New memory for each call."""

    device: Device
    layout: Layout


class TensorRef(NamedTuple):
    """A tensor over whichever storage a call has in some cell."""

    device: Device
    cell: int
    layout: Layout

    def bound(self, storages: Sequence[Storage], shifts: Shifts) -> DispatchTensor:
        """The tensor of one call."""
        device, cell, layout = self
        if shifts and cell in shifts:
            offset = layout.offset + shifts[cell] // layout.dtype.itemsize
            layout = Layout.of(layout.shape, layout.dtype, layout.strides, offset)
        return DispatchTensor(device, storages[cell], layout)


class ScheduledCommand(NamedTuple):
    """A command, the cells to allocate before it, and those to free after it."""

    allocations: list[tuple[int, Allocation]]
    command: Command | None
    frees: list[int]


class CommandList:
    """A call's storages lie in numbered cells, the arguments' first. A temporary is freed after its last use."""

    def __init__(
        self,
        arguments: int,
        others: Sequence[Storage | Allocation | None],
        commands: Sequence[Command],
        results: Sequence[TensorRef],
        assemble: Callable[[list[DispatchTensor]], Any] | None,
    ) -> None:
        """Each of the `others` cells has a storage for all calls, an allocation, or None if a command fills it.

        `assemble` makes a call's result from its tensors. Without it, the result is the only tensor, or None.
        """
        self.arguments, self.results, self.assemble = arguments, results, assemble
        #: The storages that all calls share, and None in each other cell.
        self.persistent: list[Any] = [None] * arguments + [s if isinstance(s, Storage) else None for s in others]
        temporaries = {cell: each for cell, each in enumerate(others, arguments) if not isinstance(each, Storage)}
        uses = [*(command.cells for command in commands), [result.cell for result in results]]
        spans: dict[int, list[int]] = {}
        for position, cells in enumerate(uses):
            for cell in temporaries.keys() & cells:
                spans.setdefault(cell, [position, position])[1] = position
        self.stages = [ScheduledCommand([], command, []) for command in (*commands, None)]
        for cell, (first, last) in sorted(spans.items()):
            if allocation := temporaries[cell]:
                self.stages[first].allocations.append((cell, allocation))
            if last < len(commands):
                self.stages[last].frees.append(cell)
        if not self.stages[-1].allocations:  # it is only for the results that no command writes
            self.stages.pop()

    def storages_for(self, given: Sequence[Storage]) -> list[Any]:
        """The cells at the start of a call."""
        storages = self.persistent.copy()
        storages[: self.arguments] = given
        return storages

    def execute(self, storages: list[Any], shifts: Shifts) -> None:
        """Run the commands, which leaves the results' storages in their cells."""
        for allocations, command, frees in self.stages:
            for cell, (device, layout) in allocations:
                storages[cell] = memory.allocate(device, layout)._storage
            if command is not None:
                command.run(storages, shifts)
            for cell in frees:
                storages[cell] = None

    def result(self, storages: Sequence[Storage], shifts: Shifts) -> Any:
        """What a call returns, once its commands have run."""
        if self.assemble is None:
            return self.results[0].bound(storages, shifts) if self.results else None
        return self.assemble([each.bound(storages, shifts) for each in self.results])

    def replay(self, given: Sequence[Storage]) -> Any:
        """A whole call, on arguments whose offsets are as recorded."""
        self.execute(storages := self.storages_for(given), {})
        return self.result(storages, {})
