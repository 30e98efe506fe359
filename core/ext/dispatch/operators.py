"""Python's binary operators on tensors: which operands they take, and their in-place forms."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ext import dtypes, late
from ext.dispatch.sequences import as_tensor
from ext.errors import KindMismatch

if TYPE_CHECKING:
    from ext.dispatch.tensor import DispatchTensor

_Operator: TypeAlias = "Callable[[DispatchTensor, DispatchTensor | complex | Sequence[Any]], DispatchTensor]"
_OPERANDS = (int, float, complex, np.number, np.bool_, np.ndarray)  # an ndarray gets as far as the op's clear error


def binary(name: str) -> tuple[_Operator, _Operator, _Operator]:
    """An op as a binary operator: plain, reflected and in place."""

    is_power = name == "pow"

    def plain(self: DispatchTensor, other: Any) -> Any:
        if is_power and other.__class__ in (int, float) and other == 2 and self.kind == "float":
            return late.square(self)  # as in NumPy: a general power takes fifty times the instructions
        if isinstance(other, _OPERANDS) or hasattr(other, "_storage"):
            return getattr(late, name)(self, other)
        operand = _operand(name, self, other)
        if operand is None and name in ("equal", "not_equal") and hasattr(type(other), "__array__"):
            return _compare_with_foreign(name, self, other)
        return NotImplemented if operand is None else getattr(late, name)(self, operand)

    def reflected(self: DispatchTensor, other: Any) -> Any:
        if isinstance(other, _OPERANDS):
            return getattr(late, name)(other, self)
        # `[0] * n` repeats the list, as it does for a NumPy integer.
        repeats = name == "multiply" and isinstance(other, Sequence) and self.kind == "int" and not self.ndim
        operand = None if repeats else _operand(name, self, other)
        return NotImplemented if operand is None else getattr(late, name)(operand, self)

    def in_place(self: DispatchTensor, other: Any) -> Any:
        operand = other if hasattr(other, "_storage") or isinstance(other, _OPERANDS) else _operand(name, self, other)
        if operand is None:
            return NotImplemented
        late.update(self, name, operand)
        return self

    return plain, reflected, in_place


def _operand(name: str, x: DispatchTensor, other: Any) -> Any:
    """A number as it is, and a sequence as a tensor beside `x`. None for anything else."""
    if isinstance(other, numbers.Number) or (isinstance(other, np.generic) and other.dtype.name in dtypes.BY_NAME):
        return other
    if not isinstance(other, Sequence) or isinstance(other, str | bytes):
        return None
    return as_tensor(name, other, [x])


def _compare_with_foreign(name: str, x: DispatchTensor, other: Any) -> Any:
    """Let another library's array handle `==`, or raise. Python's fallback would compare identities."""
    answer = other.__eq__(x) if name == "equal" else other.__ne__(x)
    if answer is NotImplemented:
        raise KindMismatch(f"{name}: cannot compare with a {type(other).__name__}; convert it with ext.asarray")
    return answer
