"""Sees which Python functions run during a trace, through the interpreter's profiling hook."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Generator, Sequence
from typing import Any

from ext.backend.device import Device
from ext.backend.interrupts import HookGuard
from ext.dispatch.spec import Op
from ext.dispatch.watching import Watcher
from ext.graph import origins
from ext.graph.bytecode import names_in
from ext.graph.origins import ObjectOrigin
from ext.graph.script_recorder import ScriptRecorder
from ext.graph.state_walker import StateWalker
from ext.graph.steps import ExternCall
from ext.graph.tracer import Tracer
from ext.scopes import scope

# These call a backend's engine or a native implementation, which a replay calls again.
_DRIVERS = (
    "ext.backend",
    "ext.dispatch.natives",
    "ext.dispatch.memory",
    "ext.lang.launching",
    "ext.lang.programs",
    "ext.lang.routines",
    "ext.fft.capability",
)
_LOG_LEVELS = frozenset({"Logger.isEnabledFor", "Logger.getEffectiveLevel"})
_LOOKUPS = frozenset({"__getattr__", "__getattribute__", "__setattr__"})


class Observer(Watcher):
    """Tells a `StateWalker` of each function before its first instruction, while its state is still unchanged."""

    yields = True

    def __init__(self, walker: StateWalker, tracer: Tracer, recorder: ScriptRecorder | None = None) -> None:
        self._walker, self._tracer, self._script_recorder = walker, tracer, recorder
        #: By the id of a module's globals, which the value keeps alive.
        self._origins: dict[int, tuple[ObjectOrigin, Any]] = {}
        #: The running frames that are observed.
        self._frames: set[types.FrameType] = set()
        #: A running frame under which nothing is.
        self._muted: types.FrameType | None = None
        self._heard = False
        self._hook: Any = self._event
        #: The profiling function that was set before.
        self._outer: Any = None
        self._guard = HookGuard(Observer._event, Observer._event_for_both)

    @scope
    def observing(self) -> Generator[None, None, None]:
        """A context in which this thread's calls are observed. A profiling function that is set still sees them."""
        outer: Any = sys.getprofile()
        if callable(outer):
            self._hook, self._outer = self._event_for_both, outer
        with self._guard.guarding():
            try:
                sys.setprofile(self._hook)
                yield
            finally:
                if intact := sys.getprofile() is self._hook:
                    sys.setprofile(self._outer)
                if not callable(outer) and hasattr(outer, "enable"):  # cProfile, before Python 3.12
                    outer.enable()
                self._frames.clear()
                self._muted = self._hook = None
                if not (intact and self._heard):
                    self._walker.give_up("its own calls, which a profiler or a debugger hides")

    def calling(self, proceed: Callable[[], Any], op: Op, device: Device, args: Sequence[Any]) -> Any:
        """An op that a replay calls again may use what cannot be watched."""
        before, steps = self._walker.unwatchable, self._tracer.steps
        last = steps[-1:]
        result = proceed()
        if steps[-1:] != last and isinstance(steps[-1], ExternCall) and steps[-1].op is op:
            self._walker.unwatchable = before
        return result

    def launching(self, proceed: Callable[[], None], *launch: Any) -> None:
        outer, self._muted = self._muted, self._muted or sys._getframe()
        try:
            proceed()
        finally:
            self._muted = outer

    def compiling(self, proceed: Callable[[], Any]) -> Any:
        hook = sys.getprofile()
        if hook is not self._hook:
            return proceed()
        sys.setprofile(self._outer)  # ours would slow the compiler down severalfold
        try:
            return proceed()
        finally:
            sys.setprofile(hook)

    def _event_for_both(self, frame: types.FrameType, event: str, arg: Any) -> None:
        self._outer(frame, event, arg)
        self._event(frame, event, arg)

    def _event(self, frame: types.FrameType, event: str, arg: Any) -> None:
        if self._guard.waiting and event == "call" and frame.f_code.co_name != "__exit__":
            self._guard.deliver()
        if self._script_recorder:
            self._script_recorder.event(frame, event, arg)
        if self._muted is not None:
            if frame is self._muted and event == "return":
                self._muted = None
        elif event == "call":
            self._heard = True
            found = self._origins.get(id(frame.f_globals))
            if found is None:
                origin = origins.of_globals(frame.f_globals, frame.f_code.co_filename)
                found = self._origins[id(frame.f_globals)] = origin, frame.f_globals
            if found[0] is not ObjectOrigin.OURS:
                self._enter(frame, found[0])
        elif frame in self._frames:
            if event == "return":
                self._frames.remove(frame)
            elif event == "c_call":
                self._walker.calls_builtin(arg)

    def _enter(self, frame: types.FrameType, origin: ObjectOrigin) -> None:
        walker, code, caller = self._walker, frame.f_code, frame.f_back
        if origin is ObjectOrigin.QUIET and code.co_qualname in _LOG_LEVELS:
            origin = ObjectOrigin.STANDARD
        if origin is ObjectOrigin.QUIET or (caller and caller not in self._frames and _is_driver(caller)):
            self._muted = frame
        elif origin is ObjectOrigin.USER or caller in self._frames or walker.leads_to(code, frame.f_globals):
            self._frames.add(frame)
            # A general-purpose function computes the names of its arguments' attributes, and of no other object's.
            general = origin is ObjectOrigin.STANDARD or code.co_name in _LOOKUPS
            walker.enter(code, frame.f_globals, general)
            if general and names_in(code).any_attribute:
                walker.open(frame.f_locals.values())


def _is_driver(frame: types.FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return module.startswith(_DRIVERS) or frame.f_code.co_filename.startswith("<ext native entry")
