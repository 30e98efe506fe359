"""Fuses reductions with each other, and with the elementwise work before and after them.

A group has one index space. A `Reduction` does not vary along its axes, so a later op broadcasts it for free. Such a
group keeps whole rows: each block takes some positions of the parallel axes, and the whole of the others. A group that
broadcasts no result is a stream, which needs each element only once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence, Set
from typing import NamedTuple, TypeAlias

import attrs

from ext.graph.expressions import Applied, Gather, Load, Reduction, Value, free_axes, functions, in_order, substituted
from ext.graph.schedule import StepSchedule
from ext.graph.steps import FusedGroup, GatherStep, Place, PointwiseStep, ReductionStep, Slot, Step
from ext.kernels import reducers

_MAX_FUNCTIONS, _MAX_TENSORS, _MAX_WHOLE_AXES = 96, 24, 3
_SMALL = 1 << 14  # elements, which one block handles in about the time of a launch
_LONGEST_ROW, _SHORT_ROW = 1 << 18, 64
_MAX_STEPS = 1024  # of one running sum, whose rounding error grows with them
_CHEAP = 8  # instructions, which are worth repeating in each block

_Reducing: TypeAlias = ReductionStep | GatherStep | FusedGroup


@attrs.define(eq=False)
class _Axis:
    """Part of a group's axis: `extent` steps of `scale` positions each."""

    old: int
    extent: int
    scale: int = 1

    def stride(self, place: Place) -> int:
        return place.strides[self.old] * self.scale


