"""Symbolic extents. Running an op's shape rule once on them gives a formula for its result's shape."""

from __future__ import annotations

import contextvars
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple


class Formula(NamedTuple):
    """A function of formulas, plain values and `Name`s."""

    function: Callable[..., Any]
    args: tuple[Any, ...]


class Name(NamedTuple):
    """A symbol, whose value is bound later."""

    number: int


def evaluated(formula: Any, known: Mapping[int, Any]) -> Any:
    """The value of a formula, a name or anything else."""
    if formula.__class__ is Formula:
        return formula.function(*[evaluated(arg, known) for arg in formula.args])
    return known[formula.number] if formula.__class__ is Name else formula


def names_in(formula: Any) -> Iterator[int]:
    """The numbers of the names that a formula reads."""
    if formula.__class__ is Name:
        yield formula.number
    elif formula.__class__ is Formula:
        for arg in formula.args:
            yield from names_in(arg)


#: Collects the comparisons that code outside `ext` makes of `Extent`s, with their results.
decisions: contextvars.ContextVar[list[tuple[Formula, bool]]] = contextvars.ContextVar("decisions")


class Extent(int):
    """An int with a formula, which code that needs a plain int drops. Its hash differs, so caches keep them apart."""

    formula: Formula | Name

    @classmethod
    def of(cls, value: int, formula: Formula | Name) -> Extent:
        """A symbolic extent with this example value."""
        made = cls(value)
        made.formula = formula
        return made

    def __hash__(self) -> int:
        return hash((int(self), self.formula))

    def __truediv__(self, other: Any) -> Any:
        return _Ratio.of(self, other) if isinstance(other, int) else int(self) / other

    def __divmod__(self, other: int) -> tuple[int, int]:
        return self // other, self % other


class _Ratio(float):
    parts: tuple[int, int]

    @classmethod
    def of(cls, *parts: int) -> _Ratio:
        made = cls(int(parts[0]) / int(parts[1]))
        made.parts = parts[0], parts[1]
        return made

    def __floor__(self) -> int:
        return self.parts[0] // self.parts[1]

    def __ceil__(self) -> int:
        return -(-self.parts[0] // self.parts[1])


def formula_of(value: int) -> Formula | Name | int:
    """An extent's formula. A plain int is its own."""
    return value.formula if isinstance(value, Extent) else value


def _is_ours(frame: Any) -> bool:
    """Whether the caller is ext's code. `torch.export` replaces `min` and `max`, so those frames are skipped."""
    module = str(frame.f_globals.get("__name__"))
    return _is_ours(frame.f_back) if module.startswith("torch.") else module.startswith("ext.")


def _method(function: Callable[..., Any], order: int) -> Callable[..., Any]:
    def method(*given: Any) -> Any:
        args = given[::order]
        value = function(*(int(each) if isinstance(each, Extent) else each for each in args))
        if not all(isinstance(each, int) for each in args):
            return value
        formula = Formula(function, tuple(map(formula_of, args)))
        if type(value) is bool and not _is_ours(sys._getframe(1)):
            decisions.get([]).append((formula, value))
        return Extent.of(value, formula) if type(value) is int else value

    return method


_ARITHMETIC = ("add", "sub", "mul", "floordiv", "mod", "pow")
for _name in (*_ARITHMETIC, "neg", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Extent, f"__{_name}__", _method(getattr(operator, _name), 1))
for _name in _ARITHMETIC:
    setattr(Extent, f"__r{_name}__", _method(getattr(operator, _name), -1))


class SymbolicRange(NamedTuple):
    """Stands for a range whose length is an `Extent`."""

    start: int
    step: int
    length: int

    @classmethod
    def of(cls, extent: int, part: slice) -> SymbolicRange:
        """`range(extent)[part]`."""
        span = range(extent)[part]

        def bound(given: Any, value: int) -> int:
            options = (extent, extent - 1) if given is None else (given, given + extent, extent, extent - 1)
            return next((each for each in options if each == value and (value > 0 or given)), value)

        distance, step = bound(part.stop, span.stop) - bound(part.start, span.start), abs(span.step)
        return cls(span.start, span.step, (distance * (span.step // step) + step - 1) // step if span else 0)
