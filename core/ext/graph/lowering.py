"""Lowers a trace's steps to a command list, and gives each slot a cell. Temporaries with disjoint lives share one."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from ext import dtypes
from ext.backend.layout import Layout
from ext.dispatch import memory, table
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.errors import TracingError
from ext.graph import buffers, compiling
from ext.graph.signatures import mapped, tensors_of
from ext.graph.steps import CheckStep, ExternCall, LaunchStep, Slot, Step, UploadStep, dense_tensors, map_dense
from ext.lang import launching
from ext.lang.commands import (
    Allocation,
    Command,
    CommandList,
    HostCommand,
    LaunchBatch,
    LaunchCommand,
    Shifts,
    TensorRef,
)
from ext.lang.specialise import classify
from ext.ops.primitives import assign


class CommandBuilder:
    """`cells` has each slot's cell, and `arenas` must be open while the commands run."""

    def __init__(
        self, arguments: Sequence[Slot], captured: Mapping[Slot, Storage], aliases: Mapping[Slot, Slot]
    ) -> None:
        """`aliases` gives, for a captured slot, the argument that is always the same storage."""
        self.cells = {slot: cell for cell, slot in enumerate(arguments)}
        self.arenas: list[buffers.Arena] = []
        self._arguments = len(arguments)
        self._others: list[Storage | Allocation | None] = []
        #: For each cell whose buffer changes between calls, the cell whose address decides its own.
        self._bases = {cell: cell for cell in self.cells.values()}
        for slot, storage in captured.items():
            if isinstance(storage, memory.PerThread):
                self._new_cell(slot, storage, varies=True)
            else:  # a storage of its own, so that freeing the owner's drops the trace
                self._new_cell(slot, Storage(storage.buffer))
        self.cells |= {slot: self.cells[argument] for slot, argument in aliases.items()}

    def _new_cell(self, slot: Slot | None, contents: Storage | Allocation | None, varies: bool = False) -> int:
        cell = self._arguments + len(self._others)
        self._others.append(contents)
        if slot:
            self.cells[slot] = cell
        if varies or not isinstance(contents, Storage):
            self._bases[cell] = cell
        return cell

    def without_constants(self, steps: Sequence[Step]) -> list[Step]:
        """Make each upload now if no call changes or returns it, and give the other steps."""
        written = {slot for step in steps if not isinstance(step, UploadStep) for slot in step.writes}
        found = []
        for step in steps:
            if isinstance(step, UploadStep) and not (step.slot.lasting or step.slot in written):
                self._new_cell(step.slot, storage := _allocated(step.slot))
                step.device.engine.write(storage.buffer, step.data)
            else:
                found.append(step)
        return found

    def lowered(self, steps: Sequence[Step], result: Any, once: bool, keeps: bool) -> CommandList:
        """A list that runs `once` has no launch batches. One that `keeps` holds small temporaries between calls."""
        tensors = tensors_of(result)
        uses = [[*getattr(step, "slots", ()), *step.writes, *step.reads] for step in steps]
        if keeps and not once:
            self._plan_arenas(uses)
        self._plan_cells(uses, [x._storage for x in tensors], keeps)
        launches = (step for step in steps if isinstance(step, LaunchStep))
        compiling.compile_all([(step, [self.cells[slot] for slot in step.slots]) for step in launches])
        commands, results = list(self._commands(steps, once)), [_reference(x, self.cells) for x in tensors]
        return CommandList(self._arguments, self._others, commands, results, _assembler(result))

    def _is_temporary(self, slot: Slot) -> bool:
        return bool(slot.whole) and not (slot.lasting or slot in self.cells)

    def _plan_arenas(self, uses: Sequence[Sequence[Slot]]) -> None:
        """Where a device has addresses, several large temporaries become parts of one allocation."""
        large = {slot for slots in uses for slot in slots if slot.nbytes > buffers.MAX_KEPT_BYTES}
        for device in {slot.device for slot in large}:
            offsets, nbytes = buffers.packed(uses, [s for s in large if s.device is device and self._is_temporary(s)])
            addressed = device.engine.dlpack_device and device.engine.compiler
            if addressed and len(offsets) > 1 and nbytes <= device.properties.max_buffer_bytes:
                self.arenas.append(arena := buffers.Arena(device, nbytes))
                base = self._new_cell(None, arena)
                self._bases |= {self._new_cell(s, arena.part(start, s.nbytes)): base for s, start in offsets.items()}

    def _plan_cells(self, uses: Sequence[Sequence[Slot]], returned: Sequence[Any], keeps: bool) -> None:
        shared, cells_of = buffers.planned(uses, self._is_temporary), dict[buffers.ReusedBuffer, int]()
        for slot in (slot for slots in (*uses, returned) for slot in slots if slot not in self.cells):
            if (buffer := shared.get(slot)) is None:
                self._new_cell(slot, _allocation(slot))
            elif buffer in cells_of:
                self.cells[slot] = cells_of[buffer]
            else:
                kept = keeps and buffer.nbytes <= buffers.MAX_KEPT_BYTES
                cells_of[buffer] = self._new_cell(slot, (_allocated if kept else _allocation)(buffer.largest))

    def _commands(self, steps: Sequence[Step], once: bool) -> Iterator[Command]:
        for _, run in itertools.groupby(steps, lambda step: step.device if isinstance(step, LaunchStep) else step):
            group: list[Any] = list(run)
            if not isinstance(step := group[0], LaunchStep):
                yield HostCommand(_on_host(step, self.cells), {self.cells[slot] for slot in step.reads | step.writes})
            elif once:
                yield from map(self._launch, group)
            else:
                yield LaunchBatch(list(map(self._launch, group)), self._bases)

    def _launch(self, step: LaunchStep) -> LaunchCommand:
        plan, cells = step.plan, [self.cells[slot] for slot in step.slots]
        if plan is None or (not step.is_routine and plan.own != [cells.index(cell) for cell in dict.fromkeys(cells)]):
            plan = launching.plan(step.device, step.origin, cells)
        plan.program  # noqa: B018 - a kernel that does not compile must fail here
        offsets, position = [], 0
        for layout, cell in zip(step.layouts, cells):
            if cell < self._arguments:
                unit = layout.dtype if step.is_routine else dtypes.component(layout.dtype)
                offsets.append((position, cell, unit.itemsize))
            position += 1 if step.is_routine else len(classify(layout, 0)[1])
        return LaunchCommand(step.device, plan, cells, step.numbers, offsets)


