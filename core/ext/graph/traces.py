"""Runs a function once under a tracer, and compiles the trace that later calls replay."""

from __future__ import annotations

import gc
import operator
import warnings
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from ext.autodiff.graph import AutogradNode, attach, track
from ext.backend.device import Device
from ext.dispatch import memory, watching
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.errors import CompileError, ResourceLimit, TracingError
from ext.graph import backward, fusion, kernel_selection, padding, recomputation
from ext.graph.backward import Backward, JointGraph
from ext.graph.executable import Executable
from ext.graph.guards import StateGuards
from ext.graph.observer import Observer
from ext.graph.record_arguments import RecordArguments
from ext.graph.script_recorder import ScriptRecorder
from ext.graph.scripts import Script, ScriptMismatch
from ext.graph.signatures import CONSTANTS, Signature, leaves, mapped, named, tensors_of
from ext.graph.state_walker import StateWalker
from ext.graph.steps import BackwardMarker, CheckStep, Slot, Step, UploadStep, dense_tensors, handle
from ext.graph.tracer import Tracer
from ext.lang.commands import Shifts
from ext.lang.frontend.guards import Guards

_KEEPS_A_TENSOR = "it keeps a tensor that it makes"
_NEVER = 1 << 30  # as the garbage collector's threshold


class Trace(NamedTuple):
    """What one kind of call replays."""

    #: None if the function must run to build its result's graph.
    program: Executable | None
    starts: dict[int, int]
    #: What its kernels captured.
    kernels: Guards
    #: What its Python could read.
    state: StateGuards
    callbacks: Sequence[Callable[[], None]]
    #: If the result is tracked. The program then gives the result, and what this needs.
    backward: Backward | None = None

    def replay(self, storages: Sequence[Storage], shifts: Shifts) -> Any:
        """Run the program on a call's storages."""
        result = self.program.run(storages, shifts)  # type: ignore[union-attr]
        for action in self.callbacks:
            action()
        return result


class TraceOutcome(NamedTuple):
    """The result of a traced call, and its trace or the reason why it cannot be replayed."""

    result: Any
    trace: Trace | str
    captured: Sequence[Storage] = ()
    #: Whether that reason is something that no guard can watch.
    unwatchable: bool = False
    script: Script | None = None


class TraceOptions(NamedTuple):
    """How to trace a call."""

    #: Whether there may be a full garbage collection, before tensors are taken to have been kept.
    thorough: bool = True
    #: The positions of the results whose gradients a backward pass starts from; None for all.
    seeded: Collection[int] | None = None
    #: To record a script, the extents that do not vary.
    static: Collection[int] | None = None
    #: What runs in the function's place.
    script: Script | None = None


class _Retry(Exception):
    """The function raised what an ordinary call might not, and has changed nothing."""


def run(
    function: Callable[..., Any], signature: Signature, args: Any, kwargs: Any, options: TraceOptions
) -> TraceOutcome:
    """Make a call."""
    call = _TracedCall(function, signature, (args, kwargs), options)
    try:
        return _without_full_collections(call.outcome)
    except _Retry:
        pass
    finally:
        call.tracer.unobserved = operator.call  # the observer holds the function's objects, and refers to the tracer
        call.tracer.flush()
    if options.static is not None:
        return run(function, signature, args, kwargs, options._replace(static=None))
    return TraceOutcome(function(*args, **kwargs), Trace(None, {}, Guards(), StateGuards((), ()), ()))


def _without_full_collections(work: Callable[[], TraceOutcome]) -> TraceOutcome:
    """A trace makes enough lasting objects to start several, and each takes 0.3 s once PyTorch is imported."""
    usual = gc.get_threshold()
    if usual[2] == _NEVER:  # another trace is running
        return work()
    try:
        gc.set_threshold(usual[0], usual[1], _NEVER)
        return work()
    finally:
        if gc.get_threshold()[2] == _NEVER:  # else the program has chosen its own
            gc.set_threshold(*usual)


def of_storages(
    function: Callable[[Sequence[Storage]], Any], device: Device, storages: Sequence[Storage]
) -> Executable:
    """The program of a function that needs no guards and writes to no argument. It holds no memory between calls."""
    tracer, twins = Tracer(), {storage: memory.Twin(storage) for storage in storages}
    arguments = [tracer.bind(twin, Slot(device, "argument")) for twin in twins.values()]
    with watching.only(tracer), memory.allocating_with(tracer.new_storage):
        traced = function([twins[storage] for storage in storages])
    symbolic = mapped(lambda x: _as_result(tracer, x, False), traced)
    tracer.take_results(())
    return _program(tracer.steps, {}, (arguments, _captured(tracer, tracer.steps, symbolic), {}, symbolic), False)


