"""Removes dead code, and fuses elementwise work with its neighbours.

Fusion computes a value in two kernels only if both must give the same bits: within one op each compiler run may round
`a * b + c` in its own way, and then `x == max(x)` could hold nowhere.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import attrs

from ext.backend.layout import are_disjoint
from ext.graph import (
    block_source,
    composition,
    concatenation,
    groups,
    horizontal,
    in_place,
    kernel_selection,
    reindexing,
    streams,
)
from ext.graph.expressions import Load, Value, functions, leaves, substituted
from ext.graph.schedule import StepSchedule
from ext.graph.steps import (
    BackwardMarker,
    CheckStep,
    ExternCall,
    FusedGroup,
    Place,
    PointwiseStep,
    ReductionStep,
    Slot,
    Step,
    TileStep,
    renamed,
)

_MAX_FUNCTIONS = 64
_MAX_TENSORS = 16
_MAX_RECOMPUTATIONS = 8  # of one value
_NESTED_CONCATENATIONS = 3
_FEW_ELEMENTS = 1 << 12  # for which a launch costs more than any function does
_CHEAP = 8  # instructions, which are worth repeating for each element of a broadcast


def without_dead_code(steps: Sequence[Step]) -> list[Step]:
    """The steps whose writes can be seen afterwards, or are read by one that stays."""
    read: set[Slot] = set()
    kept = []
    for step in reversed(steps):
        needed = {slot for slot in step.writes if slot.lasting or slot in read}
        has_effects = isinstance(step, ExternCall | CheckStep | BackwardMarker) and not step.writes
        if not (needed or has_effects):
            continue
        if isinstance(step, PointwiseStep) and needed != step.writes:
            step = PointwiseStep(
                step.device, tuple(each for each in step.outputs if each[0].slot in needed), step.names
            )
        read |= step.reads
        kept.append(step)
    return kept[::-1]


def fused(steps: Sequence[Step], reasons: dict[Slot, str], blocks: bool = True) -> list[Step]:
    """The same results from fewer launches. Chains are joined first, so that a whole one moves into a kernel.

    `reasons` gets, for some slots, why their writer's kernel ends there. Without `blocks`, only chains are fused.
    """
    for keeps in (False, True):
        steps = StepSchedule(without_dead_code(steps), reasons).after(partial(fuse_chain, keeps=keeps))
    for _ in range(_NESTED_CONCATENATIONS):
        if (cut := concatenation.cut_at_parts(without_dead_code(steps))) is None:
            break
        steps = StepSchedule(cut, reasons).after(fuse_chain)
    if blocks:
        steps = groups.without_plain_groups(StepSchedule(without_dead_code(steps), reasons).after(groups.fuse_rows))
    rules = (fuse_epilogue, recompute_input, fuse_stream, fuse_prologue) if blocks else ()
    for rule in (*rules, fuse_siblings):
        steps = StepSchedule(without_dead_code(steps), reasons).after(rule)
    reused = in_place.reused_slots(steps := without_dead_code(steps))
    steps = [
        renamed(each, reused)
        for step in kernel_selection.with_kernels([*map(_grouped_if_window, steps)] if blocks else steps)
        for each in (_launches_of(step) if isinstance(step, FusedGroup) else [step])
    ]
    return list(horizontal.fused_horizontally(steps))


def _grouped_if_window(step: Step) -> Step:
    """The eager kernel would take a pass for each of a window's axes."""
    group = groups.as_group(step) if isinstance(step, ReductionStep) else None
    return group if group and not groups.stream_obstacle(group) and streams.is_window(group) else step


def _launches_of(group: FusedGroup) -> Sequence[Step]:
    return [block_source.Writer(group).launch()] if groups.stream_obstacle(group) else streams.launches_of(group)


def _is_repeatable(schedule: StepSchedule, work: PointwiseStep, first: int, last: int) -> bool:
    """Whether the step at `last` may compute the values of the one at `first` by itself."""
    copies = all(function.copies for function in functions(work.values))
    trivial = copies and (not work.loads or math.prod(work.loads[0].shape) <= _FEW_ELEMENTS)
    private = all(schedule.is_private(slot, first, last) for slot in work.writes)
    stable = not work.reads & work.writes and schedule.can_move(work.reads, frozenset(), first, last)
    return stable and (trivial or private)


def _is_cheaper_to_recompute(schedule: StepSchedule, first: int, slot: Slot) -> bool:
    """Whether less memory moves if each reader computes this output of an elementwise step, and nothing stores it."""
    if len(schedule.users(slot)) > 1 + _MAX_RECOMPUTATIONS:
        return False
    work, (writer, *readers) = schedule.steps[first], schedule.users(slot)
    assert isinstance(work, PointwiseStep)
    stored = [(place, value) for place, value in work.outputs if place.slot is slot]
    if slot.lasting or writer != first or len(stored) > 1 or work.reads & work.writes:
        return False
    ((place, value),) = stored
    used, loads = functions([value]), [leaf.place for leaf in leaves([value]) if isinstance(leaf, Load)]
    if not all(each.is_reproducible for each in used) or sum(each.weight for each in used) > _CHEAP:
        return False
    if len(readers) * sum(map(_bytes_of, loads)) >= (1 + len(readers)) * _bytes_of(place):
        return False

    def can_compute(step: Step) -> bool:
        if isinstance(step, TileStep):
            return any(each.slot is slot for each in composition.fusible_inputs(step).values())
        return isinstance(step, PointwiseStep | ReductionStep) or (
            isinstance(step, FusedGroup) and not groups.stream_obstacle(step)
        )

    steps = [schedule.steps[position] for position in readers]
    stable = schedule.can_move(work.reads, frozenset(), first, readers[-1] + 1)
    return stable and all(can_compute(step) and slot not in step.writes for step in steps)


