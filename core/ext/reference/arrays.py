"""Tiles and loops of a block kernel that runs as Python."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ext import dtypes
from ext.compiler.evaluate import Array
from ext.lang.blocks.tensors import Tensor
from ext.lang.blocks.tiles import Tile
from ext.lang.frontend.context import current, needs_number
from ext.lang.frontend.expressions import BINARY
from ext.lang.frontend.operators import operate


class NumPyTile(Tile):
    """A NumPy array under the kernel language's rules for numbers. `np.asarray` gives the array itself.

    A run-time number is a tile with no axes.
    """

    __array_ufunc__ = None

    def __init__(self, array: Array, weak: bool = False) -> None:
        self.array = np.asarray(array)
        super().__init__(self.array.shape, dtypes.as_dtype(self.array.dtype), weak)

    def _number(self) -> Any:
        if self.ndim:
            raise needs_number(f"{self._describe()} is no single number")
        return self.array.item()

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.array(self.array, dtype, copy=copy)

    # fmt: off
    def __bool__(self) -> bool: return bool(self._number())
    def __index__(self) -> int: return operator.index(self._number())
    def __int__(self) -> int: return int(self._number())
    def __float__(self) -> float: return float(self._number())
    def __round__(self) -> int: return round(float(self))
    def __trunc__(self) -> int: return int(self)
    def __getitem__(self, key: Any) -> Any: return self._subscript(key)
    def __repr__(self) -> str: return repr(self.array) if self.ndim else str(self.array)
    def __str__(self) -> str: return str(self.array)
    def __format__(self, spec: str) -> str: return format(self._number(), spec) if spec and not self.ndim else str(self)
    def __pos__(self) -> Any: return operate("mul", self, 1)
    def __neg__(self) -> Any: return operate("neg", self)
    def __abs__(self) -> Any: return operate("abs", self)
    def __invert__(self) -> Any: return operate("not", self)
    def __eq__(self, other: object) -> Any: return operate("eq", self, other)
    def __ne__(self, other: object) -> Any: return operate("ne", self, other)
    def __lt__(self, other: Any) -> Any: return operate("lt", self, other)
    def __le__(self, other: Any) -> Any: return operate("le", self, other)
    def __gt__(self, other: Any) -> Any: return operate("lt", other, self)
    def __ge__(self, other: Any) -> Any: return operate("le", other, self)
    def __divmod__(self, other: Any) -> Any: return operate("floordiv", self, other), operate("mod", self, other)
    def __rdivmod__(self, other: Any) -> Any: return operate("floordiv", other, self), operate("mod", other, self)
    # fmt: on


def _operator(op: str, reflected: bool) -> Callable[[NumPyTile, Any], Any]:
    return lambda self, other: operate(op, *((other, self) if reflected else (self, other)))


for _op in BINARY.values():
    _name = {"div": "truediv", "shl": "lshift", "shr": "rshift"}.get(_op, _op)
    setattr(NumPyTile, f"__{_name}__", _operator(_op, False))
    setattr(NumPyTile, f"__r{_name}__", _operator(_op, True))


def counter(value: int) -> NumPyTile:
    """A loop variable or an extent, with the type that it has in a compiled kernel."""
    dtype = current().index if dtypes.fits(value, current().index) else dtypes.int64
    return NumPyTile(np.asarray(value, dtype.dtype), weak=value >= 0)


class Counting:
    """`range` in a block kernel."""

    def __init__(self, *bounds: Any) -> None:
        self.range = range(0) if len(bounds) == 3 and not bounds[2] else range(*bounds)

    # fmt: off
    def __iter__(self) -> Iterator[NumPyTile]: return map(counter, self.range)
    def __reversed__(self) -> Iterator[NumPyTile]: return map(counter, reversed(self.range))
    def __len__(self) -> int: return len(self.range)
    def __contains__(self, value: Any) -> bool: return operator.index(value) in self.range
    # fmt: on


class NumPyTensor(Tensor):
    """A tensor argument, with Python's syntax for what `Tensor` does."""

    @property
    def shape(self) -> tuple[Any, ...]:
        level: Any = self._level
        return tuple(extent and level.settled(extent, weak=True) for extent in self._view.shape)

    # fmt: off
    def __getitem__(self, key: Any) -> Any: return self._subscript(key)
    def __setitem__(self, key: Any, value: Any) -> None: self._assign(key, value)
    def __len__(self) -> int: return int(self.shape[0])
    def __repr__(self) -> str: return f"<tensor {self._name} of {self.dtype}{list(self.shape)}>"
    # fmt: on
