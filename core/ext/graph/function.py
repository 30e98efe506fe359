"""`ext.jit`: traces a function once for each kind of call, and from then on replays the trace."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import sys
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar, overload

from ext.cache import Memo
from ext.cache.forks import forkable_lock
from ext.dispatch import levels, watching
from ext.dispatch.tensor import Storage
from ext.errors import InvalidArgument, KindMismatch, TracingError
from ext.graph import checking, dynamic_shapes, traces
from ext.graph.explain import explained
from ext.graph.scripts import Script, ScriptMismatch
from ext.graph.signatures import Signature
from ext.graph.traces import Trace
from ext.lang.commands import Shifts

P = ParamSpec("P")
R = TypeVar("R")

_WARN_AFTER = 3  # traces in a row that were never replayed
_BACK_OFF_AFTER = 8  # traces in a row that could not be kept
_MAX_BACKOFF = 200  # calls
_MAX_RETRACES = 4  # for another set of results that have gradients
_lock = forkable_lock()


class Jitted(Generic[P, R]):
    """What `ext.jit` returns. As a method, it has separate traces for each instance, which are freed with it.

    >>> double = ext.jit(lambda x: x + x)
    >>> type(double).__name__, double(ext.ones(2)).tolist()
    ('Jitted', [2.0, 2.0])
    >>> double.clear()
    """

    _check = False
    #: The reasons that it has warned of at once.
    _warned: frozenset[str] = frozenset()
    #: How many traces in a row could not be kept, and how many calls are to run untraced before the next try.
    _failures = _backoff = 0
    #: The results whose gradients were last asked for, and how often a change in those has caused a trace.
    _seeded: frozenset[int] | None = None
    _retraces = 0
    #: Whether `explain` is making the call, which must then leave a trace.
    _explains = False

    def __init__(self, function: Callable[P, R], max_traces: int, check: bool = False) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._max_traces, self._check = function, max_traces, check
        #: Each trace with the storages that it captured, least recent first.
        self._traces: dict[tuple[Any, ...], tuple[Trace, Sequence[weakref.ref[Storage]]]] = {}
        #: The ids of all those storages.
        self._captured: set[int] = set()
        self._latest: Trace | None = None
        self._unreplayed = 0
        self._families: Memo[tuple[Any, ...], dynamic_shapes.ShapeFamily] = Memo(max(max_traces, 8))
        self._instances: dict[int, Jitted[P, R]] = {}

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        own = self._instances.get(id(instance)) if hasattr(instance, "__weakref__") else self
        if own is None:
            own = self._instances[id(instance)] = Jitted(self._function, self._max_traces, self._check)
            weakref.finalize(instance, self._instances.pop, id(instance), None).atexit = False
        return _Method(own, instance)

    def __reduce__(self) -> Any:
        """A copy has no traces, since they belong to the original's tensors. A decorated function goes by its name."""
        name, module = getattr(self, "__qualname__", ""), getattr(self, "__module__", "__main__")
        found: Any = functools.reduce(
            lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module)
        )
        if found is self and module != "__main__":  # another process has another `__main__`
            return name
        return Jitted, (self._function, self._max_traces, self._check)

    def _key(self, signature: Signature) -> tuple[Any, ...]:
        """A trace treats an argument as apart from all that it captures, unless it was made with that very one."""
        if self._captured.isdisjoint(map(id, signature.cells)):
            return tuple(signature.key)
        pinned = [(cell, id(storage)) for storage, cell in signature.cells.items() if id(storage) in self._captured]
        return (*signature.key, *pinned, *(signature.starts.get(cell) for cell, _ in pinned), *signature.nodes)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        watched = watching.watchers and not all(each.allows_replays for each in watching.current())
        if watched or (levels.active and levels.current()):
            return self._function(*args, **kwargs)
        signature = Signature((*args, kwargs) if kwargs else args)
        signature.key.append(len(args))
        found = self._traces.get(key := self._key(signature))
        if found is None:
            return self._first(signature, key, args, kwargs)
        trace = found[0]
        if stale := trace.state.stale() or (None if trace.kernels.hold() else "a value that a kernel captures"):
            return self._first(signature, key, args, kwargs, stale)
        if (pullback := trace.backward) and pullback.seeded is not None and self._retraces < _MAX_RETRACES:
            self._retraces, self._seeded = self._retraces + 1, pullback.seeded
            return self._trace(signature, args, kwargs)
        self._unreplayed = 0
        if trace is not self._latest:
            self._keep(key, *found)
        now, then, storages = signature.starts, trace.starts, list(signature.cells)
        shifts = {cell: now.get(cell, 0) - then.get(cell, 0) for cell in now.keys() | then} if now or then else now
        if trace.program is None or trace.program.writes_through_aliases(storages, shifts):
            return self._function(*args, **kwargs)
        if not (self._check or pullback):
            return trace.replay(storages, shifts)  # type: ignore[no-any-return]
        replay = functools.partial(self._replay, trace, signature, shifts, (args, kwargs))
        return checking.compared(self._function, trace, replay, args, kwargs) if self._check else replay()  # type: ignore[no-any-return]

    def _trace_for(self, args: Sequence[Any]) -> Trace | None:
        """The trace of a call with these positional arguments, if it has one that replays."""
        (signature := Signature(args)).key.append(len(args))
        found = self._traces.get(self._key(signature))
        return found[0] if found and found[0].program else None

    def _replay(self, trace: Trace, signature: Signature, shifts: Shifts, call: Any) -> Any:
        found = trace.replay(list(signature.cells), shifts)
        return trace.backward.attached(self._function, call, signature, shifts, found) if trace.backward else found

    def _first(self, signature: Signature, key: tuple[Any, ...], args: Any, kwargs: Any, stale: str | None = None) -> R:
        """A call that has no trace, or a stale one. Where a script holds, the function's Python does not run."""
        shared = dynamic_shapes.family_key(call := (args, kwargs))
        family = self._families.get(shared) or self._families.put(shared, dynamic_shapes.ShapeFamily())
        recurs = family.recurs(key) and len(self._traces) < self._max_traces
        for script in () if self._check else family.scripts():
            with contextlib.suppress(ScriptMismatch):
                if self._explains or recurs or dynamic_shapes.is_heavy(script, call):
                    return self._trace(signature, args, kwargs, script=script)
                return script(*args, **kwargs)  # type: ignore[no-any-return]
        return self._trace(signature, args, kwargs, stale, family)

    def explain(self, *args: Any, **kwargs: Any) -> str:
        """One line for each kernel or library call that a replay makes, with its ops, and why no more were fused.

        It is the latest call's trace. Given arguments, it calls the function with them first.
        """
        if args or kwargs:
            self._explains = True
            try:
                self(*args, **kwargs)
            finally:
                self._explains = False
        if (trace := self._latest) is None or trace.program is None:
            raise TracingError("jit: there is no trace to explain; call the function first")
        lines = explained(trace.program.steps, trace.program.reasons)
        if trace.backward:
            lines += ("backward:", *explained(trace.backward.program.steps, trace.backward.program.reasons))
        return "\n".join(lines)

    def clear(self) -> None:
        """Forget every trace, and free what they hold."""
        self._traces, self._captured, self._latest = {}, set(), None
        self._failures = self._backoff = self._retraces = 0
        self._families.clear()
        for own in list(self._instances.values()):
            own.clear()

    def _keep(self, key: tuple[Any, ...], trace: Trace, captured: Sequence[weakref.ref[Storage]]) -> bool:
        """Make a trace the latest, and tell whether another had to go."""
        with _lock:
            self._traces.pop(key, None)
            self._traces[key], self._latest = (trace, captured), trace
            evicted = [self._traces.pop(oldest, None) for oldest in list(self._traces)[: -self._max_traces]]
        return bool(evicted)

    def _note_retrace(self, reason: str) -> None:
        self._unreplayed += 1
        if self._unreplayed == _WARN_AFTER:
            warnings.warn(
                f"jit traces {getattr(self, '__name__', 'this function')} again on every call, because {reason}; "
                "pass what changes as a tensor argument and return what is new, or update it in place",
                stacklevel=_outside(),
            )

    def _trace(
        self,
        signature: Signature,
        args: Any,
        kwargs: Any,
        stale: str | None = None,
        family: dynamic_shapes.ShapeFamily | None = None,
        script: Script | None = None,
    ) -> R:
        if self._backoff > 0:
            self._backoff -= 1
            return self._function(*args, **kwargs)
        static = family.static((args, kwargs)) if family and not self._check else None
        options = traces.TraceOptions(self._unreplayed < _WARN_AFTER, self._seeded, static, script)
        outcome = traces.run(self._function, signature, args, kwargs, options)
        if family and outcome.script:
            family.add(outcome.script)
        self._failures = self._failures + 1 if isinstance(outcome.trace, str) else 0
        self._backoff = min(max(self._failures - _BACK_OFF_AFTER, 0) ** 2, _MAX_BACKOFF)
        if isinstance(outcome.trace, str) and outcome.unwatchable:
            if outcome.trace not in self._warned:
                self._warned |= {outcome.trace}
                warnings.warn(
                    f"jit runs {getattr(self, '__name__', 'this function')} in full, because "
                    f"{outcome.trace}; use that outside the function, and pass the result as an argument",
                    stacklevel=_outside(),
                )
        elif isinstance(outcome.trace, str):
            self._note_retrace(outcome.trace)
        else:
            if stale:
                self._note_retrace(f"{stale} keeps changing")
            ended = functools.partial(_forget, weakref.ref(self))
            captured = [weakref.ref(storage, ended) for storage in outcome.captured]
            with _lock:
                earlier = (reference() for _, references in list(self._traces.values()) for reference in references)
                self._captured = {id(storage) for storage in (*earlier, *outcome.captured) if storage}
                key = self._key(signature)
            if self._keep(key, outcome.trace, captured) and not (script or outcome.script):
                self._note_retrace(f"its shapes or plain arguments take over {self._max_traces} values in turn")
        return outcome.result  # type: ignore[no-any-return]


