"""A trace's steps by position, with what fusion must know before it moves one past others."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Callable, Sequence

from ext.graph.steps import Slot, Step


class StepSchedule:
    """`reasons` collects, for a slot, why its writer was not fused with a reader."""

    def __init__(self, steps: Sequence[Step], reasons: dict[Slot, str]) -> None:
        self.steps: dict[int, Step] = {}
        self.reasons = reasons
        #: The positions of the steps that touch each slot, and of those that write it, in order.
        self._users: dict[Slot, list[int]] = defaultdict(list)
        self._writers: dict[Slot, list[int]] = defaultdict(list)
        for position, step in enumerate(steps):
            self.put(position, step)

    def after(self, rule: Callable[[StepSchedule, int], int | None]) -> list[Step]:
        """The steps once a rule has run for each. It tries one fusion, and returns the step's new position, or None."""
        for position in range(len(self.steps)):
            at: int | None = position
            while at is not None and at in self.steps:
                at = rule(self, at)
        return [step for _, step in sorted(self.steps.items())]

    def _lists(self, step: Step) -> list[list[int]]:
        return [*map(self._users.__getitem__, step.reads | step.writes), *map(self._writers.__getitem__, step.writes)]

    def put(self, position: int, step: Step, *replaced: int) -> int:
        """Place a step instead of some others, and return its position."""
        for each in replaced:
            for positions in self._lists(self.steps.pop(each)):
                del positions[bisect.bisect_left(positions, each)]
        self.steps[position] = step
        for positions in self._lists(step):
            bisect.insort(positions, position)
        return position

    def writer(self, slot: Slot, before: int) -> int:
        """The last step to write a slot; -1 if there is none."""
        count = bisect.bisect_left(writers := self._writers[slot], before)
        return writers[count - 1] if count else -1

    def user(self, slot: Slot, before: int) -> int:
        """The last step to touch a slot; -1 if there is none."""
        count = bisect.bisect_left(users := self._users[slot], before)
        return users[count - 1] if count else -1

    def users(self, slot: Slot) -> Sequence[int]:
        """The positions of the steps that touch a slot, in order."""
        return self._users[slot]

    def can_move(self, reads: frozenset[Slot], writes: frozenset[Slot], first: int, last: int) -> bool:
        """Whether these reads and writes can move past the steps between two positions."""
        rivals = [*map(self._writers.__getitem__, reads), *map(self._users.__getitem__, writes)]
        return all(bisect.bisect_right(each, first) == bisect.bisect_left(each, last) for each in rivals)

    def common_position(self, first: int, last: int) -> int | None:
        """The position to which both steps can move; None if there is none."""
        for position, other in ((last, self.steps[first]), (first, self.steps[last])):
            if self.can_move(other.reads, other.writes, first, last):
                return position
        return None

    def is_private(self, slot: Slot, *positions: int) -> bool:
        """Whether only these steps see a slot."""
        users = self._users[slot]
        return not slot.lasting and len(users) <= len(positions) and set(users) <= set(positions)
