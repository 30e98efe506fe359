"""Calls of a vendor's library as launches, so that whatever records or replays kernels does the same for them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ext.backend.engine import Routine
from ext.backend.layout import Layout
from ext.dispatch.tensor import DispatchTensor
from ext.lang import launching
from ext.lang.frontend.guards import Guards
from ext.lang.launching import Grid, LaunchPlan, Origin

Call = Callable[[Sequence[Any], Sequence[int]], object]


class RoutinePlan(LaunchPlan):
    """The plan of a `Routine` on tensors of these layouts. It reads all but the last, which it fills."""

    __slots__ = ("prepare",)

    def __init__(self, name: str, layouts: Sequence[Layout], call: Call, prepare: Any = None) -> None:
        """`prepare` is as for `launch`, if the routine takes other layouts too."""
        absent: Any = None
        self.prepare = prepare
        self.origin = Origin(name, absent, (), False, tuple(layouts), Grid((1,), None))
        self.program, self.kernel, self.guards, self.logging = Routine(name, call), absent, Guards(), None
        offsets: Any = tuple(layout.offset for layout in layouts)
        self.pack, self.sizes, self.packed = lambda *given: given, offsets, offsets  # type: ignore[assignment]
        self.grid, self.group, self.extents, self.reads = (1, 1, 1), 1, (1,), ()
        self.own, self.written = list(range(len(layouts))), [len(layouts) - 1]


def launch(name: str, prepare: Callable[..., Call], *tensors: DispatchTensor) -> None:
    """Run a library's routine, which fills the last tensor. `prepare(engine, *layouts)` gives its `Routine.call`."""
    device, layouts = tensors[0].device, [x._layout for x in tensors]
    plan = device._plans.get(key := (prepare, *layouts))
    if plan is None:
        plan = device._plans.put(key, RoutinePlan(name, layouts, prepare(device.engine, *layouts), prepare))
    launching.run(device, plan, [x._storage for x in tensors], ())
