"""Runs a function once under a tracer, and makes of that what later calls replay."""

from __future__ import annotations

import contextlib
import gc
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ext.autodiff.graph import attach, track
from ext.dispatch import memory, watching
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.errors import CompileError, ResourceLimit, TracingError
from ext.lang.frontend.guards import Guards
from ext.tracing import fusion, recomputation, rehearsal
from ext.tracing.copies import Copies
from ext.tracing.guards import StateGuards
from ext.tracing.observer import Observer
from ext.tracing.reach import Reach
from ext.tracing.replay import Program
from ext.tracing.runs import Shifts
from ext.tracing.signatures import CONSTANTS, Signature, leaves, mapped, named
from ext.tracing.steps import Boundary, Slot, Step, Uploaded, Verified, dense_tensors
from ext.tracing.tracer import Tracer

_OUTSIDE = ("argument", "captured")


class Trace(NamedTuple):
    """What one kind of call replays."""

    #: None if the result is tracked, so that the function must run to build its graph.
    program: Program | None
    starts: dict[int, int]
    #: What its kernels captured.
    kernels: Guards
    #: What its Python could read.
    state: StateGuards
    epilogue: Sequence[Callable[[], None]]

    def replay(self, storages: Sequence[Storage], shifts: Shifts) -> Any:
        """Run the program on a call's storages."""
        result = self.program.run(storages, shifts)  # type: ignore[union-attr]
        for action in self.epilogue:
            action()
        return result


class Outcome(NamedTuple):
    """The result of a traced call, and its trace or the reason why it cannot be replayed."""

    result: Any
    trace: Trace | str
    captured: Sequence[Storage] = ()
    #: Whether that reason is something that no guard can watch.
    unwatchable: bool = False


def run(function: Callable[..., Any], signature: Signature, args: Any, kwargs: Any, thorough: bool) -> Outcome:
    """Make a call. `thorough` allows a full garbage collection, before tensors are taken to have been kept."""
    tracer = Tracer()
    try:
        return _run(tracer, function, signature, args, kwargs, thorough)
    finally:
        tracer.unobserved = operator.call  # the observer holds the function's objects, and refers to the tracer
        tracer.settle()


def _run(
    tracer: Tracer, function: Callable[..., Any], signature: Signature, args: Any, kwargs: Any, thorough: bool
) -> Outcome:
    call = (args, kwargs)
    devices = {x._storage: x.device for x in dense_tensors(leaves(call))}
    twins = {storage: memory.Twin(storage) for storage in signature.cells}
    arguments = [tracer.bind(twin, Slot(devices[storage], "argument")) for storage, twin in twins.items()]
    given = mapped(lambda x: _over(x, twins[x._storage]), call)
    before, reach = _contents(given), Reach(tracer.exposed)
    reach.add(function, getattr(function, "__name__", type(function).__name__))
    for label, value in named(function, args, kwargs):
        reach.add_argument(value, label)
    observer, copies = Observer(reach, tracer), Copies(call, given)
    tracer.unobserved = observer.compiling
    try:
        with watching.only(*watching.current(), tracer, observer), memory.lending(tracer.lend), observer.observing():
            traced = function(*given[0], **given[1])
    finally:
        edited = copies.write_back(_untwinned)
    if not edited and _contents(given) != before:
        raise TracingError("jit: the function changed a list, a dict or a record that it was given; return the new one")
    with watching.only():
        result, state = mapped(_untwinned, traced), reach.guards()
        if reach.unwatchable:
            return Outcome(result, f"it cannot watch {reach.unwatchable}", unwatchable=True)
        if others := [each for each in leaves(traced) if not isinstance(each, (DispatchTensor, *CONSTANTS))]:
            return Outcome(result, f"it returns a {type(others[0]).__name__}, which a replay cannot make again")
        if edited:
            return Outcome(result, f"it changes the {edited} that it is given")
        if change := state.change:
            return Outcome(result, f"it {'keeps a tensor in' if change.holds_tensor else 'changes'} {change.label}")
        nodes = [x._node for x in dense_tensors(traced) if x._node]
        if len(set(nodes)) < len(nodes) or any(node.parents or node.time < tracer.started for node in nodes):
            return Outcome(result, Trace(None, {}, tracer.guards, state, ()))
        if tracer.blind:
            return Outcome(result, "it gives a tensor to a library outside any op")
        symbolic = mapped(lambda x: _as_result(tracer, x), traced)
        steps = _without_cached_uploads(tracer, thorough)
        if steps is None:
            return Outcome(result, "it keeps a tensor that it makes")
        used = {
            *(slot for step in steps for slot in step.reads | step.writes),
            *(x._storage for x in dense_tensors(symbolic)),
        }
        captured: Any = {
            slot: each() for slot, each in tracer.storages.items() if slot.source == "captured" and slot in used
        }
        if any(storage is None for storage in captured.values()):
            return Outcome(result, "it uses another library's memory, or a tensor that it then drops")
        # Only steps that run one by one are safe if another library has lent one piece of memory twice.
        lent = any(isinstance(each, memory.Borrowed) for each in (*signature.cells, *captured.values()))
        if tracer.has_run or (lent and any(slot.source in _OUTSIDE for step in steps for slot in step.writes)):
            tracer.settle()
        tracer.take_results(())  # the program takes the place of the steps that still wait
        steps, epilogue = _with_late_checks(steps)
        program = _compiled(steps, dict(zip(signature.cells, arguments)), captured, symbolic)
        trace = Trace(program, signature.starts, tracer.guards, state, [*tracer.epilogue, *epilogue])
        if not tracer.has_run:
            made: Any = zip(dense_tensors(symbolic), dense_tensors(trace.replay(list(signature.cells), {})))
            tracer.take_results([(x._storage, y._storage) for x, y in made if x._storage.source not in _OUTSIDE])
        return Outcome(result, trace, list(captured.values()))


