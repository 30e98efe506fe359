"""A compiled trace: its command list, and the bookkeeping for the tensors outside it."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from ext import debug
from ext.backend.engine import Engine
from ext.cache import Memo
from ext.cache.forks import forkable_lock
from ext.dispatch import memory, watching
from ext.dispatch.tensor import Storage
from ext.graph.launches import pointwise_launch
from ext.graph.lowering import CommandBuilder
from ext.graph.steps import PointwiseStep, Slot, Step, dense_tensors
from ext.lang.commands import Shifts


class Executable:
    """It serves one call at a time, since calls share its small temporaries and its engines' recordings."""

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
        """`reasons` says why some kernels end where they do. See `CommandBuilder` for the rest."""
        steps = [pointwise_launch(step) if isinstance(step, PointwiseStep) else step for step in steps]
        written, devices = {slot for step in steps for slot in step.writes}, {step.device for step in steps}
        #: The engine of another process's device, which can repeat a whole call there.
        self._remote = next(
            (
                d.engine
                for d in devices
                if len(devices) == 1 and not once and type(d.engine).repeat is not Engine.repeat
            ),
            None,
        )
        self._memos: Memo[frozenset[Any], dict[Any, Any]] = Memo(256)
        lowering = CommandBuilder(arguments, captured, aliases)
        self.steps, self.reasons = lowering.without_constants(steps), reasons or {}
        # On a server a failed op marks what it writes, and a kept buffer would carry that on.
        self._commands = lowering.lowered(self.steps, result, once, keeps and not self._remote)
        self._arenas, self._lock, cells = lowering.arenas, forkable_lock(), lowering.cells
        self._written_arguments = [cell for cell, slot in enumerate(arguments) if slot in written]
        self._written_captures = [(slot, weakref.ref(each)) for slot, each in captured.items() if slot in written]
        self._outside = [(slot, cells[slot], slot in written) for slot in (*arguments, *captured)]
        self._borrows = any(isinstance(storage, memory.Borrowed) for storage in captured.values())
        returned: dict[Any, None] = dict.fromkeys(x._storage for x in dense_tensors(result))
        self._returned_captures = [(cells[slot], weakref.ref(s)) for slot, s in captured.items() if slot in returned]
        self._new_results = [cells[slot] for slot in returned if not slot.is_outside]

    def written(self) -> list[tuple[Slot, Storage]]:
        """The captured storages that a replay writes to."""
        return [(slot, storage) for slot, reference in self._written_captures if (storage := reference())]

    def writes_through_aliases(self, given: Sequence[Storage], shifts: Shifts) -> bool:
        """Memory imported from another library may be under two storages, and only eager ops notice that."""
        writes = self._written_arguments or self._written_captures
        if not writes or not (self._borrows or set(map(type, given)) - {Storage}):
            return False
        storages, spans = self._commands.storages_for(given), []
        for slot, cell, written in self._outside:
            if (
                not isinstance(storages[cell], memory.PerThread)
                and slot.used_bytes
                and slot.device.engine.dlpack_device
            ):
                start = slot.device.engine.address(storages[cell].buffer)
                spans.append((start, start + slot.used_bytes + shifts.get(cell, 0), cell, written))
        pairs = itertools.product((each for each in spans if each[3]), spans)
        return any(a[2] != b[2] and a[0] < b[1] and b[0] < a[1] for a, b in pairs)

    def run(self, given: Sequence[Storage], shifts: Shifts) -> Any:
        """Replay it on these arguments' storages, and give the result."""
        storages = self._commands.storages_for(given)
        for cell in self._written_arguments:
            given[cell].version += 1
        for _, reference in self._written_captures:
            if storage := reference():
                storage.version += 1
        with self._lock:
            if self._remote is not None and not (debug.level or watching.current()):
                self._repeat(self._remote, given, storages, shifts)
            elif self._arenas:
                self._execute_in_arenas(storages, shifts)
            else:
                self._commands.execute(storages, shifts)
        for cell, reference in self._returned_captures:
            storages[cell] = reference() or storages[cell]
        return self._commands.result(storages, shifts)

    def _execute_in_arenas(self, storages: list[Any], shifts: Shifts) -> None:
        try:
            for arena in self._arenas:
                arena.open()
            self._commands.execute(storages, shifts)
        finally:
            for arena in self._arenas:
                arena.close()

    def _repeat(self, engine: Engine, given: Sequence[Storage], storages: list[Any], shifts: Shifts) -> None:
        def execute() -> list[Any]:
            self._commands.execute(storages, shifts)
            return [storages[cell].buffer for cell in self._new_results]

        memo = self._memos.get(key := frozenset(shifts.items())) or self._memos.put(key, {})
        for cell, buffer in zip(self._new_results, engine.repeat(memo, [each.buffer for each in given], execute)):
            storages[cell] = Storage(buffer)
