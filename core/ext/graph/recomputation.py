"""Rematerialisation: a backward pass recomputes cheap values, where that keeps less memory or saves a store."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ext.graph import reindexing
from ext.graph.expressions import functions
from ext.graph.steps import BackwardMarker, Place, PointwiseStep, ReductionStep, Slot, Step, renamed

_MIN_BYTES = 1 << 16
_MAX_STEPS = 12  # for one value
_SLACK = 9 / 8  # for the statistics and biases beside a tensor of the same size


class _Rematerialisation(NamedTuple):
    """The steps that make a value, and the tensors that must then be kept in addition."""

    steps: int
    kept: frozenset[Slot]

    @property
    def nbytes(self) -> int:
        return sum(slot.nbytes for slot in self.kept)


def recomputed(steps: Sequence[Step]) -> list[Step]:
    """The steps, with some forward steps copied into each backward pass. Only its first `BackwardMarker` stays."""
    if not any(isinstance(step, BackwardMarker) for step in steps):
        return list(steps)
    uses, found, start, depth = _Uses(steps), list[Step](), 0, 0
    for position, step in enumerate(steps):
        if not isinstance(step, BackwardMarker):
            found += [] if depth else [step]
        elif step.opens:
            start, depth = start if depth else position, depth + 1
        elif not (depth := depth - 1):
            found += (steps[start], *_Pass(uses, start, position).steps())
    return found


class _Uses:
    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = steps
        self.readers: dict[Slot, list[int]] = defaultdict(list)
        self.writers: dict[Slot, list[int]] = defaultdict(list)
        #: How many of the steps before each position need their tensors in memory.
        self.launches = [0]
        for position, step in enumerate(steps):
            for slot in step.reads:
                self.readers[slot].append(position)
            for slot in step.writes:
                self.writers[slot].append(position)
            self.launches.append(self.launches[-1] + (not isinstance(step, PointwiseStep | ReductionStep)))


def _between(positions: Sequence[int], start: int, stop: int) -> Sequence[int]:
    return positions[bisect.bisect_left(positions, start) : bisect.bisect_left(positions, stop)]


class _Pass:
    """One backward pass, between two positions. It decides on the values that it reads, oldest first."""

    def __init__(self, uses: _Uses, start: int, end: int) -> None:
        self._uses, self._start, self._end = uses, start, end
        self._own = [step for step in uses.steps[start:end] if not isinstance(step, BackwardMarker)]
        self._kept = {slot for step in self._own for slot in step.reads}
        #: Those that its elementwise steps read, beside which one more value costs only its store.
        self._streamed = {slot for step in self._own if isinstance(step, PointwiseStep) for slot in step.reads}
        #: The number of steps that make each value again.
        self._again: dict[Slot, int] = {}
        for slot in sorted(filter(self._producer, self._kept), key=uses.writers.__getitem__):
            plan = self._plan(slot, _MAX_STEPS)
            if slot.nbytes >= _MIN_BYTES and plan and self._is_worth(slot, plan):
                self._again[slot] = plan.steps
                self._kept.remove(slot)
                self._kept |= plan.kept
                self._streamed |= plan.kept

    def _producer(self, slot: Slot) -> PointwiseStep | None:
        """The elementwise step that fills a temporary before the pass, from tensors that then stay as they are."""
        writers = self._uses.writers[slot]
        if slot.lasting or not slot.whole or len(writers) != 1 or writers[0] > self._start:
            return None
        work = self._uses.steps[writers[0]]
        if (
            not isinstance(work, PointwiseStep)
            or len(work.outputs) > 1
            or any(each.loops for each in functions(work.values))
        ):
            return None
        if any(_between(self._uses.writers[each], writers[0], self._end) for each in work.reads):
            return None
        return work if reindexing.covers(work.outputs[0][0], Place.of(slot, slot.whole)) else None

    def _plan(self, slot: Slot, room: int) -> _Rematerialisation | None:
        work = self._producer(slot)
        if work is None or room <= 0:
            return None
        count, kept = 1, frozenset[Slot]()
        for source in dict.fromkeys(place.slot for place in work.loads):
            if source in self._again:
                count += self._again[source]
            elif not (source.lasting or source in self._kept):
                inner = self._plan(source, room - count)
                if inner is None or inner.nbytes > source.nbytes * _SLACK:
                    inner = _Rematerialisation(0, frozenset([source]))
                count, kept = count + inner.steps, kept | inner.kept
        return _Rematerialisation(count, kept) if count <= room else None

    def _is_worth(self, slot: Slot, plan: _Rematerialisation) -> bool:
        uses = self._uses
        late = [uses.steps[position] for position in _between(uses.readers[slot], self._start, self._end)]
        if uses.readers[slot][-1] > self._end or plan.nbytes > slot.nbytes * _SLACK:
            return False
        producers = self._producers(slot, plan.kept)
        # Two kernels may round one function differently, and the gradient of a maximum looks for equal values.
        compares = any(
            each.compares for step in late if isinstance(step, PointwiseStep) for each in functions(step.values)
        )
        if compares and any(each.multiplies for work in producers for each in functions(work.values)):
            return False
        if not all(isinstance(step, PointwiseStep | ReductionStep) for step in late):
            sources = {each for work in producers for each in work.reads if 2 * each.nbytes >= slot.nbytes}
            sources -= {each for work in producers for each in work.writes}
            return 2 * plan.nbytes <= slot.nbytes and sources <= self._streamed
        last = max(_between(uses.readers[slot], 0, self._start), default=uses.writers[slot][0])
        return 2 * plan.nbytes <= slot.nbytes or uses.launches[last + 1] == uses.launches[uses.writers[slot][0]]

    def _producers(self, slot: Slot, also: frozenset[Slot] = frozenset()) -> list[PointwiseStep]:
        """The steps that make a value from what is kept, in order."""
        work = self._producer(slot)
        assert work
        sources = (p.slot for p in work.loads if not (p.slot.lasting or p.slot in self._kept or p.slot in also))
        return list(dict.fromkeys([*(each for source in sources for each in self._producers(source, also)), work]))

    def steps(self) -> list[Step]:
        """Its steps, each after those that make what it reads."""
        found: list[Step] = []
        twins: dict[Slot, Slot] = {}
        for step in self._own:
            for slot in sorted(step.reads & self._again.keys() - twins.keys(), key=self._uses.writers.__getitem__):
                for work in self._producers(slot):
                    (made,) = work.writes
                    if made not in twins:
                        twins[made] = Slot(made.device, "allocated", made.whole)
                        found.append(renamed(work, twins))
            found.append(renamed(step, twins))
        return found