class _TracedCall:
    def __init__(self, function: Callable[..., Any], signature: Signature, call: Any, options: TraceOptions) -> None:
        self._function, self._signature, self._call, self._options = function, signature, call, options
        self._marks = backward.marks_for(signature.nodes)
        self.tracer = tracer = Tracer()
        devices = {x._storage: x.device for x in tensors_of(call)}
        twins = {storage: memory.Twin(storage) for storage in signature.cells}
        self._arguments = {each: tracer.bind(twin, Slot(devices[each], "argument")) for each, twin in twins.items()}
        self._given = mapped(lambda x: _over(x, twins[x._storage], self._marks.get(x._node)), call)
        self._walker = StateWalker(tracer.exposed)
        self._script_recorder = None if options.static is None else ScriptRecorder(tracer, options.static, self._given)
        #: What the function returned, the record that it changed, and its backward pass.
        self._traced: Any = None
        self._edited: str | None = None
        self._joint: JointGraph | None = None

    def _record(self) -> None:
        function, tracer, walker, recorder, given = (
            self._function,
            self.tracer,
            self._walker,
            self._script_recorder,
            self._given,
        )
        before, copies = _contents(given), RecordArguments(self._call, given)
        if not self._options.script:
            walker.add(function, getattr(function, "__name__", type(function).__name__))
            for label, value in named(function, *self._call):
                walker.add_argument(value, label)
        observer = Observer(walker, tracer, recorder)
        tracer.unobserved = observer.compiling
        watchers = (*watching.current(), tracer, observer, *filter(None, [recorder]))
        try:
            with watching.only(*watchers), memory.allocating_with(tracer.new_storage), observer.observing():
                traced = (self._options.script or function)(*given[0], **given[1])
                self._traced = recorder.finish(traced) if recorder else traced
                if self._has_history() and not self._has_crossed() and not walker.unwatchable:
                    self._joint = backward.traced(tracer, self._traced, [*self._marks.values()], self._options.seeded)
        except Exception as error:
            unusual = (recorder and recorder.has_symbols) or any(node.parents for node in self._marks)
            if isinstance(error, ScriptMismatch):
                tracer.take_results(())
            elif unusual and self._can_undo(copies):
                tracer.take_results(())
                raise _Retry from None
            raise
        finally:
            self._edited = copies.write_back(_untwinned)
        if not self._edited and _contents(given) != before:
            raise TracingError(
                "jit: the function changed a list, a dict or a record that it was given; return the new one"
            )

    def _can_undo(self, copies: RecordArguments) -> bool:
        wrote = self.tracer.has_run and self.tracer.writes_outside()
        return not (wrote or copies.write_back(_untwinned) or self._walker.guards().change)

    def _has_history(self) -> bool:
        """Whether a result is tracked, other than as a new leaf."""
        nodes = [x._node for x in tensors_of(self._traced) if x._node]
        return len(set(nodes)) < len(nodes) or any(node.parents or node.time < self.tracer.started for node in nodes)

    def _has_crossed(self) -> bool:
        """Whether the function has taken a gradient through the history of an argument."""
        return any(isinstance(mark, backward.Mark) and mark.crossed for mark in self._marks.values())

    def outcome(self) -> TraceOutcome:
        self._record()
        tracer, walker = self.tracer, self._walker
        with watching.only():
            state = walker.guards()
            state.base = self._options.script and self._options.script.state
            if walker.unwatchable:
                return TraceOutcome(self._result(), f"it cannot watch {walker.unwatchable}", unwatchable=True)
            if reason := self._obstacle(state):
                return TraceOutcome(self._result(), reason)
            if self._has_crossed() or (self._has_history() and not self._joint):
                return TraceOutcome(self._result(), Trace(None, {}, tracer.guards, state, ()))
            if tracer.saw_extern_work:
                return TraceOutcome(self._result(), "it gives a tensor to a library outside any op")
            symbolic = mapped(lambda x: _as_result(tracer, x, not self._joint), self._traced)
            if None in (captured := _captured(tracer, tracer.steps, symbolic)).values():
                return TraceOutcome(self._result(), "it uses another library's memory, or a tensor that it then drops")
            found = self._differentiated(symbolic, state, self._joint) if self._joint else self._plain(symbolic, state)
            del captured
            kept = self._script_recorder and not isinstance(found.trace, str)
            return (
                found._replace(script=self._script_recorder.script(state)) if kept and self._script_recorder else found
            )

    def _result(self) -> Any:
        return mapped(_untwinned, self._traced)

    def _obstacle(self, state: StateGuards) -> str | None:
        if others := [each for each in leaves(self._traced) if not isinstance(each, (DispatchTensor, *CONSTANTS))]:
            return f"it returns a {type(others[0]).__name__}, which a replay cannot make again"
        if self._edited:
            return f"it changes the {self._edited} that it is given"
        if change := state.change:
            return f"it {'keeps a tensor in' if change.holds_tensor else 'changes'} {change.label}"
        return None

    def _plain(self, symbolic: Any, state: StateGuards) -> TraceOutcome:
        tracer, signature, result = self.tracer, self._signature, self._result()
        if (steps := _without_cached_uploads(tracer, self._options.thorough)) is None:
            return TraceOutcome(result, _KEEPS_A_TENSOR)
        captured = _captured(tracer, steps, symbolic)
        # Only steps that run one by one are safe if one piece of memory has been imported twice.
        lent = any(isinstance(each, memory.Borrowed) for each in (*signature.cells, *captured.values()))
        if tracer.has_run or (lent and any(slot.is_outside for step in steps for slot in step.writes)):
            tracer.flush()
        tracer.take_results(())  # the program takes the place of the steps that still wait
        program, callbacks = self._compiled(steps, captured, symbolic)
        trace = Trace(program, signature.starts, tracer.guards, state, callbacks)
        if not tracer.has_run:
            made: Any = zip(dense_tensors(symbolic), dense_tensors(trace.replay(list(signature.cells), {})))
            tracer.take_results([(x._storage, y._storage) for x, y in made if not x._storage.is_outside])
        return TraceOutcome(result, trace, list(captured.values()))

    def _differentiated(self, symbolic: Any, state: StateGuards, joint: JointGraph) -> TraceOutcome:
        """The function writes to nothing that was there before, so the programs give even this call's result."""
        tracer, signature, self._traced = self.tracer, self._signature, None  # its graph holds tensors
        steps = _without_cached_uploads(tracer, self._options.thorough)
        returned = any(tracer.storages[x._storage]() for x in dense_tensors(symbolic) if not x._storage.is_outside)  # type: ignore[attr-defined, index]
        tracer.flush() if steps is None or returned else tracer.take_results(())
        captured = _captured(tracer, steps or tracer.steps, symbolic)
        before, after, saved = backward.halves(steps or tracer.steps, joint)
        for slot in saved:
            slot.lasting = True
        program, callbacks = self._compiled(before, captured, (symbolic, [handle(slot.device, slot) for slot in saved]))
        more: list[Any] = [*saved, *(x._storage for x in joint.seeds.values())]
        for slot in more:
            slot.source = "argument"
        read = {*(slot for step in after for slot in step.reads), *(x._storage for x in dense_tensors(joint.shares))}
        watched = {slot: each for slot, each in captured.items() if not isinstance(each, memory.PerThread)}
        pullback = Backward(
            *self._compiled(after, captured, joint.shares, more),
            joint,
            [(slot.device, weakref.ref(storage)) for slot, storage in watched.items()],
            [position for position, slot in enumerate((*self._arguments.values(), *watched)) if slot in read],
            state.stale,
        )
        trace = Trace(program, signature.starts, tracer.guards, state, callbacks, pullback)
        found = trace.replay(list(signature.cells), {})
        result = pullback.attached(self._function, self._call, signature, {}, found)
        return (
            TraceOutcome(result, _KEEPS_A_TENSOR)
            if steps is None
            else TraceOutcome(result, trace, list(captured.values()))
        )

    def _compiled(
        self, steps: Sequence[Step], captured: dict[Slot, Storage], result: Any, more: Sequence[Slot] = ()
    ) -> tuple[Executable, list[Callable[[], None]]]:
        """A program, and what follows each of its runs. It takes the call's arguments and some `more`."""
        steps, checks = _with_late_checks(steps)
        aliases = {slot: self._arguments[storage] for slot, storage in captured.items() if storage in self._arguments}
        rest = ([*self._arguments.values(), *more], captured, aliases, result)
        return _program(steps, aliases, rest), [*self.tracer.callbacks, *checks]


