"""`ext.jit`: traces a function once for each kind of call, and from then on replays the trace."""

from __future__ import annotations

import functools
import gc
import inspect
import itertools
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, overload

from ext.autodiff.graph import attach, track
from ext.dispatch import memory, watching
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.errors import InvalidArgument, KindMismatch, ResourceLimit, TracingError
from ext.tracing import fusion, libraries
from ext.tracing.replay import Program
from ext.tracing.signatures import Signature, watch_names
from ext.tracing.steps import Called, Launched, Slot, Step, Uploaded, dense_tensors, map_dense
from ext.tracing.tracer import Tracer

P = ParamSpec("P")
R = TypeVar("R")

_WARN_AFTER = 3  # traces in a row that were never replayed


class _Trace(NamedTuple):
    #: None if the result is tracked, so that the function must run to build its graph.
    program: Program | None
    starts: dict[int, int]
    #: Whether all that it took from outside is unchanged.
    checks: Sequence[Callable[[], bool]]
    epilogue: Sequence[Callable[[], None]]
    captured: Sequence[weakref.ref[Storage]]


class Jitted(Generic[P, R]):
    """What `ext.jit` returns."""

    def __init__(self, function: Callable[P, R], max_traces: int) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._max_traces = function, max_traces
        self._traces: dict[tuple[Any, ...], _Trace] = {}
        #: The ids of the storages that some trace has captured.
        self._captured: set[int] = set()
        self._latest: tuple[Any, ...] | None = None
        self._wasted = 0
        self._lock = threading.RLock()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def _key(self, signature: Signature) -> tuple[Any, ...]:
        """A trace treats an argument as apart from all that it captures, unless it was made with that very one."""
        if self._captured.isdisjoint(map(id, signature.cells)):
            return tuple(signature.key)
        pinned = [(cell, id(storage)) for storage, cell in signature.cells.items() if id(storage) in self._captured]
        return (*signature.key, *pinned, *(signature.starts.get(cell) for cell, _ in pinned))

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        signature = Signature((*args, kwargs) if kwargs else args)
        signature.key.append(len(args))
        if signature.derived or (watching.watchers and any(isinstance(each, Tracer) for each in watching.current())):
            return self._function(*args, **kwargs)
        key = self._key(signature)
        trace = self._traces.get(key)
        if trace is not None:
            for check in trace.checks:
                if not check():
                    self._waste("a number or a tensor that it names has changed")
                    trace = None
                    break
        if trace is None:
            return self._trace(signature, args, kwargs)  # type: ignore[no-any-return]
        program, storages = trace.program, list(signature.cells)
        if program is None or (program.writes and _borrowed_overlap(storages, program.writes)):
            return self._function(*args, **kwargs)
        self._wasted = 0
        if self._traces.get(self._latest) is not trace:  # type: ignore[arg-type]
            with self._lock:
                self._keep(key, trace)
        now, then = signature.starts, trace.starts
        shifts = {cell: now.get(cell, 0) - then.get(cell, 0) for cell in now.keys() | then} if now or then else now
        result: R = program.run(storages, shifts)
        for action in trace.epilogue:
            action()
        return result

    def explain(self, *args: Any, **kwargs: Any) -> str:
        """One line for each kernel or library call that a replay makes, with the ops that were fused into it.

        It is the latest call's trace. Given arguments, it calls the function with them first.
        """
        if args or kwargs:
            self(*args, **kwargs)
        trace = self._traces.get(self._latest or ())
        if trace is None or trace.program is None:
            raise TracingError("jit: there is no trace to explain; call the function first, with no tracked result")
        return "\n".join(map(_describe, trace.program.steps))

    def clear(self) -> None:
        """Forget every trace, and free what they hold."""
        with self._lock:
            self._traces, self._captured = {}, set()

    def _keep(self, key: tuple[Any, ...], trace: _Trace) -> None:
        self._traces.pop(key, None)
        self._traces[key], self._latest = trace, key
        for oldest in list(self._traces)[: -self._max_traces]:
            self._traces.pop(oldest, None)

    def _waste(self, reason: str) -> None:
        self._wasted += 1
        if self._wasted == _WARN_AFTER:
            warnings.warn(
                f"jit traces {getattr(self, '__name__', 'this function')} again on every call, because {reason}; "
                "pass what changes as a tensor argument and return what is new, or update it in place",
                stacklevel=3,
            )

    def _trace(self, signature: Signature, args: Any, kwargs: Any) -> Any:
        tracer, twins = Tracer(), {storage: memory.Twin(storage) for storage in signature.cells}
        devices = {x._storage: x.device for x in dense_tensors((args, kwargs))}
        slots = [tracer.bind(twin, Slot(devices[storage], "argument")) for storage, twin in twins.items()]
        given = map_dense(lambda x: _over(x, twins[x._storage]), (args, kwargs))
        before = _contents(given)
        with watching.also(tracer):
            result = self._function(*given[0], **given[1])
        if _contents(given) != before:
            raise TracingError(
                "jit: the function changed a list, a dict or a tracked tensor that it was given; return the new one"
            )
        with watching.only():
            symbolic = _as_results(tracer, result)
            result = map_dense(
                lambda x: _over(x, x._storage.original) if isinstance(x._storage, memory.Twin) else x, result
            )
            trace = self._finish(tracer, signature, slots, symbolic)
        if trace is not None:
            with self._lock:
                alive = (reference() for each in (*self._traces.values(), trace) for reference in each.captured)
                self._captured = {id(storage) for storage in alive if storage}
                self._keep(self._key(signature), trace)
        return result

    def _finish(self, tracer: Tracer, signature: Signature, arguments: list[Slot], result: Any) -> _Trace | None:
        if result is NotImplemented:
            return _Trace(None, {}, (), (), ())
        if tracer.blind:
            self._waste("it gives a tensor to a library outside any op")
            return None
        steps = _without_cached_uploads(tracer)
        if steps is None:
            self._waste("it keeps a tensor that it makes")
            return None
        used = {slot for step in steps for slot in step.reads | step.writes} | {
            x._storage for x in dense_tensors(result)
        }
        captured: dict[Slot, Any] = {
            s: each() for s, each in tracer.storages.items() if s.source == "captured" and s in used
        }
        if None in captured.values():
            self._waste("it uses another library's memory, or a tensor that it then drops")
            return None
        written = {slot for step in steps for slot in step.writes}
        given = dict(zip(signature.cells, arguments))
        aliases = {slot: given[storage] for slot, storage in captured.items() if storage in given}
        steps = libraries.with_own_products(fusion.without_dead_work(steps))
        try:  # fusion would take an argument that is also captured for two tensors
            separate = written.isdisjoint([*aliases, *aliases.values()])
            program = Program(fusion.fused(steps) if separate else steps, arguments, captured, aliases, result)
        except ResourceLimit:
            program = Program(steps, arguments, captured, aliases, result)
        checks = [tracer.guards.hold, watch_names(self._function)]
        return _Trace(program, signature.starts, checks, tracer.epilogue, self._watched(captured))

    def _watched(self, captured: dict[Slot, Storage]) -> list[weakref.ref[Storage]]:
        """When a captured tensor ends, the function must be reaching another, so its traces end too."""
        owner = weakref.ref(self)

        def ended(reference: weakref.ref[Storage]) -> None:
            if jitted := owner():
                for key, trace in list(jitted._traces.items()):
                    if any(each is reference for each in trace.captured):
                        jitted._traces.pop(key, None)
                        jitted._waste("a tensor that it captured has been replaced")

        return [weakref.ref(storage, ended) for storage in captured.values()]


