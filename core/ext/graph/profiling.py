"""`ext.profile`: where the time of this thread's ops goes, on the host and on their devices."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from ext.backend.device import Device
from ext.dispatch import watching
from ext.dispatch.spec import Op
from ext.dispatch.tensor import Storage
from ext.lang.launching import LaunchPlan


class Row(NamedTuple):
    """One op on one device, with the ops that it calls. A kernel that was launched outside any op has a row too.

    >>> x = ext.ones(4)
    >>> with ext.profile() as profile:
    ...     y = ext.exp(ext.exp(x))
    >>> [(type(row).__name__, row.name, row.calls) for row in profile.rows]
    [('Row', 'exp', 2)]
    """

    name: str
    device: str
    calls: int
    host_seconds: float
    device_seconds: float


@attrs.define
class _Span:
    name: str
    device: Device
    start: float
    marks: list[Any]
    end: float = 0.0
    inner: list[_Span] = attrs.Factory(list)
    #: Whether the device worked for all of it. Otherwise it did only for the inner spans.
    whole: bool = False
    #: When its device began and finished, on the host's clock.
    busy: tuple[float, float] = (0.0, 0.0)

    def work(self) -> list[_Span]:
        return [self] if self.whole else [each for span in self.inner for each in span.work()]


class _Timer(watching.Watcher):
    allows_replays = True

    def __init__(self) -> None:
        self.spans: list[_Span] = []
        self._open: list[_Span] = []
        self._origins: dict[Device, tuple[float, Any]] = {}

    def _timed(self, proceed: Callable[[], Any], name: str, device: Device, whole: bool) -> Any:
        if device not in self._origins:
            device.engine.synchronize()
            self._origins[device] = time.perf_counter(), device.engine.mark()
        span = _Span(name, device, 0.0, [device.engine.mark()], whole=whole)
        (self._open[-1].inner if self._open else self.spans).append(span)
        self._open.append(span)
        span.start = time.perf_counter()
        try:
            return proceed()
        finally:
            span.end = time.perf_counter()
            self._open.pop()
            span.marks.append(device.engine.mark())

    def calling(self, proceed: Callable[[], Any], op: Op, device: Device, args: Sequence[Any]) -> Any:
        return self._timed(proceed, op.name, device, False)

    def launching(
        self,
        proceed: Callable[[], None],
        device: Device,
        plan: LaunchPlan,
        storages: Sequence[Storage],
        numbers: Sequence[Any],
    ) -> None:
        self._timed(proceed, plan.origin.subject, device, True)

    def unseen(self) -> None:
        for span in self._open[-1:]:
            span.whole = True

    def settle(self) -> None:
        """Wait for the devices, and read their marks."""
        for span in (each for outer in self.spans for each in outer.work()):
            start, origin = self._origins[span.device]
            first, last = (start + span.device.engine.seconds(origin, mark) for mark in span.marks)
            span.busy = first, last


class Profile:
    """What `ext.profile` measured, once its block has ended. Printing it gives a table.

    >>> with ext.profile() as profile:
    ...     x = ext.exp(ext.ones(4))
    >>> type(profile).__name__, "exp" in str(profile)
    ('Profile', True)
    >>> profile.save("trace.json")
    """

    def __init__(self) -> None:
        self._spans: list[_Span] = []

    @property
    def rows(self) -> list[Row]:
        """The totals, with the most device time first."""
        totals: dict[tuple[str, str], Row] = {}
        for span in self._spans:
            row = totals.get(key := (span.name, span.device.name), Row(*key, 0, 0.0, 0.0))
            busy = sum(each.busy[1] - each.busy[0] for each in span.work())
            totals[key] = Row(*key, row.calls + 1, row.host_seconds + span.end - span.start, row.device_seconds + busy)
        return sorted(totals.values(), key=lambda row: -row.device_seconds)

    def __str__(self) -> str:
        rows = self.rows
        width = max((len(row.name) for row in rows), default=2)
        lines = [f"{'op':{width}}  {'device':10} {'calls':>7} {'host us':>11} {'device us':>11}"]
        for name, device, calls, host, busy in rows:
            lines.append(f"{name:{width}}  {device:10} {calls:7} {host * 1e6:11.1f} {busy * 1e6:11.1f}")
        return "\n".join(lines)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace, which Perfetto opens too: one track for the host, and one for each device."""
        tracks, events = {"host": 0}, []
        zero = self._spans[0].start if self._spans else 0.0

        def add(name: str, track: str, start: float, end: float) -> None:
            times = {"ts": (start - zero) * 1e6, "dur": (end - start) * 1e6}
            events.append({"name": name, "ph": "X", "pid": 0, "tid": tracks.setdefault(track, len(tracks)), **times})

        pending = self._spans[::-1]
        while pending:
            span = pending.pop()
            add(span.name, "host", span.start, span.end)
            pending += span.inner[::-1]
        for outer in self._spans:
            for span in outer.work():
                add(span.name, span.device.name, *span.busy)
        names = [{"name": "thread_name", "ph": "M", "pid": 0, "tid": n, "args": {"name": k}} for k, n in tracks.items()]
        Path(path).write_text(json.dumps({"traceEvents": names + events}))


@contextmanager
def profile() -> Iterator[Profile]:
    """Measure the ops and launches that this thread makes in a `with` block.

    A device with no timing events is waited for around each one, which slows the program.

    >>> x = ext.ones((2, 2))
    >>> with ext.profile() as profile:
    ...     y = x @ x
    >>> [row.name for row in profile.rows]
    ['matmul']
    """
    found, timer = Profile(), _Timer()
    try:
        with watching.also(timer):
            yield found
    finally:
        timer.settle()
        found._spans = timer.spans