def _outside() -> int:
    """The `stacklevel`, for this function's caller, of the nearest frame outside this module."""
    return next(n for n in itertools.count(1) if sys._getframe(n + 1).f_globals is not globals())


def _forget(owner: weakref.ref[Jitted[Any, Any]], ended: weakref.ref[Storage]) -> None:
    """Once a captured tensor is freed, the function must be using another, so its traces are dropped."""
    jitted = owner()
    for key, (trace, captured) in list(jitted._traces.items()) if jitted else ():
        if jitted and any(each is ended for each in captured):
            jitted._traces.pop(key, None)
            jitted._latest = None if trace is jitted._latest else jitted._latest
            jitted._note_retrace("a tensor that it captures keeps being replaced")


class _Method(functools.partial[Any]):
    """A jitted function and its first argument."""

    def explain(self, *args: Any, **kwargs: Any) -> str:
        return self.func.explain(*self.args * bool(args or kwargs), *args, **kwargs)  # type: ignore[attr-defined, no-any-return]

    def clear(self) -> None:
        self.func.clear()  # type: ignore[attr-defined]

    def __reduce__(self) -> Any:
        (instance,) = self.args
        for cls in type(instance).__mro__:
            for name, member in vars(cls).items():
                if isinstance(member, Jitted) and (member is self.func or self.func in member._instances.values()):
                    return _bound, (cls, name, instance)
        return super().__reduce__()


