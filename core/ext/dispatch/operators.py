"""Python's binary operators on tensors: which operands they take, and their in-place forms."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ext import late
from ext.errors import DTypeError, ShapeError

if TYPE_CHECKING:
    from ext.dispatch.tensor import DispatchTensor

_Operator: TypeAlias = "Callable[[DispatchTensor, DispatchTensor | complex], DispatchTensor]"
_OPERANDS = (int, float, complex, np.generic, np.ndarray)  # an ndarray gets as far as the op's clear error


def binary(name: str) -> tuple[_Operator, _Operator, _Operator]:
    """An op as a binary operator: plain, reflected and in place."""

    def plain(self: DispatchTensor, other: Any) -> Any:
        known = isinstance(other, _OPERANDS) or hasattr(other, "_storage")
        return getattr(late, name)(self, other) if known else NotImplemented

    def reflected(self: DispatchTensor, other: Any) -> Any:
        return getattr(late, name)(other, self) if isinstance(other, _OPERANDS) else NotImplemented

    def in_place(self: DispatchTensor, other: Any) -> Any:
        recorded = self.tracked or getattr(other, "tracked", False)
        result = plain(late.require_sole_owner(f"{name} in place", self, other) if recorded else self, other)
        if result is NotImplemented:
            return result
        if result.shape != self.shape:
            raise ShapeError(f"{name} in place: the result has shape {result.shape}, and the target {self.shape}")
        if result.kind != self.kind or result.dtype.is_complex != self.dtype.is_complex:
            raise DTypeError(f"{name} in place: the result is {result.dtype}, and the target {self.dtype}")
        (late.take_over if recorded else late.assign)(self, result)
        return self

    return plain, reflected, in_place
