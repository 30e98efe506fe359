"""Runs a function once under a tracer, and makes of that what later calls replay."""

from __future__ import annotations

import gc
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ext.autodiff.graph import attach, track
from ext.dispatch import memory, watching
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.errors import ResourceLimit, TracingError
from ext.tracing import fusion, libraries
from ext.tracing.replay import Program
from ext.tracing.signatures import CONSTANTS, Signature, leaves, mapped
from ext.tracing.steps import Slot, Step, Uploaded, dense_tensors
from ext.tracing.surroundings import Surroundings
from ext.tracing.tracer import Tracer


class Trace(NamedTuple):
    """What one kind of call replays."""

    #: None if the result is tracked, so that the function must run to build its graph.
    program: Program | None
    starts: dict[int, int]
    #: Whether all that it took from outside is unchanged.
    checks: Sequence[Callable[[], bool]]
    epilogue: Sequence[Callable[[], None]]


class Outcome(NamedTuple):
    """The result of a traced call, and its trace or the reason why it cannot be replayed."""

    result: Any
    trace: Trace | str
    captured: Sequence[Storage] = ()


def run(function: Callable[..., Any], signature: Signature, args: Any, kwargs: Any, thorough: bool) -> Outcome:
    """Make a call. `thorough` allows a full garbage collection, before tensors are taken to have been kept."""
    tracer, call = Tracer(), (args, kwargs)
    devices = {x._storage: x.device for x in dense_tensors(leaves(call))}
    twins = {storage: memory.Twin(storage) for storage in signature.cells}
    arguments = [tracer.bind(twin, Slot(devices[storage], "argument")) for storage, twin in twins.items()]
    given = mapped(lambda x: _over(x, twins[x._storage]), call)
    before, surroundings = _contents(given), Surroundings(function, leaves(call))
    with watching.also(tracer):
        traced = function(*given[0], **given[1])
    if _contents(given) != before:
        raise TracingError("jit: the function changed a list, a dict or a record that it was given; return the new one")
    with watching.only():
        result = mapped(lambda x: _over(x, x._storage.original) if isinstance(x._storage, memory.Twin) else x, traced)
        checks, settled = [tracer.guards.hold, surroundings.hold], surroundings.settle()
        if others := [each for each in leaves(traced) if not isinstance(each, (DispatchTensor, *CONSTANTS))]:
            return Outcome(result, f"it returns a {type(others[0]).__name__}, which a replay cannot make again")
        if not settled:
            return Outcome(result, "it keeps a tensor in an attribute, a variable or a container")
        nodes = [x._node for x in dense_tensors(traced) if x._node]
        if len(set(nodes)) < len(nodes) or any(node.parents or node.time < tracer.started for node in nodes):
            return Outcome(result, Trace(None, {}, checks, ()))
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
        program = _compiled(steps, dict(zip(signature.cells, arguments)), captured, symbolic)
        return Outcome(result, Trace(program, signature.starts, checks, tracer.epilogue), list(captured.values()))


def _compiled(steps: list[Step], given: dict[Storage, Slot], captured: dict[Slot, Storage], result: Any) -> Program:
    aliases = {slot: given[storage] for slot, storage in captured.items() if storage in given}
    written = set(itertools.chain.from_iterable(step.writes for step in steps))
    steps, rest = fusion.without_dead_work(steps), (list(given.values()), captured, aliases, result)
    # Fusion would take an argument that is also captured for two tensors.
    if written.isdisjoint([*aliases, *aliases.values()]):
        steps = libraries.with_own_products(steps)
        try:
            return Program(fusion.fused(steps), *rest)
        except ResourceLimit:
            pass
    return Program(steps, *rest)


def _over(x: DispatchTensor, storage: Storage) -> DispatchTensor:
    plain = DispatchTensor(x.device, storage, x._layout)
    return plain if x._node is None else attach(plain, x._node)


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