def _bytes_of(place: Place) -> int:
    return int(groups.size_of(place) * place.dtype.itemsize)


def recompute_input(schedule: StepSchedule, last: int) -> int | None:
    """Have an elementwise step compute an input that others need too, such as the centred tensor of a batch norm."""
    consumer = schedule.steps[last]
    for view in consumer.loads if isinstance(consumer, PointwiseStep) else ():
        producer = schedule.steps.get(first := schedule.writer(view.slot, last))
        if not isinstance(producer, PointwiseStep) or not _is_cheaper_to_recompute(schedule, first, view.slot):
            continue
        inlined = _Inlined.of(producer, consumer, view, {view.slot})
        if inlined and _is_worth_repeating(producer, view) and _is_sound(inlined.consumer):
            return schedule.put(last, inlined.consumer, last)
    return None


class _Inlined(NamedTuple):
    """Two elementwise steps in the same coordinates, with the producer's values in place of the consumer's loads."""

    producer: PointwiseStep
    consumer: PointwiseStep
    #: The slots that the consumer still loads by itself.
    loaded: set[Slot]

    @classmethod
    def of(cls, producer: PointwiseStep, consumer: Any, view: Place, slots: Collection[Slot]) -> _Inlined | None:
        """`view` is one of the consumer's loads. Only the outputs in `slots` are inlined."""
        anchor = next(place for place, _ in producer.outputs if place.slot is view.slot)
        split = reindexing.splitting(anchor, view)
        if not (move := reindexing.onto(anchor, split(view))):
            return None
        source, target = reindexing.moved(producer, move), reindexing.moved(consumer, split)
        current = {place: value for place, value in source.outputs if place.slot in slots}
        values = substituted(target.values, lambda load: current.get(load.place, load))
        outputs = tuple(dict(zip((place for place, _ in target.outputs), values)).items())
        both = PointwiseStep(target.device, outputs, (*producer.names, *consumer.names))
        return cls(source, both, {place.slot for place in target.loads if place not in current})

    def storing(self, kept: dict[Place, Value]) -> PointwiseStep:
        """One step for both, which also stores these outputs of the producer."""
        both = self.consumer
        return PointwiseStep(both.device, tuple((kept | dict(both.outputs)).items()), both.names)


def fuse_chain(schedule: StepSchedule, last: int, keeps: bool = True) -> int | None:
    """Take in the elementwise step that made one of this one's inputs, and if it `keeps`, one that others need too.

    Such a join comes second, since it moves a step away from its own readers.
    """
    consumer = schedule.steps[last]
    if not isinstance(consumer, PointwiseStep):
        return None
    for view in consumer.loads:
        producer = schedule.steps.get(first := schedule.writer(view.slot, last))
        if not isinstance(producer, PointwiseStep) or not (keeps or schedule.is_private(view.slot, first, last)):
            continue
        current = {slot for slot in producer.writes if schedule.writer(slot, last) == first}
        if not (inlined := _Inlined.of(producer, consumer, view, current)):
            continue
        anchor = next(place for place, _ in producer.outputs if place.slot is view.slot)
        position = schedule.common_position(first, last)
        if reindexing.covers(view, anchor) and not inlined.loaded & producer.writes and position is not None:
            kept = {p: value for p, value in inlined.producer.outputs if not schedule.is_private(p.slot, first, last)}
            if _is_sound(both := inlined.storing(kept)):
                return schedule.put(position, both, first, last)
        repeatable = _is_repeatable(schedule, producer, first, last) and _is_worth_repeating(producer, view)
        if repeatable and _is_sound(inlined.consumer):
            return schedule.put(last, inlined.consumer, last)
    return None


def fuse_epilogue(schedule: StepSchedule, last: int) -> int | None:
    """Move an elementwise step into the tile source that made one of its inputs."""
    work = schedule.steps[last]
    if not isinstance(work, PointwiseStep) or not (_is_sound(work) and groups.suits_tiles(work)):
        return None
    for view in work.loads:
        step = schedule.steps.get(first := schedule.writer(view.slot, last))
        if not isinstance(step, TileStep) or step.epilogue or [p.slot for p in work.loads].count(view.slot) > 1:
            continue
        position, merge = schedule.common_position(first, last), reindexing.merging(work, view)
        move = reindexing.onto(merge(view), step.target)
        if position is None or work.writes & step.reads or not (move and reindexing.covers(step.target, view)):
            continue
        inner = reindexing.moved(reindexing.moved(work, merge), move)
        if not (schedule.is_private(view.slot, first, last) or view.slot in work.writes):
            inner = PointwiseStep(work.device, (*inner.outputs, (step.target, Load(step.target))), work.names)
        if _has_room(both := attrs.evolve(step, epilogue=inner, names=(*step.names, *work.names))):
            schedule.put(position, both, first, last)
            break
    return None


