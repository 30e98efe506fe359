"""Implicit im2col: an image read as the matrix of its patches, which is never stored."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs

from ext.compiler import Node, build
from ext.compiler.arguments import Binding, View
from ext.compiler.blocks.lowering import quotient
from ext.compiler.runs import OUTSIDE
from ext.dispatch.structs import struct
from ext.dispatch.tensor import DispatchTensor
from ext.dtypes import DType
from ext.lang.frontend.context import error


class Sweep(NamedTuple):
    """One spatial axis. Tap t of output position p lies at `origin + p * stride + t * step`."""

    outputs: int
    taps: int
    stride: int
    step: int
    origin: int


@struct
class Patches:
    """An image [batch, *space, group, channel] as [group, batch and position, tap and channel]. Its padding is 0."""

    image: DispatchTensor
    sweeps: Sequence[Sweep]

    @property
    def rows(self) -> int:
        """The output positions, over the batch."""
        return self.image.shape[0] * math.prod(each.outputs for each in self.sweeps)

    @property
    def depth(self) -> int:
        """The values in a patch."""
        return self.image.shape[-1] * math.prod(each.taps for each in self.sweeps)

    def __kernel_binding__(self, written: bool) -> Binding:
        numbers = (number for each in self.sweeps for number in (each.outputs, *each[2:]))
        key = _Key(tuple(each.taps for each in self.sweeps), self.image.shape[-1])
        return Binding(key, (self.image,), (self.rows, *numbers))


@attrs.frozen
class _Key:
    taps: tuple[int, ...]
    channels: int

    def view(self, parts: Sequence[Any], numbers: Sequence[Node]) -> View:
        return _View(self, parts[0], numbers)


class _View(View):
    def __init__(self, key: _Key, image: View, numbers: Sequence[Node]) -> None:
        self._key, self._image, self._sweeps = key, image, [numbers[k : k + 4] for k in range(1, len(numbers), 4)]
        self.dtype, self._depth = image.dtype, math.prod(key.taps) * key.channels
        self.shape = image.shape[-2], numbers[0], build.const(self._depth, numbers[0].dtype)
        self._contiguous_run = key.channels & -key.channels

    def load(self, index: Sequence[Node], width: int, default: Any, dtype: DType | None = None) -> Any:
        (group, row, k), places = index, []
        tap = quotient(k, self._key.channels)
        channel = build.where(k < self._depth, k - tap * self._key.channels, OUTSIDE)
        for taps, (outputs, stride, step, origin) in zip(self._key.taps[::-1], self._sweeps[::-1]):
            outer, earlier = quotient(row, outputs), quotient(tap, taps)
            places.append((row - outer * outputs) * stride + origin + (tap - earlier * taps) * step)
            row, tap = outer, earlier
        return self._image.load([row, *places[::-1], group, channel], width, default, dtype)

    def store(self, index: Sequence[Node], value: Any, intended: bool) -> None:
        raise error("patches cannot be written")

    def atomic(self, kind: str, index: Sequence[Node], *operands: Any) -> Node:
        raise error("patches cannot be written")
