"""Captures launches as steps, without running them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ext.backend.device import Device
from ext.backend.layout import Layout
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.dispatch.watching import Watcher
from ext.graph.expressions import Applied, Load, Number, Result, Value, functions
from ext.graph.steps import LaunchStep, Place, PointwiseStep, Slot, Step, TileStep, map_dense
from ext.lang.frontend.guards import Guards
from ext.lang.launching import LaunchPlan, Origin


class Recorder(Watcher):
    """This base class takes only tensors over slots."""

    allows_trials, captures = False, True

    def __init__(self, calls: list[str]) -> None:
        self.steps: list[Step] = []
        self.guards = Guards()
        #: The names of the ops that are running, outermost first.
        self._calls = calls

    def _slot(self, storage: Storage, device: Device, layout: Layout) -> Slot:
        assert isinstance(storage, Slot)
        return storage

    def _slot_of(self, x: DispatchTensor) -> Slot:
        return self._slot(x._storage, x.device, x._layout)

    def symbolic(self, tree: Any) -> Any:
        """A tree with its tensors over slots, and untracked."""
        return map_dense(lambda x: DispatchTensor(x.device, self._slot_of(x), x._layout), tree)

    def _add(self, step: Step) -> None:
        self.steps.append(step)

    def _public_name(self, subject: str) -> str:
        """A kernel's name, or if that is private, the name of the op that launches it."""
        return next((each for each in (subject, *self._calls[::-1]) if not each.startswith("_")), subject.lstrip("_"))

    def capture_tiles(self, out: DispatchTensor, source: Any, kernel: Any) -> None:
        target = Place.of(self._slot_of(out), out._layout)
        self._add(TileStep(out.device, self.symbolic(source), kernel, target, (self._public_name(kernel.name),)))

    def capture_launch(
        self,
        device: Device,
        origin: Origin,
        plan: LaunchPlan | None,
        storages: Sequence[Storage],
        numbers: Sequence[Any],
    ) -> None:
        self._add(self._as_step(device, origin, plan, storages, numbers))

    def _as_step(
        self,
        device: Device,
        origin: Origin,
        plan: LaunchPlan | None,
        storages: Sequence[Storage],
        numbers: Sequence[Any],
    ) -> Step:
        layouts = (token for token in origin.tokens if isinstance(token, Layout))
        slots = [self._slot(storage, device, layout) for storage, layout in zip(storages, layouts)]
        name = self._public_name(origin.subject)
        if origin.scalar:
            step = _as_pointwise(device, origin, plan, slots, tuple(numbers), name)
            self.guards.extend(functions(step.values)[0].guards)
            return step
        assert plan
        written = {storages[position] for position in plan.written}
        writes = frozenset(slot for slot, storage in zip(slots, storages) if storage in written)
        self.guards.extend(plan.guards)
        return LaunchStep(device, origin, slots, tuple(numbers), writes, (name,), plan)


def _as_pointwise(
    device: Device, origin: Origin, plan: LaunchPlan | None, slots: Sequence[Slot], numbers: Sequence[Any], name: str
) -> PointwiseStep:
    """The launch of an elementwise function, in the form that can be fused."""
    function, tokens, layouts = origin.scalar()  # type: ignore[misc]
    tensors, given = iter(slots), iter(numbers)
    args: list[Value] = []
    for token, nodes in zip(tokens, function.inputs):
        if isinstance(token, Layout):
            args.append(Load(Place.of(next(tensors), token)))
        else:
            args += (Number(next(given), node.dtype) for node in nodes)
    applied = Applied(function, tuple(args))
    outputs = tuple((Place.of(next(tensors), out), Result(applied, n, out.dtype)) for n, out in enumerate(layouts))
    writes = frozenset(place.slot for place, _ in outputs)
    return PointwiseStep(device, outputs, (name,), LaunchStep(device, origin, slots, numbers, writes, (name,), plan))
