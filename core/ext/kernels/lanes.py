"""Permutations of a vector's lanes. On a CPU, each takes one shuffle per register."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ext import dtypes
from ext.compiler import Node, build, shuffles
from ext.lang.frontend.functions import Builtin
from ext.lang.frontend.views import index_of

transposed = Builtin(shuffles.transposed)


@Builtin
def totals_of(rows: Sequence[Node]) -> Any:
    """The sum of each row of a square matrix of vectors. Each step adds the halves of two rows into one."""
    found, width = list(rows), len(rows)
    for bit in (1 << level for level in range(width.bit_length() - 1)):
        upper, swapped = shuffles.with_bit(bit, width), [lane ^ bit for lane in range(width)]
        pairs = zip(found[::2], found[1::2])
        found = [build.where(upper, b, a) + build.pick(build.where(upper, a, b), swapped) for a, b in pairs]
    return found[0]


@Builtin
def interleaved(even: Node, odd: Node) -> Any:
    """A vector of twice the width, whose lanes come from the two in turn."""
    halves = [lane // 2 for lane in range(2 * even.width)]
    return build.where(shuffles.with_bit(1, len(halves)), build.pick(odd, halves), build.pick(even, halves))


@Builtin
def picked(vector: Node, start: int, stop: int, step: int) -> Any:
    """The lanes in a range."""
    return build.pick(vector, range(start, stop, step))


@Builtin
def moved_up(vector: Node, by: int, filler: Any) -> Any:
    """Shift the lanes up by `by`, and fill the first ones with `filler`."""
    lanes = range(vector.width)
    kept = build.pack([build.const(lane >= by, dtypes.bool) for lane in lanes])
    return build.where(kept, build.pick(vector, [max(lane - by, 0) for lane in lanes]), filler)


@Builtin
def vector_at(array: Any, index: Any, width: int) -> Any:
    """`kl.load` of a vector that is known to be in bounds. An unchecked kernel omits the test."""
    return array.load(index_of(array, index), width, None)


@Builtin
def prefetch(array: Any, index: Any) -> None:
    """Prefetch an element, which may be out of bounds."""
    array._prefetch(index_of(array, index))
