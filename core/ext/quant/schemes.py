"""The block-scaled integer formats, and how a kernel reads them.

Values are two's complement, packed along the last axis into uint32 words with the first in the low bits. Each row
starts a new word. Each block of a row has one float32 scale, and an element stands for value * scale.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs

from ext import dtypes
from ext.compiler import Node, build
from ext.compiler.arguments import View
from ext.lang import operators

BITS = {"int8": 8, "int4": 4, "int2": 2}


@attrs.frozen(cache_hash=True)
class BlockScheme:
    """A format, and the number of elements that share a scale."""

    name: str
    block: int

    @property
    def bits(self) -> int:
        """The width of one value."""
        return BITS[self.name]

    def view(self, parts: Sequence[Any]) -> View:
        """The kernel-side view of (values, scales, *shape)."""
        return _Decoded(self, parts[0], parts[1], tuple(parts[2:]))

    def __str__(self) -> str:
        return f"{self.name} in blocks of {self.block}"


class _Decoded(View):
    def __init__(self, scheme: BlockScheme, words: View, scales: View, shape: tuple[Node, ...]) -> None:
        self.dtype = dtypes.float32
        self.shape = shape
        self._scheme, self._words, self._scales = scheme, words, scales

    def load(self, index: Sequence[Node], width: int, default: Any) -> Any:
        *outer, first = index
        bits, lanes, inside = self._scheme.bits, [], []
        quiet = None if default is None else 0
        for k in (first + step for step in range(width)):
            word = self._words.load([*outer, k // (32 // bits)], 1, quiet)
            value = (
                build.cast(word, dtypes.int32)
                << build.cast(32 - bits - k % (32 // bits) * bits, dtypes.int32)
                >> 32 - bits
            )
            lanes.append(
                build.cast(value, dtypes.float32) * self._scales.load([*outer, k // self._scheme.block], 1, quiet)
            )
            inside.append(build.unsigned(k) < build.unsigned(self.shape[-1]))
        mask = build.pack(inside)
        for coordinate, extent in zip(outer, self.shape):
            mask &= build.unsigned(coordinate) < build.unsigned(extent)
        return operators.select(mask, build.pack(lanes), 0 if default is None else default)