def _with_late_checks(steps: Sequence[Step]) -> tuple[list[Step], list[Callable[[], None]]]:
    """Put off each check until the next write that the caller could see, and return those that none follows.

    The check then counts as reading all such tensors, so fusion moves no write across it.
    """
    seen = frozenset(slot for step in steps for slot in step.writes if slot.source in _OUTSIDE)
    reports = {slot for step in steps if isinstance(step, Verified) for slot in step.reads}
    placed: list[Step] = []
    waiting: dict[Any, Verified] = {}
    for step in steps:
        if isinstance(step, Verified):
            waiting[step.reads] = step
            continue
        if waiting and step.writes & seen - reports:
            placed += [Verified(check.device, check.action, seen) for check in waiting.values()]
            waiting.clear()
        placed.append(step)
    return placed, [check.action for check in waiting.values()]


def _compiled(steps: list[Step], given: dict[Storage, Slot], captured: dict[Slot, Storage], result: Any) -> Program:
    aliases = {slot: given[storage] for slot, storage in captured.items() if storage in given}
    written = set(itertools.chain.from_iterable(step.writes for step in steps))
    steps, rest = fusion.without_dead_work(steps), (list(given.values()), captured, aliases, result)
    steps = recomputation.recomputed(steps) if written.isdisjoint([*aliases, *aliases.values()]) else steps
    steps = [step for step in steps if not isinstance(step, Boundary)]
    # Fusion would take an argument that is also captured for two tensors.
    if written.isdisjoint([*aliases, *aliases.values()]):
        own = rehearsal.with_own_products(steps)
        for grouping in (True, False):
            with contextlib.suppress(ResourceLimit, CompileError):
                reasons: dict[Slot, str] = {}
                return Program(fusion.fused(own, reasons, grouping), *rest, reasons=reasons)
        steps = own
    return Program(rehearsal.with_kernels(steps), *rest)


def _over(x: DispatchTensor, storage: Storage) -> DispatchTensor:
    plain = DispatchTensor(x.device, storage, x._layout)
    return plain if x._node is None else attach(plain, x._node)


def _untwinned(x: DispatchTensor) -> DispatchTensor:
    return _over(x, x._storage.original) if isinstance(x._storage, memory.Twin) else x


def _contents(given: Any) -> list[Any]:
    signature = Signature(given)
    return [*signature.key, *map(id, signature.cells)]


def _as_result(tracer: Tracer, x: DispatchTensor) -> DispatchTensor:
    made: Any = tracer.symbolic(x)
    made._storage.lasting = True
    return track(made, x._node.checkpointing) if x._node else made


def _without_cached_uploads(tracer: Tracer, thorough: bool) -> list[Step] | None:
    """Constants that the function left in some cache become captured. None if it kept any other tensor of its own."""

    def kept() -> set[Slot]:
        return {slot for slot, storage in tracer.storages.items() if not slot.lasting and storage()}

    for generation in (1, 2)[: 1 + thorough]:
        if kept():
            gc.collect(generation)
    leaked = kept()
    if any(step.writes & leaked for step in tracer.steps if not isinstance(step, Uploaded)):
        return None
    for slot in leaked:
        slot.source, slot.lasting = "captured", True
    return [step for step in tracer.steps if not step.writes & leaked]
