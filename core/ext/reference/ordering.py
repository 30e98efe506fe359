"""Orders one group's asynchronous accesses to shared memory, by vector clocks.

A clock has an entry for each subgroup, which counts its arrivals and barriers, and one for each mbarrier, which counts
its phases. An access is in order if its subgroup's clock has reached the time of each access that it conflicts with.
"""

from __future__ import annotations

import attrs
import numpy as np

from ext.compiler import Node
from ext.compiler.evaluate import Array
from ext.errors import DataRace, show_lines

_NEVER = np.iinfo(np.int32).max  # the time of an access that is still in flight
_MOST_BARRIERS = 256


@attrs.define
class _Barrier:
    entry: int
    count: int
    #: The clocks of this phase's arrivals so far, and of those of the phases that have ended.
    arrived: Array
    ended: Array
    pending: int = 0
    expected: int = 0
    phase: int = 0


class Ordering:
    """Below, `subgroups` is either one subgroup, or an array with one for each of `places`."""

    def __init__(self, name: str, subgroups: int, words: int) -> None:
        self._name, self._count = name, subgroups
        self._clocks = np.eye(subgroups, subgroups + _MOST_BARRIERS, dtype=np.int32)
        self._barriers: dict[int, _Barrier] = {}
        #: For each word: each subgroup's last read; the clock entry and the time of the last copy to it; and the
        #: subgroup, plus one, that has written it with no fence since.
        self._reads = np.zeros((words, subgroups), np.int32)
        self._copier, self._copied, self._unfenced = (np.zeros(words, np.int32) for _ in range(3))
        #: For each word, the subgroups whose threads have read it and made no fence since.
        self._loaded = np.zeros((words, subgroups), bool)
        self._untracked: list[Array] = []

    def _refuse(self, wrong: Array, node: Node, problem: str) -> None:
        if np.any(wrong):
            raise DataRace(f"{self._name}: {problem}{show_lines(node.trace)}")

    def _after_copies(self, node: Node, subgroups: Array, places: Array) -> None:
        early = self._clocks[subgroups, self._copier[places]] < self._copied[places]
        self._refuse(early, node, "this touches shared memory before it has waited for what writes it")

    def read(self, node: Node, subgroups: Array, places: Array, lasting: bool = False) -> None:
        """A read. With `lasting` it is asynchronous, and goes on until `finished`."""
        self._after_copies(node, subgroups, places)
        self._refuse(
            lasting and self._unfenced[places].any(), node, "wgmma reads what was written with no fence_async since"
        )
        self._loaded[places, subgroups] |= not lasting
        now = _NEVER if lasting else self._clocks[subgroups, subgroups]
        self._reads[places, subgroups] = np.maximum(self._reads[places, subgroups], now)

    def finished(self, subgroups: Array, places: Array) -> None:
        """An asynchronous read has ended."""
        self._reads[places, subgroups] = self._clocks[subgroups, subgroups]

    def write(self, node: Node, subgroups: Array, places: Array) -> None:
        """An ordinary write. The race detector orders it within its subgroup."""
        self._after_copies(node, subgroups, places)
        self._refuse(self._reads[places] == _NEVER, node, "this writes shared memory that a wgmma may still be reading")
        unread = self._reads[places] > self._clocks[subgroups, : self._count]
        self._refuse(unread, node, "this writes shared memory that another subgroup may still be reading")
        self._copier[places], self._copied[places] = subgroups, self._clocks[subgroups, subgroups]
        self._unfenced[places] = subgroups + 1

    def copy(self, node: Node, subgroups: Array, places: Array, barrier: int | None) -> None:
        """An asynchronous copy. It completes with a phase of this mbarrier, or else of the one in the next `track`."""
        self._after_copies(node, subgroups, places)
        unread = self._reads[places] > self._clocks[subgroups, : self._count]
        self._refuse(unread, node, "this copy overwrites shared memory that another subgroup may still be reading")
        self._copied[places], self._unfenced[places] = _NEVER, 0
        self._untracked.append(places)
        if barrier is not None:
            self._refuse(self._loaded[places], node, "TMA overwrites what threads have read with no fence_async since")
            self.track(barrier)
            self._barriers[barrier].expected -= 4 * places.size
            self.arrive(barrier, [], 0)

    def track(self, place: int) -> None:
        """The copies so far complete with the current phase of an mbarrier."""
        barrier = self._barriers[place]
        while self._untracked:
            places = self._untracked.pop()
            self._copier[places], self._copied[places] = barrier.entry, barrier.phase + 1

    def fence(self, subgroups: Array) -> None:
        """`fence_async`."""
        self._unfenced[np.isin(self._unfenced, subgroups + 1)] = 0
        self._loaded[:, np.unique(subgroups)] = False

    def barrier(self) -> None:
        """A barrier of the whole group."""
        self._clocks[:] = self._clocks.max(axis=0)
        self._clocks[np.diag_indices(self._count)] += 1

    def create(self, place: int, count: int) -> None:
        """`mbarrier_init`."""
        blank = np.zeros_like(self._clocks[0])
        self._barriers[place] = _Barrier(self._count + len(self._barriers), count, blank, blank)

    def arrive(self, place: int, subgroups: Array, count: int, expected: int = 0) -> None:
        """Some subgroups make `count` arrivals, and announce some bytes."""
        barrier = self._barriers[place]
        for subgroup in subgroups:
            barrier.arrived = np.maximum(barrier.arrived, self._clocks[subgroup])
            self._clocks[subgroup, subgroup] += 1
        barrier.pending, barrier.expected = barrier.pending + count, barrier.expected + expected
        if barrier.pending == barrier.count and not barrier.expected:
            barrier.pending, barrier.phase, barrier.ended = 0, barrier.phase + 1, barrier.arrived.copy()
            barrier.ended[barrier.entry] = barrier.phase

    def wait(self, node: Node, place: int, subgroups: Array, parity: int) -> None:
        """The threads run in lockstep, so a phase that has not ended by now never will."""
        barrier = self._barriers[place]
        self._refuse(
            barrier.phase % 2 == parity, node, "a deadlock: this waits for a phase of an mbarrier that cannot end"
        )
        self._clocks[subgroups] = np.maximum(self._clocks[subgroups], barrier.ended)