def _captured(tracer: Tracer, steps: Sequence[Step], result: Any) -> dict[Slot, Any]:
    """The captured storages that are used; None for one that has been freed."""
    used = {
        *(slot for step in steps for slot in step.reads | step.writes),
        *(x._storage for x in dense_tensors(result)),
    }
    return {slot: each() for slot, each in tracer.storages.items() if slot.source == "captured" and slot in used}


def _with_late_checks(steps: Sequence[Step]) -> tuple[list[Step], list[Callable[[], None]]]:
    """Put off each check until the next write that the caller could see, and return those that none follows.

    The check then counts as reading all such tensors, so fusion moves no write across it.
    """
    seen = frozenset(slot for step in steps for slot in step.writes if slot.is_outside)
    reports = {slot for step in steps if isinstance(step, CheckStep) for slot in step.reads}
    placed: list[Step] = []
    waiting: dict[Any, CheckStep] = {}
    for step in steps:
        if isinstance(step, CheckStep):
            waiting[step.reads] = step
            continue
        if waiting and step.writes & seen - reports:
            placed += [CheckStep(check.device, check.action, seen) for check in waiting.values()]
            waiting.clear()
        placed.append(step)
    return placed, [check.action for check in waiting.values()]


def _program(
    steps: list[Step], aliases: dict[Slot, Slot], rest: tuple[Any, Any, Any, Any], keeps: bool = True
) -> Executable:
    # Fusion would take an argument that is also captured for two tensors.
    apart = all(step.writes.isdisjoint([*aliases, *aliases.values()]) for step in steps)
    steps = fusion.without_dead_code(steps)
    steps = [
        each for each in (recomputation.recomputed(steps) if apart else steps) if not isinstance(each, BackwardMarker)
    ]
    refusal = None
    if apart:
        steps = kernel_selection.with_own_matmuls(padding.with_aligned_rows(steps))
        for blocks in (True, False):
            try:
                reasons: dict[Slot, str] = {}
                fused = Executable(fusion.fused(steps, reasons, blocks), *rest, reasons=reasons, keeps=keeps)
            except (ResourceLimit, CompileError) as error:
                refusal = str(error)
            else:
                return _with_warning(fused, "only elementwise chains", refusal)
    program = Executable(kernel_selection.with_kernels(steps), *rest, keeps=keeps)
    return _with_warning(program, "nothing", refusal)


