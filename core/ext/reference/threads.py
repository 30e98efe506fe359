"""Runs unlowered IR with NumPy, all threads at once.

A value is an array of shape (threads or 1, width). Control flow narrows a mask of the active threads.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ext import debug, dtypes
from ext.compiler import Kernel, Node, Properties, opcodes, reports
from ext.compiler.evaluate import FUNCTIONS, Array, convert, evaluate
from ext.compiler.ir import Block
from ext.errors import OutOfBounds, show_lines
from ext.reference.races import Races


class InterpretedThreads:
    """Some groups of a launch. Each instruction is the method of its name."""

    def __init__(
        self,
        kernel: Kernel,
        properties: Properties,
        known: dict[Node, Array],
        ids: Sequence[Array],
        size: int,
        races: Races,
    ) -> None:
        self.kernel, self.properties = kernel, properties
        self.races = races
        self.printed: list[reports.Record] = []
        self.values = known
        self.count = len(ids[0]) * size
        self.size = size
        self.lanes = properties.subgroup_size
        self.ids = [np.repeat(axis, size)[:, None] for axis in ids]
        self.thread = np.arange(self.count)[:, None]
        self.local = self.thread % size
        for array in kernel.arrays:
            copies = len(ids[0]) if array.op == "shared" else self.count
            self.values[array] = np.zeros(copies * array.attr, array.dtype.dtype)

    def value(self, node: Node) -> Array:
        if node not in self.values:
            self.values[node] = np.full((1, node.width), node.attr, node.dtype.dtype)
        return self.values[node]

    def block(self, block: Block, active: Array) -> Array:
        """Run a block for the active threads, and return those that did not break."""
        for node in block:
            if node.op == "if":
                condition = self.value(node.args[0])
                sides = zip(node.blocks, (active & condition, active & ~condition))
                then, otherwise = (self.block(side, mask) if side and mask.any() else mask for side, mask in sides)
                active = then | otherwise
                if not active.any():
                    break
            elif node.op == "loop":
                running = active
                while running.any():
                    running = self.block(node.blocks[0], running)
            elif node.op == "break":
                return np.zeros_like(active)
            elif node.op in opcodes.LANEWISE:
                self.values[node] = evaluate(node, [self.value(arg) for arg in node.args])
            elif node.op != "prefetch":
                result = getattr(self, f"_{node.op}")(node, active)
                if result is not None:
                    self.values[node] = np.asarray(result, node.dtype.dtype)
        return active

    def _barrier(self, node: Node, active: Array) -> None:
        self.races.barrier(active)  # the threads always run in lockstep, so only the race detector cares

    def _report(self, node: Node, active: Array) -> None:
        fields, failed = [self._each(arg) for arg in node.args], node.attr[0] == "assert"
        for thread in np.flatnonzero(active)[: 1 if failed else None]:
            position = tuple(int(axis[thread, 0]) for axis in (*self.ids, self.local))
            self.printed.append(reports.Record(position, node, [field[thread, 0] for field in fields]))
        if failed:
            records, self.printed = self.printed, []
            reports.deliver(self.kernel, records)

    def _thread_id(self, node: Node, active: Array) -> Array:
        return self.ids[node.attr]

    _group_id = _thread_id

    def _local_index(self, node: Node, active: Array) -> Array:
        return self.local

    def _subgroup_id(self, node: Node, active: Array) -> Array:
        return self.local // self.lanes

    def _var(self, node: Node, active: Array) -> Array:
        return np.zeros((1, node.width), node.dtype.dtype)

    def _get(self, node: Node, active: Array) -> Array:
        return self.values[node.args[0]]

    def _set(self, node: Node, active: Array) -> None:
        variable, value = node.args[0], self.value(node.args[1])
        self.values[variable] = value if active.all() else np.where(active, value, self.values[variable])

    def _splat(self, node: Node, active: Array) -> Array:
        return np.repeat(self.value(node.args[0]), node.width, axis=1)

    def _pack(self, node: Node, active: Array) -> Array:
        return np.concatenate(np.broadcast_arrays(*map(self.value, node.args)), axis=1)

    def _extract(self, node: Node, active: Array) -> Array:
        return self.value(node.args[0])[:, node.attr, None]

    def _pick(self, node: Node, active: Array) -> Array:
        return self.value(node.args[0])[:, list(node.attr)]

    def _lookup(self, node: Node, active: Array) -> Array:
        table, index = node.args
        return np.take_along_axis(self._each(table), self._each(index) % table.width, axis=1)

    def _dot4(self, node: Node, active: Array) -> Array:
        total, *words = (np.ascontiguousarray(self._each(arg)) for arg in node.args)
        for a, b in zip(words[::2], words[1::2]):
            products = a.view(np.int8 if node.attr == "int8" else np.uint8).astype(np.int32) * b.view(np.int8)
            total = total + products.reshape(*total.shape, 4).sum(axis=2, dtype=np.int32)
        return total

    def _reduce(self, node: Node, active: Array) -> Array:
        lanes = self.value(node.args[0])
        while lanes.shape[1] > 1:
            lanes = FUNCTIONS[node.attr](*np.split(lanes, 2, axis=1))
        return lanes

    def _each(self, node: Node) -> Array:
        return np.broadcast_to(self.value(node), (self.count, node.width))

    def _pair(self, node: Node, active: Array) -> Array:
        halves = [convert(self._each(arg), dtypes.BY_NAME[node.attr]) for arg in node.args]
        return np.concatenate(halves, axis=1).view(np.uint32)

    def _pair_fma(self, node: Node, active: Array) -> Array:
        half = dtypes.BY_NAME[node.attr]
        a, b, c = (np.ascontiguousarray(self._each(arg)).view(half.dtype).astype(np.float64) for arg in node.args)
        return np.ascontiguousarray(convert(a * b + c, half)).view(np.uint32)

    def _pair_bytes(self, node: Node, active: Array) -> Array:
        both = np.concatenate([self._each(arg) for arg in node.args[:2]], axis=1).view(np.uint8)
        choices = self._each(node.args[2]) >> np.arange(0, 16, 4)
        chosen = np.take_along_axis(both, choices & 7, axis=1)
        return np.where(choices & 8, (chosen >> 7) * np.uint8(255), chosen).view(np.uint32)

    def _shuffle(self, node: Node, active: Array) -> Array:
        lane, own = self._each(node.args[1]), self.local % self.lanes
        exists = (lane >= 0) & (lane < self.lanes) & (lane < self.size - (self.local - own))
        return np.where(exists, self._each(node.args[0])[np.where(exists, self.thread - own + lane, 0), 0], 0)

    def _subgroup_reduce(self, node: Node, active: Array) -> Array:
        leads = self.local[:, 0] % self.lanes == 0
        combine: Any = FUNCTIONS[node.attr]
        totals = combine.reduceat(self._each(node.args[0]), np.flatnonzero(leads), dtype=node.dtype.dtype)
        return totals[np.cumsum(leads) - 1]

    def _matrix(self, node: Node, active: Array) -> Array:
        return np.zeros((np.count_nonzero(self.local % self.lanes == 0), *node.attr), np.float32)

    def _blocks(self, view: Node, block: Node, active: Array) -> tuple[Array, Array, Array]:
        """The places of each active subgroup's block in a view, its first thread for each, and which are active."""
        memory, (offset, count, rows, columns, *strides) = view.args[0], (arg.attr for arg in view.args[1:])
        leads = np.flatnonzero(self.local % self.lanes == 0)
        running = active[leads, 0]
        chosen = self._each(block)[leads[running], 0]
        start = offset + leads[running] // self.size * memory.attr
        start += np.where((chosen < 0) | (chosen >= count), count - 1, chosen) * strides[0]
        within = np.arange(rows)[:, None] * strides[1] + np.arange(columns) * strides[2]
        return start[:, None, None] + within, np.repeat(leads[running], within.size), running

    def _matrix_add(self, node: Node, active: Array) -> None:
        operands = []
        for view, block in (node.args[1:3], node.args[3:5]):
            (places, threads, running), data = self._blocks(view, block, active), self.values[view.args[0]]
            self.races.access(node, "read", view.args[0], data, threads, places.ravel())
            operands.append(data[places].astype(np.float32))
        self.values[node.args[0]][running] += operands[0] @ operands[1]

    def _matrix_store(self, node: Node, active: Array) -> None:
        (places, threads, running), memory = self._blocks(node.args[1], node.args[2], active), node.args[1].args[0]
        rows = self.values[node.args[0]][running, node.attr : node.attr + places.shape[1]]
        self.races.access(node, "write", memory, self.values[memory], threads, places.ravel(), rows.ravel())
        self.values[memory][places] = rows

    def _watch(self, node: Node, kind: str, place: Array, chosen: Array, new: Array = None) -> None:
        """Show the race detector the chosen lanes of an access."""
        memory = node.args[0].args[0]
        if memory.op != "local" and memory.attr != "read":
            self.races.access(node, kind, memory, self.values[memory], np.nonzero(chosen)[0], place[chosen], new)

    def _locate(self, node: Node, active: Array, width: int, intended: bool) -> tuple[Array, Array, Array]:
        """An access's memory, each lane's position in it, and which lanes are in bounds."""
        memory, offset, *sizes = node.args[0].args
        rank = len(sizes) // 2
        shape = [int(self.value(size)[0, 0]) for size in sizes[:rank]]
        index = [self.value(arg).astype(np.int64) for arg in node.args[len(node.args) - rank :]]
        if width > 1:
            index[-1] = index[-1] + np.arange(width)
        place, inside = self.value(offset).astype(np.int64), np.ones((self.count, width), bool)
        for coordinate, extent, stride in zip(index, shape, sizes[rank:]):
            place = place + coordinate * self.value(stride)
            inside &= (coordinate >= 0) & (coordinate < extent)
        if memory.op != "buffer":
            place = place + memory.attr * (self.thread // self.size if memory.op == "shared" else self.thread)
        if (debug.level or debug.strict.get()) and not intended and (active & ~inside).any():
            thread, lane = np.argwhere(active & ~inside)[0]
            at = tuple(int(np.broadcast_to(coordinate, inside.shape)[thread, lane]) for coordinate in index)
            name = reports.thread_name(self.kernel, [axis[thread, 0] for axis in (*self.ids, self.local)])
            raise OutOfBounds(
                f"{self.kernel.name}: index {at} is outside shape {tuple(shape)} in {name}{show_lines(node.trace)}"
            )
        return self.values[memory], np.broadcast_to(place, inside.shape), inside

    def _inside(self, node: Node, active: Array) -> Array:
        return self._locate(node, active, node.width, intended=True)[2]

    def _load(self, node: Node, active: Array) -> Array:
        memory, place, inside = self._locate(node, active, node.width, bool(node.attr))
        self._watch(node, "read", place, inside & active)
        result = np.zeros(inside.shape, memory.dtype)
        result[inside] = memory[place[inside]]
        return result

    def _store(self, node: Node, active: Array) -> None:
        memory, place, inside = self._locate(node, active, node.args[1].width, bool(node.attr))
        inside &= active
        new = self._each(node.args[1])[inside]
        self._watch(node, "write", place, inside, new)
        memory[place[inside]] = new

    def _atomic(self, node: Node, active: Array) -> Array:
        memory, place, inside = self._locate(node, active, 1, intended=False)
        self._watch(node, node.attr if node.attr == "compare_exchange" else "atomic", place, inside & active)
        threads = np.flatnonzero(inside & active)
        threads = threads[np.argsort(place[threads, 0], kind="stable")]
        result = np.zeros(self.count, memory.dtype)
        places, operands = place[threads, 0], self._each(node.args[1])[:, 0]
        starts = np.flatnonzero(np.diff(places, prepend=-1))
        lengths = np.diff(starts, append=len(places))
        combine: Any = FUNCTIONS.get(node.attr)
        if combine and len(starts) < lengths.max(initial=0):  # few elements, much contention: one scan for each
            for start, length in zip(starts, lengths):
                some = threads[start : start + length]
                running = combine.accumulate(np.append(memory[places[start]], operands[some]), dtype=memory.dtype)
                result[some], memory[places[start]] = running[:-1], running[-1]
            return result[:, None]
        for visit in range(lengths.max(initial=0)):  # in each round, one update of every element at once
            starts, lengths = starts[lengths > visit], lengths[lengths > visit]
            some, at = threads[starts + visit], places[starts + visit]
            result[some] = old = memory[at]
            new = combine(old, operands[some]) if combine else operands[some]
            if node.attr == "compare_exchange":
                bits = f"u{memory.itemsize}"
                new = np.where(old.view(bits) == self._each(node.args[2])[some, 0].view(bits), new, old)
            memory[at] = new
        return result[:, None]
