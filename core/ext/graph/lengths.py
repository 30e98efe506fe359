"""A tensor's extent as a number that remembers how it was computed, and notes each decision that is made on it."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ext.dispatch import trees
from ext.dispatch.extents import Formula, Name


class Ledger:
    """Takes what is done with `Length`s. As it stands it has ended, and they are ordinary numbers."""

    def derived(self, formula: Formula, value: Any) -> Any:
        """The result of arithmetic."""
        return value

    def decided(self, formula: Formula | Name, value: Any) -> None:
        """What follows holds only where the formula has this value."""


class Length:
    """It passes for an int or a float, and is neither, so that nothing can read its value unnoticed."""

    __slots__ = ("ledger", "formula", "value")

    def __init__(self, ledger: Ledger, formula: Name, value: int | float) -> None:
        self.ledger, self.formula, self.value = ledger, formula, value

    def fixed(self) -> Any:
        """Its value, on which all that follows then depends."""
        self.ledger.decided(self.formula, self.value)
        return self.value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def __getattr__(self, name: str) -> Any:
        getattr(self.value, name)  # a test for a missing attribute depends on no value
        return getattr(self.fixed(), name)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(self.fixed(), dtype)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.value), (self.fixed(),)

    def __bool__(self) -> bool:
        return bool(_applied(operator.truth, self))

    def __format__(self, spec: str) -> str:
        return format(self.fixed(), spec)

    def __round__(self, *digits: Any) -> Any:
        return round(self.fixed(), *digits)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self


def plain(value: Any) -> Any:
    """A tree with a number for each `Length`."""
    if type(value) is Length:
        return value.value
    if type(value) is slice:
        return slice(*map(plain, (value.start, value.stop, value.step)))
    changes = ((step, child, plain(child)) for step, child in trees.children(value))
    return trees.rebuilt(value, {step: new for step, child, new in changes if new is not child})


def _applied(function: Callable[..., Any], *args: Any) -> Any:
    ledger = next(arg.ledger for arg in args if type(arg) is Length)
    # A length that another recording left behind is a constant here.
    args = tuple(arg.fixed() if type(arg) is Length and arg.ledger is not ledger else arg for arg in args)
    if not all(type(arg) in (Length, int, float, bool) for arg in args):
        if any(hasattr(arg, "_storage") for arg in args):
            return NotImplemented  # the tensor's own operator takes it as it is
        plain = all(isinstance(arg, numbers.Number | np.ndarray) for arg in args)
        return function(*(arg.fixed() if type(arg) is Length else arg for arg in args)) if plain else NotImplemented
    formula = Formula(function, tuple(arg.formula if type(arg) is Length else arg for arg in args))
    try:
        value = function(*(arg.value if type(arg) is Length else arg for arg in args))
    except ArithmeticError:  # the function may catch this
        value = function(*(arg.fixed() if type(arg) is Length else arg for arg in args))
    if type(value) in (int, float):
        return ledger.derived(formula, value)
    ledger.decided(formula, value)
    return value


def _operators() -> None:
    def method(function: Callable[..., Any], order: int) -> Callable[..., Any]:
        return lambda *args: _applied(function, *args[::order])

    def reading(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self: function(self.fixed())

    arithmetic = "add sub mul truediv floordiv mod pow lshift rshift and or xor".split()  # noqa: SIM905
    for name in (*arithmetic, "neg", "pos", "abs", "invert", "eq", "ne", "lt", "le", "gt", "ge"):
        setattr(Length, f"__{name}__", method(getattr(operator, f"__{name}__"), 1))
    for name in arithmetic:
        setattr(Length, f"__r{name}__", method(getattr(operator, f"__{name}__"), -1))
    for name in ("index", "int", "float", "hash", "repr", "trunc", "floor", "ceil"):
        setattr(Length, f"__{name}__", reading(operator.methodcaller(f"__{name}__")))


_operators()
