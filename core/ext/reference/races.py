"""The interpreter's race detector: who last touched each element of a shared array or a written buffer.

Two accesses are ordered if one thread makes both, or if a barrier of their common group lies between them. Any other
two race, unless both read, both are atomic, or both write the same bits.
"""

from __future__ import annotations

import numpy as np

from ext.compiler import Kernel, Node
from ext.compiler.evaluate import Array
from ext.compiler.ir import Trace
from ext.compiler.reports import thread_name
from ext.errors import DataRace, show_lines

# A stamp is one access as an int64: the thread's number plus one, its group's count of barriers, and the line.
_LINE_BITS, _EPOCH_BITS = 12, 20
_THREAD_SHIFT = _LINE_BITS + _EPOCH_BITS

# Reading an element plainly and then updating it by compare-and-exchange is how other atomics are built.
_CONFLICTS = {
    "read": ("write", "atomic"),
    "write": ("write", "read", "atomic", "compare_exchange"),
    "atomic": ("write", "read"),
    "compare_exchange": ("write",),
}
_VERBS = {"read": "reads", "write": "writes"}


class Races:
    """One launch's accesses. For each element and kind of access it keeps the lowest and the highest stamp.

    If any earlier access of a kind is unordered with a new one, then one of those two is.
    """

    def __init__(self, kernel: Kernel, extents: list[int]) -> None:
        self._kernel, self._extents, self._size = kernel, extents, kernel.group_size(1)
        self._stamps: dict[Node, dict[str, tuple[Array, Array]]] = {}
        self._lines: dict[Trace, int] = {}

    def start(self, first: int, groups: int) -> None:
        """Start the next batch of groups, which have their own shared memory."""
        self._stamps = {memory: kinds for memory, kinds in self._stamps.items() if memory.op == "buffer"}
        self._first, self._epochs = first * self._size, np.zeros(groups, np.int64)

    def barrier(self, active: Array) -> None:
        """The groups of the active threads pass a barrier."""
        self._epochs = (self._epochs + active[:: self._size, 0]) % (1 << _EPOCH_BITS)

    def access(
        self,
        node: Node,
        kind: str,
        memory: Node,
        data: Array,
        threads: Array,
        places: Array,
        new: Array = None,
        blind: bool = False,
    ) -> None:
        """Check and record an access to each place, by threads in ascending order. A write has not happened yet.

        A `blind` read may read uninitialised memory.
        """
        if memory.op == "local" or memory.attr == "read" or not places.size:
            return
        kinds = self._stamps.setdefault(memory, {})
        line = min(self._lines.setdefault(node.trace, len(self._lines)), (1 << _LINE_BITS) - 1)
        own = (threads + self._first + 1) << _THREAD_SHIFT | self._epochs[threads // self._size] << _LINE_BITS | line
        bits = f"u{data.itemsize}"
        for other in filter(kinds.__contains__, _CONFLICTS[kind]):
            harmful = data[places].view(bits) != new.view(bits) if kind == other == "write" else True
            for stamps in kinds[other]:
                earlier = stamps[places]
                self._refuse(harmful & self._unordered(earlier, own), memory, places, (other, earlier), (kind, own))
        if memory.op == "shared" and kind != "write" and node.attr != "exchange" and not blind:
            self._require_written(node, memory, places, own, kinds)
        if kind not in kinds:
            kinds[kind] = np.zeros(data.size, np.int64), np.zeros(data.size, np.int64)
        lowest, highest = kinds[kind]
        if kind == "write":  # so that the stamp is that of the value that wins
            highest[places], data[places] = own, new
            clash = (data[places].view(bits) != new.view(bits)) & self._unordered(highest[places], own)
            self._refuse(clash, memory, places, (kind, own), (kind, highest[places]))
        low, high = (np.where(self._unordered(kept, own), kept, own) for kept in (lowest[places], highest[places]))
        # Of several assignments to one place, the last wins.
        lowest[places[::-1]], highest[places] = np.minimum(low, own)[::-1], np.maximum(high, own)

    def replaced(self, memory: Node, data: Array, places: Array) -> None:
        """Forget earlier accesses to these places, which something with its own ordering has overwritten."""
        kinds = self._stamps.setdefault(memory, {})
        kinds.setdefault("write", (np.zeros(data.size, np.int64), np.zeros(data.size, np.int64)))
        long_ago = self._first + 1 << _THREAD_SHIFT | (self._epochs[0] - 1) % (1 << _EPOCH_BITS) << _LINE_BITS
        for kind, pair in kinds.items():
            for stamps in pair:
                stamps[places] = long_ago if kind == "write" else 0

    def _unordered(self, earlier: Array, own: Array) -> Array:
        theirs, ours = (earlier >> _THREAD_SHIFT) - 1, (own >> _THREAD_SHIFT) - 1
        rivals = (earlier != 0) & (theirs != ours)
        if not rivals.any():
            return rivals
        same_epoch = (earlier ^ own) >> _LINE_BITS & (1 << _EPOCH_BITS) - 1 == 0
        return rivals & (same_epoch | (theirs // self._size != ours // self._size))

    def _require_written(
        self, node: Node, memory: Node, places: Array, own: Array, kinds: dict[str, tuple[Array, Array]]
    ) -> None:
        unwritten = kinds["write"][0][places] == 0 if "write" in kinds else np.ones(len(places), bool)
        if "atomic" in kinds:  # only an exchange can have been the first
            unwritten &= kinds["atomic"][0][places] == 0
        if unwritten.any():
            at = int(unwritten.argmax())
            raise DataRace(
                f"{self._kernel.name}: {self._thread(own[at])} reads {self._element(memory, places[at])}, which "
                f"nothing has written; write it first, then call kl.barrier(){show_lines(node.trace)}"
            )

    def _refuse(self, racing: Array, memory: Node, places: Array, *sides: tuple[str, Array]) -> None:
        if not racing.any():
            return
        at, lines = int(racing.argmax()), list(self._lines)
        stamps = [int(each[at]) for _, each in sides]
        groups = {((stamp >> _THREAD_SHIFT) - 1) // self._size for stamp in stamps}
        remedy = "put kl.barrier() between them" if len(groups) == 1 else "use an atomic, or two launches"
        accesses = "".join(
            f"\n{self._thread(stamp)} {_VERBS.get(kind, 'atomically updates')} it at"
            + show_lines(lines[stamp & (1 << _LINE_BITS) - 1])
            for (kind, _), stamp in zip(sides, stamps)
        )
        raise DataRace(f"{self._kernel.name}: a data race on {self._element(memory, places[at])}; {remedy}{accesses}")

    def _thread(self, stamp: int) -> str:
        group, local = divmod((int(stamp) >> _THREAD_SHIFT) - 1, self._size)
        return thread_name(self._kernel, (*map(int, np.unravel_index(group, self._extents)), local))

    def _element(self, memory: Node, place: int) -> str:
        if memory.op == "shared":
            return f"element {place % memory.attr} of a shared array"
        return f"element {place} of a tensor's storage in global memory"
