"""Symbolic shapes for an op's results, from its shape rule or from the code that allocates them.

That code runs once on `meta`, with extents that record their formulas. It may lose a formula, or take another path at
other sizes, so each formula is checked at a few other sizes. An extent that fails stays unknown until run time.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from ext.dispatch import extents
from ext.dispatch.extents import Extent, Formula, Name, evaluated, formula_of
from ext.dispatch.tensor import Like

#: Maps the inputs' shapes to the results'. The integer arguments are passed as one more shape.
Rule: TypeAlias = Callable[[list[list[int]]], Sequence[Like]]
Values: TypeAlias = dict[Any, int]


def _is_symbolic(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and bool(size.node.expr.free_symbols)


def _at(size: Any, values: Values) -> int:
    return int(size.node.expr.xreplace(values)) if isinstance(size, torch.SymInt) else int(size)


def _others(value: int) -> list[int]:
    """Near, far and small test values. They are multiples where possible, for ops that need divisibility."""
    return [n for n in (value + 1, 2 * value, 3 * value + 2, 5 * value, 1021 * value, 2, 3) if n != value]


class _Sizes:
    """The inputs' sizes. Each symbolic size has a number, and each of PyTorch's symbols has a hint."""

    def __init__(self, sizes: list[list[Any]], rule: Rule) -> None:
        self._sizes, self._rule = sizes, rule
        self._distinct = {size.node.expr: size for shape in sizes for size in shape if _is_symbolic(size)}
        self.named = dict(enumerate(self._distinct.values()))
        environment = self.named[0].node.shape_env if self.named else None
        self._symbols = {each: size for expr, size in self._distinct.items() for each in expr.free_symbols}
        self._known = getattr(environment, "backed_var_to_val", None) or getattr(environment, "var_to_val", {})
        # A data-dependent symbol has no hint.
        self.hints = {each: int(self._known.get(each, 8)) for each in self._symbols}
        self._decisions: list[tuple[Formula, bool]] = []

    def at(self, values: Values) -> Sequence[Like]:
        """The results for some values of the symbols."""
        return self._rule([[_at(size, values) for size in shape] for shape in self._sizes])

    def numbers(self, values: Values) -> dict[int, int]:
        """The value of each `Name`, for those values."""
        return {number: _at(size, values) for number, size in self.named.items()}

    def formulas(self) -> Sequence[Like] | None:
        """The results, with formulas. PyTorch guards on what the op's own code compares."""
        names = {expr: Name(number) for number, expr in enumerate(self._distinct)}

        def given(size: Any) -> int:
            value = _at(size, self.hints)
            return Extent.of(value, names[size.node.expr]) if _is_symbolic(size) else value

        context, made = contextvars.copy_context(), list[tuple[Formula, bool]]()
        context.run(extents.decisions.set, made)
        try:
            found = context.run(self._rule, [list(map(given, shape)) for shape in self._sizes])
        except Exception:  # it needs bare ints
            return None
        if self._symbols.keys() <= self._known.keys():
            self._decisions = [(formula, bool(evaluated(formula, self.named))) for formula, _ in made]
        return found

    def trials(self) -> list[tuple[Values, Sequence[Like]]]:
        """The results at other sizes that pass the guards. A symbol that cannot vary gets a guard on its value."""

        def attempt(values: Values) -> list[tuple[Values, Sequence[Like]]]:
            try:
                return [(values, self.at(values))]
            except Exception:
                return []

        trials, hints = [], self.hints
        for symbol, hint in hints.items():
            found = [each for n in _others(hint) for each in attempt(hints | {symbol: n})]
            if len(found) < 2:  # it must equal others
                equals = [other for other in hints if hints[other] == hint]
                found = [each for n in _others(hint) for each in attempt(hints | dict.fromkeys(equals, n))]
            if len(found) < 2:
                int(self._symbols[symbol])
            trials += found
        return [each for each in trials if all(evaluated(f, self.numbers(each[0])) == to for f, to in self._decisions)]


def result_shapes(sizes: list[list[Any]], rule: Rule) -> list[tuple[list[Any], Any]]:
    """The shape and dtype of each result."""
    given = _Sizes(sizes, rule)
    example = given.at(given.hints)
    results = (given.named and given.formulas()) or example
    trials = [(given.numbers(values), found) for values, found in [(given.hints, example), *given.trials()]]

    def extent(position: int, axis: int) -> Any:
        for formula in (example[position].shape[axis], formula_of(results[position].shape[axis])):
            if all(evaluated(formula, numbers) == found[position].shape[axis] for numbers, found in trials):
                return evaluated(formula, given.named)
        return torch.library.get_ctx().new_dynamic_size()

    return [([extent(n, axis) for axis in range(like.ndim)], like.dtype) for n, like in enumerate(example)]
