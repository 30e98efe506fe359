"""`ext.jit`: traces a function once for each kind of call, and from then on replays the trace."""

from __future__ import annotations

import functools
import inspect
import sys
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar, overload

from ext.cache.forks import forkable_lock
from ext.dispatch import levels, watching
from ext.dispatch.tensor import Storage
from ext.errors import InvalidArgument, KindMismatch, TracingError
from ext.tracing import checking, traces
from ext.tracing.explaining import explained
from ext.tracing.signatures import Signature
from ext.tracing.traces import Trace

P = ParamSpec("P")
R = TypeVar("R")

_WARN_AFTER = 3  # traces in a row that were never replayed
_REST_AFTER = 8  # traces in a row that could not be kept
_MAX_REST = 200  # calls
_lock = forkable_lock()


class Jitted(Generic[P, R]):
    """What `ext.jit` returns. As a method, it has separate traces for each instance, which end with that."""

    _check = False
    #: The reasons that it has warned of at once.
    _warned: frozenset[str] = frozenset()
    #: How many traces in a row could not be kept, and how many calls are to run untraced before the next try.
    _failures = _rest = 0

    def __init__(self, function: Callable[P, R], max_traces: int, check: bool = False) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._max_traces, self._check = function, max_traces, check
        #: Each trace with the storages that it captured, least recent first.
        self._traces: dict[tuple[Any, ...], tuple[Trace, Sequence[weakref.ref[Storage]]]] = {}
        #: The ids of all those storages.
        self._captured: set[int] = set()
        self._latest: Trace | None = None
        self._wasted = 0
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
        if levels.active and levels.current():
            return self._function(*args, **kwargs)
        signature = Signature((*args, kwargs) if kwargs else args)
        signature.key.append(len(args))
        watched = watching.watchers and not all(each.allows_replays for each in watching.current())
        if watched or (signature.nodes and any(node.parents for node in signature.nodes)):
            return self._function(*args, **kwargs)
        found = self._traces.get(key := self._key(signature))
        if found is None:
            return self._trace(signature, args, kwargs)
        trace = found[0]
        if stale := trace.state.stale() or (None if trace.kernels.hold() else "a value that a kernel captures"):
            return self._trace(signature, args, kwargs, stale)
        self._wasted = 0
        if trace is not self._latest:
            self._keep(key, *found)
        now, then, storages = signature.starts, trace.starts, list(signature.cells)
        shifts = {cell: now.get(cell, 0) - then.get(cell, 0) for cell in now.keys() | then} if now or then else now
        if trace.program is None or trace.program.writes_through_aliases(storages, shifts):
            return self._function(*args, **kwargs)
        if self._check:
            return checking.compared(self._function, trace, signature, shifts, args, kwargs)  # type: ignore[no-any-return]
        return trace.replay(storages, shifts)  # type: ignore[no-any-return]

    def explain(self, *args: Any, **kwargs: Any) -> str:
        """One line for each kernel or library call that a replay makes, with its ops, and why no more were fused.

        It is the latest call's trace. Given arguments, it calls the function with them first.
        """
        if args or kwargs:
            self(*args, **kwargs)
        if self._latest is None or self._latest.program is None:
            raise TracingError("jit: there is no trace to explain; call the function first, with no tracked result")
        return "\n".join(explained(self._latest.program.steps, self._latest.program.reasons))

    def clear(self) -> None:
        """Forget every trace, and free what they hold."""
        self._traces, self._captured, self._latest = {}, set(), None
        self._failures = self._rest = 0
        for own in list(self._instances.values()):
            own.clear()

    def _keep(self, key: tuple[Any, ...], trace: Trace, captured: Sequence[weakref.ref[Storage]]) -> None:
        with _lock:
            self._traces.pop(key, None)
            self._traces[key], self._latest = (trace, captured), trace
            evicted = [self._traces.pop(oldest, None) for oldest in list(self._traces)[: -self._max_traces]]
        if evicted:
            self._waste(f"its shapes or plain arguments take over {self._max_traces} values in turn")

    def _waste(self, reason: str) -> None:
        self._wasted += 1
        if self._wasted == _WARN_AFTER:
            warnings.warn(
                f"jit traces {getattr(self, '__name__', 'this function')} again on every call, because {reason}; "
                "pass what changes as a tensor argument and return what is new, or update it in place",
                stacklevel=4,
            )

    def _trace(self, signature: Signature, args: Any, kwargs: Any, stale: str | None = None) -> R:
        if self._rest > 0:
            self._rest -= 1
            return self._function(*args, **kwargs)
        outcome = traces.run(self._function, signature, args, kwargs, thorough=self._wasted < _WARN_AFTER)
        self._failures = self._failures + 1 if isinstance(outcome.trace, str) else 0
        self._rest = min(max(self._failures - _REST_AFTER, 0) ** 2, _MAX_REST)
        if isinstance(outcome.trace, str) and outcome.unwatchable:
            if outcome.trace not in self._warned:
                self._warned |= {outcome.trace}
                warnings.warn(
                    f"jit runs {getattr(self, '__name__', 'this function')} in full, because "
                    f"{outcome.trace}; use that outside the function, and pass the result as an argument",
                    stacklevel=3,
                )
        elif isinstance(outcome.trace, str):
            self._waste(outcome.trace)
        else:
            if stale:
                self._waste(f"{stale} keeps changing")
            ended = functools.partial(_forget, weakref.ref(self))
            captured = [weakref.ref(storage, ended) for storage in outcome.captured]
            with _lock:
                earlier = (reference() for _, references in list(self._traces.values()) for reference in references)
                self._captured = {id(storage) for storage in (*earlier, *outcome.captured) if storage}
                key = self._key(signature)
            self._keep(key, outcome.trace, captured)
        return outcome.result  # type: ignore[no-any-return]


def _forget(owner: weakref.ref[Jitted[Any, Any]], ended: weakref.ref[Storage]) -> None:
    """When a captured tensor ends, the function must be reaching another, so its traces end too."""
    jitted = owner()
    for key, (trace, captured) in list(jitted._traces.items()) if jitted else ():
        if jitted and any(each is ended for each in captured):
            jitted._traces.pop(key, None)
            jitted._latest = None if trace is jitted._latest else jitted._latest
            jitted._waste("a tensor that it captures keeps being replaced")


class _Method(functools.partial[Any]):
    """A jitted function and its first argument."""

    def explain(self, *args: Any, **kwargs: Any) -> str:
        if args or kwargs:
            self(*args, **kwargs)
        return self.func.explain()  # type: ignore[attr-defined, no-any-return]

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