def _allocation(slot: Slot) -> Allocation | None:
    return Allocation(slot.device, slot.whole) if slot.whole else None


def _allocated(slot: Slot) -> Storage:
    assert slot.whole
    return memory.allocate(slot.device, slot.whole)._storage


def _reference(x: DispatchTensor, cells: Mapping[Any, int]) -> TensorRef:
    return TensorRef(x.device, cells[x._storage], x._layout)


def _assembler(result: Any) -> Callable[[list[DispatchTensor]], Any] | None:
    """What puts a call's tensors into a tree like the traced one, and tracks those that were new leaves."""

    def is_plain(x: Any) -> bool:
        return x.__class__ is DispatchTensor and x._node is None

    def assemble(tensors: list[DispatchTensor]) -> Any:
        rest = iter(tensors)
        return mapped(lambda x: next(rest) if x._node is None else next(rest).track(x._node.checkpointing), result)

    if is_plain(result):
        return None
    return result.__class__ if result.__class__ in (list, tuple) and all(map(is_plain, result)) else assemble


def _on_host(
    step: UploadStep | CheckStep | ExternCall, cells: Mapping[Any, int]
) -> Callable[[list[Any], Shifts], object]:
    if isinstance(step, UploadStep):
        return lambda storages, _: step.device.engine.write(storages[cells[step.slot]].buffer, step.data)
    if isinstance(step, CheckStep):
        return lambda *_: step.action()
    return partial(_call_again, step, cells, list(dense_tensors(step.result)))


def _call_again(
    step: ExternCall, cells: Mapping[Any, int], expected: Sequence[DispatchTensor], storages: list[Any], shifts: Shifts
) -> None:
    """Call an extern op, and put its results in their cells with the layouts that were traced."""
    args = map_dense(lambda x: _reference(x, cells).bound(storages, shifts), step.args)
    found = list(dense_tensors(table.call(step.op, step.device, False, args)))
    if [(x.shape, x.dtype) for x in found] != [(x.shape, x.dtype) for x in expected]:
        raise TracingError(f"jit: the shape of what {step.op.name} returns depends on data, so it cannot be replayed")
    for x, traced in zip(found, expected):
        if traced._storage in step.reads:
            continue
        if (x.strides, x._layout.offset) != (traced.strides, traced._layout.offset) and x.size:
            room = memory.allocate(x.device, Layout.of((traced._layout.end,), x.dtype))
            assign(same := DispatchTensor(x.device, room._storage, traced._layout), x)
            x = same
        storages[cells[traced._storage]] = x._storage