def _remapped(group: FusedGroup, shape: Sequence[int], axes: Sequence[_Axis | None]) -> FusedGroup:
    """The same work in another space. None marks an axis along which nothing varies."""

    def move(place: Place) -> Place:
        return place._replace(shape=tuple(shape), strides=tuple(axis.stride(place) if axis else 0 for axis in axes))

    def rebind(old: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(k for k, axis in enumerate(axes) if axis and axis.old in old)

    values = substituted(group.values, lambda load: load._replace(place=move(load.place)), rebind)
    return attrs.evolve(group, outputs=tuple(zip((move(place) for place, _ in group.outputs), values)))


def simplified(group: FusedGroup) -> FusedGroup:
    """With its axes in the order in which its largest tensor lies, and merged wherever everything allows it."""
    places = sorted(group.places, key=lambda place: -size_of(place))
    bound = [each.axes for each in group.reductions]
    order = sorted(range(len(group.shape)), key=lambda k: [-(abs(place.strides[k]) or math.inf) for place in places])
    axes: list[_Axis] = []
    for axis in (_Axis(k, group.shape[k]) for k in order if group.shape[k] > 1):
        for outer in axes:
            alike = all((outer.old in each) == (axis.old in each) for each in bound)
            if alike and all(outer.stride(place) == axis.stride(place) * axis.extent for place in places):
                axes.remove(outer)
                axis.extent *= outer.extent
                break
        axes.append(axis)
    return _remapped(group, [axis.extent for axis in axes], axes)


def size_of(place: Place) -> int:
    """The number of distinct elements."""
    return math.prod(n for n, stride in zip(place.shape, place.strides) if stride)


def suits_tiles(work: PointwiseStep) -> bool:
    """Whether a block kernel can do some elementwise work: it has no complex numbers and no loops."""
    real = not any(place.dtype.is_complex for place in (*work.loads, *(place for place, _ in work.outputs)))
    return real and all(each.suits_tiles for each in functions(work.values))


def as_group(step: Step | None) -> FusedGroup | None:
    """A step as a group of its own, if it can be in one."""
    if isinstance(step, FusedGroup):
        return step
    if isinstance(step, PointwiseStep) and suits_tiles(step):
        return FusedGroup(step.device, step.outputs, step.names, (step,))
    if isinstance(step, ReductionStep) and all(step.source.shape[k] == 1 or step.source.strides[k] for k in step.axes):
        kept = iter(step.target.strides)
        strides = tuple(0 if k in step.axes else next(kept) for k in range(len(step.source.shape)))
        target = step.target._replace(shape=step.source.shape, strides=strides)
        value = Reduction(step.fold, Load(step.source), step.axes, target.dtype, step.source.dtype, step.divisor)
        return simplified(FusedGroup(step.device, ((target, value),), step.names, (step,)))
    if isinstance(step, GatherStep) and not step.source.dtype.is_complex and step.source.shape[1] > 1:
        (_, extent, _), (outer, stride, inner) = step.source.shape, step.source.strides
        table = Load(step.source._replace(shape=step.target.shape, strides=(outer, 0, inner)), (extent, stride))
        taken = Gather(table, Load(step.index), step.report, step.subject, step.from_end)
        return simplified(FusedGroup(step.device, ((step.target, taken),), step.names, (step,)))
    return None


class _Union:
    """The space of two groups together. Any axes of equal extent may be identified; a good choice aligns accesses."""

    def __init__(self, first: FusedGroup, second: FusedGroup) -> None:
        self.sides = [[_Axis(k, n) for k, n in enumerate(group.shape) if n > 1] for group in (first, second)]
        self.pairs: list[tuple[_Axis, _Axis]] = []

    def align(self, left: Place, right: Place) -> None:
        """Identify the axes, split if need be, along which two places take the same steps."""
        while pair := next(
            (
                (a, b)
                for a in self.sides[0]
                for b in self.sides[1]
                if 0 != a.stride(left) == b.stride(right) and math.gcd(a.extent, b.extent) in (a.extent, b.extent)
            ),
            None,
        ):
            extent = min(axis.extent for axis in pair)
            for axis, side in zip(pair, self.sides):
                side.remove(axis)
                if axis.extent > extent:
                    side.append(_Axis(axis.old, axis.extent // extent, axis.scale * extent))
                    axis.extent = extent
            self.pairs.append(pair)

    def finished(self) -> tuple[list[int], list[_Axis | None], list[_Axis | None]]:
        """The shape, and each side's axes in it."""
        spare = list(self.sides[1])
        pairs: list[tuple[_Axis | None, _Axis | None]] = list(self.pairs)
        for axis in self.sides[0]:
            other = next((each for each in spare if each.extent == axis.extent), None)
            spare = [each for each in spare if each is not other]
            pairs.append((axis, other))
        pairs += ((None, axis) for axis in spare)
        shape = [next(filter(None, pair)).extent for pair in pairs]
        return shape, [a for a, _ in pairs], [b for _, b in pairs]


def _joined(producer: FusedGroup, consumer: FusedGroup, current: Set[Slot], private: Set[Slot]) -> FusedGroup | str:
    """One group for both, or the reason why there is none.

    Of the producer's slots, `current` still hold its values at the consumer, and `private` need not be stored.
    """
    if any(each.table.place.slot in producer.writes for each in consumer.gathers):
        return "a gather may read any of its rows"
    union = _Union(producer, consumer)
    for given in ([place for place, _ in producer.outputs], producer.loads):
        pairs = ((a, b) for a in given for b in consumer.loads if a.slot is b.slot and a.offset == b.offset)
        for pair in sorted(pairs, key=lambda each: -size_of(each[0])):
            union.align(*pair)
    shape, *axes = union.finished()
    source, target = (_remapped(group, shape, own) for group, own in zip((producer, consumer), axes))
    known = {place: value for place, value in source.outputs if place.slot in current}
    if any(place.slot in producer.writes and place not in known for place in target.loads):
        return "the next op reads it in another order, or in part"
    values = substituted(target.values, lambda load: known.get(load.place, load))
    kept = [each for each in source.outputs if each[0].slot not in private]
    outputs = (*kept, *zip((place for place, _ in target.outputs), values))
    names, members = (*producer.names, *consumer.names), (*producer.members, *consumer.members)
    both = FusedGroup(consumer.device, outputs, names, members)
    if any(len(each.axes) > 1 and each.fold in reducers.POSITIONS for each in both.reductions):
        return "the positions of an extreme would run over several axes"  # merging those could change their order
    if (
        both.reads & both.writes
        or len({place.slot for place, _ in outputs}) < len(outputs)
        or producer.reads & consumer.writes
    ):
        return "a reduction is not fused with a write in place"
    room = min(_MAX_TENSORS, both.device.properties.max_buffers)
    if len(both.places) + bool(both.gathers) > room or len(functions(both.values)) > _MAX_FUNCTIONS:
        return "the kernel would be too large"
    repeated = math.prod(shape) > max(math.prod(producer.shape), _SMALL) and not producer.reductions
    if repeated and sum(each.weight for each in functions(producer.values)) > _CHEAP:
        return "it would be computed again for each row"
    return simplified(both)


class GroupStructure(NamedTuple):
    """How a group's block kernel goes through its axes."""

    #: The axes along which each value varies.
    free: dict[Value | Applied, frozenset[int]]
    parallel: list[int]
    #: The reductions that loop over single positions, as a matmul does, and those that loop over tiles around them.
    sequential: set[Reduction]
    chunked: set[Reduction]

    @classmethod
    def of(cls, group: FusedGroup) -> GroupStructure:
        """A group's structure."""
        free = free_axes(group.values)
        spans = [*(free[each] for each in group.reductions), *(place.axes for place, _ in group.outputs)]
        sequential, chunked = set[Reduction](), set[Reduction]()
        for each in (each for each in group.reductions if len(each.axes) == 1 and each.fold not in reducers.MOMENTS):
            inside = in_order([each.value])
            if any(item in sequential | chunked and each.axes[0] in free[item] for item in inside):
                chunked.add(each)
            elif (
                len(free[each]) > 1 and each.fold not in reducers.POSITIONS and group.shape[each.axes[0]] <= _MAX_STEPS
            ):
                loads = (item for item in inside if isinstance(item, Load | Reduction | Gather))
                if all(isinstance(item, Load) and not free[item] >= free[each] for item in loads):
                    sequential.add(each)
        return cls(free, sorted(frozenset.intersection(*spans)), sequential, chunked)


def _row_obstacle(group: FusedGroup) -> str | None:
    """Why a group would be slower as one kernel that keeps whole rows, or cannot be one."""
    (free, parallel, sequential, chunked), shape, properties = (
        GroupStructure.of(group),
        group.shape,
        group.device.properties,
    )
    for each in group.reductions:
        if not each.axes or not free[each.value].issuperset(each.axes):
            return "it reduces a broadcast"
    rows, others = math.prod(shape[k] for k in parallel), [k for k in range(len(shape)) if k not in parallel]
    row = max(
        math.prod(shape[k] for k in axes if k in others) for axes in (*free.values(), *(p.axes for p in group.places))
    )
    if len(others) > _MAX_WHOLE_AXES:
        return "it reduces over too many different axes"
    if rows * row <= _SMALL or not (group.reductions or others):
        return None
    if rows < (properties.compute_units if properties.kind == "cpu" else properties.compute_units / 2):
        return "a kernel that keeps whole rows would leave the device idle"
    if any(shape[each.axes[0]] > _LONGEST_ROW and each.fold in ("add", "mean") for each in chunked):
        return "its sum is too long for one accumulator"
    if sequential:
        held = {k for each in group.reductions if each not in sequential | chunked for k in each.axes}
        held |= {k for place, _ in group.outputs for k in place.axes if k in others}
        return "its rows would not fit in a block" if math.prod(shape[k] for k in held) > 1024 else None
    largest = max(group.places, key=size_of)
    if row > _SHORT_ROW and min(largest.axes, key=lambda k: abs(largest.strides[k])) in parallel:
        return "its reduced axis is not contiguous"
    return "its rows are too long for one block" if row > _LONGEST_ROW else None


def stream_obstacle(group: FusedGroup) -> str | None:
    """Why a group cannot go through its reduced axes once, tile by tile, and split them across blocks."""
    if group.gathers or not group.reductions or len({each.axes for each in group.reductions}) > 1:
        return "it does not reduce along one set of axes"
    structure, reduced = GroupStructure.of(group), frozenset(group.reductions[0].axes)
    everything = frozenset(range(len(group.shape)))
    if structure.sequential or not reduced or any(structure.free[r.value] != everything for r in group.reductions):
        return "it reduces a broadcast"
    terms = [each.value for each in group.reductions]
    terms += (value for place, value in group.outputs if place.axes != everything - reduced)
    if any(isinstance(item, Reduction) for item in in_order(terms)):
        return "it needs a reduction's result at each element"
    if any(place.axes not in (everything, everything - reduced) for place, _ in group.outputs):
        return "it would be computed again for each row"
    states = sum(len(reducers.state_dtypes(each.fold, each.dtype, each.dtype)) for each in group.reductions)
    return "the kernel would be too large" if len(group.places) + states > group.device.properties.max_buffers else None


def _join(schedule: StepSchedule, first: int, last: int, obstacle: Callable[[FusedGroup], str | None]) -> int | str:
    """Put one group in place of two steps, and return its position, or the reason why there is none.

    The reason is empty if a step can never be in a group.
    """
    producer, consumer = as_group(schedule.steps[first]), as_group(schedule.steps[last])
    if not (producer and consumer):
        return ""
    if (position := schedule.common_position(first, last)) is None:
        return "another kernel needs it first"
    current = {slot for slot in producer.writes if schedule.writer(slot, last) == first}
    both = _joined(producer, consumer, current, {s for s in producer.writes if schedule.is_private(s, first, last)})
    return both if isinstance(both, str) else obstacle(both) or schedule.put(position, both, first, last)


def _producers(schedule: StepSchedule, last: int) -> Iterator[tuple[Slot, int]]:
    """A step's inputs and their writers' positions, where either of the two steps reduces or gathers."""
    step = schedule.steps[last]
    for place in step.loads if isinstance(step, _Reducing | PointwiseStep) else ():
        earlier = schedule.steps.get(first := schedule.writer(place.slot, last))
        if earlier and (isinstance(step, _Reducing) or isinstance(earlier, _Reducing)):
            yield place.slot, first


def fuse_rows(schedule: StepSchedule, last: int) -> int | None:
    """Take in a step that made one of this one's inputs, if one kernel can keep their rows whole."""
    for slot, first in _producers(schedule, last):
        if isinstance(found := _join(schedule, first, last, _row_obstacle), int):
            return found
        if found:
            schedule.reasons[slot] = found
    return None


def fuse_stream(schedule: StepSchedule, last: int) -> int | None:
    """Join a reduction with the work before it, with the work on its results, or with another of the same tensor."""
    step = schedule.steps[last]
    others: dict[int, Slot | None] = {first: slot for slot, first in _producers(schedule, last)}
    if isinstance(step, _Reducing) and step.loads:
        most = max(map(size_of, step.loads))
        for first in (schedule.user(place.slot, last) for place in step.loads if size_of(place) == most):
            if isinstance(schedule.steps.get(first), _Reducing):
                others.setdefault(first)
    for first, slot in others.items():
        if isinstance(found := _join(schedule, first, last, stream_obstacle), int):
            return found
        if found and slot:
            schedule.reasons.setdefault(slot, found)
    return None


def recomputing(work: PointwiseStep, step: Step) -> FusedGroup | None:
    """A reduction that computes some work's outputs itself instead of loading them, if it can."""
    producer, consumer = as_group(work), as_group(step)
    both = _joined(producer, consumer, work.writes, work.writes) if producer and consumer else ""
    return None if isinstance(both, str) or stream_obstacle(both) else both


def without_plain_groups(steps: Sequence[Step]) -> list[Step]:
    """Without the groups that need no whole rows: those with one plain reduction, and a CPU's plain gathers."""

    def is_plain(group: FusedGroup) -> bool:
        if group.gathers:
            on_cpu = group.device.properties.kind == "cpu"
            return on_cpu and len(group.gathers) == 1 and len(group.shape) <= 2 and not group.reductions
        structure, (only, *others) = GroupStructure.of(group), group.reductions
        return not (
            others or structure.sequential or any(place.axes - structure.free[only] for place, _ in group.outputs)
        )

    return [
        each for step in steps for each in (step.members if isinstance(step, FusedGroup) and is_plain(step) else [step])
    ]
