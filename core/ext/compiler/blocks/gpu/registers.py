"""Tiles in registers: each thread's elements, and how they pack into 32-bit words."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import attrs

from ext import dtypes
from ext.compiler.blocks.linear import Linear, log2
from ext.compiler.build import bitcast, cast, const, emit, into, unsigned
from ext.compiler.ir import Block, Node
from ext.compiler.properties import Properties
from ext.dtypes import DType, uint32


class RegisterTile(NamedTuple):
    """A tile in one layout. A thread's `values[key]` is the element at `threads(its index) ^ key`."""

    threads: Linear
    values: dict[int, Node]

    @property
    def dtype(self) -> DType:
        """The elements' dtype."""
        return next(iter(self.values.values())).dtype


@attrs.define
class Pools:
    """The resources that all the block programs in one kernel share."""

    #: The shared array of each dtype, and the number of each tensor map.
    arrays: dict[DType, Node] = attrs.Factory(dict)
    maps: dict[object, int] = attrs.Factory(dict)


class Threads:
    """A group's threads. Values that depend only on the thread index are computed once, in `prologue`."""

    def __init__(self, count: int, index: DType, properties: Properties, pools: Pools) -> None:
        self.count, self.index, self.properties, self.pools = count, index, properties, pools
        self.bits, self.lane_bits = log2(count), min(log2(properties.subgroup_size), log2(count))
        self.prologue: Block = []
        with into(self.prologue):
            self._own = emit("local_index", dtype=dtypes.int32)
            self.id = cast(self._own, index)
        self._images: dict[Linear, Node] = {}
        self._sums: dict[tuple[int, ...], Node] = {}
        self._unpacked: dict[Node, tuple[Node, int]] = {}

    def of(self, linear: Linear) -> Node:
        """Apply a linear map to this thread's index."""
        if linear not in self._images:
            with into(self.prologue):
                self._images[linear] = linear.emit(self.id)
        return self._images[linear]

    def weighted(self, weights: tuple[int, ...]) -> Node:
        """The sum of one weight for each set bit of this thread's index."""
        if weights not in self._sums:
            with into(self.prologue):
                terms = ((self.id >> k & 1) * weight for k, weight in enumerate(weights) if weight)
                self._sums[weights] = functools.reduce(Node.__add__, terms, const(0, self.index))
        return self._sums[weights]

    def has(self, mask: int) -> Node:
        """Whether this thread's index has any of these bits."""
        return (self.id & mask).ne(0)

    def uniform(self, value: Node) -> Node:
        """Mark a value as uniform across the subgroup, so that it can live in a scalar register."""
        return emit("shuffle", value, const(0, dtypes.int32), dtype=value.dtype)

    def pinned(self, word: int) -> Node:
        """A constant that stays in a register. Where an instruction takes two, ptxas would reload one for each use."""
        with into(self.prologue):
            return self.shuffle(cast(self._own, uint32), 1) >> 16 | word  # a zero that it cannot see through

    @functools.cached_property
    def leader(self) -> Node:
        """The index of the first thread of this one's subgroup."""
        with into(self.prologue):
            return self.uniform(self.id)

    def shuffle(self, value: Node, bit: int) -> Node:
        """The value of the lane whose index differs in one bit."""
        lane = self._own & (1 << self.lane_bits) - 1 ^ bit
        if value.dtype.bits >= 32:
            return emit("shuffle", value, lane, dtype=value.dtype)
        return self.unpack(emit("shuffle", self.pack([value]), lane, dtype=uint32), value.dtype, 0)

    def pack(self, values: Sequence[Node]) -> Node:
        """A word of one or more elements, the first in its low bits."""
        dtype, known = values[0].dtype, self._unpacked.get(values[0])
        filling = len(values) * dtype.bits == 32
        if known and filling and all(self._unpacked.get(value) == (known[0], k) for k, value in enumerate(values)):
            return known[0]
        rounded = all(value.op == "cast" and value.args[0].dtype is dtypes.float32 for value in values)
        if len(values) == 2 and dtype.is_float and rounded and "pair" in self.properties.intrinsics:
            return emit("pair", values[0].args[0], values[1].args[0], dtype=uint32, attr=dtype.name)
        words = [cast(value if dtype is dtypes.bool else unsigned(value), uint32) for value in values]
        return functools.reduce(Node.__or__, (word << k * dtype.bits if k else word for k, word in enumerate(words)))

    def unpack(self, word: Node, dtype: DType, position: Node | int) -> Node:
        """One element of a word."""
        shift = position * dtype.bits if isinstance(position, int) else cast(position, uint32) * dtype.bits
        bits = cast(word >> shift if shift != 0 else word, dtypes.integer(dtype.bits, signed=False))
        value = bitcast(bits, dtype) if dtype.is_float else cast(bits, dtype)
        if isinstance(position, int) and value is not word:
            self._unpacked[value] = word, position
        return value
