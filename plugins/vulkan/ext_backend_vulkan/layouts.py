"""Which lane holds which element of a cooperative matrix, and whether block kernels can work with that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import attrs

from ext.compiler import MatrixInstruction

A, B, ACCUMULATOR = USES = range(3)  # of a matrix type

Place: TypeAlias = tuple[int, int]
Table: TypeAlias = tuple[tuple[Place, ...], ...]
#: For A and for B, the driver's index of each of a lane's elements in the table.
Orders: TypeAlias = tuple[tuple[int, ...], ...]


class Unusable(Exception):
    """Says why an instruction's layouts cannot be used."""


def sides(unit: MatrixInstruction, use: int) -> Place:
    """The rows and columns of one of an instruction's matrices."""
    return ((unit.m, unit.k), (unit.k, unit.n), (unit.m, unit.n))[use]


def spanned(lanes: Sequence[Place], elements: Sequence[Place]) -> Table:
    """The table in which each bit of a lane's index, and of an element's, moves by this many rows and columns."""

    def sums(steps: Sequence[Place]) -> list[Place]:
        places = [(0, 0)]
        for down, across in steps:
            places += [(row + down, column + across) for row, column in places]
        return places

    return tuple(tuple((row + i, column + j) for i, j in sums(elements)) for row, column in sums(lanes))


def with_layouts(unit: MatrixInstruction, tables: Sequence[Table]) -> tuple[MatrixInstruction, Orders]:
    """The instruction with the driver's tables, reordered so that a word holds adjacent elements along k."""
    steps = [_steps(table, sides(unit, use), "ABC"[use]) for use, table in enumerate(tables)]
    a, b = (spanned(steps[use][0], _paired(steps[use][1], use)) for use in (A, B))
    orders = tuple(tuple(map(tables[use][0].index, table[0])) for use, table in ((A, a), (B, b)))
    return attrs.evolve(unit, a_layout=a, b_layout=b, c_layout=tables[ACCUMULATOR]), orders


def _steps(table: Table, shape: Place, name: str) -> tuple[list[Place], list[Place]]:
    """What `spanned` makes this table from."""
    lanes = [table[bit][0] for bit in _bits(len(table))]
    elements = [table[0][bit] for bit in _bits(len(table[0]))]
    wanted = [(bit, 0) for bit in _bits(shape[0])] + [(0, bit) for bit in _bits(shape[1])]
    moving = [step for step in lanes if step != (0, 0)] + elements
    if any(side & side - 1 for side in shape) or sorted(moving) != sorted(wanted) or spanned(lanes, elements) != table:
        raise Unusable(f"in {name}, the bits of the lane and the element are not the bits of the row and the column")
    return lanes, elements


def _paired(elements: Sequence[Place], use: int) -> list[Place]:
    along = (0, 1) if use == A else (1, 0)
    if along not in elements:
        raise Unusable(f"in {'AB'[use]}, neighbours along the summed axis are in different lanes")
    return sorted(elements, key=lambda step: step != along)


def _bits(count: int) -> list[int]:
    return [1 << k for k in range(count.bit_length() - 1)]
