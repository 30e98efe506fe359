"""Linear layouts: register and shared-memory layouts, as linear maps over bits.

A tile is padded to powers of two, so an element's row-major position is a string of bits. A register layout maps the
bits of a thread's index to those bits: the thread holds every element that agrees with it there, and a thread bit that
maps to 0 makes copies. A shared-memory layout maps an element's bits to the bits of its address, swizzle included.
Transposing and broadcasting are such maps too, so all of them compose.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence

from ext.compiler.build import const
from ext.compiler.ir import Node


def log2(power: int) -> int:
    """The exponent of a power of two."""
    return power.bit_length() - 1


def power_above(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


def bits_of(mask: int) -> list[int]:
    """The powers of two in a mask, from the lowest."""
    return [1 << k for k in range(mask.bit_length()) if mask >> k & 1]


def subsets(bits: Iterable[int]) -> list[int]:
    """Every combination of some bits, the first varying fastest."""
    found = [0]
    for bit in bits:
        found += [each ^ bit for each in found]
    return found


def rank(vectors: Iterable[int]) -> int:
    """How many of these bit strings are linearly independent."""
    basis: list[int] = []
    for vector in vectors:
        for known in basis:
            vector = min(vector, vector ^ known)
        basis += [vector] * bool(vector)
    return len(basis)


class Linear(tuple[int, ...]):
    """For each input bit, its image. An input's image is the XOR of its bits' images."""

    __slots__ = ()

    def __call__(self, value: int) -> int:
        result = 0
        for image in self:
            if not value:
                break
            result ^= image * (value & 1)
            value >>= 1
        return result

    def then(self, other: Linear) -> Linear:
        """The composition: this map, and then another."""
        return Linear(map(other, self))

    def without(self, mask: int) -> Linear:
        """This map with some output bits cleared."""
        return Linear(image & ~mask for image in self)

    @property
    def span(self) -> int:
        """The output bits that can be set."""
        return functools.reduce(operator.or_, self, 0)

    @property
    def idle(self) -> int:
        """The input bits that make no difference."""
        return sum(1 << k for k, image in enumerate(self) if not image)

    def emit(self, value: Node) -> Node:
        """Emit the image of a run-time integer. Bits that shift equally far are moved together."""
        moves: dict[int, int] = {}
        for k, image in enumerate(self):
            for bit in bits_of(image):
                moves[log2(bit) - k] = moves.get(log2(bit) - k, 0) | 1 << k
        terms = [(value & mask) << by if by >= 0 else (value & mask) >> -by for by, mask in moves.items()]
        return functools.reduce(operator.xor, terms) if terms else const(0, value.dtype)


class Box:
    """The index bits of a padded tile. Along each axis, the elements from `reach` on are always padding."""

    def __init__(self, sizes: Sequence[int], reach: Sequence[int]) -> None:
        self.sizes, self.reach = tuple(sizes), tuple(reach)
        self.shifts = tuple(sum(map(log2, sizes[axis + 1 :])) for axis in range(len(sizes)))
        self.count = 1 << sum(map(log2, sizes))

    def mask(self, axis: int) -> int:
        """The bits of one axis."""
        return self.sizes[axis] - 1 << self.shifts[axis]

    def bits(self, axis: int) -> list[int]:
        """Those bits one by one, from the lowest."""
        return bits_of(self.mask(axis))

    def flat(self, *coordinates: int) -> int:
        """An element's position."""
        return sum(coordinate << shift for coordinate, shift in zip(coordinates, self.shifts))

    def coordinate(self, flat: int, axis: int) -> int:
        """A position's coordinate on one axis."""
        return flat >> self.shifts[axis] & self.sizes[axis] - 1

    def along(self, threads: Linear, axis: int) -> Linear:
        """The map from a thread's index to the coordinate of its first element."""
        return Linear(self.coordinate(image, axis) for image in threads)

    def keys(self, threads: Linear) -> list[int]:
        """The positions that thread 0 holds, except those that are padding in every thread."""
        found, held = [0], threads.span
        for axis, shift in enumerate(self.shifts):
            own = [key for key in subsets(bits_of(self.mask(axis) & ~held)) if key >> shift < self.reach[axis]]
            found = [outer | key for outer in found for key in own]
        return found

    def run(self, threads: Linear, axis: int) -> int:
        """How many consecutive elements along an axis one thread holds."""
        taken = (threads.span & self.mask(axis)) >> self.shifts[axis]
        return taken & -taken or self.sizes[axis]

    def onto(self, other: Box, axes: Sequence[int | None]) -> Linear:
        """The map to another box. `axes` gives that box's axis for each axis of this one."""
        images: list[int] = []
        for size, axis in reversed(list(zip(self.sizes, axes))):
            images += [0] * log2(size) if axis is None else other.bits(axis)
        return Linear(images)
