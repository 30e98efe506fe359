"""Records the steps of a function while it runs as usual."""

from __future__ import annotations

import linecache
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from ext.autodiff import graph
from ext.backend.layout import Layout
from ext.backend.opened import Device
from ext.dispatch import trees
from ext.dispatch.spec import Op
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.dispatch.watching import Watcher
from ext.errors import TracingError
from ext.lang.frontend.guards import Guards
from ext.lang.launching import Plan
from ext.tracing.expressions import Applied, Load, Number, Result, Value
from ext.tracing.steps import Called, Launched, Mapped, Place, Slot, Step, Uploaded, Verified, dense_tensors, map_dense

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def refusal(problem: str) -> TracingError:
    """An error that shows the innermost line outside `ext`."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith((_PACKAGE, "<ext ")):
        frame = frame.f_back
    file, number = frame.f_code.co_filename, frame.f_lineno
    return TracingError(f'{problem}\n  File "{file}", line {number}\n    {linecache.getline(file, number).strip()}')


class Tracer(Watcher):
    """It keeps no storage alive. A storage that it has not seen made is captured from outside the function."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.epilogue: list[Callable[[], None]] = []
        self.guards = Guards()
        self.started = graph.now()
        #: The storage behind each slot.
        self.storages: dict[Slot, weakref.ref[Storage]] = {}
        #: Whether a library has had some memory, and no op's call has accounted for that.
        self.blind = False
        self._slots: dict[int, Slot] = {}
        self._calls: list[str] = []

    def bind(self, storage: Storage, slot: Slot) -> Slot:
        """Have a slot stand for a storage."""
        self._slots[id(storage)], self.storages[slot] = slot, weakref.ref(storage)
        return slot

    def _known(self, storage: Storage) -> Slot | None:
        slot = storage if isinstance(storage, Slot) else self._slots.get(id(storage))
        return slot if slot is storage or (slot and self.storages[slot]() is storage) else None

    def _slot(self, storage: Storage, device: Device, layout: Layout) -> Slot:
        slot = self._known(storage) or self.bind(storage, Slot(device, "captured"))
        slot.reach = max(slot.reach, layout.end * layout.dtype.itemsize)
        return slot

    def _slot_of(self, x: DispatchTensor) -> Slot:
        return self._slot(x._storage, x.device, x._layout)

    def symbolic(self, tree: Any) -> Any:
        """A tree with its tensors over slots, and untracked."""
        return map_dense(lambda x: DispatchTensor(x.device, self._slot_of(x), x._layout), tree)

    def allocated(self, tensor: DispatchTensor) -> None:
        if not isinstance(tensor._storage, Slot):
            self.bind(tensor._storage, Slot(tensor.device, "allocated", tensor._layout))

    def uploaded(self, tensor: DispatchTensor, data: Any) -> None:
        self.steps.append(Uploaded(tensor.device, self._slot_of(tensor), data.copy()))

    def unseen(self) -> None:
        self.blind = True

    def afterwards(self, action: Callable[[], None]) -> None:
        self.epilogue.append(action)

    def verifying(self, action: Callable[[], None], report: DispatchTensor) -> None:
        self.steps.append(Verified(report.device, action, frozenset([self._slot_of(report)])))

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
        plan: Plan,
        storages: Sequence[Storage],
        numbers: Sequence[Any],
    ) -> None:
        proceed()
        layouts = (token for token in plan.origin.tokens if isinstance(token, Layout))
        slots = [self._slot(storage, device, layout) for storage, layout in zip(storages, layouts)]
        written = {storages[position] for position in plan.written}
        writes = frozenset(slot for slot, storage in zip(slots, storages) if storage in written)
        name = plan.origin.subject
        name = self._calls[-1] if name.startswith("_") and self._calls else name
        step = Launched(device, plan.origin, slots, tuple(numbers), writes, (name,), plan)
        self.guards.extend(plan.guards)
        self.steps.append(_as_mapped(step) if plan.origin.scalar else step)

    def calling(self, proceed: Callable[[], Any], op: Op, device: Device, args: Sequence[Any]) -> Any:
        """The innermost op that does something unseen becomes one step."""
        if op.is_async:
            raise refusal(f"jit: {op.name} is async, so it cannot be traced")
        start, outer, self.blind = len(self.steps), self.blind, False
        self._calls.append(op.name.rpartition(".")[2])
        try:
            result = proceed()
        finally:
            blind, self.blind = self.blind, outer
            self._calls.pop()
        given = {id(x._storage) for x in dense_tensors(args)}
        made = [x for x in dense_tensors(result) if id(x._storage) not in given]
        silent = op.writes and len(self.steps) == start
        if not (blind or silent or any(self._known(x._storage) is None for x in made)):
            return result
        if trees.holds(result, lambda x: not (x is None or isinstance(x, DispatchTensor) or trees.children(x))):
            raise refusal(f"jit: {op.name} returns a value that is no tensor, which a replay could not follow")
        del self.steps[start:]
        writes = {
            self.bind(x._storage, Slot(device, "returned by a call"))
            for x in {id(x._storage): x for x in made}.values()
        }
        targets = [tensor for _, tensor, schema in op.tensors(args) if schema.written]
        writes |= set(map(self._slot_of, dense_tensors(targets)))
        reads = frozenset(map(self._slot_of, dense_tensors(args)))
        if writes or not op.options.views:
            self.steps.append(Called(device, op, self.symbolic(args), self.symbolic(result), reads, frozenset(writes)))
        return result


def _as_mapped(step: Launched) -> Mapped:
    """The launch of an elementwise function, in the form that can be fused."""
    function, tokens, layouts = step.origin.scalar()  # type: ignore[misc]
    slots, numbers = iter(step.slots), iter(step.numbers)
    args: list[Value] = []
    for token, nodes in zip(tokens, function.inputs):
        if isinstance(token, Layout):
            args.append(Load(Place.of(next(slots), token)))
        else:
            args += (Number(next(numbers), node.dtype) for node in nodes)
    applied = Applied(function, tuple(args))
    outputs = ((Place.of(next(slots), out), Result(applied, n, out.dtype)) for n, out in enumerate(layouts))
    return Mapped(step.device, tuple(outputs), step.names, step)
