"""The interpreter's tensor cores and asynchronous copies, for one group at a time.

A copy or an MMA takes effect at once. `Ordering` refuses any program that could observe the difference.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ext import dtypes
from ext.compiler import Node
from ext.compiler.evaluate import Array
from ext.errors import DataRace, show_lines
from ext.reference.ordering import Ordering
from ext.reference.threads import InterpretedThreads


def _swizzled(addresses: Array, swizzle: int) -> Array:
    return addresses ^ (addresses >> 7 & max(swizzle // 16 - 1, 0)) << 4


class TensorCores(InterpretedThreads):
    """Shared memory starts as NaN, since `ldmatrix` and `wgmma` may read padding that nothing wrote."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        words = (array for array in self.kernel.arrays if array.op == "shared" and array.dtype is dtypes.uint32)
        self._pool = next(words, Node("shared", dtypes.uint32, attr=0))
        self._words = self.values[self._pool] = np.full(self._pool.attr, 0xFFFFFFFF, np.uint32)
        self._subgroups = self.thread[:, 0] // self.lanes
        self._ordering = Ordering(self.kernel.name, self._subgroups[-1] + 1, self._pool.attr)
        #: The `wgmma` batches in flight, of which the last is still open: their accumulators, and the words that they
        #: read.
        self._batches: list[tuple[set[Node], list[tuple[Node, Array, Array]]]] = [(set(), [])]

    def _place(self, args: Sequence[Node]) -> Array:
        return self._each(args[1])[:, 0].astype(np.int64) + args[0].args[1].attr

    def _one_place(self, args: Sequence[Node], active: Array) -> tuple[int, Array]:
        """The place that all active threads name, and their subgroups."""
        (place,) = set(self._place(args)[active[:, 0]].tolist())
        return place, np.unique(self._subgroups[active[:, 0]])

    # Ordinary instructions

    def _watch(self, node: Node, kind: str, place: Array, chosen: Array, new: Array = None) -> None:
        if node.args[0].args[0] is self._pool:
            note = self._ordering.read if kind == "read" else self._ordering.write
            note(node, self._subgroups[np.nonzero(chosen)[0]], place[chosen])
        super()._watch(node, kind, place, chosen, new)

    def _barrier(self, node: Node, active: Array) -> None:
        self._ordering.barrier()
        super()._barrier(node, active)

    def _require_idle(self, node: Node) -> None:
        if any(node.args[0] in sums for sums, _ in self._batches):
            raise DataRace(
                f"{self.kernel.name}: this uses the accumulator of a wgmma in flight{show_lines(node.trace)}"
            )

    def _get(self, node: Node, active: Array) -> Array:
        self._require_idle(node)
        return super()._get(node, active)

    def _set(self, node: Node, active: Array) -> None:
        self._require_idle(node)
        super()._set(node, active)

    # Fragments

    def _gathered(self, nodes: Sequence[Node], table: Any, dtype: dtypes.DType, wide: Any) -> Array:
        """Each subgroup's matrix, from its lanes' registers."""
        rows, columns = np.moveaxis(np.array(table), -1, 0)
        elements = np.concatenate([self._each(node) for node in nodes], axis=1).view(dtype.dtype)
        matrices = np.zeros((self._subgroups[-1] + 1, rows.max() + 1, columns.max() + 1), wide)
        matrices[:, rows, columns] = elements.reshape(-1, *rows.shape).astype(wide)
        return matrices

    def _accumulate(self, sums: Sequence[Node], table: Any, product: Array, fresh: bool = False) -> None:
        rows, columns = np.moveaxis(np.array(table), -1, 0)
        for total, own in zip(sums, product[:, rows, columns].reshape(self.count, -1).T):
            self.values[total] = own[:, None] + (0 if fresh else self.values[total])

    def _mma(self, node: Node, active: Array) -> None:
        unit: Any = self.properties.matrix[node.attr]
        first, wide = len(unit.c_layout[0]), unit.accumulator.dtype
        second = first + len(unit.a_layout[0]) * unit.input.itemsize // 4
        a = self._gathered(node.args[first:second], unit.a_layout, unit.input, wide)
        self._accumulate(
            node.args[:first], unit.c_layout, a @ self._gathered(node.args[second:], unit.b_layout, unit.input, wide)
        )

    def _shared_read(self, node: Node, threads: Array, places: Array) -> None:
        """Tell the race detector of a read that may include uninitialised words."""
        self.races.access(node, "read", self._pool, self._words, threads, places, blind=True)

    def _ldmatrix(self, node: Node, active: Array) -> Array:
        places = self._place(node.args)[:, None] + np.arange(4)
        self._ordering.read(node, self._subgroups[:, None], places)
        self._shared_read(node, np.repeat(self.thread, 4), places.ravel())
        matrices = self._words[places].view(np.uint16).reshape(-1, 4, 8, 8)
        matrices = np.ascontiguousarray(matrices.swapaxes(2, 3)) if node.attr else matrices
        return matrices.view(np.uint32).reshape(-1, 4, 32).swapaxes(1, 2).reshape(-1, 4)

    def _mma_load(self, node: Node, active: Array) -> Array:
        which, side, pitch, by_rows, word = node.attr
        unit: Any = self.properties.matrix[which]
        each, first = 4 // unit.input.itemsize, self._place(node.args).reshape(-1, self.lanes, 1)
        assert (first == first[:, :1]).all() and not (first % 4).any() and not pitch % 4
        table = np.array((unit.a_layout, unit.b_layout)[side])[:, word * each : (word + 1) * each]
        elements = (first * each + table @ (pitch * each, 1)[:: 1 if by_rows else -1]).reshape(-1, each)
        self._ordering.read(node, self._subgroups[:, None], elements // each)
        self._shared_read(node, np.repeat(self.thread, each), elements.ravel() // each)
        return self._words.view(f"u{unit.input.itemsize}")[elements].view(np.uint32)

    # Warpgroups

    def _described(
        self, node: Node, place: Sequence[Node], lines: Array, dtype: dtypes.DType, *descriptor: int
    ) -> Array:
        """For each subgroup, 32 bytes along k of each of its `lines`."""
        (swizzle, down, panel, offset), size = descriptor, dtype.itemsize
        assert size == 2 or not down, "only halves can be transposed"
        line, k = lines[:, :, None], np.arange(32 // size)
        within = (
            line // (swizzle // 2) * panel + line % (swizzle // 2) * 2 + k * swizzle
            if down
            else line * swizzle + size * k
        )
        addresses = _swizzled(4 * self._place(place)[:: self.lanes, None, None] + offset + within, swizzle)
        words = (addresses[:, ::2] if down else addresses[:, :, :: 4 // size]).reshape(len(addresses), -1) // 4
        subgroups = np.arange(len(words))[:, None]
        self._ordering.read(node, subgroups, words, lasting=True)
        self._batches[-1][1].append((node, subgroups, words))
        self._shared_read(node, np.repeat(subgroups * self.lanes, words.shape[1]), words.ravel())
        return self._words.view(dtype.dtype)[addresses // size].astype(np.float32 if dtype.is_float else np.int32)

    def _wgmma(self, node: Node, active: Array) -> None:
        name, fresh, *described = node.attr
        unit: Any = next(each for each in self.properties.matrix if each.input.name == name)
        sums, subgroups = node.args[4 if described[0] else 6 :], np.arange(self._subgroups[-1] + 1)[:, None]
        if described[0]:
            a = self._described(node, node.args[2:], subgroups % 4 * 16 + np.arange(16), unit.input, *described[:4])
        else:
            a = self._gathered(node.args[2:6], unit.a_layout, unit.input, unit.accumulator.dtype)
        b = self._described(node, node.args, 0 * subgroups + np.arange(2 * len(sums)), unit.input, *described[4:])
        table = [[(i, first + j) for first in range(0, 2 * len(sums), 8) for i, j in own] for own in unit.c_layout]
        self._accumulate(sums, table, a @ b.swapaxes(1, 2), fresh)
        self._batches[-1][0].update(sums)

    def _wgmma_fence(self, node: Node, active: Array) -> None:
        pass

    _resident = _streams_started = _let_next_start = _wgmma_fence

    def _wgmma_word(self, node: Node, active: Array) -> Array:
        return self._each(node.args[0])

    def _wgmma_commit(self, node: Node, active: Array) -> None:
        self._batches.append((set(), []))

    def _wgmma_wait(self, node: Node, active: Array) -> None:
        count = max(len(self._batches) - 1 - node.attr, 0)
        landed, self._batches = self._batches[:count], self._batches[count:]
        for product, subgroups, words in (read for _, reads in landed for read in reads):
            self._ordering.finished(subgroups, words)
            self._shared_read(product, np.repeat(subgroups * self.lanes, words.shape[1]), words.ravel())
        for product, subgroups, words in (read for _, reads in self._batches for read in reads):
            self._ordering.read(product, subgroups, words, lasting=True)

    def _fence_async(self, node: Node, active: Array) -> None:
        self._ordering.fence(self._subgroups[active[:, 0]])

    # Copies

    def _mbarrier_init(self, node: Node, active: Array) -> None:
        for place in self._place(node.args)[active[:, 0]].tolist():
            self._ordering.create(place, node.attr)

    def _mbarrier_arrive(self, node: Node, active: Array) -> None:
        place, subgroups = self._one_place(node.args, active)
        self._ordering.arrive(place, subgroups, len(subgroups))

    def _mbarrier_expect(self, node: Node, active: Array) -> None:
        place, subgroups = self._one_place(node.args, active)
        self._ordering.arrive(place, subgroups, len(subgroups), node.attr * len(subgroups))

    def _mbarrier_track(self, node: Node, active: Array) -> None:
        place, subgroups = self._one_place(node.args, active)
        self._ordering.track(place)
        self._ordering.arrive(place, subgroups, active.sum())

    def _mbarrier_wait(self, node: Node, active: Array) -> None:
        self._ordering.wait(node, *self._one_place(node.args, active), int(self._each(node.args[2])[active][0]))
        self.races.replaced(self._pool, self._words, np.s_[:])  # only `Ordering` knows what an mbarrier orders

    def _fetched(self, view: Node, index: Sequence[Array], wanted: Array = True) -> Array:
        """A view's elements as words, with zeros outside it. Its runs of 16 bytes must be aligned."""
        memory, offset, *sizes = (self.value(arg) for arg in view.args)
        place, inside = offset[0, 0].astype(np.int64), wanted
        for coordinate, extent, stride in zip(index, sizes, sizes[len(index) :]):
            place, inside = (
                place + coordinate * int(stride[0, 0]),
                inside & (coordinate >= 0) & (coordinate < extent[0, 0]),
            )
        if (place[..., 0] * memory.itemsize % 16).any():
            raise DataRace(f"{self.kernel.name}: an asynchronous copy is not aligned to 16 bytes")
        found = np.zeros(inside.shape, memory.dtype)
        found[inside] = memory[place[inside]]
        return found.view(np.uint32)

    def _copied(self, node: Node, subgroups: Array, places: Array, words: Array, barrier: int | None = None) -> None:
        self._ordering.copy(node, subgroups, places, barrier)
        self.races.replaced(self._pool, self._words, places)
        self._words[places] = words

    def _cp_async(self, node: Node, active: Array) -> None:
        view, chosen, along = node.args[3], active[:, 0], np.arange(16 // node.args[3].dtype.itemsize)
        count, *index = (self._each(arg)[chosen].astype(np.int64) for arg in (node.args[2], *node.args[4:]))
        words = self._fetched(view, [*index[:-1], index[-1] + along], along < count)
        self._copied(node, self._subgroups[chosen, None], self._place(node.args)[chosen, None] + np.arange(4), words)

    def _tma_load(self, node: Node, active: Array) -> None:
        _, swizzle, *box = node.attr
        barrier, subgroups = self._one_place(node.args[2:], active)
        for subgroup in subgroups:
            corner = [int(self._each(arg)[subgroup * self.lanes, 0]) for arg in node.args[5:]]
            words = self._fetched(node.args[4], [first + along for first, along in zip(corner, np.indices(box))])
            start = self._place(node.args)[subgroup * self.lanes]
            self._copied(
                node, subgroup, _swizzled(4 * (start + np.arange(words.size)), swizzle) // 4, words.ravel(), barrier
            )
