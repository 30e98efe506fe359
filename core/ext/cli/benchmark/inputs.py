"""Draws shapes, dtypes, axes and strides from a seed. A workload's arguments are `Input`s and plain values."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import ext
from ext import DispatchTensor, DType

SINGLE = (ext.float32,)
WIDE = (*SINGLE * 3, ext.float64)
FLOATS = (*SINGLE * 5, *(ext.bfloat16,) * 3, ext.float16, ext.float64)
LAYERS = (ext.float32, ext.float32, ext.bfloat16, ext.bfloat16, ext.float16)
INTEGERS = (ext.int32, ext.int64)
REALS = (*FLOATS, *INTEGERS)
MASKS = (ext.bool,)

Shape = tuple[int, ...]


class Input(NamedTuple):
    """A random tensor, whose values are the same on every device."""

    shape: Shape
    dtype: DType
    low: float
    high: float
    #: "dense", "transposed", "sliced" out of longer rows, "sorted", "distinct" for a shuffle of 0, 1, 2...,
    #: "definite" for symmetric matrices near the identity, "signs" for 1 and -1, or "hollow" for rows that start and
    #: end with 0, as half spectra that every library reads alike do.
    form: str

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}".replace(" ", "") + f" {self.form}" * (self.form != "dense")

    def stored(self, key: DispatchTensor) -> DispatchTensor:
        """The dense tensor that `view` is taken of."""
        shape = self.shape
        if self.form == "transposed":
            shape = (*shape[:-2], shape[-1], shape[-2])
        elif self.form == "sliced":
            shape = (*shape[:-1], shape[-1] + 8)
        if self.form == "distinct":
            found = ext.reshape(ext.random.permutation(key, math.prod(shape)), shape)
        elif self.dtype.is_integer:
            found = ext.random.integers(key, int(self.low), int(self.high), shape, dtype=self.dtype)
        elif self.dtype is ext.bool:
            found = ext.random.uniform(key, shape) < self.high
        else:  # no device can round this in its own way: the span is a power of two
            found = ext.random.uniform(key, shape) * (self.high - self.low) + self.low
            found = found + 1j * ext.flip(found) if self.dtype.is_complex else found
        found = ext.astype(found, self.dtype, copy=False)
        if self.form == "hollow":
            found[..., :: shape[-1] - 1] = 0
        if self.form == "signs":
            return ext.astype(found < 0, self.dtype) * 2 - 1
        if self.form == "definite":
            n = shape[-1]
            return (found + found.mT) * 2.0 ** -(4 + n.bit_length()) + ext.eye(n, dtype=self.dtype, device=key.device)
        return ext.sort(found) if self.form == "sorted" else found

    def view(self, stored: Any) -> Any:
        """The input, from any library's dense array."""
        return stored.mT if self.form == "transposed" else stored[..., :-8] if self.form == "sliced" else stored


class Draw:
    """The choices for one row, whose main tensor has about `nbytes`."""

    def __init__(self, seed: str, nbytes: int, dtypes: frozenset[DType]) -> None:
        self._random, self._nbytes, self._dtypes = random.Random(seed), nbytes, dtypes
        self.choice = self._random.choice

    def dtype(self, among: Sequence[DType]) -> DType:
        """A dtype that the device and the peers all have."""
        return self.choice([each for each in among if each in self._dtypes])

    def size(self, dtype: DType) -> int:
        """The number of elements."""
        return max(self._nbytes // max(dtype.itemsize, 2), 64)

    def extent(self, low: float, high: float) -> int:
        """A log-uniform extent. Two in three are round numbers, as the sizes of models are."""
        low = min(low, high)
        extent = max(round(low * (high / low) ** self._random.random()), 1)
        unit = 1 << max(extent.bit_length() - 3, min(extent.bit_length() - 1, 3))
        return extent if self._random.random() < 1 / 3 else extent // unit * unit

    def shape(self, size: int, ranks: Sequence[int] = (1, 2, 2, 2, 3, 4)) -> Shape:
        """A shape of about `size` elements, with every extent at least two."""
        extents: list[int] = []
        for left in range(self.choice(ranks), 1, -1):
            rest = size / math.prod(extents)
            extents.append(max(self.extent(rest ** (0.35 / left), rest ** (1.4 / left)), 2))
        rest = max(size // math.prod(extents), 2)
        extents.append(self.extent(rest, rest))
        self._random.shuffle(extents)
        return tuple(extents)

    def like(self, shape: Shape, dtype: DType, low: float | None = None, high: float = 0, form: str = "dense") -> Input:
        """A tensor of this shape. Floats span a power of two, and a mask is true with the probability `high`."""
        if low is None:
            low, high = (-1000, 1000) if dtype.is_integer else (0, 0.5) if dtype is ext.bool else (-4, 4)
        return Input(shape, dtype, low, high, form)

    def tensor(self, among: Sequence[DType] = FLOATS, *span: Any, ranks: Sequence[int] = (1, 2, 2, 2, 3, 4)) -> Input:
        """The main tensor, of any shape and strides."""
        dtype = self.dtype(among)
        shape = self.shape(self.size(dtype), ranks)
        form = self.choice(["dense"] * 6 + ["transposed", "sliced"]) if len(shape) > 1 else "dense"
        return self.like(shape, dtype, *span)._replace(form=form)

    def rows(self, low: int, high: int, among: Sequence[DType] = LAYERS) -> Input:
        """The main tensor, as a dense matrix whose rows have a length in this range."""
        dtype = self.dtype(among)
        n = self.extent(low, min(high, self.size(dtype) // 2))
        return self.like((max(self.size(dtype) // n, 2), n), dtype)

    def axis(self, x: Input) -> int:
        """An axis of `x`, most often the last."""
        return self.choice([len(x.shape) - 1, *range(len(x.shape))])

    def indices(self, shape: Shape, extent: int) -> Input:
        """Positions on an axis."""
        return self.like(shape, self.dtype([ext.int64] if ext.int64 in self._dtypes else [ext.int32]), 0, extent)
