"""Records the steps of a function as its Python runs."""

from __future__ import annotations

import linecache
import operator
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from ext import debug, dtypes
from ext.autodiff import graph
from ext.backend.device import Device
from ext.backend.engine import Engine
from ext.backend.layout import Layout
from ext.backend.plugins import registry
from ext.dispatch import memory, trees, watching
from ext.dispatch.spec import Op
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.errors import TracingError
from ext.graph.deferral import Deferred
from ext.graph.executable import Executable
from ext.graph.expressions import Number
from ext.graph.kernel_selection import with_kernels
from ext.graph.recorder import Recorder
from ext.graph.steps import (
    BackwardMarker,
    CheckStep,
    ExternCall,
    GatherStep,
    Place,
    ReductionStep,
    Slot,
    Step,
    UploadStep,
    dense_tensors,
    handle,
)
from ext.lang.launching import LaunchPlan
from ext.lang.replaying import is_ours

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def refusal(problem: str) -> TracingError:
    """An error that shows the innermost line outside `ext`."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith((_PACKAGE, "<ext ")):
        frame = frame.f_back
    file, number = frame.f_code.co_filename, frame.f_lineno
    return TracingError(f'{problem}\n  File "{file}", line {number}\n    {linecache.getline(file, number).strip()}')


class Tracer(Recorder):
    """It keeps no storage alive. A storage that it has not seen made is captured from outside the function.

    Steps are deferred until `flush` runs them.
    """

    allows_trials = True

    def __init__(self) -> None:
        super().__init__([])
        self.callbacks: list[Callable[[], None]] = []
        self.started = graph.now()
        #: The storage behind each slot.
        self.storages: dict[Slot, weakref.ref[Storage]] = {}
        #: Whether a library has been given a tensor's memory outside any op that has returned.
        self.saw_extern_work = False
        #: Whether some steps have run already.
        self.has_run = False
        #: Runs a function out of the observer's sight.
        self.unobserved: Callable[[Callable[[], None]], None] = operator.call
        self._slots: dict[int, Slot] = {}
        self._outer, self._allocator_hook = watching.current(), memory.allocator_hooks.get(threading.get_ident())
        self._defers = not (self._outer or debug.level)
        self._sees_lent = self._waits_on_lent = False
        self._waiting: list[Step] = []
        #: The memory of the slots that those touch, where they had any. It may outlast their storages.
        self._held: dict[Slot, Storage] = {}

    def new_storage(self, device: Device, layout: Layout) -> Storage | None:
        """A new tensor's storage; see `memory.allocating_with`."""
        if self._defers and watching.capturing() is self and _runs_here(device):
            return Deferred(device, layout)
        return self._allocator_hook(device, layout) if self._allocator_hook else None

    def exposed(self, lent_only: bool = False) -> None:
        """The function may access memory without a watcher knowing: any memory, or only what has been imported.

        From now on, the steps on that memory run at once.
        """
        self._defers &= lent_only
        self._sees_lent = True
        if self._waits_on_lent or not lent_only:
            self.flush()

    def trying(self) -> None:
        self.flush()

    def borrowed(self) -> None:
        self.exposed(lent_only=True)

    def _add(self, step: Step) -> None:
        shared = False
        for slot in step.reads | step.writes:
            storage = self.storages[slot]()
            if isinstance(storage, Deferred) and slot.source != "captured":  # other threads may use a captured one
                storage.flush = self.flush
                storage = storage.made
            if storage is not None and slot not in self._held:
                own = isinstance(storage, memory.PerThread)
                self._held[slot] = storage if own else Storage(storage.buffer)
            if isinstance(getattr(storage, "original", storage), memory.Borrowed):
                self._waits_on_lent = True
                shared |= self._sees_lent or slot in step.writes
        self.steps.append(step)
        self._waiting.append(step)  # last, so that Ctrl-C leaves no step without its memory
        if shared or not (self._defers and _runs_here(step.device)):
            self.flush()

    def flush(self) -> None:
        """Run the steps that wait, one by one."""
        if self._waiting:
            self.has_run = True
            self.unobserved(self._run_waiting)

    def take_results(self, found: Sequence[tuple[Slot, Storage]]) -> None:
        """The steps that wait have been run some other way, and left these slots in these storages."""
        self._release()
        for slot, made in found:
            if isinstance(storage := self.storages[slot](), Deferred) and storage is not made:
                storage.made = made

    def writes_outside(self, start: int = 0) -> bool:
        """Whether the steps from some position on write to a tensor that the caller can see."""
        return any(map(self._is_visible, (slot for step in self.steps[start:] for slot in step.writes)))

    def _is_visible(self, slot: Slot) -> bool:
        return slot.is_outside and not isinstance(self.storages[slot](), memory.PerThread)

    def is_captured(self, x: DispatchTensor) -> bool:
        """Whether a tensor's memory was there before the function ran, and is no argument's."""
        slots = [self._known(part._storage) for part in dense_tensors(x)]
        return all(slot is None or slot.source == "captured" for slot in slots)

    def abandon(self, start: int) -> None:
        """The steps from some position on are not to run, unless a tensor that they make is still in use."""
        steps = set(self.steps[start:])
        if any(self.storages[slot]() for step in steps for slot in step.writes if not slot.is_outside):
            steps = {step for step in steps if any(map(self._is_visible, step.writes))}
        self._waiting = [step for step in self._waiting if step not in steps]

    def _release(self) -> tuple[list[Step], dict[Slot, Storage], dict[Slot, Deferred]]:
        steps, held, self._waiting, self._held = self._waiting, self._held, [], {}
        self._waits_on_lent = False
        touched = {slot: self.storages[slot]() for step in steps for slot in step.reads | step.writes}
        alive = {
            slot: storage
            for slot, storage in touched.items()
            if isinstance(storage, Deferred) and storage.flush == self.flush
        }
        for storage in alive.values():
            storage.flush = None
        return steps, held, alive

    def _run_waiting(self) -> None:
        steps, held, alive = self._release()
        with watching.only(*self._outer):
            held |= {slot: Storage(each.buffer) for slot, each in alive.items() if slot not in held and slot.whole}
            first = {id(storage.buffer): slot for slot, storage in held.items()}
            aliases = {slot: own for slot, each in held.items() if (own := first[id(each.buffer)]) is not slot}
            called = [slot for slot in alive if slot not in held]
            results = [handle(slot.device, slot) for slot in called]
            given = list(first.values())
            program = Executable(with_kernels(steps), given, {}, aliases, results, once=True)
            for slot, made in zip(called, program.run([held[slot] for slot in given], {})):
                alive[slot].made = made._storage
            for action in self.callbacks:
                action()

    def bind(self, storage: Storage, slot: Slot) -> Slot:
        """Have a slot stand for a storage."""
        self._slots[id(storage)], self.storages[slot] = slot, weakref.ref(storage)
        return slot

    def _known(self, storage: Storage) -> Slot | None:
        slot = storage if isinstance(storage, Slot) else self._slots.get(id(storage))
        return slot if slot is storage or (slot and self.storages[slot]() is storage) else None

    def _slot(self, storage: Storage, device: Device, layout: Layout) -> Slot:
        slot = self._known(storage) or self.bind(storage, Slot(device, "captured"))
        slot.used_bytes = max(slot.used_bytes, layout.end * layout.dtype.itemsize)
        return slot

    def allocated(self, tensor: DispatchTensor) -> None:
        if not isinstance(tensor._storage, Slot):
            self.bind(tensor._storage, Slot(tensor.device, "allocated", tensor._layout))

    def uploaded(self, tensor: DispatchTensor, data: Any) -> None:
        self.steps.append(UploadStep(tensor.device, self._slot_of(tensor), data.copy()))

    def unseen(self) -> None:
        self.saw_extern_work = True
        self.flush()

    def afterwards(self, action: Callable[[], None]) -> None:
        self.callbacks.append(action)

    def verifying(self, action: Callable[[], None], report: DispatchTensor) -> None:
        step = CheckStep(report.device, action, frozenset([self._slot_of(report)]))
        self._add(step) if self._waiting else self.steps.append(step)

    def reading(self, tensor: DispatchTensor) -> None:
        within = f", which {self._calls[0]} does" if self._calls else ""
        raise refusal(
            f"jit: a tensor's values cannot be read while tracing{within}, because a replay would not read them "
            "again; return the tensor, or choose with ext.where"
        )

    def launching(
        self,
        proceed: Callable[[], None],
        device: Device,
        plan: LaunchPlan,
        storages: Sequence[Storage],
        numbers: Sequence[Any],
    ) -> None:
        self.flush()
        proceed()
        self.has_run = True
        self.steps.append(self._as_step(device, plan.origin, plan, storages, numbers))

    def capture_fold(
        self, out: DispatchTensor, x: DispatchTensor, name: str, axes: Sequence[int], divisor: float | None
    ) -> bool:
        source, target = (Place.of(self._slot_of(each), each._layout) for each in (x, out))
        by = None if divisor is None else Number(divisor, dtypes.widened(out.dtype))
        self._add(
            ReductionStep(x.device, source, target, name, tuple(sorted(axes)), by, tuple(self._calls[-1:]) or (name,))
        )
        return True

    def capture_gather(
        self, x: DispatchTensor, index: DispatchTensor, out: DispatchTensor, check: tuple[Any, int, bool]
    ) -> bool:
        places: Any = [None if t is None else Place.of(self._slot_of(t), t._layout) for t in (x, index, out, check[0])]
        if out.size:
            out._storage.version += 1
            (source, at, target, report), names = places, tuple(self._calls[-1:]) or ("gather",)
            self._add(GatherStep(x.device, source, at, target, report, *check[1:], names))
        return True

    def differentiating(self, starts: bool) -> None:
        self.steps.append(BackwardMarker(starts))

    def calling(self, proceed: Callable[[], Any], op: Op, device: Device, args: Sequence[Any]) -> Any:
        """The innermost op that does something unseen becomes one step."""
        if op.is_async:
            raise refusal(f"jit: {op.name} is async, so it cannot be traced")
        if _sees_memory(op, device):
            self.flush()
        start, outer, self.saw_extern_work = len(self.steps), self.saw_extern_work, False
        self._calls.append(op.name.rpartition(".")[2])
        try:
            result = proceed()
        finally:
            saw_extern_work, self.saw_extern_work = self.saw_extern_work, outer
            self._calls.pop()
        given = {id(x._storage) for x in dense_tensors(args)}
        made = [x for x in dense_tensors(result) if id(x._storage) not in given]
        silent = op.writes and len(self.steps) == start
        if not (saw_extern_work or silent or any(self._known(x._storage) is None for x in made)):
            return result
        if trees.holds(result, lambda x: not (x is None or isinstance(x, DispatchTensor) or trees.children(x)), True):
            raise refusal(f"jit: {op.name} returns a value that is no tensor, which a replay could not follow")
        self.flush()
        del self.steps[start:]
        self.has_run = True
        writes = {
            self.bind(x._storage, Slot(device, "returned by a call"))
            for x in {id(x._storage): x for x in made}.values()
        }
        targets = [tensor for _, tensor, schema in op.tensors(args) if schema.written]
        writes |= set(map(self._slot_of, dense_tensors(targets)))
        reads = frozenset(map(self._slot_of, dense_tensors(args)))
        if writes or not op.options.views:
            self.steps.append(
                ExternCall(device, op, self.symbolic(args), self.symbolic(result), reads, frozenset(writes))
            )
        return result


def _runs_here(device: Device) -> bool:
    """Whether a device runs our kernels, in this process."""
    engine = device.engine
    return engine.compiler is not None and device.backend != "meta" and type(engine).repeat is Engine.repeat


def _sees_memory(op: Op, device: Device) -> bool:
    """Whether what serves an op may reach its tensors' memory other than by launching kernels."""
    own = [each for tracked in (False, True) if (each := op.implementations.get((device.backend, tracked)))]
    if own and not any(each.native for each in own) and is_ours(op, device.backend):
        return False
    wanted = any(each.wants_engine for each in op.implementations.values())
    return wanted or bool(own) or registry.backend(device.backend).catch_all(op) is not None
