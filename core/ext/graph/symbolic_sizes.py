"""Symbolic sizes: an extent that records the arithmetic on it, and adds a guard for each decision made on it."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ext.dispatch import trees
from ext.dispatch.extents import Formula, Name


class SizeTracker:
    """Records what is done with `SymbolicSize`s. This base class records nothing, so they act as plain numbers."""

    def computed(self, formula: Formula, value: Any) -> Any:
        """The result of arithmetic."""
        return value

    def guard(self, formula: Formula | Name, value: Any) -> None:
        """The rest of the script holds only where the formula has this value."""


class SymbolicSize:
    """It passes for an int or a float, and is neither, so that nothing can read its value unnoticed."""

    __slots__ = ("tracker", "formula", "value")

    def __init__(self, tracker: SizeTracker, formula: Name, value: int | float) -> None:
        self.tracker, self.formula, self.value = tracker, formula, value

    def specialised(self) -> Any:
        """Its concrete value, which gets a guard."""
        self.tracker.guard(self.formula, self.value)
        return self.value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def __getattr__(self, name: str) -> Any:
        getattr(self.value, name)  # a test for a missing attribute depends on no value
        return getattr(self.specialised(), name)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(self.specialised(), dtype)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.value), (self.specialised(),)

    def __bool__(self) -> bool:
        return bool(_applied(operator.truth, self))

    def __format__(self, spec: str) -> str:
        return format(self.specialised(), spec)

    def __round__(self, *digits: Any) -> Any:
        return round(self.specialised(), *digits)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self


def plain(value: Any) -> Any:
    """A tree with a number for each `SymbolicSize`."""
    if type(value) is SymbolicSize:
        return value.value
    if type(value) is slice:
        return slice(*map(plain, (value.start, value.stop, value.step)))
    changes = ((step, child, plain(child)) for step, child in trees.children(value))
    return trees.rebuilt(value, {step: new for step, child, new in changes if new is not child})


def _applied(function: Callable[..., Any], *args: Any) -> Any:
    tracker = next(arg.tracker for arg in args if type(arg) is SymbolicSize)
    # A length that another recording left behind is a constant here.
    args = tuple(arg.specialised() if type(arg) is SymbolicSize and arg.tracker is not tracker else arg for arg in args)
    if not all(type(arg) in (SymbolicSize, int, float, bool) for arg in args):
        if any(hasattr(arg, "_storage") for arg in args):
            return NotImplemented  # the tensor's own operator takes it as it is
        plain = all(isinstance(arg, numbers.Number | np.ndarray) for arg in args)
        return (
            function(*(arg.specialised() if type(arg) is SymbolicSize else arg for arg in args))
            if plain
            else NotImplemented
        )
    formula = Formula(function, tuple(arg.formula if type(arg) is SymbolicSize else arg for arg in args))
    try:
        value = function(*(arg.value if type(arg) is SymbolicSize else arg for arg in args))
    except ArithmeticError:  # the function may catch this
        value = function(*(arg.specialised() if type(arg) is SymbolicSize else arg for arg in args))
    if type(value) in (int, float):
        return tracker.computed(formula, value)
    tracker.guard(formula, value)
    return value


def _operators() -> None:
    def method(function: Callable[..., Any], order: int) -> Callable[..., Any]:
        return lambda *args: _applied(function, *args[::order])

    def reading(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self: function(self.specialised())

    arithmetic = "add sub mul truediv floordiv mod pow lshift rshift and or xor".split()  # noqa: SIM905
    for name in (*arithmetic, "neg", "pos", "abs", "invert", "eq", "ne", "lt", "le", "gt", "ge"):
        setattr(SymbolicSize, f"__{name}__", method(getattr(operator, f"__{name}__"), 1))
    for name in arithmetic:
        setattr(SymbolicSize, f"__r{name}__", method(getattr(operator, f"__{name}__"), -1))
    for name in ("index", "int", "float", "hash", "repr", "trunc", "floor", "ceil"):
        setattr(SymbolicSize, f"__{name}__", reading(operator.methodcaller(f"__{name}__")))


_operators()