def _over(x: DispatchTensor, storage: Storage) -> DispatchTensor:
    plain = DispatchTensor(x.device, storage, x._layout)
    return plain if x._node is None else attach(plain, x._node)


def _contents(given: Any) -> list[Any]:
    signature = Signature(given)
    return [*signature.key, *map(id, signature.cells)]


def _as_results(tracer: Tracer, result: Any) -> Any:
    """The result over slots, which are marked as lasting. `NotImplemented` if it has a history to keep."""
    if any(x._node and (x._node.parents or x._node.time < tracer.started) for x in dense_tensors(result)):
        return NotImplemented

    def symbolic(x: DispatchTensor) -> DispatchTensor:
        made: Any = tracer.symbolic(x)
        made._storage.lasting = True
        return track(made, x._node.checkpointing) if x._node else made

    return map_dense(symbolic, result)


def _without_cached_uploads(tracer: Tracer) -> list[Step] | None:
    """Constants that the function left in some cache become captured. None if it kept any other tensor of its own."""

    def kept() -> set[Slot]:
        return {slot for slot, storage in tracer.storages.items() if not slot.lasting and storage()}

    if kept():
        gc.collect()
    leaked = kept()
    if any(step.writes & leaked for step in tracer.steps if not isinstance(step, Uploaded)):
        return None
    for slot in leaked:
        slot.source, slot.lasting = "captured", True
    return [step for step in tracer.steps if not step.writes & leaked]


def _borrowed_overlap(storages: Sequence[Storage], written: Sequence[int]) -> bool:
    """Two imports of one array are two storages, and only eager ops notice that they meet."""
    if set(map(type, storages)) == {Storage}:
        return False
    spans = {cell: each.span for cell, each in enumerate(storages) if isinstance(each, memory.Borrowed)}
    pairs = itertools.product(spans.keys() & written, spans)
    return any(a != b and spans[a].start < spans[b].stop and spans[b].start < spans[a].stop for a, b in pairs)


def _describe(step: Step) -> str:
    if isinstance(step, Launched):
        return f"kernel on {step.device}: {', '.join(step.names)}"
    return f"call on {step.device}: {step.op.name}" if isinstance(step, Called) else f"upload to {step.device}"


@overload
def jit(function: Callable[P, R], /, *, max_traces: int = 32) -> Jitted[P, R]: ...
@overload
def jit(*, max_traces: int = 32) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(function: Any = None, /, *, max_traces: int = 32) -> Any:
    """A function that gives the same results, with fused kernels and little Python.

    The first call with some shapes and plain arguments runs it and records its work, and later ones replay that. So its
    Python does not run again, and it cannot read a tensor's values. The `max_traces` most recent traces are kept.
    """
    if type(max_traces) is not int or max_traces < 1:
        raise InvalidArgument(f"jit: max_traces={max_traces!r} must be a positive integer")
    if function is None:
        return functools.partial(jit, max_traces=max_traces)
    if not callable(function) or inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise KindMismatch(f"jit takes a function that is neither async nor a generator, got {function!r}")
    return Jitted(function, max_traces)
