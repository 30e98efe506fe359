"""What `check_op` sees inside a call: the route that serves it, and the kernels that it launches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import attrs
import numpy as np

from ext import debug, dtypes
from ext.backend.device import Device
from ext.backend.layout import Layout
from ext.dispatch import table, watching
from ext.dispatch.spec import Entry, Op
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.lang import launching
from ext.lang.specialise import Emitted
from ext.reference.interpreter import interpret

_USERS = ("native", "kernel", "autodiff implementation", "forward rule")


class Inspector(watching.Watcher):
    """Watches the calls of one op. New memory is filled with 0xFF bytes, so that an unwritten output is noticed."""

    def __init__(self, op: Op) -> None:
        self._op = op
        self._tried: Counter[str] = Counter()
        self._declined: Counter[str] = Counter()
        self._latest: dict[bool, list[str]] = {False: [], True: []}
        self._interpreted: set[Any] = set()

    @contextmanager
    def on(self, device: Device) -> Iterator[None]:
        """A context in which the op's table entries for a device record which route serves each call."""
        strict, forward = debug.strict.set(True), self._op.rules.get("forward")
        if forward:
            self._op.rules["forward"] = forward._replace(call=partial(self._forward, forward.call))
        for tracked, row in ((False, self._op.plain), (True, self._op.tracked)):
            routes = table.routes(self._op, device.backend, tracked)
            made: Entry = table.refusal(self._op, device.backend, tracked, bool(routes))
            for route in reversed(routes):
                made = route.make(partial(self._declining, route.label, tracked, made))
                made = partial(self._trying, route.label, tracked, route is routes[0], made)
            row[device.backend] = made
        try:
            with watching.also(self):
                yield
        finally:
            if forward:
                self._op.rules["forward"] = forward
            self._op.refresh()
            debug.strict.reset(strict)

    def _trying(self, label: str, tracked: bool, first: bool, entry: Entry, *args: Any) -> Any:
        self._tried[label] += 1
        self._latest[tracked] = [label] if first else [*self._latest[tracked], label]
        return entry(*args)

    def _declining(self, label: str, tracked: bool, entry: Entry, *args: Any) -> Any:
        self._declined[label] += 1
        self._latest[tracked][-1] += " declined"
        return entry(*args)

    def _forward(self, rule: Callable[..., Any], *args: Any) -> Any:
        pair = rule(*args)
        self._tried["forward rule"] += 1
        self._declined["forward rule"] += pair is NotImplemented
        self._latest[True].insert(-1, "forward rule" + " declined" * (pair is NotImplemented))
        return pair

    def route(self, tracked: bool) -> str:
        """The routes that the latest call tried, of which the last served it."""
        return ", then ".join(self._latest[tracked])

    def idle(self) -> list[str]:
        """The user's implementations that declined every call."""
        idle = (label for label in _USERS if 0 < self._tried[label] == self._declined[label])
        return [label if " " in label else f"{label} implementation" for label in idle]

    def allocated(self, tensor: DispatchTensor) -> None:
        if tensor.size and tensor.device.backend != "meta":
            filler = np.full(tensor._layout.nbytes, 1 if tensor.dtype is dtypes.bool else 255, np.uint8)
            tensor.device.engine.write(tensor._storage.buffer, filler)

    def launching(
        self,
        proceed: Callable[[], None],
        device: Device,
        plan: launching.LaunchPlan,
        storages: Sequence[Storage],
        numbers: Sequence[Any],
    ) -> None:
        """A user's kernel first runs in the interpreter, on copies, whichever device it is meant for.

        Derived kernels do not. They are the compiler's code, which may read a tile's uninitialised padding.
        """
        origin = plan.origin
        key = (device.properties, origin.function, origin.grid, *origin.tokens)
        written = origin.function and not isinstance(origin.function, Emitted)
        users = written and not (origin.function.function.__module__ or "").startswith("ext.")
        if users and device.backend not in ("ndarray", "meta") and key not in self._interpreted:
            self._interpreted.add(key)
            properties = attrs.evolve(device.properties, intrinsics=frozenset({"report", "python"}))
            request, sizes = launching.request_for(origin, launching.aliasing(storages) or range(len(storages)))
            kernel, _, grid_for = launching.variant_for(origin, request, sizes, properties)
            grid = grid_for(origin, sizes) or origin.grid
            ends = dict.fromkeys(storages, 0)
            for storage, layout in zip(storages, (token for token in origin.tokens if isinstance(token, Layout))):
                ends[storage] = max(ends[storage], layout.end * layout.dtype.itemsize if layout.size else 0)
            copies = [device.engine.read(s.buffer, 0, n) if n else np.empty(0, np.uint8) for s, n in ends.items()]
            interpret(kernel, properties, copies, kernel.parameters.pack(*numbers, *sizes, *grid.extents))
        proceed()
