"""`grad(jit(f))`: a trace whose result is tracked becomes a forward and a backward program, behind one node."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from ext.autodiff.calls import ResultNode
from ext.autodiff.graph import AutogradNode, Leaf, ancestry, attach, now
from ext.autodiff.saving import Saved
from ext.autodiff.totals import backpropagate
from ext.autodiff.views import node_of
from ext.backend.device import Device
from ext.backend.layout import Layout
from ext.dispatch import levels, memory, watching
from ext.dispatch.tensor import DispatchTensor, Storage
from ext.errors import Overwritten
from ext.graph import fusion, recomputation
from ext.graph.executable import Executable
from ext.graph.signatures import Signature, mapped, tensors_of
from ext.graph.steps import BackwardMarker, Slot, Step, UploadStep, dense_tensors, handle
from ext.graph.tracer import Tracer
from ext.lang.commands import Shifts
from ext.ops.conversion import copy
from ext.ops.primitives import assign


class Mark(AutogradNode):
    """Stands inside the function for an argument that has a history. It notes whether a gradient has gone through."""

    crossed = False

    def pull(self, gradient: Any, wanted: Sequence[bool], tracked: bool) -> Sequence[Any]:
        self.crossed = True
        return [gradient]


def marks_for(nodes: Collection[AutogradNode]) -> dict[AutogradNode, AutogradNode]:
    """What stands for each of the arguments' nodes inside the function, so that none lies behind another."""
    return {node: Mark((node,), node.layout, node.checkpointing) if node.parents else node for node in nodes}


class JointGraph(NamedTuple):
    """A backward pass that follows a function's steps. Its tensors are over slots."""

    #: Its first step.
    boundary: Step
    #: The positions of the results that are tracked, and the gradients of those that it starts from.
    tracked: list[int]
    seeds: dict[int, DispatchTensor]
    #: The leaves that the function captures.
    leaves: list[AutogradNode]
    #: The gradients of the arguments' nodes, and then of those leaves.
    shares: list[DispatchTensor | None]


def traced(
    tracer: Tracer, result: Any, marks: Sequence[AutogradNode], seeded: Collection[int] | None
) -> JointGraph | None:
    """Trace the backward pass from some tracked results, or all. None if one node cannot stand for the function."""
    outputs = tensors_of(result)
    nodes = {position: node_of(x) for position, x in enumerate(outputs) if x.tracked}
    slots = [x._storage for x in tracer.symbolic(outputs)]
    if any(slots[at].lasting or slots.count(slots[at]) > 1 for at in nodes):
        return None  # a write through a view must reach the gradient of its base
    order, own, since = ancestry(nodes.values(), tracer.started), set(marks), tracer.started
    leaves = [node for node in order if node not in own and (node.time < since or not node.parents)]
    if any(not isinstance(node, Leaf) or node.time >= since for node in leaves) or tracer.writes_outside():
        return None
    start = len(tracer.steps)
    seeds = {at: _zeros(outputs[at]) for at in sorted(seeded if seeded and nodes.keys() >= set(seeded) else nodes)}
    opening, targets = len(tracer.steps), [*marks, *leaves]
    try:
        reached = backpropagate([(nodes[at], seed) for at, seed in seeds.items()], order, {*targets}, False, since)
        shares = tracer.symbolic([reached.get(node) for node in targets])
    except Exception:  # it is raised again if the gradient is ever taken
        shares = None
    seeds, reached = tracer.symbolic(seeds), {}
    tracer.abandon(start)
    earlier = {slot for step in tracer.steps[:opening] for slot in step.writes if not slot.lasting}
    if shares is None or tracer.writes_outside() or any(step.writes & earlier for step in tracer.steps[opening:]):
        return None
    del tracer.steps[start:opening]
    return JointGraph(tracer.steps[start], list(nodes), seeds, leaves, shares)


def _zeros(like: DispatchTensor) -> DispatchTensor:
    """A seed has values, because some steps cannot wait."""
    assign(seed := memory.allocate(like.device, Layout.of(like.shape, like.dtype)), 0)
    return seed


def halves(steps: Sequence[Step], joint: JointGraph) -> tuple[list[Step], list[Step], list[Slot]]:
    """The forward steps, the backward steps, and the slots that those take from these."""
    returned = [x._storage for x in dense_tensors(joint.shares)]
    for slot in (*returned, *(x._storage for x in joint.seeds.values())):
        slot.lasting = True  # type: ignore[attr-defined]
    steps = recomputation.recomputed(fusion.without_dead_code(steps))
    cut = steps.index(joint.boundary)
    forward, backward = (
        list[Step](step for step in half if not isinstance(step, BackwardMarker)) for half in (steps[:cut], steps[cut:])
    )
    made = dict.fromkeys(slot for step in forward if not isinstance(step, UploadStep) for slot in step.writes)
    constants = [step for step in forward if isinstance(step, UploadStep) and step.slot not in made]
    used = {*returned, *(slot for step in backward for slot in step.reads)}
    return forward, [*constants, *backward], [slot for slot in made if slot in used and not slot.is_outside]