def fuse_prologue(schedule: StepSchedule, last: int) -> int | None:
    """Have a tile source compute an input that nothing else needs."""
    step = schedule.steps[last]
    if not isinstance(step, TileStep):
        return None
    for field, view in composition.fusible_inputs(step).items():
        work = schedule.steps.get(first := schedule.writer(view.slot, last))
        if not isinstance(work, PointwiseStep) or not (_is_sound(work) and groups.suits_tiles(work)):
            continue
        position, anchor = next((n, p) for n, (p, _) in enumerate(work.outputs) if p.slot is view.slot)
        move = reindexing.onto(anchor, view)
        repeatable = _is_repeatable(schedule, work, first, last) or _is_cheaper_to_recompute(schedule, first, view.slot)
        if move and work.loads and not work.reads & step.writes and repeatable:
            value = reindexing.moved(work, move).outputs[position][1]
            both = composition.with_prologue(step, field, value, work.names)
            if view.slot not in both.reads and _has_room(both):
                return schedule.put(last, both, last)
    return None


def fuse_stream(schedule: StepSchedule, last: int) -> int | None:
    """`groups.fuse_stream`, after a reduction has taken in the inputs that are cheaper to recompute than to store."""
    step = schedule.steps[last]
    for view in step.loads if isinstance(step, ReductionStep | FusedGroup) else ():
        work = schedule.steps.get(first := schedule.writer(view.slot, last))
        if isinstance(work, PointwiseStep) and _is_cheaper_to_recompute(schedule, first, view.slot):
            own = PointwiseStep(
                work.device, tuple(each for each in work.outputs if each[0].slot is view.slot), work.names
            )
            if both := groups.recomputing(own, step):
                return schedule.put(last, both, last)
    return groups.fuse_stream(schedule, last)


def fuse_siblings(schedule: StepSchedule, last: int) -> int | None:
    """Join an elementwise step with the one before that reads the same tensor, or writes another part of one."""
    later = schedule.steps[last]
    if not isinstance(later, PointwiseStep):
        return None
    for own in (*later.loads, *(place for place, _ in later.outputs)):
        earlier = schedule.steps.get(first := schedule.user(own.slot, last))
        if not isinstance(earlier, PointwiseStep) or earlier.writes & later.reads or earlier.reads & later.writes:
            continue
        if len(earlier.outputs) + len(later.outputs) + max(len(earlier.loads), len(later.loads)) > _MAX_TENSORS:
            continue  # before the costly reindexing, which a loop of writes would repeat for every step
        other = next(p for p in (*earlier.loads, *(place for place, _ in earlier.outputs)) if p.slot is own.slot)
        splits = reindexing.splitting(own, other), reindexing.splitting(other, own)
        if splits[0](other)[1:4] != splits[1](own)[1:4] or 0 in splits[1](own).strides:
            continue
        outputs = (*reindexing.moved(earlier, splits[0]).outputs, *reindexing.moved(later, splits[1]).outputs)
        both, position = (
            PointwiseStep(later.device, outputs, (*earlier.names, *later.names)),
            schedule.common_position(first, last),
        )
        pairs = ((a.layout, b.layout) for (a, _), (b, _) in itertools.combinations(outputs, 2) if a.slot is b.slot)
        if position is not None and _is_small(both) and all(itertools.starmap(are_disjoint, pairs)):
            return schedule.put(position, both, first, last)
    return None


def _is_sound(work: PointwiseStep) -> bool:
    """Whether it is small enough, and no thread can read or write what another writes."""
    targets = {place.slot: place for place, _ in work.outputs}
    apart = len(targets) == len(work.outputs) and all(targets.get(p.slot, p) == p for p in work.loads)
    return apart and _is_small(work)


def _is_small(work: PointwiseStep) -> bool:
    room = min(_MAX_TENSORS, work.device.properties.max_buffers)
    return len(work.loads) + len(work.outputs) <= room and len(functions(work.values)) <= _MAX_FUNCTIONS


def _has_room(step: TileStep) -> bool:
    return len(step.reads) + len(step.writes) <= min(_MAX_TENSORS, step.device.properties.max_buffers)


def _is_worth_repeating(work: PointwiseStep, view: Place) -> bool:
    """Whether to compute a value for each element of a broadcast. On a CPU, one more launch costs less."""
    used = functions(work.values)
    if math.prod(view.shape) <= max(math.prod(work.outputs[0][0].shape), _FEW_ELEMENTS):
        return True
    if work.device.properties.kind == "cpu" and not all(function.copies for function in used):
        return False
    return sum(function.weight for function in used) <= _CHEAP