def _with_warning(program: Executable, fused: str, refusal: str | None) -> Executable:
    if refusal:
        message = f"jit fuses {fused} in this trace, because a fused kernel failed to compile: {refusal}"
        warnings.warn(message, stacklevel=2)
    return program


def _over(x: DispatchTensor, storage: Storage, node: AutogradNode | None) -> DispatchTensor:
    plain = DispatchTensor(x.device, storage, x._layout)
    return plain if node is None else attach(plain, node)


def _untwinned(x: DispatchTensor) -> DispatchTensor:
    return _over(x, x._storage.original, x._node) if isinstance(x._storage, memory.Twin) else x


def _contents(given: Any) -> list[Any]:
    signature = Signature(given)
    return [*signature.key, *map(id, signature.cells)]


def _as_result(tracer: Tracer, x: DispatchTensor, tracks: bool) -> DispatchTensor:
    made: Any = tracer.symbolic(x)
    made._storage.lasting = True
    return track(made, x._node.checkpointing) if x._node and tracks else made


def _without_cached_uploads(tracer: Tracer, thorough: bool) -> list[Step] | None:
    """Constants that the function left in some cache become captured. None if it kept any other tensor of its own."""

    def kept() -> set[Slot]:
        return {slot for slot, storage in tracer.storages.items() if not slot.lasting and storage()}

    for generation in (1, 2)[: 1 + thorough]:
        if kept():
            gc.collect(generation)
    leaked = kept()
    if any(step.writes & leaked for step in tracer.steps if not isinstance(step, UploadStep)):
        return None
    for slot in leaked:
        slot.source, slot.lasting = "captured", True
    return [step for step in tracer.steps if not step.writes & leaked]