@attrs.define(eq=False)
class Backward:
    """Its program takes the call's arguments, what the forward program saved, and the seeds."""

    program: Executable
    callbacks: Sequence[Callable[[], None]]
    joint: JointGraph
    #: The tensors that the function captures.
    captured: Sequence[tuple[Device, weakref.ref[Storage]]]
    #: The positions of those that the program reads, among the call's arguments and then those.
    read: Collection[int]
    #: What has changed, such that the function would not do the same if it ran again.
    stale: Callable[[], str | None]
    #: The results that had gradients, if those have been others than it was traced for.
    seeded: frozenset[int] | None = None

    def attached(self, function: Any, call: Any, signature: Signature, shifts: Shifts, found: Any) -> Any:
        """A call's result behind a new node, given the (result, saved) of its forward program."""
        (result, saved), parents = found, [*signature.nodes, *self.joint.leaves]
        node = _CompiledNode(parents, parents[0].layout, parents[0].checkpointing)
        given, returned = tensors_of(call), {x._storage for x in tensors_of(result)}
        node.backward, node.function, node.shifts = self, function, shifts
        node.call, node.given = mapped(lambda x: x, call), [Saved(x) for x in given]
        node.storages = [*signature.cells, *(x._storage for x in saved)]
        devices = {x._storage: x.device for x in given}
        outside: list[Any] = [*((devices[each], each) for each in signature.cells)]
        outside += ((device, reference()) for device, reference in self.captured)
        node.captured = [_VersionCheck(*each) for each in outside[len(signature.cells) :]]
        node.needed = [_VersionCheck(*outside[position]) for position in self.read]
        node.needed += (_VersionCheck(x.device, x._storage) for x in saved if x._storage in returned)
        positions = itertools.count()

        def standing(x: DispatchTensor) -> DispatchTensor:
            return attach(x, ResultNode(node, x._layout, at)) if (at := next(positions)) in self.joint.tracked else x

        return mapped(standing, result)


class _VersionCheck:
    """Tells whether a storage is as it was. Whatever would give a rule a copy of its tensor gives this an empty one."""

    def __init__(self, device: Device, storage: Storage) -> None:
        self._storage, self._saved = storage, Saved(handle(device, storage))

    def holds(self) -> bool:
        return self._saved.source._storage is self._storage and self._saved.version == self._storage.version


class _CompiledNode(AutogradNode):
    __slots__ = ("backward", "function", "call", "given", "shifts", "storages", "captured", "needed")

    backward: Backward
    function: Callable[..., Any]
    call: Any
    given: list[Saved]
    shifts: Shifts
    storages: list[Storage]
    captured: list[_VersionCheck]
    needed: list[_VersionCheck]

    def pull(self, gradient: Mapping[int, DispatchTensor], wanted: Sequence[bool], tracked: bool) -> Sequence[Any]:
        backward, seeds = self.backward, self.backward.joint.seeds
        if gradient.keys() != seeds.keys():  # a zero in a seed's place would turn an infinity into NaN
            backward.seeded = frozenset(gradient)
            return self._pull_eagerly(gradient, tracked)
        watched = not all(each.allows_replays for each in watching.current())
        if tracked or watched or levels.current() or not all(each.holds() for each in self.needed):
            return self._pull_eagerly(gradient, tracked)
        storages = self.storages.copy()
        for x in map(gradient.__getitem__, seeds):
            fits = x._layout.contiguous and not x._layout.offset and x._storage not in storages
            storages.append((x if fits else copy(x))._storage)
        shares: Sequence[Any] = backward.program.run(storages, self.shifts)
        for action in backward.callbacks:
            action()
        return shares

    def _pull_eagerly(self, gradient: Mapping[int, DispatchTensor], tracked: bool) -> Sequence[Any]:
        """Run the function again: for a higher derivative, for another set of results, or after a write."""
        leaves, kept = self.backward.joint.leaves, iter(self.given)
        stale = self.backward.stale() if all(each.holds() for each in self.captured) else "a tensor that it captures"
        if stale:
            raise Overwritten(f"jit: this gradient must run the function again, and {stale} has changed since its call")
        marks = marks_for(self.parents[: len(self.parents) - len(leaves)])

        def restored(_: DispatchTensor) -> DispatchTensor:
            x = (saved := next(kept)).restore("jit: an argument", False)
            return x if saved.node is None else attach(x, marks[saved.node])

        (args, kwargs), since, targets = mapped(restored, self.call), now(), [*marks.values(), *leaves]
        outputs = tensors_of(self.function(*args, **kwargs))
        seeds = [(node_of(outputs[at]), x) for at, x in gradient.items()]
        reached = backpropagate(seeds, ancestry([node for node, _ in seeds], since), {*targets}, tracked, since)
        return [reached.get(target) for target in targets]
