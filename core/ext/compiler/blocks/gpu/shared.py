"""Tiles in shared memory: their layouts, and moving them to and from registers."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Iterable, Sequence
from contextlib import nullcontext

from ext.compiler.blocks.gpu.registers import RegisterTile, Threads
from ext.compiler.blocks.linear import Box, Linear, bits_of, log2, rank, subsets
from ext.compiler.build import assign, const, emit, get, if_, into, lane, pack, var, where
from ext.compiler.ir import Node
from ext.dtypes import DType, uint32

PADDING_BYTES = 16  # after each row of a `Matrix`, against bank conflicts
_BANK_BITS = 5
_TMA_ALIGNMENT = 32  # words
_WIDEST_BOX = 256  # elements
SWIZZLE_ALIGNMENT = 256  # words; swizzles that hardware applies go by the bits of the address itself


class SharedRegion:
    """An allocation of shared memory. `shared_allocation` assigns its offset, and the barriers between its uses."""

    def __init__(self, dtype: DType, length: int, index: DType, alignment: int = 0) -> None:
        self.memory = Node("shared", dtype, attr=length)
        self.view = Node("view", dtype, args=(self.memory, *(const(n, index) for n in (0, length, 1))), attr=False)
        self.alignment = alignment or 16 // dtype.itemsize
        #: Whether it is double-buffered: writes alternate between halves, and each is read before the next.
        self.is_double_buffered = False


def touch(
    reads: Iterable[object] = (),
    writes: Iterable[object] = (),
    claims: Iterable[object] = (),
    holds: Iterable[object] = (),
) -> None:
    """Declare the regions and buffers that the next accesses use. Control flow must be uniform here.

    A claim is a write that synchronises itself, but must follow earlier accesses. A hold only keeps a region live.
    """
    emit("touch", attr=(tuple(reads), tuple(writes), tuple(claims), tuple(holds)))


class Buffer:
    """A tile in a region of words. `address` maps an element's position to its offset, counted in elements."""

    def __init__(self, threads: Threads, dtype: DType, address: Linear, per_word: int, copies: int = 1) -> None:
        self.threads, self.dtype, self.address, self.per_word = threads, dtype, address, per_word
        #: The size of one stage in words, and the offset of the current stage.
        self.words = max((1 << address.span.bit_length()) // per_word, 1)
        self.start = const(0, threads.index)
        #: For the layout that TMA writes and `wgmma` reads, the bytes in a row of one panel.
        self.swizzle = 0
        self.region = SharedRegion(dtype if dtype.bits == 64 else uint32, self.words * copies, threads.index)

    @classmethod
    def panels(cls, threads: Threads, dtype: DType, box: Box, major: int, copies: int = 1) -> Buffer:
        """A matrix in panels of up to 128 bytes per row. Its 16-byte chunks are swizzled by the row.

        A vector is not swizzled. Nor is a matrix of under 8 rows, whose panels are as wide as TMA's boxes can be.
        """
        if len(box.sizes) == 1:
            buffer = cls(threads, dtype, Linear(box.bits(0)), 4 // dtype.itemsize)
            buffer.words = max(buffer.words, _TMA_ALIGNMENT)
            buffer.region = SharedRegion(uint32, buffer.words * copies, threads.index, _TMA_ALIGNMENT)
            return buffer
        low = box.sizes[1 - major] < 8
        across = min(box.sizes[major], _WIDEST_BOX if low else 128 // dtype.itemsize)
        order = [*box.bits(major)[: log2(across)], *box.bits(1 - major), *box.bits(major)[log2(across) :]]
        chunks = 0 if low else across * dtype.itemsize // 16 - 1
        offsets = {bit: dtype.itemsize << k for k, bit in enumerate(order)}
        address = Linear((at ^ (at >> 7 & chunks) << 4) // dtype.itemsize for _, at in sorted(offsets.items()))
        buffer = cls(threads, dtype, address, 4 // dtype.itemsize)
        buffer.swizzle, buffer.words = 0 if low else across * dtype.itemsize, max(buffer.words, SWIZZLE_ALIGNMENT)
        buffer.region = SharedRegion(uint32, buffer.words * copies, threads.index, SWIZZLE_ALIGNMENT)
        return buffer

    @classmethod
    def between(cls, threads: Threads, dtype: DType, order: Sequence[int], layouts: Sequence[Linear]) -> Buffer:
        """A buffer for some index bits of a tile, lowest first, swizzled against bank conflicts in these layouts."""
        runs = [next((k for k, bit in enumerate(order) if bit & layout.span), len(order)) for layout in layouts]
        packed = log2(4 // dtype.itemsize) if dtype.bits < 32 and min(runs) >= log2(4 // dtype.itemsize) else 0
        wide = dtype.bits == 64
        runs = [min(run - packed, 2 - wide) for run in runs]
        images = {bit: 1 << k for k, bit in enumerate(order)}
        low, high = packed + max(runs), packed + _BANK_BITS - wide

        def banks() -> int:
            lanes = ((layout[: high - packed - run], run) for layout, run in zip(layouts, runs))
            return sum(rank(images.get(bit, 0) % (1 << high) >> packed + run for bit in own) for own, run in lanes)

        for bit in order[high:]:
            own, scores = images[bit], {}
            for swizzle in range(0, 1 << high, 1 << low):
                images[bit] = own | swizzle
                scores[swizzle] = banks()
            images[bit] = own | max(scores, key=scores.__getitem__)
        count = max(order, default=0).bit_length()
        return cls(threads, dtype, Linear(images.get(1 << k, 0) for k in range(count)), 1 << packed)

    def through(self, positions: Linear) -> Buffer:
        """The same memory, as a tile whose positions map to this one's."""
        twin = copy.copy(self)
        twin.address = positions.then(self.address)
        return twin

    def at(self, copy_number: Node) -> Buffer:
        """One stage of the buffer."""
        twin = copy.copy(self)
        twin.start = copy_number * self.words
        return twin

    def alternated(self) -> Buffer:
        """One of two stages, alternating each time that this code runs."""
        old, index = self.region, self.threads.index
        self.words = old.memory.attr + -old.memory.attr % old.alignment
        self.region = SharedRegion(old.memory.dtype, 2 * self.words, index, old.alignment)
        self.region.is_double_buffered = True
        with into(self.threads.prologue):
            turn = var(const(0, index))
        assign(turn, (half := get(turn)) ^ 1)
        return self.at(half)

    def offset(self, threads: Linear, key: int, moved: tuple[Linear, Node] | None = None) -> Node:
        """The offset of the word that holds a thread's element. `moved` adds a run-time index, through a linear map."""
        own, fixed, shift = threads.then(self.address), self.address(key), log2(self.per_word)
        further = moved[0].then(self.address) if moved else Linear()
        mixed = fixed & (own.span | further.span)
        base = self.threads.of(Linear(image >> shift for image in own))
        if moved:
            base ^= Linear(image >> shift for image in further).emit(moved[1])
        # A constant that is added, not XORed, becomes the instruction's immediate offset.
        return (base ^ mixed >> shift) + self.start + ((fixed ^ mixed) >> shift)

    def _run(self, threads: Linear, keys: int) -> list[int]:
        """The bits, among `keys`, along which a thread's elements are consecutive, up to 16 bytes."""
        found: list[int] = []
        while 1 << len(found) < self.per_word * 16 // self.region.view.dtype.itemsize:
            sources = [1 << k for k, image in enumerate(self.address) if image >> len(found) & 1]
            if (
                len(sources) != 1
                or self.address(sources[0]) != 1 << len(found)
                or not sources[0] & keys & ~threads.span
            ):
                break
            found += sources
        return found

    def write(self, held: RegisterTile, base: int = 0) -> None:
        """Store the part of a tile that has the index bits `base`. Elements that are always padding become zeros."""
        free = sum(1 << k for k, image in enumerate(self.address) if image) & ~held.threads.span
        run, zero = self._run(held.threads, free), const(0, self.dtype)
        with if_(~self.threads.has(held.threads.idle)) if held.threads.idle else nullcontext():
            for first in subsets(bits_of(free & ~sum(run))):
                values = [held.values.get(base | first | key, zero) for key in subsets(run)]
                if self.region.view.dtype is not self.dtype:
                    each = self.per_word
                    values = [self.threads.pack(values[k : k + each]) for k in range(0, len(values), each)]
                emit("store", self.region.view, pack(values), self.offset(held.threads, first))

    def read(self, threads: Linear, keys: Sequence[int], moved: tuple[Linear, Node] | None = None) -> dict[int, Node]:
        """Load each thread's elements at these keys."""
        run = self._run(threads, functools.reduce(operator.or_, keys))
        view, width, within = self.region.view, max((1 << len(run)) // self.per_word, 1), self.per_word - 1
        own = Linear(image & within for image in threads.then(self.address))
        found: dict[int, Node] = {}
        for first in dict.fromkeys(key & ~sum(run) for key in keys):
            words = emit("load", view, self.offset(threads, first, moved), dtype=view.dtype, width=width)
            lanes = [lane(words, k) for k in range(width)]
            for k, key in enumerate(subsets(run)):
                word, part = lanes[k // self.per_word], self.address(first | key) & within
                position = self.threads.of(own) ^ part if own.span else part
                found[first | key] = (
                    word if view.dtype is self.dtype else self.threads.unpack(word, self.dtype, position)
                )
        return {key: found[key] for key in keys}


def weights_of(box: Box, strides: Sequence[int]) -> Linear:
    """The offset of each index bit, for a `Matrix` with these strides."""
    return Linear(stride << k for size, stride in zip(box.sizes[::-1], strides[::-1]) for k in range(log2(size)))


class Matrix(Buffer):
    """A tile in a region of its own dtype, in which each bit of a position adds its `address` to the offset."""

    def __init__(self, threads: Threads, dtype: DType, address: Linear, words: bool = False) -> None:
        """With `words`, it lies in the array of words that other buffers share."""
        super().__init__(threads, dtype, address, 4 // dtype.itemsize if words else 1)
        held = uint32 if words else dtype
        self.region = SharedRegion(held, sum(address) // self.per_word + 1, threads.index, 128 // held.itemsize)

    @classmethod
    def padded(cls, threads: Threads, dtype: DType, box: Box, major: int, words: bool = False) -> Matrix:
        """A matrix that is contiguous along an axis. Unlike a swizzle's, its addresses differ only by constants."""
        pitch = box.sizes[major] + PADDING_BYTES // dtype.itemsize
        return cls(threads, dtype, weights_of(box, (pitch, 1) if major else (1, pitch)), words)

    def distance(self, position: int) -> int:
        """An element's offset in the region."""
        return sum(self.address[log2(bit)] for bit in bits_of(position)) // self.per_word

    def offset(self, threads: Linear, key: int, moved: tuple[Linear, Node] | None = None) -> Node:
        further = moved[1] * (self.distance(moved[0][-1]) >> len(moved[0]) - 1) if moved and moved[0] else 0
        base = self.threads.weighted(tuple(map(self.distance, threads))) + self.start
        return (base + further if moved and moved[0].span else base) + self.distance(key)


def converted(threads: Threads, held: RegisterTile, target: Linear, keys: Sequence[int]) -> RegisterTile:
    """Convert a tile's layout: by selecting among a thread's registers, by shuffles, or through shared memory."""
    source, zero = held.threads, const(0, held.dtype)
    if needs_no_exchange(source, target):
        values = held.values
        for k, bit in enumerate(target):
            if bit != source[k]:
                upper = threads.has(1 << k)
                values = {
                    key: where(upper, values.get(key | bit, zero), v) for key, v in values.items() if not key & bit
                }
        return RegisterTile(target, {key: values.get(key, zero) for key in keys})
    if swaps(threads, source, target):
        return _shuffled(threads, held, target, keys)
    taken = source.span | target.span
    bits = bits_of(functools.reduce(operator.or_, (*held.values, *keys), taken))
    common = [bit for bit in bits if not bit & taken]
    room = min(threads.properties.max_shared_bytes // 4, 1 << 15) // max(held.dtype.itemsize, 2)
    rounds: list[int] = []
    while 1 << len(bits) > room and common:
        rounds.append(common.pop())
        bits.remove(rounds[-1])
    first = common[: log2(16 // held.dtype.itemsize)]
    order, values = [*first, *(bit for bit in bits if bit not in first)], {}
    for base in subsets(rounds):
        if wanted := [key for key in keys if key & sum(rounds) == base]:
            buffer = Buffer.between(threads, held.dtype, order, (source, target))
            touch(writes=[buffer.region])
            buffer.write(held, base)
            touch(reads=[buffer.region])
            values |= buffer.read(target, wanted)
    return RegisterTile(target, {key: values[key] for key in keys})


def swaps(threads: Threads, source: Linear, target: Linear) -> list[tuple[int, int, int]]:
    """The lane bits that trade places with register bits, each with its old and new image, if there are one or two."""
    found = [(1 << k, old, new) for k, (old, new) in enumerate(zip(source, target)) if old != new]
    simple = all(
        not bit >> threads.lane_bits
        and old.bit_count() == new.bit_count() == 1
        and not (old & target.span or new & source.span)
        for bit, old, new in found
    )
    return found if simple and len(found) <= 2 else []


def _shuffled(threads: Threads, held: RegisterTile, target: Linear, keys: Sequence[int]) -> RegisterTile:
    """For each swap, two lanes keep half of their words and trade the others."""
    dtype, zero = held.dtype, const(0, held.dtype)
    common = bits_of(functools.reduce(operator.or_, held.values) & ~target.span)
    inner = subsets(common[: log2(max(4 // dtype.itemsize, 1))])
    parts = {
        key & ~inner[-1]: [held.values.get(key & ~inner[-1] | each, zero) for each in inner] for key in held.values
    }
    words = {key: threads.pack(own) if dtype.bits < 32 else own[0] for key, own in parts.items()}
    nothing = const(0, next(iter(words.values())).dtype)
    for bit, old, new in swaps(threads, held.threads, target):
        upper, before, words = threads.has(bit), words, {}
        for key in dict.fromkeys(key & ~new for key in before):
            low, high = before.get(key, nothing), before.get(key | new, nothing)
            other = threads.shuffle(where(upper, low, high), bit)
            words[key], words[key | old] = where(upper, other, low), where(upper, high, other)
    found = {key: words.get(key & ~inner[-1], nothing) for key in keys}
    if dtype.bits < 32:
        found = {key: threads.unpack(word, dtype, inner.index(key & inner[-1])) for key, word in found.items()}
    return RegisterTile(target, found)


def needs_no_exchange(source: Linear, target: Linear) -> bool:
    """Whether each thread already holds all that it needs in another layout."""
    return all(old in (0, new) for old, new in zip(source, target))
