"""A trace that is ready to run: its slots given buffers, and its launches handed to their engines as recordings."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from ext import debug
from ext.backend.device import Device
from ext.backend.engine import Engine
from ext.cache import Memo
from ext.cache.forks import forkable_lock
from ext.dispatch import memory, watching
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.graph import buffers, compiling, epilogues
from ext.graph.expressions import functions
from ext.graph.runs import Call, Launches, Ready, Shifts, real
from ext.graph.signatures import mapped
from ext.graph.steps import ExternCall, Launched, PointwiseStep, Slot, Step, Uploaded, Verified, dense_tensors


class _Stage(NamedTuple):
    """Allocate some cells, do something, and let go of some."""

    fresh: list[tuple[int, Slot]]
    run: Callable[[list[Any], Shifts], None]
    done: list[int]


class Program:
    """A call's storages lie in numbered cells: the arguments' first. Temporaries whose lives do not meet share one."""

    def __init__(
        self,
        steps: Sequence[Step],
        arguments: Sequence[Slot],
        captured: Mapping[Slot, Storage],
        aliases: Mapping[Slot, Slot],
        result: Any,
        reasons: Mapping[Slot, str] | None = None,
        once: bool = False,
        keeps: bool = True,
    ) -> None:
        """`aliases` gives, for a captured slot, the argument that is always the same storage.

        `reasons` says why some kernels end where they do. A program that runs `once` records nothing. One that `keeps`
        holds its small temporaries between calls.
        """
        self.steps = [_as_launch(step) if isinstance(step, PointwiseStep) else step for step in steps]
        self.reasons, self._once, self._keeps = reasons or {}, once, keeps
        self._cell = {slot: cell for cell, slot in enumerate(arguments)}
        self._arguments = len(arguments)
        #: What each cell holds from one call to the next; None for the others.
        self._kept: list[Storage | None] = [None] * len(arguments)
        self._lock = forkable_lock()
        for slot, storage in captured.items():  # its own storage would keep the owner's from ending
            self._new_cell(slot, None if isinstance(storage, memory.PerThread) else Storage(storage.buffer))
        self._per_thread = [(self._cell[slot], s) for slot, s in captured.items() if isinstance(s, memory.PerThread)]
        self._cell |= {slot: self._cell[argument] for slot, argument in aliases.items()}
        written = {slot for step in self.steps for slot in step.writes}
        self._writes = [cell for cell, slot in enumerate(arguments) if slot in written]
        self._outside = [(slot, self._cell[slot], slot in written) for slot in (*arguments, *captured)]
        self._borrows = any(isinstance(storage, memory.Borrowed) for storage in captured.values())
        self._written = [(slot, weakref.ref(storage)) for slot, storage in captured.items() if slot in written]
        returned: list[Any] = [x._storage for x in dense_tensors(result)]
        self._returned = [(self._cell[slot], weakref.ref(each)) for slot, each in captured.items() if slot in returned]
        devices = {step.device for step in self.steps}
        self._sender = next(
            (d for d in devices if len(devices) == 1 and not once and type(d.engine).repeat is not Engine.repeat), None
        )
        #: Each device's arena with its cell, and that cell for each of the cells that are its parts.
        self._arenas: dict[Device, tuple[buffers.Arena, int]] = {}
        self._parts: dict[int, int] = {}
        self._hoist_constants()
        self._stages = self._staged(returned)
        self._result = result
        self._made = [self._cell[slot] for slot in dict.fromkeys(returned) if not slot.is_outside]
        self._memos: Memo[frozenset[Any], dict[Any, Any]] = Memo(256)
        self._lone = result.__class__ is DispatchTensor

    def _new_cell(self, slot: Slot, kept: Storage | None = None) -> int:
        self._cell[slot] = cell = len(self._kept)
        self._kept.append(kept)
        return cell

    def _hoist_constants(self) -> None:
        others = {slot for step in self.steps if not isinstance(step, Uploaded) for slot in step.writes}
        for step in list(self.steps):
            if isinstance(step, Uploaded) and not (step.slot.lasting or step.slot in others):
                self._new_cell(step.slot, storage := _allocated(step.slot))
                step.device.engine.write(storage.buffer, step.data)
                self.steps.remove(step)

    def _staged(self, returned: Sequence[Any]) -> list[_Stage]:
        used = [[*getattr(step, "slots", ()), *step.writes, *step.reads] for step in self.steps]
        # On a server a failed op marks what it writes, and a kept buffer would carry that on.
        keeps = self._keeps and not self._sender
        if keeps and not self._once:
            self._fill_arenas(used)
        shared = buffers.planned(used, self._is_temporary)
        cells_of: dict[buffers.Shared, int] = {}
        owners: dict[int, Slot] = {}
        for slot in (slot for slots in (*used, returned) for slot in slots):
            if slot in self._cell:
                continue
            if slot not in shared:
                owners[self._new_cell(slot)] = slot
            elif (buffer := shared[slot]) in cells_of:
                self._cell[slot] = cells_of[buffer]
            else:
                kept = keeps and buffer.nbytes <= buffers.MAX_KEPT_BYTES
                cells_of[buffer] = self._new_cell(slot, _allocated(buffer.largest) if kept else None)
                owners[cells_of[buffer]] = buffer.largest
        launches = (step for step in self.steps if isinstance(step, Launched))
        compiling.compile_all([(step, [self._cell[slot] for slot in step.slots]) for step in launches])

        runs = itertools.groupby(self.steps, lambda step: step.device if isinstance(step, Launched) else step)
        groups = [list(group) for _, group in runs]
        touched = [{self._cell[slot] for step in group for slot in step.reads | step.writes} for group in groups]
        touched.append({self._cell[slot] for slot in returned})
        passing = {cell for cell in owners if self._kept[cell] is None}
        end = {cell: number for number, cells in enumerate(touched) for cell in cells & passing}
        stages, seen = [], set[int]()
        for number, (group, cells) in enumerate(zip([*groups, []], touched)):
            fresh = [(cell, owners[cell]) for cell in sorted(cells & passing - seen) if owners[cell].whole]
            seen |= cells
            done = [cell for cell in cells if end.get(cell) == number] if group else []
            stages.append(_Stage(fresh, self._runner(group) if group else lambda *_: None, done))
        return stages if stages[-1].fresh else stages[:-1]

    def _is_temporary(self, slot: Slot) -> bool:
        return bool(slot.whole) and not (slot.lasting or slot in self._cell)

    def _fill_arenas(self, used: Sequence[Sequence[Slot]]) -> None:
        """Where a device has addresses, several large temporaries become parts of one allocation."""
        large = {slot for slots in used for slot in slots if slot.nbytes > buffers.MAX_KEPT_BYTES}
        for device in {slot.device for slot in large}:
            offsets, nbytes = buffers.packed(used, [s for s in large if s.device is device and self._is_temporary(s)])
            addressed = device.engine.dlpack_device and device.engine.compiler
            if addressed and len(offsets) > 1 and nbytes <= device.properties.max_buffer_bytes:
                arena, own = buffers.Arena(device, nbytes), self._new_cell(Slot(device, "allocated"))
                self._arenas[device] = arena, own
                self._parts |= {self._new_cell(s, arena.part(start, s.nbytes)): own for s, start in offsets.items()}

    def _runner(self, group: Sequence[Any]) -> Callable[[list[Any], Shifts], None]:
        step = group[0]
        if isinstance(step, Uploaded):
            return lambda storages, _: step.device.engine.write(storages[self._cell[step.slot]].buffer, step.data)
        if isinstance(step, Verified):
            return lambda *_: step.action()
        if isinstance(step, ExternCall):
            return Call(step, self._cell)
        ready = [Ready.of(each, [self._cell[slot] for slot in each.slots], self._arguments) for each in group]
        cells = {cell for each in ready for cell in each.cells if self._kept[cell] is None or cell in self._parts}
        return Launches(ready, {cell: self._parts.get(cell, cell) for cell in cells}, self._once)

    def written(self) -> list[tuple[Slot, Storage]]:
        """The captured storages that a replay writes to."""
        return [(slot, storage) for slot, reference in self._written if (storage := reference())]

    def writes_through_aliases(self, given: Sequence[Storage], shifts: Shifts) -> bool:
        """Memory that another library has lent may be under two storages, and only eager ops notice that."""
        if not (self._writes or self._written) or not (self._borrows or set(map(type, given)) - {Storage}):
            return False
        storages, spans = [*given, *self._kept[self._arguments :]], []
        for slot, cell, written in self._outside:
            if (storage := storages[cell]) and slot.reach and slot.device.engine.dlpack_device:
                start = slot.device.engine.address(storage.buffer)
                spans.append((start, start + slot.reach + shifts.get(cell, 0), cell, written))
        pairs = itertools.product((each for each in spans if each[3]), spans)
        return any(a[2] != b[2] and a[0] < b[1] and b[0] < a[1] for a, b in pairs)

    def run(self, given: Sequence[Storage], shifts: Shifts) -> Any:
        """Do it all on these arguments' storages, and give the result."""
        storages: list[Any] = self._kept.copy()
        storages[: self._arguments] = given
        for cell, own in self._per_thread:
            storages[cell] = own
        for cell in self._writes:
            given[cell].version += 1
        for _, reference in self._written:
            if storage := reference():
                storage.version += 1
        with self._lock:  # the kept cells serve one call at a time
            if self._sender is None or debug.level or watching.current():
                self._advance(storages, shifts)
            else:
                key, buffers = frozenset(shifts.items()), [storage.buffer for storage in given]
                memo = self._memos.get(key) or self._memos.put(key, {})
                made = self._sender.engine.repeat(memo, buffers, partial(self._advance, storages, shifts))
                for cell, buffer in zip(self._made, made):
                    storages[cell] = Storage(buffer)
        for cell, reference in self._returned:
            storages[cell] = reference() or storages[cell]
        if self._lone:
            return real(self._result, self._cell, storages, shifts)
        return mapped(lambda x: real(x, self._cell, storages, shifts), self._result)

    def _advance(self, storages: list[Any], shifts: Shifts) -> list[Any]:
        try:
            for arena, cell in self._arenas.values():
                storages[cell] = arena.open()
            for fresh, run, done in self._stages:
                for cell, slot in fresh:
                    storages[cell] = memory.allocate(slot.device, slot.whole)._storage  # type: ignore[arg-type]
                run(storages, shifts)
                for cell in done:
                    storages[cell] = None
        finally:
            for arena, cell in self._arenas.values():
                storages[cell] = None
                arena.close()
        return [storages[cell].buffer for cell in self._made] if self._sender else []


def _as_launch(work: PointwiseStep) -> Launched:
    """The launch that an eager call makes would be compiled for what its function captures now."""
    unchanged = work.launch and (work.launch.plan or all(each.guards.hold() for each in functions(work.values)))
    return work.launch if work.launch and unchanged else epilogues.alone(work)


def _allocated(slot: Slot) -> Storage:
    assert slot.whole
    return memory.allocate(slot.device, slot.whole)._storage