def _bound(cls: type, name: str, instance: Any) -> Any:
    return vars(cls)[name].__get__(instance)


@overload
def jit(function: Callable[P, R], /, *, max_traces: int = 32, check: bool = False) -> Jitted[P, R]: ...
@overload
def jit(*, max_traces: int = 32, check: bool = False) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(function: Any = None, /, *, max_traces: int = 32, check: bool = False) -> Any:
    """A function that gives the same results, with fused kernels and little Python.

    The first call with some shapes and plain arguments runs it and records its work, and later ones replay that for as
    long as the Python state that it read is unchanged. It cannot read a tensor's values. The `max_traces` most recent
    traces are kept. With `check`, each replay is compared with an eager call, and a difference raises `TracingError`.

    >>> @ext.jit
    ... def softplus(x):
    ...     return ext.log1p(ext.exp(x))
    >>> softplus(ext.zeros(2)).tolist()
    [0.6931, 0.6931]
    """
    if type(max_traces) is not int or max_traces < 1:
        raise InvalidArgument(f"jit: max_traces={max_traces!r} must be a positive integer")
    if type(check) is not bool:
        raise InvalidArgument(f"jit: check={check!r} must be True or False")
    if function is None:
        return functools.partial(jit, max_traces=max_traces, check=check)
    if not callable(function) or inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise KindMismatch(f"jit takes a function that is neither async nor a generator, got {function!r}")
    return Jitted(function, max_traces, check)
