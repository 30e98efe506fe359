"""Symbolic shapes for an op's results, although it only tells its shapes for numbers.

Each size symbol is varied in turn, on `meta`. A result's extent is the simplest formula that fits all those trials.
Where none does it is left unknown until run time, and a symbol that cannot vary is fixed.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch

from ext.dispatch.tensor import Like

#: From the inputs' shapes, and the integer arguments as one more, to the results.
Rule: TypeAlias = Callable[[list[list[int]]], Sequence[Like]]
Values: TypeAlias = dict[Any, int]


def _at(size: Any, values: Values) -> int:
    return int(size.node.expr.xreplace(values)) if isinstance(size, torch.SymInt) else int(size)


def _others(value: int) -> list[int]:
    """Near, far and small values. Multiples keep what divides the value, for ops that need that."""
    return [n for n in (value + 1, 2 * value, 3 * value + 2, 5 * value, 1021 * value, 2, 3) if n != value]


def _trials(sizes: list[list[Any]], rule: Rule) -> list[tuple[Values, Sequence[Like]]]:
    symbolic = [
        size for shape in sizes for size in shape if isinstance(size, torch.SymInt) and size.node.expr.free_symbols
    ]
    environment = symbolic[0].node.shape_env if symbolic else None
    symbols = {each: size for size in symbolic for each in size.node.expr.free_symbols}
    known = getattr(environment, "backed_var_to_val", None) or getattr(environment, "var_to_val", {})
    hints = {each: int(known.get(each, 8)) for each in symbols}  # a size that depends on data has no example

    def attempt(values: Values) -> list[tuple[Values, Sequence[Like]]]:
        try:
            return [(values, rule([[_at(size, values) for size in shape] for shape in sizes]))]
        except Exception:
            return []

    trials = [(hints, rule([[_at(size, hints) for size in shape] for shape in sizes]))]
    for symbol, hint in hints.items():
        found = [each for n in _others(hint) for each in attempt(hints | {symbol: n})]
        if len(found) < 2:  # it must equal others
            equals = [other for other in hints if hints[other] == hint]
            found = [each for n in _others(hint) for each in attempt(hints | dict.fromkeys(equals, n))]
        if len(found) < 2:
            int(symbols[symbol])  # PyTorch now guards on its value
        trials += found
    return trials


def _formulas(sizes: list[list[Any]]) -> Iterator[Any]:
    """Candidates, simplest first: an extent, a product of neighbouring ones, then the sum or product of any two."""
    flat = [size for shape in sizes for size in shape if isinstance(size, torch.SymInt)]
    yield from flat
    for shape in sizes:
        yield from (math.prod(shape[start:end]) for start, end in itertools.combinations(range(len(shape) + 1), 2))
    for a, b in itertools.combinations(flat, 2):
        yield from (a + b, a * b, a - b, b - a)


def _fitted(sizes: list[list[Any]], points: list[tuple[Values, int]]) -> Any:
    """`factor * formula + shift`, or `(formula + shift) // divisor`, through all the points; None if there is none."""
    first = points[0][1]
    if all(extent == first for _, extent in points):
        return first
    for formula in _formulas(sizes):
        pairs = sorted((_at(formula, values), extent) for values, extent in points)
        (low, least), (high, most) = pairs[0], pairs[-1]
        if high == low or most <= least:
            continue
        factor, divisor = max((most - least) // (high - low), 1), max(round((high - low) / (most - least)), 1)
        shifts = {extent * divisor - factor * value for value, extent in pairs}
        # With a divisor, only trials on both sides of a step settle the shift.
        if max(shifts) - min(shifts) == divisor - 1:
            return (formula * factor + max(shifts)) // divisor
    return None


def result_shapes(sizes: list[list[Any]], rule: Rule) -> list[tuple[list[Any], Any]]:
    """The shape and dtype of each result."""
    trials, found = _trials(sizes, rule), []
    for position, like in enumerate(trials[0][1]):
        shape = []
        for axis in range(like.ndim):
            extent = _fitted(sizes, [(values, results[position].shape[axis]) for values, results in trials])
            shape.append(torch.library.get_ctx().new_dynamic_size() if extent is None else extent)
        found.append((shape, like.dtype))
    return found
