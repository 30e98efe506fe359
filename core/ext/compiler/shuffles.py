"""Permutations across vectors, which kernels and the CPU's block compiler share."""

from __future__ import annotations

from collections.abc import Sequence

from ext import dtypes
from ext.compiler.build import const, pack, pick, where
from ext.compiler.ir import Node


def with_bit(bit: int, width: int) -> Node:
    """A mask of the lanes whose index has this bit."""
    return pack([const(bool(lane & bit), dtypes.bool) for lane in range(width)])


def transposed(rows: Sequence[Node]) -> tuple[Node, ...]:
    """The columns of a square matrix of vectors. Each step swaps one bit of the row with that bit of the lane."""
    found, width = list(rows), len(rows)
    for bit in (1 << level for level in range(width.bit_length() - 1)):
        upper, swapped = with_bit(bit, width), [lane ^ bit for lane in range(width)]
        for low in (row for row in range(width) if not row & bit):
            a, b = found[low], found[low + bit]
            found[low] = where(upper, pick(b, swapped), a)
            found[low + bit] = where(upper, b, pick(a, swapped))
    return tuple(found)
